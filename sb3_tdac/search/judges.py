"""Judging a policy on simulators that were each fitted to the held-out rows with other weights."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from sb3_tdac.core.errors import Doubt, check_range
from sb3_tdac.core.goal import EPISODE, STEP, Goal
from sb3_tdac.evaluation.comparing import new_key, seconds_per_step
from sb3_tdac.evaluation.intervals.units import Noise, noise_of
from sb3_tdac.evaluation.report import Heading, Report
from sb3_tdac.evaluation.runners import EnvRunner
from sb3_tdac.evaluation.scores import Mean, Score
from sb3_tdac.evaluation.verdicts import ALPHA, Finding, broken_limits, judge
from sb3_tdac.fitting import checks
from sb3_tdac.fitting.blueprint import THINNESS, UNSUPPORTED, Blueprint
from sb3_tdac.fitting.dataset import Dataset
from sb3_tdac.fitting.dynamics import Dynamics
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.policies.players import Constant
from sb3_tdac.search.picture import FOUND
from sb3_tdac.search.recipes import Model
from tdac_envs import fitted

GAMMA = 0.99  # as in `evaluate_policies`
LONG_RUN = 1000  # steps, of a task that never ends
SHORTEST, LONGEST, ROWS_PER_STEP = 50, 300, 8  # of an episode in training

STEADY = "logged, without noise"
FEWEST_EFFECTIVE = 20
MOST_UNSUPPORTED = 0.05  # of a policy's steps
LEFT_NOISE = 0.05  # of what the noise costs; the clone's own errors may cost that much
RULED_OUT, FEWEST_MEMBERS = 4, 5  # standard errors from the log's reward at which a member goes; how many stay
FEWEST_STEPS = 4000  # of each policy on each simulator
NOT_BETTER_THAN_STEADY = (
    "It beats the logged policy, but is not shown to beat that policy without its noise. Take the noise out, or log "
    "more steps."
)


class Aim(NamedTuple):
    """
    What a search from a log maximises, and how the simulators' episodes are cut to score that.

    A discount is simulated as a chance of stopping at each step.

    :param goal: As the simulators are scored.
    :param horizon: The steps after which a simulated episode is cut off.
    """

    goal: Goal
    gamma: float | None
    horizon: int
    metric: str

    @classmethod
    def of(cls, data: Dataset, goal: Goal, gamma: float | None) -> Self:
        steps = data.steps
        ends = bool(data.ended.any())
        longest = int(np.bincount(steps.starts.cumsum()).max())
        is_cut = ~data.ended[np.roll(steps.starts, -1)]
        is_timed = data.has_many_episodes and longest > 1 and bool(is_cut.sum() > 1)
        if gamma is not None and goal != Goal():
            raise ValueError("gamma was given with per or limits, which have no discount. Leave out one or the other.")
        if gamma is not None and check_range("gamma", gamma, 0, 1) == 1 and not ends:
            raise ValueError("gamma is 1 and no episode terminates, so returns are endless. Leave out gamma.")
        if goal.per == EPISODE and not (is_timed or ends):
            raise ValueError("per is 'episode', but the log has too few episodes to show their end. Use per='step'.")
        if data.ended.all() and goal.per in (Goal().per, EPISODE):
            return cls(Goal(EPISODE, goal.limits), 0.0, 1, "Reward per decision")
        if goal != Goal() or (gamma is None and not ends):
            return cls(
                goal, None, longest if is_timed else max(LONG_RUN, 4 * longest if ends else 0), f"Reward per {goal.per}"
            )
        gamma = GAMMA if gamma is None else float(gamma)
        horizon = round(10 / (1 - gamma)) if gamma < 1 else max(LONG_RUN, 10 * longest)
        return cls(Goal(EPISODE), gamma, horizon, f"Discounted value (gamma {gamma:g})")

    def switches(self) -> dict[int, float]:
        return {fitted.STOPPING: 0 if self.gamma is None else 1 - self.gamma, fitted.QUIET_REWARD: 1}

    def training_steps(self, simulator: Dynamics) -> int:
        """Where episodes start at any logged row, a simulator of few rows is run for a short time, since it drifts."""
        if simulator.data.has_many_episodes or self.goal.per == EPISODE:
            return self.horizon
        return max(min(len(simulator.rows) // ROWS_PER_STEP, LONGEST), SHORTEST, 15 * simulator.history)

    def hints(self, simulator: Dynamics) -> list[dict[str, Any]]:
        """A regulator's actions soon have all their effect, and what comes later, such as a new set point, is noise."""
        if self.goal.per == EPISODE or simulator.data.ended.any():
            return []
        return [{"gamma": round(1 - 1 / (steps + simulator.history * 1.5), 3)} for steps in (4, 20)]


