"""In an integer Box, STAC's action is a Gaussian's draw, rounded. Every number has one unit of room."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

from helpers import DOUBLE, SMALL, Toy, finite_differences, weights
from sb3_tdac import STAC
from test_stac_update import literal

ORDERS = spaces.Box(2, 6, (1,), np.int64)


def chances(output):
    """Of 2 to 6. The actor's -1 and 1 are 1.5 and 6.5, and the spread is half that range."""
    masses = np.diff(stats.norm.cdf(np.arange(1.5, 7), 4 + 2.5 * output, 2.5))
    return masses / masses.sum()


def fixed(env, backend, output):
    still = dict.fromkeys(("learning_rate", "critic_learning_rate", "average_reward_learning_rate"), 0)
    model = literal(env, backend, {"net_arch": []}, **still)
    model.policy.load_from_vector(np.array([0, 0, output, 0, 0, 0]))
    return model


@pytest.mark.parametrize(("output", "likeliest"), [(0.3, 5), (-3.0, 2), (3.0, 6)])
def test_each_number_is_drawn_with_the_mass_that_rounds_to_it(output, likeliest, backend):
    env = Toy(action_space=ORDERS)
    model = fixed(env, backend, output).learn(300)
    for draws in np.ravel(env.actions), model.predict(np.zeros((5000, 2)))[0].ravel():
        assert stats.chisquare(np.bincount(draws - 2, minlength=5), len(draws) * chances(output)).pvalue > 1e-3
    log_probs = model.policy.evaluate_actions(torch.zeros(5, 2), torch.arange(2, 7)[:, None])[1]
    assert log_probs.exp().tolist() == pytest.approx(chances(output))
    assert model.predict(np.zeros(2), deterministic=True)[0] == [likeliest]


@pytest.mark.parametrize("output", [0.3, -3.0])
def test_the_score_is_that_of_the_number_taken(output, backend):
    env = Toy(action_space=ORDERS, reward=lambda *_: 1.0)
    model = fixed(env, backend, output)
    model.learning_rate = 1
    model.learn(1)
    score = finite_differences(lambda x: np.log(chances(x[0])[env.actions[0][0] - 2]), np.array([output]))
    assert weights(model)[2] - output == pytest.approx(score[0], abs=1e-7)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (2,), np.uint8),
        spaces.Box(-128, 127, (2, 2), np.int8),
        spaces.Box(np.array([3, 0]), np.array([3, 1]), dtype=np.int32),
        spaces.Box(0, 10**9, (), np.int64),
        spaces.Box(0, 1, (2,), bool),
    ],
    ids=str,
)
def test_actions_stay_in_the_space_and_the_backends_agree(space):
    models = [
        STAC("MlpPolicy", Toy(action_space=space), 0.03, seed=0, backend=name, policy_kwargs=SMALL | DOUBLE).learn(40)
        for name in ("compiled", "torch")
    ]
    assert weights(models[0]) == pytest.approx(weights(models[1]), abs=1e-4)
    for model in models:
        model.policy.actor.layers[-1].weight.data *= 1000
        for deterministic in False, True:
            actions = model.predict(np.random.default_rng(0).normal(size=(50, 2)), deterministic=deterministic)[0]
            assert actions.dtype == space.dtype and all(np.asarray(action) in space for action in actions)


@pytest.mark.parametrize("best", [0, 7, 20])
def test_it_finds_the_best_number_also_on_a_bound(best):
    env = Toy(action_space=spaces.Box(0, 20, (1,), np.int64), reward=lambda _, action: -abs(action[0] - best))
    model = STAC("MlpPolicy", env, 3e-4, seed=0).learn(5000)
    assert model.predict(np.zeros(2), deterministic=True)[0] == [best]
