"""Against Dai and Gluzman's published optima, queueing theory and simulation."""

import gymnasium as gym
import numpy as np
import pytest

from tdac_envs import criss_cross

PUBLISHED = {"IL": 0.671, "BL": 0.843, "IM": 2.084, "BM": 2.829}


def make(load="BM"):
    return gym.make("tdac/CrissCross-v0", load=load).unwrapped


def greedy(solution, most):
    """The policy of some relative values. A state with more than ``most`` jobs acts as its scaled-down one does."""

    def policy(observations, masks):
        one, two, three = (observations.T * np.minimum(1, most / (observations.sum(axis=1) + 1))).astype(int)
        values, rows = solution.values, solution.rows
        better = values[rows[one, two] + three - 1] < values[rows[np.maximum(one - 1, 0), two + 1] + three]
        return np.where(masks.all(axis=1), (three > 0) & ((one == 0) | better), masks[:, 1])

    return policy


@pytest.mark.parametrize("load", ["IL", "BL", "IM", "BM"])
def test_the_optimum_is_the_published_one(load):
    assert -make(load).optimal_average_reward() == pytest.approx(PUBLISHED[load], abs=5e-4)


@pytest.mark.parametrize("load", ["IL", "BL", "IM", "BM"])
def test_a_policy_reaches_the_optimum_and_a_larger_space_does_not_move_it(load):
    env = make(load)
    solution = criss_cross.solve(criss_cross.Queues(*env.params), 70)
    assert -solution.cost == pytest.approx(env.optimal_average_reward(), rel=1e-6)
    assert env.average_reward(greedy(solution, 50)) == pytest.approx(-solution.cost, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("load", "cost"), [("IH", 9.972), ("BH", 15.095)])
def test_a_policy_reaches_the_optimum_of_a_heavy_load(load, cost):
    """
    The published figures are 9.970 and 15.228. A larger space agrees with ours, and so does the cost of its policy,
    from an evaluator that shares no code with the solver.
    """
    env = make(load)
    roomy = criss_cross.solve(criss_cross.Queues(*env.params), 200)
    reached = -env.average_reward(greedy(roomy, 150))
    assert [-env.optimal_average_reward(), roomy.cost, reached] == pytest.approx([cost] * 3, abs=1e-3)


def test_priority_to_class_1_has_the_cost_of_queueing_theory():
    """Server 1 holds an M/M/1 queue, and class 1 leaves it as a Poisson stream, so server 2 holds another."""
    env = make("IM")
    assert -env.average_reward(env.priority_rule(1)) == pytest.approx(0.6 / (1 - 0.6) + 0.6 / (1.5 - 0.6), rel=1e-6)


@pytest.mark.parametrize("first", [1, 3])
def test_a_rule_obeys_the_masks_and_earns_its_exact_reward_in_the_environment(first):
    env, masks = make("BL"), {}
    rule, observation, total = env.priority_rule(first), env.reset(seed=0)[0], 0
    for _ in range(40_000):
        action, mask = rule(observation), masks.setdefault(tuple(observation), env.action_masks().tolist())
        assert mask[action]
        following, reward, *_ = env.step(action)
        assert reward == -observation.sum()
        observation, total = following, total + reward
    assert [masks[state] for state in ((0, 1, 0), (1, 0, 0), (0, 0, 1), (1, 0, 1))] == [[1, 1], [1, 0], [0, 1], [1, 1]]

    def checked(observations, given):
        assert all(masks.get(tuple(row), mask) == mask for row, mask in zip(observations, given.tolist(), strict=True))
        return rule(observations)

    assert total / 40_000 == pytest.approx(env.average_reward(checked), rel=0.07)


@pytest.mark.slow
def test_a_class_that_is_never_served_runs_away():
    env = make("IL")
    env.reset(seed=0)
    assert [env.step(0) for _ in range(1000)][-1][0][2] > 50
    with pytest.raises(ValueError, match="run away"):
        env.average_reward(lambda observations, masks: np.zeros(len(observations)))


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="load is 'bm'"):
        make("bm")
    with pytest.raises(ValueError, match="first is 2"):
        make().priority_rule(2)
    env = make()
    env.params[0] = 0.99
    with pytest.raises(ValueError, match=r"up to 0\.92"):
        env.optimal_average_reward()
