"""What the scores of several policies on the same scenarios show: how many are independent, and what to warn of."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.goal import EPISODE, STEP, Goal
from sb3_tdac.evaluation.report import Heading, Report, counted
from sb3_tdac.evaluation.scores import MOST_ROWS, Score
from sb3_tdac.evaluation.verdicts import (
    ALPHA,
    VERDICTS,
    AutoGoal,
    Finding,
    broken_limits,
    judge,
    unit_of_limits,
    unknown,
)
from sb3_tdac.kernels.scenarios import (
    CHANGES,
    CHECKSUM,
    CLIPPED,
    CUT,
    EPISODES,
    FAILURES,
    STEPS,
    TERMINATIONS,
    Scenarios,
)

FEWEST_SCENARIOS = 6  # for a verdict; so many gains of one sign are a chance of 1 in 32
FEWEST_TO_STOP = 30  # scenarios
EARLY_ALPHA = ALPHA / 20  # the part of the chance of a wrong verdict that goes to stopping early
DRIFT_ALPHA = 0.002  # the chance of calling a settled policy unsettled
FEWEST_CHANGES = 8  # of the reward in a scenario, for another just like it to be a replay and no coincidence
MOST_DISTINCT = 0.9  # the share of the scenarios; with more, replays make no difference
TERMINATING = (
    "Episodes terminate, and the reward per step takes no account of how long they last. To compare whole episodes' "
    "returns, pass per='episode'."
)
ONE_SCENARIO = (
    "The simulator draws nothing at random, and plays one fixed scenario. The gain is exact on that one, and says "
    "nothing of any other."
)
LEARNT_BY_HEART = (
    " The policy may have learnt it by heart. Pass other data as test_env, or this if it is the real task."
)

Scores = Mapping[str, Score]


class Block(NamedTuple):
    """Some scenarios, and each policy's score on them. The flags say where the simulator has drawn so far."""

    scenarios: Scenarios
    scores: Scores
    draws_at_reset: bool
    draws_in_steps: bool


