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

    gamma: float
    trace_decay: float  # for each update, with the discount
    ent_coef: float
    radius: float
    rule: int
    eta_from_reward: bool
    eta_is_automatic: bool
    search_flat_rewards: bool
    action_repeat: int
    reset_delay: float
    idle_is_automatic: bool
    idle_reward: float
    idle_duration: float  # 1 + gamma + ... + gamma^(reset_delay - 1)
    idle_discount: float  # gamma^reset_delay
    per_episode: bool
    has_durations: bool  # as the last of the exchange's infos
    forgetting: float
    outlier: float
    follows_jumps: bool
    keeps_stake: bool
    long_shot_log_odds: float
    long_shot_loss: float
    persistence: float
    anchor: float
    long_episode: float
    episode_memory: float
    actor_pace: float
    critic_pace: float
    is_validating: bool  # The actor takes its most likely actions, and nothing is learnt.


class Estimates:
    average_reward: float  # eta, in the environment's units
    memory: float  # the updates that eta looks back on
    duration: float  # the running mean of an update's
    drift: float  # the recent mean of eta's error
    drift_square: float  # and of its square
    last_outlier: float  # the last reward's distance from eta, if that had to be cut; else 0
    mean_value: float  # of the last states
    n_events: float  # of the search on flat rewards
    first_reward: float
    n_ordinary: float  # steps that do not terminate, and the running mean and variance of their rewards
    ordinary_mean: float
    ordinary_variance: float
    n_overridden: float  # updates that the actor had no part in
    longest_episode: float
    n_truncations: float
    n_terminations: float
    last_reward: float


class Stream:
    """One environment's present action. It lasts for ``action_repeat`` steps or until the episode ends."""

    n_steps: int
    ending: int
    is_due: bool
    is_overridden: bool
    is_long_shot: bool
    is_fresh: bool  # whether the kernel's workspace still holds the actor's activations
    centred: float  # the discounted sum of its rewards, each less eta for its duration
    discount: float  # of what follows them
    gap: float  # the same sum without the discount
    elapsed: float
    td_error: float
    episode_steps: int
    episode_share: float  # of the one unit that an episode lasts, if that is what reward is counted per


class Tally(NamedTuple):
    """
    Sums over the present block of steps.

    :param n_steps: Of the vector environment; ``n_rewards`` counts those of each member.
    :param paid: The rewards, with those of idle steps and without the multipliers of limits.
    :param elapsed: The units that ``per`` names, with idle steps; ``span`` is the same without them.
    :param centred: The rewards' distances from eta, and ``squares`` their squares.
    :param n_changes: Raw rewards that differed from the one before.
    :param n_fined: Terminations with an unusually low reward.
    """

    n_steps: float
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
    n_fined: float


class Context(NamedTuple):
    """
    :param clock: One number: the updates so far.
    :param observations: Where each stream's present action was chosen, with ``masks``, ``actions`` and its ``noise``.
    :param multipliers: With ``usual_costs`` and ``totals``, as in ``ActorState``.
    :param spread_totals: The block's sum of the output that sets each component's spread.
    :param mean_paces: The share of a step that the last layer's weights for each component's mean take.
    :param mean_places: Where those weights are in the actor's vector. It has no columns if they all take whole steps.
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
    spread_totals: np.ndarray
    mean_paces: np.ndarray
    mean_places: np.ndarray
    observation_stats: np.ndarray
    reward_stats: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    rng: np.random.Generator


SETTINGS, ESTIMATES, STREAM, TALLY = map(record_type, (Settings, Estimates, Stream, Tally))
