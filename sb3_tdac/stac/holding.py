"""Holding an action over several calls of ``predict``, through SB3's ``state``."""

from typing import Any

import numpy as np


def hold(fresh: Any, shape: tuple[int, ...], state: Any, episode_start: Any, n_steps: int) -> tuple[Any, Any]:
    """
    The actions to take, and the next state: the actions held, and the steps for which each is still to be held.

    :param fresh: What the policy would choose now: one action of ``shape``, or a batch of them.
    """
    if not isinstance(fresh, np.ndarray):  # one Dict's or Tuple's
        batch = np.empty(1, object)
        batch[0] = fresh
        actions, state = hold(batch, (), state, episode_start, n_steps)
        return actions[0], state
    rows = fresh.reshape(-1, *shape)
    held, left = (rows, np.zeros(len(rows), np.int64)) if state is None else state
    if np.shape(held) != rows.shape:
        raise ValueError(
            f"state holds {len(held)} actions, but there are {len(rows)} observations. Pass the state that predict "
            "returned for these environments, or None."
        )
    is_due = (left <= 0) | (False if episode_start is None else np.asarray(episode_start, bool).reshape(-1))
    actions = np.where(is_due.reshape(-1, *(1 for _ in shape)), rows, held)
    return actions.reshape(fresh.shape).copy(), (actions, np.where(is_due, n_steps, left) - 1)
