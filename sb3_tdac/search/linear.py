"""
A linear controller, tuned on a fitted simulator by CMA-ES.

A regulator's error is often tiny beside the range of its readings. STAC's exploring then drowns what a better gain
would earn, and its networks do not hold so fine a difference. Whole runs of a linear rule on the same futures show it.
"""

import time
from typing import Any

import numpy as np
import torch
from cmaes import SepCMA
from gymnasium import spaces

from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.record import Steps
from sb3_tdac.evaluation.players import Player, as_player
from sb3_tdac.evaluation.schedule import new_key
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.world import World
from sb3_tdac.kernels.futures import Futures
from sb3_tdac.search.race import RACE_MISS
from sb3_tdac.stac import STAC

ARCHITECTURE = {"net_arch": {"pi": [], "vf": [64, 64]}}
MOST_WEIGHTS = 1000
FIRST_STEP = 0.2  # of what the linear fit leaves of the logged actions, which is mostly their noise
TRIAL, MOST_GENERATIONS = 1500, 400  # The first is each candidate's steps.
N_PARTS, LAST_TRIAL = 5, 20 * TRIAL  # The mean of each part of the search enters a last trial.


def can_be_linear(seen: spaces.Space, chosen: spaces.Space, history: int) -> bool:
    n_seen, n_chosen = spaces.flatdim(seen), spaces.flatdim(chosen)
    return isinstance(chosen, spaces.Box) and (1 + n_seen + history * (n_seen + n_chosen)) * n_chosen <= MOST_WEIGHTS


def standing(world: World, player: Player, key: int, n_steps: int) -> tuple[float, ...]:
    """Larger is better. One ``key`` gives all players the same futures."""
    totals = world.run(player, Futures(key, n_steps, world.time_limit, False, n_steps))
    return Score(totals, world.names, world.goal).rank(RACE_MISS)


def tune(model: STAC, logged: Steps, world: World, seconds: float, rng: np.random.Generator) -> STAC:
    """:param model: Its actor has no hidden layer, and its statistics are set."""
    gains = _Gains(model, logged, world)
    size = max(gains.size, 2)  # the least that the library takes
    strategy = SepCMA(np.zeros(size), FIRST_STEP / np.sqrt(gains.n_inputs), seed=int(rng.integers(2**31)))
    path, end = [np.zeros(size)], time.perf_counter() + seconds
    while time.perf_counter() < end and len(path) < MOST_GENERATIONS and not strategy.should_stop():
        moves = gains.best_first([strategy.ask() for _ in range(strategy.population_size)], new_key(rng), TRIAL)
        strategy.tell([(move, place) for place, move in enumerate(moves)])
        path.append(strategy.mean.copy())
    means = [part.mean(0) for part in np.array_split(np.array(path), min(N_PARTS, len(path)))]
    gains.set(gains.best_first([path[0], *means], new_key(rng), LAST_TRIAL)[0])
    return model


class _Gains:
    """
    The weights of the actor's means, as a *move* from the least-squares fit to the logged actions. Neighbouring
    readings and actions are nearly equal, so moves are measured on inputs that have been made uncorrelated.
    """

    def __init__(self, model: STAC, logged: Steps, world: World) -> None:
        self.world, self.player = world, as_player(model, world)
        inputs, actions = _inputs(model, logged), ActionRows(model.action_space).rows(logged.actions)
        places = np.arange(len(actions))
        ages = places - np.maximum.accumulate(places * logged.starts)
        has_past = ages >= min(model.history, np.median(ages))
        inputs, actions = inputs[has_past], actions[has_past]
        self._basis = _whitening(inputs)
        white, head = np.column_stack([inputs, np.ones(len(inputs))]) @ self._basis, world.head
        targets, is_free = (
            (actions - head["centre"]) / head["radius"],
            (head["low"] < actions) & (actions < head["high"]),
        )
        fits = [_fit(white, *column) for column in zip(targets.T, is_free.T, strict=True)]
        self._start, self._units = map(np.array, zip(*fits, strict=True))
        self.n_inputs, self.size = white.shape[1], self._start.size
        layer: Any = model.policy.actor.layers[-1]
        self._weights, self._biases = (part.detach().numpy()[: len(head)] for part in (layer.weight, layer.bias))

    def set(self, move: np.ndarray) -> None:
        weights = (self._start + self._units[:, None] * move[: self.size].reshape(self._start.shape)) @ self._basis.T
        self._weights[:], self._biases[:] = weights[:, :-1], weights[:, -1]

    def best_first(self, moves: list[np.ndarray], key: int, n_steps: int) -> list[np.ndarray]:
        def rank(move: np.ndarray) -> tuple[float, ...]:
            self.set(move)
            return standing(self.world, self.player, key, n_steps)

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
    axes, variances = axes[:, variances > 1e-6], variances[variances > 1e-6]
    basis = np.eye(len(sizes) + 1)
    basis[:-1, :-1] = (axes / np.sqrt(variances)) @ axes.T / sizes[:, None]
    basis[-1, :-1] = -inputs.mean(0) @ basis[:-1, :-1]
    return basis


def _fit(inputs: np.ndarray, targets: np.ndarray, is_free: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights, and the size of their error. An action on a bound hides what its rule asked for."""
    rows = is_free if is_free.sum() > 2 * inputs.shape[1] else slice(None)
    weights = np.linalg.lstsq(inputs[rows], targets[rows], rcond=1e-3)[0]
    return weights, float(np.std(targets[rows] - inputs[rows] @ weights))
