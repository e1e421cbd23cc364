"""
How a run is going, judged once in each block of updates. It sets the pace of learning, and raises the alarms.

The reference runs these functions, and the kernel compiles them. ``alarms.py`` has what the user is told.
"""

import math
from typing import Any

from sb3_tdac.core.normalization import MEAN_SQUARE
from sb3_tdac.core.record import CONTINUED
from sb3_tdac.stac.settings import ACTOR_RATE, AVERAGE_REWARD_RATE, Book
from tdac_envs.compiler.jit import helper

BLOCK = 1024  # updates
FIRST_BLOCKS = 2  # which show the untrained policy
LEVEL_MEMORY, NOISE_MEMORY = 16, 32  # blocks

# Automatic rates keep their size for this many updates, then fall as the cube root of the age, down to a floor.
YOUTH, SLOWEST = 20_000, 0.1
# Eta and the anchor both follow the recent past, and so hide from the critic whatever lasts longer than their memory,
# such as a long queue. In an episode that outlasts the youth they slow down in proportion to its length, to a floor.
MOST_PATIENT = 0.01
# The plant has changed if this many blocks in a row fall short of the level by so many mean deviations.
CHANGE_BLOCKS, CHANGE_MARGIN = 3, 8.0
# A busy queue has long bad spells that pass by themselves. So a change must also last this many times as long as the
# longest dip that did pass, within a limit. A dip is a run of blocks that fall short by half of the margin.
DIP_FACTOR, MOST_CHANGE_BLOCKS = 3.0, 24.0
# If the policy is then of no use, it is shaken loose for some blocks, by a larger actor's rate and entropy term.
SHAKE_BLOCKS, SHAKE_RATE, SHAKE_ENTROPY = 12, 3.0, 5.0

STALE = 4.0  # times the recent rewards' size
RUNAWAY_BLOCKS, SEEKING_BLOCKS, COLLAPSE_BLOCKS = 12, 6, 32


@helper
def pace(health: Any) -> float:
    """The share of its first size that an automatic rate has now."""
    return 1.0 if health.age <= YOUTH else max((YOUTH / health.age) ** (1 / 3), SLOWEST)


@helper
def rate(book: Book, index: int) -> float:
    """An entry of ``Exchange.rates``, at the present pace if it is automatic."""
    if not is_automatic(book, index):
        return book.exchange.rates[index]
    health, share = book.health, 1 - book.health.slowing
    if index == ACTOR_RATE:
        share = SHAKE_RATE if health.shaking > 0 else share * (1 - health.caution)
    elif index == AVERAGE_REWARD_RATE:
        share = min(share, 1 - health.patience)
    return book.exchange.rates[index] * share


@helper
def anchor(book: Book) -> float:
    """What the critic's error loses, so that the level of the values stays put."""
    share = 1 - book.health.patience if is_automatic(book, AVERAGE_REWARD_RATE) else 1.0
    return share * book.settings.anchor * book.estimates.mean_value


@helper
def entropy_weight(book: Book) -> float:
    return book.settings.ent_coef * (SHAKE_ENTROPY if book.health.shaking > 0 else 1.0)


@helper
def note_action(health: Any, stream: Any) -> None:
    health.paid += stream.reward
    health.elapsed += stream.elapsed
    health.has_ended += stream.ending != CONTINUED


@helper
def note_reward(health: Any, reward: float) -> None:
    health.recent_squares += reward * reward
    health.n_recent += reward != 0


@helper
def review(book: Book) -> None:
    """Call it after each update."""
    health = book.health
    health.in_block += 1
    if health.in_block < BLOCK:
        return
    score = health.paid / health.elapsed
    health.n_blocks += 1
    health.age += BLOCK
    if health.n_first < FIRST_BLOCKS:
        health.n_first += 1
        health.first += (score - health.first) / health.n_first
    _forget_if_stale(book)
    _follow_level(book, score)
    _look_for_collapse(health, score)
    _look_for_runaway(book, score)
    _look_for_fines(health, book.estimates.n_fined)
    health.unbroken = 0.0 if health.has_ended else min(health.unbroken + BLOCK, health.age)
    health.slowing = 1 - pace(health)
    health.patience = 1 - max(YOUTH / max(health.unbroken, YOUTH), MOST_PATIENT)
    health.in_block = health.paid = health.elapsed = health.has_ended = 0.0


@helper
def is_automatic(book: Book, index: int) -> bool:
    return int(book.settings.automatic) >> index & 1 == 1


