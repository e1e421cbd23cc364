"""What the two backends share, and the update in torch, for any rule, network and device. The kernel is held to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.normalization import admit
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, map_batch, take
from sb3_tdac.core.state import LearnerState
from sb3_tdac.core.step_rules import apply_optimizer, apply_step, is_safe, project
from sb3_tdac.core.weights import FlatWeights
from sb3_tdac.tdc.block import Block
from sb3_tdac.tdc.centering import BASELINE, LEVEL, N_MEANS, center, move_level
from sb3_tdac.tdc.policies import ValuePolicy

Vector = Tensor | np.ndarray
TRACES = ("trace", "aux_trace", "guess_trace")  # as attributes of a Step, and with a row for each stream in the state


class Settings(NamedTuple):
    """
    :param first: The row of the block to start from.
    :param rates: A step size for each row to apply, as has ``aux_rates``.
    :param has_level: Whether rewards are centred.
    :param level_pace: The level's step size, as a multiple of the value weights'.
    :param n_updates: Those made before these.
    """

    first: int
    rates: np.ndarray
    aux_rates: np.ndarray
    step_rule: int
    radius: float
    aux_regularization: float
    has_level: bool
    level_pace: float
    n_updates: int


class AuxVector(nn.Module):
    """The auxiliary weights of the rules that have no second network."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.omega = nn.Parameter(torch.zeros(size))


def new_state(network: nn.Module, aux: nn.Module) -> LearnerState:
    """What has been learnt, besides the policy. It has no traces until it is fitted to some streams."""
    theta, omega = (parameters_to_vector(module.parameters()).detach() for module in (network, aux))
    shapes = {"means": (N_MEANS,), "trace": (0, len(theta)), "aux_trace": (0, len(omega)), "guess_trace": (0,)}
    exact = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    state = LearnerState(exact, TRACES, squares=torch.zeros_like(theta), aux_squares=torch.zeros_like(omega))
    state.aux = aux.eval()
    return state