class Outcomes:
    """
    The blocks of a comparison so far.

    :ivar shortfall: Why the budget was too small, if it was.
    """

    def __init__(self, names: list[str], baseline: str, goal: Goal, is_endless: bool, was_trained_on: bool) -> None:
        self.names = names
        self.baseline = baseline
        self.goal = goal
        self.is_endless = is_endless
        self.was_trained_on = was_trained_on
        self.blocks: list[Block] = []
        self.shortfall: Doubt | None = None
        self._steps: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()

    @property
    def n_steps(self) -> int:
        """Of the policy that has had the most."""
        return max(self._steps.values(), default=0)

    def add(self, block: Block) -> None:
        """An episode in which the simulator failed is left out for every policy. A long run went on from a reset."""
        for name, score in block.scores.items():
            self._steps[name] += score.count(STEPS)
            self._failures[name] += score.count(FAILURES)
            if isinstance(self.goal, AutoGoal) and score.count(TERMINATIONS) and not self.is_endless:
                self.goal = replace(self.goal, per=EPISODE)
        is_whole = self.is_endless | np.all([score.totals[:, FAILURES] == 0 for score in block.scores.values()], axis=0)
        if is_whole.any():
            scores = {name: score._replace(totals=score.totals[is_whole]) for name, score in block.scores.items()}
            if block.draws_in_steps or block.scenarios.number > MOST_ROWS:  # No replays will be sought in its rows.
                scores = {name: score._replace(totals=score.totals.sum(0)[None]) for name, score in scores.items()}
            self.blocks.append(block._replace(scores=scores))

    def are_clear(self) -> bool:
        """Whether more scenarios would change nothing."""
        if len(self.names) == 1 or len(self.blocks) < FEWEST_TO_STOP:
            return False
        for name, result in self.report(EARLY_ALPHA).items():
            kinds = {doubt.kind for doubt in result.warnings}
            is_clear = result.verdict != "unclear" or kinds & {"limit", "endless_episodes", "one_scenario"}
            if name != self.baseline and (not is_clear or kinds & {"near_limit", "unsettled"}):
                return False
        return True

    def report(self, alpha: float, remark: str = "") -> Report:
        """:param alpha: The chance of any wrong verdict."""
        if not self.blocks:
            reason = self.shortfall or Doubt("The simulator failed in every scenario.", "failures")
            return no_report(self.names, self.baseline, self.goal, reason)
        blocks = self.blocks
        drifts: dict[str, list[Doubt]] = {name: [] for name in self.names}
        void = []
        # Long runs come in rounds of growing length, so a value that moves has not settled.
        rounds = [list(group) for _, group in itertools.groupby(blocks, lambda block: block.scenarios.warm_up)]
        if len(rounds) > 1 and len(rounds[-1]) < FEWEST_SCENARIOS:  # The time ran out in it.
            blocks = blocks[: -len(rounds.pop())]
        if len(rounds) > 1:
            shorter, longer = map(self._by_block, rounds[-2:])
            drifts = {name: list(_drift(shorter[name], longer[name])) for name in self.names}
            moving = [name for name in self.names if drifts[name] or drifts[self.baseline]]
            void = [name for name in moving if _gain_shrinks(shorter, longer, name, self.baseline)]
        replayed = self._by_recording(rounds[-1])
        if replayed or any(drifts.values()):
            blocks = rounds[-1]
        scores = replayed or self._by_block(blocks)
        n_units = len(scores[self.baseline].totals)
        alpha_each = alpha / max(len(self.names) - 1, 1)
        # The start of an episode says nothing of its end, and one scenario nothing of the spread.
        is_unbounded = (self.is_endless and self.shortfall) or (n_units == 1 and not replayed)
        findings = {}
        for name, score in scores.items():
            warnings = [*broken_limits(score.number, self.goal, alpha), *_cuts(score), *drifts[name]]
            ruled_out = list(VERDICTS) if name in void else []
            if self._fails_more(name) or (replayed and n_units == 1 and self.was_trained_on):
                ruled_out.append("better")
            reward = replace(score.reward, slack=np.inf) if is_unbounded else score.reward
            findings[name] = Finding(reward, warnings, list(_clipping(score)), score.numbers(), ruled_out)
        shared = list(self._doubts(scores, bool(replayed)))
        rows = judge(findings, self.baseline, shared, scores[self.baseline].count(STEPS), alpha_each)
        basis = f"on the same scenarios: {self._basis(blocks, n_units if replayed else None)}.\n{remark}".strip()
        return Report(
            rows, self.baseline, Heading(f"Reward per {self.goal.per}", basis, "steps", unit_of_limits(self.goal))
        )

    def _by_block(self, blocks: list[Block]) -> Scores:
        """With a row for each block."""
        totals = {name: np.array([block.scores[name].totals.sum(0) for block in blocks]) for name in self.names}
        return {name: Score(totals[name], blocks[0].scores[name].names, self.goal) for name in self.names}

    def _by_recording(self, blocks: list[Block]) -> Scores | None:
        """With a row for each distinct scenario, if the simulator replays them."""
        if blocks[-1].draws_in_steps:
            return None
        apart = [block for block in blocks if block.scenarios.number <= MOST_ROWS]
        totals = np.array([np.vstack([block.scores[name].totals for block in apart]) for name in self.names])
        labels = _recordings(totals, blocks[-1].draws_at_reset)
        if labels.max() + 1 > MOST_DISTINCT * len(labels):
            return None
        sums = np.zeros((len(totals), labels.max() + 1, totals.shape[2]))
        np.add.at(sums.swapaxes(0, 1), labels, totals.swapaxes(0, 1))
        info_names = blocks[0].scores[self.baseline].names
        return {name: Score(own, info_names, self.goal) for name, own in zip(self.names, sums, strict=True)}

    def _fails_more(self, name: str) -> bool:
        """A policy that breaks the simulator would gain by having those episodes left out."""
        own, base = self._failures[name], self._failures[self.baseline]
        return own > base and scipy.special.bdtr(base, own + base, 0.5) < 2 * ALPHA

    def _doubts(self, scores: Scores, is_replayed: bool) -> Iterator[Doubt]:
        """Those that hold for every policy."""
        n_units = len(scores[self.baseline].totals)
        if is_replayed and n_units == 1:
            yield Doubt(ONE_SCENARIO + LEARNT_BY_HEART if self.was_trained_on else ONE_SCENARIO, "one_scenario")
        elif is_replayed and n_units < FEWEST_SCENARIOS:
            yield Doubt(
                f"The simulator replays only {n_units} scenarios, too few for a verdict. Give it more data.", "replays"
            )
        elif n_units < FEWEST_SCENARIOS and not self.shortfall:
            yield Doubt(
                f"Only {counted(n_units, 'scenario')} could be run, too few for a verdict. Allow a larger budget.",
                "budget",
            )
        if self.shortfall and (self.is_endless or (n_units < FEWEST_SCENARIOS and not is_replayed)):
            yield self.shortfall
        if self._failures.total():
            counts = ", ".join(f"{self._failures[name]:,} under {name!r}" for name in self.names)
            remedy = "Each such run went on from a reset" if self.is_endless else "Those episodes are left out for all"
            yield Doubt(f"The simulator failed while it was scoring: {counts}. {remedy}.", "failures")
        if self.goal.per == STEP and any(score.count(TERMINATIONS) for score in scores.values()):
            yield Doubt(TERMINATING, "terminations")

    def _basis(self, blocks: list[Block], n_recordings: int | None) -> str:
        if n_recordings == 1:
            return "a single fixed one"
        if self.is_endless:
            longest = max(block.scenarios.length for block in blocks)
            basis = f"{len(blocks)} runs of up to {longest:,} steps, less the first fifth of each"
        else:
            basis = counted(sum(block.scores[self.baseline].count(EPISODES) for block in blocks), "episode")
        return f"{n_recordings:,} distinct ones, replayed in {basis}" if n_recordings else basis


