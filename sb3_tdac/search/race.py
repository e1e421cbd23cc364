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
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sb3_tdac.evaluation.comparing import Horizon
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.search import recipes
from sb3_tdac.search.recipes import Phase
from sb3_tdac.search.workers import GLANCE, Assignment, Checkpoint, Core, Cores

# Of the time, and how many runs go on beside the leader.
STAGES = (0.2, 0), (0.17, 2), (0.19, 1), (0.22, 0), (0.22, 0)
OPEN_STAGES = 3  # in which trials may begin; one more may finish them
TRIAL, N_COOLINGS = 240_000, 4  # steps, and the parts of them after which a run's exploring may be cut
MOST_SLICES = 4  # checkpoints of a run in a stage
GRACE = 10.0  # seconds past the end, after which another process is taken to hang
RACE_ALPHA = 0.5  # A run may lead though it is not yet sure to meet the limits.

N_BEST = 4
CHOICE_ALPHA = 0.01  # The verdict will ask for the limits to be met surely, so leave room.


def rank(checkpoint: Checkpoint) -> tuple[float, ...]:
    return checkpoint.score.rank(RACE_ALPHA)


@dataclass(eq=False)
class Contestant:
    """:param phase: The next to begin."""

    phase: Phase
    latest: Checkpoint | None = None
    recent: list[Checkpoint] = field(default_factory=list)
    core: Core | None = None
    error: Exception | None = None

    def rank(self) -> tuple[float, ...]:
        return max(map(rank, self.recent[-2:]))

    @property
    def n_steps(self) -> int:
        return sum(phase.n_steps for phase in self.latest.recipe) if self.latest else 0

    @property
    def cooling(self) -> float:
        if self.n_steps >= TRIAL:
            return 1.0
        return (self.latest.recipe[0] if self.latest else self.phase).cooling


