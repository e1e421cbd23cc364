"""``simulate_policies``."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from sb3_tdac.core.errors import check_count, check_flag, check_range, warn
from sb3_tdac.core.goal import STEP, Goal
from sb3_tdac.evaluation.evaluate import blaming
from sb3_tdac.evaluation.judging import TERMINATING, Round, is_settled, judge_rounds
from sb3_tdac.evaluation.players import Player, as_player
from sb3_tdac.evaluation.progress import progress
from sb3_tdac.evaluation.report import Heading, Report
from sb3_tdac.evaluation.schedule import Shape, affordable, find_shape, new_key, seconds_per_step
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.verdicts import MISS, Row
from sb3_tdac.evaluation.world import Maker, World, make
from sb3_tdac.kernels.futures import EPISODES, STEPS
from sb3_tdac.stac import STAC

COMPILED_STEPS, PYTHON_STEPS = 4_000_000, 250_000
SHARES = 1 / 16, 3 / 16, 3 / 4  # of the budget, in each round
EARLY_MISS = MISS / 20  # the part of the chance of a wrong verdict that goes to stopping before the last round
FEWEST_FUTURES = 30  # on which to stop before it


def simulate_policies(
    make_env: Maker,
    policies: Mapping[str, Any],
    *,
    baseline: str | None = None,
    per: str | None = None,
    limits: dict[str, float] | None = None,
    seed: int | None = 0,
    n_steps: int | None = None,
    seconds: float = 60,
    progress_bar: bool = True,
) -> Report:
    """
    Run each policy on the same random futures, and say whether it is better than the baseline.

    It stops after a quarter of its budget if the verdicts are very clear by then.

    :param make_env: An id, or a function that makes one environment.
    :param policies: By name: trained models, which take their deterministic actions, or functions from one observation
        to one action. A function with a parameter ``action_masks`` gets the environment's.
    :param baseline: The name of the policy that gains are measured against; by default the first.
    :param per: What reward is counted per: ``"step"``, ``"episode"``, or the name of a duration in ``info``. By default
        it is that of the STAC models among the policies, or else ``"step"``.
    :param limits: For names in ``info``, the most that each may average per the same unit. A policy that may break one
        is never ``"better"``. By default they are those of the STAC models.
    :param seed: Seeds the futures.
    :param n_steps: The budget of each policy: 4 million if all run in the compiled loop, and otherwise 250,000.
    :param seconds: The budget is halved until it fits into about this time.
    :param progress_bar: Whether a long call shows one, in a terminal or a notebook.
    :return: The same kind of report as :func:`evaluate_policies` gives, with the means of the numbers in ``info``.
    """
    baseline = _checked_baseline(policies, baseline)
    goal, generator = _goal(policies, per, limits), np.random.default_rng(checked_seed(seed))
    most = None if n_steps is None else check_count("n_steps", n_steps)
    seconds, shown = check_seconds(seconds), check_flag("progress_bar", progress_bar)
    with closing(make(make_env)) as env:
        world, players, per_step = World(env, goal), {}, 0.0
        for name, policy in policies.items():
            with blaming(name):
                players[name] = as_player(policy, world)
                per_step += seconds_per_step(world, players[name])
        is_compiled = all(player.chooser is not None for player in players.values())
        budget = affordable(most or (COMPILED_STEPS if is_compiled else PYTHON_STEPS), seconds, per_step)
        shape = find_shape(world, players.values(), budget)
        return compare_players(world, players, baseline, shape, budget, generator, shown)


def compare_players(
    world: World,
    players: Mapping[str, Player],
    baseline: str,
    shape: Shape,
    budget: int,
    generator: np.random.Generator,
    shown: bool = False,
    may_stop: bool = True,
) -> Report:
    rounds: list[Round] = []
    with progress(shown, budget * len(players), "Simulating", " steps") as bar:
        for share in SHARES:
            futures, scores = shape.futures(new_key(generator), round(share * budget), 1), {}
            if not shape.is_endless:
                length = _episode_length(rounds or [_pilot(world, players, shape, budget)])
                futures = shape.futures(futures.key, round(share * budget), length)
            for name, player in players.items():
                with blaming(name):
                    scores[name] = Score(world.run(player, futures), world.names, world.goal)
                bar.update(round(share * budget))
            rounds.append(scores)
            if may_stop and len(rounds) == 2 and (rows := _early_verdicts(rounds, baseline, shape)):
                break
        else:
            rows = judge_rounds(rounds, baseline, MISS - EARLY_MISS * may_stop, shape.is_endless)
    if any(doubt.kind == "terminations" for doubt in rows[baseline].result.warnings):
        warn(TERMINATING, "terminations")
    return Report(rows, baseline, _heading(world, rounds, baseline, futures.length if shape.is_endless else 0))


def _pilot(world: World, players: Mapping[str, Player], shape: Shape, budget: int) -> Round:
    """To learn how long episodes are. Its futures are not those of any round."""
    scores, futures = {}, shape.first_steps(0, budget // 256)
    for name, player in players.items():
        with blaming(name):
            scores[name] = Score(world.run(player, futures), world.names, world.goal)
    return scores


def _episode_length(rounds: list[Round]) -> float:
    """The mean under the policy whose episodes are longest."""
    sums = [sum(one[name].totals.sum(0) for one in rounds) for name in rounds[0]]
    return max(totals[STEPS] / totals[EPISODES] for totals in sums)  # type: ignore[index]


def _early_verdicts(rounds: list[Round], baseline: str, shape: Shape) -> dict[str, Row] | None:
    rows = judge_rounds(rounds, baseline, EARLY_MISS, shape.is_endless)
    others = [row for name, row in rows.items() if name != baseline]
    has_enough = sum(len(one[baseline].totals) for one in rounds) >= FEWEST_FUTURES
    return rows if others and has_enough and all(map(is_settled, others)) else None


def _heading(world: World, rounds: list[Round], baseline: str, run_length: int) -> Heading:
    n_episodes, n_runs = (sum(count(one[baseline]) for one in rounds) for count in (_n_episodes, _n_rows))
    futures = (
        f"{n_runs} runs of up to {run_length:,} steps, less the first fifth of each"
        if run_length
        else f"{n_episodes:,} episodes"
    )
    ending = "\nIt stopped early, since the verdicts were clear." * (len(rounds) < len(SHARES))
    return Heading(f"Reward per {world.goal.per}", f"on the same random futures: {futures}.{ending}", "steps")


def _n_episodes(score: Score) -> int:
    return score.count(EPISODES)


def _n_rows(score: Score) -> int:
    return len(score.totals)


def checked_seed(seed: int | None) -> int | None:
    return None if seed is None else check_count("seed", seed, low=0)


def check_seconds(seconds: float) -> float:
    if not check_range("seconds", seconds):
        raise ValueError("seconds is 0, which leaves no time to run anything. Use a positive number.")
    return float(seconds)


def _checked_baseline(policies: Mapping[str, Any], baseline: str | None) -> str:
    if not isinstance(policies, Mapping):
        raise TypeError(f"policies is a {type(policies).__name__}. Name them in a dict, such as {{'today': rule}}.")
    if not policies:
        raise ValueError("policies is empty, so there is nothing to simulate. Give at least one.")
    if baseline is not None and baseline not in list(policies):
        raise ValueError(f"baseline is {baseline!r:.80}, which names no policy. Use one of {list(policies)}.")
    return next(iter(policies)) if baseline is None else baseline


def _goal(policies: Mapping[str, Any], per: str | None, limits: Any) -> Goal:
    """A limit is per the model's own unit, so it holds only under that."""
    models = [policy for policy in policies.values() if isinstance(policy, STAC)]
    if per is None:
        if len(units := {model.per for model in models}) > 1:
            raise ValueError(f"The models were trained per {sorted(units)}, so they share no measure. Pass per.")
        per = next(iter(units), STEP)
    if limits is None:
        own = [model.limits for model in models if model.limits and model.per == per]
        if any(one != own[0] for one in own):
            raise ValueError(f"The models have different limits, {own}. Pass those to judge all by, or limits={{}}.")
        limits = next(iter(own), None)
    return Goal.checked(per, limits)
