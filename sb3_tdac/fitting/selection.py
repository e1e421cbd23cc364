"""Choosing a curve's inputs and its number of units, by how well it predicts rows that it was not fitted to."""

from typing import NamedTuple

import numpy as np

from sb3_tdac.fitting.curves import FLOOR, Curve, Samples, train
from tdac_envs.fitted import MOST_INPUTS

GROWTH = 4, 6, 8, 10  # units that are added at a time
MOST_NONLINEAR, MOST_NONLINEAR_PAST = 24, 6  # inputs of the units
MOST_CHOSEN = MOST_INPUTS - 8
N_STEPS = 70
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
        rows = slice(max(MOST_NUMBERS // max(n_offered, 1), 2 * FEWEST_ROWS))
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
