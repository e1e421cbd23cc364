"""A gate lets the actor do nothing at all, with a probability of its own."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from scipy import special, stats

from helpers import DOUBLE, SMALL, Toy, finite_differences, weights
from sb3_tdac import STAC, FixedPolicy, Transitions, simulate_policies
from tdac_envs import CompiledEnv
from test_backends import assert_agree
from test_stac_update import literal

PAIRS = spaces.Box(0, 2, (2,), np.int64)
OUTPUTS = np.array([-0.4, 0.2, -0.7])  # two means and the gate


def chances(outputs):
    """Of the nine pairs. The actor's -1 and 1 are -0.5 and 2.5, and the spread is half that range."""
    first, second = (np.diff(stats.norm.cdf(np.arange(-0.5, 3), 1 + 1.5 * mean, 1.5)) for mean in outputs[:2])
    table = np.outer(first / first.sum(), second / second.sum()).ravel() * special.expit(-outputs[2])
    return table + special.expit(outputs[2]) * (np.arange(9) == 0)


def fixed(env, backend, seed=0):
    still = dict.fromkeys(("learning_rate", "critic_learning_rate", "average_reward_learning_rate"), 0)
    model = literal(env, backend, {"net_arch": [], "gate": True}, **still)
    model.policy.load_from_vector(np.r_[np.zeros(6), OUTPUTS, np.zeros(3)])
    model.set_random_seed(seed)
    return model


def test_learning_predicting_and_logging_all_follow_the_mixture(backend):
    env = Toy(action_space=PAIRS)
    model = fixed(env, backend).learn(400)
    log = Transitions.collect(Toy(action_space=PAIRS), FixedPolicy(model), 1000, seed=0)
    for draws in env.actions, model.predict(np.zeros((5000, 2)))[0], log.actions:
        counts = np.bincount(np.array(draws) @ [3, 1], minlength=9)
        assert stats.chisquare(counts, len(draws) * chances(OUTPUTS)).pvalue > 1e-3
    pairs = torch.tensor([*itertools.product(range(3), range(3))])
    assert model.policy.evaluate_actions(torch.zeros(9, 2), pairs)[1].exp().tolist() == pytest.approx(chances(OUTPUTS))
    assert np.exp(log.behavior_log_probs) == pytest.approx(chances(OUTPUTS)[log.actions @ [3, 1]], rel=1e-5)


def test_the_score_is_that_of_the_mixture(backend):
    taken = set()
    for seed in range(6):
        env = Toy(action_space=PAIRS, reward=lambda *_: 1.0)
        model = fixed(env, backend, seed)
        model.learning_rate = 1
        model.learn(1)
        index = env.actions[0] @ [3, 1]
        score = finite_differences(lambda outputs, index=index: np.log(chances(outputs)[index]), OUTPUTS)
        assert weights(model)[6:9] - OUTPUTS == pytest.approx(score, abs=1e-7)
        taken.add(index == 0)
    assert taken == {False, True}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 3, (1,), np.int64),
        spaces.Box(-1, 3, (2,), np.float64),
        spaces.Box(0, 5000, (1,), np.int64),
        spaces.Box(0, 20, (2,), np.float64),
        spaces.Box(-60, 60, (1,), np.float64),
        spaces.Dict(amount=spaces.Box(-90, 0, (1,), np.int64), kind=spaces.Discrete(2)),
        spaces.MultiDiscrete([2, 3], start=[1, 0]),
        spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 2, (), np.int64)]),
    ],
    ids=str,
)
def test_the_backends_agree(space):
    def make():
        return Toy(None, space, lambda step, action: np.sin(step) + np.sum(spaces.flatten(space, action)) % 2)

    assert_agree(STAC, make, 100, policy_kwargs=SMALL | {"gate": True})


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_mask_that_forbids_doing_nothing_shuts_the_gate(backend, deterministic):
    options = {"backend": backend, "policy_kwargs": DOUBLE | {"gate": True}}
    model = STAC("MlpPolicy", Toy(action_space=spaces.MultiBinary(2)), **options)
    model.policy.actor.layers[-1].bias.data[-1] = 30
    free, bound = (
        model.predict(np.zeros((50, 2)), deterministic=deterministic, action_masks=mask)[0]
        for mask in ([1, 1, 1, 1], [1, 1, 0, 1])
    )
    assert not free.any() and bound[:, 1].all()


