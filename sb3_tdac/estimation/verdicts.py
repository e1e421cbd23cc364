"""From values and their errors to "better", "worse" or "unclear", and what to do about the last."""

from dataclasses import dataclass

import scipy

from sb3_tdac.intervals.assess import Assessment, difference
from sb3_tdac.intervals.fixed_point import Problem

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
    :param warnings: Reasons to distrust the numbers, in words; empty if none was found.
    """

    value: float
    interval: tuple[float, float]
    gain: float
    gain_interval: tuple[float, float]
    verdict: str
    effective_rows: float
    warnings: list[str]


def judge(
    problem: Problem, found: dict[str, Assessment], logged: Assessment, baseline: str | None, warnings: list[str]
) -> dict[str, tuple[Result, str]]:
    """
    Each policy's result, and advice if it is unclear.

    :param warnings: Those about the log itself.
    """
    base, results = logged if baseline is None else found[baseline], {}
    miss = MISS / max(len(found) - (baseline is not None), 1)  # Bonferroni's bound holds however the gains correlate.
    inherited = [] if base is logged else [f"Of the baseline {baseline!r}: {text}" for text in base.warnings]
    shared = [*warnings, *logged.warnings]
    for name, one in found.items():
        if one is base:
            own = [*one.warnings, *shared]
            results[name] = Result(one.value, one.interval(), 0.0, (0.0, 0.0), "unclear", one.effective_rows, own), ""
            continue
        gain, own = difference(problem, one, base), [*one.warnings, *inherited, *shared]
        low, high = gain.interval(miss)
        verdict = "unclear" if own or low <= 0 <= high else "better" if low > 0 else "worse"
        result = Result(one.value, one.interval(), gain.value, gain.interval(), verdict, one.effective_rows, own)
        results[name] = result, _advice(gain, miss, own, len(problem.sample.rewards)) if verdict == "unclear" else ""
    return results


def _advice(gain: Assessment, miss: float, warnings: list[str], n_rows: int) -> str:
    if warnings:
        if all("effective sample size" in text for text in warnings):
            times = max(_times_the_data(gain, miss), 2 * 100 / max(gain.effective_rows, 1))
            return f"More data would help: {_amount(times, n_rows)}. More training would not."
        return "Deal with the warning first. More training, or more of the same data, is unlikely to remove it."
    if not gain.converged and gain.slack > gain.noise.reach(miss):
        return (
            "The fit was still moving at its largest size, so more training would help more than more data. "
            "Train TDRC, whose network can learn finer detail, or leave out columns that do not matter."
        )
    if (times := _times_the_data(gain, miss)) > HOPELESS:
        reach = max(map(abs, gain.interval(miss)))
        return (
            f"It is within {reach:.3g} of the baseline. More training would not help, and more data only if a smaller "
            "difference matters: four times as much halves the interval."
        )
    return f"More data would help: {_amount(times, n_rows)}, if the gain is as estimated. More training would not."


def _times_the_data(gain: Assessment, miss: float) -> float:
    """Errors fall with the root of the amount of data."""
    needed = (scipy.special.ndtri(1 - miss / 2) + scipy.special.ndtri(POWER)) * gain.noise.error
    room = abs(gain.value) - gain.slack
    return max((needed / room) ** 2, 1.5) if room > 0 else float("inf")


def _amount(times: float, n_rows: int) -> str:
    if times > HOPELESS:
        return f"over {HOPELESS} times as much"
    return f"about {float(f'{times:.2g}'):g} times as much ({float(f'{times * n_rows:.2g}'):,.0f} transitions)"
