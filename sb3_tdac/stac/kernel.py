"""``reference.StacReference`` as kernels."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.normalization import normalize, observe
from sb3_tdac.core.record import CONTINUED, copy
from sb3_tdac.core.step_rules import is_safe
from sb3_tdac.kernels.actions import choose, log_odds, score
from sb3_tdac.kernels.lanes import WIDTH
from sb3_tdac.kernels.layout import ADJOINT, OUTPUT, CompiledNetwork, TracedNetwork
from sb3_tdac.kernels.network import backward, forward
from sb3_tdac.kernels.step_rules import project, trace_and_step
from sb3_tdac.learning.engine import Resources
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.stac.context import CRITIC_RATE, Context
from sb3_tdac.stac.engine import StacEngine
from sb3_tdac.stac.rules import (
    actor_rate,
    batch_size,
    begin_action,
    count_update,
    enter_step,
    finish_step,
    td_error,
)
from tdac_envs.compiler.jit import Kernel, helper
from tdac_envs.compiler.pointers import pin


class Groups(NamedTuple):
    """
    What the kernels take: a pinned :class:`Context`, two pinned networks, and ``ActionHead.components``.

    :param actor_rates: For each stream, between its backward passes and its step.
    :param is_fresh: For each stream, whether its workspace holds the activations of the actor as it now is.
    """

    context: Any
    actor: Any
    critic: Any
    head: ndarray
    critic_centre: ndarray
    actor_rates: ndarray
    is_fresh: ndarray


class StacKernels(StacEngine):
    """Holds views of the model's tensors. Nothing is compiled before ``prepare``."""

    backend = "compiled"

    def __init__(self, parts: Parts, resources: Resources) -> None:
        super().__init__(parts, resources)
        actor = CompiledNetwork(parts.actor, resources.n_streams, (parts.encoder.size, parts.head.n_outputs))
        critic = CompiledNetwork(parts.critic, resources.n_streams, (parts.encoder.size, 1))
        self.actor_vector = actor.flat.vector
        self._networks = self._traced("actor", actor), self._traced("critic", critic)

    def clear_traces(self) -> None:
        super().clear_traces()
        for network in self._networks:
            network.norms[:] = 0

    def _kernels(self) -> tuple[Kernel, Kernel, Any]:
        context = pin(self.context._replace(exchange=pin(self.inputs)))
        actor, critic = map(pin, self._networks)
        scratch = np.zeros(self.resources.n_streams), np.zeros(self.resources.n_streams, bool)
        centre = self.tensors["critic_centre"].numpy()
        return _act, _update, pin(Groups(context, actor, critic, self.components, centre, *scratch))

    def _traced(self, name: str, network: CompiledNetwork) -> TracedNetwork:
        traces, squares = self.tensors[f"{name}_traces"].numpy(), self.tensors[f"{name}_squares"].numpy()
        scratch = np.zeros(len(squares) + 2 * WIDTH, squares.dtype)
        norms = np.linalg.norm(traces.astype(np.float64), axis=1)
        return TracedNetwork(network.layers, network.weights, network.work, traces, squares, scratch, norms)


@Kernel
def _act(groups: Groups) -> bool:
    context, actor = groups.context, groups.actor
    for index in range(len(context.streams)):
        if begin_action(context, index):
            _run(context, actor, index, context.observations[index])
            outputs, mask, action = actor.work[index, -1, OUTPUT], context.masks[index], context.actions[index]
            draws = context.noise[index]
            if context.settings.is_validating:
                draws = draws[:0]
            if not choose(groups.head, outputs, mask, draws, action):
                return False
            odds = log_odds(groups.head, outputs, mask, action)
            context.streams[index].is_unlikely = odds < context.settings.unlikely_log_odds
            groups.is_fresh[index] = len(context.streams) == 1
        copy(context.actions[index], context.exchange.actions[index])
    return True


