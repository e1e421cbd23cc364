"""The kernels against the torch reference."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from helpers import DOUBLE, SKEWED, UNIFORM, Toy, garnet, state, weights
from sb3_tdac import GTD2, STAC, TD, TDC, TDRC, ByUpdate, presets

ACTIVATIONS = [nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.GELU]
ACTIONS = [spaces.Box(-1, 3, (2,), np.float64), spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]


def assert_agree(algo, make_env, steps, policy="MlpPolicy", **options):
    options["policy_kwargs"] = {**options.get("policy_kwargs", {}), **DOUBLE}
    compiled, reference = (algo(policy, make_env(), seed=3, backend=name, **options) for name in ("compiled", "torch"))
    first = weights(compiled)
    ours, theirs = (state(model.learn(steps, log_interval=None)) for model in (compiled, reference))
    assert (compiled.active_backend, reference.active_backend) == ("compiled", "torch")
    assert (weights(compiled) != first).any()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    assert compiled._meter.train_sums == pytest.approx(reference._meter.train_sums, rel=1e-5)


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        presets.stac_algorithm_1(),
        presets.stac_algorithm_1() | {"policy_kwargs": {"network": "equation_5", "activation_fn": nn.Tanh}},
        {"step_rule": "adagrad", "gamma": 0.9, "projection_radius": 0.01, "learning_rate": lambda left: 1e-3 * left},
        {"average_reward_from": "reward", "reset_delay": 5, "critic_learning_rate": ByUpdate(lambda n: 0.01 / (n + 9))},
    ],
)
def test_stac(name, options):
    assert_agree(STAC, lambda: name, 250, **options)


def test_stac_on_several_environments():
    assert_agree(STAC, lambda: make_vec_env("CartPole-v1", 3), 300)


@pytest.mark.parametrize("rule", [TD, TDC, GTD2, TDRC])
@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("MlpPolicy", {}),
        ("MlpPolicy", {"action_values": True, "projection_radius": 0.01, "step_rule": "rms", "learning_rate": 1e-4}),
        ("LinearPolicy", {"step_rule": "adagrad", "normalize_observations": True, "normalize_rewards": True}),
    ],
)
def test_evaluation(rule, policy, options):
    assert_agree(rule, garnet, 250, policy, target_policy=SKEWED, behavior_policy=UNIFORM, **options)


@pytest.mark.parametrize("rule", [TD, TDC, GTD2, TDRC])
def test_spiral(rule):
    own = {"aux_regularization": 0.01} if rule is TDRC else {}
    assert_agree(rule, lambda: gym.make("tdac/Spiral-v0"), 250, "SpiralPolicy", **presets.tdc_spiral(2), **own)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    algo=st.sampled_from([STAC, TD, TDC, GTD2, TDRC]),
    net_arch=st.lists(st.integers(3, 21), max_size=3),
    activation_fn=st.sampled_from(ACTIVATIONS),
    action_space=st.sampled_from(ACTIONS),
    step_rule=st.sampled_from(["sgd", "rms", "adagrad"]),
    flags=st.lists(st.booleans(), min_size=5, max_size=5),
)
def test_random_networks_and_options(algo, net_arch, activation_fn, action_space, step_rule, flags):
    network = {"net_arch": net_arch, "activation_fn": activation_fn, "layer_norm": flags[0]}
    options = {"normalize_observations": flags[1], "normalize_rewards": flags[2], "learning_rate": 1e-3}
    options |= {} if algo is STAC else {"action_values": flags[3]}

    def make_env():
        return Toy(None, action_space, lambda step, action: 1.0 + step % 3 + np.sum(action), 7, flags[4])

    assert_agree(algo, make_env, 30, step_rule=step_rule, policy_kwargs=network, **options)


def test_float32_agrees_up_to_rounding():
    compiled, reference = (
        STAC("MlpPolicy", "Pendulum-v1", seed=0, backend=b).learn(100) for b in ("compiled", "torch")
    )
    assert weights(compiled).dtype == np.float32
    assert weights(compiled) == pytest.approx(weights(reference), abs=1e-4)


class MyTanh(nn.Tanh):
    pass


@pytest.mark.parametrize(
    ("algo", "network", "reason"),
    [(STAC, {"activation_fn": MyTanh}, "MyTanh"), (TDC, {"activation_fn": MyTanh}, "MyTanh")],
)
def test_what_the_kernels_cannot_run_goes_to_torch_with_the_reason(algo, network, reason):
    with pytest.warns(UserWarning, match=reason):
        assert algo("MlpPolicy", "CartPole-v1", policy_kwargs=network).learn(5).active_backend == "torch"
    with pytest.raises(ValueError, match=reason):
        algo("MlpPolicy", "CartPole-v1", policy_kwargs=network, backend="compiled")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("algo", [STAC, TDC, TDRC])
def test_cuda_gives_the_cpus_run(algo, tmp_path):
    gpu, auto = (
        algo("MlpPolicy", "Pendulum-v1", seed=0, device=d, policy_kwargs=DOUBLE).learn(50) for d in ("cuda", "auto")
    )
    assert (gpu.policy.device.type, gpu.active_backend, auto.active_backend) == ("cuda", "torch", "compiled")
    gpu.save(tmp_path / "model")
    assert weights(algo.load(tmp_path / "model", device="cpu")) == pytest.approx(weights(auto), abs=1e-6)
