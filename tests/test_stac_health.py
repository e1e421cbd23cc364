"""STAC recovers from a wild start or a changed plant, warns when it cannot, and is otherwise silent."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from helpers import DOUBLE, Each, same_state, state, weights
from sb3_tdac import STAC
from sb3_tdac.stac.tuning import Tuning
from tdac_envs import CompiledEnv


def start(state, params, rng):
    state[0] = rng.uniform(-0.3, 0.3)


def follow(state, action, params, rng):
    """`params` is the actuator's gain, and a cost that no action avoids."""
    state[0] = 0.9 * state[0] + 0.3 * params[0] * action[0] + 0.02 * rng.normal()
    cost = (state[0] - state[1]) ** 2 + params[1]
    if rng.random() < 0.02:
        state[1] = rng.uniform(-1, 1)
    return -cost, False


def pump(state, action, params, rng):
    state[0] += 0.3 * action[0] + 0.02 * rng.normal()
    trips = abs(state[0]) >= 1
    return (-10.0 if trips else -1 - state[0] ** 2), trips


def idle(state, action, params, rng):
    state[0] = (state[0] + 1) // 1 % 4
    return state[0] - params[0], False


def stall(state, action, params, rng):
    return -1.0 - 9 * action[0], False


def plant():
    return CompiledEnv(start, follow, spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)), [1.0, 0.0])


def tank():
    return TimeLimit(CompiledEnv(start, pump, spaces.Box(-3, 3, (1,)), spaces.Box(-1, 1, (1,))), 200)


def logged(model, steps, key="rollout/reward_per_step"):
    """Learn on, and return a key's value over the last 5,000 steps."""
    values = []
    model.learn(steps - 5000, reset_num_timesteps=False)
    model.logger.dump = lambda step: values.append(model.logger.name_to_value[key])
    model.set_logger(model.logger)
    model.learn(5000, reset_num_timesteps=False)
    return np.mean(values[:5])


def actor_weights(model):
    return np.concatenate([part.detach().numpy().ravel() for part in model.policy.actor.parameters()])


def alarms(model, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps, reset_num_timesteps=False)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("seed", range(3))
def test_it_relearns_after_the_actuator_flips(seed):
    env = plant()
    model = STAC("MlpPolicy", env, seed=seed)
    fresh = logged(model, 30_000)
    model.learn(70_000, reset_num_timesteps=False)
    env.params[0] = -1
    assert logged(model, 30_000) > 4 * fresh


@pytest.mark.slow
def test_a_busy_queues_bad_spells_are_not_taken_for_a_change():
    model = STAC("MlpPolicy", gym.make("tdac/CrissCross-v0", load="IH"), seed=0).learn(1_000_000)
    rates = []
    for _ in range(40):
        model.learn(250_000, reset_num_timesteps=False, log_interval=250_000)
        rates.append(model.current_learning_rate)
    assert rates == sorted(rates, reverse=True)


class WildStart(gym.Wrapper):
    def __init__(self, field):
        super().__init__(plant())
        self.field, self.is_first = field, True

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        if self.is_first:
            seen, reward = (seen, -1e9) if self.field == "reward" else (seen + np.float32(1e9), reward)
        self.is_first = False
        return seen, reward, *rest


@pytest.mark.parametrize("field", ["reward", "observation"])
def test_a_wild_first_value_is_forgotten(field):
    assert logged(STAC("MlpPolicy", WildStart(field), seed=0), 30_000) > 2 * logged(
        STAC("MlpPolicy", plant(), seed=0), 30_000
    )


def test_a_runaway_is_told_once_and_the_environment_is_left_alone():
    model = STAC("MlpPolicy", gym.make("tdac/LostSales-v0", max_episode_steps=-1), learning_rate=0.0, seed=0)
    (message,) = alarms(model, 50_000)
    assert "running away" in message
    assert "time limit" in message
    assert alarms(model, 50_000) == []
    assert model.env.envs[0].unwrapped.step(0)[0][0] > 100_000


@pytest.mark.parametrize(("goal", "fix"), [({}, "per='step'"), ({"reset_delay": 100}, "idle_reward")])
def test_seeking_a_costly_ending_is_told(goal, fix):
    (message,) = alarms(STAC("MlpPolicy", tank(), seed=0, **goal), 60_000)
    assert "seeks a costly ending" in message and fix in message


def test_a_lasting_collapse_is_told():
    env = plant()
    model = STAC("MlpPolicy", env, seed=0).learn(60_000)
    env.params[:] = 0, 1
    (message,) = alarms(model, 100_000)
    assert "collapsed" in message


@pytest.mark.parametrize("charge", [0.0, 100.0])
def test_a_long_run_with_no_gain_is_told_and_a_short_one_is_not(charge):
    env = CompiledEnv(start, idle, spaces.Box(-9, 9, (1,)), spaces.Discrete(2), [charge])
    model = STAC("MlpPolicy", env, seed=0)
    assert alarms(model, 50_000) == []
    (message,) = alarms(model, 50_000)
    assert "has not improved" in message and "find_policy" in message


