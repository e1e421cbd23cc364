"""Running statistics of observations and rewards. ``compiled/normalization.py`` is the same in Numba."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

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


def sample_weight(count: int) -> float:
    """Weighs sample ``i`` in proportion to ``i (i + 1)``: a bad start is forgotten, and the statistics still settle."""
    return 3 / (count + 2)


class Normalizer(nn.Module):
    """
    Standardises observations, and measures rewards in units of their own typical size.

    A component that has only ever been 0 or 1 is left alone, and so are pixels. A reward is clipped to ten times the
    largest before it, so a lone outlier does little harm, while large rewards that recur are soon taken in full.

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
        self.register_buffer("counts", torch.zeros(2, dtype=torch.int64))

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
        left_alone = (mode == UNTOUCHED) | ((mode == BINARY) & ((vectors == 0) | (vectors == 1)))
        return torch.where(left_alone | (self.counts[OBSERVATIONS] == 0), vectors, standard * (variance > 0))

    def observe(self, vectors: torch.Tensor) -> None:
        """Add encoded observations to the statistics."""
        if not self.observations:
            return
        mean, variance, mode = self.observation_stats
        for vector in vectors:
            self.counts[OBSERVATIONS] += 1
            weight = sample_weight(int(self.counts[OBSERVATIONS]))
            limit = torch.where(variance > 0, DEVIATION_CLIP * variance.clamp(min=FLOOR).sqrt(), math.inf)
            deviation = (vector - mean).clamp(-limit, limit)
            mean += weight * deviation
            variance.copy_((1 - weight) * (variance + weight * deviation * deviation))
            mode[(mode == BINARY) & (vector != 0) & (vector != 1)] = STANDARDISED

    def admit(self, reward: float) -> float:
        """Add a reward to the statistics, and return it clipped."""
        peak, mean_square, _, unit = self.reward_stats.tolist()
        if unit == 0 or reward == 0:
            return reward
        if peak > 0:
            reward = min(max(reward, -REWARD_CLIP * peak), REWARD_CLIP * peak)
        self.counts[REWARDS] += 1
        mean_square += sample_weight(int(self.counts[REWARDS])) * (reward * reward - mean_square)
        stats = [max(peak, abs(reward)), mean_square, unit * max(math.sqrt(mean_square), FLOOR), unit]
        self.reward_stats.copy_(torch.tensor(stats, dtype=torch.float64))
        return reward