class Race:
    """
    :param slice_cost: The seconds that it takes to save and score a checkpoint.
    :ivar checkpoints: Each with the time at which it came.
    """

    def __init__(
        self, cores: Cores, scenarios: Scenarios, slice_cost: float, first_seed: int, tick: Callable[[], None]
    ) -> None:
        self.cores = cores
        self.scenarios = scenarios
        self.slice_cost = slice_cost
        self._tick = tick
        self.runs: list[Contestant] = []
        self.checkpoints: list[tuple[float, Checkpoint]] = []
        self._seeds = itertools.count(first_seed)
        self._lock = threading.Lock()
        self._end = 0.0

    def run(self, default: Phase, others: list[Phase], late: Callable[[], list[Phase]], end: float) -> None:
        """:param late: Starts that are worth their time, given how the first two stages went."""
        self._end = end
        n_spare = self.cores.count(only_ready=False) - 1 - len(others)
        first, *trials = self._enter([default, *others, *[replace(default, label="another seed")] * n_spare])
        for index, (share, n_kept) in enumerate(STAGES):
            seconds = (end - time.perf_counter()) * share / sum(later for later, _ in STAGES[index:])
            n_cores = self.cores.count(only_ready=index > 0)
            standing = self.standing()
            if not standing:
                entered = [first]
            elif n_kept:
                entered = standing[: max(n_kept + 1, n_cores)]
                trials = self._enter(late() if index == 2 else []) + trials
            else:
                entered = self._finishers(n_cores)
            is_open = index < OPEN_STAGES or not standing
            trials = [run for run in trials if not run.error and run.n_steps < TRIAL]
            due = [run for run in trials if is_open or (run.recent and index == OPEN_STAGES)]
            self._stage([*dict.fromkeys([entered[0], *due, *entered])], due, seconds, n_cores)

    def standing(self) -> list[Contestant]:
        """The best first. Of equals, the one that was entered first."""
        return sorted((run for run in self.runs if run.recent and not run.error), key=Contestant.rank, reverse=True)

    def best(self, until: float = math.inf) -> list[Checkpoint]:
        """The best first. Of equals, the latest."""
        return sorted((one for when, one in self.checkpoints[::-1] if when <= until), key=rank, reverse=True)

    def _enter(self, phases: Iterable[Phase], parent: Checkpoint | None = None) -> list[Contestant]:
        runs = [Contestant(replace(phase, seed=next(self._seeds)), parent) for phase in phases]
        self.runs += runs
        return runs

    def _finishers(self, n_cores: int) -> list[Contestant]:
        best = self.best()[0]
        phases = itertools.islice(itertools.cycle(recipes.finishes(best.recipe)), max(n_cores - 1, 1))
        return [self.standing()[0], *self._enter(phases, best)]

    def _stage(self, queue: list[Contestant], trials: list[Contestant], seconds: float, n_cores: int) -> None:
        """:param queue: The leader, the ``trials``, and then the runs that share what is left."""
        leader = queue[0]
        end = time.perf_counter() + seconds
        busy: dict[Core, float] = {}  # until when, by the plan
        last: dict[Core, Contestant] = {}

        def share_of(run: Contestant) -> float:
            if run is leader:
                return 1.0 if n_cores > 1 or not queue else 0.6
            return 1.0 if run in trials else min(max(n_cores - 1, 1) / (len(queue) + 1), 1.0)

        def work(core: Core) -> bool:
            with self._lock:
                busy.pop(core, None)
                now = time.perf_counter()
                run = None
                if queue and (end - now > 2 * self.slice_cost or leader in queue or not self.checkpoints):
                    # The leader goes on where its model is, which saves loading it.
                    is_elsewhere = queue[0] is leader and leader.core not in (core, None) and leader.core not in last
                    run = queue.pop(1 if is_elsewhere and len(queue) > 1 else 0)
                    busy[core] = now + share_of(run) * (end - now)
                    last[core] = run
                others_end = max(busy.values(), default=None)
            if run is not None:
                self._train(run, core, min(busy[core], self._end), run in trials and run is not leader)
                return True
            return others_end is not None and core in last and self._fill_in(last[core], core, others_end)

        self.cores.each(work, lambda: max(self._end + GRACE - time.perf_counter(), 0))

    def _fill_in(self, run: Contestant, core: Core, others_end: float) -> bool:
        """A core that is done goes on with its last run while the others are early, or late. False if it may not."""
        now = time.perf_counter()
        least = 3 * self.slice_cost
        if run.error or now + least > self._end:
            return False
        if abs(others_end - now) < least:
            time.sleep(GLANCE)
        else:
            self._train(run, core, min(others_end if others_end > now else now + 3 * least, self._end))
        return True

    def _train(self, run: Contestant, core: Core, end: float, is_trial: bool = False) -> None:
        seconds = end - time.perf_counter()
        longest = seconds / min(max(int(seconds / (6 * self.slice_cost)), 1), MOST_SLICES)
        while not run.error and (seconds > 0 or not self.checkpoints) and not (is_trial and run.n_steps >= TRIAL):
            cooling = run.cooling
            part = sys.maxsize  # It stops at each multiple of these steps.
            if cooling < 1:
                part = TRIAL // N_COOLINGS
            elif is_trial:
                part = TRIAL
            assignment = Assignment(
                run.latest, run.phase, min(longest, seconds), self.scenarios, part - run.n_steps % part
            )
            try:
                run.latest = core.call("train", assignment)
            except Exception as error:  # The user's code may raise anything.
                run.error = None if self.cores.is_closed else error
                return
            run.recent.append(run.latest)  # type: ignore[arg-type]
            cools = cooling < 1 and run.n_steps % part == 0
            run.phase = Phase("", next(self._seeds), factors={"ent_coef": cooling} if cools else {})
            run.core = core
            self.checkpoints.append((time.perf_counter(), run.recent[-1]))
            self._tick()
            if (seconds := end - time.perf_counter()) < min(2 * self.slice_cost, longest / 2):
                return


class Choice(NamedTuple):
    """:param scores: Of the winner and of the best of the race's first half, on the same scenarios, if known."""

    winner: Checkpoint
    scores: tuple[Score, Score] | None = None


def choose(race: Race, horizon: Horizon, key: int, n_steps: int, half_time: float) -> Choice:
    """
    The last choice among a race's checkpoints, on longer scenarios than the race used.

    :param n_steps: That each core may take.
    """
    best = race.best()
    early = race.best(half_time)[:1]
    latest = [run.recent[-1] for run in race.standing()[:2]]
    entrants = list(dict.fromkeys([*latest, *early, *best[:N_BEST]]))
    length = max(one.score.episode_length for one in entrants)
    scenarios = horizon.scenarios(key, n_steps // -(-len(entrants) // race.cores.count()), length)
    if not horizon.is_endless:
        scenarios = scenarios._replace(length=race.scenarios.length)
    queue = entrants[::-1]
    lock = threading.Lock()
    scores: dict[Checkpoint, Score] = {}

    def work(core: Core) -> bool:
        with lock:
            entrant = queue.pop() if queue else None
        if entrant is not None:
            with suppress(Exception):  # One that breaks the simulator is not to be chosen.
                scores[entrant] = core.call("score", entrant, scenarios)
        return entrant is not None

    race.cores.each(work, lambda: GRACE)
    winner = max(
        (one for one in entrants if one in scores), key=lambda one: scores[one].rank(CHOICE_ALPHA), default=best[0]
    )
    if not early or early[0] not in scores:
        return Choice(winner)
    return Choice(winner, (scores[winner], scores[early[0]]))
