"""Running several policies on the same scenarios until the budget is spent, and what their scores then show."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sb3_tdac.core.errors import Doubt, warn
from sb3_tdac.core.goal import EPISODE, STEP
from sb3_tdac.evaluation.report import Heading, Report, progress
from sb3_tdac.evaluation.runners import Runner
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.verdicts import ALPHA, VERDICTS, Finding, Row, blaming, broken_limits, judge
from sb3_tdac.kernels.scenarios import CLIPPED, CUT, EPISODES, STEPS, TERMINATIONS, Scenarios
from sb3_tdac.policies.players import Player

N_LONG_RUNS = 16  # in a round
WARM_UP = 5  # The first of this many parts of a long run is not counted.
LONG_EPISODE = 10_000  # steps; an episode may always last this long
TIMED = 0.01  # seconds
SHARES = 1 / 16, 3 / 16, 3 / 4  # of the budget, in each round
EARLY_ALPHA = ALPHA / 20  # the part of the chance of a wrong verdict that goes to stopping before the last round
FEWEST_TO_STOP = 30  # scenarios
DRIFT_ALPHA = 0.002  # the chance of calling a settled policy unsettled
TERMINATING = (
    "Episodes terminate, and the reward per step takes no account of how long they last. To compare whole episodes' "
    "returns, pass per='episode'."
)

Round = Mapping[str, Score]


class Horizon(NamedTuple):
    """
    :param is_endless: Whether the task is scored by long runs. If not, it is by whole episodes.
    :param longest: The steps after which an episode is cut off.
    """

    is_endless: bool
    longest: int

    def scenarios(self, key: int, n_steps: int, episode_length: float, n_runs: int = N_LONG_RUNS) -> Scenarios:
        """About this many steps, and the same scenarios for any policy."""
        if self.is_endless:
            length = max(n_steps // n_runs, 1)
            return Scenarios(key, n_runs, length, True, length // WARM_UP)
        return Scenarios(key, max(round(n_steps / episode_length), 2), self.longest, False)

    def first_steps(self, key: int, n_steps: int) -> Scenarios:
        """About this many steps for each policy, so one whose episodes are shorter has more of them."""
        return self.scenarios(key, n_steps, 1, N_LONG_RUNS // 4)._replace(enough=n_steps)


def find_horizon(runner: Runner, players: Iterable[Player], n_steps: int) -> Horizon:
    """:param n_steps: That each policy is to take in all."""
    longest = max(n_steps // N_LONG_RUNS, LONG_EPISODE)
    is_per_episode = runner.goal.per == EPISODE
    if runner.time_limit <= longest or (is_per_episode and runner.has_time_limit):
        return Horizon(False, runner.time_limit)
    probe = Scenarios(0, 1, longest if is_per_episode else min(n_steps, longest), False)
    if any(not runner.run(player, probe).count(CUT) for player in players):
        return Horizon(False, longest)
    if is_per_episode:
        raise ValueError(
            f"per is 'episode', but no episode ended in {longest:,} steps, so there is no return to compare. Use "
            "per='step', or wrap the environment in a TimeLimit."
        )
    return Horizon(True, longest)


def seconds_per_step(runner: Runner, player: Player) -> float:
    runner.run(player, Scenarios(0, 1, 1, True))  # It may load a kernel.
    n_steps = 8
    while True:
        began = time.perf_counter()
        runner.run(player, Scenarios(0, 1, n_steps, True))
        if (seconds := time.perf_counter() - began) > TIMED:
            return seconds / n_steps
        n_steps *= 3


def affordable(n_steps: int, seconds: float, per_step: float) -> int:
    """Halved until it fits, so that the machine's speed seldom changes a result."""
    return max(n_steps >> max(math.ceil(math.log2(n_steps * per_step / seconds)), 0), 1)


def new_key(generator: np.random.Generator) -> int:
    """Never the 0 of the probes."""
    return int(generator.integers(1, 2**63))


