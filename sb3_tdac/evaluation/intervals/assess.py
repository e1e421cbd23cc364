"""From a sample and a policy to a value, an interval and warnings."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from gymnasium import spaces
from sklearn.decomposition import PCA
from sklearn.isotonic import isotonic_regression
from sklearn.linear_model import LinearRegression

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.spaces import Batch, concatenate, take
from sb3_tdac.evaluation.intervals.checks import (
    AFTER_EFFECTS,
    FALSE_ALARMS,
    MEMORY,
    check_memory,
    check_propensities,
    check_support,
)
from sb3_tdac.evaluation.intervals.fixed_point import Columns, Features, Fit, Pairs, System
from sb3_tdac.evaluation.intervals.sample import ArrangedRows, Names, PolicyAt, Problem
from sb3_tdac.evaluation.intervals.targets import (
    Target,
    as_amounts,
    as_labels,
    local_means,
    logged_target,
    predict_actions,
    with_densities,
)
from sb3_tdac.evaluation.intervals.units import Noise, effective_count, noise_of
from sb3_tdac.logs.columns import MOST_COLUMNS
from sb3_tdac.policies.policy import BoundPolicy

LEAST_EFFECTIVE_ROWS = 30  # for each step of the horizon
ENOUGH_EFFECTIVE_ROWS = 100  # for any horizon
LEAST_LEVELS = 5  # actions that a graded policy takes
MOST_DETAIL = 0.05  # of their variance, that a rising function of one linear score leaves unexplained
OVERSHOOT = 0.02  # of the range of values; a fit that levels off at the best reward may pass it by so much

MOST_RBFS = 512
SMALL_RIDGE = 10.0  # in rows
UNEVEN = 3.0  # the mean of the variances over their harmonic mean
LEAST_VARIANCE = 0.005  # of the mean, which any row's TD error is taken to have
TRACE = 0.95
SHARPER = 0.5  # of the first fit's standard error
FITS_ALPHA = 0.005  # of the test that the two fits differ

FEW_COLUMNS = 12  # Beyond them, a network's values say something that the features would not find.
N_COMPONENTS = 16  # that stand for an observation with too many columns


class Assessment(NamedTuple):
    """
    :param influences: Each unit's share of the value's error, and ``apart`` the noise that is not in them.
    :param drift: An error that the features may cause.
    :param limits: What the rewards allow.
    :param graded: Whether Discrete actions were taken for amounts.
    """

    value: float
    influences: np.ndarray
    apart: Noise
    drift: float
    limits: tuple[float, float]
    effective_rows: float
    warnings: list[Doubt]
    problem: Problem
    graded: bool = False

    @property
    def noise(self) -> Noise:
        return self.problem.units.noise(self.influences).plus(self.apart)

    @property
    def slack(self) -> float:
        """An error that may be there besides the noise."""
        return self.drift + sum(doubt.error for doubt in self.warnings) + self.problem.resolution

    def interval(self, alpha: float = 0.05) -> tuple[float, float]:
        half_width = self.noise.half_width(alpha) + self.slack
        return max(self.value - half_width, self.limits[0]), min(self.value + half_width, self.limits[1])

    def minus(self, other: Self) -> Self:
        """The influences are subtracted before they are squared, so noise that the two values share cancels."""
        return self._replace(
            value=self.value - other.value,
            influences=self.influences - other.influences,
            apart=self.apart.plus(other.apart),
            drift=self.drift + other.drift,
            limits=(self.limits[0] - other.limits[1], self.limits[1] - other.limits[0]),
            warnings=self.warnings + other.warnings,
        )


class Assessor:
    """Holds what policies share. None of it depends on them, so neither does one's result on the others."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._columns = Columns(problem)

    @cached_property
    def _predicted(self) -> np.ndarray:
        return predict_actions(self.problem, self._columns.x)

    def logged(self) -> Assessment:
        """That of the policy that made the log."""
        found, drift = fit_in_rounds(self.problem, self._columns, target := logged_target(self.problem))
        doubts = check_memory(self.problem, target.ratios, found, drift, MEMORY)
        return self._assessment(target, found, drift, doubts)

    def __call__(self, policy_at: PolicyAt) -> Assessment:
        problem = self.problem
        space = self.problem.action_space
        if isinstance(space, spaces.Discrete):
            target = as_labels(problem, policy_at, self._predicted, int(space.start))
        else:
            target = with_densities(problem, policy_at, as_amounts(problem, policy_at))
        found, drift = fit_in_rounds(problem, self._columns, target)
        doubts = check_propensities(problem, target, found)
        graded = False
        if problem.ordered and self._is_graded(target):
            smooth, its_drift = fit_in_rounds(problem, self._columns, amounts := as_amounts(problem, policy_at))
            noise = problem.units.noise(smooth.influences - found.influences)
            if graded := abs(smooth.value - found.value) < noise.half_width(FALSE_ALARMS):
                target = amounts._replace(drawn=target.drawn)
                found = smooth
                drift = its_drift
        doubts = check_support(problem, target, self._predicted, found.weights) or doubts
        doubts = doubts or check_memory(problem, self._ratios(target), found, drift, AFTER_EFFECTS)
        return self._assessment(target, found, drift, doubts)._replace(graded=graded)

    def _is_graded(self, target: Target) -> bool:
        """
        Whether the policy treats its actions as amounts, as an order that tops up a stock does. Such a policy has no
        detail with which to pick out actions that differ from their neighbours.
        """
        actions = target.drawn[:, 0]
        x = self._columns.x[: len(target.drawn), self._columns.graded]
        if len(np.unique(actions)) < LEAST_LEVELS or not 0 < x.shape[1] < len(x) / 10:
            return False
        ranked = actions[LinearRegression().fit(x, actions).predict(x).argsort()].astype(float)
        return bool(np.var(ranked - isotonic_regression(ranked)) < MOST_DETAIL * actions.var())

    def _ratios(self, target: Target) -> np.ndarray:
        """Nearness becomes a ratio when it is divided by what is usual in the state."""
        if target.exact or not self.problem.sample.continues.any():
            return target.ratios
        usual = local_means(self.problem, self._columns.x, target.ratios, np.ones(len(target.ratios), bool))
        return target.ratios / (usual + 1e-3)

    def _assessment(self, target: Target, found: Fit, drift: float, doubts: list[Doubt]) -> Assessment:
        problem = self.problem
        apart = _unseen_row(self.problem, found)
        effective_rows = effective_count(found.weights) if target.ratios @ problem.sample.weights else 0.0
        if len(found.start_influences) > 1:
            apart = apart.plus(noise_of(found.start_influences, np.ones(len(found.start_influences))))
        if not doubts and effective_rows < min(LEAST_EFFECTIVE_ROWS * problem.horizon, ENOUGH_EFFECTIVE_ROWS):
            text = (
                f"The effective sample size is only {effective_rows:.0f} transitions, so the interval itself is "
                "unreliable. Log more data, or data closer to the policy."
            )
            doubts = [Doubt(text, "few_rows")]
        low, high = _limits(problem)
        value = min(max(found.value, low), high)
        noise = problem.units.noise(found.influences).plus(apart)
        tolerance = max(noise.half_width(FALSE_ALARMS) + drift, OVERSHOOT * (high - low), 10 * problem.resolution)
        if abs(found.value - value) > tolerance:
            text = (
                f"The fit gives {found.value:.4g}, outside the range from {low:.4g} to {high:.4g} that the logged "
                "rewards allow, so it is an extrapolation or has failed. Log more data, closer to the policy."
            )
            doubts = [*doubts, Doubt(text, "out_of_range", abs(found.value - value))]
        if not target.exact and len(np.unique(problem.sample.rewards)) > 2:  # The best amount may never have been hit.
            low, high = min(low, found.value), max(high, found.value)
        return Assessment(value, found.influences, apart, drift, (low, high), effective_rows, doubts, problem)


