"""What STAC's two backends share. An engine owns the weights, traces and statistics, and knows nothing of SB3."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.actions.heads import ActionHead
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.normalization import Normalizer
from sb3_tdac.core.record import TERMINATED, Exchange, Steps
from sb3_tdac.core.spaces import Batch
from sb3_tdac.core.state import LearnerState
from sb3_tdac.stac.settings import ESTIMATES, HEALTH, SETTINGS, STREAM, Book


class Parts(NamedTuple):
    """What an engine needs of a policy."""

    actor: nn.Module
    critic: nn.Module
    normalizer: Normalizer
    encoder: Encoder
    head: ActionHead
    action_space: spaces.Space

    @property
    def n_flags(self) -> int:
        """The length of a mask."""
        return 0 if self.head.is_box else self.head.n_outputs


def new_state(parts: Parts, n_streams: int) -> LearnerState:
    """What has been learnt, besides the policy."""
    actor, critic = (parameters_to_vector(network.parameters()).detach() for network in parts[:2])
    shapes = {"estimates": [len(ESTIMATES.names or ())], "health": [len(HEALTH.names or ())]}
    shapes |= {"extremes": [2, parts.normalizer.observation_stats.shape[1]], "farthest": [parts.encoder.size]}
    shapes |= {"actor_average": [len(actor)], "actor_latest": [len(actor)]}
    return LearnerState(
        {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()},
        ("actor_traces", "critic_traces"),
        critic_centre=critic,
        actor_squares=torch.zeros_like(actor),
        critic_squares=torch.zeros_like(critic),
        actor_traces=actor.new_zeros(n_streams, len(actor)),
        critic_traces=critic.new_zeros(n_streams, len(critic)),
    )


def new_decisions(parts: Parts, n_streams: int) -> dict[str, np.ndarray]:
    """The fields of a :class:`Book` that hold the actions under way. With them a run resumes in the middle of one."""
    widths = {"observations": parts.encoder.size, "masks": parts.n_flags}
    widths |= dict.fromkeys(("actions", "noise"), parts.head.n_components)
    return {"streams": np.zeros(n_streams, STREAM)} | {name: np.zeros((n_streams, n)) for name, n in widths.items()}


class Engine(ABC):
    """
    A driver in Python calls :meth:`act` and :meth:`update` in turn, and sets ``exchange.rates``. The compiled loop
    fills in the exchange itself.

    :param clock: The count of updates, as :class:`Book` has it; so with ``sums``.
    """

    backend: str

    def __init__(
        self,
        parts: Parts,
        state: LearnerState,
        decisions: dict[str, np.ndarray],
        rng: np.random.Generator,
        clock: np.ndarray,
        sums: np.ndarray,
    ) -> None:
        self.parts, self.tensors = parts, dict(state.named_buffers())
        n_streams = len(decisions["streams"])
        self.exchange = Exchange.zeros(n_streams, parts.encoder.size, parts.n_flags, parts.head.n_components, n_rates=3)
        decisions["streams"]["is_fresh"] = 0
        exact = decisions | {name: self.tensors[name].numpy() for name in ("extremes", "farthest", "actor_average")}
        for name, record in (("estimates", ESTIMATES), ("health", HEALTH)):
            exact[name] = self.tensors[name].numpy().view(record)[0]
        with parts.normalizer.host_arrays() as (observation_stats, reward_stats, counts):
            statistics = {"observation_stats": observation_stats, "reward_stats": reward_stats, "counts": counts}
        settings = np.zeros(1, SETTINGS)[0]
        self.book = Book(self.exchange, settings, **exact, **statistics, clock=clock, sums=sums, rng=rng)
        self._encode = None if parts.encoder.is_identity else parts.encoder
        self._actions = self.exchange.actions.reshape(n_streams, *parts.head.shape)
        self._dtype, self._is_masked = parts.action_space.dtype, False

    @abstractmethod
    def choose(self) -> bool:
        """Fill in the exchange's actions; False if the actor has overflowed."""

    @abstractmethod
    def learn(self) -> bool:
        """Learn from the exchange's step; False, with the weights untouched, if that would diverge."""

    def act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray | None:
        """An action for each stream, of the space's shape and dtype; ``None`` if the actor has overflowed."""
        self.exchange.observations[...] = self._encode(observations) if self._encode else observations
        if masks is not None or self._is_masked:
            self.exchange.masks[...], self._is_masked = True if masks is None else masks, masks is not None
        return self._actions.astype(self._dtype) if self.choose() else None

    def update(self, steps: Steps, restarts: Batch, raw_rewards: np.ndarray) -> bool:
        """
        :meth:`learn` from the step that followed :meth:`act`.

        :param restarts: For a stream that has terminated, its next episode's first observation.
        """
        exchange, encode = self.exchange, self._encode
        exchange.next_observations[...] = encode(steps.next_observations) if encode else steps.next_observations
        exchange.rewards[...], exchange.raw_rewards[...] = steps.rewards, raw_rewards
        exchange.endings[...] = steps.endings
        if TERMINATED in steps.endings.tolist():
            exchange.observations[...] = self.parts.encoder(restarts)
        return self.learn()

    def update_one(self, reward: float, following: Batch, ending: int) -> bool:
        """:meth:`update` for a lone stream. After a termination ``following`` is the next episode's first state."""
        exchange = self.exchange
        exchange.next_observations[...] = self._encode(following) if self._encode else following
        exchange.rewards[0] = exchange.raw_rewards[0] = float(np.float32(reward))  # as SB3's vectors round it
        exchange.endings[0] = ending
        if ending == TERMINATED:
            exchange.observations[...] = exchange.next_observations
        return self.learn()

    def disown(self) -> None:
        """Something else was done than a lone stream's present action, so the actor is to learn nothing from it."""
        self.book.streams[0].is_overridden = 1

    def interrupt(self) -> None:
        """Forget the steps before now, since what follows does not follow from them."""
        for name in ("actor_traces", "critic_traces"):
            self.tensors[name].zero_()
        self.book.streams[:] = 0
        self.book.health.has_ended = 1