def compare_players(
    runner: Runner,
    players: Mapping[str, Player],
    baseline: str,
    horizon: Horizon,
    budget: int,
    generator: np.random.Generator,
    shown: bool = False,
    may_stop: bool = True,
) -> Report:
    rounds: list[Round] = []
    latest = _play(runner, players, horizon.first_steps(0, max(budget // 256, 1)))
    with progress(shown, budget, "Simulating", " steps") as bar:
        for share in SHARES:
            length = max(score.episode_length for score in latest.values())
            scenarios = horizon.scenarios(new_key(generator), round(share * budget), length)
            rounds.append(latest := _play(runner, players, scenarios))
            bar.update(round(share * budget))
            if may_stop and len(rounds) == 2 and (rows := _early_verdicts(rounds, baseline, horizon)):
                break
        else:
            rows = _judge(rounds, baseline, ALPHA - EARLY_ALPHA * may_stop, horizon)
    if any(doubt.kind == "terminations" for doubt in rows[baseline].result.warnings):
        warn(TERMINATING, "terminations")
    whole = Score.joined([one[baseline] for one in rounds])
    basis = f"{whole.count(EPISODES):,} episodes"
    if horizon.is_endless:
        basis = f"{len(whole.totals)} runs of up to {scenarios.length:,} steps, less the first fifth of each"
    ending = "\nIt stopped early, since the verdicts were clear." if len(rounds) < len(SHARES) else ""
    return Report(
        rows, baseline, Heading(f"Reward per {runner.goal.per}", f"on the same scenarios: {basis}.{ending}", "steps")
    )


def _play(runner: Runner, players: Mapping[str, Player], scenarios: Scenarios) -> Round:
    scores = {}
    for name, player in players.items():
        with blaming(name):
            scores[name] = runner.run(player, scenarios)
    return scores


def _early_verdicts(rounds: list[Round], baseline: str, horizon: Horizon) -> dict[str, Row] | None:
    rows = _judge(rounds, baseline, EARLY_ALPHA, horizon)
    others = [row for name, row in rows.items() if name != baseline]
    has_enough = sum(len(one[baseline].totals) for one in rounds) >= FEWEST_TO_STOP
    return rows if others and has_enough and all(map(_is_settled, others)) else None


def _is_settled(row: Row) -> bool:
    """Whether more scenarios would change nothing."""
    kinds = {doubt.kind for doubt in row.result.warnings}
    is_clear = row.result.verdict != "unclear" or bool(kinds & {"limit", "endless_episodes"})
    return is_clear and not kinds & {"near_limit", "unsettled"}


def _judge(rounds: list[Round], baseline: str, alpha: float, horizon: Horizon) -> dict[str, Row]:
    """:param rounds: Their scenarios are independent. Long runs grow longer, so a value that moves has not settled."""
    shorter, last = rounds[-2:]
    drifts = {name: list(_drift(shorter[name], last[name])) if horizon.is_endless else [] for name in last}
    used = [last] if any(drifts.values()) else rounds
    findings = {}
    shared = []
    for name in last:
        score = Score.joined([one[name] for one in used])
        warnings = [*broken_limits(score.number, score.goal, alpha), *_cuts(score), *drifts[name]]
        is_void = (drifts[name] or drifts[baseline]) and _gain_shrinks(shorter, last, name, baseline)
        findings[name] = Finding(
            score.reward, warnings, list(_clipping(score)), score.numbers(), VERDICTS if is_void else ()
        )
        if score.count(TERMINATIONS) and score.goal.per == STEP:
            shared = [Doubt(TERMINATING, "terminations")]
    return judge(findings, baseline, shared, score.count(STEPS), alpha / max(len(findings) - 1, 1))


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


def _gain_shrinks(shorter: Round, longer: Round, name: str, baseline: str) -> bool:
    """A policy whose queue runs away is worse the longer it runs, and that verdict stands."""
    before, now = (one[name].reward.minus(one[baseline].reward) for one in (shorter, longer))
    return now.differs_from(before, DRIFT_ALPHA) and (now.value - before.value) * now.value < 0


def _clipping(score: Score) -> Iterator[str]:
    if score.count(CLIPPED):
        share = score.count(CLIPPED) / score.count(STEPS)
        yield f"{100 * share:.3g}% of its actions were outside the action space, and were clipped to it."
