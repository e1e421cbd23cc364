"""What every actor-critic's engine shares, and its saved state. An engine knows nothing of SB3."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.ranges import N_EXTREMES, Readings, keep_readings, note_readings
from sb3_tdac.core.record import CONTINUED, Exchange, Steps
from sb3_tdac.core.spaces import ActionRows, Batch
from sb3_tdac.core.state import LearnerState
from sb3_tdac.core.window import Memory, before_action, before_update
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.learning.limits import Validation
from sb3_tdac.sb3.policy import Parts
from tdac_envs.compiler.jit import Kernel
from tdac_envs.compiler.pointers import call, pin

NORMALIZER = ("observation_stats", "reward_stats", "counts")


@dataclass(kw_only=True)
class Reviews:
    """
    What is kept outside tensors. A subclass adds fields: numbers, arrays, dataclasses, or arrays of one record.

    :param is_apart: Whether the learner has an actor and statistics of its own, so that the policy's may differ.
    :param n_averaged: The updates that the average has followed.
    """

    validation: Validation
    is_apart: bool = False
    n_averaged: float = 0.0


class ActorState(LearnerState):
    """
    Each field of ``reviews`` is saved as a tensor under its own name, so a later release can add and drop fields.

    Under limits, an engine adds each step's limited numbers to ``totals``. It takes ``multipliers`` times their excess
    over ``usual_costs`` off the reward.

    :param exact: The shapes of a learner's own tensors of float64. The other arguments are ``LearnerState``'s.
    """

    def __init__(
        self, parts: Parts, reviews: Reviews, exact: dict[str, Any], per_stream: tuple[str, ...] = (), **tensors: Tensor
    ) -> None:
        actor = parameters_to_vector(parts.actor.parameters()).detach()
        n_limits = len(reviews.validation.bounds)
        n_shown = len(actor) + parts.normalizer.observation_stats.numel()
        shapes = {
            **dict.fromkeys(("multipliers", "usual_costs", "totals"), n_limits),
            **{f"latest_{name}": parts.normalizer.get_buffer(name).shape for name in NORMALIZER},
            "shown": n_shown,
            "set_aside": n_shown if n_limits else 0,
            "extremes": (int(parts.reader.is_amount.sum()), 2, N_EXTREMES),
            "n_readings": 1,
            **exact,
        }
        super().__init__(
            {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()},
            per_stream,
            actor_latest=torch.zeros_like(actor),
            actor_average=torch.zeros_like(actor),
            **tensors,
        )
        self.reviews: Any = reviews

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        tensors = super().state_dict(*arguments, **keywords)
        for key, owner, name, _ in _leaves(self.reviews, "reviews"):
            tensors[key] = torch.tensor(getattr(owner, name), dtype=torch.float64)
        return tensors

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        for key, owner, name, kind in _leaves(self.reviews, "reviews"):
            if key in state_dict and kind is np.ndarray:
                torch.from_numpy(getattr(owner, name)).copy_(state_dict[key])
            elif key in state_dict:
                setattr(owner, name, kind(state_dict[key].item()))
        tensors = {key: tensor for key, tensor in state_dict.items() if not key.startswith("reviews.")}
        return super().load_state_dict(tensors, strict, assign)


def _leaves(owner: Any, prefix: str) -> Iterator[tuple[str, Any, str, Any]]:
    """The key, the owner, the name and the type of each number or plain array."""
    for field in fields(owner):
        key, value = f"{prefix}.{field.name}", getattr(owner, field.name)
        if is_dataclass(value):
            yield from _leaves(value, key)
        elif isinstance(value, np.ndarray) and value.dtype.names:
            yield from ((f"{key}.{name}", value[0], name, float) for name in value.dtype.names)
        else:
            yield key, owner, field.name, field.type


class Resources(NamedTuple):
    """
    What an engine works on besides the policy. It outlives the engine.

    :param decisions: Arrays with a row for each stream, which :meth:`Engine.per_stream` fills. They are saved, so that
        a run can go on in the middle of an action.
    :param clock: One number: the updates so far.
    :param sums: The number of updates since the last log dump, and their sums for each ``train/`` key.
    :param info_names: Those of the model's ``Goal``.
    """

    state: ActorState
    decisions: dict[str, np.ndarray]
    rng: np.random.Generator
    clock: np.ndarray
    sums: np.ndarray
    info_names: tuple[str, ...]
    n_streams: int
    n_rates: int


class Engine:
    """
    A driver in Python calls :meth:`act` and :meth:`update` in turn. The compiled loop fills in ``exchange`` itself.
    Either way, this class keeps the history and the range of each reading, and a subclass sees only ``inputs``.

    A torch backend supplies ``_choose`` and ``_learn``, and a compiled one ``_kernels``.

    :ivar inputs: The ``Exchange`` of the update. With a history, its observations are windows.
    :ivar actor_vector: The actor's weights are views of it.
    """

    backend: str
    actor_vector: Tensor

    def __init__(self, parts: Parts, resources: Resources) -> None:
        self.parts, self.resources = parts, resources
        self.tensors = dict(resources.state.named_buffers())
        self.components = parts.head.components(parts.action_space)
        self.is_prepared = self.backend == "torch"
        sizes = resources.n_streams, parts.reader.size, parts.head.n_flags, parts.head.n_components
        self.exchange = self.inputs = Exchange.zeros(*sizes, resources.n_rates, len(resources.info_names))
        self.memory = Memory.empty()
        if parts.window:
            self.exchange = self.exchange._replace(actions=self.per_stream("applied", parts.head.n_components))
            windows = self.per_stream("windows", parts.window.size)
            self.inputs = self.exchange._replace(observations=windows, next_observations=np.zeros_like(windows))
            self.memory = Memory.of(parts.window, self.exchange, self.inputs, self.per_stream("has_past", dtype=bool))
        places = np.flatnonzero(parts.reader.is_amount).copy()
        self.readings = Readings(
            self.exchange.observations,
            places,
            self.per_stream("readings", len(places)),
            self.per_stream("is_extreme", dtype=bool),
            self.tensors["extremes"].numpy(),
            self.tensors["n_readings"].numpy(),
        )
        self._encode = None if parts.reader.is_identity else parts.reader
        self._rows = ActionRows(parts.action_space)
        self._is_masked = False
        self._dtype = parts.action_space.dtype
        self._actions = self.exchange.actions
        if not self._rows.is_composite:
            self._actions = self._actions.reshape(resources.n_streams, *parts.action_space.shape or ())

    def _choose(self) -> bool:
        """Fill in the actions of ``inputs``; False if the actor has overflowed."""
        raise NotImplementedError

    def _learn(self) -> bool:
        """Learn from the step in ``inputs``; False, with the weights untouched, if that would diverge."""
        raise NotImplementedError

    def _kernels(self) -> tuple[Kernel, Kernel, Any]:
        """The kernels that do those two things, and the pinned group that both take."""
        raise NotImplementedError

    def steps_left(self) -> int:
        """The steps of the vector until the model is to review its run."""
        raise NotImplementedError

    def per_stream(self, name: str, *shape: int, dtype: Any = np.float64) -> np.ndarray:
        """A saved array with a row for each stream, which starts at 0."""
        return self.resources.decisions.setdefault(name, np.zeros((self.resources.n_streams, *shape), dtype))

    def choose(self) -> bool:
        before_action(self.memory)
        keep_readings(self.readings)
        return self._choose()

    def learn(self) -> bool:
        before_update(self.memory)
        note_readings(self.readings)
        return self._learn()

    def prepare(self) -> None:
        """Let kernels take the place of :meth:`choose` and :meth:`learn`, or raise ``CompileError``."""
        self.choose = partial(_choose.entry_point(self._program), self._program)  # type: ignore[method-assign]
        self.learn = partial(_learn.entry_point(self._program), self._program)  # type: ignore[method-assign]
        self.is_prepared = True

    @cached_property
    def agent(self) -> Agent:
        """What the compiled loop calls."""
        self._is_masked = True  # The loop writes masks of its own.
        return Agent.of(_choose, _learn, self._program, pin(self.exchange), self.parts.reader)

    @cached_property
    def _program(self) -> Any:
        inner = Agent.of(*self._kernels(), None, None)
        return pin(_Program(pin(self.memory), pin(self.readings), inner.act, inner.update, inner.engine))

    def act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray | None:
        """An action for each stream, of the space's shape and dtype; ``None`` if the actor has overflowed."""
        self.exchange.observations[...] = self._encode(observations) if self._encode else observations
        if masks is not None or self._is_masked:
            self._is_masked = masks is not None
            self.exchange.masks[...] = masks if self._is_masked else True
        if not self.choose():
            return None
        return self._rows.actions(self._actions) if self._dtype is None else self._actions.astype(self._dtype)

    def update(self, steps: Steps, restarts: Batch, raw_rewards: np.ndarray) -> bool:
        """
        :meth:`learn` from the step that followed :meth:`act`.

        :param restarts: For a stream whose episode has ended, its next episode's first observation.
        """
        exchange, encode = self.exchange, self._encode
        exchange.next_observations[...] = encode(steps.next_observations) if encode else steps.next_observations
        exchange.rewards[...] = steps.rewards
        exchange.raw_rewards[...] = raw_rewards
        exchange.endings[...] = steps.endings
        for column, name in enumerate(self.resources.info_names):
            exchange.infos[:, column] = steps.infos[name]  # type: ignore[index]
        if any(steps.endings.tolist()):
            exchange.observations[...] = self.parts.reader(restarts)
        return self.learn()

    def update_one(self, reward: float, following: Batch, ending: int, numbers: list[float]) -> bool:
        """:meth:`update` for a lone stream. Where ``leads_to_restart``, ``following`` starts the next episode."""
        exchange = self.exchange
        exchange.next_observations[...] = self._encode(following) if self._encode else following
        exchange.rewards[0] = exchange.raw_rewards[0] = float(np.float32(reward))  # as SB3's vectors round it
        exchange.endings[0] = ending
        if numbers:
            exchange.infos[0] = numbers
        if ending != CONTINUED:
            exchange.observations[...] = exchange.next_observations
        return self.learn()

    def disown(self, done: Any) -> None:
        """Something else was ``done`` than a lone stream's present action."""
        self.exchange.actions[:] = self._rows.rows([done])

    def interrupt(self) -> None:
        """Forget the steps before now, since what follows does not follow from them."""
        self.memory.has_past[:] = False


class _Program(NamedTuple):
    """A pinned ``Memory`` and ``Readings``, in front of the fields of a subclass's ``Agent``."""

    memory: Any
    readings: Any
    act: Any
    update: Any
    engine: Any


@Kernel
def _choose(program: _Program) -> bool:
    before_action(program.memory)
    keep_readings(program.readings)
    return call(program.act, program.engine)


@Kernel
def _learn(program: _Program) -> bool:
    before_update(program.memory)
    note_readings(program.readings)
    return call(program.update, program.engine)
