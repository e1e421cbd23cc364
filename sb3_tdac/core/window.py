"""
What a policy with a history sees: the present observation, and then each of the steps before it, newest first::

    o[t] | o[t-1] - o[t], a[t-1] | o[t-2] - o[t-1], a[t-2] | ...

Neighbouring readings are nearly equal, so a network would hardly see what tells them apart. The window therefore holds
their differences, which are then normalised by their own size. Labels are one-hot, and are kept as they were.

Before an episode's start the system is taken to have stood still: its first observation is repeated, the amounts of an
action are the nearest to 0, and none of its labels is set.
"""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from sb3_tdac.core.actions.heads import make_head
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.record import CONTINUED, Exchange, Steps, copy
from sb3_tdac.core.spaces import ActionRows
from tdac_envs.compiler.jit import helper

WRONG_STATE = "Pass the state that predict returned for these environments, or None."
LARGEST_WINDOW = 10_000  # numbers
# One record for each number that stands for an action. It is the `component` itself, or whether that has the `label`.
SLOT = np.dtype([("component", np.int64), ("is_label", np.int64), ("label", np.float64), ("idle", np.float64)])


class Layout(NamedTuple):
    """:param amounts: For each number of an encoded observation, 1 if the window holds its differences, else 0."""

    amounts: ndarray
    slots: ndarray


class Window:
    """
    Its methods take batches, with a row for each stream. A *frame* is an encoded observation.

    :param length: The number of past steps.
    :ivar space: That of the windows.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, length: int) -> None:
        self.encoder, self.rows, self.length = Encoder(observation_space), ActionRows(action_space), length
        if self.encoder.is_pixel.any():
            raise ValueError(
                f"history is {length}, but the observations hold images, which it would flatten. Use history=0, and "
                "stack the frames with SB3's VecFrameStack."
            )
        self.layout = Layout(self.encoder.is_amount.astype(np.float64), action_slots(action_space))
        self.stride = self.encoder.size + len(self.layout.slots)
        self.size = self.encoder.size + length * self.stride
        if self.size > LARGEST_WINDOW:
            raise ValueError(
                f"With history={length} the policy would see {self.size:,} numbers, and the limit is "
                f"{LARGEST_WINDOW:,}. Use a shorter history, or longer steps."
            )
        self.space = spaces.Box(-np.inf, np.inf, (self.size,), np.float64)

    def first(self, frames: ndarray) -> ndarray:
        """The windows at an episode's start."""
        amounts, slots = self.layout
        step = np.hstack([frames - amounts * frames, np.tile(slots["idle"], (len(frames), 1))])
        return np.hstack([frames, np.tile(step, self.length)])

    def following(self, windows: ndarray, actions: ndarray, frames: ndarray) -> ndarray:
        """The windows after these rows of actions have led to these frames."""
        (amounts, slots), n = self.layout, self.encoder.size
        done = actions[:, slots["component"]]
        done = np.where(slots["is_label"], done == slots["label"], done)
        return np.hstack([frames, windows[:, :n] - amounts * frames, done, windows[:, n : -self.stride]])

    def recall(self, frames: np.ndarray, state: Any, episode_start: Any) -> np.ndarray:
        """The windows in which to act. ``predict``'s state begins with the last actions, and their windows."""
        if state is None:
            return self.first(frames)
        shape = len(frames), self.size
        if not isinstance(state, tuple | list) or len(state) < 2 or np.shape(state[1]) != shape:
            raise ValueError(f"state is not this model's history of {len(frames)} environment(s). {WRONG_STATE}")
        windows = self.following(np.asarray(state[1]), self.rows.rows(state[0]), frames)
        if episode_start is not None and (starts := np.asarray(episode_start, bool).reshape(-1, 1)).any():
            windows = np.where(starts, self.first(frames), windows)
        if not np.isfinite(windows).all():
            raise ValueError(f"state holds a NaN or an infinity, so the policy cannot choose an action. {WRONG_STATE}")
        return windows

    def along(self, steps: Steps) -> ndarray:
        """The window of each of these steps, which are in the order in which they happened."""
        frames, actions = self.encoder(steps.observations), self.rows.rows(steps.actions)
        windows = self.first(frames)
        for row in np.flatnonzero(steps.endings[:-1] == CONTINUED):
            windows[row + 1] = self.following(windows[row, None], actions[row, None], frames[row + 1, None])
        return windows


