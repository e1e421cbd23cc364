"""Tests of a fitted value against other things that the log says."""

import numpy as np

from sb3_tdac.intervals.fixed_point import Fit, Problem

FALSE_ALARMS = 0.001  # of each test, on a log that meets the assumptions
WINDOWS = (1, 3, 10)  # numbers of steps for which an action is followed


def out_of_range(problem: Problem, value: float, reach: float) -> tuple[float, list[str]]:
    """
    How far the value lies outside what the rewards allow, and a warning unless that is slight. A policy that earns the
    most that there is, is as likely to be put a little above it as below.

    :param reach: Half the width of the value's interval.
    """
    sample, gamma = problem.sample, problem.gamma
    ends = np.array([sample.rewards.min(), sample.rewards.max()])
    if gamma is not None:
        endless = ends / max(1 - gamma, 1e-12)
        ends = np.concatenate([endless, ends]) if sample.terminations.any() else endless
    low, high = ends.min(), ends.max()
    excess = float(max(low - value, value - high, 0))
    if excess <= max(min(reach, 0.02 * np.abs(ends).max()), 0.005 * (high - low)) + 10 * problem.resolution:
        return excess, []
    return excess, [
        f"The value {value:.4g} lies outside the range from {low:.4g} to {high:.4g} that the logged rewards allow, so "
        "it is an extrapolation or a failed fit. Log more data, closer to the policy."
    ]


def confounding(problem: Problem, fit: Fit, surprises: np.ndarray | None) -> float:
    """
    How far the logged propensities would move the value, or 0 if no further than chance.

    If actions were chosen by the observations alone, a TD error has mean 0 whatever the propensity, so reweighting the
    rows by it changes nothing. If something unlogged raised both an action's chance and its reward, it does.
    """
    if surprises is None:
        return 0.0
    ratios, sizes = np.exp(-surprises), np.abs(fit.weights) + 1e-300
    return _beyond_chance(problem, fit, fit.weights * (ratios / np.average(ratios, weights=sizes) - 1))


def memory(problem: Problem, logged: Fit) -> float:
    """
    How far the returns that the episodes really had lie from the logged policy's fitted value, or 0 if no further than
    chance. They differ when the past says something about the future that the observation does not.
    """
    sample = problem.sample
    if problem.gamma is None or sample.start_rows is None or len(sample.start_rows) == len(sample.rewards):
        return 0.0
    rows, shares = np.arange(len(sample.rewards)), np.zeros(len(sample.rewards))
    shares[sample.start_rows] = 1 / sample.weights[sample.start_rows].sum()
    begins = np.append(True, (sample.states[1:] != sample.next_states[:-1]).any(axis=1)) | (shares > 0)
    first = np.maximum.accumulate(np.where(begins, rows, 0))
    return _beyond_chance(
        problem, logged, shares[first] * problem.gamma ** (rows - first) * sample.weights - logged.weights
    )


def after_effects(problem: Problem, fit: Fit, choices: np.ndarray) -> float:
    """
    How far the value would move if earlier actions were credited with later TD errors, or 0 if no further than chance.

    If an observation holds all that matters of the past, no earlier action predicts a TD error. One does if it has an
    effect that the observation misses, or if it was chosen by a lasting trait that the observation misses.

    :param choices: The part of each row's weight that is due to its action, and not to its state.
    """
    earlier, credit, shifts = choices, np.zeros(len(choices)), []
    for lag in range(1, max(WINDOWS) + 1):
        earlier = np.roll(earlier, 1) * problem.follows * (1 if problem.gamma is None else problem.gamma)
        credit += earlier
        if lag in WINDOWS:
            shifts.append(_beyond_chance(problem, fit, credit * problem.sample.weights))
    return max(shifts, key=abs)


def _beyond_chance(problem: Problem, fit: Fit, reweighting: np.ndarray) -> float:
    pulls = problem.units.add_up(reweighting * fit.td_errors)
    least = max(problem.units.noise(fit.pulls).error / 2, 10 * problem.resolution)
    return float(pulls.sum()) if abs(pulls.sum()) > max(problem.units.noise(pulls).reach(FALSE_ALARMS), least) else 0.0