class Level(NamedTuple):
    """The logged policy's reward on each simulator, and the noise of the log's own mean reward."""

    each: np.ndarray
    logged: Noise

    def unseen_noise(self, numbers: np.ndarray) -> Noise:
        """
        Simulators may agree on the level more closely than the log can know it, as after a few large disturbances. The
        rest of its variance passes to a number by the slope with which that follows the level among them.
        """
        (variance, covariance), _ = np.cov(self.each, numbers)
        slope = covariance / variance if variance > 0 else 0.0
        return Noise(float(abs(slope) * np.sqrt(max(self.logged.error**2 - variance, 0))), self.logged.dof)


@dataclass(frozen=True)
class Votes:
    """
    A number as each simulator has it. They differ about as fits to other logs would.

    :param extra: Widens the interval on both sides.
    :param level: Of the logged policy's reward, where the log itself shows that.
    """

    means: list[Mean]
    effective_rows: float
    extra: float = 0.0
    level: Level | None = None

    @property
    def each(self) -> np.ndarray:
        return np.array([mean.value for mean in self.means])

    @property
    def value(self) -> float:
        return float(self.each.mean())

    @property
    def noise(self) -> Noise:
        count = len(self.means)
        disagreement = Noise(float(self.each.std(ddof=1) * np.sqrt(1 + 1 / count)), count - 1)
        return disagreement.plus(self.level.unseen_noise(self.each)) if self.level else disagreement

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        half_width = self.noise.half_width(alpha) + self.extra
        return self.value - half_width, self.value + half_width

    def minus(self, other: Self) -> Self:
        gains = [one.minus(base) for one, base in zip(self.means, other.means, strict=True)]
        return replace(self, means=gains, extra=max(self.extra, other.extra))


