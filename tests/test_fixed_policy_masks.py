"""Fixed policies under action masks, and in integer Boxes."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, MaskablePPO
from scipy import stats
from stable_baselines3 import DQN, PPO
from torch import distributions as td

from helpers import SMALL, Toy
from sb3_tdac import STAC, FixedPolicy
from sb3_tdac.core.actions.truncated_normal import TruncatedNormal
from sb3_tdac.policies.policy import BoundPolicy

THREE, ORDERS, N = spaces.Discrete(3), spaces.Box(2, 6, (1,), np.int64), 20_000
POINTS = np.random.default_rng(0).uniform(-1, 1, (30, 2)).astype(np.float32)
WEIGHTS = [0.6, 0.3, 0.1]


def bound(policy, space=THREE, observation_space=None):
    policy = FixedPolicy(policy) if callable(policy) else policy
    return BoundPolicy(policy, observation_space or Toy().observation_space, space, None)


def shares(policy, masks=None):
    """The actions that were drawn at one observation, and how often."""
    masks = None if masks is None else np.tile(masks, (N, 1))
    drawn = policy.act(np.tile(POINTS[0], (N, 1)), np.random.default_rng(0), masks)
    actions, counts = np.unique(drawn.reshape(N, -1), axis=0, return_counts=True)
    return actions, counts / N


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (None, [0, 0.5, 0.5]),
        ([WEIGHTS], [0, 0.75, 0.25]),
        (lambda _: td.Categorical(torch.tensor(WEIGHTS)), [0, 0.75, 0.25]),
        (lambda _: td.Categorical(logits=torch.tensor([200, np.log(3), 0])), [0, 0.75, 0.25]),
        (FixedPolicy([WEIGHTS], deterministic=True), [0, 1, 0]),
        (FixedPolicy([WEIGHTS], deterministic=True, epsilon=0.2), [0, 0.9, 0.1]),
    ],
)
def test_probabilities_are_renormalised_over_the_allowed_actions(policy, expected):
    law = bound(policy, observation_space=spaces.Discrete(1))(np.zeros(1), np.array([[False, True, True]]))
    assert law.table()[0] == pytest.approx(expected, abs=1e-4)


def test_each_component_has_its_own_stretch_of_the_mask():
    actions, seen = shares(bound(None, spaces.MultiDiscrete([2, 3], start=[5, -1])), [0, 1, 1, 0, 1])
    assert actions.tolist() == [[6, -1], [6, 1]] and seen == pytest.approx(0.5, abs=0.015)
    coins = bound(lambda _: td.Bernoulli(logits=torch.tensor([30, np.log(3)])), spaces.MultiBinary(2))
    actions, seen = shares(coins, [1, 0, 1, 1])
    assert actions.tolist() == [[0, 0], [0, 1]] and seen == pytest.approx([0.25, 0.75], abs=0.015)


class Masked(gym.Wrapper):
    def __init__(self, space, mask):
        super().__init__(Toy(action_space=space))
        self.mask = np.array(mask, bool)

    def action_masks(self):
        return self.mask


@pytest.mark.parametrize(
    ("space", "mask"),
    [(THREE, [0, 1, 1]), (spaces.MultiDiscrete([2, 3]), [1, 1, 1, 0, 1]), (spaces.MultiBinary(2), [0, 1, 1, 1])],
    ids=str,
)
def test_maskable_ppo_acts_as_its_predict_with_masks_and_is_refused_without(space, mask, tmp_path):
    options = {"n_steps": 32, "batch_size": 32, "seed": 0, "policy_kwargs": dict(SMALL)}
    MaskablePPO("MlpPolicy", Masked(space, mask), 0.01, **options).learn(32).save(tmp_path / "model")
    model, masks = MaskablePPO.load(tmp_path / "model"), np.tile(np.array(mask, bool), (N, 1))
    own = model.predict(np.tile(POINTS[0], (N, 1)), action_masks=masks)[0].reshape(N, -1)
    expected, counts = np.unique(own, axis=0, return_counts=True)
    actions, seen = shares(bound(model, space), mask)
    assert np.array_equal(actions, expected) and seen == pytest.approx(counts / N, abs=0.02)
    best = bound(FixedPolicy(model, deterministic=True), space).act(POINTS, np.random.default_rng(0), masks[:30])
    assert np.array_equal(best, model.predict(POINTS, deterministic=True, action_masks=masks[:30])[0])
    with pytest.raises(ValueError, match=r"environment that has action_masks\(\)"):
        bound(model, space)(POINTS)


@pytest.mark.parametrize("algo", [PPO, DQN, QRDQN, ARS, STAC])
def test_a_model_keeps_its_best_action_where_that_is_allowed(algo):
    options = {DQN: {"buffer_size": 50}, QRDQN: {"buffer_size": 50}, ARS: {"n_delta": 1, "zero_policy": False}}
    options = options.get(algo, {"n_steps": 8, "batch_size": 8} if algo is PPO else {})
    model = algo("MlpPolicy", Toy(action_space=THREE, ends=4), seed=0, **options).learn(8)
    best, rng = model.predict(POINTS, deterministic=True)[0], np.random.default_rng(0)
    greedy, not_it = bound(FixedPolicy(model, deterministic=True)), lambda actions: np.arange(3) != actions[:, None]
    assert np.array_equal(greedy.act(POINTS, rng, not_it((best + 1) % 3)), best)
    for policy in (greedy, bound(model)):
        table = policy(POINTS, not_it(best)).table()
        assert not table[np.arange(30), best].any() and table.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("policy", "space", "mask", "message"),
    [
        (lambda o: np.zeros(len(o)), THREE, [0, 1, 1], r"only actions that the mask \[0 1 1\] forbids"),
        (lambda _: td.Categorical(torch.tensor([1.0, 0, 0])), THREE, [0, 1, 1], "only actions that the mask"),
        (None, spaces.MultiBinary(2), [1, 1, 0, 0], "allows no action"),
        (None, spaces.MultiBinary(2), [1, 1], "4 flags"),
        (None, ORDERS, [1] * 5, "cannot be masked"),
    ],
)
def test_a_mask_that_leaves_nothing_or_does_not_fit_is_refused(policy, space, mask, message):
    with pytest.raises(ValueError, match=message):
        bound(policy, space)(POINTS[:1], np.array([mask], bool))


def truncated(mean, std):
    def policy(observations):
        loc = torch.full((len(observations), 1), mean, dtype=torch.float64)
        return TruncatedNormal(loc, torch.full_like(loc, std), torch.tensor(1.5), torch.tensor(6.5))

    return policy, np.diff(stats.truncnorm((1.5 - mean) / std, (6.5 - mean) / std, mean, std).cdf(np.arange(1.5, 7)))


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (None, [0.2] * 5),
        (FixedPolicy(lambda o: np.full(len(o), 2.9999), epsilon=0.5), [0.1, 0.6, 0.1, 0.1, 0.1]),
        (lambda o: np.full(len(o), 40), [0, 0, 0, 0, 1]),
        (lambda _: td.Normal(3.2, 2.0), np.diff(stats.norm(3.2, 2).cdf([-np.inf, 2.5, 3.5, 4.5, 5.5, np.inf]))),
        truncated(4.7, 1.5),
        truncated(-400.0, 20.0),
    ],
)
def test_whole_number_actions_have_probabilities(policy, expected):
    policy, orders = bound(policy, ORDERS), np.arange(2, 7)
    assert np.exp(policy(POINTS[:5]).log_prob(orders[:, None])) == pytest.approx(expected, abs=1e-6)
    actions, seen = shares(policy)
    assert actions.dtype == np.int64 and actions.ravel().tolist() == orders[np.array(expected) > 0].tolist()
    assert seen == pytest.approx([share for share in expected if share], abs=0.015)


@pytest.mark.parametrize(
    ("space", "mask"), [(ORDERS, None), (THREE, [0, 1, 1]), (spaces.MultiBinary(2), [0, 1, 1, 1])], ids=str
)
def test_stac_acts_as_its_predict_on_whole_numbers_and_under_masks(space, mask, tmp_path):
    env = Toy(action_space=space) if mask is None else Masked(space, mask)
    STAC("MlpPolicy", env, 1e-3, seed=0).learn(50).save(tmp_path / "model")
    model, masks = STAC.load(tmp_path / "model"), mask and np.tile(np.array(mask, bool), (N, 1))
    own = model.predict(np.tile(POINTS[0], (N, 1)), action_masks=masks)[0].reshape(N, -1)
    expected, counts = np.unique(own, axis=0, return_counts=True)
    policy, n = bound(model, space), len(counts)
    actions, seen = shares(policy, mask)
    assert np.array_equal(actions, expected) and seen == pytest.approx(counts / N, abs=0.02)
    law = policy(np.tile(POINTS[0], (n, 1)), mask and masks[:n])
    assert np.exp(law.log_prob(expected)) == pytest.approx(counts / N, abs=0.015)
    best = bound(FixedPolicy(model, deterministic=True), space).act(
        POINTS, np.random.default_rng(0), mask and masks[:30]
    )
    assert np.array_equal(best, model.predict(POINTS, deterministic=True, action_masks=mask and masks[:30])[0])


def test_models_that_do_not_round_or_that_hold_their_actions_are_refused():
    with pytest.raises(ValueError, match="does not round"):
        FixedPolicy(PPO("MlpPolicy", Toy(action_space=ORDERS)))
    model = STAC("MlpPolicy", Toy(), action_repeat=4).learn(8)
    with pytest.raises(ValueError, match="action_repeat=4"):
        FixedPolicy(model)
