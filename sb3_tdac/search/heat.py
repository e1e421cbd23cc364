"""
One core's part of a search: successive halving among its runs (Jamieson and Talwalkar, 2016).

Each round gives the runs equal parts of the budget, scores them on the same scenarios, and keeps the better half. The
last one has the rest. Cores do not wait for each other, and a run never moves, so it keeps its replay buffer.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sb3_tdac.core.errors import DivergenceError, quiet
from sb3_tdac.evaluation.comparing import Horizon
from sb3_tdac.evaluation.runners import Budget, EnvRunner, OutOfBudget, make, named
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.search.recipes import Recipe, Saved, SearchTask
from sb3_tdac.stac import STAC
from tdac_envs.stdlib import ignoring_warnings

ROUND = 0.2  # of the training, for all the runs of a round together
FINISH, COOLING = 0.4, 0.25  # For this last share of the training, STAC's ent_coef is multiplied by that.
FIRST_CHUNK, GROWTH = 10, 4  # steps, before the speed is known; and by how much a chunk may exceed the last
WORTH_SAVING = 1000  # steps of a run that then failed
N_FINALISTS = 4
RACE_ALPHA = 0.5  # A run may lead though it is not yet sure to meet the limits.
CHOICE_ALPHA = 0.01  # The verdict will ask for the limits to be met surely, so leave room.


class Rules(NamedTuple):
    """
    What all heats have in common.

    :param scenarios: Those of every checkpoint; ``None`` if the budget is too small to score any.
    :param stint: The share of the training between two checkpoints of the last run.
    :param choosing: The share of a heat's budget for its last choice.
    :param final_steps: Of each finalist in that choice.
    :param last_look: Where there are no ``scenarios``, those on which a heat's last model is scored, if it is.
    """

    horizon: Horizon
    scenarios: Scenarios | None
    stint: float
    choosing: float
    final_steps: int
    last_look: Scenarios | None = None


@dataclass(eq=False)
class Checkpoint:
    """:param final_score: On the longer scenarios of the last choice."""

    label: str
    code: str
    saved: Saved
    has_ended_an_episode: bool
    score: Score | None = None
    final_score: Score | None = None

    def rank(self) -> tuple[float, ...]:
        """Larger is better."""
        if self.final_score:
            return 2, *self.final_score.rank(CHOICE_ALPHA)
        return (1, *self.score.rank(RACE_ALPHA)) if self.score else (0,)


@dataclass
class Standing:
    """
    All that a heat has to tell so far.

    :param early: The final score of the best checkpoint of the first half.
    :param curve: The time on the wall at which each checkpoint came to lead, and its score.
    :param failures: Those of the simulator that were forgiven, and ``errors`` those that ended a run.
    """

    best: Checkpoint | None = None
    early: Score | None = None
    curve: list[tuple[float, Score]] = field(default_factory=list)
    n_runs: int = 0
    n_trained: int = 0
    failures: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Run:
    """A model in training, and the code that trains the same one."""

    def __init__(self, recipe: Recipe, task: SearchTask) -> None:
        self.recipe = recipe
        self.env = make(task.make_env)
        self.model = recipe.build(self.env)
        self.latest: Checkpoint | None = None
        self.has_failed = self.has_cooled = False
        self.n_steps = self._n_written = 0
        self._baseline = task.baseline
        self._lesson = recipe.lesson
        self._lines = list(recipe.lines(self.env, task.env_code))

    def train(self, budget: Budget) -> None:
        """A failure that the budget forgives ends the episode."""
        n_steps = FIRST_CHUNK
        n_envs = self.model.get_env().num_envs  # type: ignore[union-attr]
        while budget.steps_left >= n_envs and budget.seconds_left > 0:
            began = time.perf_counter()
            try:
                self._take_steps(budget, max(int(min(n_steps, budget.steps_left)) // n_envs, 1) * n_envs)
            except DivergenceError:
                raise
            except Exception as error:  # The user's code may raise anything.
                budget.forgive(error)
                self.model.set_env(self.model.get_env())  # type: ignore[arg-type]
            affordable = budget.seconds_left / (time.perf_counter() - began)
            n_steps = min(math.ceil(n_steps * min(affordable / 2, GROWTH)), 2**40)

    def _take_steps(self, budget: Budget, n_steps: int) -> None:
        before = self.model.num_timesteps
        n_taught, self._lesson = self._lesson, 0
        try:
            if n_taught:
                self.model.imitate(self._baseline, n_taught)
            else:
                self.model.learn(n_steps, log_interval=None, reset_num_timesteps=False)
        finally:
            self.n_steps += self.model.num_timesteps - before
            budget.spend(self.model.num_timesteps - before + n_taught)

    def note(self, line: str) -> None:
        """That something has been done to the model between its steps."""
        self._lines = [*self._code(), line]
        self._n_written = self.n_steps

    def cool(self) -> None:
        """Once it has found its way, STAC gains by exploring less. TDAC does that by itself."""
        if isinstance(self.model, STAC) and self.n_steps and not self.has_cooled:
            self.model.ent_coef *= COOLING
            self.note(f"model.ent_coef *= {COOLING}")
            self.has_cooled = True

    def checkpoint(self) -> Checkpoint:
        code = "\n".join(self._code())
        return Checkpoint(self.recipe.label, code, Saved.of(self.model), bool(self.model.ep_info_buffer))

    def _code(self) -> list[str]:
        if n_new := self.n_steps - self._n_written:
            return [*self._lines, f"model.learn({n_new:_}, reset_num_timesteps=False)"]
        return self._lines


class Heat:
    """
    :param tell: Gets the standing whenever it has changed.
    :ivar first_error: That of the first run that failed.
    """

    first_error: Exception | None = None

    def __init__(self, task: SearchTask, runner: EnvRunner, rules: Rules, tell: Callable[[Standing], Any]) -> None:
        self.task = task
        self.runner = runner
        self.rules = rules
        self.tell = tell
        self.standing = Standing()
        self._runs: dict[int, Run] = {}
        self._leaders: list[Checkpoint] = []  # the best few, the best first
        self._early: Checkpoint | None = None

    def run(self, recipes: Sequence[Recipe], budget: Budget, between: Callable[[Run], Any] = id) -> None:
        """:param between: Gets the run before each of its stints."""
        budget.failures = self.standing.failures
        with quiet(), ignoring_warnings():  # Warnings guess at what the scores measure.
            try:
                self._race(recipes, budget.part(1 - self.rules.choosing), between)
                self._choose(budget)
            finally:
                for run in self._runs.values():
                    close(run.env)

    def _race(self, recipes: Sequence[Recipe], training: Budget, between: Callable[[Run], Any]) -> None:
        """Runs that were dropped stay in the queue, in case the better ones fail."""
        queue = list(range(len(recipes)))
        n_racing = len(queue)
        while queue and training.share_left > self.rules.stint / 20:
            racing, dropped = queue[:n_racing], queue[n_racing:]
            share = ROUND / len(racing) if len(racing) > 1 else self.rules.stint
            sound = [index for index in racing if self._advance(index, recipes[index], training, share, between)]
            queue = sorted(sound, key=lambda index: self._rank_of(self._runs[index]), reverse=True) + dropped
            n_racing = math.ceil(len(racing) / 2)

    def _advance(
        self, index: int, recipe: Recipe, training: Budget, share: float, between: Callable[[Run], Any]
    ) -> bool:
        """Train a run for a stint, and score it. False if it failed, or can take no step."""
        run = self._runs.get(index)
        n_before = run.n_steps if run else 0
        try:
            if run is None:
                self.standing.n_runs += 1
                run = self._runs[index] = Run(recipe, self.task)
                if recipe.start and self.rules.scenarios:
                    self._enter(run, training)
            between(run)
            if training.share_left < FINISH:
                run.cool()
            run.train(training.part(share))
            self._enter(run, training)
            return run.n_steps > n_before or (recipe.lesson > 0 and training.share_left > ROUND)
        except BaseException as error:
            is_interrupt = not isinstance(error, Exception)
            if run and run.n_steps > (0 if is_interrupt else WORTH_SAVING) and not self._leaders:
                self.standing.best = run.checkpoint()
            if not isinstance(error, Exception):
                raise
            self.first_error = self.first_error or error
            self.standing.errors.append(named(error))
            return False
        finally:
            self.standing.n_trained = sum(one.n_steps for one in self._runs.values())
            self.tell(self.standing)

    @staticmethod
    def _rank_of(run: Run) -> tuple[float, ...]:
        return run.latest.rank() if run.latest else (0,)

    def _enter(self, run: Run, training: Budget) -> None:
        run.latest = latest = run.checkpoint()
        if self.rules.scenarios:
            with suppress(OutOfBudget), self.runner.within(training):
                latest.score = self.runner.run(self.runner.player(run.model), self.rules.scenarios)
        if latest.score:
            self._leaders = sorted([latest, *self._leaders], key=Checkpoint.rank, reverse=True)[:N_FINALISTS]
            if latest is self._leaders[0]:
                self.standing.curve.append(
                    (time.time(), latest.score._replace(totals=latest.score.totals.sum(0)[None]))
                )
            if training.share_left > 0.5:
                self._early = self._leaders[0]
        self.standing.best = self._leaders[0] if self._leaders else latest
        self._last = latest

    def _choose(self, budget: Budget) -> None:
        """The best of many noisy scores is partly luck, so the finalists are scored again, on longer scenarios."""
        rules = self.rules
        if not self._leaders:
            if rules.last_look and self.standing.best:
                self._score_finally(self.standing.best, rules.last_look, budget)
            return
        assert rules.scenarios is not None
        finalists = list(dict.fromkeys(filter(None, [self._last, self._early, *self._leaders])))[:N_FINALISTS]
        length = max(one.score.episode_length for one in finalists if one.score)
        scenarios = rules.horizon.scenarios(rules.scenarios.key + 1, rules.final_steps, length)
        if not rules.horizon.is_endless:
            scenarios = scenarios._replace(length=rules.scenarios.length)
        for one in sorted(finalists, key=lambda one: one is not self._leaders[0]):
            self._score_finally(one, scenarios, budget)
        self.standing.best = max(finalists, key=Checkpoint.rank)
        self.standing.early = self._early.final_score if self._early else None
        self.tell(self.standing)

    def _score_finally(self, finalist: Checkpoint, scenarios: Scenarios, budget: Budget) -> None:
        """One that breaks the simulator, or for which no time is left, gets no score, and is not to be chosen."""
        with suppress(Exception), self.runner.within(budget):
            finalist.final_score = self.runner.run(self.runner.player(finalist.saved.load()), scenarios)


def close(env: Any) -> None:
    with suppress(Exception):  # A simulator that has broken may fail here too, which must not cost the result.
        env.close()
