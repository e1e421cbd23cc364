"""
A step's surplus: its reward, less what eta says that so long a step is worth. The networks learn from nothing else, so
the rewards' zero cannot matter to them. The reference runs these functions, and the kernel compiles them.
"""

import math

from sb3_tdac.core.endings import ending_bounds, is_neutral
from sb3_tdac.core.normalization import FLOOR, FORGETTING, MEAN_SQUARE, PEAK, REWARDS, SCALE, UNIT, sample_weight
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED
from sb3_tdac.stac.book import AVERAGE_REWARD_RATE, Book, Estimates, Stream
from tdac_envs.compiler.jit import helper

ROUNDING = 1e-6  # of a reward, which SB3 keeps in float32


@helper
def enter_reward(book: Book, index: int) -> None:
    """Add a stream's last step to its action and to the tally."""
    settings, estimates, stream, tally = book.settings, book.estimates, book.streams[index], book.tally
    paid, ending = book.exchange.rewards[index], book.exchange.endings[index]
    duration = _duration(book, index)
    charge = _charge(book, index, duration)
    if not settings.is_on_trial and book.reward_stats[UNIT] > 0:
        if duration > 0 and _has_jumped(book, paid - charge - estimates.average_reward * duration):
            estimates.average_reward = (paid - charge) / duration
        paid -= _excess(book, paid - charge - estimates.average_reward * duration, estimates.average_reward * duration)
    surplus = _add(book, stream, _softened(book, stream, paid - charge, duration), duration, 1.0, settings.gamma)
    tally.paid += paid
    if settings.per_episode:
        surplus += _follow_episode(book, stream, ending, duration)
    elif ending != TERMINATED:
        _count_ordinary(estimates, paid, settings.forgetting if book.reward_stats[UNIT] > 0 else FORGETTING)
    elif _is_followed_by_idling(book, paid) and settings.reset_delay > 0:
        delay, pay = settings.reset_delay, settings.idle_reward * settings.reset_delay
        surplus += _add(book, stream, pay, delay, settings.idle_duration / delay, settings.idle_discount)
        tally.paid += pay
    estimates.n_terminations += ending == TERMINATED
    _measure(book, surplus, _stake(book, duration))


@helper
def stops_at_endings(book: Book) -> bool:
    """
    Per episode, a value is the return still to come. But under a time limit that would depend on the time, which the
    critic may not see. So once one has been met, each episode lasts one unit of time, and is followed by the next: each
    step takes an equal share of the unit, and the ending takes the rest.
    """
    return book.settings.per_episode and (book.settings.gamma < 1 or book.estimates.n_truncations == 0)


@helper
def _add(book: Book, stream: Stream, paid: float, duration: float, weight: float, discount: float) -> float:
    """
    Returns the surplus.

    :param weight: The mean discount within this stretch of time, and ``discount`` that at its end.
    """
    gap = paid - book.estimates.average_reward * duration
    surplus = paid if stops_at_endings(book) else gap
    stream.surplus += stream.discount * weight * surplus
    stream.gap += gap
    stream.discount *= discount
    stream.elapsed += duration
    book.tally.elapsed += duration
    return surplus


@helper
def _duration(book: Book, index: int) -> float:
    if book.settings.per_episode:
        return 0.0 if stops_at_endings(book) else 1 / book.estimates.longest_episode
    return book.exchange.infos[index, -1] if book.settings.has_durations else 1.0


@helper
def _follow_episode(book: Book, stream: Stream, ending: int, duration: float) -> float:
    stream.episode_steps += 1
    stream.episode_share += duration
    if ending == CONTINUED:
        return 0.0
    rest, stream.episode_share = 1 - stream.episode_share, 0.0
    book.estimates.longest_episode = max(book.estimates.longest_episode, stream.episode_steps)
    book.estimates.n_truncations += ending == TRUNCATED
    stream.episode_steps = 0
    return _add(book, stream, 0.0, rest, 1.0, 0.0 if stops_at_endings(book) else 1.0)


