"""
A history, between a driver and the update. The driver's exchange holds single observations and the update's holds
windows, so neither knows of it. The reference runs these functions, and the kernel compiles them.
"""

from typing import NamedTuple

from numpy import ndarray

from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.window import begin, push
from tdac_envs.compiler.jit import helper


class Memory(NamedTuple):
    """
    Each has a row for each stream, except for the fields of the window's ``Layout``.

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