def coast(state, action, params, rng):
    return -0.1 * action[0] ** 2, False


@pytest.mark.parametrize("limit", [200, 10**9])
@pytest.mark.parametrize(("step", "space"), [(stall, spaces.Discrete(2)), (coast, spaces.Box(-1, 1, (1,)))])
def test_a_policy_that_only_learns_to_avoid_penalties_is_told(step, space, limit):
    env = TimeLimit(CompiledEnv(start, step, spaces.Box(-9, 9, (1,)), space), limit)
    (message,) = alarms(STAC("MlpPolicy", env, seed=0), 100_000)
    assert "does not reach it" in message


def faint(state, action, params, rng):
    return 0.05 * action[0] + rng.normal(), False


@pytest.mark.parametrize("seed", range(3))
def test_a_real_gain_that_is_small_beside_the_noise_is_not_denied(seed):
    env = CompiledEnv(start, faint, spaces.Box(-9, 9, (1,)), spaces.Discrete(2))
    assert alarms(STAC("MlpPolicy", env, seed=seed), 120_000) == []


@pytest.mark.parametrize(
    "make", [plant, *(f"tdac/{name}-v0" for name in ("Pendulum", "CartPole", "LostSales", "CrissCross", "LQR"))]
)
def test_a_healthy_run_is_silent(make):
    assert alarms(STAC("MlpPolicy", make() if callable(make) else make, seed=0), 200_000) == []


@pytest.mark.parametrize("seed", range(6))
def test_a_busy_queue_that_starts_empty_is_not_said_to_gain_nothing(seed):
    assert alarms(STAC("MlpPolicy", gym.make("tdac/CrissCross-v0", load="IH"), seed=seed), 82_000) == []


def test_an_automatic_rate_falls_and_a_number_stays():
    automatic, fixed = (STAC("MlpPolicy", plant(), rate, seed=0) for rate in ("auto", 1e-4))
    assert logged(automatic, 10_000, "train/learning_rate") == pytest.approx(3e-4)
    assert logged(automatic, 150_000, "train/learning_rate") == pytest.approx(1.5e-4, rel=0.02)
    assert logged(fixed, 160_000, "train/learning_rate") == pytest.approx(1e-4)


def test_automatic_rates_survive_a_save_and_either_loop(tmp_path):
    whole = STAC("MlpPolicy", plant(), seed=0).learn(30_000)
    halves = STAC("MlpPolicy", plant(), seed=0).learn(25_000)
    halves.save(tmp_path / "model")
    loaded = STAC.load(tmp_path / "model", halves.env, force_reset=False)
    loaded.learn(5000, Each(lambda callback: True), reset_num_timesteps=False)
    assert same_state(state(loaded), state(whole))


def test_the_policy_is_the_average_of_the_weights_that_learn():
    class Latest(STAC):
        _tuning = Tuning(averaging=1e9)

    model, twin = (kind("MlpPolicy", plant(), seed=0, policy_kwargs=DOUBLE).learn(10_000) for kind in (STAC, Latest))
    average = actor_weights(twin)
    for blocks in range(11, 60):
        for each in model, twin:
            each.learn(1000, reset_num_timesteps=False)
        average += min(10 * min(40 / blocks, 1) ** 0.5 / blocks, 1) * (actor_weights(twin) - average)
    assert actor_weights(model) == pytest.approx(average, abs=1e-9)
    assert actor_weights(model) != pytest.approx(actor_weights(twin), abs=1e-4)


def test_looking_at_the_average_leaves_the_run_alone():
    watched, plain, own, env = *(STAC("MlpPolicy", plant(), seed=0) for _ in range(3)), plant()
    watched.learn(12_000, Each(lambda callback: callback.n_calls % 7 or callback.model.policy))
    seen = env.reset(seed=0)[0]
    for _ in range(12_000):
        seen, reward, *_ = env.step(own.act(seen))
        own.observe(reward, seen)
    assert same_state(state(watched), state(plain.learn(12_000)))
    assert np.array_equal(weights(own), weights(plain))


@pytest.mark.parametrize("change", ["rate", "frozen", "edited"])
def test_a_users_change_starts_from_the_policy_that_they_saw(change):
    model = STAC("MlpPolicy", plant(), backend="torch" if change == "frozen" else "auto", seed=0)
    model.set_parameters(STAC("MlpPolicy", plant(), seed=0).learn(50_000).get_parameters())
    if change == "rate":
        model.learning_rate = 0.0
    elif change == "frozen":
        model.policy.actor.requires_grad_(False)
    else:
        model.policy.load_from_vector(weights(model) * 0.5)
    before = actor_weights(model)
    assert actor_weights(model.learn(1)) == pytest.approx(before, abs=2e-3 * (change == "edited"))