def action_slots(space: spaces.Space) -> ndarray:
    slots: list[tuple] = []
    for index, part in enumerate(make_head(space, 1.0, False, np.inf).components(space)):
        labels = [(index, True, part["low"] + value, 0) for value in range(part["n_values"])]
        slots += labels or [(index, False, 0, np.clip(0, part["low"], part["high"]))]
    return np.array(slots, SLOT)


@helper
def begin(layout: Any, frame: ndarray, out: ndarray) -> None:
    """:meth:`Window.first` for one stream, as kernels need it. ``layout`` has the fields of a :class:`Layout`."""
    n = len(frame)
    copy(frame, out[:n])
    for at in range(n, len(out), n + len(layout.slots)):
        for i in range(n):
            out[at + i] = frame[i] - layout.amounts[i] * frame[i]
        for i in range(len(layout.slots)):
            out[at + n + i] = layout.slots[i]["idle"]


@helper
def push(layout: Any, window: ndarray, action: ndarray, frame: ndarray, out: ndarray) -> None:
    """:meth:`Window.following` for one stream. ``out`` may be ``window``."""
    n, stride = len(frame), len(frame) + len(layout.slots)
    for i in range(len(out) - 1, n + stride - 1, -1):
        out[i] = window[i - stride]
    for i in range(n):
        out[n + i] = window[i] - layout.amounts[i] * frame[i]
        out[i] = frame[i]
    for i in range(len(layout.slots)):
        slot = layout.slots[i]
        done = action[slot["component"]]
        out[2 * n + i] = np.float64(done == slot["label"]) if slot["is_label"] else done


class Memory(NamedTuple):
    """
    A history, between a driver and the update. The driver's exchange holds single observations and the update's holds
    windows, so neither knows of it. Each field has a row for each stream, except for those of the window's ``Layout``.

    :param frames: The ``observations`` of the driver's exchange, and ``windows`` those of the update's.
    :param actions: The last that were carried out.
    :param has_past: Whether ``windows`` and ``actions`` are those of this episode's last step.
    """

    amounts: ndarray
    slots: ndarray
    frames: ndarray
    next_frames: ndarray
    windows: ndarray
    next_windows: ndarray
    actions: ndarray
    endings: ndarray
    has_past: ndarray

    @classmethod
    def of(cls, window: Window, driver: Exchange, update: Exchange, has_past: ndarray) -> "Memory":
        frames = driver.observations, driver.next_observations
        windows = update.observations, update.next_observations
        return cls(*window.layout, *frames, *windows, driver.actions, driver.endings, has_past)

    @classmethod
    def empty(cls) -> "Memory":
        """That of a policy with no history. It has no streams."""
        rows = np.zeros((0, 0))
        return cls(
            np.zeros(0), np.zeros(0, SLOT), rows, rows, rows, rows, rows, np.zeros(0, np.int64), np.zeros(0, bool)
        )


@helper
def before_action(memory: Memory) -> None:
    for index in range(len(memory.windows)):
        window = memory.windows[index]
        if memory.has_past[index]:
            push(memory, window, memory.actions[index], memory.frames[index], window)
        else:
            begin(memory, memory.frames[index], window)
        memory.has_past[index] = True


@helper
def before_update(memory: Memory) -> None:
    """The window itself moves on only with the next action, for which a user's loop may bring a fresher reading."""
    for index in range(len(memory.windows)):
        window = memory.windows[index]
        push(memory, window, memory.actions[index], memory.next_frames[index], memory.next_windows[index])
        if memory.endings[index] != CONTINUED:
            begin(memory, memory.frames[index], window)
            memory.has_past[index] = False


def hold(fresh: Any, shape: tuple[int, ...], state: Any, episode_start: Any, n_steps: int) -> tuple[Any, Any]:
    """
    Hold actions in ``predict``. Returns those to take, and the end of the next state: the actions that are held, and
    the steps that each has left.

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
