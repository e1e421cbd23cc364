"""Measuring reward per step, also on tasks that never end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_tdac.core.errors import check_count, check_range
from sb3_tdac.core.spaces import Batch, batch_size, take
from sb3_tdac.sb3.vec_env import as_vec_env, frozen_statistics, terminations

N_BATCHES = 10


@dataclass(frozen=True)
class AverageReward:
    """The reward per step, and its 95% interval."""

    mean: float
    interval: tuple[float, float]


class Heuristic:
    """Gives a function from one observation to one action the ``predict`` of a model."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def predict(self, observation: Batch, state: Any = None, **_: Any) -> tuple[np.ndarray, Any]:
        return np.array([self.function(take(observation, row)) for row in range(batch_size(observation))]), state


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
    :param env: An environment, a vector of them, or an id. It is reset first.
    :param n_steps: The number of transitions, over all environments together.
    :param deterministic: Passed to ``predict``.
    :param reset_delay: Idle steps charged for each termination, as in STAC.
    :param seed: Seeds the environment.
    """
    check_range("reset_delay", reset_delay)
    actor, venv = model if hasattr(model, "predict") else Heuristic(model), as_vec_env(env)
    length = -(-check_count("n_steps", n_steps) // venv.num_envs)
    if seed is not None:
        venv.seed(seed)
    normalizer = unwrap_vec_normalize(venv)
    paid, elapsed = np.zeros((2, min(N_BATCHES, length)))
    with frozen_statistics(venv):
        observations, state, dones = venv.reset(), None, np.ones(venv.num_envs, bool)
        for step in range(length):
            actions, state = actor.predict(observations, state=state, episode_start=dones, deterministic=deterministic)
            observations, rewards, dones, infos = venv.step(actions)
            total = sum((normalizer.get_original_reward() if normalizer else rewards).tolist())
            if not np.isfinite(total):
                raise ValueError(f"The reward at step {step + 1} is {total}, so there is no mean. Fix the environment.")
            batch = step * len(paid) // length
            paid[batch] += total
            elapsed[batch] += venv.num_envs + (reset_delay * terminations(dones, infos).sum() if dones.any() else 0)
    return _ratio_estimate(paid, elapsed)


def _ratio_estimate(paid: np.ndarray, elapsed: np.ndarray) -> AverageReward:
    mean, n = float(paid.sum() / elapsed.sum()), len(paid)
    if n == 1:
        return AverageReward(mean, (-np.inf, np.inf))
    error = float(scipy.special.stdtrit(n - 1, 0.975) * np.std(paid - mean * elapsed, ddof=1) * n**0.5 / elapsed.sum())
    return AverageReward(mean, (mean - error, mean + error))
