"""
A step's centred reward: its reward, less what eta says that so long a step is worth. The networks learn from nothing
else, so the rewards' zero cannot matter to them.

The reference runs these functions, and the kernel compiles them.
"""

import math

from sb3_tdac.core.endings import ending_bounds, is_neutral
from sb3_tdac.core.normalization import FLOOR, FORGETTING, MEAN_SQUARE, PEAK, REWARDS, SCALE, UNIT, sample_weight
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED
from sb3_tdac.stac.context import AVERAGE_REWARD_RATE, Context, Estimates, Stream
from tdac_envs.compiler.jit import helper

ROUNDING = 1e-6  # of a reward, which SB3 keeps in float32


@helper
def enter_reward(context: Context, index: int) -> None:
    """Add a stream's last step to its action and to the tally."""
    settings, estimates, stream, tally = context.settings, context.estimates, context.streams[index], context.tally
    paid, ending = context.exchange.rewards[index], context.exchange.endings[index]
    duration = _duration(context, index)
    charge = _charge(context, index, duration)
    if not settings.is_validating and context.reward_stats[UNIT] > 0:
        if duration > 0 and _has_jumped(context, paid - charge - estimates.average_reward * duration):
            estimates.average_reward = (paid - charge) / duration
        paid -= _excess(
            context, paid - charge - estimates.average_reward * duration, estimates.average_reward * duration
        )
    centred = _add(context, stream, _softened(context, stream, paid - charge, duration), duration, 1.0, settings.gamma)
    tally.paid += paid
    if settings.per_episode:
        centred += _follow_episode(context, stream, ending, duration)
    elif ending != TERMINATED:
        _count_ordinary(estimates, paid, settings.forgetting if context.reward_stats[UNIT] > 0 else FORGETTING)
    elif _is_followed_by_idling(context, paid) and settings.reset_delay > 0:
        delay, pay = settings.reset_delay, settings.idle_reward * settings.reset_delay
        centred += _add(context, stream, pay, delay, settings.idle_duration / delay, settings.idle_discount)
        tally.paid += pay
    estimates.n_terminations += ending == TERMINATED
    _measure(context, centred, _survival_value(context, duration))


@helper
def stops_at_endings(context: Context) -> bool:
    """
    Per episode, a value is the return still to come. But under a time limit that would depend on the time, which the
    critic may not see. So once one has been met, each episode lasts one unit of time, and is followed by the next: each
    step takes an equal share of the unit, and the ending takes the rest.
    """
    return context.settings.per_episode and (context.settings.gamma < 1 or context.estimates.n_truncations == 0)


@helper
def _add(context: Context, stream: Stream, paid: float, duration: float, weight: float, discount: float) -> float:
    """
    Returns the centred reward.

    :param weight: The mean discount within this stretch of time, and ``discount`` that at its end.
    """
    gap = paid - context.estimates.average_reward * duration
    centred = paid if stops_at_endings(context) else gap
    stream.centred += stream.discount * weight * centred
    stream.gap += gap
    stream.discount *= discount
    stream.elapsed += duration
    context.tally.elapsed += duration
    return centred


@helper
def _duration(context: Context, index: int) -> float:
    if context.settings.per_episode:
        return 0.0 if stops_at_endings(context) else 1 / context.estimates.longest_episode
    return context.exchange.infos[index, -1] if context.settings.has_durations else 1.0


@helper
def _follow_episode(context: Context, stream: Stream, ending: int, duration: float) -> float:
    stream.episode_steps += 1
    stream.episode_share += duration
    if ending == CONTINUED:
        return 0.0
    rest, stream.episode_share = 1 - stream.episode_share, 0.0
    context.estimates.longest_episode = max(context.estimates.longest_episode, stream.episode_steps)
    context.estimates.n_truncations += ending == TRUNCATED
    stream.episode_steps = 0
    return _add(context, stream, 0.0, rest, 1.0, 0.0 if stops_at_endings(context) else 1.0)


@helper
def _charge(context: Context, index: int, duration: float) -> float:
    """Count the step and its limited numbers, and return what they cost."""
    exchange, charge = context.exchange, 0.0
    span = (1.0 if exchange.endings[index] != CONTINUED else 0.0) if context.settings.per_episode else duration
    context.tally.n_rewards += 1
    context.tally.span += span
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
    is_outlier = abs(centred) > limit > ROUNDING * abs(level)
    context.estimates.last_outlier = math.copysign(limit, centred) if is_outlier else 0.0
    return centred - context.estimates.last_outlier if is_outlier else 0.0


@helper
def _softened(context: Context, stream: Stream, paid: float, duration: float) -> float:
    """A long shot is not what the policy would do. It is enough to learn that it was bad, and not how bad."""
    square = context.reward_stats[MEAN_SQUARE]
    if not stream.is_long_shot or stream.is_overridden or square <= 0:
        return paid
    return max(paid, context.estimates.average_reward * duration - context.settings.long_shot_loss * math.sqrt(square))


@helper
def _survival_value(context: Context, duration: float) -> float:
    """What each step's survival is worth, in a task that can end. It still is, once the policy never fails."""
    if context.estimates.n_terminations == 0 or not (context.settings.per_episode or context.settings.reset_delay > 0):
        return 0.0
    return context.settings.keeps_stake * (context.estimates.average_reward * duration - context.settings.idle_reward)


@helper
def _measure(context: Context, centred: float, survival: float) -> None:
    """Keep the critic's unit in proportion to the centred rewards."""
    stats = context.reward_stats
    context.tally.centred += centred
    context.tally.squares += centred * centred
    if stats[UNIT] == 0 or context.settings.is_validating:
        return
    context.counts[REWARDS] += 1
    weight = sample_weight(context.counts[REWARDS], context.settings.forgetting)
    stats[PEAK] = max(stats[PEAK] * (1 - weight / 2), abs(centred))
    stats[MEAN_SQUARE] += weight * (centred * centred + survival * survival - stats[MEAN_SQUARE])
    if stats[MEAN_SQUARE] > 0:
        stats[SCALE] = stats[UNIT] * max(math.sqrt(stats[MEAN_SQUARE]), FLOOR)


@helper
def _is_followed_by_idling(context: Context, reward: float) -> bool:
    """Judge and count a termination."""
    estimates = context.estimates
    low, high = ending_bounds(estimates.n_ordinary, estimates.ordinary_mean, estimates.ordinary_variance)
    context.tally.n_fined += reward < low
    return not (context.settings.idle_is_automatic and is_neutral(reward, estimates.average_reward, low, high))


@helper
def _count_ordinary(estimates: Estimates, reward: float, forgetting: float) -> None:
    estimates.n_ordinary += 1
    weight, deviation = sample_weight(estimates.n_ordinary, forgetting), reward - estimates.ordinary_mean
    estimates.ordinary_mean += weight * deviation
    estimates.ordinary_variance = (1 - weight) * (estimates.ordinary_variance + weight * deviation * deviation)
