"""``reference.StacReference`` as kernels."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.step_rules import is_safe
from sb3_tdac.kernels.actions import choose, log_odds, score
from sb3_tdac.kernels.lanes import WIDTH
from sb3_tdac.kernels.layout import ADJOINT, OUTPUT, CompiledNetwork, TracedNetwork
from sb3_tdac.kernels.network import add_gradient, backward, forward, square
from sb3_tdac.kernels.normalization import normalize, observe
from sb3_tdac.kernels.step_rules import apply_step, project, trace_and_step
from sb3_tdac.learning.engine import Resources
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.stac.context import ACTOR_RATE, CRITIC_RATE, Context
from sb3_tdac.stac.engine import StacEngine
from sb3_tdac.stac.rules import (
    anchor,
    begin_action,
    copy,
    enter_step,
    finish_update,
    note_value,
    td_error,
)
from tdac_envs.compiler.jit import Kernel, helper
from tdac_envs.compiler.pointers import pin

_FIRST: Any = np.int64(0)  # A plain 0 would have its own copy of each helper compiled.
DIRECTION, TRACE = range(2)  # entries of `TracedNetwork.norms`


class Groups(NamedTuple):
    """
    What the kernels take: a pinned :class:`Context`, two pinned networks, and ``ActionHead.components``.

    :param means_before: Room for the weights at ``Context.mean_places``.
    """

    context: Any
    actor: Any
    critic: Any
    head: ndarray
    critic_centre: ndarray
    means_before: ndarray


class StacKernels(StacEngine):
    """Holds views of the model's tensors. Nothing is compiled before :meth:`prepare`."""

    backend = "compiled"

    def __init__(self, parts: Parts, resources: Resources, paces_means: bool) -> None:
        super().__init__(parts, resources, paces_means)
        n_streams = len(self.context.streams)
        actor = CompiledNetwork(parts.actor, n_streams, (parts.encoder.size, parts.head.n_outputs))
        critic = CompiledNetwork(parts.critic, n_streams, (parts.encoder.size, 1))
        self.actor_vector = actor.flat.vector
        self._networks = self._traced("actor", actor), self._traced("critic", critic)

    def clear_traces(self) -> None:
        super().clear_traces()
        for network in self._networks:
            network.norms[:] = 0

    def _kernels(self) -> tuple[Kernel, Kernel, Any]:
        context = pin(self.context._replace(exchange=pin(self.inputs)))
        centre = self.tensors["critic_centre"].numpy()
        before = np.zeros(self.context.mean_places.shape, centre.dtype)
        actor, critic = map(pin, self._networks)
        return _act, _update, pin(Groups(context, actor, critic, self.components, centre, before))

    def _traced(self, name: str, network: CompiledNetwork) -> TracedNetwork:
        traces, squares = self.tensors[f"{name}_traces"].numpy(), self.tensors[f"{name}_squares"].numpy()
        scratch = np.zeros(len(squares) + 2 * WIDTH, squares.dtype)
        norms = np.array([0, np.sqrt(np.square(traces[0], dtype=np.float64).sum())])
        return TracedNetwork(network.layers, network.weights, network.work, traces, squares, scratch, norms)


@Kernel
def _act(groups: Groups) -> bool:
    context, actor = groups.context, groups.actor
    for index in range(len(context.streams)):
        if begin_action(context, index):
            _run(context, actor, index, context.observations[index])
            stream, outputs = context.streams[index], actor.work[index, -1, OUTPUT]
            mask, action = context.masks[index], context.actions[index]
            draws = context.noise[index]
            if context.settings.is_validating:
                draws = draws[:0]
            if not choose(groups.head, outputs, mask, draws, action):
                return False
            stream.is_long_shot = log_odds(groups.head, outputs, mask, action) < context.settings.long_shot_log_odds
            stream.is_fresh = True
        copy(context.actions[index], context.exchange.actions[index])
    return True


@Kernel
def _update(groups: Groups) -> bool:
    context, actor, critic = groups.context, groups.actor, groups.critic
    n_due = enter_step(context)
    if n_due == 0:
        return True
    actor_norm = critic_norm = 0.0
    for index in range(len(context.streams)):
        if context.streams[index].is_due:
            actor_norm, critic_norm = _differentiate(groups, index, n_due)
    actor_rate = context.exchange.rates[ACTOR_RATE] * context.settings.actor_pace
    critic_rate, offset = context.exchange.rates[CRITIC_RATE] * context.settings.critic_pace, anchor(context)
    is_actor_safe = is_safe(_prepare(context, actor, 0.0, actor_norm), actor_rate)
    if not (is_actor_safe and is_safe(_prepare(context, critic, offset, critic_norm), critic_rate)):
        return False
    _move_actor(groups, actor_rate)
    _move(context, critic, offset, critic_rate, context.clock[0])
    project(critic.weights, groups.critic_centre, context.settings.radius)
    for index in range(len(context.streams)):
        stream = context.streams[index]
        stream.is_fresh = False
        if stream.is_due:
            if stream.ending != CONTINUED:
                _clear(actor, index)
                _clear(critic, index)
            following = context.exchange.next_observations[index]
            observe(context.observation_stats, context.counts, following, context.settings.forgetting)
    finish_update(context, n_due, critic.norms[DIRECTION], actor.norms[DIRECTION])
    return True


