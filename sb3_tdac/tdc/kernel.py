"""``reference.TorchEngine`` and the four built-in rules as a kernel."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.normalization import SCALE, admit
from sb3_tdac.core.record import Steps
from sb3_tdac.core.state import LearnerState
from sb3_tdac.core.step_rules import is_safe
from sb3_tdac.kernels.hessian import hessian_product
from sb3_tdac.kernels.layout import ADJOINT, OUTPUT, CompiledNetwork, Unsupported
from sb3_tdac.kernels.network import forward, gradient
from sb3_tdac.kernels.normalization import normalize, observe
from sb3_tdac.kernels.step_rules import apply_step, dot, project
from sb3_tdac.tdc.block import Block
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.reference import Engine, Settings
from tdac_envs.compiler.jit import CompileError, Kernel, helper

RULES = ("TD", "TDC", "GTD2", "TDRC")
TD, TDC, GTD2, TDRC = range(4)


class Learnt(NamedTuple):
    """
    One set of weights. Auxiliary weights that are no network borrow the value network's ``layers`` and ``work``.

    :param direction: Room for an update's direction.
    """

    layers: ndarray
    weights: ndarray
    work: ndarray
    squares: ndarray
    direction: ndarray


class Book(NamedTuple):
    """:param origin: Zeros, the centre of the auxiliary weights' ball."""

    rule: int
    origin: ndarray
    observation_stats: ndarray
    reward_stats: ndarray
    counts: ndarray
    sums: ndarray


class CompiledEngine(Engine):
    """
    Holds views of the model's tensors. Nothing is compiled until it first updates.

    :param successor: Gives the engine that takes over if compiling fails.
    """

    backend = "compiled"
    _kernel: Any = None

    def __init__(
        self,
        policy: ValuePolicy,
        state: LearnerState,
        sums: ndarray,
        rule_name: str,
        successor: Callable[[CompileError], Engine],
    ) -> None:
        super().__init__(policy, state, sums)
        self._successor = successor
        rule, network = RULES.index(rule_name), CompiledNetwork(policy.network, 2, policy.sizes)
        if rule in (TDC, GTD2) and network.layers["norm_epsilon"].any():
            raise Unsupported("the kernels have no Hessian of LayerNorm")
        aux = CompiledNetwork(self.aux, 1, policy.sizes) if rule == TDRC else network
        omega = (aux.flat if rule == TDRC else FlatWeights(self.aux)).vector.numpy()
        squares, aux_squares = (tensor.numpy() for tensor in self.squares)
        self._groups = (
            Learnt(network.layers, network.weights, network.work, squares, np.zeros_like(squares)),
            Learnt(aux.layers, omega, aux.work, aux_squares, np.zeros_like(omega)),
            Book(rule, np.zeros_like(omega), *policy.normalizer.arrays(), sums),
        )

    def update(self, block: Block, steps: Steps, settings: Settings) -> int:
        try:
            self._kernel = self._kernel or _update.entry_point(block, settings, *self._groups)
        except CompileError as error:
            return self._successor(error).update(block, steps, settings)
        return self._kernel(block, settings, *self._groups)


@Kernel
def _update(block: Block, settings: Settings, main: Learnt, aux: Learnt, book: Book) -> int:
    rule, layers, theta, omega, direction = book.rule, main.layers, main.weights, aux.weights, main.direction
    here, there, aux_here, n_inputs = main.work[0], main.work[1], aux.work[0], block.observations.shape[1]
    for i in range(len(settings.rates)):
        row = settings.first + i
        heads, rho, discount = block.heads[row], block.ratios[row], block.discounts[row]
        observe(book.observation_stats, book.counts, block.observations[row])
        reward = admit(book.reward_stats, book.counts, block.rewards[row]) / book.reward_stats[SCALE]
        normalize(book.observation_stats, book.counts, block.observations[row], here[0, OUTPUT])
        normalize(book.observation_stats, book.counts, block.next_observations[row], there[0, OUTPUT])
        value = _value(layers, theta, here, n_inputs, block.extras[row], heads)
        next_value = _value(layers, theta, there, n_inputs, block.next_extras[row], block.next_heads[row])
        td_error = reward + discount * next_value - value

        # Each rule's direction is `own * phi - discount * rho * expected * phi' - h`.
        expected, aux_factor = 0.0, 1.0
        if rule in (TDC, GTD2):
            phi = aux.direction
            _add_gradient(layers, theta, here, heads, 1.0, phi, 0.0)
            expected = dot(phi, omega)
            aux_factor = rho * td_error - expected
            own = theta.dtype.type(rho * td_error if rule == TDC else expected)
            for j in range(len(direction)):
                direction[j] = own * phi[j]
            hessian_product(layers, theta, here, omega, direction, -aux_factor)
        else:
            _add_gradient(layers, theta, here, heads, rho * td_error, direction, 0.0)
        if rule == TDRC:
            for j in range(n_inputs):
                aux_here[0, OUTPUT, j] = here[0, OUTPUT, j]
            expected = _value(aux.layers, omega, aux_here, n_inputs, block.extras[row], heads)
            for j in range(len(omega)):
                aux.direction[j] = omega[j]
            surprise = rho * td_error - expected
            _add_gradient(aux.layers, omega, aux_here, heads, surprise, aux.direction, -settings.aux_regularization)
        if rule != TD:
            _add_gradient(layers, theta, there, block.next_heads[row], -discount * rho * expected, direction, 1.0)

        rate, aux_rate, n_updates = settings.rates[i], settings.aux_rates[i], settings.n_updates + i
        norm = math.sqrt(dot(direction, direction))
        aux_norm = abs(aux_factor) * math.sqrt(dot(aux.direction, aux.direction))
        if not (is_safe(norm, rate) and is_safe(aux_norm, aux_rate)):
            return i
        apply_step(settings.step_rule, theta, main.squares, direction, 1.0, rate, n_updates)
        if rule != TD:
            apply_step(settings.step_rule, omega, aux.squares, aux.direction, aux_factor, aux_rate, n_updates)
            project(omega, book.origin, settings.radius)
            book.sums[3] += math.sqrt(dot(omega, omega))
        book.sums[0] += 1
        book.sums[1] += (td_error * book.reward_stats[SCALE]) ** 2
        book.sums[2] += norm
    return len(settings.rates)


@helper
def _value(layers: ndarray, weights: ndarray, work: ndarray, n_inputs: int, extras: ndarray, heads: ndarray) -> float:
    """The first ``n_inputs`` inputs are already in place."""
    for j in range(len(extras)):
        work[0, OUTPUT, n_inputs + j] = extras[j]
    forward(layers, weights, work)
    value = 0.0
    for k in range(len(heads)):
        value += heads[k] * work[len(layers), OUTPUT, k]
    return value


@helper
def _add_gradient(
    layers: ndarray, weights: ndarray, work: ndarray, heads: ndarray, factor: float, out: ndarray, decay: float
) -> None:
    for k in range(len(heads)):
        work[len(layers), ADJOINT, k] = factor * heads[k]
    gradient(layers, weights, work, out, decay)