def _unseen_row(problem: Problem, found: Fit) -> Noise:
    """
    What the noise lacks of that of one row, with an ordinary weight and as large a surprise as the log's rewards hold.
    Without it, a policy whose rows happen to have no clicks would be known exactly.
    """
    squares = (problem.sample.rewards - problem.sample.rewards.mean()) ** 2
    surprise = np.sqrt(squares @ squares / max(squares.sum(), 1e-300))
    least = surprise * np.abs(found.weights).sum() / max(np.count_nonzero(found.weights), 1)
    return Noise(float(max(least**2 - problem.units.noise(found.influences).error ** 2, 0) ** 0.5), 3.0)


def _limits(problem: Problem) -> tuple[float, float]:
    """A return is an average of a last reward and of what the earlier ones would add up to if they went on for ever."""
    sample = problem.sample
    gamma = problem.gamma
    ends = sample.rewards if gamma is None else sample.rewards / np.where(sample.terminations, 1, max(1 - gamma, 1e-12))
    return float(ends.min()), float(ends.max())


def fit_in_rounds(problem: Problem, columns: Columns, target: Target) -> tuple[Fit, float]:
    """
    The better of two fits, and the bias that its features may leave.

    A second is made if the first wanted little ridge and its TD errors are far larger in some states than in others.
    That is the mark of a world with little noise, whose errors are those of the features, and the first fit then spends
    itself on a few hard states. The second counts each row by its precision, and its traces lean on the logged steps
    themselves. Under a large ridge that would do harm, since the weights would keep the shape of the precisions.

    How far the second fit moves the value measures the bias of the first, which is taken to shrink as the standard
    error does. Without exact ratios the second must be far sharper: in a noisy world, the states that it neglects are
    just those in which the amount matters.
    """
    sample = problem.sample
    units = problem.units
    emphasis = target.ratios
    if not emphasis @ sample.weights:  # which gets a warning
        emphasis = np.ones(sample.n_rows)
    # With few columns, RBFs can resolve detail, so more of them are worth their time.
    n_rbfs = min(round((1.5 if columns.x.shape[1] <= 12 else 0.5) * np.count_nonzero(emphasis) ** 0.5), MOST_RBFS)
    pairs = Pairs(Features(columns, n_rbfs, emphasis, problem.generator()), target)
    first = System(problem, pairs, target, emphasis, np.zeros(sample.n_rows)).fit()
    if (ridge := first.ridges[0]) > SMALL_RIDGE or not sample.continues.any() or not first.td_errors.any():
        return first, 0.0
    variances = local_means(problem, columns.x, first.td_errors**2, emphasis > 0.3 * emphasis.mean())
    precisions = 1 / (variances / max(np.average(variances, weights=emphasis), 1e-300) + LEAST_VARIANCE)
    if np.average(precisions, weights=emphasis) < UNEVEN:
        return first, 0.0
    second = System(problem, pairs, target, emphasis * precisions, TRACE * target.agreement).fit((ridge, ridge))
    drift = abs(second.value - first.value)
    before, after = (units.noise(fit.influences).error for fit in (first, second))
    if after < before * (1 if target.exact else SHARPER):
        return second, drift * after / before
    if drift < units.noise(second.influences - first.influences).half_width(FITS_ALPHA):
        return first, 0.0
    return second if target.exact else first, drift


def assess_from_starts(
    rows: ArrangedRows, target: BoundPolicy, gamma: float, starts: Batch, guess: Callable[[Batch], np.ndarray]
) -> Assessment:
    """:param guess: A network's values of some observations, which become a column of wide states."""
    sample = rows.sample()
    observations = concatenate([rows.observations, starts])
    points = np.vstack([sample.points, Encoder(rows.observation_space)(starts)])
    if points.shape[1] > MOST_COLUMNS:
        points = PCA(min(N_COMPONENTS, len(points)), svd_solver="randomized", random_state=0).fit_transform(points)
    if points.shape[1] > FEW_COLUMNS:
        points = np.column_stack([points, guess(observations)])
    sample = sample._replace(points=points, starts=np.arange(len(sample.points), len(points)))
    problem = Problem(sample, rows.action_space, gamma, 0, Names(), isinstance(rows.action_space, spaces.Discrete))
    return Assessor(problem)(lambda some: target(take(observations, some)))
