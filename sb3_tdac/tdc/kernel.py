"""``tdc.update.TorchLearner`` and the four built-in rules as a kernel."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.normalization import SCALE, admit
from sb3_tdac.core.state import LearnerState
from sb3_tdac.core.step_rules import is_safe
from sb3_tdac.kernels.hessian import hessian_product
from sb3_tdac.kernels.layout import ADJOINT, OUTPUT, CompiledNetwork, Unsupported
from sb3_tdac.kernels.network import forward, gradient
from sb3_tdac.kernels.normalization import normalize, observe
from sb3_tdac.kernels.step_rules import apply_step, dot, project
from sb3_tdac.tdc.block import Block
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.update import Settings
from tdac_envs.native.jit import Kernel, helper

RULES = ("TD", "TDC", "GTD2", "TDRC")
TD, TDC, GTD2, TDRC = range(4)


class CompiledLearner:
    """Holds views of the model's tensors."""

    backend = "compiled"
    _update: Any = None

    def __init__(self, policy: ValuePolicy, state: LearnerState, rule_name: str, sums: ndarray) -> None:
        rule, network = RULES.index(rule_name), CompiledNetwork(policy.network, 2)
        if rule in (TDC, GTD2) and network.layers["norm_epsilon"].any():
            raise Unsupported("the kernels have no Hessian of LayerNorm")
        if rule == TDRC:
            aux = CompiledNetwork(state.get_submodule("aux"), 1)
            aux_flat, aux_layers, aux_work = aux.flat, aux.layers, aux.work
        else:
            aux_flat, aux_layers, aux_work = FlatWeights(state.get_submodule("aux")), network.layers, network.work
        self._flats = network.flat, aux_flat
        squares, aux_squares = state.get_buffer("squares").numpy(), state.get_buffer("aux_squares").numpy()
        self._arrays: tuple[Any, ...] = (
            *(rule, network.layers, network.weights, network.work, squares, np.zeros_like(squares)),
            *(aux_layers, aux_flat.vector.numpy(), aux_work[0], aux_squares),
            *(np.zeros_like(aux_squares), np.zeros_like(aux_squares), *policy.normalizer.arrays(), sums),
        )

    def update(self, block: Block, settings: Settings) -> int:
        arguments = tuple(block[:6]), tuple(block[6:]), *settings, *self._arrays
        self._update = self._update or _update.entry_point(*arguments)
        return self._update(*arguments)


@Kernel
def _update(
    inputs: tuple[ndarray, ...],
    numbers: tuple[ndarray, ...],
    rates: ndarray,
    aux_rates: ndarray,
    step_rule: int,
    radius: float,
    kappa: float,
    n_updates: int,
    rule: int,
    layers: ndarray,
    theta: ndarray,
    work: ndarray,
    squares: ndarray,
    direction: ndarray,
    aux_layers: ndarray,
    omega: ndarray,
    aux_work: ndarray,
    aux_squares: ndarray,
    aux_direction: ndarray,
    origin: ndarray,
    observation_stats: ndarray,
    reward_stats: ndarray,
    counts: ndarray,
    sums: ndarray,
) -> int:
    observations, extras, heads, next_observations, next_extras, next_heads = inputs
    rewards, discounts, ratios = numbers
    real, here, there = theta.dtype.type, work[0], work[1]
    for row in range(len(rewards)):
        observe(observation_stats, counts, observations[row])
        reward = admit(reward_stats, counts, rewards[row]) / reward_stats[SCALE]
        normalize(observation_stats, counts, observations[row], here[0, OUTPUT])
        normalize(observation_stats, counts, next_observations[row], there[0, OUTPUT])
        n_inputs, rho, discount = observations.shape[1], ratios[row], discounts[row]
        value = _value(layers, theta, here, n_inputs, extras[row], heads[row])
        next_value = _value(layers, theta, there, n_inputs, next_extras[row], next_heads[row])
        td_error = reward + discount * next_value - value

        # Each rule's direction is `own * phi - discount * rho * expected * phi' - h`.
        expected, aux_factor = 0.0, 1.0
        if rule in (TDC, GTD2):
            phi = aux_direction
            _add_gradient(layers, theta, here, heads[row], 1.0, phi, 0.0)
            expected = dot(phi, omega)
            aux_factor = rho * td_error - expected
            own = real(rho * td_error if rule == TDC else expected)
            for i in range(len(direction)):
                direction[i] = own * phi[i]
            hessian_product(layers, theta, here, omega, direction, -aux_factor)
        else:
            _add_gradient(layers, theta, here, heads[row], rho * td_error, direction, 0.0)
        if rule == TDRC:
            for j in range(n_inputs):
                aux_work[0, OUTPUT, j] = here[0, OUTPUT, j]
            expected = _value(aux_layers, omega, aux_work, n_inputs, extras[row], heads[row])
            for i in range(len(omega)):
                aux_direction[i] = omega[i]
            _add_gradient(aux_layers, omega, aux_work, heads[row], rho * td_error - expected, aux_direction, -kappa)
        if rule != TD:
            _add_gradient(layers, theta, there, next_heads[row], -discount * rho * expected, direction, 1.0)

        norm = math.sqrt(dot(direction, direction))
        aux_norm = abs(aux_factor) * math.sqrt(dot(aux_direction, aux_direction))
        if not (is_safe(norm, rates[row]) and is_safe(aux_norm, aux_rates[row])):
            return row
        apply_step(step_rule, theta, squares, direction, 1.0, rates[row], n_updates + row)
        if rule != TD:
            apply_step(step_rule, omega, aux_squares, aux_direction, aux_factor, aux_rates[row], n_updates + row)
            project(omega, origin, radius)
            sums[3] += math.sqrt(dot(omega, omega))
        sums[0] += 1
        sums[1] += (td_error * reward_stats[SCALE]) ** 2
        sums[2] += norm
    return len(rewards)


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
