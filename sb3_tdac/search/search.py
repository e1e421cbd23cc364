"""A search on a simulator, from its plan to its verdict."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.evaluate import blaming
from sb3_tdac.evaluation.players import Constant, Player, Uniform, as_player, has_parameter
from sb3_tdac.evaluation.progress import progress
from sb3_tdac.evaluation.report import Report
from sb3_tdac.evaluation.schedule import find_shape, new_key, seconds_per_step
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.simulate import compare_players
from sb3_tdac.evaluation.world import Maker, make, own_global_generators
from sb3_tdac.kernels.futures import CUT, TERMINATIONS, Futures
from sb3_tdac.search import account, recipes
from sb3_tdac.search.choice import Choice, choose
from sb3_tdac.search.constants import ConstantSearch
from sb3_tdac.search.found import BASELINE, FOUND, Found
from sb3_tdac.search.lanes import Lane, Lanes
from sb3_tdac.search.race import RACE_MISS, Race, rank
from sb3_tdac.search.recipes import Leg
from sb3_tdac.search.worker import Task, Worker
from sb3_tdac.stac import STAC

# Shares of the time: to score one checkpoint, to find a constant, for the last choice, and for the verdict.
SCORING, CONSTANTS, CHOOSING, JUDGING = 0.005, 0.03, 0.07, 0.05
SAVING, IMITATING = 0.05, 3.0  # about the seconds that these take
HASTY = 1.0  # seconds for a verdict after Ctrl-C
SEED_SPACING = 1000  # A search gives each leg a seed of its own.


def search(
    make_env: Maker,
    goal: Goal,
    baseline: Any,
    seconds: float,
    seed: int | None,
    n_workers: int,
    shown: bool,
    settings: dict[str, Any] | None = None,
    hints: Sequence[dict[str, Any]] = (),
) -> Found:
    """
    :param settings: Arguments of STAC that every run gets. A way of training that would change one is left out.
    :param hints: Further arguments, each for a run that is tried before the usual ones.
    """
    task = Task(_portable(make_env), goal, baseline, settings or {})
    with ExitStack() as stack:
        lanes = stack.enter_context(closing(Lanes(task, n_workers)))
        stack.enter_context(as_a_guest())
        search = _Search(stack.enter_context(closing(Worker(task))), lanes, seconds, seed, hints)
        bar = stack.enter_context(progress(shown, round(seconds), "Searching", " s"))
        return search.run(bar, f"gym.make({make_env!r})" if isinstance(make_env, str) else "make_env()")


def _portable(make_env: Maker) -> Maker:
    """An id may not be registered in another process, so its spec travels."""
    if not isinstance(make_env, str):
        return make_env if callable(make_env) else make(make_env)  # type: ignore[return-value]  # It raises.
    with closing(make(make_env)) as env:
        return partial(gym.make, env.spec)  # type: ignore[arg-type]


@contextmanager
def as_a_guest() -> Iterator[None]:
    """This process is one worker among others, and afterwards its generators and threads are as they were."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with own_global_generators(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(n_threads)


