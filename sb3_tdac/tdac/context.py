"""TDAC's constants, and the records and arrays that its rules work on."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

AMOUNTS, CHOICES = range(2)  # The two kinds of an action's components. Each has a temperature of its own.


@dataclass(frozen=True)
class Tuning:
    """All of TDAC's constants but its arguments' defaults. Ages are in updates."""

    first_rate: float = 5e-3
    rate_width: float = 64  # A step moves a wider layer's outputs more, so its rate is less in proportion.
    rate_age: float = 1500  # From here the automatic rate falls with the root of the age.
    rows_per_tile: float = 4000  # The automatic batch grows by a tile for each of these.
    largest_batch: float = 128
    window: float = 0.5  # The latest share of the run is replayed,
    least_window: float = 1000  # and at least this many rows.
    most_dropped: float = 10_000  # Later rows stay, or the critics would forget what poor actions cost.
    forgetting: float = 6  # The observations' statistics span the last sixth of the run, and at least as many rows.
    cuts_returns: bool = True  # at a choice that was only explored
    policy_delay: float = 2
    amounts_pace: float = 0.4  # The gradient of amounts is noisy, so an actor that has any gets this share of the rate.
    averaging: float = 10  # The user's actor is an average over about the last tenth of the run.
    reward_unit: float = 5  # One unit of a critic's output, in root mean squares of the centred reward.
    first_temperature: float = 0.05  # in that unit
    temperature_rate: float = 0.01
    entropy_age: float = 2000  # The amounts' spread falls with the root of the age, counted from minus this.
    least_entropy: float = -0.8  # Where it stops,
    stretch_share: float = 0.25  # less this share of the logarithm of a wide range's stretch.
    choice_entropy: float = 0.3  # as a share of the most that a choice can have
    search_entropy: float = 0.9  # the same, when the search begins
    search_share: float = 0.5  # of the draws then
    longest_hold: float = 100  # decisions
    patience: float = 30  # After so many decisions to do nothing, one is drawn from the untrained policy.
    self_imitation: float = 0.06  # The weight of a replayed amount that beats the actor's own draws.
    n_clues: float = 10  # that end the search
    ending_clue: float = 0.1  # what a termination counts for,
    clue_steps: float = 300  # and at most 1 for this many steps, since short episodes show little
    taught_log_temperature: float = -4  # A clone's temperature starts at this, relative to the first.
    warm_up: float = 30_000  # The updates over which a clone's rate climbs from 0.
    sees_departures: bool = True  # A clone's critics measure amounts from its own.
    pull: float = 0.1  # The share of a clone's gradient that pulls it to its anchor,
    anchor_rate: float = 1e-4  # which follows it by this share at each of its updates.
    far: float = 3  # Each third of those only pulls, in states that are this many times as far from the mean.


def _record(*names: str) -> np.dtype:
    return np.dtype((np.record, [(name, np.float64) for name in names]))


# The model's arguments. An "auto" is NaN, and `target_entropy` is for one component.
SETTINGS = _record(
    *(field.name for field in fields(Tuning)),
    *("gamma", "tau", "n_steps", "batch_size", "learning_starts", "train_freq", "gradient_steps", "action_repeat"),
    *("ent_coef", "target_entropy", "reset_delay", "counts_episodes", "is_rate_automatic", "width", "log_stretch"),
    *("per_episode", "stops_at_terminations", "has_durations", "is_validating"),
)
ESTIMATES = _record(
    *("mean_return", "mean_time", "mean_square", "scale"),  # of the returns that were drawn; eta is the first ratio
    *("amount_log_temperature", "choice_log_temperature"),
    *("n_steps", "n_terminations", "n_clues", "n_actor_updates"),
    *("n_waiting", "n_ticks"),  # The decisions, and the units of `train_freq`, since the last updates.
    *("taught_age", "taught_entropy"),  # When a teacher was imitated, or 0, and the entropy of the clone's amounts.
)
# A stream's present decision. `is_wild` is whether it is drawn from the untrained policy, for `n_held` more decisions.
# It `is_explored` if it is wild, or any of its choices is not the likeliest.
STREAM = _record(
    *("reward", "duration", "n_steps"),
    *("n_held", "n_idle", "is_wild", "is_explored", "last_reward", "is_repeated"),
)


class Tally(NamedTuple):
    """Since the last review. ``span`` is in the limits' unit, and ``elapsed`` in the reward's."""

    n_vector_steps: float
    n_rewards: float
    paid: float
    squares: float
    span: float
    elapsed: float


TALLY = _record(*Tally._fields)


class Minibatch(NamedTuple):
    """
    :param places: Where each transition's first state is in the buffer, and ``successors`` the one that it reaches.
    :param returns: The centred, discounted rewards between the two, in the critic's unit.
    :param discounts: Of the successor's value.
    :param shares: Each transition's weight in a mean. They fill whole tiles, with zeros after the last.
    :param sums: Room for the returns before they are centred, and for the time that each takes.
    """

    places: ndarray
    successors: ndarray
    returns: ndarray
    discounts: ndarray
    shares: ndarray
    sums: ndarray

    @classmethod
    def zeros(cls, size: int) -> "Minibatch":
        places, successors = np.zeros((2, size), np.int64)
        returns, discounts, shares = np.zeros((3, size), np.float32)
        return cls(places, successors, returns, discounts, shares, np.zeros((2, size)))


class Context(NamedTuple):
    """
    :param rows: Those of the replay buffer.
    :param observations: With ``masks``, ``actions``, ``costs`` and ``uniform``, for each stream's present decision.
    :param uniform: The draws that its action stands for, and ``likeliest`` the action with no draws.
    :param amounts: With ``choices``, the indices of the components of each kind.
    :param multipliers: With ``usual_costs`` and ``totals``, those of ``ActorState``.
    :param measures: An update fills in the mean squared TD error, and the mean excess of each kind of entropy.
    """

    exchange: Any
    rows: Any
    batch: Any
    settings: Any
    estimates: Any
    tally: Any
    streams: ndarray
    observations: ndarray
    masks: ndarray
    actions: ndarray
    costs: ndarray
    uniform: ndarray
    likeliest: ndarray
    amounts: ndarray
    choices: ndarray
    multipliers: ndarray
    usual_costs: ndarray
    totals: ndarray
    measures: ndarray
    clock: ndarray
    sums: ndarray
    rng: np.random.Generator
