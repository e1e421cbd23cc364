"""All the equations of a simulator: what each predicts from what, and in which order."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import scipy

from sb3_tdac.evaluation.intervals.sample import some
from sb3_tdac.fitting.curves import FLOOR
from sb3_tdac.fitting.dataset import Dataset, Regressor, Variable
from sb3_tdac.fitting.equations import NEARLY_EXACT, Equation, EquationFitter, scaling_of
from tdac_envs import fitted

DEEPEST, MOST_PAST = 64, 400  # steps that are tried; and regressors, of the readings and of the actions
AROUND = 4  # steps that are tried on either side of a longer dead time
MOST_ROWS = 60_000
MOST_FLAGGED, FEW_LABELS = 64, 8  # of a variable, that are regressors of their own; that are nonlinear, and have a past
STICKY = 0.8  # A reading that stays as it is so often is drawn in two steps: whether it moves, and where to.
NOISY = 0.05  # A next reading with less noise than this tells the later equations nothing new.
MOSTLY_NOISE = 0.5  # an error, as a share of the standard deviation


N_LAGS, TESTED_ROWS = 16, 20_000  # of the test for feedback
HELD = 0.4  # of the steps, in which a held signal stays as it was
SMOOTH = 0.002  # of its standard deviation, which the past leaves open of a smooth one
ALPHA, NEGLIGIBLE = 1e-3, 0.01  # the level of the test; a share of the variance that is no feedback, even if sure
TIED = 0.05  # of its standard deviation, which the other actions leave open of a tied one
SURE = 4  # standard errors
LONGEST_DEAD_TIME = 1000


class Dynamics:
    """
    Each next reading is drawn given those before it, so they keep their relations, as between an error and its sum.

    :param seconds: About the time that the curves may take.
    :param is_wary: Whether it is a judge, whose members must also differ on unclear effects of the action.
    :param has_formula: Whether the reward needs no equation.
    :ivar ranging_rows: Those whose readings and actions count as seen. A judge knows the whole log's range.
    :ivar clones: The equations of the logged policy.
    :ivar history: How many steps back a policy should see.
    """

    def __init__(
        self,
        data: Dataset,
        rows: np.ndarray,
        n_members: int,
        seconds: float,
        rng: np.random.Generator,
        is_wary: bool = False,
        has_formula: bool = False,
    ) -> None:
        self.data = data
        self.rows = some(rows[data.usable[rows]], MOST_ROWS, rng)
        self.n_members = n_members
        self.rng = rng
        self.ranging_rows = data.rows if is_wary else self.rows
        self._seconds = seconds
        self._n_left = data.width + len(data.info_names)
        resamples = rng.exponential(size=(n_members, data.units.max() + 1))  # Rubin's Bayesian bootstrap
        self.fitter = EquationFitter(data, resamples, rng)
        self._past = list(dict.fromkeys(self._past_regressors()))
        self._moves = [data.slot(place, -1) for place in range(data.n_seen, data.width) if self._past]
        self._forced: list[Regressor] = []
        self.clones: list[Equation] = []
        self.equations: list[Equation] = []
        present = [data.slot(place) for place in range(1, data.n_seen)]
        for place in range(data.n_seen, data.width):
            self.clones.append(self._clone(place, [*present, data.slot(0)]))
            present.append(data.slot(place))
        if is_wary:
            self._forced = self.regressors([clone.slot for clone in self.clones], few=True)
        if data.ended.any():
            self.equations.append(self._fit(fitted.ENDED, Variable("terminated", 0, 1, 2), self.rows, present))
        living = self.rows[~data.ended[self.rows]]
        ending = self.rows[data.ended[self.rows]]
        following = self._add_readings(living, present) if len(living) else []
        outcomes = list(enumerate(["reward", *data.info_names], fitted.REWARD))
        if has_formula:
            del outcomes[0]
        for slot, name in outcomes:
            if len(living):
                self.equations.append(self._outcome(slot, Variable(name), living, present, following))
            if len(ending):
                self.equations.append(self._fit(slot, Variable(name), ending, present, when=(fitted.ENDED, 1)))
        self.history = int(max(self._lags_that_matter(), default=0))

    @property
    def depth(self) -> int:
        """How many steps back any equation reads."""
        return max(self.data.depth_of(equation.regressors) for equation in self.clones + self.equations)

    @property
    def is_open_loop(self) -> bool:
        free = (clone for clone in self.clones if not clone.is_tied)
        moving = [clone.is_open_loop for clone in free if np.ptp(self.data.values(clone.slot, self.data.rows))]
        return bool(moving) and all(moving)

    def inexact_amounts(self) -> list[Equation]:
        """The equations of the readings that vary by degrees at every step, and are no formula of others."""
        return [
            equation
            for equation in self.equations
            if self.data.lag_of(equation.slot) == -1
            and equation.kind in (fitted.AMOUNT, fitted.WHOLE)
            and not equation.variable.n_labels
            and equation.when[0] == fitted.ZERO
            and equation.error > NEARLY_EXACT
        ]

    def _lags_that_matter(self) -> Iterator[int]:
        """Those of the earlier actions that matter most, and 1 if the past matters in another way."""
        for equation in self.equations:
            importances = equation.importances
            actions = [one for one in importances if self.data.is_action(one.slot)]
            strongest = max((importances[one] for one in actions), default=0)
            for one in importances.keys() & equation.inputs & set(self._past):
                is_strong = one in actions and importances[one] > strongest / 5
                yield self.data.lag_of(one.slot) if is_strong else 1
            if not set(self._moves).isdisjoint(one.slot for one in equation.present):
                yield 1

    def present_clone(self, clone: Equation) -> Equation:
        """The logged policy as far as the present explains it."""
        if set(self._past).isdisjoint(clone.regressors):
            return clone
        blank = Equation(clone.slot, clone.variable, clone.values, clone.rows, clone.present, clone.nonlinear, [])
        return EquationFitter(self.data, self.fitter.resamples[:1], self.rng).fit(blank, 0.3)

    def _clone(self, place: int, known: list[int]) -> Equation:
        data = self.data
        past = self._past
        tied = is_tied(data, place)
        is_open_loop = is_test_signal(data, place)
        if tied or is_open_loop:  # A slow reading would serve as a clock for a test's few steps.
            known = [slot for slot in known if data.is_action(slot)]
            past = [one for one in past if data.is_action(one.slot) and not tied]
        clone = self._fit(data.slot(place), data.variables[place], self.rows, known, past=past)
        clone.is_open_loop = is_open_loop
        clone.is_tied = tied
        return clone

    def _add_readings(self, rows: np.ndarray, known: list[int]) -> list[int]:
        """Returns the slots that may differ from the present. Jumps come first, since other readings show them."""
        data = self.data
        stays = (data.following[rows] == data.now[rows, : data.n_seen]).mean(0)
        places = sorted((at for at in range(1, data.n_seen) if stays[at] < 1), key=lambda at: stays[at] < STICKY)
        for place in places:
            slot = data.slot(place, -1)
            base = data.slot(place)
            variable = data.variables[place]
            equation = self._fit(slot, variable, rows, known, base=base)
            if stays[place] >= STICKY and equation.kind != fitted.CHANCE and _is_inexact(equation):
                moves = data.values(slot, rows) != data.values(base, rows)
                whether = Variable(variable.name, 0, 1, 2)
                self.equations.append(self._fit(fitted.MOVES, whether, rows, known, values=1.0 * moves))
                equation = self._fit(slot, variable, rows[moves], known, base=base, when=(fitted.MOVES, 1))
            self.equations.append(equation)
            if equation.error > NOISY or stays[place] >= STICKY:
                known = [*known, slot]
        if len(data.masks) > 1 and (seen := rows[data.following[rows, 0] >= 0]).size:
            known = [data.slot(place, -1) for place in range(1, data.n_seen)]
            self.equations.append(self._fit(data.slot(0, -1), data.variables[0], seen, [*known, data.slot(0)]))
        return [data.slot(place, -1) for place in places]

    def _outcome(
        self, slot: int, variable: Variable, rows: np.ndarray, present: list[int], following: list[int]
    ) -> Equation:
        """
        A reward is often a formula of the next readings. If they explain little of it, the present gives its mean
        as well, and does not rest on their being drawn just right. It may also charge for moving an actuator.
        """
        fit = partial(self._fit, slot, variable, rows, when=(fitted.ENDED, 0))
        equation = fit(present + following)
        if moves := [move for move in self._moves if self._is_charged(move, equation)]:
            charged = fit(present + following + moves)
            if charged.residuals.var() < equation.residuals.var() * (1 - SURE**2 / len(rows)):
                equation = charged
                present = present + moves
        if equation.error > MOSTLY_NOISE and any(one.slot in following for one in equation.regressors):
            return fit(present)
        return equation

    def _is_charged(self, move: int, equation: Equation) -> bool:
        """Whether the residuals surely depend on the size of an action's move."""
        sizes = np.abs(self.data.values(move, equation.rows))
        products = (sizes - sizes.mean()) * (equation.residuals - equation.residuals.mean())
        is_exact = equation.residuals.std() <= FLOOR * equation.target.std()
        return not is_exact and abs(products.sum()) > SURE * np.linalg.norm(products)

    def _fit(
        self,
        slot: int,
        variable: Variable,
        rows: np.ndarray,
        known: list[int],
        values: np.ndarray | None = None,
        base: int = fitted.ZERO,
        when: tuple[int, float] = (fitted.ZERO, 0),
        past: list[Regressor] | None = None,
    ) -> Equation:
        """:param known: The slots of the present that it may read."""
        if values is None:
            values = self.data.values(slot, rows)
        if past is None:
            past = self._past
        present = self.regressors(known, few=False)
        nonlinear = self.regressors(known, few=True)
        forced = [one for one in self._forced if one in present and fitted.MOVES not in (slot, when[0])]
        blank = Equation(slot, variable, values, rows, present, nonlinear, past, forced, base, when)
        share = min(2 / max(self._n_left, 1), 0.8)  # More than an equal one, since most need little.
        equation = self.fitter.fit(blank, max(self._seconds, 0) * share)
        self._seconds -= self.fitter.spent
        self._n_left -= 1
        return equation

    def regressors(self, slots: Sequence[int], few: bool) -> list[Regressor]:
        """A discrete value may be an amount or a name, so unless there must be few, it is offered as both."""
        regressors = []
        for slot in slots:
            variable = self.data.variables[self.data.place_of(slot)]
            if variable.n_labels in (0, 2) or (few and variable.is_ordered and variable.n_labels > FEW_LABELS):
                regressors.append(Regressor(slot))
            elif variable.n_labels > 2:
                labels, counts = np.unique(self.data.values(slot, self.rows), return_counts=True)
                regressors += [Regressor(slot, label) for label in labels[np.argsort(-counts)[:MOST_FLAGGED]]]
                if not few and (variable.is_ordered or len(labels) > MOST_FLAGGED):
                    regressors.append(Regressor(slot))
        return regressors

    def _past_regressors(self) -> Iterator[Regressor]:
        """As far back as most rows reach, and as the number of rows can tell."""
        data = self.data
        ages = data.ages[self.rows]
        moves = (data.now[self.rows] != data.now[self.rows - np.minimum(ages, 1)]).any(0)
        places = 1 + np.flatnonzero(moves[1:])
        for part in places[places < data.n_seen], places[places >= data.n_seen]:
            frame = [one for at in part for one in self.regressors([data.slot(at)], few=True)[:FEW_LABELS]]
            depth = min(DEEPEST, int(np.median(ages)), MOST_PAST // max(len(frame), 1), len(ages) // 10 + 1)
            for lag in range(1, depth + 1):
                yield from (one._replace(slot=one.slot + lag * data.width) for one in frame)
        for place, lag in long_dead_times(data, self.rows, depth):  # That depth is the actions'.
            for slot in data.slot(place, lag) + data.width * np.arange(max(-AROUND, depth + 1 - lag), AROUND + 1):
                yield from self.regressors([int(slot)], few=True)[:FEW_LABELS]
        for index, rate in enumerate(fitted.RATES):
            if np.median(ages) * rate > 1:
                yield from map(Regressor, (data.means_at + index * data.width + places).tolist())


def _is_inexact(equation: Equation) -> bool:
    """Rare jumps may all lie in the fitted rows, and the held-out ones then show no error."""
    has_residuals = equation.kind != fitted.LABEL and equation.residuals.std() > NEARLY_EXACT * equation.target.std()
    return equation.error > NEARLY_EXACT or has_residuals


def is_test_signal(data: Dataset, place: int) -> bool:
    """
    Steps and PRBS are held, and a sum of sines is smooth. Either is a test signal if the readings add nothing to what
    the earlier actions tell of it. That is Granger's test for feedback, here as a score test with White's variance,
    since a few steps bear all of a held signal's residuals.
    """
    rows = data.rows[data.ages[data.rows] >= N_LAGS][:TESTED_ROWS]
    moves = data.values(data.slot(place, -1), data.rows)
    if data.has_many_episodes or len(rows) < 4 * N_LAGS or not moves.any():
        return False
    lags = range(1, N_LAGS + 1)
    earlier = [Regressor(data.slot(at, lag)) for at in range(data.n_seen, data.width) for lag in lags]
    readings = [Regressor(data.slot(at, lag)) for at in range(1, data.n_seen) for lag in (0, 1)]
    both = _residuals(data.read([Regressor(data.slot(place)), *readings], rows), data.read(earlier, rows))
    action, seen = np.split(both, [1], axis=1)
    unexplained = _residuals(action, seen).var()
    if np.mean(moves == 0) <= HELD:  # Only rounding is left of a sum of sines, and that need not be white.
        return action.std() < SMOOTH and unexplained > 0.5
    scores = action * seen
    weights, _, rank, _ = np.linalg.lstsq(scores, np.ones(len(rows)), rcond=1e-6)
    return unexplained > 1 - NEGLIGIBLE or scipy.stats.chi2.sf(scores.sum(0) @ weights, rank) > ALPHA


def is_tied(data: Dataset, place: int) -> bool:
    """Whether a weighted sum of the step's earlier actions gives this one."""
    earlier, action = np.hsplit(data.now[data.rows[:TESTED_ROWS], data.n_seen : place + 1], [-1])
    return earlier.size > 0 and np.ptp(action) > 0 and _residuals(action, earlier).std() < TIED


def long_dead_times(data: Dataset, rows: np.ndarray, depth: int) -> Iterator[tuple[int, int]]:
    """An action's place, and a lag beyond ``depth`` at which its moves show in what a reading does unexpectedly."""
    longest = min(LONGEST_DEAD_TIME, int(np.median(data.ages[rows])), len(data) // 5)
    rows = rows[~data.ended[rows]]
    if longest <= depth:
        return
    recent = [Regressor(data.slot(place, lag)) for place in range(data.width) for lag in (0, 1)]
    surprises = np.zeros_like(data.following)
    surprises[rows] = _residuals(data.following[rows], data.read(recent, rows))
    for place in range(data.n_seen, data.width):
        moves = np.zeros(len(data))
        moves[data.rows] = data.values(data.slot(place, -1), data.rows)
        for series in surprises.T:
            sums = np.abs(scipy.signal.correlate(series, moves, method="fft")[len(data) - 1 :][: longest + 1])
            lag = sums.argmax()
            by_chance = SURE * np.linalg.norm(series[lag:] * moves[: len(data) - lag])  # Two rare jumps may coincide.
            if sums[lag] > 1.5 * max(by_chance, sums[: depth + 1].max()):
                yield place, lag


def _residuals(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """What a linear fit to ``x`` leaves of each column, in its standard deviations."""
    x, y = ((table - table.mean(0)) * scaling_of(table)[1] for table in (x, y))
    return y - x @ np.linalg.lstsq(x, y)[0]
