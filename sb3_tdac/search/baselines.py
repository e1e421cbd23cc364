"""Simple policies that a search has to beat: the best constant action, a linear controller, and a copy of a log's."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from cmaes import SepCMA
from gymnasium import spaces

from sb3_tdac.core.errors import quiet
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import ActionRows
from sb3_tdac.evaluation.comparing import new_key, seconds_per_step
from sb3_tdac.evaluation.runners import Budget, EnvRunner, OutOfBudget, make
from sb3_tdac.fitting.dynamics import Dynamics
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.learning.cloning import FEWEST_ROWS, read_lessons
from sb3_tdac.policies.players import Constant, Player
from sb3_tdac.search.heat import RACE_ALPHA
from sb3_tdac.search.recipes import Model, SearchTask
from sb3_tdac.search.workers import as_a_guest
from sb3_tdac.stac import STAC
from tdac_envs.stdlib import ignoring_warnings

FEWEST_CONSTANTS = 4  # that are tried however long that takes
MOST_LISTED = 32  # values of a component that are all tried
SHARES = 0, 0.5, 1, 0.25, 0.75, 0.125, 1 / 32, 1 / 128  # of the range; a generous bound hides the small amounts
N_HALVINGS = 10

ARCHITECTURE = {"net_arch": {"pi": [], "vf": [64, 64]}, "gate": False}
MOST_WEIGHTS = 1000
FIRST_STEP = 0.2  # of what the linear fit leaves of the logged actions, which is mostly their noise
CANDIDATE_STEPS = 1500
MOST_GENERATIONS = 400
N_PARTS = 5  # of the tuning, each of whose means is a finalist
FINALIST_STEPS = 20 * CANDIDATE_STEPS

IMITATING = 3.0  # about the seconds that it takes
RANDOM = 0.85  # of an action's spread; a logged policy whose clone misses more is not worth copying
MOST_COPIED, STRETCH, ROWS_PER_SECOND = 20_000, 100, 60  # rows
TUNING, CHOOSING = 0.2, 0.01  # shares of the time: for the linear controller, and to score a policy
COPY = "a copy of the logged policy without its noise"
LINEAR = "a linear controller, whose gains were fitted to the logged actions and then tuned on the simulator"


class ConstantSearch:
    """
    Finds the best action that is the same in every state. First all components move together, and then
    one at a time.

    :ivar best: The action, as a row.
    """

    def __init__(self, runner: EnvRunner, scenarios: Scenarios, enough: Budget) -> None:
        self.runner = runner
        self.scenarios = scenarios
        head = runner.head
        self._low = head["low"]
        self._high = head["high"]
        self._is_whole = (head["is_whole"] + head["n_values"]) > 0
        self._ranks: dict[tuple[float, ...], tuple[float, ...]] = {}
        self._errors: list[Exception] = []
        self._n_scored = 0
        for row in self._candidates():
            self._try(row)
            is_spent = enough.seconds_left < 0 or runner.budget.n_spent > enough.n_steps
            if is_spent and len(self._ranks) >= FEWEST_CONSTANTS:
                break
        if len(self._errors) == len(self._ranks):
            raise self._errors[0]

    @property
    def best(self) -> np.ndarray:
        return np.array(max(self._ranks, key=self._ranks.__getitem__))

    def describe(self) -> str:
        action = _plain(ActionRows(self.runner.env.action_space).actions(self.best[None])[0])
        note = f"The baseline is the constant action {action}, the best of {self._n_scored} that were tried."
        if self.runner.has_masks:
            note += " Where the mask forbids it, the nearest allowed action is taken."
        return note

    def _try(self, row: np.ndarray) -> None:
        rounded = [float(f"{value:.3g}") for value in row]
        row = np.where(self._is_whole, np.rint(row), rounded).clip(self._low, self._high)
        if (key := tuple(row.tolist())) not in self._ranks:
            try:
                self._ranks[key] = self.runner.run(self.runner.player(Constant(row)), self.scenarios).rank()
                self._n_scored += 1
            except OutOfBudget:
                self._ranks[key] = (-np.inf,)
            except Exception as error:  # An extreme action may break the user's simulator.
                self._ranks[key] = (-np.inf,)
                self._errors.append(error)

    def _candidates(self) -> Iterator[np.ndarray]:
        span = self._high - self._low
        axes = np.eye(len(self._low))
        yield 0 * span
        yield from (self._low + share * span for share in SHARES)
        for halving in range(2, 2 + N_HALVINGS):
            for axis, size, is_whole in zip(axes, span, self._is_whole, strict=True):
                if is_whole and size < MOST_LISTED:
                    start = self.best
                    yield from (start + axis * move for move in sorted(range(-int(size), int(size) + 1), key=abs))
                else:
                    yield from (self.best + sign * axis * max(size / 2**halving, is_whole) for sign in (1, -1))


def _plain(action: Any) -> Any:
    """An action as Python's own numbers, which print as code."""
    if isinstance(action, dict):
        return {key: _plain(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(map(_plain, action))
    numbers = np.asarray(action)
    return (numbers.astype(str).astype(float) if numbers.dtype.kind == "f" else numbers).tolist()


def can_be_linear(seen: spaces.Space, chosen: spaces.Space, history: int) -> bool:
    n_seen = spaces.flatdim(seen)
    n_chosen = spaces.flatdim(chosen)
    return isinstance(chosen, spaces.Box) and (1 + n_seen + history * (n_seen + n_chosen)) * n_chosen <= MOST_WEIGHTS


def standing(runner: EnvRunner, player: Player, key: int, n_steps: int) -> tuple[float, ...]:
    """Larger is better. One ``key`` gives all players the same scenarios."""
    return runner.run(player, Scenarios(key, n_steps, runner.time_limit, False, enough=n_steps)).rank(RACE_ALPHA)


def tune(model: STAC, logged: Steps, runner: EnvRunner, seconds: float, rng: np.random.Generator) -> STAC:
    """
    Tune a linear controller by CMA-ES.

    A regulator's error is often tiny beside the range of its readings. STAC's exploring then drowns what a better gain
    would earn, and its networks do not hold so fine a difference. Whole runs on the same scenarios show it.

    :param model: Its actor has no hidden layer, and its statistics are set.
    """
    gains = _Gains(model, logged, runner)
    size = max(gains.size, 2)  # the least that the library takes
    strategy = SepCMA(np.zeros(size), FIRST_STEP / np.sqrt(gains.n_inputs), seed=int(rng.integers(2**31)))
    path = [np.zeros(size)]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end and len(path) < MOST_GENERATIONS and not strategy.should_stop():
        moves = gains.best_first(
            [strategy.ask() for _ in range(strategy.population_size)], new_key(rng), CANDIDATE_STEPS
        )
        strategy.tell([(move, place) for place, move in enumerate(moves)])
        path.append(strategy.mean.copy())
    means = [part.mean(0) for part in np.array_split(np.array(path), min(N_PARTS, len(path)))]
    gains.set(gains.best_first([path[0], *means], new_key(rng), FINALIST_STEPS)[0])
    return model


class _Gains:
    """
    The weights of the actor's means, as a *move* from the least-squares fit to the logged actions. Neighbouring
    readings and actions are nearly equal, so moves are measured on inputs that have been made uncorrelated.
    """

    def __init__(self, model: STAC, logged: Steps, runner: EnvRunner) -> None:
        self.runner = runner
        self.player = runner.player(model)
        inputs = _inputs(model, logged)
        actions = ActionRows(model.action_space).rows(logged.actions)
        places = np.arange(len(actions))
        ages = places - np.maximum.accumulate(places * logged.starts)
        has_past = ages >= min(model.history, np.median(ages))
        inputs = inputs[has_past]
        actions = actions[has_past]
        self._basis = _whitening(inputs)
        white = np.column_stack([inputs, np.ones(len(inputs))]) @ self._basis
        head = runner.head
        targets = (actions - head["centre"]) / head["radius"]
        is_free = (head["low"] < actions) & (actions < head["high"])
        fits = [_fit(white, *column) for column in zip(targets.T, is_free.T, strict=True)]
        self._start, self._units = map(np.array, zip(*fits, strict=True))
        self.n_inputs = white.shape[1]
        self.size = self._start.size
        layer: Any = model.policy.actor.layers[-1]
        self._weights, self._biases = (part.detach().numpy()[: len(head)] for part in (layer.weight, layer.bias))

    def set(self, move: np.ndarray) -> None:
        weights = (self._start + self._units[:, None] * move[: self.size].reshape(self._start.shape)) @ self._basis.T
        self._weights[:] = weights[:, :-1]
        self._biases[:] = weights[:, -1]

    def best_first(self, moves: list[np.ndarray], key: int, n_steps: int) -> list[np.ndarray]:
        def rank(move: np.ndarray) -> tuple[float, ...]:
            self.set(move)
            return standing(self.runner, self.player, key, n_steps)

        return sorted(moves, key=rank, reverse=True)


def _inputs(model: STAC, logged: Steps) -> np.ndarray:
    parts = model.policy.parts()
    seen = parts.window.along(logged) if parts.window else logged.observations
    return parts.normalizer(torch.as_tensor(parts.encoder(seen))).numpy()


def _whitening(inputs: np.ndarray) -> np.ndarray:
    """From inputs and a 1 to uncorrelated numbers and a 1, each as like its own input as can be."""
    sizes = np.where(inputs.std(0) > 1e-9, inputs.std(0), np.inf)
    standard = (inputs - inputs.mean(0)) / sizes
    variances, axes = np.linalg.eigh(standard.T @ standard / len(inputs))
    axes = axes[:, variances > 1e-6]
    variances = variances[variances > 1e-6]
    basis = np.eye(len(sizes) + 1)
    basis[:-1, :-1] = (axes / np.sqrt(variances)) @ axes.T / sizes[:, None]
    basis[-1, :-1] = -inputs.mean(0) @ basis[:-1, :-1]
    return basis


def _fit(inputs: np.ndarray, targets: np.ndarray, is_free: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights, and the size of their error. An action on a bound hides what its rule asked for."""
    rows = is_free if is_free.sum() > 2 * inputs.shape[1] else slice(None)
    weights = np.linalg.lstsq(inputs[rows], targets[rows], rcond=1e-3)[0]
    return weights, float(np.std(targets[rows] - inputs[rows] @ weights))


class Entrant(NamedTuple):
    """:param name: Empty for the winner of STAC's runs."""

    model: Model
    name: str = ""


class SimplePolicies:
    """
    Those that a search on a fitted simulator has to beat, and that are its result if it does not.

    :ivar best: ``None`` if the task has no use for any.
    """

    def __init__(
        self, task: SearchTask, simulator: Dynamics, seconds: float, rng: np.random.Generator, may_copy: bool
    ) -> None:
        self.runner = EnvRunner(make(task.make_env), task.goal)
        self.seconds = seconds
        self.rng = rng
        entrants = []
        env = self.runner.env
        can_copy = len(simulator.rows) >= FEWEST_ROWS
        if can_copy and can_be_linear(env.observation_space, env.action_space, task.settings.get("history", 0)):
            entrants.append(Entrant(self._linear(task, simulator), LINEAR))
        is_rule = min(clone.error for clone in simulator.clones) < RANDOM and not task.goal.limits
        if can_copy and may_copy and is_rule and seconds > 5 * IMITATING:
            entrants.append(Entrant(copy_of(task, simulator, rng), COPY))
        self.best = self.winner(entrants) if entrants else None

    def winner(self, entrants: list[Entrant]) -> Entrant:
        """Of equals, the first."""
        if len(entrants) == 1:
            return entrants[0]
        players = [self.runner.player(one.model) for one in entrants]
        key = new_key(self.rng)
        n_steps = max(int(CHOOSING * self.seconds / seconds_per_step(self.runner, players[-1])), FINALIST_STEPS)
        ranks = [standing(self.runner, player, key, n_steps) for player in players]
        return entrants[ranks.index(max(ranks))]

    def _linear(self, task: SearchTask, simulator: Dynamics) -> STAC:
        """Imitating gives it a critic and a narrow spread, so that it can go on learning as any model can."""
        n_rows = int(ROWS_PER_SECOND * self.seconds) + 5 * STRETCH
        model = copy_of(task, simulator, self.rng, min(n_rows, MOST_COPIED), policy_kwargs=ARCHITECTURE)
        log = simulator.data.part(_spread(simulator.rows, MOST_COPIED))
        logged = read_lessons(log, model.observation_space, model.action_space, task.goal)
        with as_a_guest():
            return tune(model, logged, self.runner, TUNING * self.seconds, self.rng)


def copy_of(
    task: SearchTask, simulator: Dynamics, rng: np.random.Generator, n_rows: int = MOST_COPIED, **settings: Any
) -> Any:
    teacher = simulator.data.part(_spread(simulator.rows, n_rows))
    recipe = replace(task.recipe(STAC, **settings), seed=int(rng.integers(2**20)))
    with as_a_guest(), quiet(), ignoring_warnings():
        return recipe.build(make(task.make_env)).imitate(teacher)


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    """Stretches from all over the log."""
    return rows[np.arange(len(rows)) // STRETCH % -(-len(rows) // most) == 0]