def no_report(names: list[str], baseline: str, goal: Goal, reason: Doubt) -> Report:
    heading = Heading(f"Reward per {goal.per}", "could not be measured.", "steps")
    return Report(dict.fromkeys(names, unknown(reason)), baseline, heading)


def _recordings(totals: np.ndarray, draws_at_reset: bool) -> np.ndarray:
    """
    A label for each scenario, the same for replays. Equal rewards alone may be equal outcomes of fresh draws. They are
    replays if they come round in a cycle with nothing drawn, or are too detailed to be equal by chance.

    :param totals: ``[policy, scenario, column]``.
    """
    labels = np.unique(totals[:, :, CHECKSUM].T, axis=0, return_inverse=True)[1].ravel()
    places = np.arange(len(labels))
    if not draws_at_reset:
        text = labels.astype("<u4").tobytes()
        period = text.find(text[: 4 * -(-len(labels) // 2)], 4) // 4
        if period > 0 and np.array_equal(labels[period:], labels[:-period]):
            return places % period
    is_detailed = totals[:, :, CHANGES].max(axis=0) >= FEWEST_CHANGES
    return np.unique(np.where(is_detailed, labels, len(labels) + places), return_inverse=True)[1]


def _cuts(score: Score) -> Iterator[Doubt]:
    if score.goal.per == EPISODE and score.count(CUT):
        yield Doubt(
            f"{score.count(CUT):,} of its {score.count(EPISODES):,} episodes did not end and were cut off, so their "
            "returns are not known. Wrap the environment in a TimeLimit.",
            "endless_episodes",
        )


def _drift(shorter: Score, longer: Score) -> Iterator[Doubt]:
    if longer.reward.differs_from(shorter.reward, DRIFT_ALPHA):
        yield Doubt(
            f"Its value has not settled: it is {shorter.reward.value:.4g} in short runs, and {longer.reward.value:.4g} "
            "in longer ones. Its state may be running away. If not, allow more steps or seconds.",
            "unsettled",
        )


def _gain_shrinks(shorter: Scores, longer: Scores, name: str, baseline: str) -> bool:
    """A policy whose queue runs away is worse the longer it runs, and that verdict stands."""
    before, now = (one[name].reward.minus(one[baseline].reward) for one in (shorter, longer))
    return now.differs_from(before, DRIFT_ALPHA) and (now.value - before.value) * now.value < 0


def _clipping(score: Score) -> Iterator[str]:
    if score.count(CLIPPED):
        share = score.count(CLIPPED) / score.count(STEPS)
        yield f"{100 * share:.3g}% of its actions were outside the action space, and were clipped to it."
