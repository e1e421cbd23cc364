"""Summaries over tasks, after Agarwal et al. (2021), and the test of whether two rows differ."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from scripts.scoreboard.results import BAD, Result

N_RESAMPLES = 2000


def interquartile_mean(rows: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of the middle half of all scores, which lie along the last axis. Each row has the same weight."""
    scores = np.concatenate(rows, axis=-1)
    weights = np.concatenate([np.full(row.shape[-1], 1 / row.shape[-1] / len(rows)) for row in rows])
    order = scores.argsort(axis=-1)
    ends = weights[order].cumsum(axis=-1)
    inside = ends.clip(0.25, 0.75) - (ends - weights[order]).clip(0.25, 0.75)
    return 2 * (inside * np.take_along_axis(scores, order, axis=-1)).sum(axis=-1)


def bootstrap(rows: Sequence[np.ndarray], seed: int = 0) -> np.ndarray:
    """Interquartile means, with the seeds of each row drawn again."""
    rng = np.random.default_rng(seed)
    return interquartile_mean([rng.choice(row, (N_RESAMPLES, len(row))) for row in rows])


def interval(resampled: np.ndarray) -> np.ndarray:
    return np.quantile(resampled, [0.025, 0.975])


def merits(result: Result) -> np.ndarray:
    """For each run, a number that is higher if the run is better."""
    return -result.steps_to_target() if result.row.to_target else result.values()


def difference(old: Result, new: Result) -> tuple[float, bool]:
    """
    The p-value of no difference, and whether the new row is the better. It is twice the lesser of two: Mann and
    Whitney's on the values, and Fisher's on the bad runs, since a few more disasters hardly move the ranks.
    """
    ranks = stats.rankdata(np.concatenate([merits(old), merits(new)]))
    before, after = np.split(ranks, [len(old.runs)])
    tests = [(1.0, False)]
    if np.ptp(ranks):
        tests.append((stats.mannwhitneyu(before, after).pvalue, after.mean() > before.mean()))
    bad_before, bad_after = (result.scores() < BAD for result in (old, new))
    counts = [[bad.sum(), (~bad).sum()] for bad in (bad_before, bad_after)]
    tests.append((stats.fisher_exact(counts).pvalue, bad_after.mean() < bad_before.mean()))
    p_value, is_better = min(tests)
    return min(2 * p_value, 1.0), is_better


def holm(p_values: Sequence[float]) -> np.ndarray:
    """P-values that allow for the number of rows."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
