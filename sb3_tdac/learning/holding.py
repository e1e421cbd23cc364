"""Holding actions in ``predict``. SB3's ``state`` ends with those that are held, and the steps that each has left."""

from typing import Any

import numpy as np

from sb3_tdac.core.window import WRONG_STATE


def hold(fresh: Any, shape: tuple[int, ...], state: Any, episode_start: Any, n_steps: int) -> tuple[Any, Any]:
    """
    The actions to take, and the next state.

    :param fresh: What the policy would choose now: one action of ``shape``, or a batch of them.
    """
    rows = batched(fresh, shape)
    held, left = (rows, np.zeros(len(rows), np.int64)) if state is None else state[-2:]
    if np.shape(held) != rows.shape:
        raise ValueError(f"state holds {len(held)} actions, but there are {len(rows)} observations. {WRONG_STATE}")
    is_due = (left <= 0) | (False if episode_start is None else np.asarray(episode_start, bool).reshape(-1))
    actions = np.where(is_due.reshape(-1, *(1 for _ in shape)), rows, held)
    taken = actions.reshape(fresh.shape).copy() if isinstance(fresh, np.ndarray) else actions[0]
    return taken, (actions, np.where(is_due, n_steps, left) - 1)


def check_holdable(action_repeat: int) -> None:
    """Call it where a task has masks."""
    if action_repeat > 1:
        raise ValueError(
            f"action_repeat is {action_repeat}, but the task has masks, and a held action could become a "
            "forbidden one. Use action_repeat=1."
        )


def batched(actions: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of one action or of several, as a batch."""
    if isinstance(actions, dict | tuple):
        return np.fromiter([actions], object)
    return np.array(actions).reshape(-1, *shape)
