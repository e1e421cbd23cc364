"""
Groups of states in which the logging policy acted differently, found by a small regression tree.

Logs often come from rules with thresholds, such as "call those who spend over 50 and have not logged in". What such a
group earns anyway would be credited to its action, unless the features can tell the group from its neighbours.
"""

import numpy as np

MOST_SEGMENTS = 7
LEAST_CHI_SQUARE = 40.0  # of a split; chance hardly ever reaches it
LEAST_ROWS = 20  # on each side of a split

Bounds = dict[int, tuple[float, float]]  # for some columns, the least and the greatest value


def within(bounds: Bounds, states: np.ndarray) -> np.ndarray:
    inside = np.ones(len(states), bool)
    for column, (low, high) in bounds.items():
        inside &= (states[:, column] >= low) & (states[:, column] <= high)
    return inside


def narrowed(bounds: Bounds, column: int, low: float, high: float) -> Bounds:
    old_low, old_high = bounds.get(column, (-np.inf, np.inf))
    return bounds | {column: (max(low, old_low), min(high, old_high))}


def find_segments(states: np.ndarray, responses: np.ndarray) -> list[Bounds]:
    """
    One side of each split, the clearest first.

    :param responses: ``[row, number]``, which describe the rows' actions.
    """

    def leaf(bounds: Bounds) -> tuple[float, int, float, Bounds]:
        inside = within(bounds, states)
        return *_best_split(states[inside], responses[inside]), bounds

    leaves = [leaf({})]
    segments: list[Bounds] = []
    while len(segments) < MOST_SEGMENTS and (best := max(leaves, key=lambda one: one[0]))[0] > LEAST_CHI_SQUARE:
        _, column, threshold, bounds = best
        leaves.remove(best)
        segments.append(narrowed(bounds, column, threshold, np.inf))
        leaves += [leaf(segments[-1]), leaf(narrowed(bounds, column, -np.inf, threshold))]
    return segments


def _best_split(states: np.ndarray, responses: np.ndarray) -> tuple[float, int, float]:
    """Its chi-square, column and threshold."""
    n_rows, best = len(states), (0.0, 0, 0.0)
    if n_rows <= 2 * LEAST_ROWS:
        return best
    standard = (responses - responses.mean(axis=0)) / (responses.std(axis=0) + 1e-6)
    below = np.arange(LEAST_ROWS, n_rows - LEAST_ROWS + 1)
    for column, values in enumerate(states.T):
        order = values.argsort()
        lower, upper = values[order[below - 1]], values[order[below]]
        excess = standard[order].cumsum(axis=0)[below - 1]
        scores = (upper > lower) * (excess**2).sum(axis=1) * n_rows / (below * (n_rows - below))
        place = scores.argmax()
        best = max(best, (float(scores[place]), column, float(lower[place] + upper[place]) / 2))
    return best
