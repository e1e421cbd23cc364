"""From the actor's outputs to a distribution of actions in the environment's units, in float64."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Categorical

from sb3_tdac.core.actions.truncated_normal import TruncatedNormal
from sb3_tdac.core.spaces import bounds, centre_and_radius, choices

MIN_STD = 1e-3  # of a learnt spread, as a share of half the action range
FORBIDDEN = -1e30  # the logit of a masked action; it is finite, so that gradients are

# One record for each component of an action. `n_values` is 0 for a Box, and `std` is 0 if it is learnt.
COMPONENT = np.dtype(
    [
        *((name, np.int64) for name in ("n_values", "is_whole", "is_single")),
        *((name, np.float64) for name in ("low", "high", "centre", "radius", "std", "std_offset")),
    ]
)


class ActionDistribution(ABC):
    """Has the methods of SB3's distributions. ``distribution`` is the torch one, or a list of them."""

    distribution: Any

    @abstractmethod
    def log_prob(self, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self) -> Tensor: ...

    @abstractmethod
    def mode(self) -> Tensor: ...

    @abstractmethod
    def quantile(self, uniform: Tensor) -> Tensor:
        """The actions that uniform draws, one for each component, stand for."""

    def sample(self) -> Tensor:
        mode = self.mode()
        return self.quantile(torch.rand(mode.shape, dtype=torch.float64, device=mode.device).reshape(len(mode), -1))

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()


class BoxActions(ActionDistribution):
    """:param limits: The space's bounds. They are the distribution's, except for a component that cannot vary."""

    def __init__(
        self, distribution: TruncatedNormal, limits: Tensor, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.distribution, self._limits, self._shape, self._dtype = distribution, limits, shape, dtype

    def log_prob(self, actions: Tensor) -> Tensor:
        loc = self.distribution.loc
        actions = torch.as_tensor(actions, device=loc.device).reshape(-1, loc.shape[1])
        return self.distribution.log_prob(actions).sum(1).to(self._dtype)

    def entropy(self) -> Tensor:
        return self.distribution.entropy().sum(1).to(self._dtype)

    def mode(self) -> Tensor:
        return self.distribution.mode.clamp(*self._limits).reshape(-1, *self._shape)

    def quantile(self, uniform: Tensor) -> Tensor:
        return self.distribution.icdf(uniform).clamp(*self._limits).reshape(-1, *self._shape)


class WholeActions(BoxActions):
    """The nearest whole number to a Gaussian's draw. The entropy is that of the Gaussian, before rounding."""

    def log_prob(self, actions: Tensor) -> Tensor:
        loc = self.distribution.loc
        actions = torch.as_tensor(actions).to(loc).reshape(-1, loc.shape[1])
        return self.distribution.log_mass(actions - 0.5, actions + 0.5).sum(1).to(self._dtype)

    def mode(self) -> Tensor:
        return super().mode().round().long()

    def quantile(self, uniform: Tensor) -> Tensor:
        return super().quantile(uniform).round().long()


class DiscreteActions(ActionDistribution):
    def __init__(self, parts: list[Categorical], starts: list[int], shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.parts, self._starts, self._shape, self._dtype = parts, starts, shape, dtype
        self.distribution = parts if shape else parts[0]

    def log_prob(self, actions: Tensor) -> Tensor:
        columns = torch.as_tensor(actions, device=self.parts[0].logits.device).reshape(-1, len(self.parts)).unbind(1)
        terms = [part.log_prob(x - start) for part, x, start in zip(self.parts, columns, self._starts, strict=True)]
        return torch.stack(terms).sum(0).to(self._dtype)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0).to(self._dtype)

    def mode(self) -> Tensor:
        return self._actions([part.logits.argmax(1) for part in self.parts])

    def quantile(self, uniform: Tensor) -> Tensor:
        sums = [part.probs.cumsum(1)[:, :-1] for part in self.parts]
        drawn = [(below <= uniform[:, [i]]).sum(1) for i, below in enumerate(sums)]
        # Rounding can leave the last sum below 1, and the last action may be masked.
        last = [(part.probs > 0).cumsum(1).argmax(1) for part in self.parts]
        return self._actions(list(map(torch.minimum, drawn, last)))

    def _actions(self, indices: list[Tensor]) -> Tensor:
        columns = [index + start for index, start in zip(indices, self._starts, strict=True)]
        return torch.stack(columns, 1).reshape(-1, *self._shape)


class ActionHead:
    """
    Reads the actor's outputs. For a Box they are the means, where -1 and 1 are the bounds, and then the spreads
    before a softplus, if those are learnt. An integer Box is half a unit wider at each end, so that every number has
    as much room. For discrete spaces they are the logits of each component in turn.

    :param std: The spread when the output is 0, as a share of half the action range.
    """

    is_whole = False

    def __init__(self, space: spaces.Space, std: float, learn_std: bool) -> None:
        self.shape = space.shape or ()
        self.n_components = math.prod(self.shape)
        self.is_box = isinstance(space, spaces.Box)
        self.std, self.learn_std = std, learn_std
        if self.is_box:
            if learn_std and std <= MIN_STD:
                raise ValueError(
                    f"log_std_init is below the least learnt spread. Use {math.log(2 * MIN_STD):.1f} or more."
                )
            self.std_offset = math.log(math.expm1(std - MIN_STD)) if learn_std else 0.0
            self.centre, self.radius = centre_and_radius(space)
            self.limits = np.stack(bounds(space))
            self.is_whole = np.dtype(space.dtype).kind != "f"
            if self.is_whole:
                self.radius = (self.limits[1] - self.limits[0] + 1) / 2
            self.n_outputs = self.n_components * (2 if learn_std else 1)
        else:
            self.sizes, self.starts = (values.tolist() for values in choices(space))
            self.n_outputs = sum(self.sizes)

    def components(self, space: spaces.Space) -> np.ndarray:
        """All this as a table, for the kernels."""
        table = np.zeros(self.n_components, COMPONENT)
        table["low"], table["high"] = bounds(space)
        if self.is_box:
            table["is_whole"], table["is_single"] = self.is_whole, space.dtype == np.float32
            table["centre"], table["radius"] = self.centre, self.radius
            table["std"], table["std_offset"] = 0 if self.learn_std else self.std, self.std_offset
        else:
            table["n_values"] = self.sizes
        return table

    def __call__(self, outputs: Tensor, masks: Tensor | None = None) -> ActionDistribution:
        """:param masks: A flag for each logit, which is False where the action is not allowed."""
        dtype, outputs = outputs.dtype, outputs.double()
        if not self.is_box:
            outputs = outputs if masks is None else torch.where(masks, outputs, FORBIDDEN)
            parts = [Categorical(logits=logits, validate_args=False) for logits in outputs.split(self.sizes, 1)]
            return DiscreteActions(parts, self.starts, self.shape, dtype)
        mean, spread = outputs[:, : self.n_components], outputs[:, self.n_components :]
        if self.learn_std:
            std = torch.nn.functional.softplus(spread + self.std_offset, threshold=40) + MIN_STD
        else:
            std = torch.full_like(mean, self.std)
        centre, radius = torch.as_tensor(np.stack([self.centre, self.radius]), device=outputs.device)
        normal = TruncatedNormal(centre + radius * mean, radius * std, centre - radius, centre + radius)
        kind = WholeActions if self.is_whole else BoxActions
        return kind(normal, torch.as_tensor(self.limits, device=outputs.device), self.shape, dtype)
