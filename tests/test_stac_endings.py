"""What the idle steps after a termination pay, and the policies that follow from it."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

import oracles
from helpers import Toy, same_state, state
from sb3_tdac import STAC
from tdac_envs import CompiledEnv
from test_stac_goals import Dumps
from test_stac_update import critic_value, literal, split


@pytest.mark.parametrize("gamma", [1.0, 0.9])
@pytest.mark.parametrize("source", ["reward", "td_error"])
def test_idle_steps_that_pay_a_number_by_hand(gamma, source, backend):
    env = Toy(reward=lambda step, _: float(step), ends=1, terminates=True)
    model = literal(env, backend, gamma=gamma, reset_delay=3, idle_reward=-0.7, average_reward_from=source)
    critic, eta = split(model)[1], 0.0
    model.learn(2)
    for step in range(2):
        here, there = (critic_value(env.seen[index]) for index in (2 * step, 2 * step + 2))
        rewards = np.array([step + 1, -0.7, -0.7, -0.7])
        delta = (rewards - eta) @ gamma ** np.arange(4) + gamma**4 * there(critic) - here(critic)
        critic = critic + 0.2 * delta * oracles.jacobian(here, critic)
        eta += 0.05 * ((rewards - eta).sum() if source == "reward" else delta)
    assert split(model)[1] == pytest.approx(critic)
    assert model.average_reward == pytest.approx(eta)


@pytest.mark.parametrize("limit", [None, 5])
def test_the_defaults_count_an_episodes_return_from_the_first_termination_by_hand(limit, backend):
    """The horizon starts at 20 steps. Idle steps follow a termination, up to the time limit or else for ever."""

    class Ends(Toy):
        def step(self, action):
            seen, reward, *_ = super().step(action)
            return seen, reward, self.steps == (limit or 0) + 2, self.steps == limit, {}

    env, gamma, steps = Ends(reward=lambda step, _: float(step)), 0.95, limit or 0
    model = literal(env, backend, reset_delay=None, per="auto", average_reward_from="auto", step_rule="adagrad")
    model.critic_learning_rate, eta = 0.0, 0.0
    model.learn(steps + 1)
    for reward in range(1, steps + 2):
        eta += 0.05 * (reward - eta)
    assert model.goal.per == "step"
    model.set_logger(Logger(None, [dumps := Dumps()]))
    model.learn(1, reset_num_timesteps=False)
    n_idle = limit - 2 if limit else 1000
    here, restart = (critic_value(env.seen[index])(split(model)[1]) for index in (-3, -1))
    delta = steps + 2 - eta * (gamma ** np.arange(1 + n_idle)).sum() + gamma ** (1 + n_idle) * restart - here
    assert dumps.last["train/td_error_sq"] == pytest.approx(delta**2)
    assert (model.goal.per, model.average_reward) == ("episode", 2 * steps + 3)


def test_a_time_limit_has_no_idle_steps(backend):
    runs = [literal(Toy(ends=3), backend, reset_delay=delay, idle_reward=-5).learn(10) for delay in (0, 4)]
    assert same_state(*map(state, runs))


def reset(state, params, rng):
    state[0] = rng.random()


def step(state, action, params, rng):
    """Action 1 may end the episode."""
    state[0] = rng.random()
    ends = action[0] == 1 and rng.random() < 0.2
    return params[1] if ends else params[0] + 0.1 * rng.normal(), ends


@pytest.mark.parametrize(
    ("ordinary", "last", "goal", "best"),
    [
        (1, 1, {}, 0),
        (-1, -1, {}, 1),
        (-1, -10, {}, 1),
        (1, 10, {}, 0),
        (-1, -10, {"per": "step", "reset_delay": 0}, 0),
        (1, 10, {"per": "step", "reset_delay": 0}, 1),
        (-1, -10, {"reset_delay": 100}, 1),
        (-1, -1, {"reset_delay": 100, "idle_reward": -3}, 0),
        (1, 1, {"reset_delay": 100, "idle_reward": 3}, 1),
    ],
    ids=str,
)
def test_the_objective_alone_decides_whether_an_ending_is_sought(ordinary, last, goal, best):
    env = CompiledEnv(reset, step, spaces.Box(0, 1), spaces.Discrete(2), [ordinary, last])
    model = STAC("MlpPolicy", env, seed=0, **goal).learn(20_000)
    assert np.mean(model.predict(np.linspace(0, 1, 200)[:, None])[0] == best) > 0.8


@pytest.mark.parametrize("value", ["auto", 3, None, np.nan, np.inf, [0, 1]], ids=str)
def test_anything_else_is_refused(value):
    with pytest.raises(ValueError, match="idle_reward"):
        STAC("MlpPolicy", Toy(), idle_reward=value)


def test_the_objective_that_auto_came_to_is_saved(tmp_path):
    STAC("MlpPolicy", Toy(ends=3, terminates=True)).learn(5).save(tmp_path / "model")
    assert STAC.load(tmp_path / "model").goal.per == "episode"
