"""``find_policy`` on a log: a search on a simulator of two thirds of its rows, and a verdict from the rest."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sb3_tdac.core.errors import Doubt, quiet
from sb3_tdac.core.goal import STEP, Goal
from sb3_tdac.core.spaces import take
from sb3_tdac.evaluation.evaluate import evaluate_policies
from sb3_tdac.evaluation.report import Heading, Report
from sb3_tdac.evaluation.runners import Budget
from sb3_tdac.fitting import checks
from sb3_tdac.fitting.blueprint import Blueprint
from sb3_tdac.fitting.checks import Accuracy
from sb3_tdac.fitting.dataset import Dataset
from sb3_tdac.fitting.dynamics import Dynamics
from sb3_tdac.fitting.free_run import fit_dynamics
from sb3_tdac.learning.cloning import FEWEST_ROWS
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.policy import FixedPolicy
from sb3_tdac.search.baselines import Entrant, SimplePolicies, copy_of
from sb3_tdac.search.found import Found, LogSummary, TablePolicy
from sb3_tdac.search.judges import Aim, Judges
from sb3_tdac.search.picture import FOUND, Visits
from sb3_tdac.search.recipes import Model, SearchTask
from sb3_tdac.search.search import search
from sb3_tdac.stac import STAC
from tdac_envs import fitted

N_MEMBERS, N_JUDGES = 4, 12
# Shares of the time: the most for each of the two fits, what the verdict takes, and the least for the search.
FITTING, JUDGING, SEARCHING = 0.12, 0.08, 0.3
MOST_NAMED = 20  # labels

FEWEST_HELD_OUT, MOST_HELD_OUT = 100, 40_000  # rows
LONG = 1000  # held-out rows of one history, whose stretches are then long enough for evaluate_policies
BY_ROWS = "evaluate_policies"
BY_SIMULATORS = "simulators that were fitted apart, whose disagreement is in the interval"
ABOUT_SIMULATORS = "poor_fit", "memory"  # doubts that the rows themselves may overcome


def from_log(
    log: Transitions, goal: Goal, gamma: float | None, seconds: float, seed: int | None, n_workers: int, shown: bool
) -> Found:
    began = time.perf_counter()
    rng = np.random.default_rng(seed)
    with threadpool_limits(1):
        data = Dataset(log, goal.names)
        aim = Aim.of(data, goal, gamma)
        own, held = data.split(np.flatnonzero(data.usable), 3, rng)
        simulator = fit_dynamics(data, own, N_MEMBERS, FITTING * seconds, rng)
        judge = fit_dynamics(data, held, N_JUDGES, FITTING * seconds, rng, is_wary=True)
        doubts = list(checks.doubts(simulator))
        blueprint = Blueprint(simulator)
        left = (1 - JUDGING) * seconds - (time.perf_counter() - began)
        doubts += Accuracy.of(simulator, held).doubts()
    # The goal may lie among new readings, if they promise more than any logged step earned. The verdict will say so.
    switches = aim.switches() | {fitted.BOLD_ABOVE: data.values(fitted.REWARD, own).max()}
    make_env = partial(blueprint.switched(switches).make, aim.training_steps(simulator))
    task = SearchTask(make_env, aim.goal, None, _settings(simulator))
    run = partial(search, seed=seed, n_cores=n_workers, shown=shown)
    found = _best(task, simulator, run, max(left, SEARCHING * seconds), aim, rng)
    if aim.gamma:
        found.model.gamma = aim.gamma
    found.model.describe_task(take(data.steps.observations, data.usable), _names(data))
    source = _source(simulator, found.model)
    with threadpool_limits(1):
        # Where the log has no noise, the fine for a copy's slightest error would swamp its value.
        judging = Blueprint(judge).switched({} if found.n_steps else {fitted.PENALTY: 0})
        judges = Judges(judge, judging, found.model, aim, JUDGING * seconds * 0.6)
        report, how = _verdict(judges, held, found.model, source.policy, doubts)
    note = f"The search used {len(own):,} rows. The verdict comes from {len(held):,} other rows, by {how}."
    return found.of_log(report, [note, *_meanings(data)], source)


def _names(data: Dataset) -> dict[str, list]:
    """For an exported file."""
    if (layout := data.layout) is None:
        return {}
    return {"observation": layout.entry_names, "action": layout.action_names, "labels": layout.action_labels}


def _meanings(data: Dataset) -> list[str]:
    """The model and its exports work in numbers."""
    if (layout := data.layout) is None or not layout.action_labels:
        return []
    labels = ", ".join(map(repr, layout.action_labels[:MOST_NAMED]))
    if len(layout.action_labels) > MOST_NAMED:
        labels += ", ..."
    return [f"The model's own actions count from 0 through {labels}."]


def _best(
    task: SearchTask, simulator: Dynamics, run: Callable[..., Found], seconds: float, aim: Aim, rng: np.random.Generator
) -> Found:
    """The best fallback is the search's baseline, and stays if nothing beats it on the simulator."""
    if len(simulator.rows) >= FEWEST_ROWS and not any(map(checks.is_explored, simulator.clones)):
        note = "There was nothing to search with, so the model only copies the logged policy."
        copy = copy_of(task, simulator, rng)
        return Found(copy, Report({}, None, Heading("", "")), "", 0, [note], task, np.zeros((1, 2)))
    began = time.perf_counter()
    simple = SimplePolicies(task, simulator, seconds, rng, may_copy=not aim.gamma)
    fallback = simple.best
    left = max(seconds - (time.perf_counter() - began), SEARCHING * seconds)
    recipes = [task.recipe(STAC, **hint) for hint in ({}, *aim.hints(simulator))]
    with quiet():  # Its verdict on the simulator is not the one that counts.
        found = run(task._replace(baseline=fallback and fallback.model), Budget(left), recipes=recipes)
    if fallback is None or not simple.winner([fallback, Entrant(found.model)]).name:
        return found
    return found.with_model(fallback.model, f"No run beat {fallback.name}. That is the model.")


