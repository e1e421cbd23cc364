"""`imitate` starts STAC at its teacher's level, and learning goes on from there."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import Toy, same_state, state
from sb3_tdac import STAC, Transitions, evaluate_average_reward
from tdac_envs import CompiledEnv


def start(state, params, rng):
    state[:] = 300, 300


def heat(state, action, params, rng):
    state[0] += -0.1 * (state[0] - 300) + params[0] * action[0] + 0.2 * rng.normal()
    cost = (state[0] - state[1]) ** 2
    if rng.random() < 0.02:
        state[1] = rng.uniform(290, 310)
    return -cost, False


def plant(gain=3.0):
    return CompiledEnv(start, heat, spaces.Box(0, 600, (2,)), spaces.Box(-1, 1, (1,)), [gain])


def controller(gain=3.0):
    return lambda seen: np.clip((0.6 * (seen[1] - seen[0]) + 0.1 * (seen[0] - 300)) / gain, -1, 1).reshape(1)


def cost(policy, env):
    return -evaluate_average_reward(policy, env, 4000, seed=7).mean


@pytest.mark.parametrize("gain", [3.0, 30.0], ids=["uses the whole range", "uses a tenth of it"])
def test_learning_keeps_a_good_controllers_level(gain, capsys):
    model = STAC("MlpPolicy", plant(gain), seed=0).imitate(controller(gain), 8000)
    theirs = cost(controller(gain), plant(gain))
    assert "of the variance of the teacher's actions" in capsys.readouterr().out
    for _ in range(3):
        assert cost(model, plant(gain)) < 1.2 * theirs
        model.learn(10_000, reset_num_timesteps=False)


def test_a_log_teaches_a_model_without_an_environment():
    env = plant()
    log = Transitions.collect(env, controller(), 3000, seed=0)
    model = STAC("MlpPolicy", None, observation_space=env.observation_space, action_space=env.action_space, seed=0)
    model.imitate(log)
    assert model.predict(log.observations, deterministic=True)[0] == pytest.approx(log.actions, abs=0.1)
    assert model.average_reward == pytest.approx(log.rewards.mean(), rel=0.5)


def test_the_stock_never_runs_away_from_a_base_stock_rule():
    env = gym.make("tdac/LostSales-v0", max_episode_steps=-1)
    shop, rule = env.unwrapped, env.unwrapped.best_base_stock()
    model = STAC("MlpPolicy", env, seed=0).imitate(rule, 5000).learn(300_000)
    assert shop.average_reward(lambda rows: model.predict(rows, deterministic=True)[0]) > shop.average_reward(rule)


def test_a_model_teaches_under_masks():
    teacher = STAC("MlpPolicy", "tdac/CrissCross-v0", seed=0).learn(20_000)
    pupil = STAC("MlpPolicy", "tdac/CrissCross-v0", seed=1).imitate(teacher, 3000)
    env = gym.make("tdac/CrissCross-v0")
    assert cost(pupil, env) == pytest.approx(cost(teacher, env), rel=0.05)


def test_a_teacher_that_the_observation_cannot_explain_gets_a_warning():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="may do much worse than the teacher"):
        STAC("MlpPolicy", Toy(), seed=0).imitate(lambda seen: rng.integers(2), 500)


@pytest.mark.parametrize(
    ("teacher", "error", "message"),
    [
        (lambda seen: np.nan, ValueError, "At step 1 the teacher returned"),
        (lambda seen: [0.0, 0.0], ValueError, "At step 1 the teacher returned"),
        ("pid", TypeError, "chooses no actions"),
    ],
)
def test_a_bad_teacher_teaches_nothing(teacher, error, message):
    model = STAC("MlpPolicy", plant(), seed=0)
    before = state(model)
    with pytest.raises(error, match=message):
        model.imitate(teacher)
    assert same_state(state(model), before)


def test_vec_normalize_is_refused():
    with pytest.raises(ValueError, match="VecNormalize hides them"):
        STAC("MlpPolicy", VecNormalize(make_vec_env(plant)), gamma=0.99).imitate(controller())


def test_a_clone_made_by_hand_survives_learn():
    states = Transitions.collect("CartPole-v1", None, 1000, seed=0).observations
    labels = (states @ [0.3, 0.8, 10, 2] > 0).astype(np.int64)
    model = STAC("MlpPolicy", "CartPole-v1", learning_rate=0.0, seed=0)
    optimizer = torch.optim.Adam(model.policy.parameters(), 3e-3)
    for _ in range(100):
        optimizer.zero_grad()
        (-model.policy.evaluate_actions(torch.tensor(states), torch.tensor(labels))[1].mean()).backward()
        optimizer.step()
    with pytest.warns(UserWarning, match="will not normalise"):
        model.learn(1000)
    assert (model.predict(states, deterministic=True)[0] == labels).mean() > 0.95
