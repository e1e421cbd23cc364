"""
Distributions of the actions that an environment really gets, for a batch of observations, in NumPy.

An action is a row of components. Sampling turns uniform draws into actions row by row, so a run does not depend on
how it is cut into batches. A Box action has a density inside the bounds and a probability on each bound.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy
import torch
from gymnasium import spaces
from torch import distributions as td

from sb3_tdac.core.actions.truncated_normal import TruncatedNormal
from sb3_tdac.core.spaces import bounds, choices

EDGE = 1e-6  # An action this close to a bound, as a share of the range, is on it: float32 cannot tell them apart.


class Law(ABC):
    has_density = True
    reaches_bounds = False  # whether a Box's bounds have a probability of their own

    @abstractmethod
    def sample(self, uniform: np.ndarray) -> np.ndarray:
        """``uniform`` has a column for each component, and one more."""

    @abstractmethod
    def mode(self) -> np.ndarray: ...

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def table(self) -> np.ndarray:
        """``[row, action]`` probabilities, for a Discrete space."""
        raise NotImplementedError


class Choices(Law):
    """Independent discrete components, each with ``[row, value]`` probabilities."""

    def __init__(self, probabilities: list[np.ndarray], starts: np.ndarray) -> None:
        self.probabilities, self.starts = probabilities, starts

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        actions = np.empty((len(uniform), len(self.starts)), dtype=np.int64)
        for i, probabilities in enumerate(self.probabilities):
            sums = probabilities.cumsum(axis=1)
            actions[:, i] = (sums <= uniform[:, i : i + 1] * sums[:, -1:]).sum(axis=1)
        return actions + self.starts

    def mode(self) -> np.ndarray:
        return np.stack([probabilities.argmax(axis=1) for probabilities in self.probabilities], axis=1) + self.starts

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        rows, columns = np.arange(len(actions)), (actions.astype(np.int64) - self.starts).T
        with np.errstate(divide="ignore"):
            return np.add.reduce([np.log(p[rows, a]) for p, a in zip(self.probabilities, columns, strict=True)])

    def table(self) -> np.ndarray:
        return self.probabilities[0]


class Point(Law):
    """A deterministic Box action."""

    has_density = False

    def __init__(self, actions: np.ndarray) -> None:
        self.actions = actions

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        return self.actions

    def mode(self) -> np.ndarray:
        return self.actions


class Clipped(Law):
    """Independent continuous components, clipped to a Box."""

    def __init__(self, space: spaces.Space) -> None:
        self.low, self.high = bounds(space)

    @abstractmethod
    def quantile(self, share: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def log_density(self, values: np.ndarray) -> np.ndarray: ...

    def log_tails(self) -> tuple[Any, Any]:
        """Log-probabilities of falling beyond the lower and the upper bound."""
        return -np.inf, -np.inf

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        return self.quantile(uniform[:, :-1]).clip(self.low, self.high)

    def mode(self) -> np.ndarray:
        return self.quantile(np.array(0.5)).clip(self.low, self.high)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        edge = EDGE * (self.high - self.low)
        below, above = self.log_tails()
        with np.errstate(divide="ignore", invalid="ignore"):
            inside = self.log_density(actions.clip(self.low + edge, self.high - edge))
            on_bound = np.logaddexp(np.where(actions > self.low + edge, above, below), inside + np.log(edge))
        terms = np.where((actions > self.low + edge) & (actions < self.high - edge), inside, on_bound)
        return np.where(edge > 0, terms, 0).sum(axis=1)


class Uniform(Clipped):
    def __init__(self, space: spaces.Space, n_rows: int) -> None:
        super().__init__(space)
        self.zeros = np.zeros((n_rows, 1))

    def quantile(self, share: np.ndarray) -> np.ndarray:
        return self.zeros + self.low + share * (self.high - self.low)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return self.zeros - np.log(self.high - self.low)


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


class Mixture(Law):
    """``main``, except that with probability ``epsilon`` the whole action comes from ``other``."""

    def __init__(self, main: Law, other: Law, epsilon: float) -> None:
        self.main, self.other, self.epsilon = main, other, epsilon
        self.has_density = main.has_density or epsilon == 1
        self.reaches_bounds = main.reaches_bounds and epsilon < 1

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        # The last column is rescaled, so that a mixture inside this one has a fresh draw.
        last = uniform[:, -1:]
        rest = np.concatenate([uniform[:, :-1], (last - self.epsilon) / (1 - self.epsilon or 1)], axis=1)
        return np.where(last < self.epsilon, self.other.sample(uniform), self.main.sample(rest))

    def mode(self) -> np.ndarray:
        return self.main.mode()

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        other = np.log(self.epsilon) + self.other.log_prob(actions)
        return (
            other if self.epsilon == 1 else np.logaddexp(other, np.log1p(-self.epsilon) + self.main.log_prob(actions))
        )

    def table(self) -> np.ndarray:
        return (1 - self.epsilon) * self.main.table() + self.epsilon * self.other.table()


def uniform_law(space: spaces.Space, n_rows: int) -> Law:
    if isinstance(space, spaces.Box):
        return Uniform(space, n_rows)
    sizes, starts = choices(space)
    return Choices([np.full((n_rows, size), 1 / size) for size in sizes], starts)


def certain_law(space: spaces.Space, actions: np.ndarray) -> Law:
    if isinstance(space, spaces.Box):
        return Point(actions.astype(np.float64).clip(*bounds(space)))
    sizes, starts = choices(space)
    tables = [
        np.arange(size) + start == column[:, None] for size, start, column in zip(sizes, starts, actions.T, strict=True)
    ]
    if not all(table.any(axis=1).all() for table in tables):
        raise ValueError(f"The policy chose an action outside {space}. Make it return actions of that space.")
    return Choices([table.astype(np.float64) for table in tables], starts)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
