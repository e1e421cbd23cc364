"""``reference.TdacReference`` as kernels, a tile of samples at a time."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from sb3_tdac.core.normalization import OBSERVATIONS, normalize, observe
from sb3_tdac.core.record import copy
from sb3_tdac.kernels.actions import choose
from sb3_tdac.kernels.layout import Unsupported, describe
from sb3_tdac.kernels.minibatch import (
    TileNetwork,
    adam,
    backward,
    clear,
    follow,
    forward,
    gather,
    standardize,
    tanh,
    tiles,
)
from sb3_tdac.kernels.tiles import TILE, absolute, clip, exp, full, get, if_greater, log, put, rint, sqrt, total
from sb3_tdac.tdac import rules
from sb3_tdac.tdac.context import AMOUNTS, CHOICES
from sb3_tdac.tdac.engine import TdacEngine
from sb3_tdac.tdac.rules import FURTHEST, TD_ERROR
from tdac_envs.compiler.jit import Kernel, helper, inlined
from tdac_envs.compiler.pointers import pin

GREEDY = 1e30  # One over a temperature at which a softmax picks the largest.


class Group(NamedTuple):
    """
    What the kernels take.

    :param head: ``ActionHead.components``. ``amounts`` and ``choices`` are the indices of those of each kind.
    :param critic_weights: A row for each critic, as in the other arrays of theirs.
    :param inputs: A tile of normalised observations, followed by the amounts as the critics see them.
    :param picks: A tile of each choice's probabilities; or of one row of ones, if there are no choices.
    :param taken: The draws that stand for the replayed amounts.
    :param origins: What the critics measure the amounts from.
    :param anchored: The outputs of the actor's anchor, and ``anchored_picks`` its probabilities.
    :param values: The critic's outputs, averaged over the drawn amounts.
    :param gains: A row for each of those draws, and ``noise`` a tile for each pair of them.
    """

    context: Any
    head: ndarray
    amounts: ndarray
    choices: ndarray
    observation_stats: ndarray
    counts: ndarray
    actor: Any
    actor_weights: ndarray
    actor_anchor: ndarray
    actor_moments: ndarray
    actor_gradient: ndarray
    critic: Any
    critic_weights: ndarray
    critic_targets: ndarray
    critic_moments: ndarray
    critic_gradients: ndarray
    inputs: ndarray
    allowed: ndarray
    picks: ndarray
    taken: ndarray
    origins: ndarray
    anchored: ndarray
    anchored_picks: ndarray
    values: ndarray
    gains: ndarray
    noise: ndarray
    stds: ndarray
    outputs: ndarray


class TdacKernels(TdacEngine):
    backend = "compiled"

    def __init__(self, *arguments: Any) -> None:
        parts = arguments[0]
        self._layers = [describe(network) for network in (parts.actor, *parts.critic)]
        if any(not np.array_equal(layers, self._layers[1]) for layers in self._layers[2:]):
            raise Unsupported("the critics differ in shape")
        if next(parts.actor.parameters()).dtype != torch.float32:
            raise Unsupported("the minibatch kernels work in float32", obvious=True)
        self._networks = [TileNetwork.of(layers) for layers in self._layers[:2]]
        super().__init__(*arguments)

    def update_once(self) -> bool:
        return _update_once(self._group)

    def _kernels(self) -> tuple[Kernel, Kernel, Any]:
        return _choose, _learn, self._group

    @cached_property
    def _group(self) -> Any:
        context, parts, tensors, n_amounts = self.context, self.parts, self.tensors, len(self.amounts)
        pinned = {name: pin(getattr(context, name)) for name in ("exchange", "rows", "batch")}
        stats, _, counts = parts.normalizer.arrays()
        critics = self.critic_weights.vector.numpy().reshape(tensors["critic_targets"].shape)
        n_values = max(parts.head.n_flags, 1)
        group = Group(
            context=pin(context._replace(**pinned)),
            head=self.components,
            amounts=self.amounts,
            choices=self.choices,
            observation_stats=stats,
            counts=counts,
            actor=pin(self._networks[0]),
            actor_weights=self.actor_vector.numpy(),
            actor_anchor=tensors["actor_anchor"].numpy(),
            actor_moments=tensors["actor_moments"].numpy(),
            actor_gradient=np.zeros(len(self.actor_vector) + TILE, np.float32),
            critic=pin(self._networks[1]),
            critic_weights=critics,
            critic_targets=tensors["critic_targets"].numpy(),
            critic_moments=tensors["critic_moments"].numpy(),
            critic_gradients=np.zeros((len(critics), critics.shape[1] + TILE), np.float32),
            inputs=tiles(parts.encoder.size + n_amounts),
            allowed=tiles(n_values),
            picks=tiles(n_values) + np.float32(1),
            taken=tiles(max(n_amounts, 1)),
            origins=tiles(max(n_amounts, 1)),
            anchored=tiles(parts.head.n_outputs),
            anchored_picks=tiles(n_values),
            values=tiles(n_values),
            gains=tiles(max(2 * self.n_pairs, 1)),
            noise=tiles(max(self.n_pairs, 1), max(n_amounts, 1)),
            stds=tiles(max(n_amounts, 1)),
            outputs=np.zeros(parts.head.n_outputs, np.float32),
        )
        return pin(group)


@Kernel
def _choose(group: Group) -> bool:
    context = group.context
    for first in range(0, len(context.streams), TILE):
        streams = range(first, min(first + TILE, len(context.streams)))
        for index in streams:
            observation = context.exchange.observations[index]
            normalize(group.observation_stats, group.counts, observation, group.inputs[:, index - first])
        forward(group.actor, group.actor_weights, group.inputs)
        for index in streams:
            action = context.actions[index]
            if rules.begin_decision(context, index):
                for i in range(len(group.outputs)):
                    group.outputs[i] = 0 if context.streams[index].is_wild else group.actor.outputs[i, index - first]
                n_draws = 0 if context.settings.is_validating else len(action)
                if not choose(
                    group.head, group.outputs, context.masks[index], context.uniform[index, :n_draws], action
                ):
                    return False
                no_draws = context.uniform[index, :0]
                choose(group.head, group.outputs, context.masks[index], no_draws, context.likeliest[index])
            copy(action, context.exchange.actions[index])
    return True


@Kernel
def _learn(group: Group) -> bool:
    context = group.context
    for index in range(len(context.streams)):
        if rules.enter_step(context, index) and not context.settings.is_validating:
            forgetting = rules.forgetting(context, group.counts[OBSERVATIONS])
            observe(group.observation_stats, group.counts, context.observations[index], forgetting)
    for _ in range(rules.updates_due(context)):  # noqa: SIM110
        if not _update(group):
            return False
    return True


@Kernel
def _update_once(group: Group) -> bool:
    return _update(group)


@helper
def _update(group: Group) -> bool:
    context = group.context
    n_tiles, improves = rules.draw_minibatch(context), rules.improves_actor(context)
    for i in range(len(context.measures)):
        context.measures[i] = 0
    for tile in range(n_tiles):
        shares = get(context.batch.shares, tile)
        replayed = _fit_critics(group, tile, _targets(group, tile), shares)
        if improves:
            _improve_actor(group, replayed, shares)
    if not abs(context.measures.sum()) < rules.LARGEST_MEASURE:
        return False
    actor_rate, critic_rate = rules.step_sizes(context)
    for k in range(len(group.critic_weights)):
        weights = group.critic_weights[k]
        adam(weights, group.critic_moments[k], group.critic_gradients[k], critic_rate, context.clock[0] + 1.0)
        follow(group.critic_targets[k], weights, context.settings.tau)
    if improves:
        count = context.estimates.n_actor_updates + 1
        adam(group.actor_weights, group.actor_moments, group.actor_gradient, actor_rate, count)
        if rules.pull(context) > 0:
            follow(group.actor_anchor, group.actor_weights, context.settings.anchor_rate)
    rules.finish_update(context)
    return True


@helper
def _targets(group: Group, tile: int) -> Any:
    batch = group.context.batch
    _gather(group, batch.successors[tile * TILE :])
    _run_actor(group, GREEDY)
    _draw_noise(group, group.noise[0])
    surprise = _draw_amounts(group, group.noise[0], 1.0)
    least = full(math.inf)
    for k in range(len(group.critic_targets)):
        value = _value(group, group.critic_targets[k])
        least = if_greater(value, least, least, value)
    excess = surprise - len(group.amounts) * rules.amount_entropy(group.context)
    least += rules.temperatures(group.context)[0] * excess
    return get(batch.returns, tile) + get(batch.discounts, tile) * least


@helper
def _fit_critics(group: Group, tile: int, targets: Any, shares: Any) -> Any:
    """Returns what the replayed actions are worth to the critic that judges the actor next."""
    context, picks = group.context, group.picks
    places, actions = context.batch.places[tile * TILE :], context.rows.actions
    _gather(group, places)
    if rules.sees_departures(context):
        _run_actor(group, 1.0)
    for i in range(len(group.amounts)):
        for sample in range(TILE):
            group.gains[0, sample] = actions[places[sample], group.amounts[i]]
        squashed = _show_amount(group, i, get(group.gains, 0))
        put(group.taken, i, log((1 + squashed) / (1 - squashed)) / 2)
    for component in group.choices:
        part = group.head[component]
        clear(picks[part.mask_at :], part.n_values)
        for sample in range(TILE):
            picks[part.mask_at + int(actions[places[sample], component] - part.low), sample] = 1
    replayed = full(0.0)
    for k in range(len(group.critic_weights)):
        errors = _value(group, group.critic_weights[k]) - targets
        if k == rules.judge(context, len(group.critic_weights)):
            replayed = targets + errors
        context.measures[TD_ERROR] += total(shares * errors * errors) / len(group.critic_weights)
        for j in range(len(picks)):
            put(group.critic.adjoint, j, shares * errors * get(picks, j) / max(len(group.choices), 1))
        backward(group.critic, group.critic_weights[k], group.inputs, group.critic_gradients[k])
    return replayed


@helper
def _improve_actor(group: Group, replayed: Any, shares: Any) -> None:
    """The tile's observations are still in ``inputs``."""
    context, gains, values = group.context, group.gains, group.values
    critic = group.critic_weights[rules.judge(context, len(group.critic_weights))]
    amount_temperature, choice_temperature = rules.temperatures(context)
    if rules.pull(context) > 0:
        _run_anchor(group)
    _run_actor(group, 1.0)
    clear(values, len(values))
    entropy, baseline = full(0.0), full(0.0)
    for k in range(len(gains)):
        if k % 2 == 0:
            _draw_noise(group, group.noise[k // 2])
        surprise = _draw_amounts(group, group.noise[k // 2], 1.0 - 2 * (k % 2))
        put(gains, k, _value(group, critic) + amount_temperature * surprise)
        entropy += surprise / len(gains)
        baseline += get(gains, k) / len(gains)
        for j in range(len(values)):
            put(values, j, get(values, j) + get(group.critic.outputs, j) / len(gains))
    if len(group.amounts):
        context.measures[AMOUNTS] += total(shares * (entropy / len(group.amounts) - rules.amount_entropy(context)))
        advantage = clip(replayed - baseline + amount_temperature * entropy, 0.0, math.inf)
        for i in range(len(group.amounts)):
            _score_amount(group, i, baseline, advantage, shares)
    for component in group.choices:
        _fit_choice(group, group.head[component], 1 / choice_temperature, shares)
    backward(group.actor, group.actor_weights, group.inputs, group.actor_gradient)


@helper
def _score_amount(group: Group, i: int, baseline: Any, advantage: Any, shares: Any) -> None:
    """A Gaussian's scores are ``noise / std`` and ``(noise^2 - 1) / std``. The baseline cancels the 1."""
    part, gains = group.head[group.amounts[i]], group.gains
    by_mean, by_std = full(0.0), full(0.0)
    for pair in range(len(group.noise)):
        noise, up, down = get(group.noise[pair], i), get(gains, 2 * pair), get(gains, 2 * pair + 1)
        by_mean += (up - down) * noise
        by_std += (up + down - 2 * baseline) * noise * noise
    offset = clip((get(group.taken, i) - get(group.actor.outputs, part.at)) / get(group.stds, i), -FURTHEST, FURTHEST)
    by_mean += group.context.settings.self_imitation * len(gains) * advantage * offset
    by_mean = _tethered(group, by_mean, part.at, get(group.stds, i))
    by_std = _tethered(group, by_std, part.spread_at, 1.0)
    factor = shares / get(group.stds, i) / -len(gains)
    sigmoid = 1 / (1 + exp(-part.std_offset - get(group.actor.outputs, part.spread_at)))
    put(group.actor.adjoint, part.at, factor * by_mean)
    put(group.actor.adjoint, part.spread_at, factor * by_std * sigmoid)


@helper
def _tethered(group: Group, slope: Any, at: int, unit: Any) -> Any:
    offset = clip((get(group.anchored, at) - get(group.actor.outputs, at)) / unit, -FURTHEST, FURTHEST)
    return rules.trust(group.context) * slope + rules.pull(group.context) * absolute(slope) * offset


@helper
def _fit_choice(group: Group, part: Any, sharpness: float, shares: Any) -> None:
    settings, trust, pull = group.context.settings, rules.trust(group.context), rules.pull(group.context)
    _softmax(group, part, group.values[part.mask_at :], sharpness, group.values)
    entropy, n_allowed = full(0.0), full(0.0)
    for j in range(part.n_values):
        own, wanted = get(group.picks, part.mask_at + j), get(group.values, part.mask_at + j)
        slope = trust * (own - wanted) + pull * (own - get(group.anchored_picks, part.mask_at + j))
        put(group.actor.adjoint, part.at + j, shares * slope)
        entropy -= wanted * log(wanted + 1e-30)
        n_allowed += get(group.allowed, part.mask_at + j)
    excess = entropy - rules.choice_entropy(group.context) * log(n_allowed)
    if len(group.amounts) == 0 and not math.isnan(settings.target_entropy):
        excess = entropy - settings.target_entropy
    group.context.measures[CHOICES] += total(shares * excess) / len(group.choices)


@helper
def _gather(group: Group, places: ndarray) -> None:
    rows = group.context.rows
    gather(rows.observations, places, group.inputs)
    gather(rows.masks, places, group.allowed)
    standardize(group.observation_stats, group.inputs)


@helper
def _run_anchor(group: Group) -> None:
    if rules.looks_far(group.context):
        for j in range(len(group.inputs)):
            put(group.inputs, j, group.context.settings.far * get(group.inputs, j))
    forward(group.actor, group.actor_anchor, group.inputs)
    for j in range(len(group.anchored)):
        put(group.anchored, j, get(group.actor.outputs, j))
    for component in group.choices:
        _softmax(group, group.head[component], group.anchored[group.head[component].at :], 1.0, group.anchored_picks)


@helper
def _run_actor(group: Group, sharpness: float) -> None:
    """Also fill in ``stds``, ``origins`` and ``picks``."""
    outputs = group.actor.outputs
    forward(group.actor, group.actor_weights, group.inputs)
    for i in range(len(group.amounts)):
        part = group.head[group.amounts[i]]
        put(group.stds, i, _softplus(get(outputs, part.spread_at) + part.std_offset) + part.min_std)
        if rules.sees_departures(group.context):
            put(group.origins, i, tanh(get(outputs, part.at)))
    for component in group.choices:
        _softmax(group, group.head[component], outputs[group.head[component].at :], sharpness, group.picks)


@helper
def _softmax(group: Group, part: Any, logits: ndarray, sharpness: float, out: ndarray) -> None:
    """Of one choice, among its allowed values. It goes to that choice's rows of ``out``."""
    allowed, out = group.allowed[part.mask_at :], out[part.mask_at :]
    top, sums = full(-math.inf), full(0.0)
    for j in range(part.n_values):
        top = if_greater(get(allowed, j), 0.0, if_greater(top, get(logits, j), top, get(logits, j)), top)
    for j in range(part.n_values):
        put(out, j, exp((get(logits, j) - top) * sharpness) * get(allowed, j))
        sums += get(out, j)
    for j in range(part.n_values):
        put(out, j, get(out, j) / sums)


@helper
def _draw_noise(group: Group, noise: ndarray) -> None:
    for i in range(len(group.amounts)):
        for sample in range(TILE):
            noise[i, sample] = group.context.rng.standard_normal()


@helper
def _draw_amounts(group: Group, noise: ndarray, sign: float) -> Any:
    """Show the critics the amounts that this noise stands for. Returns ``-log pi`` of the squashed draw."""
    surprise = full(0.0)
    for i in range(len(group.amounts)):
        part, std, unit_draw = group.head[group.amounts[i]], get(group.stds, i), get(noise, i)
        z = get(group.actor.outputs, part.at) + sign * std * unit_draw
        surprise += unit_draw * unit_draw / 2 + log(std * math.sqrt(2 * math.pi))
        surprise += 2 * (math.log(2) - z - _softplus(-2 * z))  # log(1 - tanh(z)^2)
        y = part.centre + part.radius * tanh(z)
        growth = exp(y - clip(y, -part.dead, part.dead))
        amount = clip(part.unit / 2 * (growth - 1 / growth), part.low, part.high)
        _show_amount(group, i, rint(amount) if part.is_whole else amount)
    return surprise


@helper
def _show_amount(group: Group, i: int, amount: Any) -> Any:
    """``core.actions.amounts.squashed``."""
    part = group.head[group.amounts[i]]
    size = absolute(amount) / part.unit
    y = log(size + sqrt(size * size + 1)) + if_greater(size, 0.0, part.dead, 0.0)
    squashed = (if_greater(amount, 0.0, y, -1 * y) - part.centre) / part.radius
    put(group.inputs, len(group.inputs) - len(group.amounts) + i, squashed - get(group.origins, i))
    return squashed


@helper
def _value(group: Group, weights: ndarray) -> Any:
    """A critic's value of ``inputs`` and ``picks``."""
    forward(group.critic, weights, group.inputs)
    value = full(0.0)
    for j in range(len(group.picks)):
        value += get(group.picks, j) * get(group.critic.outputs, j)
    return value / max(len(group.choices), 1)


@inlined
def _softplus(x: Any) -> Any:
    return if_greater(x, 0.0, x, 0.0) + log(1 + exp(-1 * absolute(x)))
