"""
The standard Gaussian on an interval ``[a, b]``. The interval is mirrored if need be, so that only lower tails are
needed. If it lies in the far tail, densities and probabilities are all multiplied by ``exp(b^2 / 2)``.
"""

import math

from sb3_tdac.core.actions.truncated_normal import FAR_TAIL, HALF_LOG_TWO_PI, tail_series
from tdac_envs.compiler.jit import helper

_ROOT_HALF = math.sqrt(0.5)


@helper
def moments(a: float, b: float) -> tuple[float, float, float, float]:
    """The means of the first four powers."""
    sign, a, b = (1.0, a, b) if a + b <= 0 else (-1.0, -b, -a)
    mass = _cdf(b, b) - _cdf(a, b)
    at_a, at_b = _density(a, b) / mass, _density(b, b) / mass
    m1 = at_a - at_b
    m2 = 1 + a * at_a - b * at_b
    m3 = 2 * m1 + a * a * at_a - b * b * at_b
    return sign * m1, m2, sign * m3, 3 * m2 + a * a * a * at_a - b * b * b * at_b


@helper
def share_of(a: float, b: float, low: float, high: float) -> float:
    """The probability of a part of the interval."""
    a, b, low, high = (a, b, low, high) if a + b <= 0 else (-b, -a, -high, -low)
    return (_cdf(high, b) - _cdf(low, b)) / (_cdf(b, b) - _cdf(a, b))


@helper
def quantile(a: float, b: float, share: float) -> float:
    sign, a, b, share = (1.0, a, b, share) if a + b <= 0 else (-1.0, -b, -a, 1 - share)
    below = _cdf(a, b)
    wanted = max(below + share * (_cdf(b, b) - below), 1e-300)
    if b <= FAR_TAIL:  # Newton's method on the logarithm, which is almost a straight line out there.
        x = b
        for _ in range(4):
            found = _cdf(x, b)
            x -= math.log(found / wanted) * found / _density(x, b) if found > 0 else 0.0
        return sign * x
    return -sign * _lower_quantile(max(1 - wanted, 1e-300)) if wanted > 0.5 else sign * _lower_quantile(wanted)


@helper
def _density(x: float, b: float) -> float:
    shift = b if b <= FAR_TAIL else 0.0
    return math.exp(-(x - shift) * (x + shift) / 2 - HALF_LOG_TWO_PI)


@helper
def _cdf(x: float, b: float) -> float:
    if b <= FAR_TAIL:
        return _density(x, b) * (1 + tail_series(x)) / -x  # type: ignore[arg-type,return-value]
    return math.erfc(-x * _ROOT_HALF) / 2


@helper
def _lower_quantile(wanted: float) -> float:
    """Solve ``Phi(x) = wanted <= 1/2``: Hastings' rational approximation, then the Taylor series of the inverse."""
    r = math.sqrt(-2 * math.log(wanted))
    x = (2.515517 + r * (0.802853 + r * 0.010328)) / (1 + r * (1.432788 + r * (0.189269 + r * 0.001308))) - r
    u = (wanted - _cdf(x, 0.0)) / _density(x, 0.0)
    return x + u * (1 + u * (x / 2 + u * ((1 + 2 * x * x) / 6 + u * x * (7 + 6 * x * x) / 24)))
