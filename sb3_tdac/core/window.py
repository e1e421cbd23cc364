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
from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.record import CONTINUED, Steps
from tdac_envs.compiler.jit import helper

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
    for i in range(n):
        out[i] = frame[i]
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
