"""STAC holds its noise while the reward is flat, and at no other time."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from helpers import weights
from sb3_tdac import STAC, presets


class Flat(gym.Env):
    """One state, which pays -1. From step `wakes` on, `event` happens at every step."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, event=None, wakes=0):
        self.event, self.wakes, self.actions = event, wakes, []

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action.item())
        event = self.event if len(self.actions) > self.wakes else None
        return self.reset()[0], -1.0 + (event == "reward"), event == "termination", event == "time limit", {}


def changes(env, wrap=lambda env: env, **options):
    """Whether each action differs from the one before, with an actor that does not learn."""
    STAC("MlpPolicy", wrap(env), seed=0, **options | {"learning_rate": 0}).learn(8 * 1024)
    return np.diff(env.actions, prepend=np.inf) != 0


def normalized(env):
    return VecNormalize(DummyVecEnv([lambda: env]))


@pytest.mark.parametrize(("event", "options"), [(None, {}), ("time limit", {}), (None, {"wrap": normalized})])
def test_the_hold_doubles_from_block_to_block_and_starts_again(event, options):
    per_block = changes(Flat(event), **options).reshape(8, -1).sum(axis=1)
    assert per_block.tolist() == [1024, 512, 256, 128, 64, 32, 16, 1024]


@pytest.mark.parametrize("event", ["reward", "termination"])
def test_twenty_events_end_the_search(event):
    changed = changes(Flat(event, wakes=5120))
    assert not changed[5121:5140].any()
    assert changed[5140:].all()


@pytest.mark.parametrize("options", [{"search_flat_rewards": False}, presets.stac_algorithm_1()])
def test_it_can_be_turned_off(options):
    assert changes(Flat(), **options).all()


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_informative_tasks_never_meet_it(name):
    on, off = (STAC("MlpPolicy", name, seed=0, search_flat_rewards=flag).learn(3000) for flag in (True, False))
    assert np.array_equal(weights(on), weights(off))


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_a_saved_model_goes_on_with_the_same_noise_and_count(tmp_path, backend):
    whole, parts = Flat("reward", wakes=4100), Flat("reward", wakes=4100)
    STAC("MlpPolicy", whole, 0, seed=0).learn(4150)
    first = STAC("MlpPolicy", parts, 0, seed=0).learn(4105)
    first.save(tmp_path / "model")
    STAC.load(tmp_path / "model", first.env, force_reset=False, backend=backend).learn(45, reset_num_timesteps=False)
    assert parts.actions == pytest.approx(whole.actions, abs=1e-5)
