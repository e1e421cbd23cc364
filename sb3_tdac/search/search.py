"""A search on a simulator, from its plan to its verdict."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.comparing import Horizon, compare_players, find_horizon, new_key, seconds_per_step
from sb3_tdac.evaluation.report import Report, counted, progress
from sb3_tdac.evaluation.runners import Maker, make
from sb3_tdac.evaluation.verdicts import Result, blaming
from sb3_tdac.kernels.scenarios import TERMINATIONS, Scenarios
from sb3_tdac.policies.players import Constant, RandomPlayer
from sb3_tdac.search import recipes
from sb3_tdac.search.baselines import ConstantSearch
from sb3_tdac.search.found import BASELINE, FOUND, Found
from sb3_tdac.search.race import RACE_ALPHA, Choice, Race, choose, rank
from sb3_tdac.search.recipes import Phase
from sb3_tdac.search.workers import Checkpoint, Core, Cores, SearchTask, Worker, as_a_guest
from sb3_tdac.stac import STAC

# Shares of the time: to score one checkpoint, to find a constant, for the last choice, and for the verdict.
SCORING, CONSTANTS, CHOOSING, JUDGING = 0.005, 0.03, 0.07, 0.05
SAVING = 0.05  # about the seconds that it takes
HASTY = 1.0  # seconds for a verdict after Ctrl-C
SEED_SPACING = 1000  # A search gives each phase a seed of its own.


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
    task = SearchTask(make_env, goal, baseline, settings or {})
    with ExitStack() as stack:
        cores = stack.enter_context(closing(Cores(task, n_workers)))
        stack.enter_context(as_a_guest())
        search = _SimulatorSearch(stack.enter_context(closing(Worker(task))), cores, seconds, seed, hints)
        bar = stack.enter_context(progress(shown, round(seconds), "Searching", " s"))
        return search.run(bar, f"gym.make({make_env!r})" if isinstance(make_env, str) else "make_env()")


class _SimulatorSearch:
    """Making one compiles the baseline, and starts the clock."""

    race: Race

    def __init__(
        self, own: Worker, cores: Cores, seconds: float, seed: int | None, hints: Sequence[dict[str, Any]]
    ) -> None:
        self.task = own.task
        self.runner = own.runner
        self.cores = cores
        self.seconds = seconds
        self.model = own.untrained
        self.hints = [recipes.hinted(own.task.default(), hint) for hint in hints]
        cores.home = Core(own)
        self.untrained = self.runner.player(own.untrained)
        self.generator = np.random.default_rng(seed)
        self.first_seed = (int(self.generator.integers(2**20)) if seed is None else seed % 2**20) * SEED_SPACING
        self.model_pace = self.baseline_pace = seconds_per_step(self.runner, self.untrained)
        if self.task.baseline is not None:
            with blaming(BASELINE):
                self.baseline = self.runner.player(self.task.baseline)
                self.baseline_pace = seconds_per_step(self.runner, self.baseline)
        self.began = time.perf_counter()

    def run(self, bar: Any, env_code: str) -> Found:
        self._plan(bar)
        default = self.task.default()
        terminates = self.start.count(TERMINATIONS) > 0
        steady = recipes.from_constant(default, self.model, self.constants.best)
        usual = recipes.challengers(default, self.runner, terminates, steady)
        phases = self.hints + [phase for phase in usual if phase.settings | self.task.settings == phase.settings]
        end = self.began + self.seconds * (1 - CHOOSING - JUDGING)
        choice = None
        is_interrupted = False
        try:
            self.race.run(default, phases, self._late_starts, end)
            self._check_any_run_worked()
            n_steps = self._steps(CHOOSING * self.seconds, self.model_pace)
            half_time = (self.began + end) / 2
            choice = choose(self.race, self.horizon, new_key(self.generator), n_steps, half_time)
            model, report = self._judge(choice, JUDGING * self.seconds)
        except KeyboardInterrupt:
            if not self.race.checkpoints:
                raise
            self.cores.close()
            choice = choice or Choice(self.race.best()[0])
            is_interrupted = True
            model, report = self._judge(choice, min(HASTY, JUDGING * self.seconds))
        return self._found(model, report, choice, is_interrupted, env_code)

    def _steps(self, seconds: float, pace: float) -> int:
        return max(int(seconds / pace), 1)

    def _plan(self, bar: Any) -> None:
        """Learn the task's shape, fix the scenarios of the race, and find the best constant action."""
        runner = self.runner
        n_steps = self._steps(SCORING * self.seconds, self.model_pace)
        self.horizon = self._find_horizon()
        scenarios = self.horizon.first_steps(new_key(self.generator), n_steps)
        began = time.perf_counter()
        if not (self.horizon.is_endless or runner.has_time_limit):  # Many checkpoints may never end an episode.
            scenarios = scenarios._replace(length=min(scenarios.length, max(n_steps, 2000)))
        self.start = self.runner.run(self.untrained, scenarios)
        cost = time.perf_counter() - began + SAVING
        self.race = Race(self.cores, scenarios, cost, self.first_seed, partial(self._show_progress, bar))
        self.constants = ConstantSearch(runner, self._shortened(scenarios, 0.25), CONSTANTS * self.seconds)
        if self.task.baseline is None:
            self.baseline = runner.player(Constant(self.constants.best))

    def _shortened(self, scenarios: Scenarios, share: float) -> Scenarios:
        if scenarios.is_endless:
            return scenarios._replace(length=max(int(scenarios.length * share), min(scenarios.length, 1000)))
        return scenarios._replace(enough=int(scenarios.enough * share))

    def _find_horizon(self) -> Horizon:
        players = [RandomPlayer(self.runner.env.action_space), self.untrained]
        if self.task.baseline is not None:
            players.append(self.baseline)
        return find_horizon(
            self.runner, players, self._steps(JUDGING * self.seconds, self.model_pace + self.baseline_pace) // 2 + 1
        )

    def _late_starts(self) -> list[Phase]:
        """Imitating takes seconds, which are well spent only if the baseline still leads."""
        cost = recipes.IMITATING + recipes.TEACHER_STEPS * max(self.model_pace, self.baseline_pace)
        if self.task.baseline is None or cost > self.seconds / 5:
            return []
        with blaming(BASELINE):
            scenarios = self._shortened(self.race.scenarios, min(self.model_pace / self.baseline_pace, 1))
            leads = self.runner.run(self.baseline, scenarios).rank(RACE_ALPHA) > self.race.standing()[0].rank()
        return [recipes.from_baseline(self.task.default())] if leads else []

    def _show_progress(self, bar: Any) -> None:
        if not bar.disable:
            best = self.race.best()[0]
            bar.set_postfix_str(f"best so far {best.score.reward.value:.4g}", refresh=False)
            bar.update(min(round(time.perf_counter() - self.began), bar.total) - bar.n)

    def _check_any_run_worked(self) -> None:
        if not self.race.checkpoints:
            error = next(run.error for run in self.race.runs if run.error)
            error.add_note("Every run of the search failed. This is the first one's error.")
            raise error

    def _judge(self, choice: Choice, seconds: float) -> tuple[STAC, Report]:
        model = choice.winner.load(make(self.task.make_env))
        players = {BASELINE: self.baseline, FOUND: self.runner.player(model)}
        budget = self._steps(seconds, self.model_pace + self.baseline_pace)
        return model, compare_players(
            self.runner, players, BASELINE, self.horizon, budget, self.generator, may_stop=False
        )

    def _found(self, model: STAC, report: Report, choice: Choice, is_interrupted: bool, env_code: str) -> Found:
        race = self.race
        winner = choice.winner
        elapsed = time.perf_counter() - self.began
        notes = [*_effort(race, winner, elapsed, is_interrupted), *_faults(race)]
        if self.task.baseline is None:
            notes.insert(0, self.constants.describe())
        notes.append(_outlook(choice, rank(winner) > self.start.rank(RACE_ALPHA), report[FOUND]))
        code = recipes.as_code(winner.recipe, recipes.policy_name(self.runner.env.observation_space), env_code)
        baseline = Constant(self.constants.best) if self.task.baseline is None else self.task.baseline
        curve = _curve(race, winner, self.began, report[FOUND].gain)
        n_steps = sum(one.n_new for _, one in race.checkpoints)
        return Found(model, report, code, n_steps, notes, self.task._replace(baseline=baseline), curve, elapsed)


