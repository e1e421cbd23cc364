"""``find_policy`` on a log: a search on a simulator of two thirds of its rows, and a verdict from the rest."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sb3_tdac.core.goal import Goal
from sb3_tdac.core.spaces import take
from sb3_tdac.evaluation.report import Heading, Report
from sb3_tdac.fitting import checks
from sb3_tdac.fitting.accuracy import Accuracy
from sb3_tdac.fitting.blueprint import Blueprint
from sb3_tdac.fitting.model import Model
from sb3_tdac.fitting.tape import Tape
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.search.aim import Aim
from sb3_tdac.search.found import Found, Source
from sb3_tdac.search.held_out import verdict
from sb3_tdac.search.judges import Judges
from sb3_tdac.search.picture import Visits
from sb3_tdac.search.search import IMITATING, search
from sb3_tdac.search.standby import Entrant, Standbys, copy_of
from sb3_tdac.search.table_policy import TablePolicy
from sb3_tdac.search.worker import Task
from sb3_tdac.stac import STAC
from sb3_tdac.stac.imitation import FEWEST_ROWS
from sb3_tdac.stac.ranges import note_only
from tdac_envs import fitted

N_MEMBERS, N_JUDGES = 4, 12
# Shares of the time: the most for each of the two fits, what the verdict takes, and the least for the search.
FITTING, JUDGING, SEARCHING = 0.12, 0.08, 0.3
MOST_NAMED = 20  # labels


def from_log(
    log: Transitions, goal: Goal, gamma: float | None, seconds: float, seed: int | None, n_workers: int, shown: bool
) -> Found:
    began, rng = time.perf_counter(), np.random.default_rng(seed)
    with threadpool_limits(1):
        tape = Tape(log, goal.names)
        aim = Aim.of(tape, goal, gamma)
        own, held = tape.split(np.flatnonzero(tape.usable), 3, rng)
        simulator = Model(tape, own, N_MEMBERS, FITTING * seconds, rng)
        judge = Model(tape, held, N_JUDGES, FITTING * seconds, rng, is_wary=True)
        doubts, blueprint = list(checks.doubts(simulator)), Blueprint.of(simulator)
        left = (1 - JUDGING) * seconds - (time.perf_counter() - began)
        doubts += Accuracy.of(simulator, blueprint, held).doubts()
    # The goal may lie among new readings, if they promise more than any logged step earned. The verdict will say so.
    switches = aim.switches() | {fitted.BOLD_ABOVE: tape.values(fitted.REWARD, own).max()}
    make_env = partial(blueprint.switched(switches).make, aim.training_steps(simulator))
    task = Task(make_env, aim.goal, None, _settings(simulator))
    run = partial(search, seed=seed, n_workers=n_workers, shown=shown, settings=task.settings)
    found = _best(task, simulator, run, max(left, SEARCHING * seconds), aim, rng)
    if aim.gamma:
        found.model.gamma = aim.gamma
    note_only(found.model, take(tape.history.steps.observations, tape.usable))
    source = _source(simulator, found.model)
    with threadpool_limits(1):
        # Where the log has no noise, the fine for a copy's slightest error would swamp its value.
        court = Blueprint.of(judge).switched({} if found.n_steps else {fitted.FINE: 0})
        judges = Judges(judge, court, found.model, aim, JUDGING * seconds * 0.6)
        report, how = verdict(judges, held, found.model, source.policy, doubts)
    note = f"The search used {len(own):,} rows. The verdict comes from {len(held):,} other rows, by {how}."
    return found.of_log(report, [note, *_meanings(tape)], source)


def _meanings(tape: Tape) -> list[str]:
    """The model and its exports work in numbers."""
    if (layout := tape.reading.layout) is None or not layout.action_labels:
        return []
    labels = ", ".join(map(repr, layout.action_labels[:MOST_NAMED])) + ", ..." * (
        len(layout.action_labels) > MOST_NAMED
    )
    return [f"The model's own actions count from 0 through {labels}."]


def _best(
    task: Task, simulator: Model, run: Callable[..., Found], seconds: float, aim: Aim, rng: np.random.Generator
) -> Found:
    """The best standby is the search's baseline, and stays if nothing beats it on the simulator."""
    if len(simulator.rows) >= FEWEST_ROWS and not any(map(checks.is_explored, simulator.clones)):
        note = "There was nothing to search with, so the model only copies the logged policy."
        copy = copy_of(task, simulator, rng)
        return Found(copy, Report({}, None, Heading("", "")), "", 0, [note], task, np.zeros((1, 2)), IMITATING)
    began, standbys = time.perf_counter(), Standbys(task, simulator, seconds, rng, may_copy=not aim.gamma)
    standby, left = standbys.best, max(seconds - (time.perf_counter() - began), SEARCHING * seconds)
    found = run(task.make_env, task.goal, standby and standby.model, left, hints=aim.hints(simulator))
    if standby is None or not standbys.winner([standby, Entrant(found.model)]).name:
        return found
    return found.with_model(standby.model, f"No run beat {standby.name}. That is the model.")


def _settings(simulator: Model) -> dict[str, Any]:
    """A policy for a table of many customers must be a function of one row."""
    tape, layout = simulator.tape, simulator.tape.reading.layout
    is_chained = tape.continues[simulator.rows].mean() > 0.7
    if simulator.history and is_chained and not (layout and layout.action_labels and tape.has_many_episodes):
        return {"history": simulator.history}
    return {"action_repeat": 1} if layout or tape.ended.all() else {}


def _source(simulator: Model, model: STAC) -> Source:
    tape, rows = simulator.tape, simulator.rows[:: len(simulator.rows) // 8000 + 1]
    reading = tape.reading
    seen, masks = reading.flat(tape.history.steps.observations), tape.history.steps.masks
    names = [column.name for column in reading.entries + tape.columns[tape.n_seen :]]
    policy = None
    if reading.layout and not model.history and model.action_repeat == 1:
        policy = TablePolicy(model, reading.layout, seen[rows], None if masks is None else masks[rows])
    return Source(policy, Visits(seen[rows], tape.now[rows, tape.n_seen :]), names)
