"""Trajectories for estimated diagnostics. They use their own generator, and change neither a model nor its run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_tdac.core.spaces import Batch, concatenate, take
from sb3_tdac.sb3.boundary import Boundary


class Trajectory(NamedTuple):
    """Raw data of one environment. ``restarts`` holds the observation after each step, reset or not."""

    observations: Batch
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Batch
    restarts: Batch
    terminations: np.ndarray
    dones: np.ndarray


def run(
    env: VecEnv,
    act: Callable[[Batch], tuple[np.ndarray, np.ndarray]],
    n_steps: int,
    n_trajectories: int,
    generator: np.random.Generator,
) -> list[Trajectory]:
    """
    At least ``n_trajectories`` independent trajectories, with about ``n_steps`` transitions in all.

    :param act: Maps raw observations to the actions to record and the actions to execute.
    """
    env = env.venv if isinstance(env, VecNormalize) else env
    n_rounds = -(-n_trajectories // env.num_envs)
    trajectories = []
    for _ in range(n_rounds):
        env.seed(int(generator.integers(2**30, 2**31)))
        boundary, steps = Boundary(env), []
        boundary.reset()
        for _ in range(max(n_steps // (n_rounds * env.num_envs), 1)):
            recorded, executed = act(boundary.observations)
            step = boundary.step(executed)
            after = boundary.observations, step.terminations, boundary.starts
            steps.append((step.observations, recorded, step.rewards, step.next_observations, *after))
        columns = [concatenate(list(column)) for column in zip(*steps, strict=True)]
        for index in range(env.num_envs):
            trajectories.append(Trajectory(*(take(column, slice(index, None, env.num_envs)) for column in columns)))
    return trajectories


def mean_square_of_mean(vectors: np.ndarray) -> float:
    """
    An unbiased estimate of ``|E v|^2`` from independent rows: the mean inner product of two different rows. The
    square of their mean would be too large by their variance over their number. This one can be negative.
    """
    n, total = len(vectors), vectors.sum(axis=0)
    return float((total @ total - (vectors**2).sum()) / (n * (n - 1)))


def discounted_sums(gains: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """``sums[t] = gains[t] + discounts[t] * sums[t + 1]``, with nothing after the end."""
    sums, total = np.empty(len(gains)), 0.0
    for t in reversed(range(len(gains))):
        sums[t] = total = gains[t] + discounts[t] * total
    return sums
