"""The laws of Box actions that are drawn from a torch distribution, and then clipped, squashed or rounded."""

from typing import Any

import numpy as np
import scipy
import torch
from gymnasium import spaces
from torch import distributions as td

from sb3_tdac.core.actions.laws import EDGE, Clipped, Law
from sb3_tdac.core.actions.truncated_normal import TruncatedNormal
from sb3_tdac.core.spaces import bounds


class Gaussian(Clipped):
    """If ``squashed``, the Gaussian passes through tanh and is stretched to the bounds, as in SAC."""

    def __init__(self, space: spaces.Space, normal: td.Normal, squashed: bool = False) -> None:
        super().__init__(space)
        self.mean, self.std, self.squashed = _array(normal.loc), _array(normal.scale), squashed
        self.reaches_bounds = True
        self.centre, self.radius = (self.high + self.low) / 2, (self.high - self.low) / 2

    def quantile(self, share: np.ndarray) -> np.ndarray:
        values = self.mean + self.std * scipy.special.ndtri(share)
        return self.centre + self.radius * np.tanh(values) if self.squashed else values

    def log_density(self, values: np.ndarray) -> np.ndarray:
        log_stretch = 0
        if self.squashed:
            unit = (values - self.centre) / self.radius
            values, log_stretch = np.arctanh(unit), np.log(self.radius * (1 - unit**2))
        return -(((values - self.mean) / self.std) ** 2) / 2 - np.log(self.std * np.sqrt(2 * np.pi)) - log_stretch

    def log_tails(self) -> tuple[Any, Any]:
        reach = np.arctanh(1 - 2 * EDGE)
        low, high = (-reach, reach) if self.squashed else (self.low, self.high)
        return scipy.special.log_ndtr((low - self.mean) / self.std), scipy.special.log_ndtr(
            (self.mean - high) / self.std
        )


class FromTorch(Clipped):
    """Any torch distribution of independent components that has quantiles."""

    def __init__(self, space: spaces.Space, distribution: td.Distribution) -> None:
        super().__init__(space)
        self.distribution = distribution
        self.reaches_bounds = not isinstance(distribution, TruncatedNormal | td.Beta)

    def quantile(self, share: np.ndarray) -> np.ndarray:
        own = self.distribution
        if isinstance(own, td.Beta):
            return scipy.special.betaincinv(_array(own.concentration1), _array(own.concentration0), share)
        try:
            return _array(own.icdf(torch.as_tensor(share).expand(own.batch_shape)))
        except NotImplementedError as error:
            raise ValueError(
                f"{type(own).__name__} has no icdf, so it cannot be sampled from the model's own generator. "
                "Return a Normal, a Beta, a Uniform, or a distribution that defines icdf."
            ) from error

    def mode(self) -> np.ndarray:
        return _array(self.distribution.mode) if isinstance(self.distribution, TruncatedNormal) else super().mode()

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self._where_defined(self.distribution.log_prob, values), nan=-np.inf, neginf=-np.inf)

    def log_tails(self) -> tuple[Any, Any]:
        if not self.reaches_bounds:
            return super().log_tails()
        below, up_to = (self._where_defined(self.distribution.cdf, bound) for bound in (self.low, self.high))
        with np.errstate(divide="ignore"):
            return np.log(np.nan_to_num(below)), np.log(np.nan_to_num(1 - up_to))

    def _where_defined(self, function: Any, values: np.ndarray) -> np.ndarray:
        """NaN outside the support, where torch would raise."""
        if isinstance(self.distribution, TruncatedNormal):
            return _array(function(torch.as_tensor(values)))
        median = self.quantile(np.array(0.5))
        values = np.broadcast_to(values, median.shape).copy()
        inside = self.distribution.support.check(torch.as_tensor(values)).numpy()  # type: ignore[union-attr]
        base = self.distribution
        while isinstance(base, td.TransformedDistribution):
            base._validate_args, base = False, base.base_dist
        base._validate_args = False
        return np.where(inside, _array(function(torch.as_tensor(np.where(inside, values, median)))), np.nan)


class RoundedGaussian(Law):
    """A Gaussian, truncated or not, whose draws go to the nearest whole number in an integer Box."""

    def __init__(self, space: spaces.Space, normal: td.Normal | TruncatedNormal) -> None:
        self.normal, (self.low, self.high) = normal, bounds(space)
        self.mean, self.std = _array(normal.loc), _array(normal.scale)
        truncated = isinstance(normal, TruncatedNormal)
        self.support: Any = (_array(normal.low), _array(normal.high)) if truncated else (-np.inf, np.inf)  # type: ignore[union-attr]

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        return _array(self.normal.icdf(torch.as_tensor(uniform[:, :-1]))).round().clip(self.low, self.high)

    def mode(self) -> np.ndarray:
        return self.mean.clip(*self.support).round().clip(self.low, self.high)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        lower = np.where(actions > self.low, actions - 0.5, -np.inf).clip(*self.support)
        upper = np.where(actions < self.high, actions + 0.5, np.inf).clip(*self.support)
        return (self._log_mass(lower, upper) - self._log_mass(*self.support)).sum(axis=1)

    def _log_mass(self, lower: Any, upper: Any) -> np.ndarray:
        """Of the whole Gaussian. An interval above the mean is mirrored, since only lower tails keep their digits."""
        a, b = (lower - self.mean) / self.std, (upper - self.mean) / self.std
        outer, inner = scipy.special.log_ndtr(np.where(a > 0, [-b, -a], [a, b]))
        with np.errstate(divide="ignore"):
            return inner + np.log(-np.expm1(outer - inner))


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
