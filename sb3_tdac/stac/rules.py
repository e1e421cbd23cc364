"""
Everything in STAC's update that is not a network. The reference runs these functions, and the kernel compiles them.

With ``d`` the idle steps after a termination, each of which pays ``p``, and ``d = 0`` on any other step::

    delta = r - eta + (p - eta) (gamma + ... + gamma^d) + gamma^(1 + d) V(s') - V(s)
    eta += rate delta,  or  rate (r + d p - (1 + d) eta)

An action that is held for several steps makes one update, with the discounted sum of their ``r - eta``.
"""

import math
from typing import Any

from numpy import ndarray

from sb3_tdac.core.endings import ending_bounds, is_neutral
from sb3_tdac.core.normalization import SCALE, admit, sample_weight
from sb3_tdac.core.record import CONTINUED, TERMINATED
from sb3_tdac.stac.health import note_action, note_reward, rate, review
from sb3_tdac.stac.settings import AVERAGE_REWARD_RATE, Book
from sb3_tdac.stac.wild_start import review_reward
from tdac_envs.compiler.jit import helper

MEAN_VALUE_RATE = 0.01

# Fresh noise at every step mostly cancels, so it seldom reaches a distant reward. Until enough events have been seen,
# the noise behind the actions is held for 1, 2, 4, ... 64 updates, for one block each in turn. An event is a
# termination, or a reward that differs from the first. A task with informative rewards never leaves the first block.
EVENTS_NEEDED, BLOCK, N_HOLDS = 20, 1024, 7


@helper
def begin_action(book: Book, index: int) -> bool:
    """If this stream is to choose an action, note where, draw the noise for it, and return True."""
    stream, exchange, n_updates = book.streams[index], book.exchange, book.clock[0]
    if stream.n_steps > 0:
        return False
    stream.gain = stream.duration = stream.reward = stream.elapsed = stream.is_overridden = 0.0
    stream.discount = 1.0
    copy(exchange.observations[index], book.observations[index])
    copy(exchange.masks[index], book.masks[index])
    is_searching = book.settings.search and book.estimates.events < EVENTS_NEEDED
    is_held = is_searching and n_updates % (1 << (n_updates // BLOCK % N_HOLDS)) > 0
    for i in range(0 if is_held else book.noise.shape[1]):
        book.noise[index, i] = book.rng.random()
    return True


@helper
def enter_step(book: Book) -> int:
    """Add the exchange's step to each stream's action, and return how many actions are now due for an update."""
    settings, estimates, exchange, n_due = book.settings, book.estimates, book.exchange, 0
    for index in range(len(book.streams)):
        stream, ending = book.streams[index], exchange.endings[index]
        reward = admit(book.reward_stats, book.counts, exchange.rewards[index])
        _add(stream, reward, 1.0, 1.0, settings.gamma)
        note_reward(book.health, reward)
        if ending == TERMINATED:
            _terminate(settings, estimates, stream, reward)
            # It leads on to the next episode's first state. A time limit does not.
            copy(exchange.observations[index], exchange.next_observations[index])
        else:
            _count_ordinary(estimates, reward)
        _count_event(estimates, exchange.raw_rewards[index], ending, book.clock[0] + index + stream.n_steps == 0)
        stream.n_steps += 1
        stream.ending, stream.is_due = ending, ending != CONTINUED or stream.n_steps >= settings.action_repeat
        n_due += int(stream.is_due)
    return n_due


@helper
def td_error(book: Book, stream: Any, value: float, next_value: float) -> float:
    """In the critic's units. The stream keeps it."""
    surplus = stream.gain - book.estimates.average_reward * stream.duration
    stream.value = value
    stream.td_error = surplus / book.reward_stats[SCALE] + stream.discount * next_value - value
    return stream.td_error


@helper
def trace_decay(settings: Any) -> float:
    return settings.trace_decay * (
        settings.gamma if settings.action_repeat == 1 else settings.gamma**settings.action_repeat
    )


@helper
def finish_update(book: Book, n_due: int, critic_norm: float, actor_norm: float) -> None:
    """Once the networks have moved: move eta, keep the sums for the logs, and free the streams that were due."""
    estimates, scale = book.estimates, book.reward_stats[SCALE]
    eta, error, error_sq, mean_value = estimates.average_reward, 0.0, 0.0, 0.0
    for index in range(len(book.streams)):
        stream = book.streams[index]
        if stream.is_due:
            delta = stream.td_error * scale
            error += (stream.reward - eta * stream.elapsed if book.settings.eta_from_reward else delta) / len(
                book.streams
            )
            error_sq, mean_value = error_sq + delta * delta / n_due, mean_value + stream.value / n_due
            estimates.n_overridden += stream.is_overridden
            note_action(book.health, stream)
            stream.n_steps = stream.is_due = 0.0
    estimates.average_reward += _average_reward_rate(book) * error
    estimates.mean_value += MEAN_VALUE_RATE * (mean_value - estimates.mean_value)
    for index, value in enumerate((1.0, error_sq, critic_norm, actor_norm, eta)):
        book.sums[index] += value
    book.clock[0] += 1
    review_reward(book)
    review(book)


@helper
def copy(source: ndarray, out: ndarray) -> None:
    for i in range(len(source)):
        out[i] = source[i]


@helper
def _add(stream: Any, pay: float, n_steps: float, duration: float, discount: float) -> None:
    stream.gain += stream.discount * pay * duration
    stream.duration += stream.discount * duration
    stream.discount *= discount
    stream.reward += pay * n_steps
    stream.elapsed += n_steps


@helper
def _terminate(settings: Any, estimates: Any, stream: Any, reward: float) -> None:
    low, high = ending_bounds(estimates.n_ordinary, estimates.ordinary_mean, estimates.ordinary_variance)
    estimates.n_terminations += 1
    estimates.n_fined += reward < low
    pay = settings.idle_reward
    if math.isnan(pay):
        if is_neutral(reward, estimates.average_reward, low, high):
            return
        pay = 0.0
    _add(stream, pay, settings.reset_delay, settings.idle_duration, settings.idle_discount)


@helper
def _count_ordinary(estimates: Any, reward: float) -> None:
    estimates.n_ordinary += 1
    weight, deviation = sample_weight(estimates.n_ordinary), reward - estimates.ordinary_mean
    estimates.ordinary_mean += weight * deviation
    estimates.ordinary_variance = (1 - weight) * (estimates.ordinary_variance + weight * deviation * deviation)


@helper
def _count_event(estimates: Any, reward: float, ending: int, is_first: bool) -> None:
    if estimates.events < EVENTS_NEEDED:
        if is_first and estimates.events == 0:
            estimates.first_reward = reward
        estimates.events += reward != estimates.first_reward or ending == TERMINATED


@helper
def _average_reward_rate(book: Book) -> float:
    """
    A warm start takes eta to the rewards' level before the critic chases the gap. It stays below one over the most
    steps that an update can span, so that a termination cannot make eta overshoot.
    """
    settings, least = book.settings, rate(book, AVERAGE_REWARD_RATE)
    steps = (book.clock[0] - book.estimates.warm_since + 1) * settings.action_repeat
    return max(least, settings.warm_start / (steps + settings.reset_delay + 10)) if least > 0 else least
