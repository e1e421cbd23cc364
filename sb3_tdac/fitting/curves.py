"""
A straight line with a few bends::

    f(x) = w0 + w . x + sum over units of  v sqrt(1 + (b + u . x)^2)

A unit is a parabola while ``u`` is small, and a corner when it is large, so few of them give a squared error, a
product, an absolute value or a saturation. There are so few weights that Levenberg and Marquardt's method finds them
in tens of steps. The weights' decay is set by MacKay's evidence, for each input apart.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy

from sb3_tdac.fitting.selection import FLOOR

WEAK = 0.01  # the decay of the straight part
PATIENCE = 8  # steps before the decay is adapted


class Data(NamedTuple):
    """
    :param x: The curve's inputs, of which the first ``n_bent`` go into its units.
    :param sides: 1 or -1 where ``y`` lies on a bound. A curve that is further out is then just as right.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    sides: np.ndarray
    is_chance: bool

    def first(self, n_rows: int, places: list[int]) -> Self:
        return type(self)(
            self.x[:n_rows, places], self.y[:n_rows], self.weights[:n_rows], self.sides[:n_rows], self.is_chance
        )

    def errors(self, f: np.ndarray) -> np.ndarray:
        return (self.y - f) * (self.sides * (self.y - f) >= 0)

    def losses(self, f: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, f) - self.y * f if self.is_chance else self.errors(f) ** 2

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
    def flat(cls, n_inputs: int, n_bent: int = 0) -> Self:
        return cls(np.zeros(n_inputs + 1), np.zeros((0, n_bent + 2)), np.ones(n_bent + 2))

    @property
    def n_bent(self) -> int:
        return self.units.shape[1] - 2

    @property
    def vector(self) -> np.ndarray:
        return np.concatenate([self.line, self.units.ravel()])

    def moved(self, step: np.ndarray) -> Self:
        n = len(self.line)
        return replace(self, line=self.line + step[:n], units=self.units + step[n:].reshape(self.units.shape))

    def _sums(self, x: np.ndarray) -> np.ndarray:
        return x[:, : self.n_bent] @ self.units[:, 2:].T + self.units[:, 1]

    def bends(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt(1 + self._sums(x) ** 2)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.line[0] + x @ self.line[1:] + self.bends(x) @ self.units[:, 0]

    def slopes(self, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """``[weight, row]``, with each row times its factor."""
        n, sums = len(self.line), self._sums(x).T
        table, bends = np.empty((n + self.units.size, len(x))), np.sqrt(1 + sums**2)
        table[0], table[1:n] = factors, x.T * factors
        of_units = table[n:].reshape(*self.units.shape, len(x))
        of_units[:, 0] = bends * factors
        np.multiply((self.units[:, :1] * sums / bends)[:, None], table[: self.n_bent + 1], out=of_units[:, 1:])
        return table

    def grown(self, n_units: int, x: np.ndarray, generator: np.random.Generator) -> Self:
        """New units add nothing at first, and each bends at some row."""
        new = np.zeros((n_units - len(self.units), self.n_bent + 2))
        new[:, 2:] = generator.normal(size=(len(new), self.n_bent)) * 1.5 / np.sqrt(max(self.n_bent, 1))
        new[:, 1] = -(new[:, 2:] * x[generator.integers(len(x), size=len(new)), : self.n_bent]).sum(1)
        return replace(self, units=np.vstack([self.units, new]), decays=np.minimum(self.decays, 1))

    def shaken(self, share: float, generator: np.random.Generator) -> Self:
        return replace(self, units=self.units * (1 + share * generator.normal(size=self.units.shape)))


def seconds_per_step(n_rows: int, n_weights: int) -> float:
    """About what a step takes. Budgets are counted in this, so that a machine's speed does not change a fit."""
    return 7e-4 + n_rows * n_weights * (4e-9 + 2.5e-11 * n_weights) + 1e-10 * n_weights**3


def train(curve: Curve, data: Data, n_steps: int, adapts: bool = False) -> tuple[Curve, np.ndarray]:
    """:return: The curve; and if it ``adapts`` its decays, for each bent input how clearly the units need it."""
    n, damping, f, noise = len(curve.line), 1e-3, curve(data.x), 1.0
    needs, n_free, n_idle = np.full(curve.n_bent, np.inf), min(len(curve.vector), len(f) / 2), 0
    for step in range(n_steps):
        factors, errors = data.linearised(f)
        slopes, vector = curve.slopes(data.x, factors), curve.vector
        noise = 1.0 if data.is_chance else errors @ errors / max(len(f) - n_free, 1) + (FLOOR / 4) ** 2
        products, pull = slopes @ slopes.T / noise, slopes @ errors / noise
        if adapts and step >= PATIENCE and step % 2 == 0 and len(curve.units):
            curve, n_free, needs = _adapted(curve, products)
        decays = _decays(curve, n)

        def cost(f: np.ndarray, vector: np.ndarray, noise: float = noise, decays: np.ndarray = decays) -> float:
            return float((1 + data.is_chance) * data.weights @ data.losses(f) / noise + decays @ vector**2)

        before, typical = cost(f, vector), np.trace(products) / len(vector)
        for _ in range(8):
            stiffness = decays + (damping if len(curve.units) else 1e-12 + damping * 1e-6 * data.is_chance) * typical
            tried = curve.moved(np.linalg.solve(products + np.diag(stiffness), pull - decays * vector))
            if (gain := before - cost(new := tried(data.x), tried.vector)) > 0:
                curve, f, damping = tried, new, max(damping / 5, 1e-11)
                break
            damping *= 6
        n_idle = n_idle + 1 if gain < 0.3 + 3e-4 * before else 0
        if n_idle >= (4 if len(curve.units) else 1) and (step > PATIENCE + 4 or not adapts or not len(curve.units)):
            break
    return curve, needs


def _decays(curve: Curve, n: int) -> np.ndarray:
    return np.concatenate([np.full(n, WEAK), np.tile(curve.decays, len(curve.units))])


def _adapted(curve: Curve, products: np.ndarray) -> tuple[Curve, float, np.ndarray]:
    """With new decays; the number of weights that the data fix; and Wald's statistic for each bent input."""
    n, width = len(curve.line), curve.n_bent + 2
    decays = _decays(curve, n)
    doubts = np.linalg.inv(products + np.diag(decays + 1e-13 * np.trace(products)))
    fixed = np.clip(1 - decays * np.diag(doubts), 0, 1)
    counts = fixed[n:].reshape(-1, width).sum(0)
    new = np.clip((counts + 1e-3) / (np.square(curve.units).sum(0) + 1e-9), 1e-4, 1e6)
    needs = [
        curve.units[:, k] @ np.linalg.solve(doubts[n + k :: width, n + k :: width], curve.units[:, k]) - counts[k]
        for k in range(2, width)
    ]
    return replace(curve, decays=new), float(fixed.sum()), np.array(needs)
