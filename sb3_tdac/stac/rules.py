"""
Everything in STAC's update that is not a network. The reference runs these functions, and the kernel compiles them.

With ``t`` a step's duration, ``d`` the idle steps after a termination, each of which pays ``p``, and otherwise 0::

    delta = r - eta t + (p - eta) (gamma + ... + gamma^d) + gamma^(1 + d) V(s') - V(s)
    eta += rate delta,  or  rate (r + d p - (t + d) eta)

An action that is held for several steps makes one update, with the discounted sum of their ``r - eta t``.
"""

from numpy import ndarray

from sb3_tdac.core.normalization import MEAN_SQUARE, SCALE, UNIT, sample_weight
from sb3_tdac.core.record import CONTINUED, TERMINATED, leads_to_restart
from sb3_tdac.stac.book import AVERAGE_REWARD_RATE, Book, Estimates, Stream
from sb3_tdac.stac.extremes import is_extreme, note_readings
from sb3_tdac.stac.surplus import enter_reward, stops_at_endings
from tdac_envs.compiler.jit import helper

# Fresh noise at every step mostly cancels, so it seldom reaches a distant reward. Until enough events have been seen,
# the noise behind the actions is held for 1, 2, 4, ... 64 updates, for one spell each in turn. An event is a
# termination, or a reward that differs from the first. A task with informative rewards never leaves the first spell.
EVENTS_NEEDED, SPELL, N_HOLDS = 20, 1024, 7

ETA_RATE = 1e-3  # what "auto" stands for; a multiple of it scales eta's automatic rate
RECENT = 100  # updates, of eta's errors and of the critic's values
FAINTEST = 0.01  # of the anchor


