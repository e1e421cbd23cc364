"""
One fit, and a second if the first wanted little ridge and its TD errors are far larger in some states than in others.

That is the mark of a world with little noise, whose errors are those of the features. The first fit then spends itself
on a few hard states. The second counts each row by its precision, and its traces lean on the logged steps themselves.
Under a large ridge that would do harm, since the weights would keep the shape of the precisions.
"""

import numpy as np

from sb3_tdac.evaluation.intervals.features import Columns, Features
from sb3_tdac.evaluation.intervals.fixed_point import Fit, Pairs, System
from sb3_tdac.evaluation.intervals.sample import Problem
from sb3_tdac.evaluation.intervals.targets import Target
from sb3_tdac.evaluation.intervals.trees import local_means

MOST_BUMPS = 512
SMALL_RIDGE = 10.0  # in rows
UNEVEN = 3.0  # the mean of the variances over their harmonic mean
LEAST_VARIANCE = 0.005  # of the mean, which any row's TD error is taken to have
TRACE = 0.95
FALSE_ALARMS = 0.005  # of the test that the two fits differ


def fit_in_rounds(problem: Problem, columns: Columns, target: Target) -> tuple[Fit, float]:
    """
    The better fit, and the bias that its features may leave. How far the second fit moves the value measures that of
    the first, and the bias is taken to shrink as the standard error does.
    """
    sample, units = problem.sample, problem.units
    emphasis = target.ratios if target.ratios @ sample.weights else np.ones(sample.n_rows)  # which gets a warning
    # With few columns, bumps can resolve detail, so more of them are worth their time.
    n_bumps = min(round((1.5 if columns.x.shape[1] <= 12 else 0.5) * np.count_nonzero(emphasis) ** 0.5), MOST_BUMPS)
    pairs = Pairs(Features(columns, n_bumps, emphasis, problem.generator()), target)
    first = System(problem, pairs, target, emphasis, np.zeros(sample.n_rows)).fit()
    if (ridge := first.ridges[0]) > SMALL_RIDGE or not sample.continues.any() or not first.td_errors.any():
        return first, 0.0
    variances = local_means(problem, columns.x, first.td_errors**2, emphasis > 0.3 * emphasis.mean())
    precisions = 1 / (variances / max(np.average(variances, weights=emphasis), 1e-300) + LEAST_VARIANCE)
    if np.average(precisions, weights=emphasis) < UNEVEN:
        return first, 0.0
    second = System(problem, pairs, target, emphasis * precisions, TRACE * target.agreement).fit((ridge, ridge))
    drift, (before, after) = abs(second.value - first.value), (units.noise(fit.pulls).error for fit in (first, second))
    if after >= before and drift < units.noise(second.pulls - first.pulls).reach(FALSE_ALARMS):
        return first, 0.0
    return second, drift * (after / before if after < before else 1.0)
