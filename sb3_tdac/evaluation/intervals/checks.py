"""Tests of a fitted value against what importance weighting says, which trusts no features."""

import numpy as np

from sb3_tdac.core.errors import Doubt
from sb3_tdac.evaluation.intervals.fixed_point import Fit
from sb3_tdac.evaluation.intervals.sample import Problem
from sb3_tdac.evaluation.intervals.targets import Target

FALSE_ALARMS = 0.001  # of each test, on a log that meets the assumptions
WINDOWS = (1, 4, 32)  # numbers of steps for which a row's history is followed
LEAST_MISMATCH = 0.02  # of the ratios' mean


def propensities(problem: Problem, target: Target, fit: Fit) -> list[Doubt]:
    """True propensities give ratios of mean 1, and for one-off decisions a weighted mean reward near the value."""
    sample, units = problem.sample, problem.units
    if sample.log_propensities is None or not target.exact or not target.ratios.any():
        return []
    shares = sample.weights / sample.weights.sum()
    weighted = shares * target.ratios
    excess = _beyond_chance(problem, (weighted - shares).sum(), units.add_up(weighted - shares), LEAST_MISMATCH)
    if excess:
        text = (
            f"The policy's chances of the logged actions average {1 + excess:.3g} times the propensities, and not 1. "
            "Either the propensities are wrong, or the policy often takes actions that are rare or absent in the data. "
            "Check that each is the chance of its own row's action, or leave them out to have them fitted."
        )
        return [Doubt(text, "propensities", abs(excess) * problem.horizon * sample.rewards.std())]
    if not sample.terminations.all() or not sample.starts_are_rows:
        return []
    plain = weighted @ sample.rewards / weighted.sum()
    pulls = units.add_up(weighted * (sample.rewards - plain)) / weighted.sum() - fit.pulls
    shift = _beyond_chance(problem, plain - fit.value, pulls, _least(problem, fit))
    text = (
        f"The logged propensities contradict this value: plain weighting by them gives {plain:.4g}. They are probably "
        "not the chances with which the actions were really chosen. Check them, or leave them out to have them fitted."
    )
    return [Doubt(text, "propensities", abs(shift))] if shift else []


def memory(problem: Problem, ratios: np.ndarray, fit: Fit, drift: float, text: str) -> list[Doubt]:
    """
    If an observation holds all that matters of the past, a TD error has mean 0 whatever came before. So the value must
    not move when each row is weighted by the ratios of the steps that really led to it, in place of its fitted visits.

    :param drift: Features that miss something move it too, so a shift of about this size is put down to them.
    """
    sample, shifts, least = problem.sample, [0.0], max(_least(problem, fit), 2 * drift)
    # The weights that follow a history for `lag` steps are `fresh + carried * the fitted weight, lag rows before`.
    carried, lag = ratios * problem.passed_on(np.ones(sample.n_rows)) * sample.weights, 1
    fresh = np.where(np.roll(sample.continues, 1), 0, fit.weights)
    if problem.gamma is not None and sample.starts_are_rows:
        fresh[sample.starts] = sample.start_shares * ratios[sample.starts]
    while lag <= max(WINDOWS) and sample.continues.any():
        if lag in WINDOWS:
            pulls = (fresh + carried * np.roll(fit.weights, lag) - fit.weights) * fit.td_errors
            shifts.append(_beyond_chance(problem, pulls.sum(), problem.units.add_up(pulls), least))
        fresh, carried, lag = fresh + carried * np.roll(fresh, lag), carried * np.roll(carried, lag), 2 * lag
    shift = max(shifts, key=abs)
    return [Doubt(text.format(shift), "memory", abs(shift))] if shift else []


def _least(problem: Problem, fit: Fit) -> float:
    """A smaller shift does not matter, even if it is real."""
    return max(problem.units.noise(fit.pulls).error, 10 * problem.resolution)


def _beyond_chance(problem: Problem, shift: float, pulls: np.ndarray, least: float) -> float:
    return float(shift) if abs(shift) > max(problem.units.noise(pulls).reach(FALSE_ALARMS), least) else 0.0


AFTER_EFFECTS = (
    "Earlier actions predict later rewards in a way that the observations do not explain, which would move this value "
    "by about {:+.3g}. An action has a delayed effect, or was chosen by a lasting trait. Add columns that show it, "
    "such as the last action, the number of recent ones, or the average reward so far."
)
MEMORY = (
    "The returns of the logged episodes differ by {:+.3g} from what their single steps imply, so the observations "
    "leave out something that matters. If it is a lasting trait, add columns that sum up the past, such as tenure or "
    "recent averages. If it is a season or a trend, add that, or take it out of the rewards."
)