class Engine(ABC):
    """
    It owns the weights and statistics, and knows nothing of SB3.

    :param sums: The number of updates and their ``train/`` quantities are added to it.
    """

    backend: str

    def __init__(self, policy: ValuePolicy, state: LearnerState, sums: np.ndarray) -> None:
        self.policy = policy
        self.aux = state.get_submodule("aux")
        self.sums = sums
        self.means = state.get_buffer("means").numpy()
        self.traces = {name: state.get_buffer(name).numpy() for name in TRACES}
        self.squares = state.get_buffer("squares"), state.get_buffer("aux_squares")
        sizes = [sum(weights.numel() for weights in module.parameters()) for module in (policy.network, self.aux)]
        if sizes != list(map(len, self.squares)):
            raise ValueError(
                "The network has changed size, so its auxiliary weights and step sizes no longer fit. Build a new "
                "model, with net_arch or value_net_class in policy_kwargs."
            )

    def update(self, block: Block, steps: Steps, settings: Settings) -> int:
        """
        Apply rows in order, and return how many were applied before one would have diverged.

        :param steps: The transitions that the block was made from.
        """
        if not self.policy.has_level:
            return self._update(block, steps, settings)
        self.means[LEVEL] = self.policy.level.item()  # It is part of every value, so the policy keeps it.
        try:
            return self._update(block, steps, settings)
        finally:
            self.policy.level.fill_(self.means[LEVEL])

    @abstractmethod
    def _update(self, block: Block, steps: Steps, settings: Settings) -> int: ...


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
    With ``center_rewards``, the level has been taken off both.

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
    :ivar trace_decay: Lambda, or 0 if the stream's next transition does not follow on from this one.
    :ivar baseline: The running mean of ``aux_value`` if rewards are centred, and otherwise 0.
    """

    def __init__(
        self,
        weights: Weights,
        block: Block,
        steps: Steps,
        row: int,
        reward: float,
        baseline: float,
        traces: dict[str, np.ndarray],
    ) -> None:
        policy = weights.policy
        inputs = [torch.as_tensor(array[row : row + 1], device=weights.theta.vector.device) for array in block[:6]]
        self._weights = weights
        self._inputs = inputs[:3]
        self._traces = traces
        self._carry = float(block.carries[row])
        self._value = policy.row_values(policy.network, *inputs[:3]).sum()
        self._next_value = policy.row_values(policy.network, *inputs[3:]).sum()
        self.observation = _row(steps.observations, row)
        self.action = _row(steps.actions, row)
        self.next_observation = _row(steps.next_observations, row)
        self.stream = int(steps.streams[row])
        self.episode_start = bool(steps.starts[row])
        self.reward = reward
        self.discount = float(block.discounts[row])
        self.rho = float(block.ratios[row])
        self.value = self._value.item()
        self.next_value = self._next_value.item()
        self.td_error = reward + self.discount * self.next_value - self.value
        self.omega = weights.omega.vector.clone()
        self.trace_decay = float(block.decays[row])
        self.baseline = baseline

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
    def hessian_omega(self) -> Tensor:
        """:meta private:"""
        return self.hessian_product(self.omega)

    @cached_property
    def trace(self) -> Tensor:
        """The eligibility trace, ``rho (gamma lambda trace + phi)``."""
        return self._traced("trace", self.phi)

    @cached_property
    def aux_trace(self) -> Tensor:
        """The trace of the Hessian times omega, or under TDRC of ``aux_gradient``."""
        return self._traced("aux_trace", self.hessian_omega if self._has_aux_vector else self.aux_gradient)

    @cached_property
    def guess_trace(self) -> float:
        """The trace of ``aux_value``."""
        if self._has_aux_vector:
            return float(self.trace @ self.omega)
        return float(self._traced("guess_trace", self.omega.new_tensor(self.aux_value)))

    def _traced(self, name: str, newest: Tensor) -> Tensor:
        if not self._carry:
            return self.rho * newest
        return self.rho * newest + self._carry * torch.as_tensor(self._traces[name][self.stream]).to(newest)

    @property
    def _has_aux_vector(self) -> bool:
        return isinstance(self._weights.aux, AuxVector)

    @cached_property
    def _aux(self) -> tuple[float, Tensor]:
        if self._has_aux_vector:
            return float(self.phi @ self.omega), self.phi
        policy, aux, _, omega = self._weights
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
    array = given if isinstance(given, Tensor) else np.array(given)
    shape = tuple(flat.vector.shape)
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
    """A copy, since the log or the rows for an interval hold the original."""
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
        self.rule = rule
        self.optimizer = optimizer
        self.weights = Weights.of(policy, self.aux)

    @torch.enable_grad()
    def _update(self, block: Block, steps: Steps, settings: Settings) -> int:
        omega = self.weights.omega.vector
        for i in range(len(settings.rates)):
            row = settings.first + i
            n_updates = settings.n_updates + i
            rates = settings.rates[i], settings.aux_rates[i]
            reward = self._admit(block, row, settings.has_level, n_updates)
            scale = float(self.policy.normalizer.scale)
            baseline = self.means.item(BASELINE) / scale
            step = Step(self.weights, block, steps, row, reward / scale, baseline, self.traces)
            direction, aux_direction = follow(self.rule, step, self.weights)
            guess_trace = step.guess_trace if settings.has_level and aux_direction is not None else 0.0
            if aux_direction is None:
                aux_direction = torch.zeros_like(omega)
            if not self._move(direction, aux_direction, rates, settings, n_updates):
                return i
            if step.trace_decay:
                for name in vars(step).keys() & TRACES:  # those that the rule has read
                    trace = torch.as_tensor(getattr(step, name), dtype=torch.float64)
                    self.traces[name][step.stream] = trace.numpy(force=True)
            td_error = scale * step.td_error
            if settings.has_level:
                signals = step.rho * td_error, scale * guess_trace, block.spans[row], step.rho
                move_level(
                    self.means, *signals, settings.level_pace * rates[0], rates[1], settings.step_rule, n_updates
                )
            self.sums += [1, td_error * td_error, float(direction.norm()), float(omega.norm())]
        return len(settings.rates)

    def _admit(self, block: Block, row: int, has_level: bool, n_updates: int) -> float:
        """Add a row to the statistics, and return its reward as the rule is to get it, in the environment's units."""
        normalizer = self.policy.normalizer
        normalizer.observe(torch.as_tensor(block.observations[row : row + 1], device=normalizer.scale.device))
        reward = block.rewards[row]
        with normalizer.host_arrays() as (_, stats, counts):
            if has_level:
                return float(center(self.means, stats, counts, reward, block.spans[row], block.ratios[row], n_updates))
            return float(admit(stats, counts, reward))

    def _move(
        self, direction: Tensor, aux_direction: Tensor, rates: tuple[float, float], settings: Settings, n_updates: int
    ) -> bool:
        moves = (self.weights.theta, direction, rates[0]), (self.weights.omega, aux_direction, rates[1])
        if not all(is_safe(float(vector.norm()), rate) for _, vector, rate in moves):
            return False
        if self.optimizer is None:
            for (flat, vector, rate), squares in zip(moves, self.squares, strict=True):
                apply_step(settings.step_rule, flat.vector, squares, vector * flat.trainable, rate, n_updates)
        elif not apply_optimizer(self.optimizer, *moves):
            return False
        project(self.weights.omega, 0.0, settings.radius)
        return True