def empty(state, params, rng):
    pass


def restock(state, action, params, rng):
    net = state[0] - rng.poisson(5)
    state[0] = min(max(net, 0.0) + action[0], 120)
    return -max(0.3 * net, -10 * net) - 100 * (action[0] > 0), False


def shop(dtype=np.int64):
    return TimeLimit(CompiledEnv(empty, restock, spaces.Box(0, 120, (1,)), spaces.Box(0, 100, (1,), dtype)), 1000)


def economic_order(stock):
    return np.array([58 * (stock[0] < 9)])


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_fixed_charge_is_spread_over_large_orders_only_with_a_gate(dtype):
    """The economic order quantity costs sqrt(2 * 100 * 5 * 0.3) = 17.3 a day where demand is certain."""
    models = {
        "default": STAC("MlpPolicy", shop(dtype), seed=0).learn(100_000),
        "without": STAC("MlpPolicy", shop(dtype), seed=0, policy_kwargs={"gate": False}).learn(70_000),
        "pupil": STAC("MlpPolicy", shop(dtype), seed=0).imitate(economic_order, 2000),
    }
    report = simulate_policies(lambda: shop(dtype), models, n_steps=10_000)
    assert min(report["default"].value, report["pupil"].value) > -19 and report["without"].value < -30


@pytest.mark.parametrize("gate", [False, True])
def test_weights_for_a_linear_scale_with_or_without_a_gate_can_be_set(gate, tmp_path):
    old = STAC("MlpPolicy", shop(), seed=0, policy_kwargs={"gate": gate, "log_std_init": -0.2}).learn(20_000)
    old.save(tmp_path / "old")
    new = STAC("MlpPolicy", shop(), seed=1)
    new.set_parameters(tmp_path / "old")
    new.save(tmp_path / "new")
    assert (weights(STAC.load(tmp_path / "new")) == weights(old)).all()
    stocks = np.arange(30.0)[:, None]
    assert (new.predict(stocks, deterministic=True)[0] == old.predict(stocks, deterministic=True)[0]).all()
    assert (weights(new.learn(100)) != weights(old)).any()


def test_a_single_choice_takes_no_gate():
    with pytest.raises(ValueError, match="Leave out gate"):
        STAC("MlpPolicy", Toy(), policy_kwargs={"gate": True})


@pytest.mark.parametrize("space", [spaces.Box(0, 40, (1,), np.int64), spaces.Box(-20, 20, (1,), np.int64)], ids=str)
def test_on_a_logarithmic_scale_each_whole_amount_is_drawn_as_often_as_its_probability_says(space):
    model = STAC("MlpPolicy", Toy(action_space=space), seed=0, policy_kwargs=DOUBLE)
    model.policy.actor.layers[-1].bias.data[1] = 3
    amounts = torch.arange(space.low[0], space.high[0] + 1)[:, None]
    chances = model.policy.evaluate_actions(torch.zeros(len(amounts), 2), amounts)[1].exp().detach().numpy()
    counts = np.bincount(model.predict(np.zeros((40_000, 2)))[0].ravel() - space.low[0])
    assert stats.chisquare(counts, 40_000 * chances).pvalue > 1e-3


def test_the_amounts_of_a_gated_model_are_logged_as_it_takes_them():
    space = spaces.Box(0, 5000, (1,), np.int64)
    model = STAC("MlpPolicy", Toy(action_space=space), seed=0)
    log = Transitions.collect(Toy(action_space=space), FixedPolicy(model), 2000, seed=0)
    assert stats.ks_2samp(log.actions.ravel(), model.predict(log.observations)[0].ravel()).pvalue > 1e-3