@helper
def _forget_if_stale(book: Book) -> None:
    """
    An untrained policy can take the state far from where a trained one keeps it, and statistics that remember this
    blur what matters now. If the rewards of the run's last fifth were far smaller, the statistics forget faster.
    """
    health = book.health
    if health.n_blocks < max(health.recent_until, 4):
        return
    if health.n_recent > 100 and book.reward_stats[MEAN_SQUARE] > STALE**2 * health.recent_squares / health.n_recent:
        _shorten_memory(book, max(health.n_recent // 2, 4 * BLOCK))
    health.recent_until = max(1.25 * health.n_blocks, health.n_blocks + 4)
    health.recent_squares = health.n_recent = 0.0


@helper
def _shorten_memory(book: Book, count: float) -> None:
    for index in range(len(book.counts)):
        book.counts[index] = min(book.counts[index], count)


@helper
def _follow_level(book: Book, score: float) -> None:
    """The level is the running mean of the blocks' rewards per step, and the noise their mean distance from it."""
    health = book.health
    health.shaking = max(health.shaking - 1, 0.0)
    margin = CHANGE_MARGIN * health.noise + 0.01 * abs(health.level)
    shortfall = health.level - score if health.n_level >= LEVEL_MEMORY else 0.0
    health.n_short = health.n_short + 1 if shortfall > margin else 0.0
    if shortfall > margin / 2:
        health.dip += 1
    else:
        fading = 1 - 1 / max(health.n_level, LEVEL_MEMORY)
        health.longest_dip, health.dip = max(fading * health.longest_dip, health.dip), 0.0
    if health.n_short >= min(max(DIP_FACTOR * health.longest_dip, CHANGE_BLOCKS), MOST_CHANGE_BLOCKS):
        useless = min((health.level + health.first) / 2, health.level / 2, 2 * health.level)
        if score < useless and is_automatic(book, ACTOR_RATE):
            health.shaking, health.caution = SHAKE_BLOCKS, 0.0
            _shorten_memory(book, 2 * BLOCK)
        health.age = health.n_level = health.n_short = health.dip = 0.0
    if health.n_short == 0:
        health.n_level += 1
        if health.n_level > 1:
            memory = min(health.n_level - 1, max(NOISE_MEMORY, health.n_level / 4))
            health.noise += (abs(score - health.level) - health.noise) / memory
        health.level += (score - health.level) / min(health.n_level, LEVEL_MEMORY)


@helper
def _look_for_collapse(health: Any, score: float) -> None:
    """The level has lost most of what was gained, or is far below the untrained policy's, and stays there."""
    level, best = health.level, health.best
    if health.n_blocks <= LEVEL_MEMORY or level > best:
        health.best, health.best_noise = level, health.noise
        best = level
    large = max(min(0.75 * (best - health.first), 3 * abs(best)), 6 * health.best_noise, 0.1 * abs(best))
    poor = max(best - large, health.first - 4 * health.noise - 0.25 * abs(health.first))
    health.n_down = health.n_down + 1 if max(level, score) < poor else health.n_down / 2
    if health.n_down >= max(COLLAPSE_BLOCKS, health.n_blocks / 10):
        health.has_collapsed = 1.0


@helper
def _look_for_runaway(book: Book, score: float) -> None:
    """Within one episode, block after block ends further out than any before, and pays about the least so far."""
    health, state, farthest = book.health, book.exchange.next_observations[0], book.farthest
    is_new, is_record = health.has_ended > 0 or health.n_blocks == 1, False
    for j in range(len(state)):
        is_record |= abs(state[j]) > farthest[j]
        farthest[j] = abs(state[j]) if is_new else max(farthest[j], abs(state[j]))
    if is_new:
        health.lowest, health.highest, health.n_records = score, score, 0.0
        return
    is_record &= score <= health.lowest + 0.02 * (health.highest - health.lowest) and score < health.highest
    health.lowest, health.highest = min(health.lowest, score), max(health.highest, score)
    health.n_records = health.n_records + 1 if is_record else max(health.n_records - 0.25, 0.0)
    if health.n_records >= RUNAWAY_BLOCKS:
        health.has_run_away = 1.0


@helper
def _look_for_fines(health: Any, n_fined: float) -> None:
    """Fined endings come far more often than they did to the untrained policy."""
    count, health.fined_before = n_fined - health.fined_before, n_fined
    if health.n_blocks == 1:
        health.first_fines = count
    is_many = count > 1.5 * health.first_fines + 4 * math.sqrt(health.first_fines) + 5
    health.n_seeking = health.n_seeking + 1 if is_many else 0.0
    if health.n_seeking >= SEEKING_BLOCKS:
        health.has_sought_fines = 1.0


def start_from_teacher(health: Any, age: int) -> None:
    """After a teacher's steps, only their reward per step still holds, as what the policy earns at first."""
    first, n_first, n_fined = health.level, min(health.n_blocks, 1) * FIRST_BLOCKS, health.fined_before
    for name in health.dtype.names:
        health[name] = 0
    health.first, health.n_first, health.fined_before, health.age = first, n_first, n_fined, age
    health.slowing = 1 - pace(health)
