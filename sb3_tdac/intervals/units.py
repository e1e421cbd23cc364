"""
Standard errors that allow for dependence.

To first order, an estimate's error is a sum of one *pull* from each row. Rows of one episode may depend on each other
in any way, so their pulls are added up first, and the variance is the sum of the squares of those sums. A log with
few, long episodes is cut into stretches of time instead.
"""

from typing import NamedTuple

import numpy as np
import scipy

ENOUGH_EPISODES = 8
N_STRETCHES = 50
N_FOLDS = 5


class Noise(NamedTuple):
    """A standard error, and the degrees of freedom with which it is known."""

    error: float
    freedom: float

    def reach(self, miss: float = 0.05) -> float:
        """Half the width of an interval that misses with this probability."""
        return float(scipy.special.stdtrit(self.freedom, 1 - miss / 2) * self.error)


class Units:
    """Groups the rows into units that are nearly independent, and the units into folds."""

    def __init__(self, episodes: np.ndarray, generator: np.random.Generator) -> None:
        n_rows = len(episodes)
        begins = np.diff(episodes, prepend=-1) != 0
        self.n_episodes = int(begins.sum())
        self.are_episodes = _effective_count(np.bincount(episodes)) >= ENOUGH_EPISODES
        if not self.are_episodes:
            begins |= _stretch_beginnings(episodes, begins, n_rows / N_STRETCHES)
        self.of_row = begins.cumsum() - 1
        self._sizes, self._episode = np.bincount(self.of_row), episodes[begins]
        self.count = len(self._sizes)
        folds = (generator.permutation(self.count) % N_FOLDS)[self.of_row]
        self.folds = [np.flatnonzero(folds == fold) for fold in range(min(N_FOLDS, self.count))]

    def add_up(self, pulls: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_row, pulls, self.count)

    def noise(self, unit_pulls: np.ndarray) -> Noise:
        """Stretches of one episode count as independent only while whole episodes differ no more than they imply."""
        fine = _noise(unit_pulls, self._sizes)
        if self.are_episodes or self.n_episodes == 1:
            return fine
        whole = _noise(np.bincount(self._episode, unit_pulls), np.bincount(self._episode, self._sizes))
        return whole if whole.error**2 > scipy.special.fdtri(whole.freedom, fine.freedom, 0.9) * fine.error**2 else fine


def _stretch_beginnings(episodes: np.ndarray, begins: np.ndarray, length: float) -> np.ndarray:
    sizes = np.bincount(episodes)[episodes]
    position = np.arange(len(episodes)) - np.flatnonzero(begins)[episodes]
    return np.diff(position * np.ceil(sizes / length) // sizes, prepend=0) != 0


def _effective_count(sizes: np.ndarray) -> float:
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def _noise(pulls: np.ndarray, sizes: np.ndarray) -> Noise:
    """Where a few units supply most of the variance, it is poorly known, and the degrees of freedom say so."""
    count, squares = _effective_count(sizes), (pulls - pulls.sum() * sizes / sizes.sum()) ** 2
    if not squares.sum() > 0:
        return Noise(0.0, max(count - 1, 1))
    freedom = min(count - 1, 3 * _effective_count(squares / squares.max()))  # Normal pulls give about ``count``.
    return Noise(float(np.sqrt(squares.sum() * count / max(count - 1, 1e-9))), max(freedom, 1))
