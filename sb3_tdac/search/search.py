"""A search on a simulator, from its plan to its verdict."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import psutil

from sb3_tdac.core.errors import Doubt, quiet, warn
from sb3_tdac.core.goal import EPISODE
from sb3_tdac.evaluation.comparing import (
    LONG_EPISODE,
    Horizon,
    compare_policies,
    find_horizon,
    new_key,
    seconds_per_step,
    too_short,
)
from sb3_tdac.evaluation.evidence import FEWEST_SCENARIOS, no_report
from sb3_tdac.evaluation.report import Report, counted, progress
from sb3_tdac.evaluation.runners import Budget, EnvRunner, Maker, OutOfBudget, make, named
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.verdicts import AutoGoal, Result, blaming
from sb3_tdac.kernels.scenarios import STEPS, TERMINATIONS, Scenarios
from sb3_tdac.learning.cloning import FEWEST_ROWS
from sb3_tdac.policies.players import Constant, Player, RandomPlayer
from sb3_tdac.search.baselines import ConstantSearch
from sb3_tdac.search.found import Found
from sb3_tdac.search.heat import N_FINALISTS, RACE_ALPHA, Checkpoint, Heat, Rules, Run, Standing, close
from sb3_tdac.search.picture import BASELINE, FOUND
from sb3_tdac.search.recipes import Model, Recipe, SearchTask
from sb3_tdac.search.workers import SideBySide, Worker, as_a_guest, pack, watchdog
from sb3_tdac.stac import STAC
from sb3_tdac.tdac import TDAC

# Shares of the budget: to score a checkpoint, to find a constant, for the last choice, and for the verdict.
SCORING, CONSTANTS, CHOOSING, JUDGING = 0.004, 0.03, 0.06, 0.05
# The most that these may take where episodes are dear. If a score would take more, there are no checkpoints.
MOST_PROBING, MOST_SCORING, MOST_CONSTANTS, MOST_JUDGING = 0.05, 0.01, 0.08, 0.3
# To score two runs that have no checkpoints; and the most that one episode under each may take.
LAST_LOOK, MOST_LAST_LOOK = 0.05, 0.12
USUAL_LIMIT = 1000  # steps; a longer time limit is taken for a mere safeguard
STINT = 0.08  # of the training, between two checkpoints
STAC_STEPS = 200_000  # that one core must afford, for STAC to be worth a run
LESSON, MOST_TEACHING = 4000, 0.1  # steps of the baseline, and their greatest share of the budget
CLONING = 3.0  # seconds; fitting a clone takes about one, so a shorter search has none
STARTING = 8.0  # seconds; another process needs some to start, so a shorter search has none
SLOWEST_PIPE = 3e-4  # seconds; a step that takes less gains nothing in another process
PROCESS_BYTES = 500e6  # besides the simulator's
HASTY, GRACE = 1.0, 10.0  # seconds: for a verdict after Ctrl-C; past the end, after which a simulator is taken to hang


def search(
    task: SearchTask,
    budget: Budget,
    seed: int | None,
    n_cores: int,
    shown: bool,
    recipes: Sequence[Recipe] = (),
    test_env: Maker | None = None,
) -> Found:
    """:param recipes: In place of the usual ones."""
    with ExitStack() as stack:
        stack.enter_context(as_a_guest())
        with budget.paused():
            search = _Search(task, budget, seed, test_env, stack)
            search.start_workers(n_cores - 1)
            search.prepare(recipes)
        search.bar = stack.enter_context(progress(shown, 100, "Searching", "%"))
        return search.run()


class _Search:
    """
    :ivar episode: The steps of one; at least, if it had to be stopped.
    :ivar first_scores: Of one episode, or a short run, under each of ``players``.
    :ivar shortfall: Why there may be no verdict.
    """

    bar: Any
    n_busy = 1  # cores
    shortfall: Doubt | None = None
    constants: ConstantSearch | None = None

    def __init__(
        self, task: SearchTask, budget: Budget, seed: int | None, test_env: Maker | None, stack: ExitStack
    ) -> None:
        self.task = task
        self.goal = task.goal
        self.budget = budget
        self.test_env = test_env
        self.stack = stack
        self.generator = np.random.default_rng(seed)
        self.heats: list[Heat] = []  # in this process
        self.workers: list[Worker] = []
        self.mishaps: list[str] = []
        resident = psutil.Process().memory_info().rss
        self.env = self._opened(task.make_env)
        self._env_bytes = max(psutil.Process().memory_info().rss - resident, 0)

    def _opened(self, make_env: Maker) -> Any:
        env = make(make_env)
        self.stack.callback(close, env)
        return env

    def start_workers(self, n_wanted: int) -> None:
        n_fitting = int(psutil.virtual_memory().available // (PROCESS_BYTES + 3 * self._env_bytes))
        if n_wanted < 1 or self.budget.seconds < STARTING:
            return
        if n_fitting < n_wanted:
            self.mishaps.append(f"Memory had room for the work of only {counted(n_fitting + 1, 'core')}.")
        try:
            packed = pack(self.task)
        except Exception as error:  # Pickling runs the user's code.
            self.mishaps.append(f"Only one core was used, since the task cannot go to another process: {named(error)}")
            return
        for _ in range(min(n_wanted, n_fitting)):
            self.workers.append(Worker(packed))
            self.stack.callback(self.workers[-1].close)

    def prepare(self, recipes: Sequence[Recipe]) -> None:
        """Compile all that the search needs, and raise whatever is wrong with the task."""
        self.runner = runner = EnvRunner(self.env, self.task.goal)
        self.budget.spend(runner.budget.n_spent)
        runner.budget = self.budget
        self.untrained = self._compiled(recipes[0] if recipes else self.task.recipe(TDAC))
        self.players = {"untrained": runner.player(self.untrained)}
        if self.task.baseline is not None:
            with blaming(BASELINE):
                self.players[BASELINE] = runner.player(self.task.baseline)
                runner.run(self.players[BASELINE], Scenarios(0, 1, 1, True))
        self.budget.failures = []  # So far any failure was taken for a fault of the task.
        self.pace, self.n_affordable = self._measured(runner, self.players["untrained"])
        self.recipes = list(recipes)
        if not recipes and self.n_affordable >= STAC_STEPS:
            self._compiled(self.task.recipe(STAC))

    def _compiled(self, recipe: Recipe) -> Model:
        env = make(self.task.make_env)
        if env.unwrapped is self.env.unwrapped:
            raise ValueError(
                "make_env returned the same environment twice, so scoring would disturb training. Make a new one in "
                "each call, as in lambda: MyEnv()."
            )
        self.budget.spend(2)
        with closing(env), quiet():
            return recipe.build(env).learn(2, reset_num_timesteps=False)

    def _measured(self, runner: EnvRunner, player: Player) -> tuple[float, float]:
        """The seconds of a step, and the steps that the budget buys. A budget in steps has no clock, and gets 0."""
        runner.run(player, Scenarios(0, 1, 1, True))
        if not self.budget.is_timed:
            return 0.0, self.budget.n_steps
        pace = seconds_per_step(runner, player)
        return pace, self.budget.steps_at(pace)

    def run(self) -> Found:
        self.began = time.time()
        with watchdog(self.budget, GRACE + self.budget.seconds / 10) as has_hung:
            try:
                self._plan()
                self._train()
                return self._found(self._judge(self.budget.part(1, self._slack())))
            except KeyboardInterrupt:
                if self._winner() is None and has_hung.is_set():
                    raise TimeoutError("The simulator hung before anything was trained. Try its step alone.") from None
                if self._winner() is None:
                    raise
        cause = "The simulator hung, and the search was stopped" if has_hung.is_set() else "The search was interrupted"
        self.mishaps.append(f"{cause}.")
        report = self._no_verdict(Doubt(f"{cause} before its verdict.", "budget"))
        for worker in self.workers:
            worker.close()
        if not has_hung.is_set():
            with suppress(KeyboardInterrupt):
                report = self._judge(Budget(HASTY, self.budget.steps_left, []))
        return self._found(report)

    def _slack(self) -> float:
        """The seconds by which a part may be late."""
        return JUDGING * self.budget.seconds / 2 if self.budget.is_timed else 0.0

    # The plan

    def _plan(self) -> None:
        """Learn what an episode costs, share out the budget, and find the best constant."""
        self.horizon, self.first_scores, self.episode = self._survey(self.runner, self.players, self.n_affordable)
        self._plan_verdict()
        n_steps = max(int(SCORING * self.n_affordable), 1)
        self.scenarios = self.horizon.first_steps(new_key(self.generator), n_steps)
        if not (self.horizon.is_endless or self.runner.has_time_limit):  # Many checkpoints may never end an episode.
            length = min(self.scenarios.length, max(n_steps, 2000, 2 * int(self.episode)))
            self.scenarios = self.scenarios._replace(length=length)
        if self.task.baseline is None:
            enough = self.budget.part(CONSTANTS)
            with self.runner.within(self.budget.part(MOST_CONSTANTS if self.judging else 0)):
                self.constants = ConstantSearch(self.runner, _shortened(self.scenarios), enough)

    def _survey(
        self, runner: EnvRunner, players: dict[str, Player], n_affordable: float
    ) -> tuple[Horizon, dict[str, Score], float]:
        probing = self.budget.part(MOST_PROBING)
        everyone = players | {"random": RandomPlayer(runner.env.action_space)}
        horizon = find_horizon(runner, everyone, max(int(JUDGING * n_affordable / 2), 1), probing)
        length = min(horizon.longest, 2 * LONG_EPISODE)
        if horizon.is_endless:
            length = min(max(int(SCORING * n_affordable), 1), LESSON)
        scores = {}
        with suppress(OutOfBudget), runner.within(probing):
            for name in reversed(players):
                with blaming(name):
                    scores[name] = runner.run(players[name], Scenarios(0, 1, length, horizon.is_endless))
        if horizon.is_endless:
            return horizon, scores, 0 if horizon.is_known else max(probing.n_spent, 1)
        if scores:
            return horizon, scores, max(score.count(STEPS) for score in scores.values())
        return horizon, scores, horizon.longest if runner.has_time_limit else max(probing.n_spent, 1)

    def _plan_verdict(self) -> None:
        self.test_horizon, episode, n_affordable = self.horizon, self.episode, self.n_affordable
        if self.test_env is not None:
            with self.budget.paused():
                runner = EnvRunner(self._opened(self.test_env), self.task.goal)
                runner.budget = self.budget
                player = runner.player(self.untrained)
                n_affordable = self._measured(runner, player)[1]
            self.test_horizon, _, episode = self._survey(runner, {"untrained": player}, n_affordable)
        needed = 2 * FEWEST_SCENARIOS * episode / n_affordable
        ample = 2 * FEWEST_SCENARIOS * max(2 * episode, self._trained_episode()) / n_affordable
        self.judging = float(np.clip(ample, JUDGING, MOST_JUDGING))
        if needed <= MOST_JUDGING and self.test_horizon.is_known:
            return
        enough = self.budget.times(max(needed / MOST_JUDGING, 2))
        self.shortfall = too_short(f"for {FEWEST_SCENARIOS} whole episodes of each policy", enough)
        if self._may_prove_endless() and n_affordable > 1.5 * LONG_EPISODE:
            self.judging = 2 * JUDGING
            return
        warn(f"{self.shortfall} The search trains all the same.", self.shortfall.kind)
        if needed / 3 > self.judging or not self.test_horizon.is_known:  # Two are enough if there is only one scenario.
            self.judging = 0.0

    def _trained_episode(self) -> float:
        """A policy may learn to last until the time limit."""
        return max(self.episode, self.runner.time_limit if self.runner.time_limit <= USUAL_LIMIT else 0)

    def _may_prove_endless(self) -> bool:
        """Training lasts longer than a probe, and may show that no episode ends."""
        return self.test_env is None and self.horizon.is_endless and not self.horizon.is_known

    def _usual_recipes(self) -> list[Recipe]:
        """The likeliest to win come first. A pupil keeps a good teacher's level, but is slow to leave a poor one's."""
        task, scores = self.task, self.first_scores
        lesson = int(min(LESSON, MOST_TEACHING * self.n_affordable))
        is_sound = len(scores) < 2 or scores[BASELINE].rank(RACE_ALPHA) > scores["untrained"].rank(RACE_ALPHA)
        if task.baseline is None or not is_sound or lesson < FEWEST_ROWS or self.budget.seconds < CLONING:
            lesson = 0
        if self.n_affordable < STAC_STEPS:
            return [task.recipe(TDAC, lesson), task.recipe(TDAC)] if lesson else [task.recipe(TDAC)]
        recipes = [task.recipe(STAC), task.recipe(TDAC), task.recipe(STAC, gamma=0.9)]
        return [*recipes, task.recipe(STAC, lesson)] if lesson and self.budget.seconds > 2 * STARTING else recipes

    # The training

    def _train(self) -> None:
        scoring = max(SCORING, 2 * self._trained_episode() / self.n_affordable)
        rules = Rules(self.horizon, None, STINT, 0, 0)
        if scoring <= MOST_SCORING:
            n_final = max(int(CHOOSING / (N_FINALISTS + 1) * self.n_affordable), 1)
            rules = Rules(self.horizon, self.scenarios, max(STINT, 20 * scoring), CHOOSING, n_final)
        recipes = self.recipes or self._usual_recipes()
        training = self.budget.part(self.budget.share_left - self.judging)
        if rules.scenarios and self.n_affordable >= STAC_STEPS:
            self._race(self._new_heat(rules), recipes, training)
        elif not self.recipes and self.n_affordable < STAC_STEPS and len(recipes) > 1 and scoring <= MOST_LAST_LOOK:
            self._take_turns(recipes, self._with_last_look(rules, scoring), training)
        else:
            self._take_turns(recipes[:1], rules, training)
        if self._winner() is None:
            error = self.heats[0].first_error or ValueError("The budget was spent before any training. Allow more.")
            error.add_note("No run of the search came to anything. This is the first one's error.")
            raise error

    def _new_heat(self, rules: Rules) -> Heat:
        self.heats.append(Heat(self.task, self.runner, rules, self._show_progress))
        return self.heats[-1]

    def _with_last_look(self, rules: Rules, scoring: float) -> Rules:
        """Where no checkpoint can be scored, each of two runs still has a score at its end, by whole episodes."""
        if rules.scenarios:
            return rules
        last_look = self.horizon.first_steps(self.scenarios.key, max(int(LAST_LOOK / 2 * self.n_affordable), 1))
        training = max(self.budget.share_left - self.judging, 0.5)
        return rules._replace(choosing=(CHOOSING + scoring) / training, last_look=last_look)

    def _take_turns(self, recipes: list[Recipe], rules: Rules, training: Budget) -> None:
        """Equal parts, with no early round: a fresh run needs most of its steps to pass a pupil."""
        for recipe in recipes:
            part = training.part(1 / len(recipes))
            self._new_heat(rules).run([self._seeded(recipe)], part, self._step_side_by_side)

    def _seeded(self, recipe: Recipe) -> Recipe:
        return replace(recipe, seed=int(self.generator.integers(2**20)))

    def _race(self, heat: Heat, recipes: list[Recipe], training: Budget) -> None:
        """A budget in steps is shared among the cores, so it pays only as many as there are recipes."""
        if training.n_steps < math.inf:
            del self.workers[len(recipes) - 1 :]
        self.n_busy = n_heats = len(self.workers) + 1
        dealt = [self._seeded(recipes[index % len(recipes)]) for index in range(max(len(recipes), n_heats))]
        share = training.n_steps / n_heats
        for place, worker in enumerate(self.workers, 1):
            worker.begin_heat(dealt[place::n_heats], heat.rules, Budget(training.seconds_left, share))
        heat.run(dealt[::n_heats], Budget(training.seconds_left, share, whole=training))
        for worker in self.workers:
            if share < math.inf:
                training.spend(int(share))
            if not worker.wait(training.seconds_left + self._slack()):
                self.mishaps.append("The runs in another process hung or were late, and had to be given up.")
                worker.close()

    def _step_side_by_side(self, run: Run) -> None:
        """Once the workers are ready, each steps a copy of a slow simulator. Every copy must see a few episodes."""
        is_worth_it = isinstance(run.model, TDAC) and self.runner.stage is None and not 0 < self.pace < SLOWEST_PIPE
        is_taught = run.n_steps > 0 or not run.recipe.lesson
        if not (is_worth_it and is_taught) or isinstance(run.model.env, SideBySide):
            return
        workers = self.workers[: int(self.n_affordable / (8 * max(self.episode, 100)))]
        are_ready = all(worker.wait(0 if self.budget.is_timed else math.inf) for worker in workers)
        workers = [worker for worker in workers if worker.fault is None]
        if are_ready and workers:
            self.n_busy = len(workers) + 1
            run.model.set_env(SideBySide(run.env, workers))
            run.model.set_random_seed(run.recipe.seed + 1)
            run.note(f"model.set_env(make_vec_env({self.task.maker_code}, {self.n_busy}))")
            run.note(f"model.set_random_seed({run.recipe.seed + 1})")

    def _show_progress(self, standing: Standing) -> None:
        if standing.best and standing.best.score:
            self.bar.set_postfix_str(f"best so far {standing.best.score.reward.value:.4g}", refresh=False)
        self.bar.update(round(100 * (1 - self.budget.share_left)) - self.bar.n)

    def _standings(self) -> list[Standing]:
        return [heat.standing for heat in self.heats] + [worker.standing for worker in self.workers]

    def _winner(self) -> Checkpoint | None:
        entrants = [standing.best for standing in self._standings() if standing.best]
        if not all(one.final_score for one in entrants):  # A heat that was cut short competes by its earlier score.
            return max(entrants, key=lambda one: replace(one, final_score=None).rank(), default=None)
        return max(entrants, key=Checkpoint.rank, default=None)

    # The verdict

    def _baseline_policy(self) -> Any:
        return Constant(self.constants.best) if self.constants else self.task.baseline

    def _judge(self, budget: Budget) -> Report:
        winner = self._winner()
        assert winner is not None
        scores = filter(None, [winner.score, *self.first_scores.values()])
        is_auto = isinstance(self.goal, AutoGoal) and not self.horizon.is_endless
        if is_auto and any(score.count(TERMINATIONS) for score in scores):
            self.goal = replace(self.goal, per=EPISODE)
        horizon = self.test_horizon
        n_trained = self._standings()[0].n_trained / self.n_busy
        if self._may_prove_endless() and n_trained >= LONG_EPISODE and not winner.has_ended_an_episode:
            horizon = horizon._replace(is_known=True)
        if self.shortfall and not (self.judging and horizon.is_known):
            return self._no_verdict(self.shortfall)
        is_own = self.test_env is None
        policies = {BASELINE: (is_own and self.players.get(BASELINE)) or self._baseline_policy()}
        policies[FOUND] = winner.saved.load()
        n_each = max(int(0.4 * budget.steps_at(self.pace)), 1)
        make_env = self.test_env or self.task.make_env
        try:
            report = compare_policies(
                make_env, self.goal, policies, BASELINE, n_each, budget, self.generator, False, horizon, is_own
            )
        except Exception as error:  # The policy must still reach the user.
            return self._no_verdict(Doubt(f"The verdict failed with {named(error)}", "failures"))
        if make_env == self.task.make_env:
            return report.with_remark("They come from the simulator that the policy was trained on.")
        return report.with_remark("They come from test_env, and not from the simulator that the policy was trained on.")

    def _no_verdict(self, reason: Doubt) -> Report:
        return no_report([BASELINE, FOUND], BASELINE, self.goal, reason)

    def _found(self, report: Report) -> Found:
        winner, standings = self._winner(), self._standings()
        assert winner is not None
        elapsed = time.time() - self.began
        n_steps = sum(standing.n_trained for standing in standings)
        n_runs = sum(standing.n_runs for standing in standings)
        notes = [self.constants.describe()] if self.constants else []
        notes.append(
            f"In {elapsed:.0f} s on {counted(self.n_busy, 'core')}, {counted(n_runs, 'run')} took {n_steps:,} steps. "
            f"The model is from {winner.label}."
        )
        notes += self._mishaps(standings)
        early = next(standing.early for standing in standings if standing.best is winner)
        notes.append(self._outlook(winner.final_score, early, report[FOUND]))
        model = winner.saved.load()
        with suppress(Exception):  # It gets an environment to go on learning in, if one can still be made.
            model = winner.saved.load(make(self.task.make_env))
        task = self.task._replace(baseline=self._baseline_policy(), goal=self.goal)
        return Found(model, report, winner.code, n_steps, notes, task, self._curve(report[FOUND].gain))

    def _mishaps(self, standings: list[Standing]) -> Iterator[str]:
        yield from self.mishaps
        if errors := [error for standing in standings for error in standing.errors]:
            yield f"{len(errors)} of the runs failed, the first with {errors[0]}"
        if failures := [*(self.budget.failures or ()), *(one for each in standings for one in each.failures)]:
            yield (
                f"The simulator failed {counted(len(failures), 'time')} in the search, which went on from a reset. The "
                f"first was {failures[0]}"
            )
        if not self.mishaps and (faults := [worker.fault for worker in self.workers if worker.fault]):
            yield f"Not every core was used, because another process failed with {faults[0]}"

    def _outlook(self, late: Score | None, early: Score | None, result: Result) -> str:
        """Whether a larger budget would help."""
        if late is None or early is None:
            return "The search was too short to tell whether a larger budget would help."
        gain = late._replace(goal=self.goal).reward.minus(early._replace(goal=self.goal).reward)
        low, high = gain.interval()
        if low > 0:
            return f"A larger budget would probably help: the search's second half added {gain.value:.3g} to the value."
        if high == 0 and result.verdict != "better":
            return "The search's second half changed nothing. If better actions take long to find, allow more."
        if high > abs(result.gain) / 4:
            return "A larger budget might help: the scores are too noisy to show what the search's second half added."
        return f"A larger budget is unlikely to help much: the search's second half added {max(high, 0):.2g} at most."

    def _curve(self, gain: float) -> np.ndarray:
        """Rows of a time and the gain of the best checkpoint by then. The scores are shifted to fit the verdict."""
        entries = sorted((entry for standing in self._standings() for entry in standing.curve), key=lambda one: one[0])
        times = [when - self.began for when, _ in entries] + [time.time() - self.began]
        values = np.maximum.accumulate([score._replace(goal=self.goal).reward.value for _, score in entries] or [0.0])
        return np.column_stack([times, np.append(values - values[-1], 0)[-len(times) :] + gain])


def _shortened(scenarios: Scenarios) -> Scenarios:
    """To a quarter."""
    if not scenarios.is_endless:
        return scenarios._replace(enough=scenarios.enough // 4)
    length = max(scenarios.length // 4, min(scenarios.length, 1000))
    return scenarios._replace(length=length, warm_up=scenarios.warm_up * length // scenarios.length)
