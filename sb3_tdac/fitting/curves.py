"""
A linear function plus a few hidden units::

    f(x) = w0 + w . x + sum over units of  v sqrt(1 + (b + u . x)^2)

A unit is a parabola while ``u`` is small, and a corner when it is large, so few of them give a squared error, a
product, an absolute value or a saturation. There are so few weights that Levenberg and Marquardt's method finds them
in tens of steps. The weights' decay is set by MacKay's evidence, for each input apart. A curve's inputs and its
number of units are chosen by how well it predicts rows that it was not fitted to.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np
import scipy

from tdac_envs.fitted import MOST_INPUTS

FLOOR = 0.002  # of a target's standard deviation; a smaller error counts as none
WEAK = 0.01  # the decay of the linear part
PATIENCE = 8  # steps before the decay is adapted


GROWTH = 2, 4, 6, 8, 10  # units that are added at a time
MOST_NONLINEAR, MOST_NONLINEAR_PAST = 24, 6  # inputs of the units
MOST_CHOSEN = MOST_INPUTS - 8
N_STEPS = 70
FEWEST_ROWS = 1500  # to which a curve's rows are thinned, if time is short
ODDS = 20  # how many times as likely a curve must make the held-out events
MOST_SEARCHED = 4_000_000  # among which inputs are selected
COLLINEAR = 1e-7  # of an input's variance, that must be its own
SURE = 8  # the square of the standard errors from which an input stays
MOST_OFFERED = 32  # inputs that are taken before any has to prove itself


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
        rows = slice(n_rows)
        return self._replace(x=self.x[rows, places], y=self.y[rows], weights=self.weights[rows], sides=self.sides[rows])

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


class Structure(NamedTuple):
    """
    :param places: Those of the curve's inputs among the candidates.
    :param losses: For each held-out row.
    :param importances: For some places, how much the fit would lose without them.
    """

    places: list[int]
    curve: Curve
    losses: np.ndarray
    importances: dict[int, float]

    @property
    def is_exact(self) -> bool:
        return bool(self.losses.mean() < FLOOR**2)

    def line_for(self, places: list[int]) -> np.ndarray:
        """A new input has no weight, and one that is left out is lost."""
        weights = dict(zip(self.places, self.curve.line[1:], strict=True))
        return np.array([self.curve.line[0], *(weights.get(place, 0.0) for place in places)])


def is_better(losses: np.ndarray, than: np.ndarray, sure: float = 2) -> bool:
    """Surely so, or by much. A few rows may bear all the loss, and no test is then sure."""
    gains = than - losses
    is_sure = gains.mean() > sure * gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > (0.001 if is_sure else 0.15 + 3 / len(gains)) * (than.mean() + FLOOR**2))


def seconds_per_row(curve: Curve) -> float:
    """Of a step of training. Budgets are counted in this, so that a machine's speed does not change a fit."""
    return curve.weights.size * (4e-9 + 2.5e-11 * curve.weights.size)


