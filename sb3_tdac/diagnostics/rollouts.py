"""Trajectories for estimated diagnostics. They use their own generator, and change neither a model nor its run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, concatenate, take
from sb3_tdac.sb3.boundary import Boundary

N_TRAJECTORIES = 4
MOST_NUMBERS = 500_000_000  # steps times the numbers in an observation

# Maps raw observations and their masks to the actions to record and the actions to execute.
Act = Callable[[Batch, np.ndarray | None], tuple[np.ndarray, np.ndarray]]


class Trajectory(NamedTuple):
    """
    Raw data of one environment.

    :param restarts: The observation after each step, reset or not.
    :param decides: Whether the step's action was chosen then, and not held from the step before.
    """

    steps: Steps
    recorded: np.ndarray
    restarts: Batch
    decides: np.ndarray


def check_size(n_steps: int, observation_space: spaces.Space) -> None:
    if n_steps * (size := spaces.flatdim(observation_space)) > MOST_NUMBERS:
        raise ValueError(
            f"An estimate from {n_steps:,} observations of {size:,} numbers is too large: the limit for their product "
            f"is {MOST_NUMBERS:,}. Lower n_steps."
        )


def run(
    env: VecEnv, act: Act, n_steps: int, generator: np.random.Generator, hold: int = 1, use_masks: bool = True
) -> list[Trajectory]:
    """At least ``N_TRAJECTORIES`` independent trajectories, with about ``n_steps`` transitions in all."""
    env = env.venv if isinstance(env, VecNormalize) else env
    n_rounds, trajectories = -(-N_TRAJECTORIES // env.num_envs), []
    for _ in range(n_rounds):
        env.seed(int(generator.integers(2**30, 2**31)))
        whole = _run(Boundary(env, use_masks=use_masks), act, max(n_steps // (n_rounds * env.num_envs), 1), hold)
        for index in range(env.num_envs):
            rows = slice(index, None, env.num_envs)
            trajectories.append(Trajectory(whole.steps.take(rows), *(take(column, rows) for column in whole[1:])))
    return trajectories


def _run(boundary: Boundary, act: Act, length: int, hold: int) -> Trajectory:
    """The environments' rows take turns."""
    boundary.reset()
    ages, parts = np.zeros(boundary.n_envs, np.int64), []
    held: list[np.ndarray] = []
    for _ in range(length):
        masks = boundary.masks()
        if (decides := ages == 0).any():
            chosen = act(boundary.observations, masks)
            held = [np.where(decides, new.T, old.T).T for new, old in zip(chosen, held or chosen, strict=True)]
        parts.append((boundary.step(held[1]), held[0], boundary.observations, decides))
        ages = np.where(boundary.starts, 0, (ages + 1) % hold)
    steps, *columns = map(list, zip(*parts, strict=True))
    return Trajectory(Steps.join(steps), *map(concatenate, columns))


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
