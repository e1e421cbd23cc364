"""
A step's centred reward: its reward, less what eta says that so long a step is worth. The networks learn from nothing
else, so the rewards' zero cannot matter to them. The reference runs these functions, and the kernel compiles them.

Reward per episode is reward per step on a clock where every episode lasts equally long: after a termination, idle
steps that pay nothing fill the time up to the limit. If no limit has been met, they never end.
"""

import math

from sb3_tdac.core.normalization import FLOOR, MEAN_SQUARE, PEAK, REWARDS, SCALE, UNIT, sample_weight
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED
from sb3_tdac.stac.context import AVERAGE_REWARD_RATE, Context, Stream
from tdac_envs.compiler.jit import helper

ROUNDING = 1e-6  # of a reward, which SB3 keeps in float32


@helper
def counts_episodes(context: Context) -> bool:
    return context.settings.per_episode or (context.settings.per_auto and context.estimates.n_terminations > 0)


@helper
def is_plain_return(context: Context) -> bool:
    """Where episodes end by themselves, a value may simply be the return still to come, with nothing taken off."""
    settings = context.settings
    if context.estimates.time_limit > 0 or not counts_episodes(context):
        return False
    return settings.per_episode or settings.horizon_gamma == 1


@helper
def enter_reward(context: Context, index: int) -> None:
    """Add a stream's last step to its action and to the tally."""
    settings, estimates, stream = context.settings, context.estimates, context.streams[index]
    reward, ending = context.exchange.rewards[index], context.exchange.endings[index]
    duration = context.exchange.infos[index, -1] if settings.has_durations else 1.0
    stream.episode_steps += 1
    stream.episode_return += reward
    if ending == TRUNCATED:
        estimates.time_limit = max(estimates.time_limit, stream.episode_steps)
    if ending == TERMINATED:
        if settings.per_auto and estimates.n_terminations == 0:  # The unit changes.
            estimates.n_earned = 0
        estimates.n_terminations += 1

    paid, charge = reward, _charge(context, index, duration)
    if not settings.is_validating and context.reward_stats[UNIT] > 0:
        if duration > 0 and _has_jumped(context, paid - charge - estimates.eta * duration):
            estimates.eta = (paid - charge) / duration
        paid -= _excess(context, paid - charge - estimates.eta * duration, estimates.eta * duration)
    gamma = settings.gamma if is_plain_return(context) else settings.horizon_gamma
    centred = _add(context, stream, _softened(context, stream, paid - charge, duration), duration, 1.0, gamma)
    context.tally.paid += paid

    if counts_episodes(context):
        centred += _follow_episode(context, stream, ending, gamma)
    else:
        if ending == TERMINATED and settings.reset_delay > 0:
            delay, pay = settings.reset_delay, settings.idle_reward * settings.reset_delay
            centred += _add(context, stream, pay, delay, _discounted_length(gamma, delay) / delay, gamma**delay)
            context.tally.paid += pay
            reward += pay
            duration += delay
        context.tally.elapsed += duration
        _earn(context, reward, duration)
    if ending != CONTINUED:
        stream.episode_steps = 0
        stream.episode_return = 0.0
    _measure(context, centred)


@helper
def _add(context: Context, stream: Stream, paid: float, duration: float, weight: float, discount: float) -> float:
    """
    Returns the centred reward.

    :param weight: The mean discount within this stretch of time, and ``discount`` that at its end.
    """
    gap = paid - context.estimates.eta * duration
    centred = paid if is_plain_return(context) else gap
    stream.centred += stream.discount * weight * centred
    stream.gap += gap
    stream.discount *= discount
    stream.elapsed += duration
    return centred


@helper
def _follow_episode(context: Context, stream: Stream, ending: int, gamma: float) -> float:
    """Returns the centred reward of any idle steps."""
    limit = context.estimates.time_limit
    if limit > 0:
        context.tally.elapsed += 1 / limit
    if ending == CONTINUED:
        return 0.0
    context.tally.elapsed += 1 - stream.episode_steps / limit if limit > 0 else 1.0
    _earn(context, stream.episode_return, 1.0)
    if is_plain_return(context):
        stream.discount = 0.0
        return 0.0
    n_idle = max(limit - stream.episode_steps, 0.0) if limit > 0 else math.inf
    return _add(context, stream, 0.0, _discounted_length(gamma, n_idle), 1.0, gamma**n_idle)


@helper
def _discounted_length(gamma: float, n_steps: float) -> float:
    return (1 - gamma**n_steps) / (1 - gamma) if gamma < 1 else n_steps


@helper
def _earn(context: Context, reward: float, duration: float) -> None:
    """Follow what the exploring policy really earns."""
    estimates = context.estimates
    estimates.n_earned += 1
    weight = sample_weight(estimates.n_earned, context.settings.forgetting)
    estimates.earned += weight * (reward - estimates.earned)
    estimates.earned_in += weight * (duration - estimates.earned_in)


@helper
def _charge(context: Context, index: int, duration: float) -> float:
    """Count the step and its limited numbers, and return what they cost."""
    exchange, span = context.exchange, duration
    if context.settings.per_episode:
        span = 0.0 if exchange.endings[index] == CONTINUED else 1.0
    context.tally.span += span
    charge = 0.0
    for k in range(len(context.multipliers)):
        context.totals[k] += exchange.infos[index, k]
        charge += context.multipliers[k] * (exchange.infos[index, k] - context.usual_costs[k] * span)
    return charge


@helper
def _has_jumped(context: Context, centred: float) -> bool:
    """Whether the rewards are at a new level: this is the first, or a second outlier on the side of the last."""
    last = context.estimates.last_outlier
    is_new = context.counts[REWARDS] == 0 or (last != 0 and centred / last > 1)
    return is_new and context.settings.follows_jumps and context.exchange.rates[AVERAGE_REWARD_RATE] > 0


@helper
def _excess(context: Context, centred: float, level: float) -> float:
    """What to cut off an outlier. The peak grows with each, so large rewards that recur are soon taken in full."""
    limit = context.settings.outlier * context.reward_stats[PEAK]
    if abs(centred) > limit > ROUNDING * abs(level):
        context.estimates.last_outlier = math.copysign(limit, centred)
        return centred - context.estimates.last_outlier
    context.estimates.last_outlier = 0.0
    return 0.0


@helper
def _softened(context: Context, stream: Stream, paid: float, duration: float) -> float:
    """Huge fines for actions that are only being explored would drown the other rewards, so their loss is capped."""
    square = context.reward_stats[MEAN_SQUARE]
    if not stream.is_unlikely or stream.is_overridden or square <= 0:
        return paid
    return max(paid, context.estimates.eta * duration - context.settings.unlikely_loss * math.sqrt(square))


@helper
def _measure(context: Context, centred: float) -> None:
    """Keep the critic's unit in proportion to the centred rewards."""
    stats = context.reward_stats
    context.tally.centred += centred
    context.tally.squares += centred * centred
    if stats[UNIT] == 0 or context.settings.is_validating:
        return
    context.counts[REWARDS] += 1
    weight = sample_weight(context.counts[REWARDS], context.settings.forgetting)
    stats[PEAK] = max(stats[PEAK] * (1 - weight / 2), abs(centred))
    stats[MEAN_SQUARE] += weight * (centred * centred - stats[MEAN_SQUARE])
    if stats[MEAN_SQUARE] > 0:
        stats[SCALE] = stats[UNIT] * max(math.sqrt(stats[MEAN_SQUARE]), FLOOR)
