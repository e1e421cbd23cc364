"""
What ``predict`` keeps from call to call, in SB3's ``state``.

With a history it begins with the last actions and the windows that they were chosen in. With ``action_repeat`` it ends
with the actions that are held, and the steps for which each is still to be held.
"""

from typing import Any

import numpy as np

from sb3_tdac.core.window import Window

_WRONG_STATE = "Pass the state that predict returned for these environments, or None."


def hold(fresh: Any, shape: tuple[int, ...], state: Any, episode_start: Any, n_steps: int) -> tuple[Any, Any]:
    """
    The actions to take, and the next state.

    :param fresh: What the policy would choose now: one action of ``shape``, or a batch of them.
    """
    rows = batched(fresh, shape)
    held, left = (rows, np.zeros(len(rows), np.int64)) if state is None else state[-2:]
    if np.shape(held) != rows.shape:
        raise ValueError(f"state holds {len(held)} actions, but there are {len(rows)} observations. {_WRONG_STATE}")
    is_due = (left <= 0) | (False if episode_start is None else np.asarray(episode_start, bool).reshape(-1))
    actions = np.where(is_due.reshape(-1, *(1 for _ in shape)), rows, held)
    taken = actions.reshape(fresh.shape).copy() if isinstance(fresh, np.ndarray) else actions[0]
    return taken, (actions, np.where(is_due, n_steps, left) - 1)


def recall(window: Window, frames: np.ndarray, state: Any, episode_start: Any) -> np.ndarray:
    """The windows in which to act."""
    if state is None:
        return window.first(frames)
    shape = len(frames), window.size
    if not isinstance(state, tuple | list) or len(state) < 2 or np.shape(state[1]) != shape:
        raise ValueError(f"state is not this model's history of {len(frames)} environment(s). {_WRONG_STATE}")
    windows = window.following(np.asarray(state[1]), window.rows.rows(state[0]), frames)
    if episode_start is not None and (starts := np.asarray(episode_start, bool).reshape(-1, 1)).any():
        windows = np.where(starts, window.first(frames), windows)
    if not np.isfinite(windows).all():
        raise ValueError(f"state holds a NaN or an infinity, so the policy cannot choose an action. {_WRONG_STATE}")
    return windows


def batched(actions: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of one action or of several, as a batch."""
    if isinstance(actions, dict | tuple):
        return np.fromiter([actions], object)
    return np.array(actions).reshape(-1, *shape)
