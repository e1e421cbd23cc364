"""TDAC's update: the kernels against the reference, and both against oracles that share no code with them."""

import math
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numba import njit
from scipy import stats
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from helpers import Toy, weights
from sb3_tdac import TDAC
from sb3_tdac.core.actions.amounts import make_amount_head
from sb3_tdac.kernels.actions import choose
from sb3_tdac.tdac import rules

ORDERS = spaces.Box(0, 5000, (1,))
SPACES = {
    "signed": spaces.Box(-2, 2, (3,)),
    "orders": ORDERS,
    "whole": spaces.Box(np.array([0, -40]), np.array([16, 300]), dtype=np.int64),
    "discrete": spaces.Discrete(3, start=-1),
    "several": spaces.MultiDiscrete([2, 4]),
    "mixed": spaces.Dict(a=spaces.Discrete(3), b=ORDERS, c=spaces.MultiBinary(2), d=spaces.Box(10, 30, (2,))),
}


class Task(Toy):
    """Its rewards depend on the step and not on the action, so that rounding cannot set two runs apart."""

    def __init__(self, action_space, size=9):
        super().__init__(spaces.Box(-3, 5, (size,)), action_space, lambda step, _: math.sin(step), 7, terminates=True)


class Masked(Task):
    def action_masks(self):
        return np.array([True, self.steps % 2, self.steps % 3, True, self.steps % 4, False], bool)


def assert_backends_agree(make, prepare=lambda model: None, **arguments):
    models = []
    for backend in ("compiled", "torch"):
        model = TDAC("MlpPolicy", make(), learning_starts=40, seed=0, backend=backend, **arguments)
        first = weights(model)
        prepare(model)
        models.append(model.learn(48))
    moved = np.abs(weights(models[0]) - first)
    assert np.median(moved) > 1e-4
    assert np.quantile(np.abs(weights(models[0]) - weights(models[1])), 0.99) < 2e-5
    assert models[0]._estimates.tolist() == pytest.approx(models[1]._estimates.tolist(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", SPACES)
def test_the_kernels_follow_the_reference(name):
    assert_backends_agree(lambda: Task(SPACES[name]))


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 75, "n_steps": 4, "ent_coef": 0.3},
        {"batch_size": 5, "target_entropy": -3.0, "per": "step", "reset_delay": 3},
        {"policy_kwargs": {"net_arch": {"pi": [13], "qf": [45, 9, 34]}, "n_critics": 3, "activation_fn": nn.Tanh}},
        {"policy_kwargs": {"net_arch": [40], "layer_norm": False, "n_critics": 1, "activation_fn": nn.LeakyReLU}},
        {"history": 1, "action_repeat": 2, "gradient_steps": 1},
    ],
)
def test_they_follow_it_under_other_settings(arguments):
    assert_backends_agree(lambda: Task(SPACES["mixed"], size=37), **arguments)


def test_they_follow_it_under_masks_in_more_environments_than_a_tile_holds():
    assert_backends_agree(lambda: DummyVecEnv([lambda: Masked(SPACES["several"])] * 35), gradient_steps=6)


def test_they_follow_it_while_a_clone_is_tethered():
    def pretend_taught(model):
        model._estimates["taught_age"] = 2
        model._state.actor_anchor.mul_(1.1)

    assert_backends_agree(lambda: Task(SPACES["mixed"]), pretend_taught)


