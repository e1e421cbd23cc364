"""
Everything in STAC's update that is not a network. The reference runs these functions, and the kernel compiles them.

With ``t`` a step's duration, ``d`` the idle steps after a termination, each of which pays ``p``, and otherwise 0::

    delta = r - eta t + (p - eta) (gamma + ... + gamma^d) + gamma^(1 + d) V(s') - V(s)
    eta += rate (r + d p - (t + d) eta),  or  rate delta

An action that is held for several steps makes one update, with the discounted sum of their ``r - eta t``.
"""

import math

from sb3_tdac.core.normalization import SCALE, sample_weight
from sb3_tdac.core.record import CONTINUED, TERMINATED, copy, leads_to_restart
from sb3_tdac.stac.context import ACTOR_RATE, AVERAGE_REWARD_RATE, Context, Estimates, Stream
from sb3_tdac.stac.rewards import counts_episodes, enter_reward, is_plain_return
from sb3_tdac.stac.tuning import BLOCK, ETA_RATE, EVENTS_NEEDED, N_HOLDS, SPELL
from tdac_envs.compiler.jit import helper


@helper
def batch_size(context: Context) -> int:
    """The streams in one update. The plain rule takes the mean of all, as the paper does."""
    return 1 if context.settings.is_guarded else len(context.streams)


@helper
def begin_action(context: Context, index: int) -> bool:
    """If this stream is to choose an action, note where, draw the noise for it, and return True."""
    stream, exchange = context.streams[index], context.exchange
    if stream.n_steps > 0:
        return False
    stream.centred = stream.gap = stream.elapsed = 0.0
    stream.discount = 1.0
    stream.is_overridden = False
    copy(exchange.observations[index], context.observations[index])
    copy(exchange.masks[index], context.masks[index])
    is_searching = context.settings.search_flat_rewards and context.estimates.n_events < EVENTS_NEEDED
    if not is_searching or stream.n_actions % (1 << (context.clock[0] // SPELL % N_HOLDS)) == 0:
        for i in range(context.noise.shape[1]):
            context.noise[index, i] = context.rng.random()
    stream.n_actions += 1
    return True


@helper
def enter_step(context: Context, index: int) -> bool:
    """Add the exchange's step to a stream's action, and return whether that is now due for an update."""
    exchange, tally, stream = context.exchange, context.tally, context.streams[index]
    ending, raw_reward = exchange.endings[index], exchange.raw_rewards[index]
    _count_event(context.estimates, raw_reward, ending)
    enter_reward(context, index)
    if leads_to_restart(ending, counts_episodes(context)):
        copy(exchange.observations[index], exchange.next_observations[index])
    tally.n_recent += 1
    tally.n_rewards += 1
    tally.n_endings += ending != CONTINUED
    tally.n_changes += raw_reward != context.estimates.last_reward
    context.estimates.last_reward = raw_reward
    if ending == TERMINATED:
        tally.n_terminations += 1
        tally.final_rewards += exchange.rewards[index]
    stream.n_steps += 1
    stream.ending = ending
    if ending != CONTINUED or stream.n_steps >= context.settings.action_repeat:
        stream.n_steps = 0
        stream.is_due = not context.settings.is_validating
    return stream.is_due


@helper
def td_error(context: Context, stream: Stream, value: float, next_value: float) -> float:
    """In the critic's units. The stream keeps it."""
    stream.td_error = stream.centred / context.reward_stats[SCALE] + stream.discount * next_value - value
    return stream.td_error


@helper
def actor_rate(context: Context, score_norm: float) -> float:
    """
    A normalised step changes ``log pi`` by about the rate times the norm of its gradient, which is large where a
    policy is narrow or pressed against a bound. So the rate is held below a bound divided by that norm's recent size.
    """
    settings, estimates = context.settings, context.estimates
    rate = context.exchange.rates[ACTOR_RATE] * settings.actor_pace
    n_moves = context.clock[0] - estimates.n_overridden + 1
    estimates.score_square += (score_norm * score_norm - estimates.score_square) / min(n_moves, BLOCK)
    if estimates.score_square > 0:
        return min(rate, settings.actor_bound / math.sqrt(estimates.score_square))
    return rate


@helper
def finish_step(context: Context, stream: Stream, share: float, critic_norm: float, actor_norm: float) -> None:
    """
    Once the networks have moved: move eta, keep the sums for the logs, and free the stream.

    :param share: The stream's, of its update.
    """
    delta = stream.td_error * context.reward_stats[SCALE]
    for index, value in enumerate((1.0, delta * delta, critic_norm, actor_norm, context.estimates.eta)):
        context.sums[index] += value
    rate = context.exchange.rates[AVERAGE_REWARD_RATE]
    if context.settings.eta_is_automatic:
        rate *= _automatic_rate(context, stream) / ETA_RATE
    if stream.elapsed > 0:
        rate = min(rate, 1 / stream.elapsed)  # Any more would overshoot.
    from_reward = context.settings.eta_from_reward or is_plain_return(context)
    context.estimates.eta += share * rate * (stream.gap if from_reward else delta)
    context.estimates.n_overridden += stream.is_overridden
    stream.is_due = False


@helper
def count_update(context: Context) -> None:
    context.clock[0] += 1
    context.tally.n_updates += 1


@helper
def _automatic_rate(context: Context, stream: Stream) -> float:
    """That of a running mean, since a quick eta would follow a long queue up and down and hide its cost."""
    settings, estimates = context.settings, context.estimates
    estimates.memory += 1
    weight = sample_weight(estimates.memory, settings.forgetting)
    estimates.duration += weight * (stream.elapsed - estimates.duration)
    return weight / estimates.duration if estimates.duration > 0 else 0.0


@helper
def _count_event(estimates: Estimates, reward: float, ending: int) -> None:
    """An event is a termination, or a reward that differs from the first, which counts as half of one."""
    if estimates.n_events == 0:
        estimates.first_reward = reward
        estimates.n_events = 0.5
    if estimates.n_events < EVENTS_NEEDED:
        estimates.n_events += reward != estimates.first_reward or ending == TERMINATED
