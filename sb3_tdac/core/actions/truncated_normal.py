"""The Gaussian truncated to an interval, accurate when its mean lies far outside."""

import math
from typing import ClassVar

import scipy
import torch
from torch import Tensor
from torch.distributions import Distribution

from tdac_envs.compiler.jit import helper

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
FAR_TAIL = -25.0  # standard deviations; beyond it the series for the tail is exact to rounding

_ROOT_HALF = math.sqrt(0.5)


@helper
def tail_series(x: Tensor) -> Tensor:
    """``Phi(x) |x| / phi(x) - 1`` for ``x < FAR_TAIL``."""
    y = 1 / (x * x)
    return y * (-1 + y * (3 + y * (-15 + y * (105 - 945 * y))))


def _scaled_log_cdf(x: Tensor) -> Tensor:
    """``log Phi(x) + min(x, 0)^2 / 2``: the large term that would cancel later is never formed."""
    near, far = x.clamp(min=FAR_TAIL), x.clamp(max=FAR_TAIL)
    direct = torch.log(torch.erfc(-near / math.sqrt(2)) / 2) + near.clamp(max=0) ** 2 / 2
    return torch.where(x > FAR_TAIL, direct, torch.log1p(tail_series(far)) - torch.log(-far) - HALF_LOG_TWO_PI)


class TruncatedNormal(Distribution):
    """
    Independent components, each a Gaussian conditioned on ``[low, high]``.

    Inside, a component is standardised and mirrored if need be, so that its interval ``[a, b]`` has ``a <= -|b|``
    and only lower tails are needed. ``t = min(b, 0)`` is the point of the interval with the highest density.
    """

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> None:
        super().__init__(loc.shape, validate_args=False)
        self.loc, self.scale, self.low, self.high = loc, scale, low, high
        upright = loc >= (low + high) / 2
        self._sign = upright.to(loc.dtype) * 2 - 1
        self._a = torch.where(upright, low - loc, loc - high) / scale
        self._b = torch.where(upright, high - loc, loc - low) / scale
        self._t = self._b.clamp(max=0)
        upper = _scaled_log_cdf(self._b)
        lower = _scaled_log_cdf(self._a) - (self._a - self._t) * (self._a + self._t) / 2
        self._scaled_log_mass = upper + torch.log(-torch.expm1(lower - upper))

    def _log_density(self, x: Tensor) -> Tensor:
        return -(x - self._t) * (x + self._t) / 2 - HALF_LOG_TWO_PI - self._scaled_log_mass

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density(self._sign * (value - self.loc) / self.scale) - self.scale.log()

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        """The log-probability of a part of the interval."""
        return TruncatedNormal(self.loc, self.scale, low, high).log_normaliser() - self.log_normaliser()

    def log_normaliser(self) -> Tensor:
        """The log-probability of the interval under the whole Gaussian."""
        return self._scaled_log_mass - self._t**2 / 2

    def entropy(self) -> Tensor:
        second_moment = 1 + self._a * self._log_density(self._a).exp() - self._b * self._log_density(self._b).exp()
        return HALF_LOG_TWO_PI + self._scaled_log_mass + self.scale.log() + (second_moment - self._t**2) / 2

    @property
    def mode(self) -> Tensor:
        return self.loc.clamp(self.low, self.high)

    @torch.no_grad()
    def icdf(self, value: Tensor) -> Tensor:
        share = torch.where(self._sign > 0, value, 1 - value)
        log_mass = self.log_normaliser()
        log_cdf = torch.logaddexp(torch.special.log_ndtr(self._a), share.log() + log_mass).clamp(max=0)
        x = torch.as_tensor(scipy.special.ndtri_exp(log_cdf.cpu().numpy()), device=self.loc.device)
        return (self.loc + self._sign * self.scale * x).clamp(self.low, self.high)

    def sample(self, sample_shape: torch.Size = torch.Size()) -> Tensor:  # type: ignore[override]  # noqa: B008
        return self.icdf(torch.rand(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device))


# For the kernels: the standard Gaussian on `[a, b]`. In the far tail, densities and probabilities are all multiplied by
# `exp(b^2 / 2)`.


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