def _effort(race: Race, winner: Checkpoint, seconds: float, is_interrupted: bool) -> Iterator[str]:
    n_steps = sum(one.n_new for _, one in race.checkpoints)
    n_cores = len({run.core for run in race.runs} - {None})
    n_runs = sum(bool(run.recent or run.error) for run in race.runs)
    began = "The search was interrupted. In" if is_interrupted else "In"
    yield (
        f"{began} {seconds:.0f} s on {counted(n_cores, 'core')}, {counted(n_runs, 'run')} took {n_steps:,} steps. "
        f"The best had {recipes.describe(winner.recipe)}."
    )
    if n_left := sum(not (run.latest or run.error) for run in race.runs):
        yield f"There was no time for {counted(n_left, 'other way')} to train, which might do better."


def _faults(race: Race) -> Iterator[str]:
    if failed := [run.error for run in race.runs if run.error]:
        yield f"{len(failed)} of the runs failed, the first with {_named(failed[0])}"
    if race.cores.fault and not race.cores.is_closed:
        yield f"Not every core was used, because the task cannot be sent to another process: {_named(race.cores.fault)}"


def _named(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.300}"


def _outlook(choice: Choice, has_learnt: bool, result: Result) -> str:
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


def _curve(race: Race, winner: Checkpoint, began: float, gain: float) -> np.ndarray:
    """Rows of a time and the gain of the best checkpoint by then. The race's scores are shifted to fit the verdict."""
    points = []
    best = race.checkpoints[0][1]
    for when, one in list(race.checkpoints):
        best = max(best, one, key=rank)
        points.append((when - began, best.score.reward.value - winner.score.reward.value + gain))
    return np.array(points)
