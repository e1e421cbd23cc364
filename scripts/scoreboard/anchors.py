"""A policy's outcome on a task, and the floor and the reference that turn it into a score."""

import json
import math
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from scripts.tasks import catalog
from scripts.tasks.catalog import TASKS, Task
from scripts.tasks.scoring import Outcome, Rule, Solver, play

PATH = Path(catalog.__file__).with_name("anchors.json")
LIMIT_SLACK = 1.05  # A limit is a mean, and most scores of it are sampled.


@cache
def _solver(name: str) -> Solver:
    return TASKS[name].solver()


@cache
def _test_envs(name: str) -> list[gym.Env]:
    task = TASKS[name]
    return [(task.make_test or task.make)() for _ in range(task.copies)]


def _simulate(task: Task, model: Any) -> Outcome:
    is_episodic = task.per == "episode" or task.by_episodes
    length = {"episodes" if is_episodic else "steps": task.length}
    return play(model, _test_envs(task.name), per=task.per, limited=task.limit[0], **length)


def evaluate(task: Task, model: Any) -> Outcome:
    return _solver(task.name).evaluate(model) if task.solver else _simulate(task, model)


def breaks_limit(task: Task, limited: float) -> bool:
    return limited > LIMIT_SLACK * task.limit[1]


@cache
def anchors() -> dict[str, dict[str, float]]:
    return json.loads(PATH.read_text())


def score(name: str, value: float) -> float:
    """0 at the floor or below it, and 1 at the reference."""
    floor, reference = anchors()[name]["floor"], anchors()[name]["reference"]
    return max((value - floor) / (reference - floor), 0.0)


def _at_random(space: spaces.Space) -> Callable[..., Any]:
    space.seed(0)
    return lambda seen, mask=None: space.sample() if mask is None else space.sample(np.int8(mask))


def _doing_nothing(space: spaces.Space) -> Callable[..., Any]:
    """The action 0, or the first that is allowed."""
    return lambda seen, mask=None: np.zeros(space.shape, space.dtype) if mask is None else mask.argmax()


def _floor(task: Task) -> float:
    """What needs no training: the better of acting at random and doing nothing, if it keeps the limit."""
    space = task.make().action_space
    # An exact solver takes only deterministic policies.
    outcomes = [
        _simulate(task, Rule(_at_random(space), takes_masks=True)),
        evaluate(task, Rule(_doing_nothing(space), takes_masks=True)),
    ]
    return max(-math.inf if breaks_limit(task, outcome.limited) else outcome.value for outcome in outcomes)


def _levels(task: Task) -> dict[str, float]:
    """``baseline`` is the first rule's value, where policies are simulated."""
    if task.solver:
        return {"floor": _floor(task), "reference": _solver(task.name).optimum()}
    if task.best_known is not None:
        return {"floor": _floor(task), "reference": task.best_known}
    values = [_simulate(task, Rule(rule)).value for rule in task.rules]
    return {"floor": _floor(task), "reference": max(values), "baseline": values[0]}


def measure(tasks: Iterable[Task]) -> None:
    for task in tasks:
        found = {name: float(f"{level:.7g}") for name, level in _levels(task).items()}
        print(task.name, found, flush=True)
        anchors()[task.name] = found
        lines = [f'  "{name}": {json.dumps(anchors()[name])}' for name in TASKS if name in anchors()]
        PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
