"""From values and their errors to "better", "worse" or "unclear", and what to do about the last."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import scipy

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.goal import STEP, Goal
from sb3_tdac.evaluation.intervals.units import Noise

ALPHA = 0.05  # the chance of any wrong "better" or "worse" in a report
POWER = 0.8  # the chance that the advised amount of data gives a verdict
HOPELESS = 100  # times the data
ROUNDING = 1e-10  # of a value; a difference below it may come from the order of a sum
VERDICTS = "better", "worse"
LIMIT_KINDS = "limit", "near_limit"
# The verdicts that a kind of warning still allows. Any other kind makes the verdict "unclear".
_ALLOWED = dict.fromkeys(LIMIT_KINDS, ("worse",)) | dict.fromkeys(
    ("terminations", "unsettled", "one_scenario", "failures"), VERDICTS
)


class AutoGoal(Goal):
    """That of ``per="auto"``. Its ``per`` is a step until an episode has terminated, and then an episode."""


def unit_of_limits(goal: Goal) -> str:
    return STEP if isinstance(goal, AutoGoal) else goal.per


@dataclass(frozen=True)
class Result:
    """
    :param value: What the policy would earn.
    :param interval: 95% for the value.
    :param gain: The value less the baseline's.
    :param gain_interval: 95% for the gain. It is paired, so it is often much narrower than ``interval``.
    :param verdict: ``"better"`` or ``"worse"`` if the gain is clear even allowing for the number of candidates, and
        no warning speaks against it; else ``"unclear"``.
    :param effective_rows: The number of equally weighted transitions that would say as much about the policy.
    :param warnings: Reasons to distrust the numbers; empty if none was found. Each is a string, and also has a
        ``kind``, and the name of the ``policy`` that it is about, which is ``None`` if it is about the data.
    """

    value: float
    interval: tuple[float, float]
    gain: float
    gain_interval: tuple[float, float]
    verdict: str
    effective_rows: float
    warnings: list[Doubt]


class Measure(Protocol):
    """A policy's value, from any source, or the difference of two."""

    @property
    def value(self) -> float: ...
    @property
    def noise(self) -> Noise: ...
    @property
    def effective_rows(self) -> float: ...
    def interval(self, alpha: float = ALPHA) -> tuple[float, float]: ...
    def minus(self, other: Self) -> Self: ...


class Finding(NamedTuple):
    """
    What is known of one policy, before it is compared with another.

    :param notes: Anything to print about it that is no warning.
    :param numbers: Further means by name, which get columns of their own.
    :param ruled_out: Verdicts that it may not get, whatever its gain.
    """

    measure: Measure
    warnings: Sequence[Doubt] = ()
    notes: Sequence[str] = ()
    numbers: Mapping[str, float] = {}
    ruled_out: Collection[str] = ()


class Row(NamedTuple):
    """A line of a report. Its notes begin with any advice."""

    result: Result
    notes: Sequence[str] = ()
    numbers: Mapping[str, float] = {}


def judge(
    findings: Mapping[Any, Finding], baseline: str | None, shared: Sequence[Doubt], n_steps: int, alpha: float
) -> dict[Any, Row]:
    """
    :param findings: By the policy's name, which is ``None`` for the one that made a log.
    :param shared: Warnings about the data, which hold for every policy.
    :param n_steps: The amount of data, for the advice.
    :param alpha: The chance of a wrong verdict in each row. Bonferroni's bound holds however the gains correlate.
    """
    base = findings[baseline]
    inherited = [
        doubt.about(baseline, f"Of the baseline {baseline!r}: ")
        for doubt in base.warnings
        if baseline is not None and doubt.kind not in LIMIT_KINDS
    ]
    rows = {}
    for name, (measure, own, notes, numbers, ruled_out) in findings.items():
        warnings = [*(doubt.about(name) for doubt in own), *(() if name == baseline else inherited), *shared]
        gain = 0.0, (0.0, 0.0)
        verdict = "unclear"
        if name != baseline:
            difference = measure.minus(base.measure)
            gain = difference.value, difference.interval()
            low, high = difference.interval(alpha)
            shown = "better" if low > 0 else "worse"
            obstacles = [doubt for doubt in warnings if doubt.kind not in _ALLOWED]
            if obstacles or low <= 0 <= high:
                if not any(doubt.kind in ("budget", "one_scenario") for doubt in warnings):  # They say what would help.
                    notes = [_advice(difference, alpha, obstacles, n_steps), *notes]
            elif shown not in ruled_out and all(shown in _ALLOWED[doubt.kind] for doubt in warnings):
                verdict = shown
        result = Result(measure.value, measure.interval(), *gain, verdict, measure.effective_rows, warnings)
        rows[name] = Row(result, notes, numbers)
    return rows


