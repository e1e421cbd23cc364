"""
Running several policies on the same scenarios, so that the comparison is fair on any environment.

Each policy has an environment of its own, so none inherits what another left behind, and data that moves on at each
reset moves alike for all. They take turns in blocks of scenarios, in a random order, so whatever they still share
favours none. Each block counts as one observation.
"""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from sb3_tdac.core.errors import Doubt, warn
from sb3_tdac.core.goal import EPISODE, Goal
from sb3_tdac.evaluation.evidence import EARLY_ALPHA, FEWEST_SCENARIOS, Block, Outcomes
from sb3_tdac.evaluation.report import Report, progress
from sb3_tdac.evaluation.runners import Budget, EnvRunner, Maker, OutOfBudget, Runner, make
from sb3_tdac.evaluation.verdicts import ALPHA, blaming
from sb3_tdac.kernels.scenarios import CUT, Scenarios
from sb3_tdac.policies.players import Player

COMPILED_STEPS, PYTHON_STEPS = 4_000_000, 250_000  # of each policy, by default
LONG_EPISODE = 10_000  # steps; an episode may always last this long
N_LONG_RUNS = 16  # in a round
ROUNDS = 1 / 16, 3 / 16, 3 / 4  # the shares of the budget that go to ever longer runs
WARM_UP = 5  # The first of this many parts of a long run is not counted.
BLOCK_SHARE = 1 / 64  # of the episodes so far, that the next block has
REPEATED = Scenarios(0, 1, 200, False)  # in which all the environments must treat the baseline alike
PROBING, REPEATING = 1 / 3, 1 / 10  # the most that these take of the budget
GRACE = 1 / 20  # of the seconds, by which a block that has begun may be late
LONGEST_PROBE = 20.0  # seconds, under a small budget of steps
TIMED = 0.01  # seconds


