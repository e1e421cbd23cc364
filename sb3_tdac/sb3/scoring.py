"""Scoring a policy by its reward per step."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import scipy
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_tdac.core.actions.rows import COMPOSITE
from sb3_tdac.core.endings import Idling
from sb3_tdac.core.errors import check_count, check_range, warn
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.spaces import Batch, batch_size, take
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.sb3.vec_env import as_vec_env, frozen_statistics

N_BATCHES = 10


@dataclass(frozen=True)
class AverageReward:
    """The reward per step, and its 95% interval."""

    mean: float
    interval: tuple[float, float]


class Watcher(Protocol):
    """It sees each step of :func:`score`, and may have the run go on."""

    goal: Goal

    def begin(self, boundary: Boundary, length: int) -> None: ...
    def add(self, rewards: np.ndarray, boundary: Boundary) -> None: ...
    def wants_more(self) -> bool: ...


class Heuristic:
    """Gives a function from one observation to one action the ``predict`` of a model."""

    def __init__(self, function: Callable[[Any], Any], action_space: spaces.Space | None = None) -> None:
        self.function, self._is_composite = function, isinstance(action_space, COMPOSITE)

    def predict(self, observation: Batch, state: Any = None, **_: Any) -> tuple[np.ndarray, Any]:
        actions = [self.function(take(observation, row)) for row in range(batch_size(observation))]
        return np.fromiter(actions, object) if self._is_composite else np.array(actions), state


def evaluate_average_reward(
    model: Any,
    env: GymEnv | str,
    n_steps: int,
    deterministic: bool = True,
    reset_delay: float = 0,
    seed: int | None = None,
) -> AverageReward:
    """
    Run a policy for a fixed number of steps, across any resets, and return its reward per step.

    The interval comes from the means of ten consecutive stretches of the run, so it allows for autocorrelation as long
    as a tenth of the run is much longer than the task's memory. Rewards are raw, also under ``VecNormalize``.

    :param model: Anything with SB3's ``predict``, or a function from one observation to one action.
        If ``predict`` takes ``action_masks``, it gets the environment's.
    :param env: An environment, a vector of them, or an id. It is reset first.
    :param n_steps: The number of transitions, over all environments together.
    :param deterministic: Passed to ``predict``.
    :param reset_delay: Idle steps, which pay 0, charged for each termination.
    :param seed: Seeds the environment.
    """
    return score(model, env, n_steps, deterministic, Idling(check_range("reset_delay", reset_delay)), seed)


def score(
    model: Any,
    env: GymEnv | str,
    n_steps: int,
    deterministic: bool,
    idling: Idling,
    seed: int | None,
    watcher: Watcher | None = None,
) -> AverageReward:
    """:func:`evaluate_average_reward`, with any kind of idle steps."""
    venv = as_vec_env(env)
    actor = model if hasattr(model, "predict") else Heuristic(model, venv.action_space)
    length = -(-check_count("n_steps", n_steps) // venv.num_envs)
    if seed is not None:
        venv.seed(seed)
    boundary, normalizer = Boundary(venv, goal=watcher.goal if watcher else None), unwrap_vec_normalize(venv)
    predict = _predictor(actor, boundary)
    paid, elapsed = np.zeros((2, min(N_BATCHES, length)))
    last_rewards: list[list[float]] = [[] for _ in paid]  # of the episodes that terminated
    with frozen_statistics(venv):
        boundary.reset()
        state, step = None, 0
        if watcher:
            watcher.begin(boundary, length)
        while step < length or (watcher and watcher.wants_more()):
            actions, state = predict(state=state, episode_start=boundary.starts, deterministic=deterministic)
            steps, batch = boundary.step(actions), min(step * len(paid) // length, len(paid) - 1)
            rewards = normalizer.get_original_reward() if normalizer else steps.rewards
            paid[batch] += sum(rewards.tolist())
            elapsed[batch] += venv.num_envs
            if idling.delay and True in boundary.starts.tolist():
                last_rewards[batch] += steps.rewards[steps.terminations].tolist()
            if watcher:
                watcher.add(rewards, boundary)
            step += 1
    idle = np.array([idling.delays(np.array(rewards), paid.sum()).sum() for rewards in last_rewards])
    return _ratio_estimate(paid + idling.pay * idle, elapsed + idle)


def takes_masks(model: Any) -> bool:
    return "action_masks" in inspect.signature(model.predict).parameters


def _predictor(actor: Any, boundary: Boundary) -> Callable[..., tuple[np.ndarray, Any]]:
    """``predict`` at the boundary's observations, with its masks if there are any."""
    if boundary.has_masks and takes_masks(actor):
        return lambda **options: actor.predict(boundary.observations, action_masks=boundary.masks(), **options)
    if boundary.has_masks and not isinstance(actor, Heuristic):
        warn(
            f"The environment has action_masks(), but {type(actor).__name__} cannot take them, so it may choose "
            "actions that are not allowed. Use STAC or MaskablePPO.",
            "masks",
        )
    return lambda **options: actor.predict(boundary.observations, **options)


def _ratio_estimate(paid: np.ndarray, elapsed: np.ndarray) -> AverageReward:
    mean, n = float(paid.sum() / elapsed.sum()), len(paid)
    if n == 1:
        return AverageReward(mean, (-np.inf, np.inf))
    error = float(scipy.special.stdtrit(n - 1, 0.975) * np.std(paid - mean * elapsed, ddof=1) * n**0.5 / elapsed.sum())
    return AverageReward(mean, (mean - error, mean + error))
