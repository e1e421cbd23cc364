"""From values and their errors to "better", "worse" or "unclear", and what to do about the last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, TypeVar

import scipy

from sb3_tdac.core.errors import Doubt
from sb3_tdac.evaluation.intervals.units import Noise

MISS = 0.05  # the chance of any wrong "better" or "worse" in a report
POWER = 0.8  # the chance that the advised amount of data gives a verdict
HOPELESS = 100  # times the data


@dataclass(frozen=True)
class Result:
    """
    :param value: What the policy would earn.
    :param interval: 95% for the value.
    :param gain: The value less the baseline's.
    :param gain_interval: 95% for the gain. It is paired, so it is often much narrower than ``interval``.
    :param verdict: ``"better"`` or ``"worse"`` if the gain is clear even allowing for the number of candidates, and
        there is no warning; else ``"unclear"``.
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
    @property
    def warnings(self) -> list[Doubt]: ...
    def interval(self, miss: float = MISS) -> tuple[float, float]: ...
    def minus(self, other: Self) -> Self: ...


M = TypeVar("M", bound=Measure)


class Row(NamedTuple):
    """
    A line of a report.

    :param notes: Advice, and anything else to print about the policy that is no warning.
    :param more: Further numbers by name, which get columns of their own.
    """

    result: Result
    notes: Sequence[str] = ()
    more: Mapping[str, float] = {}


def judge(found: Mapping[str, M], base: M, shared: Sequence[Doubt], n_steps: int, n_reports: int = 1) -> dict[str, Row]:
    """
    :param base: What gains are measured against, which may be one of ``found``.
    :param shared: Warnings about the data, which hold for every policy.
    :param n_steps: The amount of data, for the advice.
    :param n_reports: How many such reports share the chance of a wrong verdict.
    """
    # Bonferroni's bound holds however the gains correlate.
    miss, rows = MISS / n_reports / max(sum(one is not base for one in found.values()), 1), {}
    own = {name: [doubt.about(name) for doubt in one.warnings] for name, one in found.items()}
    inherited = [
        doubt.about(name, f"Of the baseline {name!r}: ") for name in found if found[name] is base for doubt in own[name]
    ]
    for name, one in found.items():
        if one is base:
            rows[name] = Row(as_baseline(one, [*own[name], *shared]))
        else:
            rows[name] = compared(one, base, [*own[name], *inherited, *shared], miss, n_steps)
    return rows


def as_baseline(one: Measure, warnings: list[Doubt]) -> Result:
    return Result(one.value, one.interval(), 0.0, (0.0, 0.0), "unclear", one.effective_rows, warnings)


def compared(one: M, base: M, warnings: list[Doubt], miss: float, n_steps: int) -> Row:
    low, high = (gain := one.minus(base)).interval(miss)
    verdict = "unclear" if warnings or low <= 0 <= high else "better" if low > 0 else "worse"
    result = Result(one.value, one.interval(), gain.value, gain.interval(), verdict, one.effective_rows, warnings)
    return Row(result, [_advice(gain, miss, warnings, n_steps)] if verdict == "unclear" else [])


def _advice(gain: Measure, miss: float, warnings: list[Doubt], n_steps: int) -> str:
    if any(doubt.kind != "few_rows" for doubt in warnings):
        return "Deal with the warning first. More of the same data is unlikely to remove it."
    times = _times_the_data(gain, miss)
    if warnings:
        return f"More data would help: {_amount(max(times, 200 / max(gain.effective_rows, 1)), n_steps)}."
    if times > HOPELESS:
        return (
            f"It is within {max(map(abs, gain.interval(miss))):.3g} of the baseline. More data would help only if a "
            "smaller difference matters: four times as much halves the interval."
        )
    return f"More data would help: {_amount(times, n_steps)}, if the gain is as estimated."


def _times_the_data(gain: Measure, miss: float) -> float:
    """Errors fall with the root of the amount of data."""
    needed = (scipy.special.ndtri(1 - miss / 2) + scipy.special.ndtri(POWER)) * gain.noise.error
    return max((needed / gain.value) ** 2, 1.5) if abs(gain.value) > needed / HOPELESS else float("inf")


def _amount(times: float, n_steps: int) -> str:
    if times > HOPELESS:
        return f"over {HOPELESS} times as much"
    return f"about {float(f'{times:.2g}'):g} times as much ({float(f'{times * n_steps:.2g}'):,.0f} transitions)"
