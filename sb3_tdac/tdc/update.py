"""The block update in torch: the reference, for any rule, network and device."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.state import LearnerState
from sb3_tdac.core.step_rules import apply_optimizer, apply_step, is_safe, project
from sb3_tdac.tdc.block import Block
from sb3_tdac.tdc.policies import ValuePolicy


class Settings(NamedTuple):
    """What a block update needs besides the block. ``rates`` and ``aux_rates`` have an entry for each row."""

    rates: np.ndarray
    aux_rates: np.ndarray
    step_rule: int
    radius: float
    aux_regularization: float
    n_updates: int


class AuxVector(nn.Module):
    """The auxiliary weights of the rules that have no second network."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.omega = nn.Parameter(torch.zeros(size))


class Step:
    """
    One transition, as an update rule sees it. Vectors are flat, in the order of ``policy.parameters()``. With action
    values, read Q(s, a) for V(s). With ``normalize_rewards``, rewards and values are in the network's units.

    :ivar reward: The reward.
    :ivar discount: Gamma, or 0 on a termination. A time limit is not one.
    :ivar rho: The importance ratio; 1 with action values.
    :ivar value: V(s).
    :ivar next_value: V(s').
    :ivar td_error: ``reward + discount * next_value - value``.
    :ivar omega: The auxiliary weights, which start at 0. Do not change them in place.
    """

    def __init__(self, learner: "TorchLearner", row: Block, reward: float) -> None:
        policy = learner.policy
        self._learner, self._inputs = learner, row[:3]
        self._value = policy._values(policy.network, *row[:3]).sum()  # type: ignore[arg-type]
        self._next_value = policy._values(policy.network, *row[3:6]).sum()  # type: ignore[arg-type]
        self.reward, self.discount, self.rho = reward, row.discounts.item(), row.ratios.item()
        self.value, self.next_value = self._value.item(), self._next_value.item()
        self.td_error = reward + self.discount * self.next_value - self.value
        self.omega = learner.aux.vector

    @cached_property
    def phi(self) -> Tensor:
        """The gradient of V(s)."""
        return self._learner.theta.gradient(self._value)

    @cached_property
    def next_phi(self) -> Tensor:
        """The gradient of V(s')."""
        return self._learner.theta.gradient(self._next_value)

    def hessian_product(self, vector: Tensor) -> Tensor:
        """The Hessian of V(s) times ``vector``, without forming the Hessian."""
        theta = self._learner.theta
        return theta.gradient(theta.gradient(self._value, create_graph=True) @ vector)

    def _aux_value_and_gradient(self) -> tuple[float, Tensor]:
        value = self._learner.policy._values(self._learner.aux_module, *self._inputs).sum()  # type: ignore[arg-type]
        return value.item(), self._learner.aux.gradient(value)


class TorchLearner:
    """Applies a rule's two directions: ``theta += step(G)`` and ``omega = project(omega + step(U))``."""

    backend = "torch"

    def __init__(
        self,
        policy: ValuePolicy,
        state: LearnerState,
        directions: Callable[[Step], tuple[Tensor, Tensor | None]],
        sums: np.ndarray,
    ) -> None:
        self.policy, self.directions, self.sums = policy, directions, sums
        self.aux_module = state.get_submodule("aux")
        self.theta, self.aux = FlatWeights(policy.network), FlatWeights(self.aux_module)
        self.squares = state.get_buffer("squares"), state.get_buffer("aux_squares")

    @torch.enable_grad()
    def update(self, block: Block, settings: Settings) -> int:
        """Apply the rows in order, and return how many were applied before one would have diverged."""
        tensors = [torch.as_tensor(array, device=self.policy.device) for array in block]
        normalizer = self.policy.normalizer
        for i, reward in enumerate(block.rewards.tolist()):
            row = Block(*(tensor[i : i + 1] for tensor in tensors))  # type: ignore[arg-type]
            normalizer.observe(tensors[0][i : i + 1])
            step = Step(self, row, normalizer.admit(reward) / float(normalizer.scale))
            direction, aux_direction = self.directions(step)
            if aux_direction is None:
                aux_direction = torch.zeros_like(self.aux.vector)
            if not self._step(direction.detach(), aux_direction.detach(), settings, i):
                return i
            td_error = step.td_error * float(normalizer.scale)
            self.sums += [1, td_error * td_error, float(direction.detach().norm()), float(self.aux.vector.norm())]
        return len(block.rewards)

    def _step(self, direction: Tensor, aux_direction: Tensor, settings: Settings, i: int) -> bool:
        steps = (self.theta, direction, settings.rates[i]), (self.aux, aux_direction, settings.aux_rates[i])
        if not all(is_safe(float(vector.norm()), rate) for _, vector, rate in steps):
            return False
        if self.policy.optimizer_class is None:
            for (flat, vector, rate), squares in zip(steps, self.squares, strict=True):
                apply_step(
                    settings.step_rule, flat.vector, squares, vector * flat.trainable, rate, settings.n_updates + i
                )
        elif not apply_optimizer(self.policy.optimizer, *steps):
            return False
        project(self.aux, 0.0, settings.radius)
        return True
