"""
Solves the equations of :mod:`fixed_point` for each fold on all the others, with ridges that the folds choose.

``A = G - M`` with ``G = sum rho z z'``, so each equation says that a regression returns what went into it::

    theta = (G + ridge)^-1 (b + M theta),    beta = (G + ridge)^-1 (c + M' beta)

Each gets the ridge with which its regression best predicts the fold that was left out. A large one leaves only the
constant, which is plain importance weighting. So a small or noisy log falls back on that.
"""

from typing import NamedTuple

import numpy as np
import scipy

RIDGES = 10.0 ** np.arange(6, -3.1, -0.5)  # in rows
N_CHOICES = 3  # times that a ridge is chosen, each for the solution that the one before gave


class Equations(NamedTuple):
    """For each fold: ``G``, ``A``, ``b`` and its part of ``c``; and the matrix that a ridge multiplies."""

    grams: np.ndarray
    matrices: np.ndarray
    rewards: np.ndarray
    starts: np.ndarray
    penalty: np.ndarray

    @property
    def transposed(self) -> "Equations":
        """Those of ``beta``, in the places of ``theta``'s."""
        return self._replace(matrices=self.matrices.transpose(0, 2, 1), rewards=self.starts)


def others(parts: np.ndarray) -> np.ndarray:
    """For each fold, the sum over all the others."""
    return parts.sum(axis=0) - parts


def solve(equations: Equations, ridge: float) -> np.ndarray:
    """``[fold, feature]``. The constant is free."""
    penalty = scipy.linalg.block_diag(1e-9, ridge * equations.penalty[1:, 1:])
    return np.linalg.solve(others(equations.matrices) + penalty, others(equations.rewards)[..., None])[..., 0]


def choose_ridges(equations: Equations, apart: bool) -> tuple[float, float]:
    """
    Those of ``theta`` and ``beta``.

    :param apart: Whether ``beta`` has one of its own. Without exact ratios no weights are the true ones, and its
        regression would favour ever sharper ones.
    """
    pairs = zip(others(equations.grams), equations.grams, strict=True)
    paths = [_Path(gram, held_out, equations.penalty) for gram, held_out in pairs]
    ridge = _choose(paths, equations)
    return ridge, _choose(paths, equations.transposed) if apart else ridge


class _Path:
    """A regression for every ridge at once. The constant is free, so the other features are centred."""

    def __init__(self, gram: np.ndarray, held_out: np.ndarray, penalty: np.ndarray) -> None:
        self._count, self._held_out = gram[0, 0] + 1e-9, held_out
        self._means = gram[0, 1:] / self._count
        centred = gram[1:, 1:] - np.outer(gram[0, 1:], self._means)
        self._sizes, self._axes = scipy.linalg.eigh(centred, penalty[1:, 1:], check_finite=False)

    def losses(self, known: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        """Up to a constant, the squared errors on the held-out fold. Both arguments are ``sum rho z y``."""
        along = self._axes.T @ (known[1:] - self._means * known[0])
        slopes = self._axes @ (along[:, None] / (self._sizes.clip(0)[:, None] + RIDGES))
        fits = np.vstack([known[0] / self._count - self._means @ slopes, slopes])
        return (fits * (self._held_out @ fits - 2 * held_out[:, None])).sum(axis=0)


def _choose(paths: list[_Path], equations: Equations) -> float:
    """The ridge shrinks for as long as that helps. Far beyond that point the losses are noise, and some are low."""
    ridge, sides, moves = RIDGES[0], equations.rewards, equations.grams - equations.matrices
    for _ in range(N_CHOICES):
        solutions = solve(equations, ridge)
        held_out = sides + (moves @ solutions[..., None])[..., 0]
        known = sides.sum(axis=0) + solutions @ moves.sum(axis=0).T - held_out
        losses = np.sum(list(map(_Path.losses, paths, known, held_out)), axis=0)
        earlier, ridge = ridge, RIDGES[np.append(np.diff(losses) > 1e-9 * abs(losses[0]), True).argmax()]
        if ridge == earlier:
            break
    return float(ridge)
