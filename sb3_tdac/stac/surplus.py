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
    settings, exchange, tally = book.settings, book.exchange, book.tally
    duration = exchange.infos[index, -1] if settings.has_durations else 1.0
    span = (1.0 if exchange.endings[index] != CONTINUED else 0.0) if settings.per_episode else duration
    charge = 0.0
    for k in range(len(book.prices)):
        book.totals[k] += exchange.infos[index, k]
        charge += book.prices[k] * (exchange.infos[index, k] - book.aims[k] * span)
    tally.n_rewards += 1
    tally.span += span
    tally.elapsed += span
    if settings.per_episode:
        _enter_in_episode(book, index, charge)
    else:
        _enter_in_long_run(book, index, charge, duration)


@helper
def _enter_in_long_run(book: Book, index: int, charge: float, duration: float) -> None:
    settings, estimates, stream = book.settings, book.estimates, book.streams[index]
    paid = book.exchange.rewards[index]
    if not settings.is_on_trial and book.reward_stats[UNIT] > 0:
        if duration > 0 and _has_jumped(book, paid - charge - estimates.average_reward * duration):
            estimates.average_reward = (paid - charge) / duration
        paid -= _excess(book, paid - charge - estimates.average_reward * duration, estimates.average_reward * duration)
    eta, before = estimates.average_reward, stream.gap
    _add(stream, _softened(book, stream, paid - charge - eta * duration), 1.0, 1.0, settings.gamma)
    stream.elapsed += duration
    book.tally.paid += paid
    if book.exchange.endings[index] != TERMINATED:
        _count_ordinary(estimates, paid, settings.forgetting if book.reward_stats[UNIT] > 0 else FORGETTING)
    elif _is_followed_by_idling(book, paid):
        _add(stream, settings.idle_reward - eta, settings.reset_delay, settings.idle_duration, settings.idle_discount)
        stream.elapsed += settings.reset_delay
        book.tally.paid += settings.idle_reward * settings.reset_delay
        book.tally.elapsed += settings.reset_delay
    _measure(book, stream.gap - before)


@helper
def _enter_in_episode(book: Book, index: int, charge: float) -> None:
    """
    Nothing follows an episode's end. Under a time limit each step is charged an equal share of eta, and an early end
    is charged for the steps that it leaves out. Every episode thus loses the same, and values need not know the time.
    """
    settings, estimates, stream = book.settings, book.estimates, book.streams[index]
    paid, ending = book.exchange.rewards[index], book.exchange.endings[index]
    is_centred = estimates.n_truncations > 0 and settings.gamma == 1
    share = estimates.average_reward / estimates.longest_episode if is_centred else 0.0
    if not settings.is_on_trial and book.reward_stats[UNIT] > 0:
        paid -= _excess(book, paid - charge - share, share)
    surplus = _softened(book, stream, paid - charge - share)
    stream.episode_steps += 1
    stream.episode_return += paid
    stream.gap -= charge
    if ending != CONTINUED:
        surplus -= share * (estimates.longest_episode - stream.episode_steps)
        stream.gap += stream.episode_return - estimates.average_reward
        stream.elapsed += 1
        book.tally.paid += stream.episode_return
        estimates.longest_episode = max(estimates.longest_episode, stream.episode_steps)
        estimates.n_truncations += ending == TRUNCATED
        stream.episode_steps, stream.episode_return = 0, 0.0
    stream.surplus += stream.discount * surplus
    stream.discount *= settings.gamma if ending == CONTINUED else 0.0
    _measure(book, surplus)


@helper
def _add(stream: Stream, surplus: float, n_steps: float, n_discounted: float, discount: float) -> None:
    stream.surplus += stream.discount * surplus * n_discounted
    stream.gap += surplus * n_steps
    stream.discount *= discount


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
def _softened(book: Book, stream: Stream, surplus: float) -> float:
    """A long shot is not what the policy would do. It is enough to learn that it was bad, and not how bad."""
    if not stream.is_long_shot or stream.is_overridden or book.reward_stats[MEAN_SQUARE] <= 0:
        return surplus
    return max(surplus, -book.settings.long_shot_loss * math.sqrt(book.reward_stats[MEAN_SQUARE]))


@helper
def _measure(book: Book, surplus: float) -> None:
    """Keep the critic's unit in proportion to the surpluses."""
    stats = book.reward_stats
    book.tally.surplus += surplus
    book.tally.squares += surplus * surplus
    if stats[UNIT] == 0 or book.settings.is_on_trial:
        return
    book.counts[REWARDS] += 1
    weight = sample_weight(book.counts[REWARDS], book.settings.forgetting)
    stats[PEAK] = max(stats[PEAK] * (1 - weight / 2), abs(surplus))
    stats[MEAN_SQUARE] += weight * (surplus * surplus - stats[MEAN_SQUARE])
    if stats[MEAN_SQUARE] > 0:
        stats[SCALE] = stats[UNIT] * max(math.sqrt(stats[MEAN_SQUARE]), FLOOR)


@helper
def _is_followed_by_idling(book: Book, reward: float) -> bool:
    """Judge and count a termination."""
    estimates = book.estimates
    low, high = ending_bounds(estimates.n_ordinary, estimates.ordinary_mean, estimates.ordinary_variance)
    book.tally.n_terminations += 1
    book.tally.n_fined += reward < low
    book.tally.n_prized += reward > high
    return not (book.settings.idle_is_automatic and is_neutral(reward, estimates.average_reward, low, high))


@helper
def _count_ordinary(estimates: Estimates, reward: float, forgetting: float) -> None:
    estimates.n_ordinary += 1
    weight, deviation = sample_weight(estimates.n_ordinary, forgetting), reward - estimates.ordinary_mean
    estimates.ordinary_mean += weight * deviation
    estimates.ordinary_variance = (1 - weight) * (estimates.ordinary_variance + weight * deviation * deviation)
