"""``reference.TorchEngine`` and the four built-in rules as a kernel."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.normalization import SCALE, admit, normalize, observe
from sb3_tdac.core.record import Steps
from sb3_tdac.core.state import LearnerState
from sb3_tdac.core.step_rules import is_safe
from sb3_tdac.core.weights import FlatWeights
from sb3_tdac.kernels.hessian import hessian_product
from sb3_tdac.kernels.layout import ADJOINT, IDENTITY, OUTPUT, CompiledNetwork
from sb3_tdac.kernels.network import NEGLIGIBLE, forward, gradient
from sb3_tdac.kernels.step_rules import apply_step, dot, project
from sb3_tdac.tdc.block import Block
from sb3_tdac.tdc.centering import BASELINE, center, move_level
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.reference import Engine, Settings
from tdac_envs.compiler.jit import CompileError, Kernel, helper, inlined

RULES = ("TD", "TDC", "GTD2", "TDRC")
TD, TDC, GTD2, TDRC = range(4)


class Learnt(NamedTuple):
    """
    One set of weights. Auxiliary weights that are no network borrow the value network's ``layers`` and ``work``.

    :param traces: A row for each stream; none without traces.
    :param direction: Room for an update's direction, as ``spare`` is for any other such vector.
    """

    layers: ndarray
    weights: ndarray
    work: ndarray
    squares: ndarray
    traces: ndarray
    direction: ndarray
    spare: ndarray

    @classmethod
    def of(cls, network: CompiledNetwork, weights: ndarray, squares: ndarray, traces: ndarray) -> "Learnt":
        return cls(network.layers, weights, network.work, squares, traces, *np.zeros((2, len(squares)), squares.dtype))


class Shared(NamedTuple):
    """
    What belongs to neither set of weights.

    :param origin: Zeros, the centre of the auxiliary weights' ball.
    """

    rule: int
    origin: ndarray
    guess_traces: ndarray
    means: ndarray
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
        rule = RULES.index(rule_name)
        network = aux = CompiledNetwork(policy.network, 2, policy.sizes)
        if rule == TDRC:
            aux = CompiledNetwork(self.aux, 1, policy.sizes)
            omega = aux.flat.vector.numpy()
        else:
            omega = FlatWeights(self.aux).vector.numpy()
        squares, aux_squares = (tensor.numpy() for tensor in self.squares)
        trace, aux_trace, guess_trace = self.traces.values()
        self._groups = (
            Learnt.of(network, network.weights, squares, trace),
            Learnt.of(aux, omega, aux_squares, aux_trace),
            Shared(rule, np.zeros_like(omega), guess_trace, self.means, *policy.normalizer.arrays(), sums),
        )

    def _update(self, block: Block, steps: Steps, settings: Settings) -> int:
        try:
            self._kernel = self._kernel or _update.entry_point(block, settings, *self._groups)
        except CompileError as error:
            return self._successor(error).update(block, steps, settings)
        return self._kernel(block, settings, *self._groups)


@Kernel
def _update(block: Block, settings: Settings, main: Learnt, aux: Learnt, shared: Shared) -> int:
    """Each rule's direction is ``own * phi - following * phi' - h``, and what earlier steps left in the traces."""
    rule, means, stats = shared.rule, shared.means, shared.reward_stats
    layers, theta, omega = main.layers, main.weights, aux.weights
    here, there, aux_here = main.work[0], main.work[1], aux.work[0]
    n_inputs = block.observations.shape[1]
    has_aux_vector = rule in (TDC, GTD2)
    for i in range(len(settings.rates)):
        row = settings.first + i
        n_updates = settings.n_updates + i
        heads, rho, discount = block.heads[row], block.ratios[row], block.discounts[row]
        observe(shared.observation_stats, shared.counts, block.observations[row])
        if settings.has_level:
            reward = center(means, stats, shared.counts, block.rewards[row], block.spans[row], rho, n_updates)
        else:
            reward = admit(stats, shared.counts, block.rewards[row])
        scale = stats[SCALE]
        normalize(shared.observation_stats, shared.counts, block.observations[row], here[0, OUTPUT])
        normalize(shared.observation_stats, shared.counts, block.next_observations[row], there[0, OUTPUT])
        value = _value(layers, theta, here, n_inputs, block.extras[row], heads)
        next_value = _value(layers, theta, there, n_inputs, block.next_extras[row], block.next_heads[row])
        td_error = reward / scale + discount * next_value - value
        baseline = rho * means[BASELINE] / scale

        guess = 0.0
        own = rho * td_error - baseline
        aux_factor = 1.0
        if has_aux_vector:
            phi = aux.direction
            _add_gradient(layers, theta, here, heads, 1.0, phi, 0.0)
            guess = dot(phi, omega)
            aux_factor = rho * td_error - guess
            if rule == GTD2:
                own = guess - baseline
            _scale(phi, own, main.direction)
            if len(layers) > 1 or layers[0].activation != IDENTITY:  # A linear network has no curvature.
                hessian_product(layers, theta, here, omega, main.direction, -aux_factor)
        else:
            _add_gradient(layers, theta, here, heads, own, main.direction, 0.0)
        if rule == TDRC:
            _scale(here[0, OUTPUT, :n_inputs], 1.0, aux_here[0, OUTPUT])
            guess = _value(aux.layers, omega, aux_here, n_inputs, block.extras[row], heads)
            _scale(omega, -settings.aux_regularization, aux.direction)
            _add_gradient(aux.layers, omega, aux_here, heads, rho * td_error - guess, aux.direction, 1.0)
        guess_trace = rho * guess
        if len(main.traces):
            _scale(aux.direction, aux_factor, aux.direction)
            aux_factor = 1.0
            guess_trace = _follow_traces(block, row, main, aux, shared, td_error, guess)
        if rule != TD:
            following = discount * ((1 - block.decays[row]) * guess_trace - baseline)
            _add_gradient(layers, theta, there, block.next_heads[row], -following, main.direction, 1.0)

        rate, aux_rate = settings.rates[i], settings.aux_rates[i]
        norm = math.sqrt(dot(main.direction, main.direction))
        aux_norm = abs(aux_factor) * math.sqrt(dot(aux.direction, aux.direction))
        if not (is_safe(norm, rate) and is_safe(aux_norm, aux_rate)):
            return i
        apply_step(settings.step_rule, theta, main.squares, main.direction, 1.0, rate, n_updates)
        if rule != TD:
            apply_step(settings.step_rule, omega, aux.squares, aux.direction, aux_factor, aux_rate, n_updates)
            project(omega, shared.origin, settings.radius)
            shared.sums[3] += math.sqrt(dot(omega, omega))
        td_error *= scale
        if settings.has_level:
            span, step_rule = block.spans[row], settings.step_rule
            rate *= settings.level_pace
            move_level(means, rho * td_error, scale * guess_trace, span, rho, rate, aux_rate, step_rule, n_updates)
        shared.sums[0] += 1
        shared.sums[1] += td_error * td_error
        shared.sums[2] += norm
    return len(settings.rates)


@helper
def _follow_traces(
    block: Block, row: int, main: Learnt, aux: Learnt, shared: Shared, td_error: float, guess: float
) -> float:
    """Add what earlier steps left to both directions, and this step to the traces. Return the guesses' trace."""
    rule, stream, heads = shared.rule, block.streams[row], block.heads[row]
    rho, carry = block.ratios[row], block.carries[row]
    trace, aux_trace = main.traces[stream], aux.traces[stream]
    if rule != GTD2:
        _add(trace, carry * td_error, main.direction)
    if rule == TDRC:
        _add(aux_trace, carry * td_error, aux.direction)
    elif rule != TD:
        _add(trace, carry * td_error, aux.direction)
        _add(aux_trace, -carry * td_error, main.direction)
    _add_gradient(main.layers, main.weights, main.work[0], heads, 1.0, main.spare, 0.0)
    _accumulate(trace, carry, rho, main.spare)
    if rule == TD:
        return 0.0
    if rule == TDRC:
        _add_gradient(aux.layers, aux.weights, aux.work[0], heads, 1.0, aux.spare, 0.0)
        _accumulate(aux_trace, carry, rho, aux.spare)
        shared.guess_traces[stream] = carry * shared.guess_traces[stream] + rho * guess
        return shared.guess_traces[stream]
    _scale(shared.origin, 1.0, aux.spare)
    hessian_product(main.layers, main.weights, main.work[0], aux.weights, aux.spare, 1.0)
    _accumulate(aux_trace, carry, rho, aux.spare)
    return dot(trace, aux.weights)


@inlined
def _scale(vector: ndarray, factor: float, out: ndarray) -> None:
    by = out.dtype.type(factor)
    for j in range(len(vector)):
        out[j] = by * vector[j]


@helper
def _add(vector: ndarray, factor: float, out: ndarray) -> None:
    for j in range(len(vector)):
        out[j] += factor * vector[j]


@helper
def _accumulate(trace: ndarray, carry: float, rho: float, newest: ndarray) -> None:
    for j in range(len(trace)):
        total = carry * trace[j] + rho * newest[j]
        trace[j] = total if abs(total) > NEGLIGIBLE else 0.0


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
