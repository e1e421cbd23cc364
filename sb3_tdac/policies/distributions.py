"""
Distributions of the actions that an environment really gets, for a batch of observations, in NumPy.

An action is a row of components. Sampling turns uniform draws into actions row by row, so a run does not depend on
how it is cut into batches. An action in a float Box has a density inside the bounds and a probability on each bound.
One in an integer Box has a probability.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.spaces import bounds, choices

EDGE = 1e-6  # An action this close to a bound, as a share of the range, is on it: float32 cannot tell them apart.


class Distribution(ABC):
    has_density = True
    reaches_bounds = False  # whether a float Box's bounds have a probability of their own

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


class Choices(Distribution):
    """Independent discrete components, each with ``[row, value]`` probabilities."""

    def __init__(self, probabilities: list[np.ndarray], starts: np.ndarray) -> None:
        self.probabilities = probabilities
        self.starts = starts

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        actions = np.empty((len(uniform), len(self.starts)), dtype=np.int64)
        for i, probabilities in enumerate(self.probabilities):
            sums = probabilities.cumsum(axis=1)
            actions[:, i] = (sums <= uniform[:, i : i + 1] * sums[:, -1:]).sum(axis=1)
        return actions + self.starts

    def mode(self) -> np.ndarray:
        return np.stack([probabilities.argmax(axis=1) for probabilities in self.probabilities], axis=1) + self.starts

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        rows = np.arange(len(actions))
        columns = (actions.astype(np.int64) - self.starts).T
        with np.errstate(divide="ignore"):
            return np.add.reduce([np.log(p[rows, a]) for p, a in zip(self.probabilities, columns, strict=True)])

    def table(self) -> np.ndarray:
        return self.probabilities[0]

    def restricted(self, masks: np.ndarray) -> "Choices":
        """The same distribution, given that the action is one that ``masks`` allows."""
        parts = split_masks(masks, [table.shape[1] for table in self.probabilities])
        tables = [table * allowed for table, allowed in zip(self.probabilities, parts, strict=True)]
        if (stuck := np.any([~table.any(axis=1) for table in tables], axis=0)).any():
            raise ValueError(
                f"The policy takes only actions that the mask {masks[stuck.argmax()].astype(int)} forbids, so it "
                "cannot act there. Make it give some probability to an allowed action."
            )
        return Choices([table / table.sum(axis=1, keepdims=True) for table in tables], self.starts)


class WholeNumbers(Distribution):
    """Each component is uniform on the whole numbers from ``low`` to ``high``, which are ``[row, component]``."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high = low, high

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        return np.minimum(self.low + np.floor(uniform[:, :-1] * (self.high - self.low + 1)), self.high)

    def mode(self) -> np.ndarray:
        return np.floor((self.low + self.high) / 2)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        inside = (actions >= self.low) & (actions <= self.high)
        return np.where(inside, -np.log(self.high - self.low + 1), -np.inf).sum(axis=1)


class Point(Distribution):
    """A deterministic action in a float Box."""

    has_density = False

    def __init__(self, actions: np.ndarray) -> None:
        self.actions = actions

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        return self.actions

    def mode(self) -> np.ndarray:
        return self.actions


class Clipped(Distribution):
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


class Mixture(Distribution):
    """``main``, except that with probability ``epsilon`` the whole action comes from ``other``."""

    def __init__(self, main: Distribution, other: Distribution, epsilon: float) -> None:
        self.main = main
        self.other = other
        self.epsilon = epsilon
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


class Gated(Distribution):
    """The action ``rest`` with each row's ``chance``, and otherwise ``main``'s. Floats then have no density."""

    def __init__(self, main: Distribution, rest: np.ndarray, chance: np.ndarray, is_countable: bool) -> None:
        self.main = main
        self.rest = rest
        self.chance = chance
        self.has_density = is_countable

    def sample(self, uniform: np.ndarray) -> np.ndarray:
        return np.where(uniform[:, -1:] < self.chance[:, None], self.rest, self.main.sample(uniform))

    def mode(self) -> np.ndarray:
        return np.where(self.chance[:, None] > 0.5, self.rest, self.main.mode())

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            resting = np.log(self.chance * (actions == self.rest).all(axis=1))
            return np.logaddexp(resting, np.log1p(-self.chance) + self.main.log_prob(actions))


def is_integer_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind != "f"


def split_masks(masks: np.ndarray, sizes: Any) -> list[np.ndarray]:
    """From sb3-contrib's flat masks, one for each row, to a ``[row, value]`` array for each component."""
    return np.split(masks, np.cumsum(sizes)[:-1], axis=1)


def allowed_only(distribution: Distribution, masks: np.ndarray | None) -> Distribution:
    if masks is None:
        return distribution
    if isinstance(distribution, Gated):
        main = allowed_only(distribution.main, masks)
        may_rest = np.all([table[:, 0] for table in split_masks(masks, [p.shape[1] for p in main.probabilities])], 0)  # type: ignore[attr-defined]
        return Gated(main, distribution.rest, distribution.chance * may_rest, True)
    assert isinstance(distribution, Choices)
    return distribution.restricted(masks)


def uniform_over(space: spaces.Space, n_rows: int, masks: np.ndarray | None = None) -> Distribution:
    if is_integer_box(space):
        return WholeNumbers(*(np.tile(bound, (n_rows, 1)) for bound in bounds(space)))
    if isinstance(space, spaces.Box):
        return Uniform(space, n_rows)
    sizes, starts = choices(space)
    return allowed_only(Choices([np.full((n_rows, size), 1 / size) for size in sizes], starts), masks)


def certain(space: spaces.Space, actions: np.ndarray) -> Distribution:
    if isinstance(space, spaces.Box):
        if np.isnan(clipped := actions.astype(np.float64).clip(*bounds(space))).any():
            raise ValueError(f"The policy chose NaN, which is no action in {space}. Make it return numbers.")
        return WholeNumbers(clipped.round(), clipped.round()) if is_integer_box(space) else Point(clipped)
    sizes, starts = choices(space)
    tables = [
        np.arange(size) + start == column[:, None] for size, start, column in zip(sizes, starts, actions.T, strict=True)
    ]
    if not all(table.any(axis=1).all() for table in tables):
        raise ValueError(f"The policy chose an action outside {space}. Make it return actions of that space.")
    return Choices([table.astype(np.float64) for table in tables], starts)