@helper
def _charge(book: Book, index: int, duration: float) -> float:
    """Count the step and its limited numbers, and return their price."""
    exchange, charge = book.exchange, 0.0
    span = (1.0 if exchange.endings[index] != CONTINUED else 0.0) if book.settings.per_episode else duration
    book.tally.n_rewards += 1
    book.tally.span += span
    for k in range(len(book.prices)):
        book.totals[k] += exchange.infos[index, k]
        charge += book.prices[k] * (exchange.infos[index, k] - book.aims[k] * span)
    return charge


@helper
def _has_jumped(book: Book, surplus: float) -> bool:
    """Whether the rewards are at a new level: this is the first, or a second outlier on the side of the last."""
    last = book.estimates.last_outlier
    is_new = book.counts[REWARDS] == 0 or (last != 0 and surplus / last > 1)
    return is_new and book.settings.follows_jumps and book.exchange.rates[AVERAGE_REWARD_RATE] > 0


@helper
def _excess(book: Book, surplus: float, level: float) -> float:
    """What to cut off an outlier. The peak grows with each, so large rewards that recur are soon taken in full."""
    limit = book.settings.outlier * book.reward_stats[PEAK]
    is_outlier = abs(surplus) > limit > ROUNDING * abs(level)
    book.estimates.last_outlier = math.copysign(limit, surplus) if is_outlier else 0.0
    return surplus - book.estimates.last_outlier if is_outlier else 0.0


@helper
def _softened(book: Book, stream: Stream, paid: float, duration: float) -> float:
    """A long shot is not what the policy would do. It is enough to learn that it was bad, and not how bad."""
    square = book.reward_stats[MEAN_SQUARE]
    if not stream.is_long_shot or stream.is_overridden or square <= 0:
        return paid
    return max(paid, book.estimates.average_reward * duration - book.settings.long_shot_loss * math.sqrt(square))


@helper
def _stake(book: Book, duration: float) -> float:
    """What each step's survival is worth, in a task that can end. It still is, once the policy never fails."""
    if book.estimates.n_terminations == 0 or not (book.settings.per_episode or book.settings.reset_delay > 0):
        return 0.0
    return book.settings.keeps_stake * (book.estimates.average_reward * duration - book.settings.idle_reward)


@helper
def _measure(book: Book, surplus: float, stake: float) -> None:
    """Keep the critic's unit in proportion to the surpluses."""
    stats = book.reward_stats
    book.tally.surplus += surplus
    book.tally.squares += surplus * surplus
    if stats[UNIT] == 0 or book.settings.is_on_trial:
        return
    book.counts[REWARDS] += 1
    weight = sample_weight(book.counts[REWARDS], book.settings.forgetting)
    stats[PEAK] = max(stats[PEAK] * (1 - weight / 2), abs(surplus))
    stats[MEAN_SQUARE] += weight * (surplus * surplus + stake * stake - stats[MEAN_SQUARE])
    if stats[MEAN_SQUARE] > 0:
        stats[SCALE] = stats[UNIT] * max(math.sqrt(stats[MEAN_SQUARE]), FLOOR)


@helper
def _is_followed_by_idling(book: Book, reward: float) -> bool:
    """Judge and count a termination."""
    estimates = book.estimates
    low, high = ending_bounds(estimates.n_ordinary, estimates.ordinary_mean, estimates.ordinary_variance)
    book.tally.n_fined += reward < low
    return not (book.settings.idle_is_automatic and is_neutral(reward, estimates.average_reward, low, high))


@helper
def _count_ordinary(estimates: Estimates, reward: float, forgetting: float) -> None:
    estimates.n_ordinary += 1
    weight, deviation = sample_weight(estimates.n_ordinary, forgetting), reward - estimates.ordinary_mean
    estimates.ordinary_mean += weight * deviation
    estimates.ordinary_variance = (1 - weight) * (estimates.ordinary_variance + weight * deviation * deviation)