class _Search:
    """Making one compiles the baseline, and starts the clock."""

    race: Race

    def __init__(
        self, own: Worker, lanes: Lanes, seconds: float, seed: int | None, hints: Sequence[dict[str, Any]]
    ) -> None:
        self.task, self.world, self.lanes, self.seconds = own.task, own.world, lanes, seconds
        self.model, self.hints = own.untrained, [recipes.hinted(own.task.default(), hint) for hint in hints]
        lanes.home, self.untrained = Lane(own), as_player(own.untrained, own.world)
        self.generator = np.random.default_rng(seed)
        self.first_seed = (int(self.generator.integers(2**20)) if seed is None else seed % 2**20) * SEED_SPACING
        self.baseline: Player = Constant(self.world, self.world.head["low"])
        self.model_pace = self.baseline_pace = seconds_per_step(self.world, self.untrained)
        if self.task.baseline is not None:
            with blaming(BASELINE):
                self.baseline = as_player(self.task.baseline, self.world)
                self.baseline_pace = seconds_per_step(self.world, self.baseline)
        self.began = time.perf_counter()

    def run(self, bar: Any, env_code: str) -> Found:
        self._plan(bar)
        default, terminates = self.task.default(), self.start.count(TERMINATIONS) > 0
        steady = recipes.from_constant(default, self.model, self.constants.best)
        usual = recipes.challengers(default, self.world, terminates, steady)
        legs = self.hints + [leg for leg in usual if leg.settings | self.task.settings == leg.settings]
        end, choice, is_interrupted = self.began + self.seconds * (1 - CHOOSING - JUDGING), None, False
        try:
            self.race.run(default, legs, self._late_starts, end)
            self._check_any_run_worked()
            n_steps, half_time = self._steps(CHOOSING * self.seconds, self.model_pace), (self.began + end) / 2
            choice = choose(self.race, self.shape, new_key(self.generator), n_steps, half_time)
            model, report = self._judge(choice, JUDGING * self.seconds)
        except KeyboardInterrupt:
            if not self.race.checkpoints:
                raise
            self.lanes.close()
            choice, is_interrupted = choice or Choice(self.race.best()[0]), True
            model, report = self._judge(choice, min(HASTY, JUDGING * self.seconds))
        return self._found(model, report, choice, is_interrupted, env_code)

    def _steps(self, seconds: float, pace: float) -> int:
        return max(int(seconds / pace), 1)

    def _plan(self, bar: Any) -> None:
        """Learn the task's shape, fix the futures of the race, and find the best constant action."""
        world, n_steps = self.world, self._steps(SCORING * self.seconds, self.model_pace)
        ends = (
            not world.has_time_limit
            and not world.run(Uniform(world), Futures(0, 1, min(2 * n_steps, 2000), False))[0, CUT]
        )
        players = [self.untrained, *[self.baseline] * (self.task.baseline is not None)]
        self.shape = find_shape(
            world, players, self._steps(JUDGING * self.seconds, self.model_pace + self.baseline_pace), ends
        )
        futures, began = self.shape.first_steps(new_key(self.generator), n_steps), time.perf_counter()
        if not (self.shape.is_endless or world.has_time_limit):  # Many checkpoints may never end an episode.
            futures = futures._replace(length=min(futures.length, max(n_steps, 2000)))
        self.start = self._score(self.untrained, futures)
        cost = time.perf_counter() - began + SAVING
        self.race = Race(self.lanes, futures, cost, self.first_seed, partial(self._show_progress, bar))
        self.constants = ConstantSearch(world, self._shortened(futures, 0.25), CONSTANTS * self.seconds)
        steady = Constant(world, self.constants.best)
        self.baseline = steady if self.task.baseline is None else self.baseline

    def _shortened(self, futures: Futures, share: float) -> Futures:
        if futures.is_endless:
            return futures._replace(length=max(int(futures.length * share), min(futures.length, 1000)))
        return futures._replace(enough=int(futures.enough * share))

    def _score(self, player: Player, futures: Futures) -> Score:
        return Score(self.world.run(player, futures), self.world.names, self.task.goal)

    def _late_starts(self) -> list[Leg]:
        """Imitating takes seconds, which are well spent only if the baseline still leads."""
        cost = IMITATING + recipes.TEACHER_STEPS * max(self.model_pace, self.baseline_pace)
        is_teacher = self.task.baseline is not None and not has_parameter(self.task.baseline, "action_masks")
        if not is_teacher or cost > self.seconds / 5:
            return []
        with blaming(BASELINE):
            futures = self._shortened(self.race.futures, min(self.model_pace / self.baseline_pace, 1))
            leads = self._score(self.baseline, futures).rank(RACE_MISS) > self.race.standing()[0].rank()
        return [recipes.from_baseline(self.task.default())] * leads

    def _constant_action(self) -> Any:
        return recipes.plain(self.world.rows.actions(self.constants.best[None])[0])

    def _show_progress(self, bar: Any) -> None:
        best = max((one for _, one in list(self.race.checkpoints)), key=rank) if not bar.disable else None
        if best is not None:
            bar.set_postfix_str(f"best so far {best.score.reward.value:.4g}", refresh=False)
            bar.update(min(round(time.perf_counter() - self.began), bar.total) - bar.n)

    def _check_any_run_worked(self) -> None:
        if not self.race.checkpoints:
            error = next(run.error for run in self.race.runs if run.error)
            error.add_note("Every run of the search failed. This is the first one's error.")
            raise error

    def _judge(self, choice: Choice, seconds: float) -> tuple[STAC, Report]:
        model = choice.winner.load(make(self.task.make_env))
        players = {BASELINE: self.baseline, FOUND: as_player(model, self.world)}
        budget = self._steps(seconds, self.model_pace + self.baseline_pace)
        return model, compare_players(self.world, players, BASELINE, self.shape, budget, self.generator, may_stop=False)

    def _found(self, model: STAC, report: Report, choice: Choice, is_interrupted: bool, env_code: str) -> Found:
        race, winner, elapsed = self.race, choice.winner, time.perf_counter() - self.began
        notes = [*account.effort(race, winner, elapsed, is_interrupted), *account.faults(race)]
        if self.task.baseline is None:
            notes.insert(0, account.constant(self._constant_action(), self.constants.n_tried, self.world.has_masks))
        notes.append(account.outlook(choice, rank(winner) > self.start.rank(RACE_MISS), report[FOUND]))
        code = recipes.as_code(winner.recipe, recipes.policy_name(self.world.env.observation_space), env_code)
        baseline = self.constants.best if self.task.baseline is None else self.task.baseline
        curve = account.curve(race, winner, self.began, report[FOUND].gain)
        n_steps = sum(one.n_new for _, one in race.checkpoints)
        return Found(model, report, code, n_steps, notes, self.task._replace(baseline=baseline), curve, elapsed)
