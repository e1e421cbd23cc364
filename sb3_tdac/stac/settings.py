"""The small records that STAC's engines keep. Their fields are read by name, in Python and in the kernels."""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_tdac.core.step_rules import STEP_RULES

# With gamma = 1 nothing fixes the level of the values, and normalised steps push it steadily one way. The critic's
# error therefore loses this share of the mean value, which changes no difference between values.
ANCHOR = 0.02

# Entries of `Exchange.rates`.
ACTOR_RATE, CRITIC_RATE, AVERAGE_REWARD_RATE = range(3)


def _floats(*names: str) -> np.dtype:
    return np.dtype((np.record, [(name, np.float64) for name in names]))


SETTINGS = _floats(
    *("gamma", "trace_decay", "ent_coef", "radius", "rule", "eta_from_reward", "anchor", "warm_start", "search"),
    *("action_repeat", "reset_delay", "idle_reward"),  # The last is NaN for "auto".
    "idle_duration",  # 1 + gamma + ... + gamma^(reset_delay - 1)
    "idle_discount",  # gamma^reset_delay
    "automatic",  # a bit for each entry of `Exchange.rates` that follows the run's pace
)
# Saved as a vector, so new fields go at the end.
ESTIMATES = _floats(
    "average_reward",  # eta, in the environment's units
    "mean_value",  # a running mean of the critic's output
    *("events", "first_reward"),  # of the search on flat rewards
    *("n_ordinary", "ordinary_mean", "ordinary_variance"),  # of the rewards of steps that do not terminate
    *("n_terminations", "n_fined"),
    "n_overridden",  # updates that the actor had no part in
    *("first_size", "recent_peak", "review_at", "warm_since"),  # for noticing a wild first reward, and starting again
)
# Saved in the same way. `health.py` explains it.
HEALTH = _floats(
    *("in_block", "paid", "elapsed", "has_ended", "n_blocks"),  # the present block of updates, and how many there were
    *("age", "slowing", "shaking"),  # the updates since the last change of the plant, and what follows from them
    *("unbroken", "patience"),  # the same for the updates since that or the last episode's end
    *("recent_squares", "n_recent", "recent_until"),  # the latest rewards' size
    *("first", "n_first", "level", "noise", "n_level", "n_short", "best", "best_noise", "n_down"),  # rewards per step
    *("dip", "longest_dip"),  # runs of blocks below that level
    *("lowest", "highest", "n_records"),  # the blocks of the present episode
    *("fined_before", "first_fines", "n_seeking"),
    *("has_collapsed", "has_run_away", "has_sought_fines"),
    "caution",  # the share of an automatic actor's rate that is held back after a teacher
    *("n_averaged", "is_lent"),  # see `averaging.py`
)
# One for each environment. An action lasts for `action_repeat` steps or until the episode ends, and is then due.
STREAM = _floats(
    *("n_steps", "is_due", "is_overridden", "ending"),
    *("gain", "duration", "discount"),  # the discounted sums of its rewards and of its steps, and what follows them
    *("reward", "elapsed"),  # the same two sums without the discount
    *("value", "td_error"),
    "is_fresh",  # whether the kernel's workspace still holds the actor's activations
)


class Book(NamedTuple):
    """
    All that an update reads and writes, apart from the networks.

    :param clock: One number: the updates so far.
    :param observations: Where each stream's present action was chosen, with ``masks``, ``actions`` and its ``noise``.
    :param extremes: The least and the greatest recent value of each component of an observation.
    :param farthest: The largest size of each component at the end of a block, in the present episode.
    :param sums: The number of updates since the last log dump, and their sums for each ``train/`` key.
    """

    exchange: Any
    settings: Any
    estimates: Any
    health: Any
    streams: np.ndarray
    clock: np.ndarray
    observations: np.ndarray
    masks: np.ndarray
    actions: np.ndarray
    noise: np.ndarray
    extremes: np.ndarray
    farthest: np.ndarray
    actor_average: np.ndarray
    observation_stats: np.ndarray
    reward_stats: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    rng: np.random.Generator


class Arguments(NamedTuple):
    """STAC's own, apart from the rates."""

    gamma: float
    trace_decay: float
    ent_coef: float
    projection_radius: float | None
    step_rule: str
    average_reward_from: str
    search_flat_rewards: bool
    action_repeat: int
    reset_delay: float
    idle_reward: float | str

    def write(self, settings: Any, normalised_steps: bool) -> None:
        gamma, delay = self.gamma, self.reset_delay
        settings.gamma, settings.trace_decay, settings.ent_coef = gamma, self.trace_decay, self.ent_coef
        settings.radius = math.inf if self.projection_radius is None else self.projection_radius
        settings.rule, settings.search = STEP_RULES.index(self.step_rule), self.search_flat_rewards
        settings.eta_from_reward = self.average_reward_from == "reward"
        settings.anchor = ANCHOR if gamma == 1 and normalised_steps else 0
        settings.warm_start = normalised_steps and not settings.eta_from_reward
        settings.action_repeat, settings.reset_delay = self.action_repeat, delay
        settings.idle_reward = math.nan if self.idle_reward == "auto" else self.idle_reward
        settings.idle_discount = gamma**delay
        settings.idle_duration = (1 - gamma**delay) / (1 - gamma) if gamma < 1 else delay