class Horizon(NamedTuple):
    """
    :param is_endless: Whether the task is scored by long runs. If not, it is by whole episodes.
    :param longest: The steps after which an episode is cut off.
    :param is_known: False if the time ran out before an episode had ended or had lasted ``LONG_EPISODE`` steps.
    """

    is_endless: bool
    longest: int
    is_known: bool = True

    def scenarios(self, key: int, n_steps: int, episode_length: float, n_runs: int = N_LONG_RUNS) -> Scenarios:
        """About this many steps, and the same scenarios for any policy."""
        if self.is_endless:
            length = max(n_steps // n_runs, 1)
            return Scenarios(key, n_runs, length, True, length // WARM_UP)
        return Scenarios(key, max(round(n_steps / episode_length), 2), self.longest, False)

    def first_steps(self, key: int, n_steps: int) -> Scenarios:
        """About this many steps for each policy, so one whose episodes are shorter has more of them."""
        return self.scenarios(key, n_steps, 1, N_LONG_RUNS // 4)._replace(enough=n_steps)


def find_horizon(
    runner: Runner, players: Mapping[str, Player], n_steps: int, budget: Budget, n_probed: int = LONG_EPISODE
) -> Horizon:
    """
    :param n_steps: That each policy is to take in all.
    :param n_probed: The steps that an episode of the first player must outlast, for the task to count as endless.
    """
    longest = max(n_steps // N_LONG_RUNS, LONG_EPISODE)
    is_per_episode = runner.goal.per == EPISODE
    if runner.time_limit <= longest or (is_per_episode and runner.has_time_limit):
        return Horizon(False, runner.time_limit)
    with runner.within(budget):
        for index, (name, player) in enumerate(players.items()):
            length = longest if is_per_episode else min(n_steps // 2 + 1, longest)
            if player.chooser is None:
                length = min(length, LONG_EPISODE if is_per_episode else LONG_EPISODE // 5)
            if index == 0:
                length = max(length, n_probed)
            try:
                with blaming(name):
                    if not runner.run(player, Scenarios(0, 1, length, False)).count(CUT):
                        return Horizon(False, longest)
            except OutOfBudget:
                return Horizon(not is_per_episode, longest, is_known=index > 0 and not is_per_episode)
    if is_per_episode:
        raise ValueError(
            f"per is 'episode', but no episode ended in {LONG_EPISODE:,} steps, so there is no return to compare. Use "
            "per='step', or wrap the environment in a TimeLimit."
        )
    return Horizon(True, longest)


def seconds_per_step(runner: Runner, player: Player) -> float:
    runner.run(player, Scenarios(0, 1, 1, True))  # It may load a kernel.
    n_steps = 4
    while True:
        began = time.perf_counter()
        runner.run(player, Scenarios(0, 1, n_steps, True))
        if (seconds := time.perf_counter() - began) > TIMED:
            return seconds / n_steps
        n_steps *= 3


def new_key(generator: np.random.Generator) -> int:
    """Never the 0 of the probes."""
    return int(generator.integers(1, 2**63))


def too_short(what: str, needed: str) -> Doubt:
    return Doubt(
        f"The budget is too small {what}, so the verdict is 'unclear'. It would take {needed} or more.", "budget"
    )


def compare_policies(
    make_env: Maker,
    goal: Goal,
    policies: Mapping[str, Any],
    baseline: str,
    n_steps: int | None,
    budget: Budget,
    generator: np.random.Generator,
    shown: bool = False,
    horizon: Horizon | None = None,
    was_trained_on: bool = False,
) -> Report:
    """
    :param n_steps: Of each policy. With ``None`` it is the default, and the run may stop once the verdicts are clear.
    :param budget: The most for all together. Making the environments and compiling take none of its time.
    :param horizon: If it is known already.
    :param was_trained_on: Whether the policies were trained on this simulator, so that one scenario proves nothing.
    """
    with ExitStack() as stack:
        with budget.paused():
            probe, *envs = (stack.enter_context(closing(make(make_env))) for _ in range(len(policies) + 1))
            contest = _Contest(EnvRunner(probe, goal), envs, policies, baseline, n_steps, budget, generator)
        outcomes = contest.plan(horizon, was_trained_on)
        with progress(shown, contest.n_steps, "Simulating", " steps") as bar:
            report = contest.run(outcomes, bar)
    for doubt in report[baseline].warnings:
        if doubt.kind == "terminations":
            warn(doubt, doubt.kind)
    return report


class _Contest:
    """:param probe: Serves to compile and time the policies, so that the other environments stay in step."""

    horizon: Horizon
    _swaps: bool

    def __init__(
        self,
        probe: EnvRunner,
        envs: list[Any],
        policies: Mapping[str, Any],
        baseline: str,
        n_steps: int | None,
        budget: Budget,
        generator: np.random.Generator,
    ) -> None:
        self.probe = probe
        self.baseline = baseline
        self.budget = budget
        self.generator = generator
        self.players: dict[str, Player] = {}
        for name, policy in policies.items():
            with blaming(name):
                self.players[name] = probe.player(policy)
                probe.run(self.players[name], Scenarios(0, 1, 1, True))
        self.runners = [EnvRunner(env, probe.goal, probe.names) for env in envs]
        is_compiled = all(player.chooser is not None for player in self.players.values())
        self.n_steps = n_steps or (COMPILED_STEPS if is_compiled else PYTHON_STEPS)
        self._may_stop = n_steps is None
        budget.spend(probe.budget.n_spent)

    def plan(self, horizon: Horizon | None, was_trained_on: bool) -> Outcomes:
        probing = self.budget.part(PROBING)
        if not probing.is_timed and self.n_steps < LONG_EPISODE:
            probing = Budget(LONGEST_PROBE)
        players = {self.baseline: self.players[self.baseline]} | self.players
        self.horizon = horizon or find_horizon(self.probe, players, self.n_steps, probing)
        self._swaps = not self._are_alike()
        outcomes = Outcomes(list(self.players), self.baseline, self.probe.goal, self.horizon.is_endless, was_trained_on)
        if not self.horizon.is_known:
            factor = LONG_EPISODE / max(probing.n_spent, 1)
            self._fall_short(outcomes, "to see an episode end, or that none does", probing.times(factor))
        return outcomes

    def _are_alike(self) -> bool:
        """
        Environments that drew something unseeded, such as their data, would each favour their own policy. Then the
        policies swap them at random.
        """
        totals = []
        for runner in self.runners:
            with runner.within(self.budget.part(REPEATING / len(self.runners))), blaming(self.baseline):
                try:
                    totals.append(runner.run(self.players[self.baseline], REPEATED).totals.tobytes())
                except OutOfBudget:
                    totals.append(b"")
        return all(totals) and len(set(totals)) == 1

    def _fall_short(self, outcomes: Outcomes, what: str, needed: str) -> None:
        """The user is told at once, and once."""
        if outcomes.shortfall is None:
            outcomes.shortfall = too_short(what, needed)
            warn(outcomes.shortfall, "budget")

    def run(self, outcomes: Outcomes, bar: Any) -> Report:
        try:
            for scenarios, is_early_look in self._long_runs() if self.horizon.is_endless else self._episodes(outcomes):
                if self._may_stop and is_early_look and outcomes.are_clear():
                    return outcomes.report(EARLY_ALPHA, "It stopped early, since the verdicts were clear.")
                outcomes.add(self._play(scenarios))
                bar.update(min(outcomes.n_steps, self.n_steps) - bar.n)
        except OutOfBudget:
            if not outcomes.blocks:
                self._fall_short(outcomes, "for one scenario under each policy", self.budget.times(FEWEST_SCENARIOS))
        return outcomes.report(ALPHA - EARLY_ALPHA if self._may_stop else ALPHA)

    def _play(self, scenarios: Scenarios) -> Block:
        names = list(self.players)
        places = self.generator.permutation(len(names)) if self._swaps else range(len(names))
        scores = {}
        budget = self.budget.part(1, least_seconds=self.budget.seconds_left + GRACE * self.budget.seconds)
        for index in self.generator.permutation(len(names)):
            runner = self.runners[places[index]]
            with blaming(names[index]), runner.within(budget):
                scores[names[index]] = runner.run(self.players[names[index]], scenarios)
        draws = np.any([runner.draws for runner in self.runners], axis=0)
        return Block(scenarios, scores, *draws.tolist())

    def _episodes(self, outcomes: Outcomes) -> Iterator[tuple[Scenarios, bool]]:
        """Blocks, until the policy whose episodes are longest has had its steps, and whether to look before each."""
        at_first = self.budget.share_left
        n_run = 0
        size = 1
        has_looked = False
        while size > 0:
            is_early_look = not has_looked and outcomes.n_steps >= self.n_steps / 4
            has_looked |= is_early_look
            yield Scenarios(new_key(self.generator), size, self.horizon.longest, False), is_early_look
            n_run += size
            n_wanted = max(math.ceil((self.n_steps / outcomes.n_steps - 1) * n_run), FEWEST_SCENARIOS - n_run)
            share_each = (at_first - self.budget.share_left) / n_run
            n_affordable = self.budget.share_left / share_each if share_each else n_wanted * self.budget.share_left
            if n_run + n_affordable < FEWEST_SCENARIOS - 1:
                needed = self.budget.times((FEWEST_SCENARIOS + 2) * max(share_each, 1 / FEWEST_SCENARIOS))
                self._fall_short(outcomes, f"for {FEWEST_SCENARIOS} episodes of each policy", needed)
            size = int(min(max(n_run * BLOCK_SHARE, 1), n_wanted, n_affordable))

    def _long_runs(self) -> Iterator[tuple[Scenarios, bool]]:
        """The budget is halved until it fits, so that the machine's speed seldom changes a result."""
        if self.budget.is_timed:
            with self.probe.within(self.budget):
                pace = sum(seconds_per_step(self.probe, player) for player in self.players.values())
            while self.n_steps > N_LONG_RUNS and self.n_steps * pace > self.budget.seconds_left:
                self.n_steps //= 2
        for share in ROUNDS:
            length = math.ceil(share * self.n_steps / N_LONG_RUNS)
            for index in range(N_LONG_RUNS):
                # They differ a little in length, so that they do not all stop at one point of a cycle.
                more = int(self.generator.integers(length // 8 + 1))
                scenarios = Scenarios(new_key(self.generator), 1, length + more, True, length // WARM_UP)
                yield scenarios, share == ROUNDS[-1] and index == 0
