"""STAC's update in torch: the reference, for any network and device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.actions.distributions import ActionDistribution
from sb3_tdac.core.actions.heads import by_part
from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.spaces import ActionRows
from sb3_tdac.core.step_rules import apply_optimizer, apply_step, is_safe, project
from sb3_tdac.core.weights import FlatWeights
from sb3_tdac.learning.engine import Resources
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.stac import rules
from sb3_tdac.stac.context import CRITIC_RATE, Context
from sb3_tdac.stac.engine import StacEngine


class StacReference(StacEngine):
    """
    With ``delta`` and ``eta`` as in ``rules.py``::

        z_critic = gamma lambda z_critic + grad V(s)
        z_actor = gamma lambda z_actor + grad (log pi(a | s) + c sign(delta) entropy)
        critic = project(critic + step(delta z_critic)),  actor += step(delta z_actor)

    Each environment has its own traces.

    :param optimizer: Replaces the step rule.
    """

    backend = "torch"

    def __init__(self, parts: Parts, resources: Resources, optimizer: torch.optim.Optimizer | None) -> None:
        super().__init__(parts, resources)
        self.actor, self.critic, self.optimizer = FlatWeights(parts.actor), FlatWeights(parts.critic), optimizer
        self.actor_vector = self.actor.vector
        self.tensors["actor_traces"] *= self.actor.trainable  # A weight may have been frozen in mid-run.
        self.tensors["critic_traces"] *= self.critic.trainable
        if optimizer is not None:
            _hand_over(optimizer, self.actor.parameters)

    @torch.no_grad()
    def _choose(self) -> bool:
        context, rows = self.context, ActionRows(self.parts.action_space)
        for index in range(len(context.streams)):
            if rules.begin_action(context, index):
                pi, outputs = self._distribution(index)
                drawn = (
                    pi.mode() if context.settings.is_validating else pi.quantile(self._tensor(context.noise[[index]]))
                )
                if not drawn.isfinite().all():
                    return False
                # The score is taken at the action that the environment gets, after rounding to its dtype.
                context.actions[index] = rows.rows(rows.actions(drawn.cpu().numpy().reshape(1, -1)))
                context.streams[index].is_unlikely = self._log_odds(index, outputs) < context.settings.unlikely_log_odds
        self.exchange.actions[...] = context.actions
        return True

    def _learn(self) -> bool:
        size = rules.batch_size(self.context)
        for first in range(0, len(self.context.streams), size):
            with self._open_context() as context:
                due = [index for index in range(first, first + size) if rules.enter_step(context, index)]
            rates = [self._trace(context, index) for index in due]
            if None in rates or not all(self._move(*pair, 1 / size) for pair in zip(due, rates, strict=True)):
                return False
            if due:
                project(self.critic, self.tensors["critic_centre"], context.settings.radius)
                rules.count_update(context)
        return True

    @torch.enable_grad()
    def _trace(self, context: Context, index: int) -> Any:
        """Add a stream's action to its traces. Returns both rates, or ``None`` if its step would diverge."""
        stream, settings = context.streams[index], context.settings
        actor_trace, critic_trace = self.tensors["actor_traces"][index], self.tensors["critic_traces"][index]
        value = self.parts.critic(self._inputs(context.observations[index])).sum()
        next_value = self._value(context.exchange.next_observations[index])
        td_error = rules.td_error(context, stream, value.item(), next_value)
        critic_trace.mul_(settings.trace_decay).add_(self.critic.gradient(value))
        critic_rate = context.exchange.rates[CRITIC_RATE] * settings.critic_pace
        if not is_safe(abs(td_error) * float(critic_trace.norm()), critic_rate):
            return None
        if stream.is_overridden:
            actor_trace.zero_()
            return 0.0, critic_rate
        pi, _ = self._distribution(index)
        bonus = settings.ent_coef * np.sign(td_error) * (pi.entropy() + pi.mean_log_prior())
        score = self.actor.gradient((pi.log_prob(self._tensor(context.actions[[index]])) + bonus).sum())
        size = abs(td_error) * float(actor_trace.mul_(settings.trace_decay).add_(score).norm())
        if not is_safe(size, 0.0):
            return None
        actor_rate = rules.actor_rate(context, float(score.norm()))
        return (actor_rate, critic_rate) if is_safe(size, actor_rate) else None

    def _move(self, index: int, rates: tuple[float, float], share: float) -> bool:
        stream, settings, n_updates = self.context.streams[index], self.context.settings, int(self.context.clock[0])
        actor = stream.td_error * self.tensors["actor_traces"][index]
        critic = stream.td_error * self.tensors["critic_traces"][index]
        actor_rate, critic_rate = share * rates[0], share * rates[1]
        if self.optimizer is None:
            rule, n_moves = int(settings.rule), n_updates - int(self.context.estimates.n_overridden)
            if not stream.is_overridden:
                apply_step(rule, self.actor.vector, self.tensors["actor_squares"], actor, actor_rate, n_moves)
            apply_step(rule, self.critic.vector, self.tensors["critic_squares"], critic, critic_rate, n_updates)
        elif not apply_optimizer(self.optimizer, (self.actor, actor, actor_rate), (self.critic, critic, critic_rate)):
            return False
        with self._open_context() as context:
            rules.finish_step(context, stream, share, float(critic.norm()), float(actor.norm()))
        if stream.ending != CONTINUED:
            self.tensors["actor_traces"][index] = self.tensors["critic_traces"][index] = 0
        self.parts.normalizer.observe(self._raw(self.inputs.next_observations[index]), settings.forgetting / 2)
        return True

    @contextmanager
    def _open_context(self) -> Iterator[Context]:
        """The normaliser may be on another device."""
        with self.parts.normalizer.host_arrays() as (observation_stats, reward_stats, counts):
            yield self.context._replace(observation_stats=observation_stats, reward_stats=reward_stats, counts=counts)

    def _distribution(self, index: int) -> tuple[ActionDistribution, Tensor]:
        outputs = self.parts.actor(self._inputs(self.context.observations[index]))
        return self.parts.head(outputs, self._mask(index)), outputs

    def _mask(self, index: int) -> Tensor | None:
        return self._tensor(self.context.masks[[index]] > 0) if self.parts.head.n_flags else None

    def _log_odds(self, index: int, outputs: Tensor) -> float:
        """
        The least, over the discrete components, of the log of the chosen value's odds against the likeliest. For doing
        nothing under a gate, the log of its probability.
        """
        action = self.context.actions[[index]]
        if self.components["gate_at"].any() and (action == self.components["rest"]).all():
            return float(self.parts.head(outputs, self._mask(index)).log_prob(self._tensor(action)))
        found = [head(own, flags) for head, own, flags in by_part(self.parts.head, outputs, self._mask(index))]
        logits = [part.logits[0] for pi in found for part in getattr(pi, "parts", ())]
        chosen = (self.context.actions[index] - self.components["low"])[self.components["n_values"] > 0]
        return min([0.0, *(float(own[int(value)] - own.max()) for own, value in zip(logits, chosen, strict=True))])

    @torch.no_grad()
    def _value(self, vector: np.ndarray) -> float:
        return self.parts.critic(self._inputs(vector)).item()

    def _inputs(self, vector: np.ndarray) -> Any:
        return self.parts.encoder.split(self.parts.normalizer(self._raw(vector)).to(self.actor.vector))

    def _raw(self, vector: np.ndarray) -> Tensor:
        return torch.as_tensor(vector[None], device=self.parts.normalizer.counts.device)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.actor.vector.device)


def _hand_over(optimizer: torch.optim.Optimizer, actor: list[torch.nn.Parameter]) -> None:
    """Let the optimizer's first group move these weights, which may be a copy of those that it has moved so far."""
    group = optimizer.param_groups[0]
    for old, new in zip(group["params"], actor, strict=True):
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
    group["params"] = actor