def _settings(simulator: Dynamics) -> dict[str, Any]:
    """A policy for a table of many customers must be a function of one row."""
    data = simulator.data
    layout = simulator.data.layout
    is_chained = data.continues[simulator.rows].mean() > 0.7
    if simulator.history and is_chained and not (layout and layout.action_labels and data.has_many_episodes):
        return {"history": simulator.history}
    return {"action_repeat": 1} if layout or data.ended.all() else {}


def _source(simulator: Dynamics, model: Model) -> LogSummary:
    data = simulator.data
    rows = simulator.rows[:: len(simulator.rows) // 8000 + 1]
    seen = data.flat(data.steps.observations)
    masks = data.steps.masks
    names = [column.name for column in data.entries + data.variables[data.n_seen :]]
    policy = None
    if data.layout and not model.history and model.action_repeat == 1:
        policy = TablePolicy(model, data.layout, seen[rows], None if masks is None else masks[rows])
    choices = data.layout.action_labels if data.layout else None
    return LogSummary(policy, Visits(seen[rows], data.now[rows, data.n_seen :]), names, choices or None)


def _verdict(
    judges: Judges, held: np.ndarray, model: Model, table_policy: Any, doubts: list[Doubt]
) -> tuple[Report, str]:
    """
    The rows speak if they have no warning. The simulators do if there is one, or if a single history is too short for
    a verdict and does not contradict them.
    """
    if len(held) < FEWEST_HELD_OUT:
        text = (
            f"Only {len(held)} rows could be held out, too few to judge by. Log {10 * FEWEST_HELD_OUT:,} steps or more."
        )
        doubts = [Doubt(text, "few_rows"), *(doubt for doubt in doubts if doubt.kind == "no_exploration")]
    is_long = judges.simulator.data.has_many_episodes or len(held) >= LONG
    may_ask = is_long and all(doubt.kind in ABOUT_SIMULATORS for doubt in doubts)
    direct = _by_rows(judges, held[:MOST_HELD_OUT], model, table_policy) if may_ask else None
    if direct is None:
        return judges.report(doubts), BY_SIMULATORS
    result = direct[FOUND]
    report = judges.report([*doubts, *(doubt for doubt in result.warnings if doubt.kind == "propensities")])
    low, high = result.gain_interval
    is_short = result.verdict == "unclear" and not judges.simulator.data.has_many_episodes
    if result.warnings or (is_short and low <= report[FOUND].gain <= high):
        return report, BY_SIMULATORS
    if result.verdict == "better" and not judges.beats_steady():
        return report, BY_SIMULATORS
    return direct, BY_ROWS


def _by_rows(judges: Judges, held: np.ndarray, model: Model, table_policy: Any) -> Report | None:
    """``None`` for a task or a policy that :func:`evaluate_policies` does not take."""
    aim = judges.aim
    part = judges.simulator.data.part(held)
    is_plain = not aim.goal.names and (aim.gamma is not None or aim.goal.per == STEP)
    if model.history or model.action_repeat > 1 or not is_plain or (aim.gamma == 1 and not part.terminations.any()):
        return None
    metric: dict[str, Any] = {"metric": "reward_per_step"} if aim.gamma is None else {"gamma": aim.gamma}
    policy = table_policy if table_policy and part.action_masks is None else FixedPolicy(model, deterministic=True)
    seed = int(judges.simulator.rng.integers(2**31))
    return evaluate_policies(part, {FOUND: policy}, **metric, seed=seed, progress_bar=False)
