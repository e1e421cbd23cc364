"""What STAC's two backends share. An engine owns the weights, traces and statistics, and knows nothing of SB3."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from sb3_tdac.core.actions.heads import Head
from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.normalization import Normalizer
from sb3_tdac.core.record import CONTINUED, Exchange, Steps
from sb3_tdac.core.spaces import Batch
from sb3_tdac.core.window import Window
from sb3_tdac.stac.book import ESTIMATES, SETTINGS, TALLY, Book
from sb3_tdac.stac.memory import Memory

_ARRAYS = ("prices", "aims", "totals", "spread_totals", "mean_paces", "extremes")


class Parts(NamedTuple):
    """
    What an engine needs of a policy.

    :param encoder: That of what the networks see, which with a history is the ``window``.
    """

    actor: nn.Module
    critic: nn.Module
    normalizer: Normalizer
    encoder: Encoder
    head: Head
    action_space: spaces.Space
    window: Window | None

    @property
    def reader(self) -> Encoder:
        """The encoder of the environment's observations."""
        return self.window.encoder if self.window else self.encoder


class Workshop(NamedTuple):
    """
    What an engine works on besides the policy. ``Book`` explains most of it.

    :param tensors: Those of the model's ``State``.
    :param info_names: Those of the model's ``Goal``.
    :param paces_means: Whether a narrow Gaussian's mean is to take smaller steps.
    """

    tensors: dict[str, Tensor]
    decisions: dict[str, np.ndarray]
    rng: np.random.Generator
    clock: np.ndarray
    sums: np.ndarray
    info_names: tuple[str, ...]
    paces_means: bool


class Engine(ABC):
    """
    A driver in Python calls :meth:`act` and :meth:`update` in turn, and sets ``exchange.rates``. The compiled loop
    fills in the exchange itself.

    :ivar actor_vector: The actor's weights are views of it.
    """

    backend: str
    actor_vector: Tensor
    is_prepared = True
    memory: Memory | None = None

    def __init__(self, parts: Parts, workshop: Workshop) -> None:
        self.parts, self.tensors, self.info_names = parts, workshop.tensors, workshop.info_names
        head, n_streams = parts.head, len(workshop.decisions["streams"])
        sizes = parts.encoder.size, head.n_flags, head.n_components
        self.exchange = exchange = Exchange.zeros(n_streams, *sizes, n_rates=3, n_infos=len(self.info_names))
        self.components = head.components(parts.action_space)
        workshop.decisions["streams"]["is_fresh"] = False
        arrays: dict[str, Any] = workshop.decisions | {name: self.tensors[name].numpy() for name in _ARRAYS}
        if parts.window:
            exchange = exchange._replace(observations=arrays.pop("windows"), actions=arrays.pop("applied"))
            frames, next_frames = (np.zeros((n_streams, parts.reader.size)) for _ in range(2))
            self.exchange = exchange._replace(observations=frames, next_observations=next_frames)
            shared = exchange.observations, exchange.next_observations, exchange.actions, exchange.endings
            self.memory = Memory(*parts.window.layout, frames, next_frames, *shared, arrays.pop("has_past"))
        arrays["amount_places"] = np.flatnonzero(parts.reader.is_amount).copy()
        arrays["estimates"] = self.tensors["learnt"].numpy().view(ESTIMATES)[0]
        arrays["tally"] = self.tensors["tally"].numpy().view(TALLY)[0]
        arrays["mean_places"] = _mean_places(parts.actor, self.components, workshop.paces_means)
        with parts.normalizer.host_arrays() as (observation_stats, reward_stats, counts):
            arrays |= {"observation_stats": observation_stats, "reward_stats": reward_stats, "counts": counts}
        arrays |= {"clock": workshop.clock, "sums": workshop.sums, "rng": workshop.rng}
        self.book = Book(exchange, np.zeros(1, SETTINGS)[0], **arrays)
        self.is_extreme = self.book.streams["is_extreme"]
        self._encode = None if parts.reader.is_identity else parts.reader
        shape = parts.action_space.shape or ()
        self._rows, self._dtype, self._is_masked = ActionRows(parts.action_space), parts.action_space.dtype, False
        self._actions = self.exchange.actions.reshape(n_streams, *((-1,) if self._dtype is None else shape))

    @abstractmethod
    def choose(self) -> bool:
        """Fill in the exchange's actions; False if the actor has overflowed."""

    @abstractmethod
    def learn(self) -> bool:
        """Learn from the exchange's step; False, with the weights untouched, if that would diverge."""

    def prepare(self) -> None:
        """Compile whatever is needed, or raise ``CompileError``."""
        self.is_prepared = True

    def act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray | None:
        """An action for each stream, of the space's shape and dtype; ``None`` if the actor has overflowed."""
        self.exchange.observations[...] = self._encode(observations) if self._encode else observations
        if masks is not None or self._is_masked:
            self.exchange.masks[...], self._is_masked = True if masks is None else masks, masks is not None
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
        exchange.rewards[...], exchange.raw_rewards[...] = steps.rewards, raw_rewards
        exchange.endings[...] = steps.endings
        for column, name in enumerate(self.info_names):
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
        """Something else was ``done`` than a lone stream's present action, so the actor is to learn nothing from it."""
        self.book.streams[0].is_overridden = True
        if self.memory:
            self.memory.actions[:] = self._rows.rows([done])

    def clear_traces(self) -> None:
        for name in ("actor_traces", "critic_traces"):
            self.tensors[name].zero_()

    def interrupt(self) -> None:
        """Forget the steps before now, since what follows does not follow from them."""
        self.clear_traces()
        self.book.streams[:] = 0
        self.book.tally.n_endings += 1
        if self.memory:
            self.memory.has_past[:] = False


def _mean_places(actor: nn.Module, components: np.ndarray, is_wanted: bool) -> np.ndarray:
    """``Book.mean_places``. Those of a discrete component are not used."""
    last = [*actor.modules()][-1]
    is_possible = type(last) is nn.Linear and last.bias is not None
    if not (is_wanted and is_possible and ((components["n_values"] == 0) & (components["std"] == 0)).any()):
        return np.zeros((len(components), 0), np.int64)
    assert isinstance(last, nn.Linear)
    biases = sum(weights.numel() for weights in actor.parameters()) - last.out_features
    rows = biases - last.weight.numel() + components["at"] * last.in_features
    return np.column_stack([rows[:, None] + np.arange(last.in_features), biases + components["at"]])
