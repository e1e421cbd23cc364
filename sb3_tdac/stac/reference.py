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
from sb3_tdac.learning.engine import Resources
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.stac import rules
from sb3_tdac.stac.context import ACTOR_RATE, CRITIC_RATE, Context
from sb3_tdac.stac.engine import StacEngine


class StacReference(StacEngine):
    """
    With ``delta`` and ``eta`` as in ``rules.py``::

        z_critic = gamma lambda z_critic + grad V(s)
        z_actor = gamma lambda z_actor + grad (log pi(a | s) + c sign(delta) entropy)
        critic = project(critic + step(delta z_critic)),  actor += step(delta z_actor)

    Each environment has its own traces, and one update is the mean of theirs.

    :param optimizer: Replaces the step rule.
    """

    backend = "torch"

    def __init__(
        self, parts: Parts, resources: Resources, paces_means: bool, optimizer: torch.optim.Optimizer | None
    ) -> None:
        super().__init__(parts, resources, paces_means)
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
                context.streams[index].is_long_shot = (
                    self._log_odds(index, outputs) < context.settings.long_shot_log_odds
                )
        self.exchange.actions[...] = context.actions
        return True

    def _learn(self) -> bool:
        with self._open_context() as context:
            n_due = rules.enter_step(context)
        if not n_due:
            return True
        due = np.flatnonzero(context.streams["is_due"])
        td_errors = np.array([self._trace(context, index, n_due) for index in due.tolist()])
        actor = self._mean(td_errors, self.tensors["actor_traces"][due])
        critic = self._mean(td_errors - rules.anchor(context), self.tensors["critic_traces"][due])
        if not self._step(actor, critic, moves_actor=not context.streams["is_overridden"][due].all()):
            return False
        for index in due:
            if context.streams[index].ending != CONTINUED:
                self.tensors["actor_traces"][index] = self.tensors["critic_traces"][index] = 0
            self.parts.normalizer.observe(
                self._raw(context.exchange.next_observations[index]), context.settings.forgetting
            )
        with self._open_context() as context:
            rules.finish_update(context, n_due, float(critic.norm()), float(actor.norm()))
        return True

    @torch.enable_grad()
    def _trace(self, context: Context, index: int, n_due: int) -> float:
        """Add a stream's action to its traces, and return the TD error."""
        stream, decay = context.streams[index], context.settings.trace_decay
        value = self.parts.critic(self._inputs(context.observations[index])).sum()
        td_error = rules.td_error(context, stream, value.item(), self._value(context.exchange.next_observations[index]))
        rules.note_value(context, value.item(), n_due)
        self.tensors["critic_traces"][index].mul_(decay).add_(self.critic.gradient(value))
        pi, outputs = self._distribution(index)
        if context.mean_places.size:
            is_box = self.components["n_values"] == 0
            context.spread_totals[is_box] += outputs.numpy(force=True)[0, self.components["spread_at"][is_box]] / n_due
        if stream.is_overridden:
            self.tensors["actor_traces"][index] = 0
            return td_error
        bonus = context.settings.ent_coef * np.sign(td_error)
        objective = (pi.log_prob(self._tensor(context.actions[[index]])) + bonus * pi.entropy()).sum()
        self.tensors["actor_traces"][index].mul_(decay).add_(self.actor.gradient(objective))
        return td_error

    def _step(self, actor: Tensor, critic: Tensor, moves_actor: bool) -> bool:
        context, settings, rates = self.context, self.context.settings, self.exchange.rates
        sizes = rates[ACTOR_RATE] * settings.actor_pace * moves_actor, rates[CRITIC_RATE] * settings.critic_pace
        steps = (self.actor, actor, sizes[0]), (self.critic, critic, sizes[1])
        if not all(is_safe(float(direction.norm()), size) for _, direction, size in steps):
            return False
        if self.optimizer is None:
            rule, n_updates = int(settings.rule), int(context.clock[0])
            if moves_actor:
                self._move_actor(actor, sizes[0], n_updates - int(context.estimates.n_overridden))
            apply_step(rule, self.critic.vector, self.tensors["critic_squares"], *steps[1][1:], n_updates)
        elif not apply_optimizer(self.optimizer, *steps):
            return False
        project(self.critic, self.tensors["critic_centre"], settings.radius)
        return True

    def _move_actor(self, direction: Tensor, size: float, n_updates: int) -> None:
        weights, places = self.actor.vector, self._tensor(self.context.mean_places)
        before, paces = weights[places], self._tensor(self.context.mean_paces[:, None]).to(weights.dtype)
        apply_step(int(self.context.settings.rule), weights, self.tensors["actor_squares"], direction, size, n_updates)
        weights[places] = before.lerp(weights[places], paces)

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
        """The least, over the discrete components, of the log of the chosen value's odds against the likeliest."""
        if self.components["gate_at"].any() and (self.context.actions[index] == self.components["rest"]).all():
            return 0.0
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

    def _mean(self, td_errors: np.ndarray, traces: Tensor) -> Tensor:
        return self._tensor(td_errors / len(self.context.streams)).to(traces.dtype) @ traces

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.actor.vector.device)


def _hand_over(optimizer: torch.optim.Optimizer, actor: list[torch.nn.Parameter]) -> None:
    """Let the optimizer's first group move these weights, which may be a copy of those that it has moved so far."""
    group = optimizer.param_groups[0]
    for old, new in zip(group["params"], actor, strict=True):
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
    group["params"] = actor
