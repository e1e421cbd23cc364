"""All the equations of a simulator: what each predicts from what, and in which order."""

from collections.abc import Iterator, Sequence

import numpy as np

from sb3_tdac.fitting.dataset import Dataset, Regressor, Variable, some
from sb3_tdac.fitting.equations import NEARLY_EXACT, Equation, EquationFitter
from tdac_envs import fitted

DEEPEST, MOST_PAST = 64, 400  # steps that are tried; and regressors, of the readings and of the actions
MOST_ROWS = 60_000
MOST_FLAGGED, FEW_LABELS = 64, 8  # of a variable, that are regressors of their own; that are nonlinear, and have a past
STICKY = 0.8  # A reading that stays as it is so often is drawn in two steps: whether it moves, and where to.
NOISY = 0.05  # A next reading with less noise than this tells the later equations nothing new.
MOSTLY_NOISE = 0.5  # an error, as a share of the standard deviation


class Dynamics:
    """
    Each next reading is drawn given those before it, so they keep their relations, as between an error and its sum.

    :param seconds: About the time that the curves may take.
    :param is_wary: Whether it is a judge, whose members must also differ on unclear effects of the action.
    :param has_formula: Whether the reward needs no equation.
    :ivar ranging_rows: Those whose readings and actions count as seen. A judge knows the whole log's range.
    :ivar clones: The equations of the logged policy.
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
        self.ranging_rows = np.flatnonzero(data.usable) if is_wary else self.rows
        self._seconds = seconds
        self._n_left = data.width + len(data.info_names)
        resamples = rng.exponential(size=(n_members, data.units.max() + 1))  # Rubin's Bayesian bootstrap
        self._fitter = EquationFitter(data, resamples, rng)
        self._past = list(self._past_regressors())
        self._forced: list[Regressor] = []
        self.clones: list[Equation] = []
        self.equations: list[Equation] = []
        present = [data.slot(place) for place in range(1, data.n_seen)]
        for place in range(data.n_seen, data.width):
            self.clones.append(self._fit(data.slot(place), data.variables[place], self.rows, [*present, data.slot(0)]))
            present.append(data.slot(place))
        if is_wary:
            self._forced = self._regressors([clone.slot for clone in self.clones], few=True)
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

    @property
    def depth(self) -> int:
        """How many steps back any equation reads."""
        return max(self.data.depth_of(equation.regressors) for equation in self.clones + self.equations)

    @property
    def history(self) -> int:
        """How many steps back a policy should see: as far as the earlier actions that matter most."""
        data = self.data
        lags = [0]
        for equation in self.equations:
            importances = equation.importances
            actions = [
                one for one in importances if data.place_of(one.slot) >= data.n_seen and data.lag_of(one.slot) >= 0
            ]
            strongest = max(map(importances.__getitem__, actions), default=0)
            for one in importances.keys() & equation.inputs & set(self._past):
                is_strong = one in actions and importances[one] > strongest / 5
                lags.append(data.lag_of(one.slot) if is_strong else 1)
        return max(lags)

    def present_clone(self, clone: Equation) -> Equation:
        """The logged policy as far as the present explains it."""
        if set(self._past).isdisjoint(clone.regressors):
            return clone
        blank = Equation(clone.slot, clone.variable, clone.values, clone.rows, clone.present, clone.nonlinear, [])
        return EquationFitter(self.data, self._fitter.resamples[:1], self.rng).fit(blank, 0.3)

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
        as well, and does not rest on their being drawn just right.
        """
        equation = self._fit(slot, variable, rows, present + following, when=(fitted.ENDED, 0))
        if equation.error > MOSTLY_NOISE and any(one.slot in following for one in equation.regressors):
            return self._fit(slot, variable, rows, present, when=(fitted.ENDED, 0))
        return equation

    def _fit(
        self,
        slot: int,
        variable: Variable,
        rows: np.ndarray,
        known: list[int],
        values: np.ndarray | None = None,
        base: int = fitted.ZERO,
        when: tuple[int, float] = (fitted.ZERO, 0),
    ) -> Equation:
        """:param known: The slots of the present that it may read."""
        if values is None:
            values = self.data.values(slot, rows)
        present = self._regressors(known, few=False)
        nonlinear = self._regressors(known, few=True)
        forced = [one for one in self._forced if one in present and fitted.MOVES not in (slot, when[0])]
        blank = Equation(slot, variable, values, rows, present, nonlinear, self._past, forced, base, when)
        share = min(2 / max(self._n_left, 1), 0.8)  # More than an equal one, since most need little.
        equation = self._fitter.fit(blank, max(self._seconds, 0) * share)
        self._seconds -= self._fitter.spent
        self._n_left -= 1
        return equation

    def _regressors(self, slots: Sequence[int], few: bool) -> list[Regressor]:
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
            frame = [one for at in part for one in self._regressors([data.slot(at)], few=True)[:FEW_LABELS]]
            depth = min(DEEPEST, int(np.median(ages)), MOST_PAST // max(len(frame), 1), len(ages) // 10 + 1)
            for lag in range(1, depth + 1):
                yield from (one._replace(slot=one.slot + lag * data.width) for one in frame)
        for index, rate in enumerate(fitted.RATES):
            if np.median(ages) * rate > 1:
                yield from map(Regressor, data.means_at + index * data.width + places)


def _is_inexact(equation: Equation) -> bool:
    """Rare jumps may all lie in the fitted rows, and the held-out ones then show no error."""
    has_residuals = equation.kind != fitted.LABEL and equation.residuals.std() > NEARLY_EXACT * equation.target.std()
    return equation.error > NEARLY_EXACT or has_residuals
