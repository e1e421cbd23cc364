"""All of TDAC that needs no network. The reference runs these functions, and the kernel compiles them."""

import math

from numpy import ndarray

from sb3_tdac.core.normalization import FLOOR, FORGETTING, sample_weight
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED, copy, leads_to_restart
from sb3_tdac.kernels.tiles import TILE
from sb3_tdac.tdac.context import AMOUNTS, CHOICES, Context
from sb3_tdac.tdac.replay import BEGUN, NOWHERE, STEPS, write_state
from tdac_envs.compiler.jit import helper

TD_ERROR = 2  # in `Context.measures`, after the two entropies
LARGEST_MEASURE = 1e20  # Beyond it, an update has diverged.
FURTHEST = 5.0  # An anchor or an amount that is further off pulls the actor no harder.
ROUNDING = 1e-6  # of a reward, which SB3 keeps in float32
LOG_TEMPERATURES = (-14.0, 3.0)  # Their range, which matters only where an entropy cannot be reached.

# Acting


@helper
def begin_decision(context: Context, index: int) -> bool:
    """
    Note a stream's state and draw its noise, unless it is holding an action.

    Until the task has given clues, some draws are held for a time with a heavy tail, and stand for actions of the
    untrained policy. This is the temporally extended exploration of Dabney et al. (2021).
    """
    settings, stream, rng = context.settings, context.streams[index], context.rng
    if stream["n_steps"] > 0:
        return False
    copy(context.exchange.observations[index], context.observations[index])
    copy(context.exchange.masks[index], context.masks[index])
    is_searching = _search_left(context) > 0 and not settings["is_validating"]
    if is_searching and stream["n_held"] >= 1:
        stream["n_held"] -= 1
        return True
    stream["is_wild"] = is_searching and rng.random() < settings["search_share"] * _search_left(context)
    stream["n_held"] = 0
    if stream["is_wild"]:
        stream["n_held"] = min(1 / (1 - rng.random()), settings["longest_hold"]) - 1
    elif stream["n_idle"] >= settings["patience"] and not settings["is_validating"]:
        stream["is_wild"] = context.estimates["taught_age"] == 0
    for i in range(context.uniform.shape[1]):
        context.uniform[index, i] = rng.random()
    return True


@helper
def _search_left(context: Context) -> float:
    """It falls from 1 to 0 as the clues come."""
    return max(1 - context.estimates["n_clues"] / context.settings["n_clues"], 0.0)


@helper
def enter_step(context: Context, index: int) -> bool:
    """Add a stream's last step to its decision. If that is over, store it and return True."""
    exchange, stream = context.exchange, context.streams[index]
    if stream["n_steps"] == 0:
        _look_for_clues(context, index)
        copy(exchange.actions[index], context.actions[index])  # Something else may have been done than was chosen.
        _compare_with_likeliest(context, index)
    _count_step(context, index)
    if stream["n_steps"] < context.settings["action_repeat"] and exchange.endings[index] == CONTINUED:
        return False
    _store(context, index)
    stream["reward"] = stream["duration"] = stream["n_steps"] = 0
    for k in range(len(context.totals)):
        context.costs[index, k] = 0
    return True


@helper
def _compare_with_likeliest(context: Context, index: int) -> None:
    """A policy that only does nothing would never learn that a large amount pays, so count how long it has."""
    stream, likeliest = context.streams[index], context.likeliest[index]
    stream["is_explored"] = stream["is_wild"]
    for i in context.choices:
        if context.actions[index, i] != likeliest[i]:
            stream["is_explored"] = True
    is_idle = len(context.amounts) > 0 and not stream["is_wild"]
    for i in context.amounts:
        if likeliest[i] != 0:
            is_idle = False
    stream["n_idle"] = stream["n_idle"] + 1 if is_idle else 0


@helper
def _look_for_clues(context: Context, index: int) -> None:
    """
    A clue shows the way: a repeated action pays more than it did, or an episode terminates. An action is held only
    while the reward is flat and the state moves.
    """
    rows, stream = context.rows, context.streams[index]
    reward = context.exchange.rewards[index] + context.exchange.infos[index].sum()  # A cost is a clue too.
    if stream["is_repeated"] and rows.present[index] != NOWHERE:
        if reward > stream["last_reward"]:
            context.estimates["n_clues"] += 1
        has_moved = _differ(context.observations[index], context.exchange.next_observations[index])
        if reward != stream["last_reward"] or not has_moved:
            stream["n_held"] = 0
    stream["last_reward"] = reward
    stream["is_repeated"] = stream["n_held"] >= 1


