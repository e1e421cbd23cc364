"""
``core.actions.heads`` on arrays: choosing actions, and the gradient of ``log pi + bonus * entropy`` with respect to
the actor's outputs, where the entropy is measured from any prior.

``head`` is ``ActionHead.components``. An empty ``mask`` allows everything.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from sb3_tdac.core.actions.amounts import EDGE, PRIOR_STD
from sb3_tdac.core.actions.distributions import GATE_PRIOR
from sb3_tdac.core.actions.truncated_normal import moments, quantile, share_of
from tdac_envs.compiler.jit import helper

FAR = 1e3  # standard deviations that stand for infinity


@helper
def choose(head: ndarray, outputs: ndarray, mask: ndarray, uniform: ndarray, action: ndarray) -> bool:
    """Fill in the action that uniform draws stand for, or with no draws the most likely. False if it is not finite."""
    chance = _chance_of_rest(head, outputs, mask)
    rests = chance > (uniform[0] if len(uniform) else 0.5)
    for i in range(len(head)):
        part, share = head[i], uniform[i] if len(uniform) else -1.0
        if i == 0 and share >= 0 and not rests:
            share = (share - chance) / (1 - chance)
        if rests:
            action[i] = part.rest
        elif part.n_values:
            action[i] = part.low + _category(outputs[part.at : part.at + part.n_values], mask[part.mask_at :], share)
        else:
            value: Any = _amount(part, outputs, share) if part.unit else _truncated(part, outputs, share)
            value = np.rint(value) if part.is_whole else np.float32(value) if part.is_single else value
            action[i] = part.low if value < part.low else part.high if value > part.high else value
        if not math.isfinite(action[i]):
            return False
    return math.isfinite(chance)


@helper
def _truncated(part: Any, outputs: ndarray, share: float) -> float:
    draw = mean = np.float64(outputs[part.at])
    if share >= 0:
        std = spread(part, outputs)[0]
        draw = mean + std * quantile((-1 - mean) / std, (1 - mean) / std, share)
    return part.centre + part.radius * draw


@helper
def _amount(part: Any, outputs: ndarray, share: float) -> float:
    """That of ``core.actions.amounts``, before it is rounded and clipped."""
    z = np.float64(outputs[part.at])
    if share >= 0:
        z += spread(part, outputs)[0] * quantile(-40.0, 40.0, share)
    y = part.centre + part.radius * math.tanh(z)
    return part.unit * math.sinh(y - min(max(y, -part.dead), part.dead))


@helper
def score(head: ndarray, outputs: ndarray, mask: ndarray, action: ndarray, bonus: float, out: ndarray) -> None:
    """An action at rest may have come from the gate or from the components, and each gets its share of the credit."""
    chance, credit = _chance_of_rest(head, outputs, mask), 1.0
    if chance > 0 and _is_at_rest(head, action):
        behind = (1 - chance) * _chance_behind_gate(head, outputs, mask)
        credit = behind / (behind + chance)
    if head[0].gate_at:
        out[head[0].gate_at] = (
            1 - credit - chance * (1 + bonus * (1 - chance) * (outputs[head[0].gate_at] - GATE_PRIOR))
        )
        bonus *= 1 - chance
    for i in range(len(head)):
        part = head[i]
        if part.n_values:
            logits, chosen = outputs[part.at : part.at + part.n_values], int(action[i] - part.low)
            _categorical_score(logits, mask[part.mask_at :], chosen, credit, bonus, out[part.at :])
        elif part.unit:
            std, slope = spread(part, outputs)
            out[part.at], by_std = _amount_score(part, np.float64(outputs[part.at]), std, action[i], credit, bonus)
            out[part.spread_at] = by_std * slope
        else:
            std, slope = spread(part, outputs)
            unit, margin = (action[i] - part.centre) / part.radius, part.is_whole / (2 * part.radius)
            out[part.at], by_std = _gaussian_score(np.float64(outputs[part.at]), std, unit, margin, credit, bonus)
            if part.std == 0:
                out[part.spread_at] = by_std * slope


@helper
def log_odds(head: ndarray, outputs: ndarray, mask: ndarray, action: ndarray) -> float:
    """
    The least, over the discrete components, of the log of the chosen value's probability over the likeliest's. For
    doing nothing under a gate, the log of its probability.
    """
    if head[0].gate_at and _is_at_rest(head, action):
        chance = _chance_of_rest(head, outputs, mask)
        return math.log(max(chance + (1 - chance) * _chance_behind_gate(head, outputs, mask), 1e-300))
    least = 0.0
    for i in range(len(head)):
        part = head[i]
        if part.n_values:
            logits = outputs[part.at : part.at + part.n_values]
            least = min(least, logits[int(action[i] - part.low)] - logits[_largest(logits, mask[part.mask_at :])])
    return least


@helper
def spread(part: Any, outputs: ndarray) -> tuple[float, float]:
    """A Box component's standard deviation, and its derivative with respect to its output."""
    if part.std:
        return part.std, 0.0
    x = outputs[part.spread_at] + part.std_offset
    small = math.exp(-abs(x))
    return max(x, 0.0) + math.log1p(small) + part.min_std, (1.0 if x > 0 else small) / (1 + small)


