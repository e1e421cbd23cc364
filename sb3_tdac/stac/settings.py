"""The layout of the small arrays that STAC hands to either backend."""

# Entries of `settings`, a float64 vector.
ACTOR_RATE, CRITIC_RATE, AVERAGE_REWARD_RATE = range(3)
GAMMA, TRACE_DECAY, ENT_COEF, RADIUS, RULE, FROM_REWARD, ANCHOR = range(3, 10)
# For a termination with delay d: 1 + d, then 1 + gamma + ... + gamma^d, then gamma^(1 + d).
RESET_STEPS, RESET_DURATION, RESET_DISCOUNT = range(10, 13)
N_SETTINGS = 13

# Entries of `estimates`: eta in the environment's units, and a running mean of the critic's output.
AVERAGE_REWARD, MEAN_VALUE = range(2)
MEAN_VALUE_RATE = 0.01

# How a step ended.
CONTINUED, TRUNCATED, TERMINATED = range(3)
