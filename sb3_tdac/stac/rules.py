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
from sb3_tdac.stac.context import AVERAGE_REWARD_RATE, Context, Estimates, Stream
from sb3_tdac.stac.rewards import enter_reward, stops_at_endings
from tdac_envs.compiler.jit import helper

# Fresh noise at every step mostly cancels, so it seldom reaches a distant reward. Until enough events have been seen,
# the noise behind the actions is held for 1, 2, 4, ... 64 updates, for one spell each in turn. An event is a
# termination, or a reward that differs from the first. A task with informative rewards never leaves the first spell.
EVENTS_NEEDED, SPELL, N_HOLDS = 20, 1024, 7

ETA_RATE = 1e-3  # what "auto" stands for; a multiple of it scales eta's automatic rate
RECENT = 100  # updates, of eta's errors and of the critic's values
FAINTEST = 0.01  # of the anchor


@helper
def begin_action(context: Context, index: int) -> bool:
    """If this stream is to choose an action, note where, draw the noise for it, and return True."""
    stream, exchange, n_updates = context.streams[index], context.exchange, context.clock[0]
    if stream.n_steps > 0:
        return False
    stream.centred = stream.gap = stream.elapsed = 0.0
    stream.discount, stream.is_overridden = 1.0, False
    copy(exchange.observations[index], context.observations[index])
    copy(exchange.masks[index], context.masks[index])
    is_searching = context.settings.search_flat_rewards and context.estimates.n_events < EVENTS_NEEDED
    is_held = is_searching and n_updates % (1 << (n_updates // SPELL % N_HOLDS)) > 0
    if not is_held:
        for i in range(context.noise.shape[1]):
            context.noise[index, i] = context.rng.random()
    return True


@helper
def enter_step(context: Context) -> int:
    """Add the exchange's step to each stream's action, and return how many actions are now due for an update."""
    settings, exchange, n_due = context.settings, context.exchange, 0
    for index in range(len(context.streams)):
        stream, ending = context.streams[index], exchange.endings[index]
        enter_reward(context, index)
        if leads_to_restart(ending, settings.per_episode):
            copy(exchange.observations[index], exchange.next_observations[index])
        _count_event(
            context.estimates, exchange.raw_rewards[index], ending, context.clock[0] + index + stream.n_steps == 0
        )
        if ending != CONTINUED:
            context.tally.n_endings += 1
            context.estimates.memory = min(context.estimates.memory, settings.episode_memory)
        context.tally.n_terminations += ending == TERMINATED
        context.tally.n_changes += exchange.raw_rewards[index] != context.estimates.last_reward
        context.estimates.last_reward = exchange.raw_rewards[index]
        stream.n_steps += 1
        stream.ending = ending
        if ending != CONTINUED or stream.n_steps >= settings.action_repeat:
            stream.n_steps, stream.is_due = 0, not settings.is_validating
            n_due += int(stream.is_due)
    context.tally.n_steps += 1
    return n_due


@helper
def td_error(context: Context, stream: Stream, value: float, next_value: float) -> float:
    """In the critic's units. The stream keeps it."""
    stream.td_error = stream.centred / context.reward_stats[SCALE] + stream.discount * next_value - value
    return stream.td_error


@helper
def note_value(context: Context, value: float, n_due: int) -> None:
    """Follow the level of the values."""
    context.estimates.mean_value += (value - context.estimates.mean_value) / (RECENT * n_due)


@helper
def anchor(context: Context) -> float:
    """
    What the critic's error loses. With gamma = 1 nothing else fixes the level of the values, and normalised steps
    would push it one way for ever. It would hide a long bad spell, so it fades as an episode grows long.
    """
    settings, share = context.settings, 1.0
    if settings.eta_is_automatic and context.estimates.memory > settings.long_episode:
        share = max(settings.long_episode / context.estimates.memory, FAINTEST)
    return 0.0 if stops_at_endings(context) else share * settings.anchor * context.estimates.mean_value


@helper
def finish_update(context: Context, n_due: int, critic_norm: float, actor_norm: float) -> None:
    """Once the networks have moved: move eta, keep the sums for the logs, and free the streams that were due."""
    settings, eta, share = context.settings, context.estimates.average_reward, 1 / len(context.streams)
    ignores_values = settings.eta_from_reward or stops_at_endings(context)
    from_rewards = from_values = elapsed = error_sq = 0.0
    for index in range(len(context.streams)):
        stream = context.streams[index]
        if stream.is_due:
            delta = stream.td_error * context.reward_stats[SCALE]
            from_rewards += share * (stream.gap if ignores_values else stream.centred)
            from_values += share * (0.0 if ignores_values else delta - stream.centred)
            elapsed, error_sq = elapsed + share * stream.elapsed, error_sq + delta * delta / n_due
            context.estimates.n_overridden += stream.is_overridden
            stream.is_due = False
    has_unit = context.reward_stats[UNIT] == 0 or context.reward_stats[MEAN_SQUARE] > 0
    _move_eta(context, from_rewards, from_values * has_unit, elapsed)
    for index, value in enumerate((1.0, error_sq, critic_norm, actor_norm, eta)):
        context.sums[index] += value
    context.clock[0] += 1
    context.tally.n_updates += 1


@helper
def copy(source: ndarray, out: ndarray) -> None:
    for i in range(len(source)):
        out[i] = source[i]


@helper
def _move_eta(context: Context, from_rewards: float, from_values: float, elapsed: float) -> None:
    """
    Eta's error has a part from the rewards and one from the critic's values. An automatic rate falls as an episode
    grows long, since a quick eta would follow a long queue up and down and hide its cost. It rises with the share of
    the recent error that is one constant. The values are in a unit that eta itself sets, so they count only slowly.
    """
    settings, estimates, rate = context.settings, context.estimates, context.exchange.rates[AVERAGE_REWARD_RATE]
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
