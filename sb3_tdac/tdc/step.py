"""One transition as an update rule sees it, and the check of what the rule returns."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, map_batch, take
from sb3_tdac.tdc.engine import AuxVector, Block
from sb3_tdac.tdc.parts import Parts

Vector = Tensor | np.ndarray


class Weights(NamedTuple):
    """The two sets of weights, as modules and as flat vectors."""

    parts: Parts
    aux: nn.Module
    theta: FlatWeights
    omega: FlatWeights

    @classmethod
    def of(cls, parts: Parts, aux: nn.Module) -> "Weights":
        return cls(parts, aux, FlatWeights(parts.network), FlatWeights(aux))


class Step:
    """
    One transition, as an update rule sees it. Vectors are flat tensors, in the order of ``policy.parameters()``. With
    action values, read Q(s, a) for V(s). With ``normalize_rewards``, rewards and values are in the network's units.

    :ivar observation: As the environment or the log gave it, in NumPy; so are ``action`` and ``next_observation``.
    :ivar stream: Which environment of a vector, or which of a log's interleaved episodes, it comes from.
    :ivar episode_start: Whether it does not follow on from its stream's last transition, so that a trace must start
        afresh. Always true for rows that are drawn at random.
    :ivar reward: The reward.
    :ivar discount: Gamma, or 0 on a termination. A time limit is not one.
    :ivar rho: The importance ratio; 1 with action values.
    :ivar value: V(s).
    :ivar next_value: V(s').
    :ivar td_error: ``reward + discount * next_value - value``.
    :ivar omega: A copy of the auxiliary weights.
    """

    def __init__(self, weights: Weights, block: Block, steps: Steps, row: int, reward: float) -> None:
        parts, device = weights.parts, weights.theta.vector.device
        inputs = [torch.as_tensor(array[row : row + 1], device=device) for array in block[:6]]
        self._weights, self._inputs = weights, inputs[:3]
        self._value = parts.values(parts.network, *inputs[:3]).sum()
        self._next_value = parts.values(parts.network, *inputs[3:]).sum()
        self.observation, self.next_observation = _row(steps.observations, row), _row(steps.next_observations, row)
        self.action = _row(steps.actions, row)
        self.stream, self.episode_start = int(steps.streams[row]), bool(steps.starts[row])
        self.reward, self.discount, self.rho = reward, float(block.discounts[row]), float(block.ratios[row])
        self.value, self.next_value = self._value.item(), self._next_value.item()
        self.td_error = reward + self.discount * self.next_value - self.value
        self.omega = weights.omega.vector.clone()

    @cached_property
    def phi(self) -> Tensor:
        """The gradient of V(s)."""
        return self._weights.theta.gradient(self._value)

    @cached_property
    def next_phi(self) -> Tensor:
        """The gradient of V(s')."""
        return self._weights.theta.gradient(self._next_value)

    @property
    def aux_value(self) -> float:
        """The auxiliary weights' guess at the TD error: ``phi . omega``, or under TDRC the second network's H(s)."""
        return self._aux[0]

    @property
    def aux_gradient(self) -> Tensor:
        """The gradient of ``aux_value`` by the auxiliary weights."""
        return self._aux[1]

    def hessian_product(self, vector: Vector) -> Tensor:
        """The Hessian of V(s) times ``vector``, without forming the Hessian."""
        theta = self._weights.theta
        vector = _as_vector("The vector given to hessian_product", vector, theta)
        return theta.gradient(theta.gradient(self._value, create_graph=True) @ vector)

    @cached_property
    def _aux(self) -> tuple[float, Tensor]:
        parts, aux, _, omega = self._weights
        if isinstance(aux, AuxVector):
            return float(self.phi @ self.omega), self.phi
        value = parts.values(aux, *self._inputs).sum()
        return value.item(), omega.gradient(value)


Rule = Callable[[Step], tuple[Vector, Vector | None]]


def follow(rule: Rule, step: Step, weights: Weights) -> tuple[Tensor, Tensor | None]:
    """The rule's two directions, as checked tensors of the weights' type."""
    result = rule(step)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(
            f"directions returned a {type(result).__name__} that is not a pair, so no step can be taken. Return the "
            "direction of the value weights, and that of the auxiliary weights or None."
        )
    direction = _as_vector("The first result of directions", result[0], weights.theta).detach()
    if result[1] is None:
        return direction, None
    return direction, _as_vector("The second result of directions", result[1], weights.omega).detach()


def _as_vector(name: str, given: Any, flat: FlatWeights) -> Tensor:
    """A number or a column would be broadcast, and move every weight."""
    array, shape = given if isinstance(given, Tensor) else np.array(given), tuple(flat.vector.shape)
    is_real = not array.is_complex() if isinstance(array, Tensor) else array.dtype.kind in "biuf"
    # With one weight nothing can be broadcast.
    if not is_real or (tuple(array.shape) != shape and not (shape == (1,) and array.ndim == 0)):
        found = f"has shape {tuple(array.shape)}" if is_real else f"is {given!r:.60}"
        raise ValueError(
            f"{name} {found}, which does not fit the weights, so no step can be taken. Give a tensor or a NumPy "
            f"array of shape {shape}: one real number for each weight."
        )
    return torch.as_tensor(array).to(flat.vector).reshape(shape)


def _row(batch: Batch, row: int) -> Any:
    """A copy, since the log or the evidence for an interval holds the original."""
    return map_batch(lambda part: part.copy(), take(batch, row))
