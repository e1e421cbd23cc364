"""``core.normalization.Normalizer``'s treatment of observations, on its own buffers viewed as arrays."""

import math

from numpy import ndarray

from sb3_tdac.core.normalization import (
    BINARY,
    DEVIATION_CLIP,
    FLOOR,
    FORGETTING,
    MEAN,
    MODE,
    OBSERVATION_CLIP,
    OBSERVATIONS,
    STANDARDISED,
    UNTOUCHED,
    VARIANCE,
    sample_weight,
)
from tdac_envs.compiler.jit import helper


@helper
def normalize(stats: ndarray, counts: ndarray, vector: ndarray, out: ndarray) -> None:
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
