"""STAC's update in torch: the reference, for any network and device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.actions.distributions import ActionDistribution
from sb3_tdac.core.actions.heads import by_part
from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.step_rules import apply_optimizer, apply_step, is_safe, project
from sb3_tdac.stac import memory, rules
from sb3_tdac.stac.book import ACTOR_RATE, CRITIC_RATE, Book
from sb3_tdac.stac.engine import Engine, Parts, Workshop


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

    def __init__(self, parts: Parts, workshop: Workshop, optimizer: torch.optim.Optimizer | None) -> None:
        super().__init__(parts, workshop)
        self.actor, self.critic, self.optimizer = FlatWeights(parts.actor), FlatWeights(parts.critic), optimizer
        self.actor_vector = self.actor.vector
        self.tensors["actor_traces"] *= self.actor.trainable  # A weight may have been frozen in mid-run.
        self.tensors["critic_traces"] *= self.critic.trainable
        if optimizer is not None:
            _hand_over(optimizer, self.actor.parameters)

    @torch.no_grad()
    def choose(self) -> bool:
        book, rows = self.book, ActionRows(self.parts.action_space)
        if self.memory:
            memory.before_action(self.memory)
        for index in range(len(book.streams)):
            if rules.begin_action(book, index):
                pi, outputs = self._distribution(index)
                drawn = pi.mode() if book.settings.is_on_trial else pi.quantile(self._tensor(book.noise[[index]]))
                if not drawn.isfinite().all():
                    return False
                # The score is taken at the action that the environment gets, after rounding to its dtype.
                book.actions[index] = rows.rows(rows.actions(drawn.cpu().numpy().reshape(1, -1)))
                book.streams[index].is_long_shot = self._log_odds(index, outputs) < book.settings.long_shot_log_odds
        self.exchange.actions[...] = book.actions
        return True

    def learn(self) -> bool:
        if self.memory:
            memory.before_update(self.memory)
        with self._open_book() as book:
            n_due = rules.enter_step(book)
        if not n_due:
            return True
        due = np.flatnonzero(book.streams["is_due"])
        td_errors = np.array([self._trace(book, index, n_due) for index in due.tolist()])
        actor = self._mean(td_errors, self.tensors["actor_traces"][due])
        critic = self._mean(td_errors - rules.anchor(book), self.tensors["critic_traces"][due])
        if not self._step(actor, critic, moves_actor=not book.streams["is_overridden"][due].all()):
            return False
        for index in due:
            if book.streams[index].ending != CONTINUED:
                self.tensors["actor_traces"][index] = self.tensors["critic_traces"][index] = 0
            self.parts.normalizer.observe(self._raw(book.exchange.next_observations[index]), book.settings.forgetting)
        with self._open_book() as book:
            rules.finish_update(book, n_due, float(critic.norm()), float(actor.norm()))
        return True

    @torch.enable_grad()
    def _trace(self, book: Book, index: int, n_due: int) -> float:
        """Add a stream's action to its traces, and return the TD error."""
        stream, decay = book.streams[index], book.settings.trace_decay
        value = self.parts.critic(self._inputs(book.observations[index])).sum()
        td_error = rules.td_error(book, stream, value.item(), self._value(book.exchange.next_observations[index]))
        rules.note_value(book, value.item(), n_due)
        self.tensors["critic_traces"][index].mul_(decay).add_(self.critic.gradient(value))
        pi, outputs = self._distribution(index)
        if book.mean_places.size:
            places = self.components["spread_at"] * (self.components["n_values"] == 0)
            book.spread_totals[:] += outputs.numpy(force=True)[0, places] / n_due
        if stream.is_overridden:
            self.tensors["actor_traces"][index] = 0
            return td_error
        bonus = book.settings.ent_coef * np.sign(td_error)
        objective = (pi.log_prob(self._tensor(book.actions[[index]])) + bonus * pi.entropy()).sum()
        self.tensors["actor_traces"][index].mul_(decay).add_(self.actor.gradient(objective))
        return td_error

    def _step(self, actor: Tensor, critic: Tensor, moves_actor: bool) -> bool:
        book, settings, rates = self.book, self.book.settings, self.exchange.rates
        sizes = rates[ACTOR_RATE] * settings.actor_pace * moves_actor, rates[CRITIC_RATE] * settings.critic_pace
        steps = (self.actor, actor, sizes[0]), (self.critic, critic, sizes[1])
        if not all(is_safe(float(direction.norm()), size) for _, direction, size in steps):
            return False
        if self.optimizer is None:
            rule, n_updates = int(settings.rule), int(book.clock[0])
            if moves_actor:
                self._move_actor(actor, sizes[0], n_updates - int(book.estimates.n_overridden))
            apply_step(rule, self.critic.vector, self.tensors["critic_squares"], *steps[1][1:], n_updates)
        elif not apply_optimizer(self.optimizer, *steps):
            return False
        project(self.critic, self.tensors["critic_centre"], settings.radius)
        return True

    def _move_actor(self, direction: Tensor, size: float, n_updates: int) -> None:
        weights, places = self.actor.vector, self._tensor(self.book.mean_places)
        before, paces = weights[places], self._tensor(self.book.mean_paces[:, None]).to(weights.dtype)
        apply_step(int(self.book.settings.rule), weights, self.tensors["actor_squares"], direction, size, n_updates)
        weights[places] = before.lerp(weights[places], paces)

    @contextmanager
    def _open_book(self) -> Iterator[Book]:
        """The normaliser may be on another device."""
        with self.parts.normalizer.host_arrays() as (observation_stats, reward_stats, counts):
            yield self.book._replace(observation_stats=observation_stats, reward_stats=reward_stats, counts=counts)

    def _distribution(self, index: int) -> tuple[ActionDistribution, Tensor]:
        outputs = self.parts.actor(self._inputs(self.book.observations[index]))
        return self.parts.head(outputs, self._mask(index)), outputs

    def _mask(self, index: int) -> Tensor | None:
        return self._tensor(self.book.masks[[index]] > 0) if self.parts.head.n_flags else None

    def _log_odds(self, index: int, outputs: Tensor) -> float:
        """The least, over the discrete components, of the log of the chosen value's odds against the likeliest."""
        if self.components["gate_at"].any() and (self.book.actions[index] == self.components["rest"]).all():
            return 0.0
        found = [head(own, flags) for head, own, flags in by_part(self.parts.head, outputs, self._mask(index))]
        logits = [part.logits[0] for pi in found for part in getattr(pi, "parts", ())]
        chosen = (self.book.actions[index] - self.components["low"])[self.components["n_values"] > 0]
        return min([0.0, *(float(own[int(value)] - own.max()) for own, value in zip(logits, chosen, strict=True))])

    @torch.no_grad()
    def _value(self, vector: np.ndarray) -> float:
        return self.parts.critic(self._inputs(vector)).item()

    def _inputs(self, vector: np.ndarray) -> Any:
        return self.parts.encoder.split(self.parts.normalizer(self._raw(vector)).to(self.actor.vector))

    def _raw(self, vector: np.ndarray) -> Tensor:
        return torch.as_tensor(vector[None], device=self.parts.normalizer.counts.device)

    def _mean(self, td_errors: np.ndarray, traces: Tensor) -> Tensor:
        return self._tensor(td_errors / len(self.book.streams)).to(traces.dtype) @ traces

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.actor.vector.device)


def _hand_over(optimizer: torch.optim.Optimizer, actor: list[torch.nn.Parameter]) -> None:
    """Let the optimizer's first group move these weights, which may be a copy of those that it has moved so far."""
    group = optimizer.param_groups[0]
    for old, new in zip(group["params"], actor, strict=True):
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
    group["params"] = actor
