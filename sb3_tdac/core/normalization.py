"""Running statistics of observations and rewards, in torch and for the kernels."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy import ndarray
from torch import nn

from tdac_envs.compiler.jit import helper

# Rows of ``observation_stats``, and the values of its MODE row.
MEAN, VARIANCE, MODE = range(3)
UNTOUCHED, BINARY, STANDARDISED = range(3)
# Entries of ``reward_stats`` and of ``counts``.
PEAK, MEAN_SQUARE, SCALE, UNIT = range(4)
OBSERVATIONS, REWARDS = range(2)

OBSERVATION_CLIP = 10.0  # standard deviations, in what a network sees
DEVIATION_CLIP = 30.0  # standard deviations, in what the statistics see
REWARD_CLIP = 10.0  # times the largest reward so far
FLOOR = 1e-30
FORGETTING = 3.0


@helper
def sample_weight(count: float, forgetting: float = FORGETTING) -> float:
    """A running mean with this weight spans about the last ``1 / forgetting`` of a run, so it forgets and settles."""
    return forgetting / (count + forgetting - 1)


@helper
def admit(stats: np.ndarray, counts: np.ndarray, reward: float) -> float:
    """Add a reward to the statistics, and return it clipped."""
    if stats[UNIT] == 0 or reward == 0:
        return reward
    if stats[PEAK] > 0:
        reward = min(max(reward, -REWARD_CLIP * stats[PEAK]), REWARD_CLIP * stats[PEAK])
    counts[REWARDS] += 1
    stats[PEAK] = max(stats[PEAK], abs(reward))
    stats[MEAN_SQUARE] += sample_weight(counts[REWARDS]) * (reward * reward - stats[MEAN_SQUARE])
    stats[SCALE] = stats[UNIT] * max(math.sqrt(max(stats[MEAN_SQUARE], 0.0)), FLOOR)
    return reward


class Normalizer(nn.Module):
    """
    Standardises observations, and measures rewards in units of their own typical size.

    A component that has only ever been 0 or 1 is left alone, and so are pixels. :meth:`admit` clips a reward to ten
    times the largest before it, so a lone outlier does little harm, while large rewards that recur are soon taken in
    full. STAC keeps the rewards' statistics by rules of its own, since their zero means nothing to it.

    :param is_pixel: One flag for each component of an encoded observation.
    :param observations: Whether to standardise observations.
    :param reward_unit: One unit of a network's output, as a multiple of the root mean square of the non-zero
        rewards; 0 leaves rewards alone.
    """

    observation_stats: torch.Tensor
    reward_stats: torch.Tensor
    counts: torch.Tensor

    def __init__(self, is_pixel: np.ndarray, observations: bool, reward_unit: float) -> None:
        super().__init__()
        self.observations = bool(observations and not is_pixel.all())
        stats = torch.zeros(3, len(is_pixel) if self.observations else 0, dtype=torch.float64)
        if self.observations:
            stats[MODE] = torch.from_numpy(np.where(is_pixel, UNTOUCHED, BINARY))
        self.register_buffer("observation_stats", stats)
        self.register_buffer("reward_stats", torch.tensor([0, 0, 1, reward_unit], dtype=torch.float64))
        # Not integers, so that code which averages or perturbs every entry of a state_dict works.
        self.register_buffer("counts", torch.zeros(2, dtype=torch.float64))

    @property
    def scale(self) -> torch.Tensor:
        """One unit of a network's output, in the environment's units."""
        return self.reward_stats[SCALE]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Normalizer":
        """Follow the policy to another device, but stay in float64."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views for the kernels."""
        return self.observation_stats.numpy(), self.reward_stats.numpy(), self.counts.numpy()

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        if not self.observations:
            return vectors
        mean, variance, mode = self.observation_stats
        standard = ((vectors - mean) / variance.clamp(min=FLOOR).sqrt()).clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        mode = mode.round()
        left_alone = (mode == UNTOUCHED) | ((mode == BINARY) & ((vectors == 0) | (vectors == 1)))
        return torch.where(left_alone | (self.counts[OBSERVATIONS] < 0.5), vectors, standard * (variance > 0))

    def observe(self, vectors: torch.Tensor, forgetting: float = FORGETTING) -> None:
        """Add encoded observations to the statistics."""
        if not self.observations:
            return
        mean, variance, mode = self.observation_stats
        for vector in vectors:
            self.counts[OBSERVATIONS] += 1
            weight = sample_weight(float(self.counts[OBSERVATIONS]), forgetting)
            limit = torch.where(variance > 0, DEVIATION_CLIP * variance.clamp(min=FLOOR).sqrt(), math.inf)
            deviation = (vector - mean).clamp(-limit, limit)
            mean += weight * deviation
            variance.copy_((1 - weight) * (variance + weight * deviation * deviation))
            mode[(mode.round() == BINARY) & (vector != 0) & (vector != 1)] = STANDARDISED

    @contextmanager
    def host_arrays(self) -> Iterator[tuple[np.ndarray, ...]]:
        """:meth:`arrays` on any device. Changes to them are kept."""
        buffers = self.observation_stats, self.reward_stats, self.counts
        copies = [buffer.cpu() for buffer in buffers]
        yield tuple(copy.numpy() for copy in copies)
        for buffer, copy in zip(buffers, copies, strict=True):
            buffer.copy_(copy)

    def admit(self, reward: float) -> float:
        with self.host_arrays() as (_, stats, counts):
            return float(admit(stats, counts, reward))


@helper
def normalize(stats: ndarray, counts: ndarray, vector: ndarray, out: ndarray) -> None:
    """``Normalizer.forward`` for the kernels, as :func:`observe` is ``Normalizer.observe``."""
    if stats.shape[1] == 0 or counts[OBSERVATIONS] < 0.5:
        for j in range(len(vector)):
            out[j] = vector[j]
        return
    for j in range(len(vector)):
        x, variance, mode = vector[j], stats[VARIANCE, j], stats[MODE, j]
        standard = (x - stats[MEAN, j]) / math.sqrt(max(variance, FLOOR))
        standard = min(max(standard, -OBSERVATION_CLIP), OBSERVATION_CLIP) if variance > 0 else 0.0
        out[j] = x if (abs(mode - UNTOUCHED) < 0.5) | ((abs(mode - BINARY) < 0.5) & ((x == 0) | (x == 1))) else standard


@helper
def observe(stats: ndarray, counts: ndarray, vector: ndarray, forgetting: float = FORGETTING) -> None:
    if stats.shape[1] == 0:
        return
    counts[OBSERVATIONS] += 1
    weight = sample_weight(counts[OBSERVATIONS], forgetting)
    for j in range(len(vector)):
        x, variance = vector[j], stats[VARIANCE, j]
        limit = DEVIATION_CLIP * math.sqrt(max(variance, FLOOR)) if variance > 0 else math.inf
        deviation = min(max(x - stats[MEAN, j], -limit), limit)
        stats[MEAN, j] += weight * deviation
        stats[VARIANCE, j] = (1 - weight) * (variance + weight * deviation * deviation)
        if (abs(stats[MODE, j] - BINARY) < 0.5) & (x != 0) & (x != 1):
            stats[MODE, j] = STANDARDISED