@helper
def _count_step(context: Context, index: int) -> None:
    exchange, settings, estimates, tally = context.exchange, context.settings, context.estimates, context.tally
    stream, reward, ending = context.streams[index], exchange.rewards[index], exchange.endings[index]
    duration = exchange.infos[index, -1] if settings["has_durations"] else 1.0
    stream["reward"] += reward
    stream["duration"] += duration
    stream["n_steps"] += 1
    for k in range(len(context.totals)):
        context.costs[index, k] += exchange.infos[index, k]
        context.totals[k] += exchange.infos[index, k]
    estimates["n_steps"] += 1
    if ending == TERMINATED:
        estimates["n_terminations"] += 1
        episode_length = estimates["n_steps"] / estimates["n_terminations"]
        estimates["n_clues"] += min(settings["ending_clue"], episode_length / settings["clue_steps"])
        tally["elapsed"] += settings["reset_delay"]
    if ending != CONTINUED and settings["counts_episodes"]:
        estimates["n_ticks"] += 1
    span = _span(context, duration, ending)
    tally["n_rewards"] += 1
    tally["paid"] += reward
    tally["squares"] += reward * reward
    tally["span"] += span
    if not (settings["stops_at_terminations"] and estimates["n_terminations"] > 0):
        tally["elapsed"] += span
    elif ending != CONTINUED:
        tally["elapsed"] += 1


@helper
def _span(context: Context, duration: float, ending: int) -> float:
    """In the limits' unit."""
    if context.settings["per_episode"]:
        return 0.0 if ending == CONTINUED else 1.0
    return duration


@helper
def _store(context: Context, index: int) -> None:
    """
    Nobody knows the successor's mask before a decision is taken there, and after a time limit none is. Until then
    this decision's mask stands in for it.
    """
    exchange, rows, stream, mask = context.exchange, context.rows, context.streams[index], context.masks[index]
    at = write_state(rows, rows.present[index], context.observations[index], mask) % len(rows.outcomes)
    copy(context.actions[index], rows.actions[at])
    copy(context.costs[index], rows.costs[at])
    outcome = rows.outcomes[at]
    outcome["reward"] = stream["reward"]
    outcome["duration"] = stream["duration"]
    outcome["n_steps"] = stream["n_steps"]
    outcome["is_explored"] = stream["is_explored"]
    outcome["ending"] = ending = exchange.endings[index]
    restarts = leads_to_restart(ending, context.settings["per_episode"] > 0)
    following = exchange.observations[index] if restarts else exchange.next_observations[index]
    outcome["successor"] = rows.present[index] = write_state(rows, NOWHERE, following, mask)
    if ending == TRUNCATED and not restarts:
        rows.present[index] = NOWHERE
    rows.counts[STEPS] += outcome["n_steps"]
    context.estimates["n_waiting"] += 1


@helper
def updates_due(context: Context) -> int:
    """Call it once after each step of the vector."""
    settings, estimates, n_stored = context.settings, context.estimates, context.rows.counts[STEPS]
    context.tally["n_vector_steps"] += 1
    if not settings["counts_episodes"]:
        estimates["n_ticks"] += 1
    if estimates["n_ticks"] < settings["train_freq"]:
        return 0
    n_due = estimates["n_waiting"] if settings["gradient_steps"] < 0 else settings["gradient_steps"]
    estimates["n_ticks"] = estimates["n_waiting"] = 0
    return 0 if settings["is_validating"] or n_stored <= settings["learning_starts"] else int(n_due)


# Learning