class Judges:
    """
    The policy, the logged one and that without its noise, on each member of a simulator of the held-out rows.

    :ivar scores: By the name of the policy, which is ``None`` for the logged one: one for each member.
    """

    def __init__(self, simulator: Dynamics, blueprint: Blueprint, model: Model, aim: Aim, seconds: float) -> None:
        self.simulator = simulator
        self.aim = aim
        self.n_rows = len(simulator.rows)
        self._runner = runner = EnvRunner(blueprint.switched(aim.switches()).make(aim.horizon), aim.goal)
        own = runner.player(model)
        idle = runner.player(Constant(runner.head["low"]))
        self._players = {FOUND: (fitted.GIVEN, own), None: (fitted.LOGGED, idle), STEADY: (fitted.STEADY, idle)}
        pace = seconds_per_step(runner, own) + 2 * seconds_per_step(runner, idle)
        n_steps = max(int(seconds / pace / simulator.n_members), FEWEST_STEPS)
        pilot = Scenarios(0, FEWEST_STEPS, aim.horizon, False, enough=FEWEST_STEPS)
        length = max(self._run(name, pilot).episode_length for name in self._players)
        self.scores: dict[str | None, list[Score]] = {name: [] for name in self._players}
        for member in range(simulator.n_members):
            self._switch(fitted.ONLY_MEMBER, member)
            scenarios = Scenarios(new_key(simulator.rng), max(round(n_steps / length), 2), aim.horizon, False)
            for name, scores in self.scores.items():
                scores.append(self._run(name, scenarios))
        self._misfit, self._level = self._hold_to_the_log()

    def _switch(self, place: int, value: int) -> None:
        self._runner.env.unwrapped.params[place] = value  # type: ignore[attr-defined]

    def _run(self, name: str | None, scenarios: Scenarios) -> Score:
        driver, player = self._players[name]
        self._switch(fitted.DRIVER, driver)
        return self._runner.run(player, scenarios)

    def _share(self, name: str, number: str) -> float:
        return Score.joined(self.scores[name])._replace(goal=Goal()).numbers()[number]

    def votes(self, name: str | None) -> Votes:
        rows = min(1 / max(self._share(name, THINNESS), 1e-300), self.n_rows) if name else self.n_rows
        return Votes([score.reward for score in self.scores[name]], rows, self._misfit, self._level)

    def _hold_to_the_log(self) -> tuple[float, Level | None]:
        """
        Drop the members on which the logged policy earns what the log rules out, if enough others are left. Returns
        by how much the rest surely miss the log's reward per step, and their level.
        """
        data = self.simulator.data
        rows = self.simulator.rows
        aim = self.aim
        if aim.gamma or aim.goal.per != (EPISODE if data.ended.all() else STEP):
            return 0.0, None
        rewards = data.values(fitted.REWARD, rows)
        units = np.unique(data.units[rows], return_inverse=True)[1]
        logged = noise_of(np.bincount(units, rewards - rewards.mean()) / len(rows), np.bincount(units))
        means = [score.reward for score in self.scores[None]]
        half_width = RULED_OUT * np.hypot(logged.error, np.quantile([mean.noise.error for mean in means], 0.25))
        fits = [abs(mean.value - rewards.mean()) <= half_width for mean in means]
        if sum(fits) >= FEWEST_MEMBERS:
            self.scores = {name: list(itertools.compress(scores, fits)) for name, scores in self.scores.items()}
        simulated = Votes([score.reward for score in self.scores[None]], 0)
        misfit = abs(simulated.value - rewards.mean()) - logged.plus(simulated.noise).half_width()
        return max(misfit, 0), Level(simulated.each, logged)

    def doubts(self) -> Iterator[Doubt]:
        """About the policy that was found."""
        rows = self.votes(FOUND).effective_rows
        clone = self.simulator.clones[0]
        if rows < FEWEST_EFFECTIVE:
            yield Doubt(
                f"Its actions are so far from the logged ones that, in effect, only {rows:.0f} held-out rows speak for "
                f"them. {checks.advice(clone)}",
                "few_rows",
            )
        elif (share := self._share(FOUND, UNSUPPORTED)) > MOST_UNSUPPORTED:
            text = (
                f"In {share:.0%} of its steps its action or the readings lie outside what the log can speak for, so "
                "its value there is a guess. Try it under supervision and log that, or log more varied conditions."
            )
            if tied := [one.variable.name for one in self.simulator.clones if one.is_tied]:
                text += f" In the log a weighted sum of the other actions gives {tied[0]!r}, so compute it from them."
            yield Doubt(text, "unsupported")
        yield from broken_limits(self._number, self.aim.goal, ALPHA)

    def _number(self, name: str) -> Votes:
        return Votes([score.number(name) for score in self.scores[FOUND]], 0)

    def report(self, shared: list[Doubt]) -> Report:
        numbers = {name: self._number(name).value for name in self.aim.goal.limits}
        found = Finding(self.votes(FOUND), [] if shared else list(self.doubts()), numbers=numbers)
        logged = self.votes(None)
        if not (shared or found.warnings or self.beats_steady()) and self.votes(FOUND).minus(logged).interval()[0] > 0:
            found = found._replace(notes=[NOT_BETTER_THAN_STEADY], ruled_out=["better"])
        findings = {None: Finding(logged), STEADY: Finding(self.votes(STEADY)), FOUND: found}
        basis = (
            f"on {len(self.scores[FOUND])} simulators, fitted to {self.n_rows:,} rows that took no part in the search."
        )
        return Report(
            judge(findings, None, shared, len(self.simulator.data), ALPHA), None, Heading(self.aim.metric, basis)
        )

    def beats_steady(self) -> bool:
        """Noise in a plant's controller is there only for the log, so the user's choice is the controller without."""
        data = self.simulator.data
        if data.ended.any() and all(clone.variable.n_labels for clone in self.simulator.clones):
            return True
        steady = self.votes(STEADY)
        margin = LEFT_NOISE * max(steady.value - self.votes(None).value, 0)
        return self.votes(FOUND).minus(steady).interval(2 * ALPHA)[0] > margin
