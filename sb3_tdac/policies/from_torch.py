"""Reads what a function or an SB3 policy returns, which is a torch distribution or actions, as a distribution."""

import math
from typing import Any

import numpy as np
import scipy
import torch
from gymnasium import spaces
from torch import distributions as td

from sb3_tdac.core.actions.amounts import AmountActions
from sb3_tdac.core.actions.distributions import ActionDistribution, GatedActions
from sb3_tdac.core.actions.truncated_normal import TruncatedNormal
from sb3_tdac.core.spaces import bounds, choices
from sb3_tdac.policies.distributions import EDGE, Choices, Clipped, Distribution, Gated, certain, is_integer_box


class Gaussian(Clipped):
    """If ``squashed``, the Gaussian passes through tanh and is stretched to the bounds, as in SAC."""

    def __init__(self, space: spaces.Space, normal: td.Normal, squashed: bool = False) -> None:
        super().__init__(space)
        self.mean = _array(normal.loc)
        self.std = _array(normal.scale)
        self.squashed = squashed
        self.reaches_bounds = True
        self.centre = (self.high + self.low) / 2
        self.radius = (self.high - self.low) / 2

    def quantile(self, share: np.ndarray) -> np.ndarray:
        values = self.mean + self.std * scipy.special.ndtri(share)
        return self.centre + self.radius * np.tanh(values) if self.squashed else values

    def log_density(self, values: np.ndarray) -> np.ndarray:
        log_stretch = 0
        if self.squashed:
            unit = (values - self.centre) / self.radius
            values = np.arctanh(unit)
            log_stretch = np.log(self.radius * (1 - unit**2))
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
            base._validate_args = False
            base = base.base_dist
        base._validate_args = False
        return np.where(inside, _array(function(torch.as_tensor(np.where(inside, values, median)))), np.nan)


class RoundedGaussian(Distribution):
    """A Gaussian, truncated or not, whose draws go to the nearest whole number in an integer Box."""

    def __init__(self, space: spaces.Space, normal: td.Normal | TruncatedNormal) -> None:
        self.normal = normal
        self.low, self.high = bounds(space)
        self.mean = _array(normal.loc)
        self.std = _array(normal.scale)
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
        a = (lower - self.mean) / self.std
        b = (upper - self.mean) / self.std
        outer, inner = scipy.special.log_ndtr(np.where(a > 0, [-b, -a], [a, b]))
        with np.errstate(divide="ignore"):
            return inner + np.log(-np.expm1(outer - inner))


class OwnAmounts(Distribution):
    """The amounts of one of our own policies. Floats have a chance of being exactly 0, and so have no density."""

    def __init__(self, space: spaces.Space, own: ActionDistribution) -> None:
        self.own = own
        self.has_density = is_integer_box(space)

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        return _array(self.own.quantile(torch.as_tensor(uniform[:, :-1]))).reshape(len(uniform), -1)

    def mode(self) -> np.ndarray:
        actions = _array(self.own.mode())
        return actions.reshape(len(actions), -1)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return _array(self.own.log_prob(torch.as_tensor(actions)))


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def as_distribution(result: Any, space: spaces.Space, n_rows: int) -> Distribution:
    """
    :param result: A distribution, a list with one for each discrete component, or the actions themselves.
    """
    shape = (n_rows, math.prod(space.shape or ()))
    if isinstance(getattr(result, "inner", result), AmountActions):
        return OwnAmounts(space, result)
    if isinstance(result, GatedActions):
        main = as_distribution(result.inner.distribution, space, n_rows)
        chance = result.logit.detach().sigmoid()
        return Gated(main, result.rest.cpu().numpy(), chance.cpu().numpy(), result.is_countable)
    if isinstance(result, np.ndarray | torch.Tensor):
        actions = np.asarray(result)
        if actions.size != math.prod(shape):
            raise _misfit(f"an array of shape {actions.shape}", space, n_rows)
        return certain(space, actions.reshape(shape))
    parts = result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(part, td.Distribution) for part in parts):
        raise _misfit(f"a {type(result).__name__}", space, n_rows)
    parts = [_componentwise(part) for part in parts]
    try:
        return (
            _box_distribution(parts, space, shape)
            if isinstance(space, spaces.Box)
            else _discrete_distribution(parts, space, shape)
        )
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise _misfit(repr(result), space, n_rows) from error


def _componentwise(distribution: Any) -> Any:
    if isinstance(distribution, td.Independent):
        return _componentwise(distribution.base_dist)
    if type(distribution) is td.TransformedDistribution and distribution.event_shape:
        return td.TransformedDistribution(_componentwise(distribution.base_dist), distribution.transforms)
    if isinstance(distribution, td.MultivariateNormal) and not distribution.scale_tril.tril(-1).any():
        return td.Normal(distribution.mean, distribution.stddev)
    return distribution


def _rows(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A parameter with one row for each observation. One without rows holds for them all."""
    tensor = tensor.cpu()
    return tensor.reshape(shape) if tensor.numel() == math.prod(shape) else tensor.reshape(1, -1).expand(shape)


def _box_distribution(parts: list[Any], space: spaces.Space, shape: tuple[int, int]) -> Distribution:
    (distribution,) = parts
    if isinstance(distribution, td.Normal):
        distribution = td.Normal(_rows(distribution.loc, shape), _rows(distribution.scale, shape))
    if is_integer_box(space):
        if not isinstance(distribution, td.Normal | TruncatedNormal):
            raise TypeError("only a Gaussian is rounded")
        return RoundedGaussian(space, distribution)
    if isinstance(distribution, td.Normal):
        return Gaussian(space, distribution)
    if distribution.event_shape or isinstance(distribution, td.Categorical | td.Bernoulli):
        raise TypeError("clipping is defined only for independent continuous components")
    return FromTorch(space, distribution if isinstance(distribution, TruncatedNormal) else distribution.expand(shape))


def _discrete_distribution(parts: list[Any], space: spaces.Space, shape: tuple[int, int]) -> Distribution:
    sizes, starts = choices(space)
    tables = [_probabilities(part) for part in parts]
    if len(tables) != len(sizes):
        (joint,) = tables
        tables = list(_rows(joint, (shape[0], int(sizes.sum()))).split(sizes.tolist(), dim=1))
    if [table.shape[-1] for table in tables] != sizes.tolist():
        raise TypeError("wrong number of actions")
    arrays = [_rows(table, (shape[0], table.shape[-1])).double().numpy() for table in tables]
    return Choices([array / array.sum(axis=1, keepdims=True) for array in arrays], starts)


def _probabilities(part: Any) -> torch.Tensor:
    """From the logits where it was given those: a mask may leave only actions whose float32 probability is 0."""
    binary = isinstance(part, td.Bernoulli)
    if "logits" in vars(part) and "probs" not in vars(part):
        logits = part.logits.double()
        return torch.stack([-logits, logits], -1).sigmoid() if binary else logits.softmax(-1)
    return torch.stack([1 - part.probs, part.probs], -1) if binary else part.probs


def _misfit(what: str, space: spaces.Space, n_rows: int) -> ValueError:
    general = "a torch distribution of independent components, such as Categorical or Normal"
    wanted = "actions, or a Normal to be rounded" if is_integer_box(space) else general
    return ValueError(
        f"For {n_rows} observations the policy returned {what}, which does not describe actions in {space}. Return "
        f"{wanted}, with a row for each observation."
    )
