"""From a sample and a policy to a value, an interval and warnings."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from gymnasium import spaces
from sklearn.isotonic import isotonic_regression
from sklearn.linear_model import LinearRegression

from sb3_tdac.core.errors import Doubt
from sb3_tdac.evaluation.intervals import checks
from sb3_tdac.evaluation.intervals.features import Columns
from sb3_tdac.evaluation.intervals.fixed_point import Fit
from sb3_tdac.evaluation.intervals.rounds import fit_in_rounds
from sb3_tdac.evaluation.intervals.sample import PolicyAt, Problem
from sb3_tdac.evaluation.intervals.support import unsupported
from sb3_tdac.evaluation.intervals.targets import Target, as_amounts, as_labels, logged_target, with_densities
from sb3_tdac.evaluation.intervals.trees import local_means, predict_actions
from sb3_tdac.evaluation.intervals.units import Noise, effective_count, noise_of

LEAST_EFFECTIVE_ROWS = 30  # for each step of the horizon
ENOUGH_EFFECTIVE_ROWS = 100  # for any horizon
LEAST_LEVELS = 5  # actions that a graded policy takes
MOST_DETAIL = 0.05  # of their variance, that a rising function of one linear score leaves unexplained
OVERSHOOT = 0.02  # of the range of values; a fit that levels off at the best reward may pass it by so much


class Assessment(NamedTuple):
    """
    :param pulls: Each unit's share of the value's error, and ``apart`` the noise that is not in them.
    :param drift: An error that the features may cause.
    :param limits: What the rewards allow.
    :param graded: Whether Discrete actions were taken for amounts.
    """

    value: float
    pulls: np.ndarray
    apart: Noise
    drift: float
    limits: tuple[float, float]
    effective_rows: float
    warnings: list[Doubt]
    problem: Problem
    graded: bool = False

    @property
    def noise(self) -> Noise:
        return self.problem.units.noise(self.pulls).plus(self.apart)

    @property
    def slack(self) -> float:
        """An error that may be there besides the noise."""
        return self.drift + sum(doubt.error for doubt in self.warnings) + self.problem.resolution

    def interval(self, miss: float = 0.05) -> tuple[float, float]:
        reach = self.noise.reach(miss) + self.slack
        return max(self.value - reach, self.limits[0]), min(self.value + reach, self.limits[1])

    def minus(self, other: Self) -> Self:
        """The pulls are subtracted before they are squared, so noise that the two values share cancels."""
        return self._replace(
            value=self.value - other.value,
            pulls=self.pulls - other.pulls,
            apart=self.apart.plus(other.apart),
            drift=self.drift + other.drift,
            limits=(self.limits[0] - other.limits[1], self.limits[1] - other.limits[0]),
            warnings=self.warnings + other.warnings,
        )


class Assessor:
    """Holds what policies share. None of it depends on them, so neither does one's result on the others."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._columns = problem, Columns(problem)

    @cached_property
    def _predicted(self) -> np.ndarray:
        return predict_actions(self.problem, self._columns.x)

    def logged(self) -> Assessment:
        """That of the policy that made the log."""
        found, drift = fit_in_rounds(self.problem, self._columns, target := logged_target(self.problem))
        doubts = checks.memory(self.problem, target.ratios, found, drift, checks.MEMORY)
        return self._assessment(target, found, drift, doubts)

    def __call__(self, policy_at: PolicyAt) -> Assessment:
        problem, space = self.problem, self.problem.action_space
        if isinstance(space, spaces.Discrete):
            target = as_labels(problem, policy_at, self._predicted, int(space.start))
        else:
            target = with_densities(problem, policy_at, as_amounts(problem, policy_at))
        found, drift = fit_in_rounds(problem, self._columns, target)
        doubts, graded = checks.propensities(problem, target, found), False
        if problem.ordered and self._is_graded(target):
            smooth, its_drift = fit_in_rounds(problem, self._columns, amounts := as_amounts(problem, policy_at))
            noise = problem.units.noise(smooth.pulls - found.pulls)
            if graded := abs(smooth.value - found.value) < noise.reach(checks.FALSE_ALARMS):
                target, found, drift = amounts._replace(drawn=target.drawn), smooth, its_drift
        doubts = unsupported(problem, target, self._predicted, found.weights) or doubts
        doubts = doubts or checks.memory(problem, self._ratios(target), found, drift, checks.AFTER_EFFECTS)
        return self._assessment(target, found, drift, doubts)._replace(graded=graded)

    def _is_graded(self, target: Target) -> bool:
        """
        Whether the policy treats its actions as amounts, as an order that tops up a stock does. Such a policy has no
        detail with which to pick out actions that differ from their neighbours.
        """
        actions, x = target.drawn[:, 0], self._columns.x[: len(target.drawn), self._columns.graded]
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
        problem, apart = self.problem, _unseen_row(self.problem, found)
        effective_rows = effective_count(found.weights) * bool(target.ratios @ problem.sample.weights)
        if len(found.start_pulls) > 1:
            apart = apart.plus(noise_of(found.start_pulls, np.ones(len(found.start_pulls))))
        if not doubts and effective_rows < min(LEAST_EFFECTIVE_ROWS * problem.horizon, ENOUGH_EFFECTIVE_ROWS):
            text = (
                f"The effective sample size is only {effective_rows:.0f} transitions, so the interval itself is "
                "unreliable. Log more data, or data closer to the policy."
            )
            doubts = [Doubt(text, "few_rows")]
        low, high = _limits(problem)
        value, noise = min(max(found.value, low), high), problem.units.noise(found.pulls).plus(apart)
        if abs(found.value - value) > max(
            noise.reach(checks.FALSE_ALARMS) + drift, OVERSHOOT * (high - low), 10 * problem.resolution
        ):
            text = (
                f"The fit gives {found.value:.4g}, outside the range from {low:.4g} to {high:.4g} that the logged "
                "rewards allow, so it is an extrapolation or has failed. Log more data, closer to the policy."
            )
            doubts = [*doubts, Doubt(text, "out_of_range", abs(found.value - value))]
        if not target.exact and len(np.unique(problem.sample.rewards)) > 2:  # The best amount may never have been hit.
            low, high = min(low, found.value), max(high, found.value)
        return Assessment(value, found.pulls, apart, drift, (low, high), effective_rows, doubts, problem)


def _unseen_row(problem: Problem, found: Fit) -> Noise:
    """
    What the noise lacks of that of one row, with an ordinary weight and as large a surprise as the log's rewards hold.
    Without it, a policy whose rows happen to have no clicks would be known exactly.
    """
    squares = (problem.sample.rewards - problem.sample.rewards.mean()) ** 2
    surprise = np.sqrt(squares @ squares / max(squares.sum(), 1e-300))
    least = surprise * np.abs(found.weights).sum() / max(np.count_nonzero(found.weights), 1)
    return Noise(float(max(least**2 - problem.units.noise(found.pulls).error ** 2, 0) ** 0.5), 3.0)


def _limits(problem: Problem) -> tuple[float, float]:
    """A return is an average of a last reward and of what the earlier ones would add up to if they went on for ever."""
    sample, gamma = problem.sample, problem.gamma
    ends = sample.rewards if gamma is None else sample.rewards / np.where(sample.terminations, 1, max(1 - gamma, 1e-12))
    return float(ends.min()), float(ends.max())
