"""
A linear function plus a few hidden units::

    f(x) = w0 + w . x + sum over units of  v sqrt(1 + (b + u . x)^2)

A unit is a parabola while ``u`` is small, and a corner when it is large, so few of them give a squared error, a
product, an absolute value or a saturation. There are so few weights that Levenberg and Marquardt's method finds them
in tens of steps. The weights' decay is set by MacKay's evidence, for each input apart.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np
import scipy

FLOOR = 0.002  # of a target's standard deviation; a smaller error counts as none
WEAK = 0.01  # the decay of the linear part
PATIENCE = 8  # steps before the decay is adapted


class Curve(NamedTuple):
    """
    :param weights: ``w0`` and ``w``, and then ``v``, ``b`` and ``u`` for each unit. A table has a row for each output.
    :param decays: One for each weight of a row.
    :param n_nonlinear: So many of the first inputs go into the units.
    """

    weights: np.ndarray
    decays: np.ndarray
    n_inputs: int
    n_nonlinear: int = 0

    @classmethod
    def linear(cls, line: np.ndarray, n_nonlinear: int = 0, decay: float = WEAK) -> Self:
        return cls(line, np.full(line.shape[-1], decay), line.shape[-1] - 1, n_nonlinear)

    @property
    def line(self) -> np.ndarray:
        return self.weights[..., : 1 + self.n_inputs]

    @property
    def units(self) -> np.ndarray:
        return self.weights[..., 1 + self.n_inputs :].reshape(*self.weights.shape[:-1], -1, self.n_nonlinear + 2)

    @property
    def n_units(self) -> int:
        return self.units.shape[-2]

    def with_line(self, line: np.ndarray) -> Self:
        """The same units, beside another linear part."""
        units = slice(1 + self.n_inputs, None)
        decays = np.append(np.full(len(line), WEAK), self.decays[units])
        return self._replace(weights=np.append(line, self.weights[units]), decays=decays, n_inputs=len(line) - 1)

    def grown(self, n_new: int, x: np.ndarray, rng: np.random.Generator) -> Self:
        """New units add nothing at first, and each has its corner at some row."""
        shape = *self.weights.shape[:-1], n_new
        new = np.zeros((*shape, self.n_nonlinear + 2))
        new[..., 2:] = rng.normal(0, 1.5 / np.sqrt(self.n_nonlinear), new[..., 2:].shape)
        new[..., 1] = -(new[..., 2:] * x[rng.integers(len(x), size=shape), : self.n_nonlinear]).sum(-1)
        weights = np.hstack([self.weights, new.reshape(*shape[:-1], -1)])
        decays = np.ones(weights.shape[-1])
        decays[: len(self.decays)] = self.decays.clip(max=1)
        return self._replace(weights=weights, decays=decays)

    def _sums(self, x: np.ndarray) -> np.ndarray:
        units = self.units
        return units[..., 2:] @ x[:, : self.n_nonlinear].T + units[..., 1:2]

    def activations(self, x: np.ndarray) -> np.ndarray:
        """``[unit, row]``"""
        return np.sqrt(1 + self._sums(x) ** 2)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        line = self.line
        return line[..., :1] + line[..., 1:] @ x.T + (self.units[..., :1] * self.activations(x)).sum(-2)

    def slopes(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``[weight, row]``; and ``[unit, row]``, the slope by each unit's sum."""
        n = 1 + self.n_inputs
        units = self.units
        sums = self._sums(x)
        table = np.empty((*self.weights.shape, len(x)))
        table[..., 0, :] = 1
        table[..., 1:n, :] = x.T
        of_units = table[..., n:, :].reshape(*units.shape, len(x))
        of_units[..., 0, :] = activations = np.sqrt(1 + sums**2)
        by_sums = units[..., :1] * sums / activations
        np.multiply(by_sums[..., None, :], table[..., None, : self.n_nonlinear + 1, :], out=of_units[..., 1:, :])
        return table, by_sums


