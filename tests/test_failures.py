"""Bad input gets a clear error and loses nothing."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import Each, Toy, same_state, state, weights
from sb3_tdac import STAC, TDC, TDRC, DivergenceError


@pytest.fixture(params=[STAC, TDC, TDRC])
def algo(request):
    return request.param


class Spoilt(gym.Wrapper):
    def __init__(self, env, step, what, value):
        super().__init__(env)
        self.at, self.what, self.value, self.count = step, what, value, 0

    def step(self, action):
        result = list(self.env.step(action))
        self.count += 1
        if self.count == self.at:
            if self.what == "interrupt":
                raise KeyboardInterrupt
            result[self.what == "reward"] = self.value if self.what == "reward" else np.full_like(result[0], self.value)
        return tuple(result)


@pytest.mark.parametrize("what", ["reward", "observation"])
@pytest.mark.parametrize(("value", "ends"), [(np.nan, None), (np.inf, 6)])
def test_a_non_finite_step_is_named_and_changes_nothing(algo, backend, what, value, ends):
    model, kept = algo("MlpPolicy", Spoilt(Toy(ends=ends), 6, what, value), backend=backend), []
    with pytest.raises(ValueError, match=f"step 6 .* {what} with the value {value}"):
        model.learn(20, Each(lambda _: kept.append(state(model))))
    assert same_state(state(model), kept[-1])
    assert np.isfinite(weights(model.learn(5, reset_num_timesteps=False))).all() and model._n_updates == 10


@pytest.mark.parametrize("rate", [1e4, 1e300])
def test_a_rate_far_too_high_is_a_divergence_error_and_the_model_survives(algo, backend, rate, tmp_path):
    options = {"critic_learning_rate": rate} if algo is STAC else {}
    model = algo("MlpPolicy", "Pendulum-v1", rate, step_rule="sgd", backend=backend, seed=0, **options)
    with pytest.raises(DivergenceError, match=r"step \d+.*Lower learning_rate"):
        model.learn(500)
    model.save(tmp_path / "model")
    assert all(tensor.isfinite().all() for tensor in state(algo.load(tmp_path / "model")).values())


def test_ctrl_c_leaves_a_usable_model(algo, backend):
    model = algo("MlpPolicy", Spoilt(Toy(), 6, "interrupt", None), backend=backend)
    with pytest.raises(KeyboardInterrupt):
        model.learn(20, progress_bar=True)
    assert model._n_updates == 5
    assert model.learn(5, reset_num_timesteps=False, progress_bar=True)._n_updates == 10


@pytest.mark.parametrize("what", ["reward", "observation"])
def test_one_huge_value_does_not_stop_learning(what):
    model = STAC("MlpPolicy", Spoilt(gym.make("CartPole-v1"), 300, what, 1e12), seed=0).learn(25_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-10:]) > 150


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": -1}, "learning_rate is -1"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"learning_rate": lambda _: -1}, "learning_rate is -1"),
        ({"gamma": 1.5}, "gamma is 1.5.*at most 1"),
        ({"projection_radius": -1}, "projection_radius"),
        ({"step_rule": "adam"}, "'sgd', 'rms', 'adagrad'"),
        ({"backend": "numba"}, "'auto', 'compiled', 'torch'"),
        ({"normalize_rewards": "no"}, "True or False"),
        ({"policy_kwargs": {"net_arch": [0]}}, "net_arch"),
        ({"policy_kwargs": {"dtype": torch.float16}}, "float32"),
        ({"policy_kwargs": {"optimizer_kwargs": {"eps": 1}}}, "optimizer_class"),
    ],
)
def test_bad_arguments_are_refused_at_construction(algo, options, message):
    with pytest.raises(ValueError, match=message):
        algo("MlpPolicy", Toy(), **options)


@pytest.mark.parametrize("options", [{"n_steps": 7}, {"batch_size": 9}, {"policy_kwargs": {"use_sde": True}}])
def test_ppos_arguments_are_not_ignored(algo, options):
    with pytest.raises(TypeError, match=r"unexpected keyword|would have no effect"):
        algo("MlpPolicy", Toy(), **options)


def test_infinite_action_bounds_name_the_fix(algo):
    with pytest.raises(ValueError, match="remove ClipAction"):
        algo("MlpPolicy", gym.wrappers.ClipAction(gym.make("Pendulum-v1")))


def test_models_in_turn_or_in_threads_do_not_affect_each_other(algo, backend):
    def build(seed):
        return algo("MlpPolicy", "Pendulum-v1", 1e-4, seed=seed, backend=backend)

    alone = [weights(build(seed).learn(60)) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(lambda seed: weights(build(seed).learn(60)), (0, 1)))
    models = [build(0), build(1)]
    for model in models * 3:
        model.learn(20, reset_num_timesteps=False)
    np.testing.assert_equal([threaded, list(map(weights, models))], [alone, alone])
