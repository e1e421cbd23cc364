"""Linear algebra of Markov chains."""

from typing import Any

import numpy as np
import scipy  # Its submodules load on first use, which keeps `import tdac_envs` quick.


def closed_classes(chain: Any) -> list[np.ndarray]:
    """The sets of states that the chain, a dense or a sparse array, never leaves once it is there."""
    edges = scipy.sparse.coo_array(chain > 0)
    n_classes, labels = scipy.sparse.csgraph.connected_components(edges, connection="strong")
    leaking = labels[edges.row][labels[edges.row] != labels[edges.col]]
    return [np.flatnonzero(labels == label) for label in np.setdiff1d(np.arange(n_classes), leaking)]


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
