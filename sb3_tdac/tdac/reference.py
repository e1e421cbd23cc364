"""
TDAC's update in torch. It runs any network on any device, and the kernels are held to it.

For a minibatch of states ``s``, actions ``a``, centred n-step returns ``R``, discounts ``d`` and later states ``s'``::

    y      = R + d [min_k Q'_k(s', a') - alpha (log pi(a' | s') + H)]
                                             a' has the actor's likeliest choices, and a draw of its amounts;
                                             log pi is that of the amounts, and H their entropy's target
    Q_k    descends (Q_k(s, a) - y)^2 / 2    and the target Q'_k follows Q_k, by tau
    pi     ascends  E[Q(s, a) - alpha log pi(a | s)]          in the amounts, by the score of a few draws
    pi     descends the cross-entropy from softmax(Q / alpha)   in each choice

The two critics are TD3's (Fujimoto et al., 2018), and the objective is SAC's (Haarnoja et al., 2018).
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import softplus

from sb3_tdac.core.actions.heads import FORBIDDEN, by_part
from sb3_tdac.core.normalization import OBSERVATIONS
from sb3_tdac.core.spaces import Batch, map_batch
from sb3_tdac.core.weights import FlatWeights
from sb3_tdac.kernels.minibatch import BETAS, EPSILON
from sb3_tdac.kernels.tiles import TILE
from sb3_tdac.tdac import rules
from sb3_tdac.tdac.context import AMOUNTS, CHOICES
from sb3_tdac.tdac.engine import TdacEngine
from sb3_tdac.tdac.policies import critic_inputs, own_amounts
from sb3_tdac.tdac.rules import FURTHEST, TD_ERROR


class TdacReference(TdacEngine):
    backend = "torch"

    def update_once(self) -> bool:
        context, tensors = self.context, self.tensors
        n_tiles = rules.draw_minibatch(context)
        improves = rules.improves_actor(context)
        size = int(np.count_nonzero(context.batch.shares[: n_tiles * TILE]))
        noise = self._draw_noise(n_tiles, 1 + self.n_pairs if improves else 1)[:, :size]
        places = context.batch.places[:size]
        context.measures[:] = 0
        with torch.no_grad():
            targets = self._targets(size, noise[0])
        with torch.enable_grad():
            states, masks = self._states(places)
            amounts, picks = critic_inputs(self.components, context.rows.actions[places], self.actor_vector)
            shown = amounts - self._origins(states)
            values = torch.stack([(critic(states, shown) * picks).sum(1) for critic in self.parts.critic])  # type: ignore[attr-defined]
            squares = (values - targets).square()
            context.measures[TD_ERROR] = squares.mean().item()
            critic_gradient = self.critic_weights.gradient(squares.mean(1).sum() / 2)
            if improves:
                if rules.looks_far(context):
                    states = map_batch(lambda part: context.settings["far"] * part, states)
                outputs = self.parts.actor(states)
                loss = self._actor_loss(outputs, states, masks, noise[1:], amounts, values.detach())
                if rules.pull(context) > 0:
                    anchored = _call(self.parts.actor, tensors["actor_anchor"], states)
                    loss = self._tethered(loss, outputs, anchored, masks)
                actor_gradient = self.actor_weights.gradient(loss)
        if not abs(context.measures.sum()) < rules.LARGEST_MEASURE:
            return False
        actor_rate, critic_rate = rules.step_sizes(context)
        moments = tensors["critic_moments"].transpose(0, 1)
        _adam(self.critic_weights, moments, critic_gradient, critic_rate, context.clock[0] + 1)
        tensors["critic_targets"].view(-1).lerp_(self.critic_weights.vector, context.settings["tau"])
        if improves:
            count = context.estimates["n_actor_updates"] + 1
            _adam(self.actor_weights, tensors["actor_moments"], actor_gradient, actor_rate, count)
            if rules.pull(context) > 0:
                tensors["actor_anchor"].lerp_(self.actor_vector, context.settings["anchor_rate"])
        rules.finish_update(context)
        return True

    def _targets(self, size: int, noise: Tensor) -> Tensor:
        batch = self.context.batch
        states, masks = self._states(batch.successors[:size])
        actions, _, surprise = self._draw(self.parts.actor(states), masks, noise)
        amounts, picks = critic_inputs(self.components, actions, self.actor_vector)
        amounts = amounts - self._origins(states)
        targets = zip(self.parts.critic, self.tensors["critic_targets"], strict=True)  # type: ignore[call-overload]
        values = [(_call(critic, vector, states, amounts) * picks).sum(1) for critic, vector in targets]
        excess = surprise - len(self.amounts) * rules.amount_entropy(self.context)
        soft_value = torch.stack(values).amin(0) + rules.temperatures(self.context)[0] * excess
        return self.tensor(batch.returns[:size]) + self.tensor(batch.discounts[:size]) * soft_value

    def _actor_loss(
        self, outputs: Tensor, states: Batch, masks: Tensor, noise: Tensor, taken: Tensor, replayed: Tensor
    ) -> Tensor:
        """:param taken: The replayed amounts, and ``replayed`` each critic's values of the replayed actions."""
        context = self.context
        judge = rules.judge(context, len(replayed))
        critic = self.parts.critic[judge]  # type: ignore[index]
        amount_temperature, choice_temperature = rules.temperatures(context)
        noise = torch.cat([noise, -noise]) if len(noise) else noise.new_zeros(1, len(outputs), 0)
        actions, log_densities, surprises = zip(*(self._draw(outputs, masks, draw) for draw in noise), strict=True)
        with torch.no_grad():
            inputs = [critic_inputs(self.components, rows, outputs)[0] - self._origins(states) for rows in actions]
            values = torch.stack([critic(states, amounts) for amounts in inputs])
        loss, chances = self._choice_loss(outputs, masks, values.mean(0) / choice_temperature)
        if len(self.amounts):
            surprise = torch.stack(surprises)
            context.measures[AMOUNTS] = surprise.mean().item() / len(self.amounts) - rules.amount_entropy(context)
            drawn = (values * chances).sum(2)
            gains = drawn + amount_temperature * surprise
            loss = loss - ((gains - gains.mean(0)) * torch.stack(log_densities)).mean()
            loss = loss - self._self_imitation(outputs, taken, (replayed[judge] - drawn.mean(0)).clamp(min=0))
        return loss

    def _self_imitation(self, outputs: Tensor, taken: Tensor, advantages: Tensor) -> Tensor:
        """
        Draws the means to replayed amounts that beat the actor's own (Oh et al., 2018). Without it an actor whose draws
        all do nothing would have no slope to follow, whatever the critics knew of large amounts.
        """
        means, stds = outputs[:, self.components["at"][self.amounts]], self._stds(outputs)
        offsets = ((taken.atanh() - means.detach()) / stds).clamp(-FURTHEST, FURTHEST)
        return self.context.settings["self_imitation"] * (advantages * (offsets / stds * means).sum(1)).mean()

    @torch.no_grad()
    def _origins(self, states: Batch) -> Tensor | float:
        """What the critics measure the amounts from."""
        return own_amounts(self.components, self.parts.actor(states)) if rules.sees_departures(self.context) else 0.0

    def _stds(self, outputs: Tensor) -> Tensor:
        parts = self.components[self.amounts]
        spreads = outputs.detach()[:, parts["spread_at"]] + self.tensor(parts["std_offset"].copy())
        return softplus(spreads) + self.tensor(parts["min_std"].copy())

    def _choice_loss(self, outputs: Tensor, masks: Tensor, energies: Tensor) -> tuple[Any, Any]:
        """Also the weight of each of a critic's outputs under the actor's choices."""
        settings, losses, chances = self.context.settings, [], []
        for part in self.components[self.choices]:
            logits, flags = _slices(part)
            logs = outputs[:, logits].where(masks[:, flags], FORBIDDEN).log_softmax(1)
            wanted = energies[:, flags].where(masks[:, flags], FORBIDDEN).softmax(1)
            losses.append(-(wanted * logs).sum(1).mean())
            chances.append(logs.detach().exp() / len(self.choices))
            target = rules.choice_entropy(self.context) * masks[:, flags].sum(1).log()
            if len(self.amounts) == 0 and not math.isnan(settings["target_entropy"]):
                target = settings["target_entropy"]
            excess = torch.special.entr(wanted).sum(1) - target
            self.context.measures[CHOICES] += excess.mean().item() / len(self.choices)
        return sum(losses), torch.cat(chances, 1) if chances else 1.0

    def _tethered(self, loss: Tensor, outputs: Tensor, anchored: Tensor, masks: Tensor) -> Tensor:
        """
        A loss whose slopes are this one's, mixed with a pull towards the anchor's outputs, as TD3+BC has towards logged
        actions (Fujimoto and Gu, 2021). An amount's mean then stays within ``trust / pull`` spreads of the anchor's.
        """
        slopes, own, parts = torch.autograd.grad(loss, outputs)[0], outputs.detach(), self.components[self.amounts]
        units = torch.ones_like(own)
        units[:, parts["at"]] = self._stds(outputs).to(own)
        pulls = slopes.abs() * ((own - anchored) / units).clamp(-FURTHEST, FURTHEST)
        for logits, flags in map(_slices, self.components[self.choices]):
            chances, wanted = (x[:, logits].where(masks[:, flags], FORBIDDEN).softmax(1) for x in (own, anchored))
            pulls[:, logits] = (chances - wanted) / len(own)
        return (outputs * (rules.trust(self.context) * slopes + rules.pull(self.context) * pulls)).sum()

    def _draw(self, outputs: Tensor, masks: Tensor, noise: Tensor) -> tuple[np.ndarray, Tensor, Tensor]:
        """
        Rows of actions, with the likeliest choices and the amounts that ``noise`` stands for. Also the log-density of
        the Gaussian draw, which alone has a gradient, and ``-log pi`` of the squashed one.
        """
        actions, log_density, log_slope = [], outputs.new_zeros(len(outputs)), outputs.new_zeros(len(outputs))
        for part, own, flags in by_part(self.parts.head, outputs, masks):
            distribution: Any = part(own, flags)
            if not part.is_box:
                actions.append(distribution.mode())
                continue
            normal = distribution.distribution
            z = (normal.loc + normal.scale * noise[:, : part.n_components]).detach()
            noise = noise[:, part.n_components :]
            actions.append(distribution.amounts(z))
            log_density = log_density + normal.log_prob(z).sum(1)
            log_slope = log_slope + (2 * (math.log(2) - z - softplus(-2 * z))).sum(1)  # of tanh
        rows = torch.cat([piece.reshape(len(outputs), -1).double() for piece in actions], 1)
        return rows.cpu().numpy(), log_density, log_slope - log_density.detach()

    def _draw_noise(self, n_tiles: int, n_draws: int) -> Tensor:
        """``[draw, sample, amount]``, from the generator in the kernels' order."""
        noise = self.context.rng.standard_normal((n_tiles, n_draws, len(self.amounts), TILE))
        return self.tensor(noise.transpose(1, 0, 3, 2).reshape(n_draws, n_tiles * TILE, len(self.amounts)))

    def _states(self, places: np.ndarray) -> tuple[Batch, Tensor]:
        rows = self.context.rows
        return self._inputs(rows.observations[places]), self.tensor(rows.masks[places])

    def _inputs(self, observations: np.ndarray) -> Batch:
        return self.parts.encoder.split(self.parts.normalizer(self.tensor(observations)).to(self.actor_vector.dtype))

    @torch.no_grad()
    def _choose(self) -> bool:
        context = self.context
        due = [index for index in range(len(context.streams)) if rules.begin_decision(context, index)]
        if due:
            outputs = self.parts.actor(self._inputs(context.observations[due]))
            if not outputs.isfinite().all():
                return False
            outputs[self.tensor(context.streams["is_wild"][due] > 0)] = 0
            distribution = self.parts.head(outputs, self.tensor(context.masks[due]))
            if context.settings["is_validating"]:
                actions = distribution.mode()
            else:
                actions = distribution.quantile(self.tensor(context.uniform[due]))
            context.likeliest[due] = distribution.mode().reshape(len(due), -1).cpu().numpy()
            chosen = actions.reshape(len(due), -1).cpu().numpy()
            context.actions[due] = np.where(self.components["is_single"], chosen.astype(np.float32), chosen)
        context.exchange.actions[:] = context.actions
        return True

    def _learn(self) -> bool:
        context = self.context
        stored = [index for index in range(len(context.streams)) if rules.enter_step(context, index)]
        normalizer = self.parts.normalizer
        for index in () if context.settings["is_validating"] else stored:
            forgetting = rules.forgetting(context, normalizer.counts[OBSERVATIONS].item())
            normalizer.observe(self.tensor(context.observations[[index]]), forgetting)
        return all(self.update_once() for _ in range(rules.updates_due(context)))


def _call(network: torch.nn.Module, vector: Tensor, *inputs: Any) -> Tensor:
    """With other weights than its own."""
    shapes = {name: weights.shape for name, weights in network.named_parameters()}
    pieces = vector.split([math.prod(shape) for shape in shapes.values()])
    others = {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
    return functional_call(network, others, inputs)


def _slices(part: np.void) -> tuple[slice, slice]:
    """Where a choice is among the actor's outputs, and among a critic's or a mask's."""
    return slice(part["at"], part["at"] + part["n_values"]), slice(part["mask_at"], part["mask_at"] + part["n_values"])


def _adam(weights: FlatWeights, moments: Tensor, gradient: Tensor, rate: float, count: float) -> None:
    means, squares = moments
    gradient = gradient.view(means.shape)
    means.lerp_(gradient, 1 - BETAS[0])
    squares.lerp_(gradient * gradient, 1 - BETAS[1])
    direction = means / (1 - BETAS[0] ** count) / ((squares / (1 - BETAS[1] ** count)).sqrt() + EPSILON)
    weights.vector.sub_(rate * direction.reshape(-1) * weights.trainable)