@Kernel
def _update(groups: Groups) -> bool:
    context = groups.context
    size = batch_size(context)
    for first in range(0, len(context.streams), size):
        n_due = 0
        for index in range(first, first + size):
            if enter_step(context, index):
                n_due += 1
                if not _differentiate(groups, index):
                    return False
        if n_due:
            for index in range(first, first + size):
                if context.streams[index].is_due:
                    _move(groups, index, 1 / size)
            project(groups.critic.weights, groups.critic_centre, context.settings.radius)
            count_update(context)
    return True


@helper
def _run(context: Context, network: TracedNetwork, index: int, observation: ndarray) -> float:
    """The forward pass in a stream's workspace. Returns the first output."""
    work = network.work[index]
    normalize(context.observation_stats, context.counts, observation, work[0, OUTPUT])
    forward(network.layers, network.weights, work)
    return np.float64(work[-1, OUTPUT, 0])


@helper
def _differentiate(groups: Groups, index: int) -> bool:
    """Find a stream's TD error and run both backward passes. False if its step would diverge."""
    context, actor, critic = groups.context, groups.actor, groups.critic
    settings, stream, work = context.settings, context.streams[index], actor.work[index]
    next_value = _run(context, critic, index, context.exchange.next_observations[index])
    value = _run(context, critic, index, context.observations[index])
    error = td_error(context, stream, value, next_value)
    critic.work[index, -1, ADJOINT, 0] = 1
    critic_norm = math.sqrt(backward(critic.layers, critic.weights, critic.work[index]))
    bound = abs(error) * (settings.trace_decay * critic.norms[index] + critic_norm)
    if not is_safe(bound, context.exchange.rates[CRITIC_RATE] * settings.critic_pace):
        return False
    if stream.is_overridden:
        return True
    if not groups.is_fresh[index]:
        _run(context, actor, index, context.observations[index])
    bonus = settings.ent_coef * np.sign(error)
    score(groups.head, work[-1, OUTPUT], context.masks[index], context.actions[index], bonus, work[-1, ADJOINT])
    actor_norm = math.sqrt(backward(actor.layers, actor.weights, work))
    if not is_safe(abs(error) * (settings.trace_decay * actor.norms[index] + actor_norm), 0.0):
        return False
    groups.actor_rates[index] = actor_rate(context, actor_norm)
    return is_safe(abs(error) * (settings.trace_decay * actor.norms[index] + actor_norm), groups.actor_rates[index])


@helper
def _move(groups: Groups, index: int, share: float) -> None:
    context, actor, critic = groups.context, groups.actor, groups.critic
    settings, stream, n_updates = context.settings, context.streams[index], context.clock[0]
    if stream.is_overridden:
        _clear(actor, index)
    else:
        n_moves = n_updates - int(context.estimates.n_overridden)
        _step(context, actor, index, share * groups.actor_rates[index], n_moves)
    _step(context, critic, index, share * context.exchange.rates[CRITIC_RATE] * settings.critic_pace, n_updates)
    size = abs(stream.td_error)
    finish_step(context, stream, share, size * critic.norms[index], size * actor.norms[index])
    if stream.ending != CONTINUED:
        _clear(actor, index)
        _clear(critic, index)
    groups.is_fresh[index] = False
    following = context.exchange.next_observations[index]
    observe(context.observation_stats, context.counts, following, settings.forgetting / 2)


@helper
def _step(context: Context, network: TracedNetwork, index: int, rate: float, n_updates: int) -> None:
    settings, error = context.settings, context.streams[index].td_error
    norm_sq = trace_and_step(network, index, settings.trace_decay, settings.rule, error, rate, n_updates)
    network.norms[index] = math.sqrt(norm_sq)


@helper
def _clear(network: TracedNetwork, index: int) -> None:
    trace = network.traces[index]
    for i in range(len(trace)):
        trace[i] = 0
    network.norms[index] = 0
