"""``reference.TorchEngine`` as kernels."""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.step_rules import is_safe
from sb3_tdac.kernels.actions import choose, log_odds, score
from sb3_tdac.kernels.lanes import WIDTH
from sb3_tdac.kernels.layout import ADJOINT, OUTPUT, CompiledNetwork, TracedNetwork
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.kernels.network import add_gradient, backward, forward, square
from sb3_tdac.kernels.normalization import normalize, observe
from sb3_tdac.kernels.step_rules import apply_step, project, trace_and_step
from sb3_tdac.stac.book import ACTOR_RATE, CRITIC_RATE, Book
from sb3_tdac.stac.engine import Engine, Parts, Workshop
from sb3_tdac.stac.memory import before_action, before_update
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
from tdac_envs.compiler.pointers import call, pin

_FIRST: Any = np.int64(0)  # A plain 0 would have its own copy of each helper compiled.
DIRECTION, TRACE = range(2)  # entries of `TracedNetwork.norms`


class Groups(NamedTuple):
    """
    What the kernels take: a pinned :class:`Book`, two pinned networks, and ``ActionHead.components``.

    :param means_before: Room for the weights at ``Book.mean_places``.
    """

    book: Any
    actor: Any
    critic: Any
    head: ndarray
    critic_centre: ndarray
    means_before: ndarray


class Remembering(NamedTuple):
    """A pinned ``Memory``, in front of the fields of an ``Agent`` that sees its windows."""

    memory: Any
    act: Any
    update: Any
    engine: Any


class CompiledEngine(Engine):
    """Holds views of the model's tensors. Nothing is compiled before :meth:`prepare`."""

    backend = "compiled"
    is_prepared = False

    def __init__(self, parts: Parts, workshop: Workshop) -> None:
        super().__init__(parts, workshop)
        n_streams = len(self.book.streams)
        actor = CompiledNetwork(parts.actor, n_streams, (parts.encoder.size, parts.head.n_outputs))
        critic = CompiledNetwork(parts.critic, n_streams, (parts.encoder.size, 1))
        self.actor_vector = actor.flat.vector
        self._networks = self._traced("actor", actor), self._traced("critic", critic)

    def prepare(self) -> None:
        act, update, group = self._program
        kernels = [partial(kernel.entry_point(group), group) for kernel in (act, update)]
        self.choose, self.learn, self.is_prepared = *kernels, True  # type: ignore[method-assign]

    def choose(self) -> bool:
        self.prepare()
        return self.choose()

    def learn(self) -> bool:
        self.prepare()
        return self.learn()

    def clear_traces(self) -> None:
        super().clear_traces()
        for network in self._networks:
            network.norms[:] = 0

    @cached_property
    def agent(self) -> Agent:
        self._is_masked = True  # The loop writes masks of its own.
        return Agent.of(*self._program, pin(self.exchange), self.parts.reader)

    @cached_property
    def _program(self) -> tuple[Kernel, Kernel, Any]:
        """The kernels that act and that update, and what both take."""
        book, centre = pin(self.book._replace(exchange=pin(self.book.exchange))), self.tensors["critic_centre"].numpy()
        before = np.zeros(self.book.mean_places.shape, centre.dtype)
        groups = pin(Groups(book, pin(self._networks[0]), pin(self._networks[1]), self.components, centre, before))
        if self.memory is None:
            return _act, _update, groups
        inner = Agent.of(_act, _update, groups, None, None)
        return _recall_and_act, _recall_and_update, pin(Remembering(pin(self.memory), *inner[:3]))

    def _traced(self, name: str, network: CompiledNetwork) -> TracedNetwork:
        traces, squares = self.tensors[f"{name}_traces"].numpy(), self.tensors[f"{name}_squares"].numpy()
        scratch = np.zeros(len(squares) + 2 * WIDTH, squares.dtype)
        norms = np.array([0, np.sqrt(np.square(traces[0], dtype=np.float64).sum())])
        return TracedNetwork(network.layers, network.weights, network.work, traces, squares, scratch, norms)


@Kernel
def _recall_and_act(agent: Remembering) -> bool:
    before_action(agent.memory)
    return call(agent.act, agent.engine)


@Kernel
def _recall_and_update(agent: Remembering) -> bool:
    before_update(agent.memory)
    return call(agent.update, agent.engine)


@Kernel
def _act(groups: Groups) -> bool:
    book, actor = groups.book, groups.actor
    for index in range(len(book.streams)):
        if begin_action(book, index):
            _run(book, actor, index, book.observations[index])
            stream, outputs = book.streams[index], actor.work[index, -1, OUTPUT]
            mask, action = book.masks[index], book.actions[index]
            if not choose(groups.head, outputs, mask, book.noise[index, : len(action) * _explores(book)], action):
                return False
            stream.is_long_shot = log_odds(groups.head, outputs, mask, action) < book.settings.long_shot_log_odds
            stream.is_fresh = True
        copy(book.actions[index], book.exchange.actions[index])
    return True


