"""
Sharing the time among runs.

In each stage the run that leads has a core to itself, so a search loses little beside one plain run. The other cores
first give each other way of training a fair trial, one after another. A trial is counted in steps, since a run that is
cut shorter shows nothing. With the time that is left, the runners-up go on, and fewer of them each time. In the last
stages the best checkpoint is finished in several ways.
"""

import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from sb3_tdac.kernels.futures import Futures
from sb3_tdac.search import recipes
from sb3_tdac.search.lanes import GLANCE, Lane, Lanes
from sb3_tdac.search.recipes import Leg
from sb3_tdac.search.worker import Checkpoint, Job

# Of the time, and how many runs go on beside the leader.
STAGES = (0.2, 0), (0.17, 2), (0.19, 1), (0.22, 0), (0.22, 0)
OPEN_STAGES = 3  # in which trials may begin; one more may finish them
TRIAL, N_COOLINGS = 240_000, 4  # steps, and the parts of them after which a run's exploring may be cut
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

    @property
    def n_steps(self) -> int:
        return sum(leg.n_steps for leg in self.latest.recipe) if self.latest else 0

    @property
    def cooling(self) -> float:
        return (self.latest.recipe[0] if self.latest else self.leg).cooling if self.n_steps < TRIAL else 1.0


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

    def run(self, default: Leg, others: list[Leg], late: Callable[[], list[Leg]], end: float) -> None:
        """:param late: Starts that are worth their time, given how the first two stages went."""
        self._end, n_spare = end, self.lanes.count(only_ready=False) - 1 - len(others)
        first, *trials = self._enter([default, *others, *[replace(default, label="another seed")] * n_spare])
        for index, (share, n_kept) in enumerate(STAGES):
            seconds = (end - time.perf_counter()) * share / sum(later for later, _ in STAGES[index:])
            n_lanes, standing = self.lanes.count(only_ready=index > 0), self.standing()
            if not standing:
                entered = [first]
            elif n_kept:
                entered = standing[: max(n_kept + 1, n_lanes)]
                trials = self._enter(late() if index == 2 else []) + trials
            else:
                entered = self._finishers(n_lanes)
            is_open = index < OPEN_STAGES or not standing
            trials = [run for run in trials if not run.error and run.n_steps < TRIAL]
            due = [run for run in trials if is_open or (run.recent and index == OPEN_STAGES)]
            self._stage([*dict.fromkeys([entered[0], *due, *entered])], due, seconds, n_lanes)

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

    def _finishers(self, n_lanes: int) -> list[Run]:
        best = self.best()[0]
        legs = itertools.islice(itertools.cycle(recipes.finishes(best.recipe)), max(n_lanes - 1, 1))
        return [self.standing()[0], *self._enter(legs, best)]

    def _stage(self, queue: list[Run], trials: list[Run], seconds: float, n_lanes: int) -> None:
        """:param queue: The leader, the ``trials``, and then the runs that share what is left."""
        leader, end = queue[0], time.perf_counter() + seconds
        busy: dict[Lane, float] = {}  # until when, by the plan
        last: dict[Lane, Run] = {}

        def share_of(run: Run) -> float:
            if run is leader:
                return 1.0 if n_lanes > 1 or not queue else 0.6
            return 1.0 if run in trials else min(max(n_lanes - 1, 1) / (len(queue) + 1), 1.0)

        def work(lane: Lane) -> bool:
            with self._lock:
                busy.pop(lane, None)
                now, run = time.perf_counter(), None
                if queue and (end - now > 2 * self.slice_cost or leader in queue or not self.checkpoints):
                    # The leader goes on where its model is, which saves loading it.
                    is_elsewhere = queue[0] is leader and leader.lane not in (lane, None) and leader.lane not in last
                    run = queue.pop(1 if is_elsewhere and len(queue) > 1 else 0)
                    busy[lane], last[lane] = now + share_of(run) * (end - now), run
                others_end = max(busy.values(), default=None)
            if run is not None:
                self._train(run, lane, min(busy[lane], self._end), run in trials and run is not leader)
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

    def _train(self, run: Run, lane: Lane, end: float, is_trial: bool = False) -> None:
        seconds = end - time.perf_counter()
        longest = seconds / min(max(int(seconds / (6 * self.slice_cost)), 1), MOST_SLICES)
        while not run.error and (seconds > 0 or not self.checkpoints) and not (is_trial and run.n_steps >= TRIAL):
            cooling, part = run.cooling, TRIAL // N_COOLINGS if run.cooling < 1 else TRIAL if is_trial else sys.maxsize
            job = Job(run.latest, run.leg, min(longest, seconds), self.futures, part - run.n_steps % part)
            try:
                run.latest = lane.call("train", job)
            except Exception as error:  # The user's code may raise anything.
                run.error = None if self.lanes.is_closed else error
                return
            run.recent.append(run.latest)  # type: ignore[arg-type]
            cools = cooling < 1 and run.n_steps % part == 0
            run.leg, run.lane = Leg("", next(self._seeds), factors={"ent_coef": cooling} if cools else {}), lane
            self.checkpoints.append((time.perf_counter(), run.recent[-1]))
            self._tick()
            if (seconds := end - time.perf_counter()) < min(2 * self.slice_cost, longest / 2):
                return