@helper
def draw_minibatch(context: Context) -> int:
    """Fill in ``context.batch``, and return the number of its tiles."""
    settings, rows, batch = context.settings, context.rows, context.batch
    last, capacity = rows.counts[BEGUN], len(rows.outcomes)
    size = settings["batch_size"]
    if math.isnan(size):
        size = min(TILE * (1 + last // settings["rows_per_tile"]), settings["largest_batch"])
    window = max(settings["window"] * last, settings["least_window"], last - settings["most_dropped"])
    window = min(window, last, capacity)
    n_tiles = math.ceil(size / TILE)
    for i in range(int(size)):
        while True:
            batch.places[i] = (last - int(context.rng.random() * window)) % capacity
            if rows.outcomes[batch.places[i]]["successor"] != NOWHERE:
                break
    for i in range(int(size)):  # In a loop of their own, the draws wait for memory together.
        _follow(context, i)
        batch.shares[i] = 1 / size
    for i in range(int(size), n_tiles * TILE):
        batch.places[i] = batch.successors[i] = batch.places[0]
        batch.shares[i] = 0
    _centre(context, int(size))
    return n_tiles


@helper
def _follow(context: Context, i: int) -> None:
    """The ``n_steps`` decisions from a drawn row. As in Watkins's Q(lambda), one that was explored ends them."""
    settings, rows, batch = context.settings, context.rows, context.batch
    at, gamma = batch.places[i], settings["gamma"]
    total, time, discount = 0.0, 0.0, 1.0
    for step in range(n_rewards(context)):
        outcome = rows.outcomes[at]
        if step > 0 and outcome["is_explored"] and settings["cuts_returns"]:
            break
        reward, span = outcome["reward"], _span(context, outcome["duration"], outcome["ending"])
        for k in range(len(context.multipliers)):
            reward -= context.multipliers[k] * (rows.costs[at, k] - context.usual_costs[k] * span)
        total += discount * reward
        time += discount * outcome["duration"]
        discount *= gamma if outcome["n_steps"] == 1 else math.pow(gamma, outcome["n_steps"])
        at = outcome["successor"] % len(rows.outcomes)
        if outcome["ending"] == TERMINATED:  # Idle steps follow, which pay 0: for ever, or until the next episode.
            after = 0.0 if settings["stops_at_terminations"] else discount * math.pow(gamma, settings["reset_delay"])
            time += (discount - after) / (1 - gamma)
            discount = after
        if discount == 0 or rows.outcomes[at]["successor"] == NOWHERE:
            break
    batch.successors[i] = at
    batch.discounts[i] = discount
    batch.sums[0, i] = total
    batch.sums[1, i] = time


@helper
def n_rewards(context: Context) -> int:
    """The most in a return. A pupil takes one, since what followed it in the buffer is often its teacher's doing."""
    return 1 if context.estimates["taught_age"] > 0 else int(context.settings["n_steps"])


@helper
def _centre(context: Context, size: int) -> None:
    """Reward centring (Naik et al., 2024): take eta off for each unit of time. Then go over to the critic's unit."""
    settings, estimates, batch = context.settings, context.estimates, context.batch
    totals, times = batch.sums[0], batch.sums[1]
    weight = sample_weight(context.clock[0] + 1, settings["averaging"])
    estimates["mean_return"] += weight * (totals[:size].sum() / size - estimates["mean_return"])
    estimates["mean_time"] += weight * (times[:size].sum() / size - estimates["mean_time"])
    rate, square = eta(context), 0.0
    for i in range(size):
        totals[i] -= rate * times[i]
        square += totals[i] * totals[i] / (size * n_rewards(context))
    estimates["mean_square"] += sample_weight(context.clock[0] + 1, FORGETTING) * (square - estimates["mean_square"])
    estimates["scale"] = settings["reward_unit"] * math.sqrt(estimates["mean_square"]) + ROUNDING * abs(rate) + FLOOR
    for i in range(size):
        batch.returns[i] = totals[i] / estimates["scale"]


@helper
def eta(context: Context) -> float:
    estimates = context.estimates
    return estimates["mean_return"] / estimates["mean_time"] if estimates["mean_time"] > 0 else 0.0


@helper
def improves_actor(context: Context) -> bool:
    return (context.clock[0] + 1) % context.settings["policy_delay"] == 0


@helper
def judge(context: Context, n_critics: int) -> int:
    """The critics take turns to judge the actor."""
    return int(context.estimates["n_actor_updates"]) % n_critics


@helper
def sees_departures(context: Context) -> bool:
    """
    Whether the critics take amounts less the actor's own. A pupil's amounts all but follow from the state, so critics
    that took them whole would use them to fit the state's value, and would give the actor a false slope.
    """
    return context.settings["sees_departures"] > 0 and context.estimates["taught_age"] > 0 and len(context.amounts) > 0


@helper
def pull(context: Context) -> float:
    """The share of the actor's gradient that pulls it to its anchor, since a teacher's steps show no other actions."""
    return context.settings["pull"] if context.estimates["taught_age"] > 0 else 0.0


@helper
def looks_far(context: Context) -> bool:
    """
    Whether this update holds the actor to its anchor beyond the states that were seen. Nothing else would, and the
    first large disturbance would meet wild actions.
    """
    return pull(context) > 0 and context.estimates["n_actor_updates"] % 3 == 2


@helper
def trust(context: Context) -> float:
    """The share of the actor's gradient that comes from the critics."""
    return 0.0 if looks_far(context) or context.clock[0] < context.estimates["taught_age"] else 1 - pull(context)


@helper
def temperatures(context: Context) -> tuple[float, float]:
    """For amounts and for choices, in the critic's unit."""
    settings, estimates = context.settings, context.estimates
    if math.isnan(settings["ent_coef"]):
        first = settings["first_temperature"]
        amounts, choices = estimates["amount_log_temperature"], estimates["choice_log_temperature"]
        return first * math.exp(amounts), first * math.exp(choices)
    fixed = min(max(settings["ent_coef"] / estimates["scale"], 1e-9), 1e9)
    return fixed, fixed


@helper
def amount_entropy(context: Context) -> float:
    """
    The target for each amount. It falls further where a wide range stretches the noise. A clone's starts at its own,
    and rises as fast as the schedule falls.
    """
    settings, estimates, age = context.settings, context.estimates, context.clock[0]
    if not math.isnan(settings["target_entropy"]):
        return settings["target_entropy"]
    least = settings["least_entropy"] - settings["stretch_share"] * settings["log_stretch"]
    target = max(-math.log1p(age / settings["entropy_age"]) / 2, least)
    if estimates["taught_age"] == 0:
        return target
    rise = math.log1p(max(age - estimates["taught_age"], 0) / settings["entropy_age"]) / 2
    return min(target, estimates["taught_entropy"] + rise)


@helper
def choice_entropy(context: Context) -> float:
    """The target, as a share of the most. While it is high, choices that are fined in most states are still tried."""
    settings = context.settings
    extra = settings["search_entropy"] - settings["choice_entropy"]
    return settings["choice_entropy"] + extra * _search_left(context)


@helper
def forgetting(context: Context, n_observations: float) -> float:
    return min(max(n_observations / context.settings["least_window"], 1.0), context.settings["forgetting"])


@helper
def step_sizes(context: Context) -> tuple[float, float]:
    """
    The actor's and the critics'. Both wait for an emptied buffer to refill, since a few rows would be overfitted. A
    clone also waits for the critics to learn what other actions than the teacher's do.
    """
    settings, estimates, rows, age = context.settings, context.estimates, context.rows, context.clock[0] + 1
    rate = context.exchange.rates[0] * pace(context)
    rate *= min(rows.counts[STEPS] / min(max(estimates["n_steps"], 1) / 2, len(rows.outcomes)), 1.0)
    actor_rate = rate
    if settings["is_rate_automatic"] and len(context.amounts) > 0:
        actor_rate *= settings["amounts_pace"]
    if estimates["taught_age"] > 0:
        actor_rate *= min(max((age - estimates["taught_age"]) / settings["warm_up"], 0.0), 1.0)
    return actor_rate, rate


@helper
def pace(context: Context) -> float:
    """What the automatic rate is multiplied by."""
    settings = context.settings
    if not settings["is_rate_automatic"]:
        return 1.0
    return min(
        math.sqrt(settings["rate_age"] / (context.clock[0] + 1)), settings["rate_width"] / settings["width"], 1.0
    )


@helper
def finish_update(context: Context) -> None:
    """Move each temperature towards its entropy's target (Haarnoja et al., 2018), and count the update."""
    estimates, measures, sums = context.estimates, context.measures, context.sums
    if improves_actor(context):
        if trust(context) > 0:
            estimates["amount_log_temperature"] = _adapted(context, estimates["amount_log_temperature"], AMOUNTS)
            estimates["choice_log_temperature"] = _adapted(context, estimates["choice_log_temperature"], CHOICES)
        estimates["n_actor_updates"] += 1
    context.clock[0] += 1
    sums[0] += 1
    sums[1] += measures[TD_ERROR] * estimates["scale"] * estimates["scale"]
    sums[2] += temperatures(context)[0 if context.masks.shape[1] == 0 else 1] * estimates["scale"]
    sums[3] += eta(context)


@helper
def _adapted(context: Context, log_temperature: float, kind: int) -> float:
    log_temperature -= context.settings["temperature_rate"] * min(max(context.measures[kind], -1.0), 1.0)
    return min(max(log_temperature, LOG_TEMPERATURES[0]), LOG_TEMPERATURES[1])


@helper
def _differ(one: ndarray, other: ndarray) -> bool:
    for i in range(len(one)):  # noqa: SIM110
        if one[i] != other[i]:
            return True
    return False
