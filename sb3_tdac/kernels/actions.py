"""Sampling actions, and the gradient of ``log pi + bonus * entropy`` with respect to the actor's outputs."""

import math

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from sb3_tdac.core.actions import truncated_normal
from sb3_tdac.core.actions.heads import MIN_STD, ActionHead
from sb3_tdac.core.actions.truncated_normal import FAR_TAIL, HALF_LOG_TWO_PI
from sb3_tdac.core.spaces import bounds
from sb3_tdac.kernels.jit import helper

# Columns of a head, which has a row for each component of an action. SIZE is 0 for a Box; STD is 0 if it is learnt.
SIZE, LOW, HIGH, CENTRE, RADIUS, STD, STD_OFFSET = range(7)

_tail_series = helper(truncated_normal.tail_series)


def describe_head(head: ActionHead, space: spaces.Space) -> ndarray:
    table = np.zeros((head.n_components, STD_OFFSET + 1))
    table[:, LOW], table[:, HIGH] = bounds(space)
    if head.is_box:
        table[:, CENTRE], table[:, RADIUS] = head.centre, head.radius
        table[:, STD], table[:, STD_OFFSET] = 0 if head.learn_std else head.std, head.std_offset
    else:
        table[:, SIZE] = head.sizes
    return table


@helper
def sample(head: ndarray, outputs: ndarray, uniform: ndarray, action: ndarray) -> None:
    first = 0
    for i in range(len(head)):
        size = int(head[i, SIZE])
        if size:
            action[i] = head[i, LOW] + _categorical_quantile(outputs[first : first + size], uniform[i])
            first += size
        else:
            unit = _truncated_quantile(np.float64(outputs[i]), _spread(head, outputs, i)[0], uniform[i])
            value = head[i, CENTRE] + head[i, RADIUS] * unit
            action[i] = head[i, LOW] if value < head[i, LOW] else head[i, HIGH] if value > head[i, HIGH] else value


@helper
def score(head: ndarray, outputs: ndarray, action: ndarray, bonus: float, out: ndarray) -> None:
    first = 0
    for i in range(len(head)):
        size = int(head[i, SIZE])
        if size:
            _categorical_score(outputs[first : first + size], int(action[i] - head[i, LOW]), bonus, out[first:])
            first += size
        else:
            std, slope = _spread(head, outputs, i)
            unit = (action[i] - head[i, CENTRE]) / head[i, RADIUS]
            out[i], by_std = _truncated_score(np.float64(outputs[i]), std, unit, bonus)
            if head[i, STD] == 0:
                out[len(head) + i] = by_std * slope


@helper
def _log_sum_exp(logits: ndarray) -> float:
    largest, total = -math.inf, 0.0
    for i in range(len(logits)):
        largest = max(largest, logits[i])
    for i in range(len(logits)):
        total += math.exp(logits[i] - largest)
    return largest + math.log(total)


@helper
def _categorical_quantile(logits: ndarray, uniform: float) -> int:
    normaliser, below = _log_sum_exp(logits), 0.0
    for i in range(len(logits) - 1):
        below += math.exp(logits[i] - normaliser)
        if uniform < below:
            return i
    return len(logits) - 1


@helper
def _categorical_score(logits: ndarray, chosen: int, bonus: float, out: ndarray) -> None:
    normaliser, entropy = _log_sum_exp(logits), 0.0
    for i in range(len(logits)):
        entropy -= math.exp(logits[i] - normaliser) * (logits[i] - normaliser)
    for i in range(len(logits)):
        log_prob = logits[i] - normaliser
        out[i] = (i == chosen) - math.exp(max(log_prob, -40.0)) * (1 + bonus * (log_prob + entropy)) * (log_prob > -40)


@helper
def _spread(head: ndarray, outputs: ndarray, i: int) -> tuple[float, float]:
    """The standard deviation, and its derivative with respect to its output."""
    if head[i, STD]:
        return head[i, STD], 0.0
    x = outputs[len(head) + i] + head[i, STD_OFFSET]
    return max(x, 0.0) + math.log1p(math.exp(-abs(x))) + MIN_STD, 1 / (1 + math.exp(-x))


@helper
def _scaled_log_cdf(x: float) -> float:
    if x > FAR_TAIL:
        return math.log(math.erfc(-x / math.sqrt(2)) / 2) + min(x, 0.0) ** 2 / 2
    return math.log1p(_tail_series(x)) - math.log(-x) - HALF_LOG_TWO_PI  # type: ignore[arg-type]


@helper
def _interval(mean: float, std: float) -> tuple[float, float, float, float, float]:
    """``a``, ``b`` and ``t`` of ``TruncatedNormal``, then the logs of the mass below ``a`` and inside, plus t^2/2."""
    a, b = (-1 - abs(mean)) / std, (1 - abs(mean)) / std
    t = min(b, 0.0)
    lower, upper = _scaled_log_cdf(a) - (a - t) * (a + t) / 2, _scaled_log_cdf(b)
    return a, b, t, lower, upper + math.log(-math.expm1(lower - upper))


@helper
def _truncated_quantile(mean: float, std: float, uniform: float) -> float:
    _, _, t, below, inside = _interval(mean, std)
    sign, share = (1.0, uniform) if mean >= 0 else (-1.0, 1 - uniform)
    log_cdf = min(np.logaddexp(below, math.log(share) + inside) - t * t / 2, -1e-300)
    if log_cdf > -math.log(2):
        return mean - sign * std * _lower_quantile(math.log(-math.expm1(log_cdf)))
    return mean + sign * std * _lower_quantile(log_cdf)


@helper
def _lower_quantile(log_cdf: float) -> float:
    """Solve ``log Phi(x) = log_cdf <= log 1/2``: Hastings' rational approximation, then two Newton steps."""
    r = math.sqrt(-2 * log_cdf)
    x = (2.515517 + r * (0.802853 + r * 0.010328)) / (1 + r * (1.432788 + r * (0.189269 + r * 0.001308))) - r
    for _ in range(2):
        scaled = _scaled_log_cdf(x)
        x -= (scaled - min(x, 0.0) ** 2 / 2 - log_cdf) * math.exp(scaled + max(x, 0.0) ** 2 / 2 + HALF_LOG_TWO_PI)
    return x


@helper
def _truncated_score(mean: float, std: float, action: float, bonus: float) -> tuple[float, float]:
    """
    Derivatives by the mean and by the spread, from the moments ``m`` of the standardised action ``x``. The scores are
    ``(x - m1) / std`` and ``(x^2 - m2) / std``; the entropy's derivatives are their covariances with ``x^2 / 2``.
    """
    a, b, t, _, inside = _interval(mean, std)
    sign = 1.0 if mean >= 0 else -1.0
    x = sign * (action - mean) / std
    at_a = math.exp(-(a - t) * (a + t) / 2 - HALF_LOG_TWO_PI - inside)
    at_b = math.exp(-(b - t) * (b + t) / 2 - HALF_LOG_TWO_PI - inside)
    m1 = at_a - at_b
    m2 = 1 + a * at_a - b * at_b
    m3 = 2 * m1 + a**2 * at_a - b**2 * at_b
    m4 = 3 * m2 + a**3 * at_a - b**3 * at_b
    return sign * (x - m1 + bonus * (m3 - m1 * m2) / 2) / std, (x * x - m2 + bonus * (m4 - m2 * m2) / 2) / std
