"""
``core.actions.heads`` on arrays: choosing actions, and the gradient of ``log pi + bonus * entropy`` with respect to
the actor's outputs. A ``mask`` has a flag for each output; an empty one allows everything.
"""

import math

import numpy as np
from numpy import ndarray

from sb3_tdac.core.actions.heads import MIN_STD
from sb3_tdac.kernels.truncated_normal import moments, quantile
from tdac_envs.compiler.jit import helper


@helper
def choose(head: ndarray, outputs: ndarray, mask: ndarray, uniform: ndarray, action: ndarray) -> bool:
    """
    Fill in the action that uniform draws stand for, or with no draws the most likely one. False if it is not finite.

    :param head: ``ActionHead.components``.
    """
    start = 0
    for i in range(len(head)):
        part, share = head[i], uniform[i] if len(uniform) else -1.0
        if part.n_values:
            action[i] = part.low + _category(outputs[start : start + part.n_values], mask[start:], share)
            start += part.n_values
        else:
            mean = unit = np.float64(outputs[i])
            if share >= 0:
                std = _spread(head, outputs, i)[0]
                unit = mean + std * quantile((-1 - mean) / std, (1 - mean) / std, share)
            value = part.centre + part.radius * unit
            value = np.rint(value) if part.is_whole else np.float32(value) if part.is_single else value
            action[i] = part.low if value < part.low else part.high if value > part.high else value
        if not math.isfinite(action[i]):
            return False
    return True


@helper
def score(head: ndarray, outputs: ndarray, mask: ndarray, action: ndarray, bonus: float, out: ndarray) -> None:
    start = 0
    for i in range(len(head)):
        part = head[i]
        if part.n_values:
            logits = outputs[start : start + part.n_values]
            _categorical_score(logits, mask[start:], int(action[i] - part.low), bonus, out[start:])
            start += part.n_values
        else:
            std, slope = _spread(head, outputs, i)
            unit, margin = (action[i] - part.centre) / part.radius, part.is_whole / (2 * part.radius)
            out[i], by_std = _gaussian_score(np.float64(outputs[i]), std, unit, margin, bonus)
            if part.std == 0:
                out[len(head) + i] = by_std * slope


@helper
def _largest(logits: ndarray, mask: ndarray) -> int:
    """The first of the largest allowed logits."""
    best = -1
    for i in range(len(logits)):
        if (len(mask) == 0 or mask[i] > 0) and (best < 0 or logits[i] > logits[best]):
            best = i
    return best


@helper
def _weight(logits: ndarray, mask: ndarray, i: int, top: float) -> float:
    """A probability before it is normalised. The smallest count as 0, since subnormal numbers are slow."""
    return 0.0 if (len(mask) > 0 and mask[i] == 0) or logits[i] - top < -40 else math.exp(logits[i] - top)


@helper
def _category(logits: ndarray, mask: ndarray, share: float) -> float:
    best = _largest(logits, mask)
    top, total = np.float64(logits[best]), 0.0
    if share < 0:
        return best + 0 * top  # NaN if the actor has overflowed
    for i in range(len(logits)):
        total += _weight(logits, mask, i, top)
    left = share * total
    for i in range(len(logits)):
        left -= _weight(logits, mask, i, top)
        if left < 0:
            return i
    return best + 0 * total


@helper
def _categorical_score(logits: ndarray, mask: ndarray, chosen: int, bonus: float, out: ndarray) -> None:
    """A logit's gap to the mean logit is ``log pi + entropy``."""
    top, total, mean = np.float64(logits[_largest(logits, mask)]), 0.0, 0.0
    for i in range(len(logits)):
        out[i] = weight = _weight(logits, mask, i, top)
        total, mean = total + weight, mean + weight * (logits[i] - top)
    for i in range(len(logits)):
        out[i] = (i == chosen) - out[i] / total * (1 + bonus * (logits[i] - top - mean / total))


@helper
def _spread(head: ndarray, outputs: ndarray, i: int) -> tuple[float, float]:
    """The standard deviation, and its derivative with respect to its output."""
    if head[i].std:
        return head[i].std, 0.0
    x = outputs[len(head) + i] + head[i].std_offset
    small = math.exp(-abs(x))
    return max(x, 0.0) + math.log1p(small) + MIN_STD, (1.0 if x > 0 else small) / (1 + small)


@helper
def _gaussian_score(mean: float, std: float, action: float, margin: float, bonus: float) -> tuple[float, float]:
    """
    Derivatives by the mean and by the spread, from the moments ``m`` of the standardised action ``x``. The scores are
    ``(x - m1) / std`` and ``(x^2 - m2) / std``; the entropy's derivatives are their covariances with ``x^2 / 2``.

    :param margin: A whole-number action stands for all within this distance, and takes the mean of their scores.
    """
    m1, m2, m3, m4 = moments((-1 - mean) / std, (1 - mean) / std)
    x = (action - mean) / std
    x_sq = x * x
    if margin > 0:
        x, x_sq, _, _ = moments(x - margin / std, x + margin / std)
    return (x - m1 + bonus * (m3 - m1 * m2) / 2) / std, (x_sq - m2 + bonus * (m4 - m2 * m2) / 2) / std
