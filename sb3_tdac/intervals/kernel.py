"""Similarity between points, and a choice of points that covers the data."""

import numpy as np


def squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """``[point, centre]``, in float32, by one matrix product."""
    left = np.column_stack([points, (points**2).sum(axis=1), np.ones(len(points))]).astype(np.float32)
    right = np.column_stack([-2 * centres, np.ones(len(centres)), (centres**2).sum(axis=1)]).astype(np.float32)
    products = left @ right.T
    return np.abs(products, out=products)  # Rounding can take a distance of 0 below 0.


def matern(points: np.ndarray, centres: np.ndarray, widths: np.ndarray | None = None) -> np.ndarray:
    """The Matérn 3/2 kernel ``(1 + r) exp(-r)``, where ``r`` is the distance, in each centre's width if given."""
    distances = squared_distances(points, centres)
    np.sqrt(distances, out=distances)
    if widths is not None:
        distances /= widths
    decay = np.exp(-np.minimum(distances, 30))  # Subnormal numbers are slow.
    distances += 1
    distances *= decay
    return distances


def spread_out(points: np.ndarray, weights: np.ndarray, most: int, generator: np.random.Generator) -> np.ndarray:
    """
    The numbers of up to ``most`` distinct points, drawn as in k-means++: each with a probability proportional to its
    weight and to its squared distance from those before it.
    """
    columns, gaps, chosen = np.ascontiguousarray(points.T, np.float32), np.full(len(points), 1e30), []
    for share in generator.random(most):
        odds = (gaps * weights).cumsum()
        if not odds[-1] > 0:
            break
        chosen.append(int(odds.searchsorted(share * odds[-1], side="right")))
        steps = columns - columns[:, chosen[-1], None]
        np.minimum(gaps, np.einsum("ij,ij->j", steps, steps), out=gaps)
    return np.array(chosen, dtype=np.int64)
