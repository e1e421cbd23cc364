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


def follower(n, moves, *, gain=0.3, noise=0.1, seed=0, policy=None):
    """
    The rows of ``y' = y + 0.5 u`` under ``u = gain * error + noise``. It costs the squared error from a set point.

    :param moves: How the set point does: by rare "jumps", by small "steps", or in calm and rough "spells".
    """
    rng, seen, size, rows = np.random.default_rng(seed), np.zeros(2), 0.01, []
    for _ in range(n):
        own = gain * (seen[1] - seen[0]) + noise * rng.normal()
        u, luck = np.clip(own if policy is None else policy(seen)[0], -1, 1), rng.random()
        size, push, place = 0.21 - size if luck < 0.005 else size, rng.normal(), rng.uniform(-1, 1)
        targets = {"spells": 0.98 * seen[1] + size * push, "steps": 0.99 * seen[1] + 0.1 * place}
        after = np.array([seen[0] + 0.5 * u, targets.get(moves, place if luck < 0.01 else seen[1])])
        rows.append((seen, [u], -((after[0] - seen[1]) ** 2), after))
        seen = after
    return rows
