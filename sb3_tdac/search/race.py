"""
Sharing the time among runs.

In each stage the run that leads has a core to itself, so a search loses little beside one plain run. The others share
the remaining cores, and fewer of them go on each time. In the last stages the best checkpoint is finished in several
ways.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from sb3_tdac.kernels.futures import Futures
from sb3_tdac.search import recipes
from sb3_tdac.search.lanes import GLANCE, Lane, Lanes
from sb3_tdac.search.recipes import Leg
from sb3_tdac.search.worker import Checkpoint, Job

# Of the time, and how many runs go on beside the leader. All start in the first stage.
STAGES = (0.2, 0), (0.17, 2), (0.19, 1), (0.22, 0), (0.22, 0)
MOST_SLICES = 4  # checkpoints of a run in a stage
GRACE = 10.0  # seconds past the end, after which another process is taken to hang
RACE_MISS = 0.5  # A run may lead though it is not yet sure to meet the limits.


def rank(checkpoint: Checkpoint) -> tuple[float, ...]:
    return checkpoint.score.rank(RACE_MISS)


@dataclass(eq=False)
class Run:
    """:param leg: The next to begin."""

    leg: Leg
    latest: Checkpoint | None = None
    recent: list[Checkpoint] = field(default_factory=list)
    lane: Lane | None = None
    error: Exception | None = None

    def rank(self) -> tuple[float, ...]:
        return max(map(rank, self.recent[-2:]))


class Race:
    """
    :param slice_cost: The seconds that it takes to save and score a checkpoint.
    :ivar checkpoints: Each with the time at which it came.
    """

    def __init__(
        self, lanes: Lanes, futures: Futures, slice_cost: float, first_seed: int, tick: Callable[[], None]
    ) -> None:
        self.lanes, self.futures, self.slice_cost, self._tick = lanes, futures, slice_cost, tick
        self.runs: list[Run] = []
        self.checkpoints: list[tuple[float, Checkpoint]] = []
        self._seeds, self._lock, self._end = itertools.count(first_seed), threading.Lock(), 0.0

    def run(
        self, default: Leg, others: list[Leg], late: Callable[[], list[Leg]], floor: tuple[float, ...], end: float
    ) -> None:
        """
        :param late: Starts that are worth their time, given how the first two stages went.
        :param floor: The rank of the best constant action. Until a run is above it, the scores say little about which
            will be, so the runs go on in the order of their entry.
        """
        self._end = end
        for index, (share, n_kept) in enumerate(STAGES):
            seconds = (end - time.perf_counter()) * share / sum(later for later, _ in STAGES[index:])
            n_lanes, standing = self.lanes.count(only_ready=index > 0), self.standing()
            is_open = bool(standing) and standing[0].rank() <= floor
            if not standing:
                entered = self._starters(default, others, seconds, n_lanes)
            elif n_kept or is_open:
                ordered = sorted(standing, key=self.runs.index) if is_open else standing
                entered = ordered[: max(n_kept + 1, n_lanes, 2)] + self._enter(late() if index == 2 else [])
            else:
                entered = self._finishers(n_lanes)
            for run in entered:
                if run.recent and (cooling := run.recent[-1].recipe[0].cooling) < 1:
                    run.leg = replace(run.leg, factors={"ent_coef": cooling})
            self._stage(entered, seconds, n_lanes)

    def standing(self) -> list[Run]:
        """The best first. Of equals, the one that was entered first."""
        return sorted((run for run in self.runs if run.recent and not run.error), key=Run.rank, reverse=True)

    def best(self, until: float = math.inf) -> list[Checkpoint]:
        """The best first. Of equals, the latest."""
        return sorted((one for when, one in self.checkpoints[::-1] if when <= until), key=rank, reverse=True)

    def _enter(self, legs: Iterable[Leg], parent: Checkpoint | None = None) -> list[Run]:
        runs = [Run(replace(leg, seed=next(self._seeds)), parent) for leg in legs]
        self.runs += runs
        return runs

    def _starters(self, default: Leg, others: list[Leg], seconds: float, n_lanes: int) -> list[Run]:
        """As many as can each learn for longer than it takes to score them. Spare cores get other seeds."""
        n_affordable = max(int(seconds * max(n_lanes - 1, 0.5) / (3 * self.slice_cost)), n_lanes - 1, 1)
        spare = [replace(default, label="another seed")] * (n_lanes - 1 - len(others))
        return self._enter([default, *others[:n_affordable], *spare])

    def _finishers(self, n_lanes: int) -> list[Run]:
        best = self.best()[0]
        legs = itertools.islice(itertools.cycle(recipes.finishes(best.recipe)), max(n_lanes - 1, 1))
        return [self.standing()[0], *self._enter(legs, best)]

    def _stage(self, runs: list[Run], seconds: float, n_lanes: int) -> None:
        leaders_share = 1.0 if n_lanes > 1 or len(runs) == 1 else 0.6
        others_share = min((n_lanes - leaders_share) / max(len(runs) - 1, 1), 1.0)
        queue = {run: seconds * (others_share if index else leaders_share) for index, run in enumerate(runs)}
        busy: dict[Lane, float] = {}  # until when, by the plan
        last: dict[Lane, Run] = {}

        def work(lane: Lane) -> bool:
            with self._lock:
                busy.pop(lane, None)
                # A run goes on where its model is, unless that would leave a core idle.
                free = (run for run in queue if run.lane in (lane, None))
                if run := next(free, None) or next(iter(queue), None):
                    busy[lane], last[lane] = time.perf_counter() + queue.pop(run), run
                others_end = max(busy.values(), default=None)
            if run is not None:
                self._train(run, lane, min(busy[lane], self._end))
                return True
            return others_end is not None and lane in last and self._fill_in(last[lane], lane, others_end)

        self.lanes.each(work, lambda: max(self._end + GRACE - time.perf_counter(), 0))

    def _fill_in(self, run: Run, lane: Lane, others_end: float) -> bool:
        """A core that is done goes on with its last run while the others are early, or late. False if it may not."""
        now, least = time.perf_counter(), 3 * self.slice_cost
        if run.error or now + least > self._end:
            return False
        if abs(others_end - now) < least:
            time.sleep(GLANCE)
        else:
            self._train(run, lane, min(others_end if others_end > now else now + 3 * least, self._end))
        return True

    def _train(self, run: Run, lane: Lane, end: float) -> None:
        n_slices = min(max(int((end - time.perf_counter()) / (6 * self.slice_cost)), 1), MOST_SLICES)
        for left in range(n_slices, 0, -1):
            seconds = (end - time.perf_counter()) / left
            if run.error or (seconds <= 0 and self.checkpoints):
                return
            try:
                run.latest = lane.call("train", Job(run.latest, run.leg, seconds, self.futures))
            except Exception as error:  # The user's code may raise anything.
                run.error = None if self.lanes.is_closed else error
                return
            run.recent.append(run.latest)  # type: ignore[arg-type]
            run.leg, run.lane = Leg("", next(self._seeds)), lane
            self.checkpoints.append((time.perf_counter(), run.recent[-1]))
            self._tick()