class CurveSearch:
    """
    :param fitted: Its inputs are all the candidates, as are those of ``held``: the plain ones of the present,
        their ``products``, and the past.
    :param nonlinear: The candidates of the present that may go into units.
    :ivar seconds: What is left of the budget.
    """

    def __init__(
        self,
        fitted: Samples,
        held: Samples,
        products: slice,
        nonlinear: list[int],
        seconds: float,
        rng: np.random.Generator,
    ) -> None:
        self.fitted = fitted
        self.held = held
        self.products = products
        self.nonlinear = nonlinear
        self.seconds = seconds
        self.rng = rng

    def best(self) -> Structure:
        """
        Beyond the log a unit goes on straight, and a square runs away. So if noise hides which is right, units win.
        The past can stand in for missing units, so it has to beat a nonlinear curve of the present.
        """
        n_present = self.products.stop
        n_all = self.fitted.x.shape[1]
        line = self._reselected(self._trained([], Curve.linear(np.zeros(1))), self.products.start)
        products = self._reselected(line, n_present)
        if 2 * products.losses.sum() < line.losses.sum() and self._beats(products, line):
            line = products
        present = self._with_units(line, [], self.seconds / 2)
        if self._beats(products, present):
            line = present = products
        if line is not products:
            self.fitted.x[:, self.products] = 0
        extended = self._reselected(present, n_all)
        if max(extended.places, default=-1) < n_present or not self._beats(extended, present):
            return present
        past = [at for at in sorted(extended.importances, key=extended.importances.__getitem__) if at >= n_present]
        long_line = self._reselected(line, n_all) if present.curve.n_units else extended
        both = self._with_units(long_line, past[-MOST_NONLINEAR_PAST:], self.seconds)
        return extended if self._beats(extended, both) else both

    def _beats(self, structure: Structure, other: Structure) -> bool:
        """A rare event may come only once or twice in the held-out rows, and a curve then wins by luck."""
        is_evident = not self.held.is_chance or (other.losses - structure.losses).sum() > np.log(ODDS)
        return is_evident and is_better(structure.losses, other.losses)

    def _trained(self, places: list[int], curve: Curve, n_rows: int = 2**62, adapts: bool = False) -> Structure:
        curve = train(curve, self.fitted.first(n_rows, places), N_STEPS if adapts else N_STEPS // 6, adapts)
        return Structure(places, curve, self.held.losses(curve(self.held.x[:, places])), {})

    def _reselected(self, structure: Structure, n_offered: int) -> Structure:
        """The same units, with the linear part chosen afresh from the first so many candidates."""
        if structure.is_exact:
            return structure
        data = self.fitted
        curve = structure.curve
        n = curve.n_nonlinear
        rows = slice(max(MOST_SEARCHED // max(n_offered, 1), 2 * FEWEST_ROWS))
        x = data.x[:, structure.places]
        factors, errors = (part[rows] for part in data.weighted(curve(x)))
        given = np.column_stack([np.ones(len(factors)), x[rows, :n], curve.activations(x[rows]).T]) * factors[:, None]
        target = errors + factors * (x[rows, n:] @ curve.line[1 + n :])
        offered = data.x[rows, :n_offered] * factors[:, None]
        noise = 1.0 if data.is_chance else None
        importances = select(given, offered, target, self.products.start, MOST_CHOSEN - n, noise)
        places = [*structure.places[:n], *importances]
        return self._trained(places, curve.with_line(structure.line_for(places)))._replace(importances=importances)

    def _with_units(self, line: Structure, past: list[int], seconds: float) -> Structure:
        """Add units while that helps, and while there is time for enough rows."""
        nonlinear = sorted(self.nonlinear, key=lambda at: -line.importances.get(at, 0))[: MOST_NONLINEAR - len(past)]
        nonlinear += past
        places = list(dict.fromkeys([*nonlinear, *line.places]))[:MOST_CHOSEN]
        x = self.fitted.x[:, nonlinear]
        best = line
        curve = Curve.linear(line.line_for(places), len(nonlinear))
        end = self.seconds - seconds
        for n_new in GROWTH if nonlinear else ():
            curve = curve.grown(n_new, x, self.rng)
            cost = N_STEPS * seconds_per_row(curve)
            n_rows = min(max(int((self.seconds - end) / 2 / cost), FEWEST_ROWS), len(x))
            if best.is_exact or n_rows * cost > self.seconds - end:
                break
            self.seconds -= n_rows * cost
            tried = self._trained(places, curve, n_rows, adapts=True)
            if not self._beats(tried, best):
                break
            best = tried
            curve = tried.curve
        return best._replace(importances=line.importances)


def select(
    given: np.ndarray, inputs: np.ndarray, target: np.ndarray, n_first: int, most: int, noise: float | None = None
) -> dict[int, float]:
    """
    Add inputs while one clearly helps, and then drop those that are not clearly needed.

    :param given: Columns that the fit has in any case.
    :param n_first: So many inputs are tried together at first, since a difference of two may tell what neither does.
    :param noise: The target's variance about the truth, if it is known.
    :return: For each chosen input, by how much the sum of squares would grow without it.
    """
    n_rows = len(target)
    basis, sizes, _ = np.linalg.svd(given, full_matrices=False)
    basis = basis[:, sizes > 1e-7 * sizes[0]]
    residuals = target - basis @ (basis.T @ target)
    lengths = np.einsum("ij,ij->j", inputs, inputs)
    own = lengths - np.square(basis.T @ inputs).sum(0)
    covariances = residuals @ inputs
    start = residuals.copy()
    directions = basis
    chosen: list[int] = []

    def variance(squares: float) -> float:
        return noise or squares / max(n_rows - basis.shape[1] - len(chosen), 1) + FLOOR**2

    while len(chosen) < min(most, n_rows // 4, inputs.shape[1]):
        gains = np.where(own > COLLINEAR * lengths, covariances**2 / np.maximum(own, 1e-300), 0)
        is_free = len(chosen) < MOST_OFFERED and gains[:n_first].max(initial=0) > 1e-9
        best = int(gains[:n_first].argmax() if is_free else gains.argmax())
        if not is_free and gains[best] <= (2 * np.log(len(gains)) + 6) * variance(residuals @ residuals - gains[best]):
            break
        new = inputs[:, best] - directions @ (directions.T @ inputs[:, best])
        new /= np.linalg.norm(new)
        shares = new @ inputs
        part = new @ residuals
        own = own - shares**2
        covariances = covariances - part * shares
        residuals = residuals - part * new
        own[best] = 0
        directions = np.column_stack([directions, new])
        chosen.append(best)
    kept = inputs[:, chosen] - basis @ (basis.T @ inputs[:, chosen])
    products = kept.T @ kept
    covariances = start @ kept
    spreads = (kept.T * residuals**2) @ kept
    least = max(np.log(n_rows), SURE * (1 + SURE / n_rows))
    places = list(range(len(chosen)))
    while places:
        inverse = np.linalg.inv(products[np.ix_(places, places)])
        weights = inverse @ covariances[places]
        losses = weights**2 / np.diag(inverse)
        # White's standard errors. An input that is large just where the noise is would otherwise seem needed.
        variances = np.einsum("ij,jk,ik->i", inverse, spreads[np.ix_(places, places)], inverse) / np.diag(inverse)
        statistics = losses / np.maximum(variances, variance(residuals @ residuals))
        if statistics.min() > least:
            return {chosen[place]: float(loss) for place, loss in zip(places, losses, strict=True)}
        del places[int(statistics.argmin())]
    return {}
