"""From the actor's outputs to a distribution of actions."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Categorical

from sb3_tdac.core.actions.distributions import (
    ActionDistribution,
    BoxActions,
    DiscreteActions,
    GatedActions,
    MixedActions,
    WholeActions,
)
from sb3_tdac.core.actions.truncated_normal import TruncatedNormal
from sb3_tdac.core.spaces import COMPOSITE, bounds, centre_and_radius, choices
from tdac_envs.vectors import parts_of

MIN_STD = 1e-3  # of a learnt spread, as a share of half the action range
FORBIDDEN = -1e30  # the logit of a masked action; it is finite, so that gradients are

# One record for each component of an action. `at` is the output with its mean or its first logit, `spread_at` that with
# its spread, and `mask_at` its first flag in a mask. `n_values` is 0 for a Box, and `std` is 0 if it is learnt.
# `gate_at` is the output of a gate, or 0 if there is none, and `rest` the component's value when nothing is done.
# `unit` and `dead` are those of an `AmountHead`, and otherwise 0.
COMPONENT = np.dtype(
    [
        *((name, np.int64) for name in ("at", "spread_at", "mask_at", "n_values", "is_whole", "is_single", "gate_at")),
        *((name, np.float64) for name in ("low", "high", "centre", "radius", "rest")),
        *((name, np.float64) for name in ("std", "std_offset", "min_std", "unit", "dead")),
    ]
)


class ActionHead:
    """
    Reads the actor's outputs for one of the four simple spaces. For a Box they are the means, in units in which the
    bounds are 2 apart, and then the spreads before a softplus, if those are learnt. An integer Box is half a unit wider
    at each end, so that every number has as much room. For discrete spaces they are the logits of each component.

    :param std: The spread when the output is 0, as a share of half the action range.
    :param first_radius: In a wider range than this, a spread may become as small as it could in this one.
    """

    is_whole = False
    min_std: Any = MIN_STD

    def __init__(self, space: spaces.Space, std: float, learn_std: bool, first_radius: float = math.inf) -> None:
        self.shape = space.shape or ()
        self.n_components = math.prod(self.shape)
        self.is_box = isinstance(space, spaces.Box)
        self.std, self.learn_std = std, learn_std
        if not self.is_box:
            self.sizes, self.starts = (values.tolist() for values in choices(space))
            self.n_outputs = sum(self.sizes)
            return
        if learn_std and std <= MIN_STD:
            raise ValueError(f"log_std_init is below the least learnt spread. Use {math.log(2 * MIN_STD):.1f} or more.")
        self.centre, self.radius = centre_and_radius(space)
        self.limits = low, high = np.stack(bounds(space))
        self.is_whole = np.dtype(space.dtype).kind != "f"
        if self.is_whole:
            self.radius = (high - low + 1) / 2
        self.min_std = MIN_STD * np.minimum(first_radius / self.radius, 1)
        self.std_offset = math.log(math.expm1(std - MIN_STD)) if learn_std else 0.0
        self.n_outputs = self.n_components * (2 if learn_std else 1)

    @property
    def parts(self) -> list["ActionHead"]:
        return [self]

    @property
    def n_flags(self) -> int:
        """The length of a mask."""
        return 0 if self.is_box else self.n_outputs

    def components(self, space: spaces.Space) -> np.ndarray:
        """All this as a table, for the kernels."""
        table = np.zeros(self.n_components, COMPONENT)
        table["low"], table["high"] = bounds(space)
        if self.is_box:
            table["at"] = np.arange(self.n_components)
            table["spread_at"] = table["at"] + self.n_components
            table["is_whole"], table["is_single"] = self.is_whole, space.dtype == np.float32
            table["centre"], table["radius"], table["min_std"] = self.centre, self.radius, self.min_std
            table["std"], table["std_offset"] = 0 if self.learn_std else self.std, self.std_offset
            table["rest"] = np.clip(0, table["low"], table["high"])
        else:
            table["n_values"], table["rest"] = self.sizes, table["low"]
            table["at"] = table["mask_at"] = np.cumsum(self.sizes) - self.sizes
        return table

    def __call__(self, outputs: Tensor, masks: Tensor | None = None) -> ActionDistribution:
        """:param masks: A flag for each logit, which is False where the action is not allowed."""
        dtype, outputs = outputs.dtype, outputs.double()
        if not self.is_box:
            outputs = outputs if masks is None else torch.where(masks, outputs, FORBIDDEN)
            parts = [Categorical(logits=logits, validate_args=False) for logits in outputs.split(self.sizes, 1)]
            return DiscreteActions(parts, self.starts, self.shape, dtype)
        constants = self.centre, self.radius, self.min_std, *self.limits
        table = torch.as_tensor(np.stack(np.broadcast_arrays(*constants)), device=outputs.device)
        centre, radius, min_std = table[:3]
        mean, spread = outputs[:, : self.n_components], outputs[:, self.n_components :]
        if self.learn_std:
            std = torch.nn.functional.softplus(spread + self.std_offset, threshold=40) + min_std
        else:
            std = torch.full_like(mean, self.std)
        normal = TruncatedNormal(centre + radius * mean, radius * std, centre - radius, centre + radius)
        return (WholeActions if self.is_whole else BoxActions)(normal, table[3:], self.shape, dtype)


class MixedHead:
    """For a Dict or a Tuple: an :class:`ActionHead` for each part, whose outputs and flags lie end to end."""

    def __init__(self, parts: list[ActionHead]) -> None:
        self.parts = parts
        self.n_components, self.n_outputs, self.n_flags = (
            sum(getattr(part, name) for part in parts) for name in ("n_components", "n_outputs", "n_flags")
        )

    def components(self, space: spaces.Space) -> np.ndarray:
        tables, n_outputs, n_flags = [], 0, 0
        for part, own in zip(self.parts, parts_of(space), strict=True):
            tables.append(table := part.components(own))
            for name, before in (("at", n_outputs), ("spread_at", n_outputs), ("mask_at", n_flags)):
                table[name] += before
            n_outputs, n_flags = n_outputs + part.n_outputs, n_flags + part.n_flags
        return np.concatenate(tables)

    def __call__(self, outputs: Tensor, masks: Tensor | None = None) -> ActionDistribution:
        found = [part(own, flags) for part, own, flags in by_part(self, outputs, masks)]
        return MixedActions(found, [part.n_components for part in self.parts])


class GatedHead:
    """
    Another head, and one more output: the logit of doing nothing at all. Where any action brings a fixed charge, a
    policy without that could not save the charge by a small change of its amounts.
    """

    def __init__(self, inner: ActionHead | MixedHead, space: spaces.Space) -> None:
        if isinstance(space, spaces.Discrete):
            raise ValueError("One choice among values can learn to do nothing as it is. Leave out gate=True.")
        self.inner, self.parts, self._table = inner, inner.parts, inner.components(space)
        self.n_components, self.n_outputs, self.n_flags = inner.n_components, inner.n_outputs + 1, inner.n_flags

    def components(self, space: spaces.Space) -> np.ndarray:
        table = self.inner.components(space)
        table["gate_at"] = self.inner.n_outputs
        return table

    def __call__(self, outputs: Tensor, masks: Tensor | None = None) -> ActionDistribution:
        table, logit = self._table, outputs[:, -1].double()
        if masks is not None:
            logit = torch.where(masks[:, table["mask_at"][table["n_values"] > 0].tolist()].all(1), logit, FORBIDDEN)
        rest = torch.tensor(table["rest"].tolist(), dtype=torch.float64, device=outputs.device)
        attains_rest = (table["unit"] > 0) & (table["low"] * table["high"] == 0)
        is_countable = bool((table["n_values"] + table["is_whole"] + attains_rest).all())
        return GatedActions(self.inner(outputs[:, :-1], masks), logit, rest, is_countable)


Head = ActionHead | MixedHead | GatedHead


def make_head(space: spaces.Space, std: float, learn_std: bool, first_radius: float, gate: bool = False) -> Head:
    parts = [ActionHead(part, std, learn_std, first_radius) for part in parts_of(space)]
    head = MixedHead(parts) if isinstance(space, COMPOSITE) else parts[0]
    return GatedHead(head, space) if gate else head


def by_part(head: Head, outputs: Tensor, masks: Tensor | None) -> list[tuple[ActionHead, Tensor, Tensor | None]]:
    """Each part with its own outputs and flags."""
    parts = head.parts
    flags = [None] * len(parts) if masks is None else masks.split([part.n_flags for part in parts], 1)
    widths = [part.n_outputs for part in parts]
    return list(zip(parts, outputs[:, : sum(widths)].split(widths, 1), flags, strict=True))