@Kernel
def _update(groups: Groups) -> bool:
    book, actor, critic = groups.book, groups.actor, groups.critic
    n_due = enter_step(book)
    if n_due == 0:
        return True
    actor_norm = critic_norm = 0.0
    for index in range(len(book.streams)):
        if book.streams[index].is_due:
            actor_norm, critic_norm = _differentiate(groups, index, n_due)
    actor_rate = book.exchange.rates[ACTOR_RATE] * book.settings.actor_pace
    critic_rate, offset = book.exchange.rates[CRITIC_RATE] * book.settings.critic_pace, anchor(book)
    is_actor_safe = is_safe(_prepare(book, actor, 0.0, actor_norm), actor_rate)
    if not (is_actor_safe and is_safe(_prepare(book, critic, offset, critic_norm), critic_rate)):
        return False
    _move_actor(groups, actor_rate)
    _move(book, critic, offset, critic_rate, book.clock[0])
    project(critic.weights, groups.critic_centre, book.settings.radius)
    for index in range(len(book.streams)):
        stream = book.streams[index]
        stream.is_fresh = False
        if stream.is_due:
            if stream.ending != CONTINUED:
                _clear(actor, index)
                _clear(critic, index)
            following = book.exchange.next_observations[index]
            observe(book.observation_stats, book.counts, following, book.settings.forgetting)
    finish_update(book, n_due, critic.norms[DIRECTION], actor.norms[DIRECTION])
    return True


@helper
def _explores(book: Book) -> int:
    return 0 if book.settings.is_on_trial else 1


@helper
def _move_actor(groups: Groups, rate: float) -> None:
    book, actor = groups.book, groups.actor
    if book.streams[0].is_overridden:  # which only a lone stream can be
        _clear(actor, _FIRST)
        actor.norms[DIRECTION] = 0
        return
    weights, places, before = actor.weights, book.mean_places, groups.means_before
    for i in range(len(places)):
        for j in range(places.shape[1] * (book.mean_paces[i] < 1)):
            before[i, j] = weights[places[i, j]]
    _move(book, actor, 0.0, rate, book.clock[0] - int(book.estimates.n_overridden))
    for i in range(len(places)):
        pace = before.dtype.type(book.mean_paces[i])
        for j in range(places.shape[1] * (book.mean_paces[i] < 1)):
            weights[places[i, j]] = before[i, j] + pace * (weights[places[i, j]] - before[i, j])


@helper
def _run(book: Book, network: TracedNetwork, index: int, observation: ndarray) -> float:
    """The forward pass in a stream's workspace. Returns the first output."""
    work = network.work[index]
    normalize(book.observation_stats, book.counts, observation, work[0, OUTPUT])
    forward(network.layers, network.weights, work)
    return np.float64(work[-1, OUTPUT, 0])


@helper
def _differentiate(groups: Groups, index: int, n_due: int) -> tuple[float, float]:
    """Find a stream's TD error and run both backward passes. Returns the norms of the two gradients."""
    book, actor, critic = groups.book, groups.actor, groups.critic
    stream, work = book.streams[index], actor.work[index]
    next_value = _run(book, critic, index, book.exchange.next_observations[index])
    value = _run(book, critic, index, book.observations[index])
    error = td_error(book, stream, value, next_value)
    note_value(book, value, n_due)
    critic.work[index, -1, ADJOINT, 0] = 1
    critic_sq = backward(critic.layers, critic.weights, critic.work[index])
    if not stream.is_fresh:
        _run(book, actor, index, book.observations[index])
    for i in range(len(groups.head) * (book.mean_places.shape[1] > 0)):
        book.spread_totals[i] += work[-1, OUTPUT, groups.head[i].spread_at * (groups.head[i].n_values == 0)] / n_due
    bonus = book.settings.ent_coef * np.sign(error)
    score(groups.head, work[-1, OUTPUT], book.masks[index], book.actions[index], bonus, work[-1, ADJOINT])
    return math.sqrt(backward(actor.layers, actor.weights, work)), math.sqrt(critic_sq)


@helper
def _prepare(book: Book, network: TracedNetwork, offset: float, gradient_norm: float) -> float:
    """
    The norm of the direction ``mean((delta - offset) z)``, with the weights untouched. Several streams leave that
    direction in the scratch vector. A lone one returns a bound, and leaves its trace for the walk in :func:`_move`.
    """
    decay, n_streams, scratch = book.settings.trace_decay, len(book.streams), network.scratch
    if n_streams == 1:
        return abs(book.streams[0].td_error - offset) * (decay * network.norms[TRACE] + gradient_norm)
    for i in range(len(scratch)):
        scratch[i] = 0
    for index in range(n_streams):
        if book.streams[index].is_due:
            trace, weight = (
                network.traces[index],
                scratch.dtype.type((book.streams[index].td_error - offset) / n_streams),
            )
            add_gradient(network.layers, network.work[index], trace, decay)
            for i in range(len(trace)):
                scratch[i] += weight * trace[i]
    network.norms[DIRECTION] = math.sqrt(square(scratch, len(network.squares)))
    return network.norms[DIRECTION]


@helper
def _move(book: Book, network: TracedNetwork, offset: float, size: float, n_updates: int) -> None:
    rule, error = book.settings.rule, book.streams[0].td_error - offset
    if len(book.streams) > 1:
        apply_step(
            rule, network.weights, network.squares, network.scratch[: len(network.squares)], 1.0, size, n_updates
        )
        return
    norm = math.sqrt(trace_and_step(network, book.settings.trace_decay, rule, error, size, n_updates))
    network.norms[DIRECTION], network.norms[TRACE] = abs(error) * norm, norm


@helper
def _clear(network: TracedNetwork, index: int) -> None:
    trace = network.traces[index]
    for i in range(len(trace)):
        trace[i] = 0
    network.norms[TRACE] = 0
