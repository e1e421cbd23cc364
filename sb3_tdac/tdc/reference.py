"""The update in torch, for any rule, network and device. ``kernel.py`` is held to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, map_batch, take
from sb3_tdac.core.state import LearnerState
from sb3_tdac.core.step_rules import apply_optimizer, apply_step, is_safe, project
from sb3_tdac.tdc.block import Block
from sb3_tdac.tdc.policies import ValuePolicy


class Settings(NamedTuple):
    """
    :param first: The row of the block to start from.
    :param rates: A step size for each row to apply, as has ``aux_rates``.
    :param n_updates: Those made before these.
    """

    first: int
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


def new_state(network: nn.Module, aux: nn.Module) -> LearnerState:
    """What has been learnt, besides the policy."""
    theta, omega = (parameters_to_vector(module.parameters()).detach() for module in (network, aux))
    state = LearnerState(squares=torch.zeros_like(theta), aux_squares=torch.zeros_like(omega))
    state.aux = aux.eval()
    return state


class Engine(ABC):
    """:param sums: The number of updates and their ``train/`` quantities are added to it."""

    backend: str

    def __init__(self, policy: ValuePolicy, state: LearnerState, sums: np.ndarray) -> None:
        self.policy, self.aux, self.sums = policy, state.get_submodule("aux"), sums
        self.squares = state.get_buffer("squares"), state.get_buffer("aux_squares")
        sizes = [sum(weights.numel() for weights in module.parameters()) for module in (policy.network, self.aux)]
        if sizes != list(map(len, self.squares)):
            raise ValueError(
                "The network has changed size, so its auxiliary weights and step sizes no longer fit. Build a new "
                "model, with net_arch or value_net_class in policy_kwargs."
            )

    @abstractmethod
    def update(self, block: Block, steps: Steps, settings: Settings) -> int:
        """
        Apply rows in order, and return how many were applied before one would have diverged.

        :param steps: The transitions that the block was made from.
        """


Vector = Tensor | np.ndarray


class Weights(NamedTuple):
    """The two sets of weights, as modules and as flat vectors."""

    policy: ValuePolicy
    aux: nn.Module
    theta: FlatWeights
    omega: FlatWeights

    @classmethod
    def of(cls, policy: ValuePolicy, aux: nn.Module) -> "Weights":
        return cls(policy, aux, FlatWeights(policy.network), FlatWeights(aux))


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
        policy, device = weights.policy, weights.theta.vector.device
        inputs = [torch.as_tensor(array[row : row + 1], device=device) for array in block[:6]]
        self._weights, self._inputs = weights, inputs[:3]
        self._value = policy.row_values(policy.network, *inputs[:3]).sum()
        self._next_value = policy.row_values(policy.network, *inputs[3:]).sum()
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
        policy, aux, _, omega = self._weights
        if isinstance(aux, AuxVector):
            return float(self.phi @ self.omega), self.phi
        value = policy.row_values(aux, *self._inputs).sum()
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


class TorchEngine(Engine):
    """Applies a rule's two directions: ``theta += step(G)`` and ``omega = project(omega + step(U))``."""

    backend = "torch"

    def __init__(
        self,
        policy: ValuePolicy,
        state: LearnerState,
        sums: np.ndarray,
        rule: Rule,
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        super().__init__(policy, state, sums)
        self.rule, self.optimizer, self.weights = rule, optimizer, Weights.of(policy, self.aux)

    @torch.enable_grad()
    def update(self, block: Block, steps: Steps, settings: Settings) -> int:
        normalizer, omega = self.policy.normalizer, self.weights.omega.vector
        for i in range(len(settings.rates)):
            row = settings.first + i
            normalizer.observe(torch.as_tensor(block.observations[row : row + 1], device=omega.device))
            reward = normalizer.admit(float(block.rewards[row])) / float(normalizer.scale)
            step = Step(self.weights, block, steps, row, reward)
            direction, aux_direction = follow(self.rule, step, self.weights)
            if not self._move(
                direction, torch.zeros_like(omega) if aux_direction is None else aux_direction, settings, i
            ):
                return i
            td_error = step.td_error * float(normalizer.scale)
            self.sums += [1, td_error * td_error, float(direction.norm()), float(omega.norm())]
        return len(settings.rates)

    def _move(self, direction: Tensor, aux_direction: Tensor, settings: Settings, i: int) -> bool:
        theta, omega = self.weights.theta, self.weights.omega
        moves = (theta, direction, settings.rates[i]), (omega, aux_direction, settings.aux_rates[i])
        if not all(is_safe(float(vector.norm()), rate) for _, vector, rate in moves):
            return False
        if self.optimizer is None:
            for (flat, vector, rate), squares in zip(moves, self.squares, strict=True):
                apply_step(
                    settings.step_rule, flat.vector, squares, vector * flat.trainable, rate, settings.n_updates + i
                )
        elif not apply_optimizer(self.optimizer, *moves):
            return False
        project(omega, 0.0, settings.radius)
        return True
