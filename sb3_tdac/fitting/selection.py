"""Choosing a curve's inputs and its number of units, by how well it predicts rows that it was not fitted to."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sb3_tdac.fitting.curves import FLOOR, Curve, Samples, seconds_per_step, train
from tdac_envs.fitted import MOST_INPUTS

SIZES = 3, 8, 16, 28  # numbers of units
MOST_NONLINEAR, MOST_NONLINEAR_PAST = 24, 6  # inputs of the units
N_STEPS, FEWEST_STEPS = 80, 25
FEWEST_ROWS = 1500  # to which a curve's rows are thinned, if time is short
ODDS = 20  # how many times as likely a curve must make the held-out events
MOST_NUMBERS = 4_000_000  # among which inputs are selected
COLLINEAR = 1e-7  # of an input's variance, that must be its own
SURE = 8  # the square of the standard errors from which an input stays
MOST_OFFERED = 32  # inputs that are taken before any has to prove itself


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


def is_better(losses: np.ndarray, than: np.ndarray, by: float = 0.001, sure: float = 2) -> bool:
    """Surely so, or by much. A few rows may bear all the loss, and no test is then sure."""
    gains = than - losses
    level = than.mean() + FLOOR**2
    is_sure = gains.mean() > sure * gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > (by if is_sure else 0.15 + 3 / len(gains)) * level)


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
        self.rng = rng
        self.products = products
        self.nonlinear = nonlinear
        self.seconds = seconds
        self._has_products = True

    def best(self) -> Structure:
        """The past can stand in for missing units, so it has to beat a nonlinear curve of the present."""
        n_all = self.fitted.x.shape[1]
        nothing = self._trained([], Curve.flat(0))[0]
        line = self._reselected(nothing, self.products.start)
        if not self._is_exact(line):
            products = self._reselected(line, self.products.stop)
            self._has_products = self._beats(products, line) and self._beats_units(products, line)
            if self._has_products:
                line = products
        if self._is_exact(line):
            return line
        long_line = self._reselected(line, n_all)
        has_past = self._uses_past(long_line) and self._beats(long_line, line)
        if has_past and self._is_exact(long_line):
            return long_line
        present = self._with_units(line, [], self.seconds / (1 + has_past), is_patient=has_past)
        if self._is_exact(present):
            return present
        extended = self._reselected(present, n_all) if len(present.curve.units) else long_line
        if not self._uses_past(extended) or not self._beats(extended, present):
            return long_line if has_past and self._beats(long_line, present) else present
        past = sorted(
            (at for at in extended.importances if at >= self.products.stop), key=lambda at: -extended.importances[at]
        )
        both = self._with_units(long_line, past[:MOST_NONLINEAR_PAST], self.seconds, n_all)
        return extended if self._beats(extended, both) else both

    def _beats_units(self, products: Structure, line: Structure) -> bool:
        """Beyond the log a unit goes on straight, and a square runs away. So if noise hides which, units win."""
        self._has_products = False
        return products.losses.mean() < line.losses.mean() / 2 or self._beats(products, self._with_units(line, [], 0))

    def _beats(self, structure: Structure, other: Structure, by: float = 0.001) -> bool:
        """A rare event may come only once or twice in the held-out rows, and a curve then wins by luck."""
        is_evident = not self.held.is_chance or (other.losses - structure.losses).sum() > np.log(ODDS)
        return is_evident and is_better(structure.losses, other.losses, by)

    def _uses_past(self, structure: Structure) -> bool:
        return max(structure.places, default=-1) >= self.products.stop

    def _is_exact(self, structure: Structure) -> bool:
        return bool(structure.losses.mean() < FLOOR**2)

    def _trained(
        self, places: list[int], curve: Curve, seconds: float = np.inf, adapts: bool = False
    ) -> tuple[Structure, np.ndarray]:
        n_rows = len(self.fitted.y)
        if len(curve.units):
            affordable = int(n_rows * min(seconds / seconds_per_step(n_rows, curve) / N_STEPS * 2, 1))
            n_rows = min(max(affordable, FEWEST_ROWS), n_rows)
        n_steps = int(np.clip(seconds / seconds_per_step(n_rows, curve), FEWEST_STEPS, N_STEPS))
        curve, needs = train(curve, self.fitted.first(n_rows, places), n_steps, adapts)
        if len(curve.units):
            self.seconds -= n_steps * seconds_per_step(n_rows, curve) * 0.7
        return Structure(places, curve, self.held.weights * self.held.losses(curve(self.held.x[:, places])), {}), needs

    def _reselected(self, structure: Structure, n_offered: int) -> Structure:
        """The same units, with the straight part chosen afresh from the first so many candidates."""
        data = self.fitted
        curve = structure.curve
        n_nonlinear = structure.curve.n_nonlinear
        rows = slice(max(MOST_NUMBERS // max(n_offered, 1), 2 * FEWEST_ROWS))
        x = data.x[:, structure.places]
        factors, errors = (part[rows] for part in data.linearised(curve(x)))
        given = (
            np.column_stack([np.ones(len(factors)), x[rows, :n_nonlinear], curve.activations(x[rows])])
            * factors[:, None]
        )
        target = errors + factors * (x[rows, n_nonlinear:] @ curve.line[1 + n_nonlinear :])
        offered = data.x[rows, :n_offered] * factors[:, None]
        noise = 1.0 if data.is_chance else None
        if not self._has_products:
            offered[:, self.products] = 0
        importances = select(given, offered, target, self.products.start, MOST_INPUTS - 8 - n_nonlinear, noise)
        places = [*structure.places[:n_nonlinear], *importances]
        return self._trained(places, _rearranged(structure, places, n_nonlinear), self.seconds / 8)[0]._replace(
            importances=importances
        )

    def _with_units(
        self, line: Structure, past: list[int], seconds: float, n_offered: int | None = None, is_patient: bool = False
    ) -> Structure:
        """
        Add units while that helps, and then take out of them the inputs that they do not need.

        :param is_patient: Whether to go on even if the first few units do not help.
        """
        nonlinear = (
            sorted(self.nonlinear, key=lambda at: -line.importances.get(at, 0))[: MOST_NONLINEAR - len(past)] + past
        )
        places = list(dict.fromkeys([*nonlinear, *line.places]))[: MOST_INPUTS - 8]
        end = self.seconds - seconds
        best = line
        curve = _rearranged(line, places, len(nonlinear))
        needs = np.zeros(0)
        for size in SIZES if nonlinear else ():
            if size > SIZES[0] and (self.seconds < end or self._is_exact(best)):
                break
            start = curve.grown(size, self.fitted.x[:, nonlinear], self.rng)
            tried, its_needs = self._trained(places, start, (self.seconds - end) / 2, adapts=True)
            if self._beats(tried, best):
                best = tried
                needs = its_needs
            elif size > SIZES[0] or not is_patient:
                break
            curve = tried.curve
        if best is line:
            return line
        needed = [at for at, need in zip(nonlinear, needs, strict=True) if need > np.log(len(self.fitted.y))]
        places = list(dict.fromkeys([*needed, *places]))
        fewer = self._trained(places, _rearranged(best, places, len(needed)), seconds / 8)[0]
        fewer = self._reselected(fewer, n_offered or self.products.stop)
        kept = best if self._beats(best, fewer, 0.01) else fewer
        return kept._replace(importances=line.importances | kept.importances)


def _rearranged(structure: Structure, places: list[int], n_nonlinear: int) -> Curve:
    """The same curve on other inputs. A new one has no weight, and one that is left out is lost."""
    curve = structure.curve
    old = {place: index for index, place in enumerate(structure.places)}
    line = [curve.line[0], *(curve.line[1 + old[place]] if place in old else 0 for place in places)]
    if not len(curve.units):
        return replace(Curve.flat(len(places), n_nonlinear), line=np.array(line))
    columns = [0, 1, *(2 + old[place] for place in places[:n_nonlinear])]
    return Curve(np.array(line), curve.units[:, columns], curve.decays[columns])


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
