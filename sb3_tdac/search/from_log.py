"""``find_policy`` on a log: a search on a simulator of two thirds of its rows, and a verdict from the rest."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sb3_tdac.core.errors import check_range
from sb3_tdac.core.goal import EPISODE, STEP, Goal
from sb3_tdac.fitting import checks
from sb3_tdac.fitting.accuracy import Accuracy
from sb3_tdac.fitting.blueprint import Blueprint
from sb3_tdac.fitting.model import Model
from sb3_tdac.fitting.tape import Tape
from sb3_tdac.intervals.doubts import Doubt
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.search import held_out
from sb3_tdac.search.found import FOUND, Found, Source
from sb3_tdac.search.held_out import FEWEST_ROWS, Aim, Judges
from sb3_tdac.search.picture import Visits
from sb3_tdac.search.search import search

N_MEMBERS, N_JUDGES = 4, 10
# Shares of the time: the most for each of the two fits, what the verdict takes, and the least for the search.
FITTING, JUDGING, SEARCHING = 0.13, 0.08, 0.3
GAMMA = 0.99  # as in `evaluate_policies`
EPISODE_STEPS, LONG_RUN = 200, 1000  # of a task that never ends: in the search, and for the verdict


def from_log(
    log: Transitions, goal: Goal, gamma: float | None, seconds: float, seed: int | None, n_workers: int, shown: bool
) -> Found:
    if missing := [name for name in goal.names if name not in log.infos]:
        raise ValueError(
            f"The log has no number called {missing[0]!r}, which per or limits names. Give it that column, with "
            f"infos=, or use one of {list(log.infos)}."
        )
    began, rng = time.perf_counter(), np.random.default_rng(seed)
    with threadpool_limits(1):
        tape = Tape(log, goal.names)
        aim = _aim(tape, goal, gamma)
        own, held = tape.split(np.flatnonzero(tape.usable), 3, rng)
        simulator = Model(tape, own, N_MEMBERS, FITTING * seconds, rng)
        judge = Model(tape, held, N_JUDGES, FITTING * seconds, rng, is_wary=True)
        doubts = _size_doubts(len(held)) or list(checks.doubts(simulator))
        fitting = time.perf_counter() - began
        blueprint, settings = Blueprint.of(simulator), _settings(simulator)
        doubts += Accuracy.of(simulator, blueprint, held).doubts()
    horizon = aim.horizon if tape.has_many_episodes or aim.gamma else max(EPISODE_STEPS, 10 * simulator.history)
    make_env = partial(blueprint.switched(aim.switches()).make, min(horizon, aim.horizon))
    left = max((1 - JUDGING) * seconds - fitting, SEARCHING * seconds)
    found = search(make_env, aim.goal, None, left, seed, n_workers, shown, settings)
    if aim.gamma is not None and not tape.ended.all():
        found.model.gamma = aim.gamma
    with threadpool_limits(1):
        judges = Judges(judge, Blueprint.of(judge), found.model, aim, JUDGING * seconds * 0.7)
        report = judges.report(doubts)
        may_ask = all(doubt.kind == "poor_fit" for doubt in doubts) and judges.beats_steady()
        direct = held_out.by_rows(tape, held, found.model, aim, int(rng.integers(2**31))) if may_ask else None
    how = "evaluate_policies" if direct else "simulators that were fitted apart, whose disagreement is in the interval"
    notes = [
        f"The policy was trained on a simulator fitted to {len(simulator.rows):,} rows. The verdict comes from "
        f"{len(held):,} other rows, by {how}."
    ]
    return found.of_log(direct or report, notes, _source(tape, own), time.perf_counter() - began)


def _aim(tape: Tape, goal: Goal, gamma: float | None) -> Aim:
    steps = tape.history.steps
    longest = int(np.bincount(steps.starts.cumsum()).max())
    is_timed = tape.has_many_episodes and longest > 1 and bool((~steps.terminations[np.roll(steps.starts, -1)]).any())
    horizon = longest if is_timed else max(LONG_RUN, 4 * longest * bool(tape.ended.any()))
    if gamma is not None and goal != Goal():
        raise ValueError("gamma was given with per or limits, which have no discount. Leave out one or the other.")
    if gamma is not None and check_range("gamma", gamma, 0, 1) == 1 and not tape.ended.any():
        raise ValueError("gamma is 1 and no episode terminates, so returns are endless. Leave out gamma.")
    if goal.per == EPISODE and not (is_timed or tape.ended.any()):
        raise ValueError("per is 'episode', but the log has too few episodes to show how they end. Use per='step'.")
    if goal != Goal() or (gamma is None and not tape.ended.any()):
        return Aim(goal, None, horizon, f"Reward per {goal.per}")
    if tape.ended.all():
        return Aim(Goal(EPISODE), 0.0, 1, "Reward per decision")
    gamma = GAMMA if gamma is None else float(gamma)
    horizon = round(10 / (1 - gamma)) if gamma < 1 else max(LONG_RUN, 10 * longest)
    return Aim(Goal(EPISODE), gamma, horizon, f"Discounted value (gamma {gamma:g})")


def _size_doubts(n_held: int) -> list[Doubt]:
    text = f"Only {n_held} rows could be held out, too few to judge by. Log at least {10 * FEWEST_ROWS:,} steps in all."
    return [Doubt(text, "few_rows")] * (n_held < FEWEST_ROWS)


def _settings(simulator: Model) -> dict[str, Any]:
    """A policy for a table of many customers must be a function of one row."""
    tape = simulator.tape
    layout = tape.reading.layout
    if simulator.history and not (layout and layout.action_labels and tape.has_many_episodes):
        return {"history": simulator.history}
    return {"action_repeat": 1} if layout or tape.ended.all() else {}


def _source(tape: Tape, rows: np.ndarray) -> Source:
    reading, rows = tape.reading, rows[:: len(rows) // 8000 + 1]
    visits = Visits(reading.flat(tape.history.steps.observations)[rows], tape.now[rows, tape.n_seen :])
    return Source(reading.layout, visits, [column.name for column in reading.entries + tape.columns[tape.n_seen :]])
