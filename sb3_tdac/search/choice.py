"""The last choice among a race's checkpoints, on longer futures than the race used."""

import threading
from contextlib import suppress
from typing import NamedTuple

from sb3_tdac.evaluation.schedule import Shape
from sb3_tdac.evaluation.scores import Mean, Score
from sb3_tdac.kernels.futures import EPISODES, STEPS
from sb3_tdac.search.lanes import Lane
from sb3_tdac.search.race import GRACE, Race
from sb3_tdac.search.worker import Checkpoint

N_BEST = 4
CHOICE_MISS = 0.01  # The verdict will ask for the limits to be met surely, so leave room.


class Choice(NamedTuple):
    """:param late_gain: What the winner has over the best of the first half of the race, if that is known."""

    winner: Checkpoint
    late_gain: Mean | None = None


def choose(race: Race, shape: Shape, key: int, n_steps: int, half_time: float) -> Choice:
    """:param n_steps: That each core may take."""
    best, early = race.best(), race.best(half_time)[:1]
    latest = [run.recent[-1] for run in race.standing()[:2]]
    entrants = list(dict.fromkeys([*latest, *early, *best[:N_BEST]]))
    length = max(one.score.count(STEPS) / max(one.score.count(EPISODES), 1) for one in entrants)
    futures = shape.futures(key, n_steps // -(-len(entrants) // race.lanes.count()), length)
    futures = futures if shape.is_endless else futures._replace(length=race.futures.length)
    queue, lock = entrants[::-1], threading.Lock()
    scores: dict[Checkpoint, Score] = {}

    def work(lane: Lane) -> bool:
        with lock:
            entrant = queue.pop() if queue else None
        if entrant is not None:
            with suppress(Exception):  # One that breaks the simulator is not to be chosen.
                scores[entrant] = lane.call("score", entrant, futures)
        return entrant is not None

    race.lanes.each(work, lambda: GRACE)
    winner = max(
        (one for one in entrants if one in scores), key=lambda one: scores[one].rank(CHOICE_MISS), default=best[0]
    )
    if not early or early[0] not in scores:
        return Choice(winner)
    return Choice(winner, scores[winner].reward.minus(scores[early[0]].reward))
