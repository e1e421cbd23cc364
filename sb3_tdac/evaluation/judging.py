"""From the scores of several rounds to a report's rows: the warnings, the limits and the verdicts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.goal import EPISODE, STEP
from sb3_tdac.evaluation.scores import Score, is_over
from sb3_tdac.evaluation.verdicts import Row, as_baseline, compared
from sb3_tdac.kernels.futures import CLIPPED, CUT, EPISODES, STEPS, TERMINATIONS

DRIFT_MISS = 0.002  # the chance of calling a settled policy unsettled
TERMINATING = (
    "Episodes terminate, and the reward per step takes no account of how long they last. To compare whole episodes' "
    "returns, pass per='episode'."
)

Round = Mapping[str, Score]


def judge_rounds(rounds: list[Round], baseline: str, miss: float, is_endless: bool) -> dict[str, Row]:
    """
    :param rounds: Their futures are independent. Endless ones grow longer, so a value that moves has not settled.
    :param miss: The chance of any wrong verdict.
    """
    last = rounds[-1]
    drifts = {name: list(_drift(rounds[-2][name], last[name])) if is_endless and rounds[1:] else [] for name in last}
    used = [last] if any(drifts.values()) else rounds
    scores = {name: last[name]._replace(totals=np.vstack([one[name].totals for one in used])) for name in last}
    ends = any(score.count(TERMINATIONS) for score in scores.values()) and last[baseline].goal.per == STEP
    shared, base, rows = [Doubt(TERMINATING, "terminations")] * ends, scores[baseline], {}
    for name, score in scores.items():
        breaches, cuts = list(_breaches(score, miss)), _named(_cuts(score), name)
        moves = _named(drifts[name], name)
        if name == baseline:
            row = Row(as_baseline(score.reward, []))
        else:
            cuts += _named(_cuts(base), baseline, inherited=True)
            moves += _named(drifts[baseline], baseline, inherited=True)
            row = compared(score.reward, base.reward, [], miss / (len(scores) - 1), score.count(STEPS))
        is_void = bool(cuts) or (bool(moves) and _gain_shrinks(rounds[-2], last, name, baseline))
        if is_void or (breaches and row.result.verdict == "better"):
            row = Row(replace(row.result, verdict="unclear"))
        result = replace(row.result, warnings=[*_named(breaches, name), *cuts, *moves, *shared])
        rows[name] = Row(result, [*row.notes, *_clipping(score)], score.numbers())
    return rows


def is_settled(row: Row) -> bool:
    """Whether more futures would change nothing."""
    kinds = {doubt.kind for doubt in row.result.warnings}
    is_clear = row.result.verdict != "unclear" or bool(kinds & {"limit", "endless_episodes"})
    return is_clear and not kinds & {"near_limit", "unsettled"}


def _named(doubts: Iterator[Doubt] | list[Doubt], name: str, inherited: bool = False) -> list[Doubt]:
    return [doubt.about(name, f"Of the baseline {name!r}: " * inherited) for doubt in doubts]


def _breaches(score: Score, miss: float) -> Iterator[Doubt]:
    for name, limit in score.goal.limits.items():
        mean = score.number(name)
        low, high = mean.interval(miss)
        fact = f"{name!r} averages {mean.value:.4g} per {score.goal.per} ({low:.4g} to {high:.4g})"
        if is_over(low, limit):
            yield Doubt(f"It breaks a limit: {fact}, which is {mean.value - limit:.3g} above {limit:g}.", "limit")
        elif is_over(high, limit):
            yield Doubt(f"It may break a limit: {fact}, where the most allowed is {limit:g}.", "near_limit")


def _cuts(score: Score) -> Iterator[Doubt]:
    if score.goal.per == EPISODE and score.count(CUT):
        yield Doubt(
            f"{score.count(CUT):,} of its {score.count(EPISODES):,} episodes did not end and were cut off, so their "
            "returns are not known. Wrap the environment in a TimeLimit.",
            "endless_episodes",
        )


def _drift(shorter: Score, longer: Score) -> Iterator[Doubt]:
    before, now = shorter.reward, longer.reward
    if now.differs_from(before, DRIFT_MISS):
        yield Doubt(
            f"Its value has not settled: it is {before.value:.4g} in short runs, and {now.value:.4g} in longer ones. "
            "Its state may be running away. If not, allow more steps or seconds.",
            "unsettled",
        )


def _gain_shrinks(shorter: Round, longer: Round, name: str, baseline: str) -> bool:
    """A policy whose queue runs away is worse the longer it runs, and that verdict stands."""
    before, now = (one[name].reward.minus(one[baseline].reward) for one in (shorter, longer))
    return now.differs_from(before, DRIFT_MISS) and (now.value - before.value) * now.value < 0


def _clipping(score: Score) -> Iterator[str]:
    if score.count(CLIPPED):
        share = score.count(CLIPPED) / score.count(STEPS)
        yield f"{100 * share:.3g}% of its actions were outside the action space, and were clipped to it."