class Objective(Protocol):
    def loss(self, curve: Curve) -> float:
        """A sum of squares, or a deviance."""

    def linearised(self, curve: Curve) -> tuple[np.ndarray, np.ndarray, float]:
        """The least squares that match it near a curve: slopes ``[weight, error]``, errors, and their variance."""


class Samples(NamedTuple):
    """
    The error one step ahead.

    :param sides: 1 or -1 where ``y`` lies on a bound. A curve that is further out is then just as right.
    :param is_chance: Whether the curve gives the log-odds that ``y`` is 1.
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
        if self.is_chance:
            return self.weights * (np.logaddexp(0, f) - self.y * f)
        return self.weights * self.errors(f) ** 2

    def loss(self, curve: Curve) -> float:
        return self.losses(curve(self.x)).sum() * (2 if self.is_chance else 1)

    def weighted(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's factor, and its error times that, in the least squares that match the loss near ``f``."""
        if not self.is_chance:
            factors = np.sqrt(self.weights) * (self.sides * (self.y - f) >= 0)
            return factors, factors * (self.y - f)
        chances = scipy.special.expit(f)
        spreads = np.sqrt(chances * (1 - chances) + 1e-4)
        return np.sqrt(self.weights) * spreads, np.sqrt(self.weights) * (self.y - chances) / spreads

    def linearised(self, curve: Curve) -> tuple[np.ndarray, np.ndarray, float]:
        factors, errors = self.weighted(curve(self.x))
        slopes = curve.slopes(self.x)[0]
        slopes *= factors
        variance = errors @ errors / max(len(errors) - len(slopes), len(errors) / 2) + (FLOOR / 4) ** 2
        return slopes, errors, 1.0 if self.is_chance else variance


def train(curve: Curve, objective: Objective, n_steps: int, adapts: bool = False, damping: float = 1e-3) -> Curve:
    """:param adapts: Whether to set the units' decays too."""
    if not curve.n_units:
        damping = 1e-10
    loss = objective.loss(curve)
    n_idle = 0
    for step in range(n_steps):
        slopes, errors, variance = objective.linearised(curve)
        hessian = slopes @ slopes.T / variance
        if adapts and step >= PATIENCE and step % 2 == 0:
            curve = _adapted(curve, hessian)
        weights = curve.weights.ravel()
        decays = np.resize(curve.decays, len(weights))
        descent = slopes @ errors / variance - decays * weights
        before = loss / variance + decays @ weights**2
        for _ in range(10):
            moved = weights + np.linalg.solve(hessian + np.diag(decays + damping * hessian.diagonal().mean()), descent)
            tried = curve._replace(weights=moved.reshape(curve.weights.shape))
            its_loss = objective.loss(tried)
            if (gain := before - its_loss / variance - decays @ moved**2) > 0:
                curve = tried
                loss = its_loss
                damping = max(damping / 5, 1e-11)
                break
            damping *= 6
        n_idle = 0 if gain > 0.3 + 3e-4 * before else n_idle + 1
        if n_idle >= (4 if curve.n_units else 1) and (step > PATIENCE + 4 or not adapts):
            break
    return curve


def _adapted(curve: Curve, hessian: np.ndarray) -> Curve:
    """An input's decay is the number of its weights that the data fix, over their sum of squares."""
    n = 1 + curve.n_inputs
    covariance = np.linalg.inv(hessian + np.diag(curve.decays + 1e-13 * np.trace(hessian)))
    fixed = np.clip(1 - curve.decays * covariance.diagonal(), 0, 1)[n:].reshape(curve.units.shape)
    decays = np.clip((fixed.sum(0) + 1e-3) / (np.square(curve.units).sum(0) + 1e-9), 1e-4, 1e6)
    return curve._replace(decays=np.append(curve.decays[:n], np.tile(decays, curve.n_units)))
