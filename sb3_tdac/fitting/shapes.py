"""Choosing a curve's inputs and its number of units, by how well it predicts rows that it was not fitted to."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sb3_tdac.fitting.curves import Curve, Data, seconds_per_step, train
from sb3_tdac.fitting.selection import FLOOR, select
from tdac_envs.fitted import MOST_INPUTS

SIZES = 3, 8, 16, 28  # numbers of units
MOST_BENT, MOST_BENT_PAST = 24, 6
N_STEPS, FEWEST_STEPS = 80, 25
FEWEST_ROWS = 1500  # to which a curve's rows are thinned, if time is short
ODDS = 20  # how many times as likely a curve must make the held-out events
MOST_NUMBERS = 4_000_000  # among which inputs are selected


class Shape(NamedTuple):
    """
    :param places: Those of the curve's inputs among the candidates.
    :param losses: For each held-out row.
    :param worths: For some places, how much the fit would lose without them.
    """

    places: list[int]
    curve: Curve
    losses: np.ndarray
    worths: dict[int, float]


def is_better(losses: np.ndarray, than: np.ndarray, by: float = 0.001, sure: float = 2) -> bool:
    """Surely so, or by much. A few rows may bear all the loss, and no test is then sure."""
    gains, level = than - losses, than.mean() + FLOOR**2
    is_sure = gains.mean() > sure * gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > (by if is_sure else 0.15 + 3 / len(gains)) * level)


class Shaper:
    """
    :param fitted: Its inputs are all the candidates, as are those of ``held``: the plain ones of the present,
        their products, and the past.
    :param bendable: The candidates of the present that may go into units.
    :ivar seconds: What is left of the budget.
    """

    def __init__(
        self,
        fitted: Data,
        held: Data,
        counts: tuple[int, int],
        bendable: list[int],
        seconds: float,
        rng: np.random.Generator,
    ) -> None:
        self.fitted, self.held, self.rng, (self.n_plain, self.n_present) = fitted, held, rng, counts
        self.bendable, self.seconds, self._has_products = bendable, seconds, True

    def best(self) -> Shape:
        """The past can stand in for a missing bend, so it has to beat a bent curve of the present."""
        n_all, nothing = self.fitted.x.shape[1], self._trained([], Curve.flat(0))[0]
        line = self._reselected(nothing, self.n_plain)
        if not self._is_exact(line):
            products = self._reselected(line, self.n_present)
            self._has_products = self._beats(products, line) and self._beats_bends(products, line)
            line = products if self._has_products else line
        if self._is_exact(line):
            return line
        long_line = self._reselected(line, n_all)
        has_past = self._uses_past(long_line) and self._beats(long_line, line)
        if has_past and self._is_exact(long_line):
            return long_line
        present = self._bent(line, [], self.seconds / (1 + has_past), is_patient=has_past)
        if self._is_exact(present):
            return present
        extended = self._reselected(present, n_all) if len(present.curve.units) else long_line
        if not self._uses_past(extended) or not self._beats(extended, present):
            return long_line if has_past and self._beats(long_line, present) else present
        past = sorted((at for at in extended.worths if at >= self.n_present), key=lambda at: -extended.worths[at])
        both = self._bent(long_line, past[:MOST_BENT_PAST], self.seconds, n_all)
        return extended if self._beats(extended, both) else both

    def _beats_bends(self, products: Shape, line: Shape) -> bool:
        """Beyond the log a bend goes on straight, and a square runs away. So where noise hides which it is, bend."""
        self._has_products = False
        return products.losses.mean() < line.losses.mean() / 2 or self._beats(products, self._bent(line, [], 0))

    def _beats(self, shape: Shape, other: Shape, by: float = 0.001) -> bool:
        """A rare event may come only once or twice in the held-out rows, and a curve then wins by luck."""
        is_evident = not self.held.is_chance or (other.losses - shape.losses).sum() > np.log(ODDS)
        return is_evident and is_better(shape.losses, other.losses, by)

    def _uses_past(self, shape: Shape) -> bool:
        return max(shape.places, default=-1) >= self.n_present

    def _is_exact(self, shape: Shape) -> bool:
        return bool(shape.losses.mean() < FLOOR**2)

    def _trained(
        self, places: list[int], curve: Curve, seconds: float = np.inf, adapts: bool = False
    ) -> tuple[Shape, np.ndarray]:
        data, size = self.fitted, len(curve.vector)
        n_rows = len(data.y)
        if len(curve.units):
            affordable = int(n_rows * min(seconds / seconds_per_step(n_rows, size) / N_STEPS * 2, 1))
            n_rows = min(max(affordable, FEWEST_ROWS), n_rows)
        n_steps = int(np.clip(seconds / seconds_per_step(n_rows, size), FEWEST_STEPS, N_STEPS))
        curve, needs = train(curve, data.first(n_rows, places), n_steps, adapts)
        self.seconds -= n_steps * seconds_per_step(n_rows, size) * bool(len(curve.units)) * 0.7
        return Shape(places, curve, self.held.weights * self.held.losses(curve(self.held.x[:, places])), {}), needs

    def _reselected(self, shape: Shape, n_offered: int) -> Shape:
        """The same units, with the straight part chosen afresh from the first so many candidates."""
        data, curve, n_bent = self.fitted, shape.curve, shape.curve.n_bent
        rows = slice(max(MOST_NUMBERS // max(n_offered, 1), 2 * FEWEST_ROWS))
        x = data.x[:, shape.places]
        factors, errors = (part[rows] for part in data.linearised(curve(x)))
        given = np.column_stack([np.ones(len(factors)), x[rows, :n_bent], curve.bends(x[rows])]) * factors[:, None]
        target = errors + factors * (x[rows, n_bent:] @ curve.line[1 + n_bent :])
        offered, noise = data.x[rows, :n_offered] * factors[:, None], 1.0 if data.is_chance else None
        offered[:, self.n_plain : self.n_present] *= self._has_products
        worths = select(given, offered, target, self.n_plain, MOST_INPUTS - 8 - n_bent, noise)
        places = [*shape.places[:n_bent], *worths]
        return self._trained(places, _rearranged(shape, places, n_bent), self.seconds / 8)[0]._replace(worths=worths)

    def _bent(
        self, line: Shape, past: list[int], seconds: float, n_offered: int | None = None, is_patient: bool = False
    ) -> Shape:
        """
        Add units while that helps, and then take out of them the inputs that they do not need.

        :param is_patient: Whether to go on even if the first few units do not help.
        """
        bent = sorted(self.bendable, key=lambda at: -line.worths.get(at, 0))[: MOST_BENT - len(past)] + past
        places, end = list(dict.fromkeys([*bent, *line.places]))[: MOST_INPUTS - 8], self.seconds - seconds
        best, curve, needs = line, _rearranged(line, places, len(bent)), np.zeros(0)
        for size in SIZES if bent else ():
            if size > SIZES[0] and (self.seconds < end or self._is_exact(best)):
                break
            start = curve.grown(size, self.fitted.x[:, bent], self.rng)
            tried, its_needs = self._trained(places, start, (self.seconds - end) / 2, adapts=True)
            if self._beats(tried, best):
                best, needs = tried, its_needs
            elif size > SIZES[0] or not is_patient:
                break
            curve = tried.curve
        if best is line:
            return line
        needed = [at for at, need in zip(bent, needs, strict=True) if need > np.log(len(self.fitted.y))]
        places = list(dict.fromkeys([*needed, *places]))
        fewer = self._trained(places, _rearranged(best, places, len(needed)), seconds / 8)[0]
        fewer = self._reselected(fewer, n_offered or self.n_present)
        kept = best if self._beats(best, fewer, 0.01) else fewer
        return kept._replace(worths=line.worths | kept.worths)


def _rearranged(shape: Shape, places: list[int], n_bent: int) -> Curve:
    """The same curve on other inputs. A new one has no weight, and one that is left out is lost."""
    curve, old = shape.curve, {place: index for index, place in enumerate(shape.places)}
    line = [curve.line[0], *(curve.line[1 + old[place]] if place in old else 0 for place in places)]
    if not len(curve.units):
        return replace(Curve.flat(len(places), n_bent), line=np.array(line))
    columns = [0, 1, *(2 + old[place] for place in places[:n_bent])]
    return Curve(np.array(line), curve.units[:, columns], curve.decays[columns])
