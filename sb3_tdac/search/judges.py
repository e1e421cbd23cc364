"""Judging a policy on simulators that were each fitted to the held-out rows with other weights."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.goal import EPISODE, STEP
from sb3_tdac.evaluation.intervals.units import Noise, noise_of
from sb3_tdac.evaluation.players import Constant, as_player
from sb3_tdac.evaluation.report import Heading, Report
from sb3_tdac.evaluation.schedule import new_key, seconds_per_step
from sb3_tdac.evaluation.scores import Mean, Score, is_over
from sb3_tdac.evaluation.verdicts import MISS, Row, as_baseline, compared
from sb3_tdac.evaluation.world import World
from sb3_tdac.fitting import checks
from sb3_tdac.fitting.blueprint import THINNESS, UNSUPPORTED, Blueprint
from sb3_tdac.fitting.model import Model
from sb3_tdac.kernels.futures import EPISODES, NUMBERS, STEPS, Futures
from sb3_tdac.search.aim import Aim
from sb3_tdac.search.found import FOUND
from sb3_tdac.stac import STAC
from tdac_envs import fitted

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


@dataclass(frozen=True)
class Votes:
    """
    A number as each simulator has it. Apart from the luck of their futures, they differ as fits to other logs would.

    :param extra: Widens the interval on both sides.
    """

    means: list[Mean]
    effective_rows: float
    extra: float = 0.0
    warnings: list[Doubt] = field(default_factory=list)

    @property
    def each(self) -> np.ndarray:
        return np.array([mean.value for mean in self.means])

    @property
    def value(self) -> float:
        return float(self.each.mean())

    @property
    def noise(self) -> Noise:
        spread, luck = self.each.var(ddof=1), np.mean([mean.noise.error**2 for mean in self.means])
        return Noise(float(np.sqrt(max(spread - luck, spread / 3) + spread / len(self.means))), len(self.means) - 1)

    def interval(self, miss: float = MISS) -> tuple[float, float]:
        reach = self.noise.reach(miss) + self.extra
        return self.value - reach, self.value + reach

    def minus(self, other: Self) -> Self:
        gains = [one.minus(base) for one, base in zip(self.means, other.means, strict=True)]
        return replace(self, means=gains, extra=max(self.extra, other.extra))


class Judges:
    """
    The policy, the logged one and that without its noise, on each member of a simulator of the held-out rows.

    :ivar scores: By the name of the policy, one for each member.
    """

    def __init__(self, simulator: Model, blueprint: Blueprint, model: STAC, aim: Aim, seconds: float) -> None:
        self.simulator, self.aim, self.n_rows = simulator, aim, len(simulator.rows)
        env = blueprint.switched(aim.switches()).make(aim.horizon)
        world, params = World(env, aim.goal), env.unwrapped.params
        own, idle = as_player(model, world), Constant(world, world.head["low"])
        players = {FOUND: (fitted.GIVEN, own), "": (fitted.LOGGED, idle), STEADY: (fitted.STEADY, idle)}
        pace = seconds_per_step(world, own) + 2 * seconds_per_step(world, idle)
        n_steps, length = max(int(seconds / pace / simulator.n_members), FEWEST_STEPS), 1.0
        for params[fitted.DRIVER], player in players.values():
            totals = world.run(player, Futures(0, FEWEST_STEPS, aim.horizon, False, FEWEST_STEPS)).sum(0)
            length = max(length, totals[STEPS] / totals[EPISODES])
        self.scores: dict[str, list[Score]] = {name: [] for name in players}
        for params[fitted.ONLY_MEMBER] in range(simulator.n_members):
            futures = Futures(new_key(simulator.rng), max(round(n_steps / length), 2), aim.horizon, False)
            for name, (params[fitted.DRIVER], player) in players.items():
                self.scores[name].append(Score(world.run(player, futures), world.names, aim.goal))
        self._misfit = self._hold_to_the_log()

    def _share(self, name: str, number: str) -> float:
        totals = sum(score.totals.sum(0) for score in self.scores[name])
        return float(totals[NUMBERS + self.scores[name][0].names.index(number)] / totals[STEPS])  # type: ignore[index]

    def votes(self, name: str) -> Votes:
        rows = min(1 / max(self._share(name, THINNESS), 1e-300), self.n_rows) if name else self.n_rows
        return Votes([score.reward for score in self.scores[name]], rows, self._misfit)

    def _hold_to_the_log(self) -> float:
        """
        Drop the members on which the logged policy earns what the log rules out, if enough others are left. Returns
        by how much the rest surely miss the log's reward per step.
        """
        tape, rows, aim = self.simulator.tape, self.simulator.rows, self.aim
        if aim.gamma or aim.goal.per != (EPISODE if tape.ended.all() else STEP):
            return 0.0
        rewards, units = tape.values(fitted.REWARD, rows), np.unique(tape.units[rows], return_inverse=True)[1]
        logged = noise_of(np.bincount(units, rewards - rewards.mean()) / len(rows), np.bincount(units))
        means = [score.reward for score in self.scores[""]]
        reach = RULED_OUT * np.hypot(logged.error, np.quantile([mean.noise.error for mean in means], 0.25))
        fits = [abs(mean.value - rewards.mean()) <= reach for mean in means]
        if sum(fits) >= FEWEST_MEMBERS:
            self.scores = {name: list(itertools.compress(scores, fits)) for name, scores in self.scores.items()}
        simulated = Votes([score.reward for score in self.scores[""]], 0)
        return max(abs(simulated.value - rewards.mean()) - logged.plus(simulated.noise).reach(), 0)

    def doubts(self) -> Iterator[Doubt]:
        """About the policy that was found."""
        rows, clone = self.votes(FOUND).effective_rows, self.simulator.clones[0]
        if rows < FEWEST_EFFECTIVE:
            yield Doubt(
                f"Its actions are so far from the logged ones that, in effect, only {rows:.0f} held-out rows speak for "
                f"them. {checks.advice(clone)}",
                "few_rows",
            )
        elif (share := self._share(FOUND, UNSUPPORTED)) > MOST_UNSUPPORTED:
            yield Doubt(
                f"In {share:.0%} of its steps its action or the readings lie outside what the log can speak for, so "
                "its value there is a guess. Try it under supervision and log that, or log more varied conditions.",
                "unsupported",
            )
        for name, limit in self.aim.goal.limits.items():
            mean = Votes([score.number(name) for score in self.scores[FOUND]], rows)
            (low, high), per = mean.interval(), self.aim.goal.per
            fact = (
                f"{name!r} averages {mean.value:.4g} per {per} ({low:.4g} to {high:.4g}), where the most is {limit:g}."
            )
            if is_over(high, limit):
                is_sure = is_over(low, limit)
                yield Doubt(
                    f"It {'breaks' if is_sure else 'may break'} a limit: {fact}", "limit" if is_sure else "near_limit"
                )

    def report(self, shared: list[Doubt]) -> Report:
        logged, steady, n_logged = self.votes(""), self.votes(STEADY), len(self.simulator.tape)
        own = [doubt.about(FOUND) for doubt in self.doubts()] if not shared else []
        row = compared(self.votes(FOUND), logged, [*own, *shared], MISS, n_logged)
        if row.result.warnings:
            row = Row(row.result)
        elif row.result.verdict == "better" and not self.beats_steady():
            row = Row(replace(row.result, verdict="unclear"), [NOT_BETTER_THAN_STEADY])
        numbers = {
            name: float(np.mean([one.number(name).value for one in self.scores[FOUND]]))
            for name in self.aim.goal.limits
        }
        rows = {STEADY: Row(compared(steady, logged, shared, MISS, n_logged).result), FOUND: row._replace(more=numbers)}
        basis = (
            f"on {len(self.scores[FOUND])} simulators, fitted to {self.n_rows:,} rows that took no part in the search."
        )
        return Report(rows, None, Heading(self.aim.metric, basis), as_baseline(logged, shared))

    def beats_steady(self) -> bool:
        """Noise in a plant's controller is there only for the log, so the user's choice is the controller without."""
        tape = self.simulator.tape
        if tape.ended.any() and all(clone.question.column.n_labels for clone in self.simulator.clones):
            return True
        steady = self.votes(STEADY)
        return self.votes(FOUND).minus(steady).interval(2 * MISS)[0] > LEFT_NOISE * max(
            steady.value - self.votes("").value, 0
        )
