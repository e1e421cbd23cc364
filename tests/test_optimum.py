"""The optimal reward per step, on the kinds of MDP that defeat plain value iteration or plain policy iteration."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest

from tdac_envs import FiniteMDP


def best_of_all_policies(mdp, delay):
    """Tries every deterministic policy. The limit of a lazy chain's powers exists whatever the chain."""
    states, best = np.arange(mdp.n_states), -np.inf
    for actions in product(range(mdp.n_actions), repeat=mdp.n_states):
        moves = mdp.transitions[states, actions]
        ending = moves @ mdp.terminal
        limit = (np.eye(mdp.n_states) + moves * ~mdp.terminal + np.outer(ending, mdp.start)) / 2
        for _ in range(40):
            limit = limit @ limit
            limit /= limit.sum(axis=1, keepdims=True)
        ratios = limit @ mdp.rewards[states, actions] / (limit @ (1 + delay * ending))
        best = max(best, mdp.start @ limit @ ratios)
    return best


@pytest.mark.parametrize("seed", range(40))
def test_it_is_the_best_of_all_policies_on_sparse_periodic_and_disconnected_mdps(seed):
    rng, n = np.random.default_rng(seed), 6
    weights = np.eye(n)[rng.integers(n, size=(n, 2))]
    weights += np.eye(n)[rng.integers(n, size=(n, 2))] * rng.choice([0, 1e-5, 1], (n, 2, 1))
    traps = rng.permutation(n)[: seed % 3]
    weights[traps] = np.eye(n)[traps, None]
    terminal = np.arange(n) == (5 if seed % 2 else -1)
    start = np.array([0.7, 0.3, 0, 0, 0, 0])
    mdp = FiniteMDP(weights / weights.sum(2, keepdims=True), rng.normal(size=(n, 2)), start=start, terminal=terminal)
    assert mdp.optimal_average_reward(3) == pytest.approx(best_of_all_policies(mdp, 3), abs=1e-8)


def test_a_thousand_random_states():
    """The oracle is the exact reward per step of the greedy policy of discounted value iteration."""
    mdp = gym.make("tdac/Garnet-v0", n_states=1000, branching=5).unwrapped.mdp
    values = np.zeros(1000)
    for _ in range(100):
        action_values = mdp.rewards + 0.999999 * (mdp.transitions @ values)
        values = action_values.max(axis=1)
    assert mdp.optimal_average_reward() == pytest.approx(mdp.average_reward(np.eye(2)[action_values.argmax(1)]), 1e-9)


def line(n, forward, back):
    """Action 0 steps left. Action 1 steps right or left with these probabilities, or else stays."""
    left, right = (np.eye(n)[np.clip(np.arange(n) + move, 0, n - 1)] for move in (-1, 1))
    return np.stack([left, forward * right + back * left + (1 - forward - back) * np.eye(n)], axis=1)


@pytest.mark.parametrize(("forward", "back", "expected"), [(0.35, 0.05, 6 / 7), (0.5, 0.5, 1 / 400), (0.1, 0.4, 0.001)])
def test_a_long_river_with_a_prize_at_its_far_end(forward, back, expected):
    """The share of time at the far end is geometric, uniform, or so small that the near bank's crumb is better."""
    rewards = np.zeros((400, 2))
    rewards[0, 0], rewards[-1, 1] = 0.001, 1
    assert FiniteMDP(line(400, forward, back), rewards).optimal_average_reward() == pytest.approx(expected, 1e-7)


def test_a_gambler_reaches_the_better_trap_in_proportion_to_the_stake():
    transitions = line(301, 0.5, 0.5)
    transitions[[0, -1]] = np.eye(301)[[0, -1], None]
    rewards = np.repeat(np.arange(301)[:, None] / 300, 2, axis=1)
    assert FiniteMDP(transitions, rewards, start=np.eye(301)[90]).optimal_average_reward() == pytest.approx(0.3, 1e-7)


def test_a_huge_fine_on_an_unused_action_costs_no_accuracy():
    mdp = gym.make("tdac/Garnet-v0", n_states=20, branching=2).unwrapped.mdp
    fined = FiniteMDP(mdp.transitions[:, [0, 1, 1]], np.column_stack([mdp.rewards, np.full(20, -1e12)]))
    assert fined.optimal_average_reward() == pytest.approx(mdp.optimal_average_reward(), 1e-10)


def test_what_float64_cannot_settle_is_refused_with_its_bounds():
    transitions = np.array([[[1, 1e-20]], [[3e-20, 1]]])
    with pytest.raises(ValueError, match="lies between 0 and"):
        FiniteMDP(transitions, [[0], [1]]).optimal_average_reward()
