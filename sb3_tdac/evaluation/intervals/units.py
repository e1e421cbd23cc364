"""
Standard errors that allow for dependence.

To first order, an estimate's error is a sum of one *influence* from each row. Rows of one cluster, which is an episode
unless the user names a larger one, may depend on each other in any way. So their influences are added up first, and the
variance is the sum of the squares of those sums. A log with few, long clusters is cut into stretches of time instead.
"""

from typing import NamedTuple

import numpy as np
import scipy

ENOUGH_CLUSTERS = 8
N_STRETCHES = 50
N_FOLDS = 5


class Noise(NamedTuple):
    """A standard error, and the degrees of freedom with which it is known."""

    error: float
    dof: float

    def half_width(self, alpha: float = 0.05) -> float:
        """Half the width of an interval that misses with this probability."""
        return float(scipy.special.stdtrit(self.dof, 1 - alpha / 2) * self.error)

    def plus(self, other: "Noise") -> "Noise":
        """That of a sum of independent errors, with Welch's degrees of freedom."""
        if not (total := self.error**2 + other.error**2) > 0:
            return self
        return Noise(total**0.5, 1 / sum((part.error**2 / total) ** 2 / part.dof for part in (self, other)))


class Units:
    """
    Groups the rows into units that are nearly independent, and the units into folds.

    :param in_time: Whether the rows of a cluster have an order in time, so that stretches mean something.
    """

    def __init__(self, clusters: np.ndarray, in_time: bool, generator: np.random.Generator) -> None:
        _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
        self.are_clusters = effective_count(sizes) >= ENOUGH_CLUSTERS if in_time else len(sizes) > 1
        self.of_row = clusters if self.are_clusters else _stretches(clusters, sizes)
        self._sizes = np.bincount(self.of_row)
        self._cluster = clusters[np.unique(self.of_row, return_index=True)[1]]
        self.count = len(self._sizes)
        self.n_folds = min(N_FOLDS, self.count)
        self.fold_of_row = (generator.permutation(self.count) % N_FOLDS)[self.of_row]

    def add_up(self, influences: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_row, influences, self.count)

    def noise(self, unit_influences: np.ndarray) -> Noise:
        """Stretches of one cluster count as independent only while whole clusters differ no more than they imply."""
        fine = noise_of(unit_influences, self._sizes)
        if self.are_clusters or not self._cluster.any():
            return fine
        whole = noise_of(np.bincount(self._cluster, unit_influences), np.bincount(self._cluster, self._sizes))
        return whole if whole.error**2 > scipy.special.fdtri(whole.dof, fine.dof, 0.9) * fine.error**2 else fine


def _stretches(clusters: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each row's stretch. A cluster's rows are cut into pieces of equal length."""
    counts = np.minimum(np.ceil(sizes * N_STRETCHES / len(clusters)).astype(np.int64), sizes)
    positions = np.argsort(clusters, kind="stable").argsort() - (sizes.cumsum() - sizes)[clusters]
    return (counts.cumsum() - counts)[clusters] + positions * counts[clusters] // sizes[clusters]


def effective_count(weights: np.ndarray) -> float:
    """The number of equal weights whose mean would be as precise."""
    return float(weights.sum() ** 2 / max(weights @ weights, 1e-300))


def noise_of(influences: np.ndarray, sizes: np.ndarray) -> Noise:
    """Where a few units supply most of the variance, it is poorly known, and the degrees of freedom say so."""
    count = effective_count(sizes)
    squares = (influences - influences.sum() * sizes / sizes.sum()) ** 2
    if not squares.sum() > 0:
        return Noise(0.0, max(count - 1, 1))
    dof = min(count - 1, 3 * effective_count(squares / squares.max()))  # Normal influences give about ``count``.
    return Noise(float(np.sqrt(squares.sum() * count / max(count - 1, 1e-9))), max(dof, 1))