@pytest.mark.slow
@pytest.mark.skipif("x86" not in os.uname().machine, reason="It needs AVX2.")
def test_they_follow_it_with_avx2_alone(tmp_path):
    limits = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-n", "0", "-q", __file__, "-k", "other_settings"]
    done = subprocess.run(command, env=os.environ | limits, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_minibatch_kernels_compile_for_arm():
    from llvmlite import binding

    from sb3_tdac.kernels.minibatch import TileNetwork, backward, forward, tiles

    @njit(_nrt=False)
    def both(network, vector, inputs):
        forward(network, vector, inputs)
        backward(network, vector, inputs, vector)

    engine = TDAC("MlpPolicy", Task(ORDERS))._engine
    both(TileNetwork.of(engine._layers[0]), np.zeros(10_000, np.float32), tiles(9))
    code = both.inspect_llvm(both.signatures[0])
    assert "llvm.fmuladd.v32f32" in code
    assert "llvm.x86" not in code
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    except RuntimeError:
        pytest.skip("This LLVM has no ARM target, so only the absence of x86 instructions was checked.")
    module = binding.parse_assembly(code)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    assert "fmla" in machine.emit_assembly(module)


class Counter(gym.Env):
    """It shows the steps so far, pays 1 more than that, and ends after 3."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        ends = self.count == 3
        return np.float32([self.count]), float(self.count), ends and self.terminates, ends and not self.terminates, {}


@pytest.mark.parametrize(
    ("terminates", "arguments", "expected"),
    [
        # For each first state: the discounted rewards, their time, the successor's discount, and what it shows.
        (False, {}, {0: (2, 1.5, 0.25, 2), 1: (3.5, 1.5, 0.25, 3), 2: (3, 1, 0.5, 3)}),
        (True, {}, {0: (2, 1.5, 0.25, 2), 1: (3.5, 2, 0, 0), 2: (3, 2, 0, 0)}),
        (True, {"per": "step"}, {0: (2, 1.5, 0.25, 2), 1: (3.5, 1.5, 0.25, 0), 2: (3.5, 1.5, 0.25, 1)}),
        (True, {"per": "step", "reset_delay": 1}, {1: (3.5, 1.75, 0.125, 0), 2: (3.25, 1.75, 0.125, 1)}),
        (False, {"action_repeat": 2}, {0: (3.75, 2.25, 0.125, 3), 2: (3, 1, 0.5, 3)}),
    ],
)
def test_two_step_returns_worked_by_hand(terminates, arguments, expected):
    model = TDAC("MlpPolicy", Counter(terminates), gamma=0.5, n_steps=2, batch_size=128, seed=0, **arguments).learn(29)
    context, rows = model._engine.context, model.replay_buffer.rows
    rows.outcomes["is_explored"] = False
    rules.draw_minibatch(context)
    batch, seen = context.batch, rows.observations[:, 0]
    for state, values in expected.items():
        drawn = np.flatnonzero((seen[batch.places] == state) & (batch.places < rows.counts[0] - 4))
        assert len(drawn) > 5
        total, time, discount, successor = values
        centred = (total - rules.eta(context) * time) / model._estimates["scale"]
        assert batch.returns[drawn] == pytest.approx(centred, abs=1e-6)
        assert (batch.discounts[drawn] == discount).all()
        assert (seen[batch.successors[drawn]] == successor).all()
    rows.outcomes["is_explored"] = True
    rules.draw_minibatch(context)
    assert set(batch.discounts[seen[batch.places] == 0]) == {0.5**model.action_repeat}


@pytest.mark.parametrize(("terminates", "values"), [(True, [5.23, 4.7, 3]), (False, None)])
def test_values_are_the_discounted_returns(terminates, values):
    env = Counter(True) if terminates else Toy(reward=lambda *_: 1.0, ends=8)
    model = TDAC("MlpPolicy", env, gamma=0.9, seed=0).learn(3000)
    states = torch.tensor([[0.0], [1], [2]]) if terminates else torch.zeros(1, 2)
    assert model.policy.predict_values(states).ravel().tolist() == pytest.approx(values or [10], rel=0.02)


def test_a_saved_pupils_value_is_that_of_its_own_amount(tmp_path):
    env = Toy(action_space=spaces.Box(-1, 1, (1,)), reward=lambda _, action: -abs(action[0] - 0.7), ends=8)
    TDAC("MlpPolicy", env, gamma=0.0, seed=0).imitate(lambda _: np.float32([0.7]), 1000).learn(3000).save(
        tmp_path / "m"
    )
    assert TDAC.load(tmp_path / "m").policy.predict_values(torch.zeros(1, 2)).item() == pytest.approx(0, abs=0.02)


def test_a_choice_is_fitted_to_the_boltzmann_policy_of_its_rewards():
    pays = np.array([0.0, 1.0, 0.5])
    env = Toy(action_space=spaces.Discrete(3), reward=lambda _, action: pays[action])
    model = TDAC("MlpPolicy", env, gamma=0, ent_coef=0.5, seed=0).learn(3000)
    chances = model.policy.get_distribution(torch.zeros(1, 2)).distribution.probs
    assert chances.ravel().tolist() == pytest.approx(np.exp(2 * pays) / np.exp(2 * pays).sum(), abs=0.03)


def test_an_amount_settles_where_its_reward_and_its_entropy_balance():
    """For a reward of -(a - m)^2 and a narrow policy, that is a Gaussian about m with the variance alpha / 2."""
    env = Toy(action_space=spaces.Box(0.1, 0.5, (1,)), reward=lambda _, action: -float((action[0] - 0.33) ** 2))
    model = TDAC("MlpPolicy", env, gamma=0, ent_coef=2 * 0.03**2, seed=0).learn(5000)
    actions = model.predict(np.zeros((4000, 2), np.float32))[0]
    assert actions.mean() == pytest.approx(0.33, abs=0.01)
    assert actions.std() == pytest.approx(0.03, rel=0.2)


BOXES = [ORDERS, spaces.Box(-50, 2, (1,)), spaces.Box(-3, 0, (1,)), spaces.Box(-4, 9, (1,), np.int64)]


@pytest.mark.parametrize("space", BOXES, ids=str)
def test_an_amounts_probabilities_are_the_frequencies_of_its_draws(space):
    head, outputs, n = make_amount_head(space, 1.0), torch.tensor([[0.2, 1.0]]), 200_000
    quantiles = torch.arange(0.5, n, dtype=torch.float64)[:, None] / n
    draws = head(outputs.expand(n, 2)).quantile(quantiles).ravel().numpy()
    assert (draws.min(), draws.max()) == (space.low[0], space.high[0])
    atoms, counts = np.unique(draws, return_counts=True)
    assert 0 in atoms[counts > 0.02 * n]
    for atom, count in zip(atoms[counts > 1], counts[counts > 1], strict=True):
        assert head(outputs).log_prob(torch.tensor([[atom]])).exp().item() == pytest.approx(count / n, abs=1e-4)
    for place in np.flatnonzero(np.diff(draws, 1) * np.roll(np.diff(draws, 1), 1) > 0)[100::20_000]:
        density = 2 / n / (draws[place + 1] - draws[place - 1])
        assert head(outputs).log_prob(torch.tensor([[draws[place]]])).exp().item() == pytest.approx(density, rel=1e-2)


compiled = njit(choose)


@pytest.mark.parametrize("space", [*BOXES, spaces.Box(7, 7, (1,))], ids=str)
def test_the_kernels_draw_the_same_amounts(space):
    head, outputs, action = make_amount_head(space, 1.0), np.array([0.2, 1.0]), np.zeros(1)
    table = head.components(space)
    for share in np.linspace(0.001, 0.999, 41):
        assert compiled(table, outputs, np.zeros(0), np.array([share]), action)
        expected = head(torch.tensor(outputs[None])).quantile(torch.tensor([[share]])).item()
        assert action[0] == pytest.approx(expected, rel=1e-6, abs=1e-9)


def test_the_untrained_policy_tries_every_order_of_magnitude_and_seldom_floods():
    actions = TDAC("MlpPolicy", Toy(action_space=ORDERS), seed=0).predict(np.zeros((20_000, 2), np.float32))[0]
    shares = np.histogram(actions, [0, 1e-9, 1, 10, 100, 1000, 5001])[0] / len(actions)
    assert shares.min() > 0.04
    assert stats.trim_mean(actions.ravel(), 0.25) < 50
