"""STAC's update in torch: the reference, for any network and device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.actions.heads import ActionDistribution
from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.step_rules import apply_optimizer, apply_step, is_safe, project
from sb3_tdac.stac import rules
from sb3_tdac.stac.averaging import newest_share
from sb3_tdac.stac.engine import Engine
from sb3_tdac.stac.health import anchor, entropy_weight, rate
from sb3_tdac.stac.settings import ACTOR_RATE, CRITIC_RATE, Book
from sb3_tdac.stac.wild_start import review_observation


class TorchEngine(Engine):
    """
    With ``delta`` and ``eta`` as in ``rules.py``::

        z_critic = gamma lambda z_critic + grad V(s)
        z_actor = gamma lambda z_actor + grad (log pi(a | s) + c sign(delta) entropy)
        critic = project(critic + step(delta z_critic)),  actor += step(delta z_actor)

    Each environment has its own traces, and one update is the mean of theirs.

    :param optimizer: Replaces the step rule.
    """

    backend = "torch"

    def __init__(self, *arguments: Any, optimizer: torch.optim.Optimizer | None) -> None:
        super().__init__(*arguments)
        self.actor, self.critic, self.optimizer = (
            FlatWeights(self.parts.actor),
            FlatWeights(self.parts.critic),
            optimizer,
        )
        self.tensors["actor_traces"] *= self.actor.trainable  # A weight may have been frozen in mid-run.
        self.tensors["critic_traces"] *= self.critic.trainable

    @torch.no_grad()
    def choose(self) -> bool:
        book = self.book
        for index in range(len(book.streams)):
            if rules.begin_action(book, index):
                drawn = self._distribution(index).quantile(self._tensor(book.noise[[index]]))
                if not drawn.isfinite().all():
                    return False
                # The score is taken at the action that the environment gets, after rounding to its dtype.
                book.actions[index] = drawn.cpu().numpy().astype(self.parts.action_space.dtype).ravel()
        self.exchange.actions[...] = book.actions
        return True

    def learn(self) -> bool:
        with self._open_book() as book:
            n_due = rules.enter_step(book)
        if not n_due:
            return True
        due = np.flatnonzero(book.streams["is_due"])
        td_errors = np.array([self._trace(book, index) for index in due.tolist()])
        actor = self._mean(td_errors, self.tensors["actor_traces"][due])
        critic = self._mean(td_errors - anchor(book), self.tensors["critic_traces"][due])
        if not self._step(actor, critic, moves_actor=not book.streams["is_overridden"][due].all()):
            return False
        for index in due:
            if book.streams[index].ending != CONTINUED:
                self.tensors["actor_traces"][index] = self.tensors["critic_traces"][index] = 0
            with self._open_book() as book:
                review_observation(book, book.exchange.next_observations[index])
            self.parts.normalizer.observe(self._tensor(book.exchange.next_observations[[index]]))
        with self._open_book() as book:
            rules.finish_update(book, n_due, float(critic.norm()), float(actor.norm()))
        if share := newest_share(book):
            self.tensors["actor_average"].lerp_(self.actor.vector.cpu().double(), share)
        return True

    @torch.enable_grad()
    def _trace(self, book: Book, index: int) -> float:
        """Add a stream's action to its traces, and return the TD error."""
        stream, decay = book.streams[index], rules.trace_decay(book.settings)
        value = self.parts.critic(self._inputs(book.observations[index])).sum()
        next_value = self.parts.critic(self._inputs(book.exchange.next_observations[index])).item()
        td_error = rules.td_error(book, stream, value.item(), next_value)
        self.tensors["critic_traces"][index].mul_(decay).add_(self.critic.gradient(value))
        if stream.is_overridden:
            self.tensors["actor_traces"][index] = 0
            return td_error
        pi, bonus = self._distribution(index), entropy_weight(book) * np.sign(td_error)
        objective = (pi.log_prob(self._tensor(book.actions[[index]])) + bonus * pi.entropy()).sum()
        self.tensors["actor_traces"][index].mul_(decay).add_(self.actor.gradient(objective))
        return td_error

    def _step(self, actor: Tensor, critic: Tensor, moves_actor: bool) -> bool:
        book = self.book
        sizes = rate(book, ACTOR_RATE) * moves_actor, rate(book, CRITIC_RATE)
        steps = (self.actor, actor, sizes[0]), (self.critic, critic, sizes[1])
        if not all(is_safe(float(direction.norm()), size) for _, direction, size in steps):
            return False
        if self.optimizer is None:
            rule, n_updates = int(book.settings.rule), int(book.clock[0])
            if moves_actor:
                n_own = n_updates - int(book.estimates.n_overridden)
                apply_step(rule, self.actor.vector, self.tensors["actor_squares"], *steps[0][1:], n_own)
            apply_step(rule, self.critic.vector, self.tensors["critic_squares"], *steps[1][1:], n_updates)
        elif not apply_optimizer(self.optimizer, *steps):
            return False
        project(self.critic, self.tensors["critic_centre"], book.settings.radius)
        return True

    @contextmanager
    def _open_book(self) -> Iterator[Book]:
        """The normaliser may be on another device."""
        with self.parts.normalizer.host_arrays() as (observation_stats, reward_stats, counts):
            yield self.book._replace(observation_stats=observation_stats, reward_stats=reward_stats, counts=counts)

    def _distribution(self, index: int) -> ActionDistribution:
        outputs = self.parts.actor(self._inputs(self.book.observations[index]))
        return self.parts.head(outputs, self._tensor(self.book.masks[[index]] > 0) if self.parts.n_flags else None)

    def _inputs(self, vector: np.ndarray) -> Any:
        normalised = self.parts.normalizer(self._tensor(vector[None]))
        return self.parts.encoder.split(normalised.to(self.actor.vector.dtype))

    def _mean(self, td_errors: np.ndarray, traces: Tensor) -> Tensor:
        return self._tensor(td_errors / len(self.book.streams)).to(traces.dtype) @ traces

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.actor.vector.device)
