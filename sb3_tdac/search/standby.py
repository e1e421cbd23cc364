"""Simple policies that a search on a fitted simulator has to beat, and that are its result if it does not."""

import io
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sb3_tdac.evaluation.players import as_player
from sb3_tdac.evaluation.schedule import new_key, seconds_per_step
from sb3_tdac.evaluation.world import World, make
from sb3_tdac.fitting.model import Model
from sb3_tdac.search import linear
from sb3_tdac.search.search import IMITATING, as_a_guest
from sb3_tdac.search.worker import Task
from sb3_tdac.stac import STAC, lessons
from sb3_tdac.stac.imitation import FEWEST_ROWS

RANDOM = 0.85  # of an action's spread; a logged policy whose clone misses more is not worth copying
MOST_COPIED, STRETCH, ROWS_PER_SECOND = 20_000, 100, 60  # rows
TUNING, CHOOSING = 0.2, 0.01  # shares of the time: for the linear controller, and to score a policy
COPY = "a copy of the logged policy without its noise"
LINEAR = "a linear controller, whose gains were fitted to the logged actions and then tuned on the simulator"


class Entrant(NamedTuple):
    """:param name: Empty for the winner of STAC's runs."""

    model: STAC
    name: str = ""


class Standbys:
    """:ivar best: ``None`` if the task has no use for any."""

    def __init__(self, task: Task, simulator: Model, seconds: float, rng: np.random.Generator, may_copy: bool) -> None:
        self.world, self.seconds, self.rng = World(make(task.make_env), task.goal), seconds, rng
        entrants, env, can_copy = [], self.world.env, len(simulator.rows) >= FEWEST_ROWS
        if can_copy and linear.can_be_linear(env.observation_space, env.action_space, task.settings.get("history", 0)):
            entrants.append(Entrant(self._linear(task, simulator), LINEAR))
        is_rule = min(clone.error for clone in simulator.clones) < RANDOM and not task.goal.limits
        if can_copy and may_copy and is_rule and seconds > 5 * IMITATING:
            entrants.append(Entrant(copy_of(task, simulator, rng), COPY))
        self.best = self.winner(entrants) if entrants else None

    def winner(self, entrants: list[Entrant]) -> Entrant:
        """Of equals, the first."""
        if len(entrants) == 1:
            return entrants[0]
        players, key = [as_player(one.model, self.world) for one in entrants], new_key(self.rng)
        n_steps = max(int(CHOOSING * self.seconds / seconds_per_step(self.world, players[-1])), linear.LAST_TRIAL)
        ranks = [linear.standing(self.world, player, key, n_steps) for player in players]
        return entrants[ranks.index(max(ranks))]

    def _linear(self, task: Task, simulator: Model) -> STAC:
        """Imitating gives it a critic and a narrow spread, so that it can go on learning as any model can."""
        n_rows = int(ROWS_PER_SECOND * self.seconds) + 5 * STRETCH
        model = copy_of(task, simulator, self.rng, min(n_rows, MOST_COPIED), policy_kwargs=linear.ARCHITECTURE)
        log = simulator.tape.part(_spread(simulator.rows, MOST_COPIED))
        logged = lessons.read(log, model.observation_space, model.action_space, task.goal)
        with as_a_guest():
            return linear.tune(model, logged, self.world, TUNING * self.seconds, self.rng)


def copy_of(task: Task, simulator: Model, rng: np.random.Generator, n_rows: int = MOST_COPIED, **settings: Any) -> STAC:
    leg, teacher = task.default(), simulator.tape.part(_spread(simulator.rows, n_rows))
    leg = replace(leg, seed=int(rng.integers(2**20)), settings=leg.settings | settings)
    with as_a_guest(), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        return leg.begin(None, make(task.make_env), None).imitate(teacher)


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    """Stretches from all over the log."""
    return rows[np.arange(len(rows)) // STRETCH % -(-len(rows) // most) == 0]
