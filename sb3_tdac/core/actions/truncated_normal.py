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
