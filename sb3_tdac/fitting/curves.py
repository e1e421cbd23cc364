"""
A linear function plus a few hidden units::

    f(x) = w0 + w . x + sum over units of  v sqrt(1 + (b + u . x)^2)

A unit is a parabola while ``u`` is small, and a corner when it is large, so few of them give a squared error, a
product, an absolute value or a saturation. There are so few weights that Levenberg and Marquardt's method finds them
in tens of steps. The weights' decay is set by MacKay's evidence, for each input apart.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy

FLOOR = 0.002  # of a target's standard deviation; a smaller error counts as none
WEAK = 0.01  # the decay of the straight part
PATIENCE = 8  # steps before the decay is adapted


class Samples(NamedTuple):
    """
    :param x: The curve's inputs, of which the first ``n_nonlinear`` go into its units.
    :param sides: 1 or -1 where ``y`` lies on a bound. A curve that is further out is then just as right.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    sides: np.ndarray
    is_chance: bool

    def first(self, n_rows: int, places: list[int]) -> Self:
        return self._make([self.x[:n_rows, places], *(column[:n_rows] for column in self[1:4]), self.is_chance])

    def errors(self, f: np.ndarray) -> np.ndarray:
        return (self.y - f) * (self.sides * (self.y - f) >= 0)

    def losses(self, f: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, f) - self.y * f if self.is_chance else self.errors(f) ** 2

    def mean_loss(self, curve: "Curve") -> float:
        return np.average(self.losses(curve(self.x)), weights=self.weights)

    def linearised(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's factor, and its scaled error, in the least squares that match the loss near ``f``."""
        if not self.is_chance:
            factors = np.sqrt(self.weights) * (self.sides * (self.y - f) >= 0)
            return factors, factors * (self.y - f)
        chances = scipy.special.expit(f)
        spreads = np.sqrt(chances * (1 - chances) + 1e-4)
        return np.sqrt(self.weights) * spreads, np.sqrt(self.weights) * (self.y - chances) / spreads


@dataclass(frozen=True)
class Curve:
    """
    :param line: ``w0`` and ``w``.
    :param units: A row of ``v``, ``b`` and ``u`` for each.
    :param decays: One for each column of ``units``.
    """

    line: np.ndarray
    units: np.ndarray
    decays: np.ndarray

    @classmethod
    def flat(cls, n_inputs: int, n_nonlinear: int = 0) -> Self:
        return cls(np.zeros(n_inputs + 1), np.zeros((0, n_nonlinear + 2)), np.ones(n_nonlinear + 2))

    @property
    def n_nonlinear(self) -> int:
        return self.units.shape[1] - 2

    @property
    def vector(self) -> np.ndarray:
        return np.concatenate([self.line, self.units.ravel()])

    @cached_property
    def all_decays(self) -> np.ndarray:
        """One for each weight."""
        return np.append(np.full(len(self.line), WEAK), np.tile(self.decays, len(self.units)))

    def moved(self, step: np.ndarray) -> Self:
        n = len(self.line)
        return replace(self, line=self.line + step[:n], units=self.units + step[n:].reshape(self.units.shape))

    def _sums(self, x: np.ndarray) -> np.ndarray:
        return x[:, : self.n_nonlinear] @ self.units[:, 2:].T + self.units[:, 1]

    def activations(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt(1 + self._sums(x) ** 2)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.line[0] + x @ self.line[1:] + self.activations(x) @ self.units[:, 0]

    def slopes(self, x: np.ndarray, factors: np.ndarray | float) -> np.ndarray:
        """``[weight, row]``, with each row times its factor."""
        n = len(self.line)
        sums = self._sums(x).T
        table = np.empty((n + self.units.size, len(x)))
        activations = np.sqrt(1 + sums**2)
        table[0] = factors
        table[1:n] = x.T * factors
        of_units = table[n:].reshape(*self.units.shape, len(x))
        of_units[:, 0] = activations * factors
        np.multiply(
            (self.units[:, :1] * sums / activations)[:, None], table[: self.n_nonlinear + 1], out=of_units[:, 1:]
        )
        return table

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """``[row, input]``"""
        gradient = np.tile(self.line[1:], (len(x), 1))
        gradient[:, : self.n_nonlinear] += self.units[:, 0] * self._sums(x) / self.activations(x) @ self.units[:, 2:]
        return gradient

    def grown(self, n_units: int, x: np.ndarray, generator: np.random.Generator) -> Self:
        """New units add nothing at first, and each has its corner at some row."""
        new = np.zeros((n_units - len(self.units), self.n_nonlinear + 2))
        new[:, 2:] = generator.normal(size=(len(new), self.n_nonlinear)) * 1.5 / np.sqrt(max(self.n_nonlinear, 1))
        new[:, 1] = -(new[:, 2:] * x[generator.integers(len(x), size=len(new)), : self.n_nonlinear]).sum(1)
        return replace(self, units=np.vstack([self.units, new]), decays=np.minimum(self.decays, 1))

    def jittered(self, share: float, generator: np.random.Generator) -> Self:
        return replace(self, units=self.units * (1 + share * generator.normal(size=self.units.shape)))


def seconds_per_step(n_rows: int, curve: Curve) -> float:
    """About what a step takes. Budgets are counted in this, so that a machine's speed does not change a fit."""
    n_weights = len(curve.vector)
    return 7e-4 + n_rows * n_weights * (4e-9 + 2.5e-11 * n_weights) + 1e-10 * n_weights**3


def train(curve: Curve, data: Samples, n_steps: int, adapts: bool = False) -> tuple[Curve, np.ndarray]:
    """:return: The curve; and if it ``adapts`` its decays, for each nonlinear input how clearly the units need it."""
    has_units = len(curve.units) > 0
    adapts &= has_units
    f = curve(data.x)
    damping = 1e-3
    variance = 1.0
    needs = np.full(curve.n_nonlinear, np.inf)
    n_free = min(len(curve.vector), len(f) / 2)
    n_idle = 0

    def cost(curve: Curve, f: np.ndarray) -> float:
        deviance = data.weights @ data.losses(f) * (2 if data.is_chance else 1 / variance)
        return deviance + curve.all_decays @ curve.vector**2

    for step in range(n_steps):
        factors, errors = data.linearised(f)
        slopes = curve.slopes(data.x, factors)
        if not data.is_chance:
            variance = errors @ errors / max(len(f) - n_free, 1) + (FLOOR / 4) ** 2
        hessian = slopes @ slopes.T / variance
        if adapts and step >= PATIENCE and step % 2 == 0:
            curve, n_free, needs = _adapted(curve, hessian)
        descent = slopes @ errors / variance - curve.all_decays * curve.vector
        before = cost(curve, f)
        for _ in range(8):
            share = damping if has_units else 1e-12 + damping * 1e-6 * data.is_chance
            ridge = curve.all_decays + share * np.diag(hessian).mean()
            tried = curve.moved(np.linalg.solve(hessian + np.diag(ridge), descent))
            if (gain := before - cost(tried, new := tried(data.x))) > 0:
                curve = tried
                f = new
                damping = max(damping / 5, 1e-11)
                break
            damping *= 6
        n_idle = n_idle + 1 if gain < 0.3 + 3e-4 * before else 0
        if n_idle >= (4 if has_units else 1) and (step > PATIENCE + 4 or not adapts):
            break
    return curve, needs


def _adapted(curve: Curve, hessian: np.ndarray) -> tuple[Curve, float, np.ndarray]:
    """With new decays; the number of weights that the data fix; and Wald's statistic for each nonlinear input."""
    n = len(curve.line)
    width = curve.n_nonlinear + 2
    decays = curve.all_decays
    covariance = np.linalg.inv(hessian + np.diag(decays + 1e-13 * np.trace(hessian)))
    fixed = np.clip(1 - decays * np.diag(covariance), 0, 1)
    counts = fixed[n:].reshape(-1, width).sum(0)
    new = np.clip((counts + 1e-3) / (np.square(curve.units).sum(0) + 1e-9), 1e-4, 1e6)
    needs = [
        curve.units[:, k] @ np.linalg.solve(covariance[n + k :: width, n + k :: width], curve.units[:, k]) - counts[k]
        for k in range(2, width)
    ]
    return replace(curve, decays=new), float(fixed.sum()), np.array(needs)
