"""Masks reach the model however they are offered, or the user is told. SB3's EvalCallback does not hang in silence."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper

from helpers import Toy, garnet
from sb3_tdac import STAC, TDC, evaluate_average_reward
from sb3_tdac.sb3 import callbacks


def doors(**methods):
    """Only the first door is open, though the others pay more."""
    return type("Doors", (Toy,), methods)(None, spaces.Discrete(3), ends=5)


def first_only(_):
    return np.array([True, False, False])


def taken(vector):
    return {int(action) for actions in vector.get_attr("actions") for action in actions}


class Passing(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


class AsContribAsks(Passing):
    def has_attr(self, name):
        return name == "action_masks" or self.venv.has_attr(name)

    def env_method(self, name, *arguments, **keywords):
        return [first_only(self)] * self.num_envs if name == "action_masks" else self.venv.env_method(name)


class WithAMethod(Passing):
    def action_masks(self):
        return np.tile(first_only(self), (self.num_envs, 1))


@pytest.mark.parametrize("wrapper", [AsContribAsks, WithAMethod])
def test_a_vector_wrappers_masks_are_obeyed_through_further_wrappers(wrapper):
    env = Passing(wrapper(make_vec_env(doors, 2)))
    evaluate_average_reward(STAC("MlpPolicy", env, seed=0).learn(40), env, 40, deterministic=False)
    assert taken(env) == {0}


def test_tdc_asks_no_support_for_an_action_that_a_vector_wrapper_forbids():
    class FirstOfTwo(Passing):
        def action_masks(self):
            return np.array([[True, False]])

    policies = {"target_policy": np.full((5, 2), 0.5), "behavior_policy": np.tile([1.0, 0], (5, 1))}
    assert TDC("MlpPolicy", FirstOfTwo(make_vec_env(garnet)), **policies).learn(20).num_timesteps == 20


@pytest.mark.parametrize("nested", [False, True])
def test_sb3s_plain_evaluation_obeys_masks(nested, tmp_path):
    judge = make_vec_env(lambda: doors(action_masks=first_only), 2)
    callback = EvalCallback(
        judge, eval_freq=10 - 9 * nested, deterministic=False, best_model_save_path=tmp_path, verbose=0
    )
    model = STAC("MlpPolicy", make_vec_env(lambda: doors(action_masks=first_only)), seed=0)
    model.learn(20, EveryNTimesteps(10, callback) if nested else callback)
    assert taken(judge) == {0} and callback.model is model
    assert STAC.load(tmp_path / "best_model").num_timesteps == 10


def test_predict_without_the_masks_of_training_warns():
    with pytest.warns(UserWarning, match="predict got none"):
        STAC("MlpPolicy", doors(action_masks=first_only)).predict([0, 0])


@pytest.mark.parametrize("name", ["action_mask", "get_action_mask", "valid_actions"])
def test_a_misnamed_method_is_told(name):
    with pytest.warns(UserWarning, match=f"has {name}, but masks are read only from"):
        STAC("MlpPolicy", doors(**{name: first_only})).learn(1)
    STAC("MlpPolicy", doors(**{name: lambda self, state: None})).learn(1)


def test_an_evaluation_that_never_ends_is_told(monkeypatch):
    monkeypatch.setattr(callbacks, "LONGEST_EPISODE", 30)
    judge = make_vec_env(lambda: Toy(ends=40))
    with pytest.warns(UserWarning, match="no episode has ended.*time limit"):
        STAC("MlpPolicy", make_vec_env(Toy)).learn(1, EvalCallback(judge, eval_freq=1, n_eval_episodes=1, verbose=0))


def test_a_method_patched_onto_the_vector_is_called():
    env, calls = make_vec_env(lambda: gym.make("tdac/LostSales-v0")), []
    original = env.step_wait
    env.step_wait = lambda: calls.append(1) or original()
    assert STAC("MlpPolicy", env).learn(20).active_loop == "python" and len(calls) == 20
