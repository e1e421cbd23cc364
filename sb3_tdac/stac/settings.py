"""The layout of the small arrays that STAC hands to either backend."""

from numpy import ndarray

# Entries of `settings`, a float64 vector.
ACTOR_RATE, CRITIC_RATE, AVERAGE_REWARD_RATE = range(3)
GAMMA, TRACE_DECAY, ENT_COEF, RADIUS, RULE, FROM_REWARD, ANCHOR = range(3, 10)
# For a termination with delay d: 1 + d, then 1 + gamma + ... + gamma^d, then gamma^(1 + d).
RESET_STEPS, RESET_DURATION, RESET_DISCOUNT = range(10, 13)
WARM_START = 13  # 1 if eta starts as a plain mean
N_SETTINGS = 14

# Entries of `estimates`: eta in the environment's units, a running mean of the critic's output, and the search's state.
AVERAGE_REWARD, MEAN_VALUE, EVENTS, FIRST_REWARD = range(4)
N_ESTIMATES = 4
MEAN_VALUE_RATE = 0.01

# How a step ended.
CONTINUED, TRUNCATED, TERMINATED = range(3)


def average_reward_rate(settings: ndarray, n_updates: int) -> float:
    """
    A warm start takes eta to the rewards' level before the critic chases the gap. It stays below ``1 / (1 + d)``, so
    that a termination cannot make eta overshoot.
    """
    rate = settings[AVERAGE_REWARD_RATE]
    return max(rate, settings[WARM_START] / (n_updates + settings[RESET_STEPS] + 10)) if rate > 0 else rate
