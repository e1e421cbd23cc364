"""
What an update reads and writes, apart from the networks.

Each small class here only declares the fields of a NumPy record, which Python and the kernels both read by name.
"""

from typing import Any, NamedTuple

import numpy as np

# Entries of `Exchange.rates`.
ACTOR_RATE, CRITIC_RATE, AVERAGE_REWARD_RATE = range(3)


def record_type(fields: type) -> np.dtype:
    return np.dtype((np.record, np.dtype(list(fields.__annotations__.items()), align=True)))


class Settings:
    """The model's arguments, its ``Tuning``, and what the last review of the run decided. An update only reads them."""

    gamma: float  # the user's
    horizon_gamma: float  # the same, or less while the run is young
    trace_decay: float  # for each update, with the discount
    ent_coef: float
    radius: float
    rule: int
    is_guarded: bool  # False for the plain rule
    eta_from_reward: bool
    eta_is_automatic: bool
    search_flat_rewards: bool
    action_repeat: int
    reset_delay: float
    idle_reward: float
    per_episode: bool
    per_auto: bool
    has_durations: bool  # as the last of the exchange's infos
    forgetting: float
    outlier: float
    follows_jumps: bool
    unlikely_log_odds: float
    unlikely_loss: float
    actor_pace: float
    critic_pace: float
    actor_bound: float
    is_validating: bool  # The actor takes its most likely actions, and nothing is learnt.


class Estimates:
    eta: float  # the reward per step, or per unit of the duration, in the environment's units
    memory: float  # the updates that eta looks back on
    duration: float  # the running mean of an update's
    last_outlier: float  # the last centred reward, if that had to be cut; else 0
    score_square: float  # the recent mean of the squared norm of the actor's gradient
    n_events: float  # of the search on flat rewards
    first_reward: float
    last_reward: float
    n_overridden: float  # updates that the actor had no part in
    time_limit: float  # the longest episode that was cut off, or 0
    n_terminations: float
    n_earned: float  # steps or episodes, and the running means of what each has paid and how long it has lasted
    earned: float
    earned_in: float


class Stream:
    """One environment's present action. It lasts for ``action_repeat`` steps or until the episode ends."""

    n_steps: int
    n_actions: int
    ending: int
    is_due: bool
    is_overridden: bool
    is_unlikely: bool
    centred: float  # the discounted sum of its rewards, each less eta for its duration
    discount: float  # of what follows them
    gap: float  # the same sum without the discount
    elapsed: float
    td_error: float
    episode_steps: int
    episode_return: float


class Tally(NamedTuple):
    """
    Sums over the present block of steps.

    :param n_recent: The transitions since the pace was last set, and ``n_updates`` the updates.
    :param n_rewards: The transitions of the whole block.
    :param paid: The rewards, with those of idle steps and without the cost of limits.
    :param elapsed: The units that reward is counted per, with idle steps; ``span`` those that limits are.
    :param centred: The centred rewards, and ``squares`` their squares.
    :param n_changes: Raw rewards that differed from the one before.
    :param final_rewards: Those of the terminations.
    """

    n_recent: float
    n_updates: float
    n_rewards: float
    paid: float
    elapsed: float
    span: float
    centred: float
    squares: float
    n_changes: float
    n_endings: float
    n_terminations: float
    final_rewards: float


class Context(NamedTuple):
    """
    :param clock: One number: the updates so far.
    :param observations: Where each stream's present action was chosen, with ``masks``, ``actions`` and its ``noise``.
    :param multipliers: With ``usual_costs`` and ``totals``, as in ``ActorState``.
    :param sums: The number of updates since the last log dump, and their sums for each ``train/`` key.
    """

    exchange: Any
    settings: Settings
    estimates: Estimates
    tally: Any
    streams: np.ndarray
    clock: np.ndarray
    observations: np.ndarray
    masks: np.ndarray
    actions: np.ndarray
    noise: np.ndarray
    multipliers: np.ndarray
    usual_costs: np.ndarray
    totals: np.ndarray
    observation_stats: np.ndarray
    reward_stats: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    rng: np.random.Generator


SETTINGS, ESTIMATES, STREAM, TALLY = map(record_type, (Settings, Estimates, Stream, Tally))
