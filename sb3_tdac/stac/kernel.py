"""``reference.TorchEngine`` as kernels."""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.step_rules import is_safe
from sb3_tdac.kernels.actions import choose, score
from sb3_tdac.kernels.lanes import WIDTH
from sb3_tdac.kernels.layout import ADJOINT, OUTPUT, CompiledNetwork, TracedNetwork
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.kernels.network import add_gradient, backward, forward, square
from sb3_tdac.kernels.normalization import normalize, observe
from sb3_tdac.kernels.step_rules import apply_step, project, trace_and_step
from sb3_tdac.stac.averaging import newest_share
from sb3_tdac.stac.engine import Engine
from sb3_tdac.stac.health import anchor, entropy_weight, rate
from sb3_tdac.stac.rules import begin_action, copy, enter_step, finish_update, td_error, trace_decay
from sb3_tdac.stac.settings import ACTOR_RATE, CRITIC_RATE, Book
from sb3_tdac.stac.wild_start import review_observation
from tdac_envs.compiler.jit import Kernel, helper
from tdac_envs.compiler.pointers import pin

DIRECTION, TRACE = range(2)  # entries of `TracedNetwork.norms`


class Groups(NamedTuple):
    """What the kernels take: a pinned :class:`Book`, two pinned networks, and ``ActionHead.components``."""

    book: Any
    actor: Any
    critic: Any
    head: ndarray
    critic_centre: ndarray


class CompiledEngine(Engine):
    """Holds views of the model's tensors. Nothing is compiled until it first acts."""

    backend = "compiled"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._networks = self._traced("actor", self.parts.head.n_outputs), self._traced("critic", 1)

    def choose(self) -> bool:
        self.choose = partial(_act.entry_point(self._groups), self._groups)  # type: ignore[method-assign]
        return self.choose()

    def learn(self) -> bool:
        self.learn = partial(_update.entry_point(self._groups), self._groups)  # type: ignore[method-assign]
        return self.learn()

    def interrupt(self) -> None:
        super().interrupt()
        for network in self._networks:
            network.norms[:] = 0

    @cached_property
    def agent(self) -> Agent:
        self._is_masked = True  # The loop writes masks of its own.
        return Agent.of(_act, _update, self._groups, self._groups.group.book.group.exchange, self.parts.encoder)

    @cached_property
    def _groups(self) -> Any:
        book = pin(self.book._replace(exchange=pin(self.exchange)))
        head = self.parts.head.components(self.parts.action_space)
        return pin(
            Groups(book, pin(self._networks[0]), pin(self._networks[1]), head, self.tensors["critic_centre"].numpy())
        )

    def _traced(self, name: str, n_outputs: int) -> TracedNetwork:
        traces, squares = self.tensors[f"{name}_traces"].numpy(), self.tensors[f"{name}_squares"].numpy()
        network = CompiledNetwork(getattr(self.parts, name), len(traces), (self.parts.encoder.size, n_outputs))
        scratch = np.zeros(len(squares) + 2 * WIDTH, squares.dtype)
        norms = np.array([0, np.sqrt(np.square(traces[0], dtype=np.float64).sum())])
        return TracedNetwork(network.layers, network.weights, network.work, traces, squares, scratch, norms)


@Kernel
def _act(groups: Groups) -> bool:
    book, actor = groups.book, groups.actor
    for index in range(len(book.streams)):
        if begin_action(book, index):
            _run(book, actor, index, book.observations[index])
            outputs = actor.work[index, -1, OUTPUT]
            if not choose(groups.head, outputs, book.masks[index], book.noise[index], book.actions[index]):
                return False
            book.streams[index].is_fresh = 1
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
            actor_norm, critic_norm = _differentiate(groups, index)
    actor_rate, critic_rate = rate(book, ACTOR_RATE), rate(book, CRITIC_RATE)
    offset = anchor(book)
    moves_actor = not book.streams[0].is_overridden  # which only a lone stream can be
    is_actor_safe = is_safe(_prepare(book, actor, 0.0, actor_norm), actor_rate)
    if not (is_actor_safe and is_safe(_prepare(book, critic, offset, critic_norm), critic_rate)):
        return False
    if moves_actor:
        _move(book, actor, 0.0, actor_rate, book.clock[0] - int(book.estimates.n_overridden))
    else:
        _clear(actor, 0)
        actor.norms[DIRECTION] = 0
    _move(book, critic, offset, critic_rate, book.clock[0])
    project(critic.weights, groups.critic_centre, book.settings.radius)
    for index in range(len(book.streams)):
        stream = book.streams[index]
        stream.is_fresh = 0
        if stream.is_due:
            if stream.ending != CONTINUED:
                _clear(actor, index)
                _clear(critic, index)
            review_observation(book, book.exchange.next_observations[index])
            observe(book.observation_stats, book.counts, book.exchange.next_observations[index])
    finish_update(book, n_due, critic.norms[DIRECTION], actor.norms[DIRECTION])
    share, average, weights = newest_share(book), book.actor_average, actor.weights
    for i in range(len(average) if share > 0 else 0):
        average[i] += share * (weights[i] - average[i])
    return True


@helper
def _run(book: Book, network: TracedNetwork, index: int, observation: ndarray) -> float:
    """The forward pass in a stream's workspace. Returns the first output."""
    work = network.work[index]
    normalize(book.observation_stats, book.counts, observation, work[0, OUTPUT])
    forward(network.layers, network.weights, work)
    return np.float64(work[-1, OUTPUT, 0])


@helper
def _differentiate(groups: Groups, index: int) -> tuple[float, float]:
    """Find a stream's TD error and run both backward passes. Returns the norms of the two gradients."""
    book, actor, critic = groups.book, groups.actor, groups.critic
    stream, work = book.streams[index], actor.work[index]
    next_value = _run(book, critic, index, book.exchange.next_observations[index])
    error = td_error(book, stream, _run(book, critic, index, book.observations[index]), next_value)
    critic.work[index, -1, ADJOINT, 0] = 1
    critic_sq = backward(critic.layers, critic.weights, critic.work[index])
    if not stream.is_fresh:
        _run(book, actor, index, book.observations[index])
    bonus = entropy_weight(book) * np.sign(error)
    score(groups.head, work[-1, OUTPUT], book.masks[index], book.actions[index], bonus, work[-1, ADJOINT])
    return math.sqrt(backward(actor.layers, actor.weights, work)), math.sqrt(critic_sq)


@helper
def _prepare(book: Book, network: TracedNetwork, offset: float, gradient_norm: float) -> float:
    """
    The norm of the direction ``mean((delta - offset) z)``, with the weights untouched. Several streams leave that
    direction in the scratch vector. A lone one returns a bound, and leaves its trace for the walk in :func:`_move`.
    """
    decay, n_streams, scratch = trace_decay(book.settings), len(book.streams), network.scratch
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
    rule, error = int(book.settings.rule), book.streams[0].td_error - offset
    if len(book.streams) > 1:
        apply_step(
            rule, network.weights, network.squares, network.scratch[: len(network.squares)], 1.0, size, n_updates
        )
        return
    norm = math.sqrt(trace_and_step(network, trace_decay(book.settings), rule, error, size, n_updates))
    network.norms[DIRECTION], network.norms[TRACE] = abs(error) * norm, norm


@helper
def _clear(network: TracedNetwork, index: int) -> None:
    trace = network.traces[index]
    for i in range(len(trace)):
        trace[i] = 0
    network.norms[TRACE] = 0