@helper
def begin_action(book: Book, index: int) -> bool:
    """If this stream is to choose an action, note where, draw the noise for it, and return True."""
    stream, exchange, n_updates = book.streams[index], book.exchange, book.clock[0]
    stream.is_extreme = is_extreme(book, exchange.observations[index])
    if stream.n_steps > 0:
        return False
    stream.surplus = stream.gap = stream.elapsed = 0.0
    stream.discount, stream.is_overridden = 1.0, False
    copy(exchange.observations[index], book.observations[index])
    copy(exchange.masks[index], book.masks[index])
    is_searching = book.settings.searches and book.estimates.n_events < EVENTS_NEEDED
    is_held = is_searching and n_updates % (1 << (n_updates // SPELL % N_HOLDS)) > 0
    for i in range(0 if is_held else book.noise.shape[1]):
        book.noise[index, i] = book.rng.random()
    return True


@helper
def enter_step(book: Book) -> int:
    """Add the exchange's step to each stream's action, and return how many actions are now due for an update."""
    settings, exchange, n_due = book.settings, book.exchange, 0
    for index in range(len(book.streams)):
        stream, ending = book.streams[index], exchange.endings[index]
        if stream.n_steps == 0:
            note_readings(book, book.observations[index], stream.is_extreme)
        enter_reward(book, index)
        if leads_to_restart(ending, settings.per_episode):
            copy(exchange.observations[index], exchange.next_observations[index])
        _count_event(book.estimates, exchange.raw_rewards[index], ending, book.clock[0] + index + stream.n_steps == 0)
        if ending != CONTINUED:
            book.tally.n_endings += 1
            book.estimates.memory = min(book.estimates.memory, settings.episode_memory)
        book.tally.n_terminations += ending == TERMINATED
        book.tally.n_changes += exchange.raw_rewards[index] != book.estimates.last_reward
        book.estimates.last_reward = exchange.raw_rewards[index]
        stream.n_steps += 1
        stream.ending = ending
        if ending != CONTINUED or stream.n_steps >= settings.action_repeat:
            stream.n_steps, stream.is_due = 0, not settings.is_on_trial
            n_due += int(stream.is_due)
    book.tally.n_steps += 1
    return n_due


@helper
def td_error(book: Book, stream: Stream, value: float, next_value: float) -> float:
    """In the critic's units. The stream keeps it."""
    stream.td_error = stream.surplus / book.reward_stats[SCALE] + stream.discount * next_value - value
    return stream.td_error


@helper
def note_value(book: Book, value: float, n_due: int) -> None:
    """Follow the level of the values."""
    book.estimates.mean_value += (value - book.estimates.mean_value) / (RECENT * n_due)


@helper
def anchor(book: Book) -> float:
    """
    What the critic's error loses. With gamma = 1 nothing else fixes the level of the values, and normalised steps
    would push it one way for ever. It would hide a long bad spell, so it fades as an episode grows long.
    """
    settings, share = book.settings, 1.0
    if settings.eta_is_automatic and book.estimates.memory > settings.long_episode:
        share = max(settings.long_episode / book.estimates.memory, FAINTEST)
    return 0.0 if stops_at_endings(book) else share * settings.anchor * book.estimates.mean_value


@helper
def finish_update(book: Book, n_due: int, critic_norm: float, actor_norm: float) -> None:
    """Once the networks have moved: move eta, keep the sums for the logs, and free the streams that were due."""
    settings, eta, share = book.settings, book.estimates.average_reward, 1 / len(book.streams)
    ignores_values = settings.eta_from_reward or stops_at_endings(book)
    from_rewards = from_values = elapsed = error_sq = 0.0
    for index in range(len(book.streams)):
        stream = book.streams[index]
        if stream.is_due:
            delta = stream.td_error * book.reward_stats[SCALE]
            from_rewards += share * (stream.gap if ignores_values else stream.surplus)
            from_values += share * (0.0 if ignores_values else delta - stream.surplus)
            elapsed, error_sq = elapsed + share * stream.elapsed, error_sq + delta * delta / n_due
            book.estimates.n_overridden += stream.is_overridden
            stream.is_due = False
    has_unit = book.reward_stats[UNIT] == 0 or book.reward_stats[MEAN_SQUARE] > 0
    _move_eta(book, from_rewards, from_values * has_unit, elapsed)
    for index, value in enumerate((1.0, error_sq, critic_norm, actor_norm, eta)):
        book.sums[index] += value
    book.clock[0] += 1
    book.tally.n_updates += 1


@helper
def copy(source: ndarray, out: ndarray) -> None:
    for i in range(len(source)):
        out[i] = source[i]


@helper
def _move_eta(book: Book, from_rewards: float, from_values: float, elapsed: float) -> None:
    """
    Eta's error has a part from the rewards and one from the critic's values. An automatic rate falls as an episode
    grows long, since a quick eta would follow a long queue up and down and hide its cost. It rises with the share of
    the recent error that is one constant. The values are in a unit that eta itself sets, so they count only slowly.
    """
    settings, estimates, rate = book.settings, book.estimates, book.exchange.rates[AVERAGE_REWARD_RATE]
    estimates.memory += 1
    weight, error = sample_weight(estimates.memory, settings.forgetting), from_rewards + from_values
    estimates.duration += weight * (elapsed - estimates.duration)
    values_rate = rate
    if settings.eta_is_automatic and estimates.duration > 0:
        estimates.drift += (error - estimates.drift) / RECENT
        estimates.drift_square += (error * error - estimates.drift_square) / RECENT
        constant = estimates.drift**2 / estimates.drift_square if estimates.drift_square > 0 else 0.0
        share = rate / ETA_RATE * max(weight, settings.persistence * constant * constant)
        rate, values_rate = share / estimates.duration, min(share, 1 / RECENT) / estimates.duration
    most = 1 / elapsed if elapsed > 0 else rate  # Any more would overshoot.
    estimates.average_reward += min(rate, most) * from_rewards + min(values_rate, most) * from_values


@helper
def _count_event(estimates: Estimates, reward: float, ending: int, is_first: bool) -> None:
    if estimates.n_events < EVENTS_NEEDED:
        if is_first and estimates.n_events == 0:
            estimates.first_reward = reward
        estimates.n_events += reward != estimates.first_reward or ending == TERMINATED
