"""A search on a simulator, from its plan to its verdict."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sb3_tdac.core.errors import Doubt, warn
from sb3_tdac.core.goal import EPISODE, Goal
from sb3_tdac.evaluation.comparing import (
    LONG_EPISODE,
    Budget,
    Horizon,
    compare_policies,
    find_horizon,
    new_key,
    seconds_per_step,
    too_short,
)
from sb3_tdac.evaluation.evidence import FEWEST_SCENARIOS, no_report
from sb3_tdac.evaluation.report import Report, counted, progress
from sb3_tdac.evaluation.runners import EnvRunner, Maker, OutOfTime, make
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.verdicts import AutoGoal, Result, blaming
from sb3_tdac.kernels.scenarios import STEPS, TERMINATIONS, Scenarios
from sb3_tdac.policies.players import Constant, Player, RandomPlayer
from sb3_tdac.search import recipes
from sb3_tdac.search.baselines import ConstantSearch
from sb3_tdac.search.found import BASELINE, FOUND, Found
from sb3_tdac.search.race import RACE_ALPHA, Choice, Race, choose, rank
from sb3_tdac.search.recipes import Phase
from sb3_tdac.search.workers import (
    Assignment,
    Checkpoint,
    Core,
    Cores,
    SearchTask,
    Trained,
    Worker,
    as_a_guest,
    make_forgiving,
    named,
)
from sb3_tdac.stac import STAC

# Shares of the time: to score one checkpoint, to find a constant, for the last choice, and for the verdict.
SCORING, CONSTANTS, CHOOSING, JUDGING = 0.005, 0.03, 0.07, 0.05
# The most that these may take where episodes are slow. If a score would take more, there is no race.
MOST_PROBING, MOST_SCORING, MOST_CONSTANTS, MOST_JUDGING = 0.1, 0.03, 0.15, 0.35
LEAST_SECONDS = 0.5  # that any of them may take
SAVING = 0.05  # about the seconds that it takes
HASTY = 1.0  # seconds for a verdict after Ctrl-C
SEED_SPACING = 1000  # A search gives each phase a seed of its own.


def search(
    task: SearchTask,
    seconds: float,
    seed: int | None,
    n_workers: int,
    shown: bool,
    hints: Sequence[dict[str, Any]] = (),
    test_env: Maker | None = None,
) -> Found:
    """:param hints: Further arguments of STAC, each for a run that is tried before the usual ones."""
    with ExitStack() as stack:
        cores = stack.enter_context(closing(Cores(task, n_workers)))
        stack.enter_context(as_a_guest())
        search = _SimulatorSearch(stack.enter_context(closing(Worker(task))), cores, seconds, seed, test_env)
        search.plan(stack.enter_context(progress(shown, round(seconds), "Searching", " s")))
        return search.run(hints)


class _SimulatorSearch:
    """
    Making one compiles the baseline, and starts the clock.

    :ivar start: The untrained policy's score, if there is time for a race.
    :ivar shortfall: Why there may be no verdict.
    """

    race: Race
    start: Score | None = None
    shortfall: Doubt | None = None
    choice: Choice | None = None
    unraced: Trained | None = None

    def __init__(self, own: Worker, cores: Cores, seconds: float, seed: int | None, test_env: Maker | None) -> None:
        self.own = own
        self.task = own.task
        self.goal = own.task.goal
        self.runner = own.runner
        self.cores = cores
        self.seconds = seconds
        self.test_env = test_env
        self.errors: list[BaseException] = []
        cores.home = Core(own)
        self.generator = np.random.default_rng(seed)
        self.first_seed = (int(self.generator.integers(2**20)) if seed is None else seed % 2**20) * SEED_SPACING
        self.untrained = self.runner.player(own.untrained)
        self.model_pace = self.baseline_pace = seconds_per_step(self.runner, self.untrained)
        self.baseline: Player | None = None
        if self.task.baseline is not None:
            with blaming(BASELINE):
                self.baseline = self.runner.player(self.task.baseline)
                self.baseline_pace = seconds_per_step(self.runner, self.baseline)
        self.began = time.perf_counter()

    def plan(self, bar: Any) -> None:
        """Learn what an episode costs, share out the time, fix the race's scenarios, and find the best constant."""
        players = {"untrained": self.untrained} | ({BASELINE: self.baseline} if self.baseline else {})
        self.horizon, episode_seconds = self._survey(self.runner, players)
        self._plan_verdict(episode_seconds)
        n_steps = self._steps(SCORING * self.seconds, self.model_pace)
        scenarios = self.horizon.first_steps(new_key(self.generator), n_steps)
        if not (self.horizon.is_endless or self.runner.has_time_limit):  # Many checkpoints may never end an episode.
            scenarios = scenarios._replace(
                length=min(scenarios.length, max(n_steps, 2000, 2 * self._steps(episode_seconds, self.model_pace)))
            )
        began = time.perf_counter()
        if 2 * episode_seconds <= MOST_SCORING * self.seconds:
            self.start = self.runner.run(self.untrained, scenarios)
            self._settle_unit(self.start)
        cost = time.perf_counter() - began + SAVING
        self.race = Race(self.cores, scenarios, cost, self.first_seed, partial(self._show_progress, bar))
        if self.start or not self.baseline:
            with self.runner.within(self._at_most(MOST_CONSTANTS if self.judging else 0)):
                self.constants = ConstantSearch(self.runner, _shortened(scenarios, 0.25), CONSTANTS * self.seconds)

    def _survey(self, runner: EnvRunner, players: dict[str, Player]) -> tuple[Horizon, float]:
        """Also the seconds that an episode takes under the last player: at least, if it had to be stopped."""
        allowed = self._at_most(MOST_PROBING)
        n_steps = self._steps(JUDGING * self.seconds, self.model_pace + self.baseline_pace)
        horizon = find_horizon(runner, players | {"random": RandomPlayer(runner.env.action_space)}, n_steps, allowed)
        if not horizon.is_known:
            return horizon, allowed
        if horizon.is_endless:
            return horizon, 0.0
        *_, last = players.values()
        pace = max(seconds_per_step(runner, player) for player in players.values())
        with suppress(OutOfTime), runner.within(allowed):
            return horizon, pace * runner.run(
                last, Scenarios(0, 1, min(horizon.longest, 2 * LONG_EPISODE), False)
            ).count(STEPS)
        return horizon, pace * horizon.longest if runner.has_time_limit else allowed

    def _plan_verdict(self, episode_seconds: float) -> None:
        self.test_horizon = self.horizon
        self.test_pace = self.model_pace + self.baseline_pace
        if self.test_env is not None:
            with closing(make_forgiving(self.test_env, [])) as env:
                runner = EnvRunner(env, self.task.goal)
                player = runner.player(self.own.untrained)
                self.test_pace *= seconds_per_step(runner, player) / self.model_pace
                self.test_horizon, episode_seconds = self._survey(runner, {"untrained": player})
        needed = 2 * FEWEST_SCENARIOS * episode_seconds
        self.judging = float(np.clip(2 * needed, JUDGING * self.seconds, MOST_JUDGING * self.seconds))
        if needed <= self._at_most(MOST_JUDGING):
            return
        self.shortfall = too_short(f"for {FEWEST_SCENARIOS} whole episodes of each policy", needed / MOST_JUDGING)
        if self._may_prove_endless() and LONG_EPISODE * self.model_pace < self.seconds / 2:
            self.judging = 2 * JUDGING * self.seconds
            return
        warn(f"{self.shortfall} The search trains all the same.", self.shortfall.kind)
        if needed / 3 > self.judging or not self.test_horizon.is_known:  # Two are enough if there is only one scenario.
            self.judging = 0.0

    def _settle_unit(self, score: Score) -> None:
        if isinstance(self.goal, AutoGoal) and score.count(TERMINATIONS) and not self.horizon.is_endless:
            self.goal = replace(self.goal, per=EPISODE)

    def _may_prove_endless(self) -> bool:
        """Training lasts longer than a probe, and may show that no episode ends."""
        return self.test_env is None and self.horizon.is_endless and not self.horizon.is_known

    def _at_most(self, share: float) -> float:
        return max(share * self.seconds, LEAST_SECONDS)

    def _steps(self, seconds: float, pace: float) -> int:
        return max(int(seconds / pace), 1)

    def run(self, hints: Sequence[dict[str, Any]]) -> Found:
        is_interrupted = False
        try:
            self._train(hints)
            report = self._judge(self.judging)
        except KeyboardInterrupt:
            if self._winner() is None:
                raise
            is_interrupted = True
            self.cores.close()
            report = self._no_verdict(Doubt("The search was interrupted before its verdict.", "budget"))
            with suppress(KeyboardInterrupt):
                report = self._judge(min(HASTY, self.judging))
        return self._found(report, is_interrupted)

    def _train(self, hints: Sequence[dict[str, Any]]) -> None:
        default = self.task.default()
        end = self.began + self.seconds - self.judging
        if self.start is None:
            assignment = Assignment(None, replace(default, seed=self.first_seed), end - time.perf_counter(), None)
            try:
                self.unraced = self.own.train(assignment)
            except Exception as error:  # The user's code may raise anything.
                self.errors.append(error)
        else:
            steady = recipes.from_constant(default, self.own.untrained, self.constants.best)
            usual = recipes.challengers(default, self.runner, self.goal, self.start.count(TERMINATIONS) > 0, steady)
            phases = [recipes.hinted(default, hint) for hint in hints]
            phases += [phase for phase in usual if phase.settings | self.task.settings == phase.settings]
            end -= CHOOSING * self.seconds
            self.race.run(default, phases, self._late_starts, end)
            if self.race.checkpoints:
                n_steps = self._steps(CHOOSING * self.seconds, self.model_pace)
                self.choice = choose(self.race, self.horizon, new_key(self.generator), n_steps, (self.began + end) / 2)
        if self._winner() is None:
            error = self._errors()[0]
            error.add_note("Every run of the search failed. This is the first one's error.")
            raise error

    def _winner(self) -> Any:
        """The best ``Trained`` so far, if there is one."""
        if self.choice:
            return self.choice.winner
        return self.race.best()[0] if self.race.checkpoints else self.unraced or self.own.rescued

    def _errors(self) -> list[BaseException]:
        return [*self.errors, *(run.error for run in self.race.runs if run.error)]

    def _late_starts(self) -> list[Phase]:
        """Imitating takes seconds, which are well spent only if the baseline still leads."""
        cost = recipes.IMITATING + recipes.TEACHER_STEPS * max(self.model_pace, self.baseline_pace)
        if self.baseline is None or cost > self.seconds / 5:
            return []
        scenarios = _shortened(self.race.scenarios, min(self.model_pace / self.baseline_pace, 1))
        with suppress(Exception):  # If the simulator or the baseline has broken, the verdict will say so.
            if self.runner.run(self.baseline, scenarios).rank(RACE_ALPHA) > self.race.standing()[0].rank():
                return [recipes.from_baseline(self.task.default())]
        return []

    def _show_progress(self, bar: Any) -> None:
        if not bar.disable:
            bar.set_postfix_str(f"best so far {self.race.best()[0].score.reward.value:.4g}", refresh=False)
            bar.update(min(round(time.perf_counter() - self.began), bar.total) - bar.n)

    def _baseline_policy(self) -> Any:
        return Constant(self.constants.best) if self.baseline is None else self.task.baseline

    def _judge(self, seconds: float) -> Report:
        winner = self._winner()
        if isinstance(winner, Checkpoint):
            self._settle_unit(winner.score)
        horizon = self.test_horizon
        if self._may_prove_endless() and winner.n_new >= LONG_EPISODE and not winner.has_ended_an_episode:
            horizon = horizon._replace(is_known=True)
        if self.shortfall and not (seconds and horizon.is_known):
            return self._no_verdict(self.shortfall)
        is_own = self.test_env is None
        policies = {BASELINE: (is_own and self.baseline) or self._baseline_policy(), FOUND: winner.load()}
        make_env = partial(make_forgiving, self.test_env or self.task.make_env, [])
        budget = Budget(self._steps(seconds, self.test_pace), max(1.2 * seconds, LEAST_SECONDS))
        try:
            report = compare_policies(
                make_env, self.goal, policies, BASELINE, budget, self.generator, False, horizon, is_own
            )
        except Exception as error:  # The policy must still reach the user.
            return self._no_verdict(Doubt(f"The verdict failed with {named(error)}", "failures"))
        if is_own or self.test_env == self.task.make_env:
            return report.with_remark("They come from the simulator that the policy was trained on.")
        return report.with_remark("They come from test_env, and not from the simulator that the policy was trained on.")

    def _no_verdict(self, reason: Doubt) -> Report:
        return no_report([BASELINE, FOUND], BASELINE, self.goal, reason)

    def _found(self, report: Report, is_interrupted: bool) -> Found:
        winner = self._winner()
        elapsed = time.perf_counter() - self.began
        saved = [one for _, one in self.race.checkpoints] or [winner]
        n_steps = sum(one.n_new for one in saved)
        n_cores = len({run.core for run in self.race.runs} - {None}) or 1
        n_runs = sum(bool(run.recent or run.error) for run in self.race.runs) or 1
        notes = [] if self.baseline else [self.constants.describe()]
        notes.append(
            f"{'The search was interrupted. In' if is_interrupted else 'In'} {elapsed:.0f} s on "
            f"{counted(n_cores, 'core')}, {counted(n_runs, 'run')} took {n_steps:,} steps. The best had "
            f"{recipes.describe(winner.recipe)}."
        )
        notes += self._mishaps([failure for one in saved for failure in one.failures])
        curve = np.array([[elapsed, report[FOUND].gain]])
        if self.start and isinstance(winner, Checkpoint):
            has_learnt = rank(winner) > self.start.rank(RACE_ALPHA)
            notes.append(_outlook(self.choice or Choice(winner), self.goal, has_learnt, report[FOUND]))
            curve = _curve(self.race, winner, self.goal, self.began, report[FOUND].gain)
        make_env = self.task.make_env
        env_code = f"gym.make({make_env!r})" if isinstance(make_env, str) else "make_env()"
        code = recipes.as_code(winner.recipe, recipes.policy_name(self.runner.env.observation_space), env_code)
        task = self.task._replace(baseline=self._baseline_policy(), goal=self.goal)
        return Found(self._model(winner), report, code, n_steps, notes, task, curve, elapsed)

    def _model(self, winner: Trained) -> STAC:
        """With an environment to go on learning in, if one can still be made."""
        with suppress(Exception):
            return winner.load(make(self.task.make_env))
        return winner.load()

    def _mishaps(self, failures: list[str]) -> Iterator[str]:
        if self.start is None:
            yield "Episodes take too long to compare ways of training in this time, so one run had all of it."
        if n_left := sum(not (run.latest or run.error) for run in self.race.runs):
            yield f"There was no time for {counted(n_left, 'other way')} to train, which might do better."
        if errors := self._errors():
            yield f"{len(errors)} of the runs failed, the first with {named(errors[0])}"
        if failures:
            yield (
                f"The simulator failed {counted(len(failures), 'time')} in the search, which went on from a reset. The "
                f"first was {failures[0]}"
            )
        if not self.cores.is_closed:
            if self.cores.n_hung:
                yield f"{counted(self.cores.n_hung, 'run')} hung in another process, and had to be given up."
            if self.cores.fault:
                fault = named(self.cores.fault)
                yield f"Not every core was used, because the task cannot be sent to another process: {fault}"


def _shortened(scenarios: Scenarios, share: float) -> Scenarios:
    if not scenarios.is_endless:
        return scenarios._replace(enough=int(scenarios.enough * share))
    length = max(int(scenarios.length * share), min(scenarios.length, 1000))
    return scenarios._replace(length=length, warm_up=scenarios.warm_up * length // scenarios.length)


def _outlook(choice: Choice, goal: Goal, has_learnt: bool, result: Result) -> str:
    """Whether more time would help."""
    if not has_learnt:
        return "No run beat the untrained policy. More time may help; so may rewards that come sooner."
    if choice.scores is None:
        return "The search was too short to tell whether more time would help."
    late, early = (score._replace(goal=goal).reward for score in choice.scores)
    gain = late.minus(early)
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


def _curve(race: Race, winner: Checkpoint, goal: Goal, began: float, gain: float) -> np.ndarray:
    """Rows of a time and the gain of the best checkpoint by then. The race's scores are shifted to fit the verdict."""
    points = []
    shift = gain - winner.score._replace(goal=goal).reward.value
    best = race.checkpoints[0][1]
    for when, one in list(race.checkpoints):
        best = max(best, one, key=rank)
        points.append((when - began, best.score._replace(goal=goal).reward.value + shift))
    return np.array(points)