@helper
def _move_actor(groups: Groups, rate: float) -> None:
    context, actor = groups.context, groups.actor
    if context.streams[0].is_overridden:  # which only a lone stream can be
        _clear(actor, _FIRST)
        actor.norms[DIRECTION] = 0
        return
    weights, places, before = actor.weights, context.mean_places, groups.means_before
    for i in range(len(places)):
        if context.mean_paces[i] < 1:
            for j in range(places.shape[1]):
                before[i, j] = weights[places[i, j]]
    _move(context, actor, 0.0, rate, context.clock[0] - int(context.estimates.n_overridden))
    for i in range(len(places)):
        pace = before.dtype.type(context.mean_paces[i])
        if context.mean_paces[i] < 1:
            for j in range(places.shape[1]):
                weights[places[i, j]] = before[i, j] + pace * (weights[places[i, j]] - before[i, j])


@helper
def _run(context: Context, network: TracedNetwork, index: int, observation: ndarray) -> float:
    """The forward pass in a stream's workspace. Returns the first output."""
    work = network.work[index]
    normalize(context.observation_stats, context.counts, observation, work[0, OUTPUT])
    forward(network.layers, network.weights, work)
    return np.float64(work[-1, OUTPUT, 0])


@helper
def _differentiate(groups: Groups, index: int, n_due: int) -> tuple[float, float]:
    """Find a stream's TD error and run both backward passes. Returns the norms of the two gradients."""
    context, actor, critic = groups.context, groups.actor, groups.critic
    stream, work = context.streams[index], actor.work[index]
    next_value = _run(context, critic, index, context.exchange.next_observations[index])
    value = _run(context, critic, index, context.observations[index])
    error = td_error(context, stream, value, next_value)
    note_value(context, value, n_due)
    critic.work[index, -1, ADJOINT, 0] = 1
    critic_sq = backward(critic.layers, critic.weights, critic.work[index])
    if not stream.is_fresh:
        _run(context, actor, index, context.observations[index])
    for i in range(len(groups.head)):
        if context.mean_places.shape[1] > 0 and groups.head[i].n_values == 0:
            context.spread_totals[i] += work[-1, OUTPUT, groups.head[i].spread_at] / n_due
    bonus = context.settings.ent_coef * np.sign(error)
    score(groups.head, work[-1, OUTPUT], context.masks[index], context.actions[index], bonus, work[-1, ADJOINT])
    return math.sqrt(backward(actor.layers, actor.weights, work)), math.sqrt(critic_sq)


@helper
def _prepare(context: Context, network: TracedNetwork, offset: float, gradient_norm: float) -> float:
    """
    The norm of the direction ``mean((delta - offset) z)``, with the weights untouched. Several streams leave that
    direction in the scratch vector. A lone one returns a bound, and leaves its trace for the walk in :func:`_move`.
    """
    decay, n_streams, scratch = context.settings.trace_decay, len(context.streams), network.scratch
    if n_streams == 1:
        return abs(context.streams[0].td_error - offset) * (decay * network.norms[TRACE] + gradient_norm)
    for i in range(len(scratch)):
        scratch[i] = 0
    for index in range(n_streams):
        if context.streams[index].is_due:
            trace = network.traces[index]
            weight = scratch.dtype.type((context.streams[index].td_error - offset) / n_streams)
            add_gradient(network.layers, network.work[index], trace, decay)
            for i in range(len(trace)):
                scratch[i] += weight * trace[i]
    network.norms[DIRECTION] = math.sqrt(square(scratch, len(network.squares)))
    return network.norms[DIRECTION]


@helper
def _move(context: Context, network: TracedNetwork, offset: float, size: float, n_updates: int) -> None:
    rule, error = context.settings.rule, context.streams[0].td_error - offset
    if len(context.streams) > 1:
        apply_step(
            rule, network.weights, network.squares, network.scratch[: len(network.squares)], 1.0, size, n_updates
        )
        return
    norm = math.sqrt(trace_and_step(network, context.settings.trace_decay, rule, error, size, n_updates))
    network.norms[DIRECTION], network.norms[TRACE] = abs(error) * norm, norm


@helper
def _clear(network: TracedNetwork, index: int) -> None:
    trace = network.traces[index]
    for i in range(len(trace)):
        trace[i] = 0
    network.norms[TRACE] = 0