@helper
def _chance_of_rest(head: ndarray, outputs: ndarray, mask: ndarray) -> float:
    """The gate's. It is 0 if there is none, or if the mask forbids the first value of any discrete component."""
    if head[0].gate_at == 0 or outputs[head[0].gate_at] < -40:
        return 0.0
    for i in range(len(head) if len(mask) else 0):
        if head[i].n_values and mask[head[i].mask_at] == 0:
            return 0.0
    return 1 / (1 + math.exp(-np.float64(outputs[head[0].gate_at])))


@helper
def _is_at_rest(head: ndarray, action: ndarray) -> bool:
    count = 0
    for i in range(len(head)):
        count += action[i] == head[i].rest
    return count == len(head)


@helper
def _chance_behind_gate(head: ndarray, outputs: ndarray, mask: ndarray) -> float:
    """That the components' own draws all come to rest."""
    chance = 1.0
    for i in range(len(head)):
        part = head[i]
        if part.n_values:
            logits, flags, total = outputs[part.at : part.at + part.n_values], mask[part.mask_at :], 0.0
            top = np.float64(logits[_largest(logits, flags)])
            for value in range(len(logits)):
                total += _weight(logits, flags, value, top)
            chance *= math.exp(logits[0] - top) / total
        elif part.unit:
            least, greatest = _draws(part, np.float64(outputs[part.at]), spread(part, outputs)[0], part.rest)
            chance *= share_of(-FAR, FAR, least, greatest)
        else:
            mean, std = np.float64(outputs[part.at]), spread(part, outputs)[0]
            x, margin = ((part.rest - part.centre) / part.radius - mean) / std, part.is_whole / (2 * part.radius * std)
            chance *= share_of((-1 - mean) / std, (1 - mean) / std, x - margin, x + margin)
    return chance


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
def _categorical_score(logits: ndarray, mask: ndarray, chosen: int, credit: float, bonus: float, out: ndarray) -> None:
    """A logit's gap to the mean logit is ``log pi + entropy``."""
    top, total, mean = np.float64(logits[_largest(logits, mask)]), 0.0, 0.0
    for i in range(len(logits)):
        out[i] = weight = _weight(logits, mask, i, top)
        total, mean = total + weight, mean + weight * (logits[i] - top)
    for i in range(len(logits)):
        out[i] = credit * (i == chosen) - out[i] / total * (credit + bonus * (logits[i] - top - mean / total))


@helper
def _gaussian_score(
    mean: float, std: float, action: float, margin: float, credit: float, bonus: float
) -> tuple[float, float]:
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
    by_mean, by_std = credit * (x - m1), credit * (x_sq - m2)
    return (by_mean + bonus * (m3 - m1 * m2) / 2) / std, (by_std + bonus * (m4 - m2 * m2) / 2) / std


@helper
def _draws(part: Any, mean: float, std: float, amount: float) -> tuple[float, float]:
    """``AmountActions.draws`` for a head with no dead zone, standardised."""
    least = greatest = (_draw(part, amount - part.is_whole / 2) - mean) / std
    if part.is_whole:
        greatest = (_draw(part, amount + 0.5) - mean) / std
    if amount <= part.low:
        least = min(greatest, 0.0) - FAR
    if amount >= part.high:
        greatest = max(least, 0.0) + FAR
    return least, greatest


@helper
def _draw(part: Any, amount: float) -> float:
    return math.atanh(min(max((math.asinh(amount / part.unit) - part.centre) / part.radius, -EDGE), EDGE))


@helper
def _amount_score(
    part: Any, mean: float, std: float, amount: float, credit: float, bonus: float
) -> tuple[float, float]:
    """Derivatives by the mean and by the spread. An amount that many draws give takes the mean of their scores."""
    x, greatest = _draws(part, mean, std, amount)
    x_sq = x * x
    if greatest > x:
        x, x_sq, _, _ = moments(x, greatest)
    pull = bonus / PRIOR_STD**2
    return credit * x / std - pull * mean, (credit * (x_sq - 1) + bonus) / std - pull * std
