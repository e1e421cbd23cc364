"""From a sample and some policies to values, intervals and warnings."""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from sb3_tdac.intervals import checks
from sb3_tdac.intervals.actions import Target
from sb3_tdac.intervals.design import Design
from sb3_tdac.intervals.fixed_point import Fit, Problem
from sb3_tdac.intervals.habits import Habits
from sb3_tdac.intervals.refine import Refined, refine
from sb3_tdac.intervals.support import Guess, Names, unsupported
from sb3_tdac.intervals.units import Noise

LEAST_EFFECTIVE_ROWS = 100


class Assessment(NamedTuple):
    """
    :param slack: An error that is known to be there besides the noise, which widens the interval.
    :param converged: Whether more features had stopped moving the value.
    """

    value: float
    noise: Noise
    slack: float
    pulls: np.ndarray
    effective_rows: float
    converged: bool
    warnings: list[str]

    def interval(self, miss: float = 0.05) -> tuple[float, float]:
        reach = self.noise.reach(miss) + self.slack
        return self.value - reach, self.value + reach


def assess(
    problem: Problem,
    targets: list[Target | None],
    names: Names,
    generator: np.random.Generator,
    bar: tqdm | None = None,
) -> list[Assessment]:
    """:param targets: ``None`` stands for the policy that made the log."""
    refined, plain = refine(problem, targets, generator, tqdm(total=0, disable=True) if bar is None else bar)
    design, seed = Design(problem, plain[0].fit.features), generator.integers(2**63)
    habits, found = Habits(problem, design, generator), []
    choices = design.unexplained(np.column_stack([one.fit.weights for one in plain])).T
    for target, last, early, own in zip(targets, refined, plain, choices, strict=True):
        fit, guess = last.fit, None
        if target is None:
            errors, bias = {_MEMORY: checks.memory(problem, fit)}, last.bias
        else:
            errors, bias = _contradictions(problem, design, last, early, own)
            guess = unsupported(problem, design, habits, target, fit, names, np.random.default_rng(seed))
        found.append(_assessment(problem, fit, bias, _doubts(problem, guess, errors)))
    return found


def _contradictions(
    problem: Problem, design: Design, last: Refined, early: Refined, choices: np.ndarray
) -> tuple[dict[str, float], float]:
    """
    The errors that failed assumptions seem to cause, by their warnings, and the features' bias.

    Features that miss something shift these tests too, by about the bias that they had in the ``early`` round. A
    shift of that size is put down to them.
    """
    confounding = checks.confounding(problem, last.fit, design.surprises)
    shifts = {_CONFOUNDING: confounding, _AFTER_EFFECTS: checks.after_effects(problem, early.fit, choices)}
    errors = {text: shift for text, shift in shifts.items() if abs(shift) > 2 * early.bias}
    return errors, last.bias if _CONFOUNDING in errors else max(last.bias, abs(confounding))


def _doubts(problem: Problem, guess: Guess | None, errors: dict[str, float]) -> dict[str, float]:
    """Warnings that an assumption fails, each with the error that this may cause."""
    doubts = {guess.warning: guess.share * problem.horizon * float(np.ptp(problem.sample.rewards))} if guess else {}
    return doubts | {text.format(error): abs(error) for text, error in errors.items() if error}


def difference(problem: Problem, one: Assessment, other: Assessment) -> Assessment:
    """The pulls are subtracted before they are squared, so noise that the two values share cancels."""
    noise, slack = problem.units.noise(one.pulls - other.pulls), one.slack + other.slack
    converged = one.converged and other.converged
    return one._replace(value=one.value - other.value, noise=noise, slack=slack, converged=converged)


def _assessment(problem: Problem, fit: Fit, bias: float, doubts: dict[str, float]) -> Assessment:
    noise, warnings = _with_starts(problem.units.noise(fit.pulls), fit.start_pulls), list(doubts)
    effective_rows = float(fit.weights.sum() ** 2 / max(fit.weights @ fit.weights, 1e-300))
    if effective_rows < LEAST_EFFECTIVE_ROWS:
        warnings.append(
            f"The effective sample size is only {effective_rows:.0f} transitions, so the interval itself is "
            "unreliable. Log more data, or data closer to the policy."
        )
    excess, impossible = checks.out_of_range(problem, fit.value, noise.reach() + bias)
    warnings += impossible
    slack = max(bias, excess) + sum(doubts.values()) + problem.resolution
    return Assessment(fit.value, noise, float(slack), fit.pulls, effective_rows, not bias, warnings)


def _with_starts(noise: Noise, pulls: np.ndarray) -> Noise:
    """Adds the noise of starts that were drawn apart from the log, with Welch's degrees of freedom."""
    if len(pulls) < 2 or not (variance := pulls @ pulls * len(pulls) / (len(pulls) - 1)) > 0:
        return noise
    total = noise.error**2 + variance
    share = variance / total
    return Noise(float(np.sqrt(total)), float(1 / ((1 - share) ** 2 / noise.freedom + share**2 / (len(pulls) - 1))))


_CONFOUNDING = (
    "The logged propensities contradict this value: weighting by them would move it by {:+.3g}. Actions were probably "
    "chosen by something that affects the rewards and is not in the observations (a hidden confounder), or by a rule "
    "too intricate for the fit. Add it to them as a column."
)
_AFTER_EFFECTS = (
    "Earlier actions predict later rewards in a way that the observations do not explain, which would move this value "
    "by about {:+.3g}. An action has a delayed effect, or was chosen by a lasting trait. Add columns that show it, "
    "such as the last action, the number of recent ones, or the average reward so far."
)
_MEMORY = (
    "The returns of the logged episodes differ by {:+.3g} from what their single steps imply, so the observations "
    "leave out something that matters. If it is a lasting trait, add columns that sum up the past, such as tenure or "
    "recent averages. If it is a season or a trend, add that, or take it out of the rewards."
)
