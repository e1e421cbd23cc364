"""Linear algebra of Markov chains, and the linear program for the best reward per step."""

import numpy as np
import scipy  # Its submodules load on first use, which keeps `import tdac_envs` quick.


def closed_classes(chain: np.ndarray) -> list[np.ndarray]:
    """The sets of states that the chain never leaves once it is there."""
    edges = chain > 0
    n_classes, labels = scipy.sparse.csgraph.connected_components(scipy.sparse.csr_array(edges), connection="strong")
    leaks = (edges & (labels[:, None] != labels)).any(axis=1)
    return [np.flatnonzero(labels == label) for label in np.setdiff1d(np.arange(n_classes), labels[leaks])]


def stationary(chain: np.ndarray) -> np.ndarray:
    """The distribution ``mu`` with ``mu @ chain = mu``; exactly 0 on transient states."""
    states, *others = closed_classes(chain)
    if others:
        raise ValueError(
            f"Under this policy states {states[0]} and {others[0][0]} never reach each other, so there is no unique "
            "stationary distribution. Use a policy that connects them, such as one that tries every action."
        )
    balance = np.eye(len(states)) - chain[np.ix_(states, states)].T + 1
    mu = np.zeros(len(chain))
    mu[states] = np.maximum(np.linalg.solve(balance, np.ones(len(states))), 0)
    return mu / mu.sum()


def optimal_gain(transitions: np.ndarray, rewards: np.ndarray, durations: np.ndarray, start: np.ndarray) -> float:
    """
    Minimise ``start . g`` subject to ``g >= P g`` and ``duration * g + h >= r + P h`` for every action.

    The gain ``g`` is a vector, so parts of the MDP that cannot be reached do not count.
    """
    sparse = scipy.sparse
    n_states, n_actions = rewards.shape
    scale = np.abs(rewards).max() or 1.0
    own_state = sparse.csr_array(sparse.kron(sparse.eye_array(n_states), np.ones((n_actions, 1))))
    change = sparse.csr_array(transitions.reshape(-1, n_states)) - own_state
    solution = scipy.optimize.linprog(
        np.concatenate([start, np.zeros(n_states)]),
        A_ub=sparse.block_array([[change, None], [-own_state * durations.reshape(-1, 1), change]]),
        b_ub=np.concatenate([np.zeros(rewards.size), -rewards.ravel() / scale]),
        bounds=(None, None),
    )
    if not solution.success:
        raise ValueError(f"The linear program for the optimal reward per step failed: {solution.message}")
    return float(solution.fun * scale)