def unknown(reason: Doubt) -> Row:
    """The row of a policy of which nothing could be measured."""
    return Row(Result(math.nan, (-math.inf, math.inf), math.nan, (-math.inf, math.inf), "unclear", 0.0, [reason]))


def broken_limits(mean_of: Callable[[str], Measure], goal: Goal, alpha: float) -> Iterator[Doubt]:
    for name, limit in goal.limits.items():
        mean = mean_of(name)
        low, high = mean.interval(alpha)
        fact = f"{name!r} averages {mean.value:.4g} per {unit_of_limits(goal)} ({low:.4g} to {high:.4g})"
        if is_over(low, limit):
            yield Doubt(f"It breaks a limit: {fact}, which is {mean.value - limit:.3g} above {limit:g}.", "limit")
        elif is_over(high, limit):
            yield Doubt(f"It may break a limit: {fact}, where the most allowed is {limit:g}.", "near_limit")


def is_over(mean: float, limit: float) -> bool:
    return mean > limit + 100 * ROUNDING * abs(limit)


def check_policies(policies: Mapping[str, Any], baseline: str | None) -> None:
    if not isinstance(policies, Mapping):
        raise TypeError(f"policies is a {type(policies).__name__}. Name them in a dict, such as {{'today': rule}}.")
    if not policies:
        raise ValueError("policies is empty, so there is nothing to score. Give at least one.")
    if baseline is not None and baseline not in list(policies):
        raise ValueError(
            f"baseline is {baseline!r:.80}, which names no policy. Use one of {list(policies)}, or leave it out."
        )


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This concerns the policy {name!r}.")
        raise


def _advice(gain: Measure, alpha: float, warnings: list[Doubt], n_steps: int) -> str:
    if any(doubt.kind != "few_rows" for doubt in warnings):
        return "Deal with the warning first. More of the same data is unlikely to remove it."
    times = _times_the_data(gain, alpha)
    if warnings:
        return f"More data would help: {_amount(max(times, 200 / max(gain.effective_rows, 1)), n_steps)}."
    if gain.interval(alpha) == (0, 0):
        return "It earns just what the baseline does."
    if times > HOPELESS:
        return (
            f"It is within {max(map(abs, gain.interval(alpha))):.3g} of the baseline. More data would help only if a "
            "smaller difference matters: four times as much halves the interval."
        )
    return f"More data would help: {_amount(times, n_steps)}, if the gain is as estimated."


def _times_the_data(gain: Measure, alpha: float) -> float:
    """Errors fall with the root of the amount of data."""
    needed = (scipy.special.ndtri(1 - alpha / 2) + scipy.special.ndtri(POWER)) * gain.noise.error
    return max((needed / gain.value) ** 2, 1.5) if abs(gain.value) > needed / HOPELESS else math.inf


def _amount(times: float, n_steps: int) -> str:
    if times > HOPELESS:
        return f"over {HOPELESS} times as much"
    return f"about {float(f'{times:.2g}'):g} times as much ({float(f'{times * n_steps:.2g}'):,.0f} transitions)"
