"""
Amounts of any size, and doing nothing.

A Gaussian draw ``z`` is squashed as in SAC, to ``y = centre + radius * tanh(z)``, and the amount is
``unit * sinh(y - clip(y, -dead, dead))``, clipped to the bounds. So ``y`` is the amount on the inverse hyperbolic sine
scale, which is linear below ``unit`` and logarithmic above it: exploring covers every order of magnitude, and seldom
floods the system. The soft threshold gives an amount of exactly 0 a real chance, as a fixed charge calls for.
"""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Normal
from torch.special import log_ndtr, ndtri

from sb3_tdac.core.actions.distributions import ActionDistribution
from sb3_tdac.core.actions.heads import MIN_STD, ActionHead, MixedHead
from sb3_tdac.core.spaces import COMPOSITE
from tdac_envs.vectors import parts_of

SMALLEST = 1e-3  # The unit is 1. For floats of one sign it is at most this share of their bound.
# As shares of the span of `y`: the dead zone to each side of 0, and how far `y` reaches past a bound to attain it.
DEAD_AT_BOUND, DEAD_INSIDE, OVERSHOOT = 0.2, 0.04, 0.01
EDGE = 1 - 1e-12
PRIOR_STD = 1.3  # of the `z` that STAC's exploring tends to, which spreads `y` over its whole span


class AmountHead(ActionHead):
    """
    For a Box. ``centre``, ``radius`` and the spreads are those of ``y`` and ``z``.

    :param is_gated: Whether a gate does nothing in its place. It then has no dead zone, and gives 0 only at a bound.
    """

    def __init__(self, space: spaces.Box, std: float, is_gated: bool = False) -> None:
        super().__init__(space, std, learn_std=True)
        low, high = self.limits
        self.is_signed = (low < 0) & (high > 0)
        has_small_unit = ~self.is_signed & (low < high) & (not self.is_whole)
        self.unit = np.where(has_small_unit, np.minimum(SMALLEST * np.maximum(-low, high), 1), 1.0)
        below, above = low - self.is_whole / 2, high + self.is_whole / 2
        if is_gated:  # If small amounts could round to 0, they would learn to dodge a fixed charge and not to pay it.
            below = np.where((low == 0) & (high > 0), -below, below)
        bottom, top = np.arcsinh([below, above] / self.unit)
        span = np.where(top > bottom, top - bottom, 1.0)
        self.dead = span * np.select([self.is_signed, (low == 0) | (high == 0)], [DEAD_INSIDE, DEAD_AT_BOUND], 0)
        if is_gated:
            self.dead[:] = 0
        self.centre = (bottom + top) / 2
        self.radius = span * (0.5 + OVERSHOOT) + self.dead

    def components(self, space: spaces.Space) -> np.ndarray:
        table = super().components(space)
        table["unit"], table["dead"] = self.unit, self.dead
        return table

    def __call__(self, outputs: Tensor, masks: Tensor | None = None) -> "AmountActions":
        mean, spread = outputs.double().chunk(2, 1)
        constants = self.centre, self.radius, self.unit, self.dead, *self.limits
        table = torch.as_tensor(np.stack(constants), device=outputs.device)
        spread = spread + self.std_offset
        capped = spread.clamp(max=40)
        std = capped.exp().log1p() + (spread - capped) + MIN_STD  # ONNX has no softplus in float64.
        return AmountActions(Normal(mean, std, validate_args=False), table, self, outputs.dtype)


class AmountActions(ActionDistribution):
    """``distribution`` and the entropy are those of ``z``. The mode is the amount at its mean, which is the median."""

    def __init__(self, distribution: Normal, table: Tensor, head: AmountHead, dtype: torch.dtype) -> None:
        self.distribution, self._head, self._dtype = distribution, head, dtype
        self._centre, self._radius, self._unit, self._dead, self._low, self._high = table

    def amounts(self, z: Tensor) -> Tensor:
        y = self._centre + self._radius * z.tanh()
        y = y - y.clamp(-self._dead, self._dead)
        amounts = (self._unit * (y.exp() - (-y).exp()) / 2).clamp(self._low, self._high)
        return (amounts.round().long() if self._head.is_whole else amounts).reshape(-1, *self._head.shape)

    def draws(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest ``z`` that give each amount. They are equal where it has a density."""
        amounts = torch.as_tensor(actions).to(self._unit).reshape(-1, len(self._unit))
        below, above = amounts - self._head.is_whole / 2, amounts + self._head.is_whole / 2
        least = self._draw(below, torch.where(below > 0, self._dead, -self._dead))
        greatest = self._draw(above, torch.where(above < 0, -self._dead, self._dead))
        return torch.where(amounts > self._low, least, -math.inf), torch.where(amounts < self._high, greatest, math.inf)

    def log_prob(self, actions: Tensor) -> Tensor:
        """A probability for 0, a bound or a whole number, and elsewhere a density."""
        normal, (least, greatest) = self.distribution, self.draws(actions)
        has_density = least == greatest
        z = torch.where(has_density, least, 0)
        amounts = torch.as_tensor(actions).to(z).reshape(z.shape)
        slope = torch.hypot(amounts, self._unit) * self._radius / z.cosh().square()
        ends = least.clamp(min=-1e3), torch.where(has_density, least + 1, greatest).clamp(max=1e3)
        a, b = ((end - normal.loc) / normal.scale for end in ends)
        a, b = torch.where(a + b > 0, -b, a), torch.where(a + b > 0, -a, b)  # Lower tails keep their precision.
        log_mass = log_ndtr(b) + torch.log1p(-(log_ndtr(a) - log_ndtr(b)).exp())
        return torch.where(has_density, normal.log_prob(z) - slope.log(), log_mass).sum(1).to(self._dtype)

    def entropy(self) -> Tensor:
        return self.distribution.entropy().sum(1).to(self._dtype)

    def mean_log_prior(self) -> Tensor:
        normal = self.distribution
        return -(normal.loc.square() + normal.scale.square()).sum(1) / (2 * PRIOR_STD**2)

    def mode(self) -> Tensor:
        return self.amounts(self.distribution.loc)

    def quantile(self, uniform: Tensor) -> Tensor:
        return self.amounts(self.distribution.loc + self.distribution.scale * ndtri(uniform))

    def _draw(self, amounts: Tensor, shift: Tensor) -> Tensor:
        return (((amounts / self._unit).asinh() + shift - self._centre) / self._radius).clamp(-EDGE, EDGE).atanh()


def make_amount_head(space: spaces.Space, std: float) -> ActionHead | MixedHead:
    """A head for any action space, with an :class:`AmountHead` for each Box."""
    parts = [
        AmountHead(part, std) if isinstance(part, spaces.Box) else ActionHead(part, std, learn_std=True)
        for part in parts_of(space)
    ]
    return MixedHead(parts) if isinstance(space, COMPOSITE) else parts[0]


def squashed(components: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The ``tanh(z)`` that gives each amount; for 0, the middle of its zone. ``components`` are the amounts' own."""
    y = np.arcsinh(amounts / components["unit"]) + np.sign(amounts) * components["dead"]
    edge = 1 / (1 + OVERSHOOT / 2)  # Behind a gate, a whole 0 lies beyond the span.
    return np.clip((y - components["centre"]) / components["radius"], -edge, edge)
