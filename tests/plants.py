"""Small systems in plain Python whose logs simulators are fitted to, so that each test knows the truth."""

import numpy as np
from gymnasium import spaces

from sb3_tdac import Transitions

VALVE = spaces.Box(-1, 1, (1,))


def log_of(rows, **more):
    """:param rows: Each has an observation, an action, a reward and the next observation, and may have an ending."""
    seen, actions, rewards, following, *ended = map(np.array, zip(*rows, strict=True))
    never = np.zeros(len(rows), bool)
    columns = {"observations": seen, "actions": actions, "rewards": rewards, "next_observations": following}
    return Transitions(**columns, terminations=ended[0] if ended else never, truncations=never, **more)


def lag(n, *, delay=0, gain=0.2, noise=0.3, sees_load=0.0, load=0.0, wear=0.0, seed=0, policy=None):
    """
    The rows of ``y' = 0.8 y + 0.4 u[t - delay] + noise``, which costs ``y'^2``, under ``u = -gain y + noise``.

    :param sees_load: How much of a slow load, which is not logged, the controller also offsets.
    :param wear: The weight in the cost of a slow drift, which is not logged either.
    """
    rng, y, past, hidden, drift, rows = np.random.default_rng(seed), 0.0, [0.0] * (delay + 1), 0.0, 0.0, []
    for _ in range(n):
        own = -gain * y - sees_load * hidden + noise * rng.normal()
        past = [float(np.clip(own if policy is None else policy(np.array([y]))[0], -1, 1)), *past[:-1]]
        after = 0.8 * y + 0.4 * (past[-1] + load * hidden) + 0.1 * rng.normal()
        rows.append(([y], past[:1], -(after**2) - wear * (drift + 0.3 * rng.normal()), [after]))
        y, hidden, drift = after, 0.95 * hidden + 0.1 * rng.normal(), 0.995 * drift + 0.1 * rng.normal()
    return rows


def lag_log(n, **settings):
    return log_of(lag(n, **settings), action_space=VALVE)


def place(env, observation):
    """Reset until the first reading is near ``observation``."""
    for seed in range(100_000):
        if np.allclose(seen := env.reset(seed=seed)[0], observation, atol=0.05):
            return seen
    raise AssertionError(f"No episode starts near {observation}.")
