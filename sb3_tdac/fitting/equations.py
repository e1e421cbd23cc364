"""An equation of the simulator: the distribution of one number, given the present and the past."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy

from sb3_tdac.evaluation.intervals.sample import some
from sb3_tdac.fitting.curves import FEWEST_ROWS, FLOOR, Curve, CurveSearch, Samples, is_better, seconds_per_row, train
from sb3_tdac.fitting.dataset import Dataset, Regressor, Variable
from sb3_tdac.fitting.trees import Tree, classes_of, pool
from tdac_envs.fitted import AMOUNT, CHANCE, LABEL, MEAN, MOST_INPUTS, WHOLE, ZERO

NEARLY_EXACT = 0.01  # of a target's standard deviation
NEARLY_SURE = 0.3  # the root of a tree's share of wrong labels
MOST_NUMBERS, MOST_ROWS = 12_000_000, 30_000  # of the candidates, and of their rows
PER_NUMBER, TREE_WIDTH = 1.5e-7, 15  # seconds to choose among so many numbers; candidates that cost as much as a tree's
FEWEST_HELD = 3
MOST_MULTIPLIED = 24  # regressors
PILE = 0.02  # of the rows; so many at an end of a number's range show a bound
WALL = 1.0  # of its range; how far beyond that a reading may go
NOISE_LEAF, MOST_NOISE_ROWS = 25, 10_000  # rows
JITTER, MEMBER_STEPS = 0.05, 15  # of the weights from which a member starts; its steps of training


@dataclass
class Equation:
    """
    What is to be predicted, from what; and from ``kind`` on, the fit. A curve gives the mean, and a tree the leaf whose
    residuals serve as noise. With a ``scale`` of 0 the tree alone gives the number.

    :param values: To predict, one for each of ``rows``, which are those where the slot ``when[0]`` holds ``when[1]``.
    :param nonlinear: Those of ``present`` that may go into products and hidden units.
    :param forced: What the members get even if no effect of it is clear, so that their spread shows the doubt.
    :param base: The slot whose change is predicted.
    :param target: For each row: the value, its change, or whether it is the higher of two.
    :param scaling: What is taken off each of ``inputs``, and what it is then multiplied by.
    :param curves: One for each member, and ``pools`` for each member and leaf what :func:`pool` gives.
    :param held_errors: On held-out rows, in standard deviations; for labels, 1 or 0.
    :param importances: For some regressors, how much the fit would lose without them.
    :param residuals: The members' mean, for each row.
    :param is_open_loop: For an action, whether it is a test signal that takes no notice of the readings.
    :param is_tied: For an action, whether it is a weighted sum of those before it, as the last of some shares is.
    """

    slot: int
    variable: Variable
    values: np.ndarray
    rows: np.ndarray
    present: list[Regressor]
    nonlinear: list[Regressor]
    past: list[Regressor]
    forced: Sequence[Regressor] = ()
    base: int = ZERO
    when: tuple[int, float] = (ZERO, 0)
    kind: int = AMOUNT
    bounds: tuple[float, float] = (0, 0)
    target: np.ndarray = field(default_factory=lambda: np.zeros(0))
    centre: float = 0.0
    scale: float = 0.0
    inputs: list[Regressor] = field(default_factory=list)
    scaling: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    curves: list[Curve] = field(default_factory=lambda: [Curve.linear(np.zeros(1))])
    tree: Tree = field(default_factory=Tree.stump)
    pools: Sequence[list[tuple[np.ndarray, float]]] = ()
    held_errors: np.ndarray = field(default_factory=lambda: np.zeros(1))
    importances: dict[Regressor, float] = field(default_factory=dict)
    residuals: np.ndarray = field(init=False)
    leaves: np.ndarray = field(init=False)
    is_open_loop: bool = False
    is_tied: bool = False

    @property
    def error(self) -> float:
        return np.sqrt(np.mean(self.held_errors**2))

    @property
    def regressors(self) -> list[Regressor]:
        return [*self.inputs, *self.tree.inputs]

    def scaled_inputs(self, data: Dataset, rows: np.ndarray) -> np.ndarray:
        return (data.read(self.inputs, rows) - self.scaling[0]) * self.scaling[1]

    def samples(self, x: np.ndarray, places: np.ndarray, weights: np.ndarray) -> Samples:
        """What its curve is fitted to, at some places among its rows."""
        values = self.values[places]
        sides = 1.0 * (values >= self.bounds[1]) - (values <= self.bounds[0])
        target = (self.target[places] - self.centre) / self.scale
        return Samples(x, target, weights[places] / weights[places].mean(), sides, self.kind == CHANCE)


class EquationFitter:
    """
    Chooses between a curve and a tree on held-out rows, and then fits each member to all the rows.

    :param resamples: For each member, a weight for each unit of the log.
    :ivar spent: Seconds of the budget.
    """

    def __init__(self, data: Dataset, resamples: np.ndarray, rng: np.random.Generator) -> None:
        self.data = data
        self.resamples = resamples
        self.rng = rng

    def fit(self, blank: Equation, seconds: float) -> Equation:
        self._set_target(blank)
        self._split(blank, seconds / 2)
        equation = blank
        if blank.kind == LABEL:
            equation = self._by_tree(blank, [])[0]
        elif np.ptp(blank.target) > 0 and min(len(self._fitted), len(self._held)) >= FEWEST_HELD:
            equation = self._by_the_better(blank, seconds * 0.7 - self.spent / 2)
        elif np.ptp(blank.target) > 0:
            blank.held_errors = np.array([-1.0, 1.0])  # Nothing is known, so all of it counts as noise.
        if equation.scale:
            self._add_members(equation, seconds * 0.3)
        else:
            equation.curves = equation.curves * len(self.resamples)
        self.add_noise(equation)
        return equation

    def _set_target(self, equation: Equation) -> None:
        values = equation.values
        variable = equation.variable
        different = np.unique(values)
        if len(different) == 2 and (variable.n_labels == 2 or (not variable.n_labels and len(values) > 20)):
            equation.kind = CHANCE
            equation.bounds = tuple(different)
            equation.target = 1.0 * (values == different[1])
            return
        if not variable.is_ordered:
            equation.kind = LABEL
        elif (different == different.round()).all() and np.abs(different).max() < 2**50:
            equation.kind = WHOLE
        equation.bounds = self._bounds(equation)
        equation.target = values - self.data.values(equation.base, equation.rows)
        size = (lambda numbers: len(np.unique(numbers))) if variable.n_labels else np.var
        if size(equation.target) >= size(values):  # Its change is no simpler than itself.
            equation.base = ZERO
            equation.target = values

    def _bounds(self, equation: Equation) -> tuple[float, float]:
        variable = equation.variable
        if variable.n_labels or self.data.lag_of(equation.slot) == 0:  # The latter is an action.
            return variable.low, variable.high
        seen = equation.values
        if is_reading := equation.base != ZERO:
            seen = np.append(seen, self.data.values(equation.base, equation.rows))
        low = seen.min()
        high = seen.max()
        margin = WALL * (high - low)
        least = max(low - margin, variable.low)
        most = min(high + margin, variable.high)
        if low >= 0 and (equation.kind == WHOLE or not is_reading):
            least = max(least, 0)
        if high <= 0 and not is_reading:  # A cost never becomes a profit.
            most = min(most, 0)
        pile = max(PILE * len(equation.rows), 2)
        if (equation.values == low).sum() > pile:
            least = low
        if (equation.values == high).sum() > pile:
            most = high
        return min(least, low), max(most, high)

    def _split(self, equation: Equation, seconds: float) -> None:
        """Into places among the equation's rows. Rows whose past is not known as far back as most are left out."""
        data = self.data
        rows = equation.rows[data.knows_past(equation.rows, data.depth_of(equation.past), 0.25)]
        width = len(_candidates(equation)) + TREE_WIDTH * len(equation.present) + 1
        self._most_rows = int(np.clip(min(seconds / PER_NUMBER, MOST_NUMBERS) / width, FEWEST_ROWS, MOST_ROWS))
        self.spent = PER_NUMBER * width * min(self._most_rows, len(rows))
        fitted, held = data.split(some(rows, self._most_rows, self.rng), 5, self.rng)
        self._fitted = self.rng.permutation(equation.rows.searchsorted(fitted))
        self._held = equation.rows.searchsorted(held)

    def _by_the_better(self, blank: Equation, seconds: float) -> Equation:
        curve, curve_losses = self._by_curve(copy.copy(blank), seconds)
        if curve.error <= NEARLY_EXACT and blank.kind != CHANCE and not blank.variable.n_labels:
            return curve
        blank.importances = curve.importances
        if blank.variable.n_labels > 2:
            blank.kind = LABEL
        tree, tree_losses = self._by_tree(blank, [one for one in curve.inputs if one in blank.past])
        if tree.kind == LABEL:  # Near misses count for nothing if the values only name things.
            is_nearly_sure = tree.error < NEARLY_SURE and curve.error > NEARLY_EXACT
            tree_wins = is_nearly_sure or not is_better(curve_losses, tree_losses)
        else:  # Steps that win by luck would hide an amount's slope.
            tree_wins = is_better(tree_losses, curve_losses, sure=1 if tree.kind == CHANCE else 3)
        return tree if tree_wins else curve

    def _by_curve(self, equation: Equation, seconds: float) -> tuple[Equation, np.ndarray]:
        """Also returns the losses on the held-out rows."""
        offered = _candidates(equation)
        equation.scale = 1.0
        if equation.kind != CHANCE:
            equation.centre = equation.target.mean()
            equation.scale = equation.target.std()
        x = self.data.read(offered, equation.rows[np.append(self._fitted, self._held)])
        scaling = scaling_of(x)
        x -= scaling[0]
        x *= scaling[1]
        weights = self.data.weights[equation.rows]
        fitted = equation.samples(x[: len(self._fitted)], self._fitted, weights)
        held = equation.samples(x[len(self._fitted) :], self._held, weights)
        nonlinear = [at for at, one in enumerate(equation.present) if one in equation.nonlinear and scaling[1, at] > 0]
        products = slice(len(equation.present), len(offered) - len(equation.past))
        search = CurveSearch(fitted, held, products, nonlinear, seconds, self.rng)
        places, curve, losses, importances = search.best()
        self.spent += seconds - search.seconds
        equation.inputs = [offered[at] for at in places]
        equation.scaling = scaling[:, places]
        equation.curves = [curve]
        equation.importances = {offered[at]: importance for at, importance in importances.items()}
        f = curve(held.x[:, places])
        equation.held_errors = held.y - (f > 0) if equation.kind == CHANCE else held.errors(f)
        return equation, losses

    def _by_tree(self, equation: Equation, past: list[Regressor]) -> tuple[Equation, np.ndarray]:
        """Also returns the losses on the held-out rows, on the curve's scale."""
        if not len(self._fitted) or not len(self._held):
            return equation, np.zeros(0)
        inputs = equation.present + past
        known = equation.target[self._fitted]
        held = equation.target[self._held]
        classes = known if equation.kind == LABEL else classes_of(known)
        equation.tree = tree = Tree.grow(inputs, self.data.read(inputs, equation.rows[self._fitted]), classes, 2)
        leaves = tree.leaves(self.data.read(tree.inputs, equation.rows))
        own = leaves[self._fitted]
        other = leaves[self._held]
        counts = np.bincount(own, minlength=tree.n_leaves)[other]
        totals = np.bincount(own, known, tree.n_leaves)[other]
        if equation.kind == CHANCE:
            chances = (totals + 0.1) / (counts + 0.2)
            equation.held_errors = held - (chances > 0.5)
            losses = -np.log(np.where(held > 0, chances, 1 - chances))
        else:
            equation.held_errors = (held - totals / np.maximum(counts, 1)) / (equation.target.std() or 1)
            losses = equation.held_errors**2
        if equation.kind == LABEL:
            modes = np.array([scipy.stats.mode(known[own == leaf]).mode for leaf in range(tree.n_leaves)])
            equation.held_errors = 1.0 * (held != modes[other])
        weights = self.data.weights[equation.rows[self._held]]
        return equation, losses * weights / weights.mean()

    def _members_rows(self, equation: Equation) -> tuple[np.ndarray, np.ndarray]:
        """The places whose past is known, and each member's weight for each row."""
        data = self.data
        known = np.flatnonzero(data.knows_past(equation.rows, data.depth_of(equation.regressors), 0.25))
        return known, self.resamples[:, data.units[equation.rows]] * data.weights[equation.rows]

    def _add_members(self, equation: Equation, seconds: float) -> None:
        known, weights = self._members_rows(equation)
        (curve,) = equation.curves
        if equation.error > FLOOR:
            forced = [one for one in equation.forced if one not in equation.inputs]
            forced = forced[: MOST_INPUTS - len(equation.inputs)]
            equation.inputs += forced
            equation.scaling = np.hstack([equation.scaling, scaling_of(self.data.read(forced, equation.rows))])
            curve = curve.with_line(np.pad(curve.line, (0, len(forced))))
        x = equation.scaled_inputs(self.data, equation.rows)
        cost = len(weights) * (MEMBER_STEPS if curve.n_units else 2) * seconds_per_row(curve)
        n_rows = min(max(int(seconds / cost), FEWEST_ROWS), len(x))
        self.spent += n_rows * cost
        equation.curves = []
        for own in weights:
            places = some(known, n_rows, self.rng)
            samples = equation.samples(x[places], places, own)
            jittered = curve._replace(weights=curve.weights.copy())
            jittered.units[:] *= 1 + JITTER * self.rng.normal(size=curve.units.shape)
            member = train(jittered, samples, MEMBER_STEPS)
            if samples.loss(member) >= 1.1 * samples.loss(curve) + n_rows * FLOOR**2:  # It has not recovered.
                member = train(curve, samples, MEMBER_STEPS // 3)
            equation.curves.append(member)

    def add_noise(self, equation: Equation, may_shift: bool = True) -> None:
        """Pool each member's residuals by leaf. A leaf shifts a curve only where that is clearly right."""
        known, weights = self._members_rows(equation)
        x = equation.scaled_inputs(self.data, equation.rows)
        outputs = np.array([curve(x) for curve in equation.curves])
        means = outputs.mean(0)
        if not equation.scale or equation.kind == CHANCE:
            residuals = equation.target - equation.scale * scipy.special.expit(outputs)
        else:
            predicted = equation.values - equation.target + equation.centre + equation.scale * outputs
            residuals = equation.values - predicted.clip(*equation.bounds)
            if may_shift and equation.error > FLOOR:
                places = some(known, min(self._most_rows, MOST_NOISE_ROWS), self.rng)
                equation.tree = self._noise_tree(equation, places, means, residuals.mean(0))
        x = self.data.read(equation.tree.inputs, equation.rows)
        x[:, [one.slot == MEAN for one in equation.tree.inputs]] = means[:, None]
        equation.leaves = equation.tree.leaves(x)
        equation.residuals = residuals.mean(0)
        equation.pools = [[] for _ in weights]
        for leaf in range(equation.tree.n_leaves):
            places = known[equation.leaves[known] == leaf]
            if not len(places):
                places = np.arange(len(x))
            own = equation.residuals[places]
            is_clear = abs(own.mean()) > 3 * own.std() / np.sqrt(len(own))
            is_shifted = not equation.scale or (may_shift and is_clear)
            for pools, errors, shares in zip(equation.pools, residuals[:, places], weights[:, places], strict=True):
                values, mean = pool(errors, shares, equation.kind == LABEL)
                pools.append((values, mean) if is_shifted else (values - mean, 0.0))
        if not equation.scale and equation.kind != LABEL:
            equation.residuals -= np.array([mean for _, mean in equation.pools[0]])[equation.leaves]

    def _noise_tree(self, equation: Equation, places: np.ndarray, means: np.ndarray, residuals: np.ndarray) -> Tree:
        """
        A reading may have calm and rough spells of its own. Control errors and actions then show the spell, and a
        policy would seem to cause it. So if its recent swing tells its noise, only what moves its mean may do so too.
        """

        def grown(inputs: list[Regressor]) -> Tree:
            x = np.column_stack([self.data.read(inputs, equation.rows[places]), means[places]])
            return Tree.grow([*inputs, Regressor(MEAN)], x, classes_of(residuals[places]), NOISE_LEAF)

        own = [one for one in equation.inputs if not one.times]
        swing = Regressor(equation.slot - self.data.width)  # The swings lie just before the next frame.
        if self.data.lag_of(equation.slot) == -1:
            own.append(swing)
        tree = grown(list(dict.fromkeys(equation.nonlinear + own)))
        return grown(own) if swing in tree.inputs else tree


def scaling_of(x: np.ndarray) -> np.ndarray:
    """What to take off each column, and then to multiply it by. A constant one becomes 0."""
    centres = x.mean(0)
    spreads = x.std(0)
    return np.array([centres, np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 1e-12 * abs(centres))])


def _candidates(equation: Equation) -> list[Regressor]:
    """The present, its products, and the past. The action and the next readings come last, so their products stay."""
    pairs = itertools.combinations_with_replacement(equation.nonlinear[-MOST_MULTIPLIED:], 2)
    products = [one._replace(times=other) for one, other in pairs if one.slot != other.slot or np.isnan(one.label)]
    return equation.present + products + equation.past
