"""``common.normalization.Normalizer`` on its own buffers, viewed as arrays."""

import math

from numpy import ndarray

from sb3_tdac.core import normalization as reference
from sb3_tdac.core.normalization import (
    BINARY,
    DEVIATION_CLIP,
    FLOOR,
    MEAN,
    MEAN_SQUARE,
    MODE,
    OBSERVATION_CLIP,
    OBSERVATIONS,
    PEAK,
    REWARD_CLIP,
    REWARDS,
    SCALE,
    STANDARDISED,
    UNIT,
    UNTOUCHED,
    VARIANCE,
)
from sb3_tdac.kernels.jit import helper

_sample_weight = helper(reference.sample_weight)


@helper
def normalize(stats: ndarray, counts: ndarray, vector: ndarray, out: ndarray) -> None:
    if stats.shape[1] == 0 or counts[OBSERVATIONS] == 0:
        for j in range(len(vector)):
            out[j] = vector[j]
        return
    for j in range(len(vector)):
        x, variance, mode = vector[j], stats[VARIANCE, j], stats[MODE, j]
        standard = (x - stats[MEAN, j]) / math.sqrt(max(variance, FLOOR))
        standard = min(max(standard, -OBSERVATION_CLIP), OBSERVATION_CLIP) if variance > 0 else 0.0
        out[j] = x if (mode == UNTOUCHED) | ((mode == BINARY) & ((x == 0) | (x == 1))) else standard


@helper
def observe(stats: ndarray, counts: ndarray, vector: ndarray) -> None:
    if stats.shape[1] == 0:
        return
    counts[OBSERVATIONS] += 1
    weight = _sample_weight(counts[OBSERVATIONS])
    for j in range(len(vector)):
        x, variance = vector[j], stats[VARIANCE, j]
        limit = DEVIATION_CLIP * math.sqrt(max(variance, FLOOR)) if variance > 0 else math.inf
        deviation = min(max(x - stats[MEAN, j], -limit), limit)
        stats[MEAN, j] += weight * deviation
        stats[VARIANCE, j] = (1 - weight) * (variance + weight * deviation * deviation)
        if (stats[MODE, j] == BINARY) & (x != 0) & (x != 1):
            stats[MODE, j] = STANDARDISED


@helper
def admit(stats: ndarray, counts: ndarray, reward: float) -> float:
    if stats[UNIT] == 0 or reward == 0:
        return reward
    if stats[PEAK] > 0:
        reward = min(max(reward, -REWARD_CLIP * stats[PEAK]), REWARD_CLIP * stats[PEAK])
    counts[REWARDS] += 1
    stats[PEAK] = max(stats[PEAK], abs(reward))
    stats[MEAN_SQUARE] += _sample_weight(counts[REWARDS]) * (reward * reward - stats[MEAN_SQUARE])
    stats[SCALE] = stats[UNIT] * max(math.sqrt(stats[MEAN_SQUARE]), FLOOR)
    return reward
