"""What a search did, in words and as a curve."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_tdac.evaluation.verdicts import Result
from sb3_tdac.search.choice import Choice
from sb3_tdac.search.race import Race, rank
from sb3_tdac.search.recipes import describe
from sb3_tdac.search.worker import Checkpoint


def constant(action: Any, n_tried: int, has_masks: bool) -> str:
    masked = " Where the mask forbids it, the nearest allowed action is taken." * has_masks
    return f"The baseline is the constant action {action}, the best of {n_tried} that were tried.{masked}"


def effort(race: Race, winner: Checkpoint, seconds: float, is_interrupted: bool) -> Iterator[str]:
    n_steps, n_cores = sum(one.n_new for _, one in race.checkpoints), len({run.lane for run in race.runs} - {None})
    n_runs = sum(bool(run.recent or run.error) for run in race.runs)
    yield (
        f"{'The search was interrupted. ' * is_interrupted}In {seconds:.0f} s on {n_cores} core{'s' * (n_cores > 1)}, "
        f"{n_runs} run{'s' * (n_runs > 1)} took {n_steps:,} steps. The best had {describe(winner.recipe)}."
    )
    if n_left := sum(not (run.latest or run.error) for run in race.runs):
        yield f"There was no time for {n_left} other way{'s' * (n_left > 1)} to train, which might do better."


def faults(race: Race) -> Iterator[str]:
    if failed := [run.error for run in race.runs if run.error]:
        yield f"{len(failed)} of the runs failed, the first with {_named(failed[0])}"
    if race.lanes.fault and not race.lanes.is_closed:
        yield f"Not every core was used, because the task cannot be sent to another process: {_named(race.lanes.fault)}"


def _named(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.300}"


def outlook(choice: Choice, has_learnt: bool, result: Result) -> str:
    """Whether more time would help."""
    gain = choice.late_gain
    if not has_learnt:
        return "No run beat the untrained policy. More time may help; so may rewards that come sooner."
    if gain is None:
        return "The search was too short to tell whether more time would help."
    low, high = gain.interval()
    if low > 0:
        return (
            f"More time would probably help: the second half of the search added {_rounded(gain.value)} to the value."
        )
    if high == 0 and result.verdict != "better":
        return "The second half of the search changed nothing. If better actions take long to find, more time may help."
    if high > abs(result.gain) / 4:
        return "More time might help: the scores are too noisy to show what the second half of the search added."
    return f"More time is unlikely to help much: the second half of the search added {_rounded(max(high, 0))} at most."


def _rounded(amount: float) -> str:
    return f"{float(f'{amount:.2g}'):,g}"


def curve(race: Race, winner: Checkpoint, began: float, gain: float) -> np.ndarray:
    """Rows of a time and the gain of the best checkpoint by then. The race's scores are shifted to fit the verdict."""
    points, best = [], None
    for when, one in list(race.checkpoints):
        best = one if best is None or rank(one) > rank(best) else best
        points.append((when - began, best.score.reward.value - winner.score.reward.value + gain))
    return np.array(points)
