"""
Whether learnt values have converged, judged in milliseconds from some of the transitions.

States are grouped by their learnt value. Among the groups the target's moves form a small Markov chain, whose rewards
are the mean TD errors. Its values are the errors of the learnt ones (Bertsekas and Castanon's aggregation, 1989).
"""

import numpy as np

from sb3_tdac.tdc.block import Block

N_GROUPS = 8
TOLERANCE = 0.05  # of the values' root mean square; under per="step", of the rewards'


def doubt_of(
    block: Block, values: np.ndarray, next_values: np.ndarray, average_reward: float | None, n_updates: int
) -> str | None:
    """
    Why not to trust the values yet, if there is a reason.

    :param average_reward: Given under ``per="step"``. It is then this that is judged.
    """
    td_errors = block.rewards - (average_reward or 0) + block.discounts * next_values - values
    edges = np.quantile(values, np.arange(1, N_GROUPS) / N_GROUPS)
    members, next_members = (np.eye(N_GROUPS)[np.searchsorted(edges, column)] for column in (values, next_values))
    weights = members.T * block.ratios
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    moves = (weights * block.discounts) @ next_members
    means = weights @ td_errors
    variances = weights**2 @ (td_errors - members @ means) ** 2
    shares = members.mean(axis=0)
    if average_reward is None:
        influence = np.sqrt(shares)[:, None] * np.linalg.pinv(np.eye(N_GROUPS) - moves)
        size = np.sqrt(np.mean(values**2))
    else:
        influence = shares[None] @ np.linalg.pinv(np.eye(N_GROUPS) - moves + shares)
        size = np.sqrt(np.mean(block.rewards**2))
    standard_error = np.sqrt(np.sum(influence**2 @ variances))
    bias = np.linalg.norm(influence @ means) - 2 * standard_error
    noise = 2 * standard_error * np.sqrt(len(values) / n_updates)
    error = max(bias, noise)
    if error <= TOLERANCE * size and n_updates > N_GROUPS:
        return None
    return (
        f"After {n_updates:,} updates the values have not converged, or the network cannot represent them: their TD "
        f"errors show that they may be off by {error:.3g}, where their size is {size:.3g}. Learn for longer, best in "
        "one call, or check them with estimate."
    )
