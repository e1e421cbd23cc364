"""
The replay buffer. It holds raw readings, rewards and costs, which are normalised, centred and priced when drawn.

A row is a state, and the decision that was taken in it. It points to the row of the state that followed, so no
observation is stored twice. A row that points nowhere is a state in which nothing has been decided: the present one, or
an episode's last.
"""

import contextlib
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.files import atomic_write, check_format
from sb3_tdac.sb3.saving import File
from tdac_envs.compiler.jit import helper

FORMAT_VERSION = 1
NOWHERE = 0  # Rows are numbered from 1, in the order in which they were begun.

# What came of a decision. `duration` is in the goal's unit, or in steps if that is the episode.
OUTCOME = np.dtype(
    [
        ("reward", "f8"),
        ("duration", "f8"),
        ("successor", "i8"),
        ("n_steps", "i4"),
        ("ending", "i2"),
        ("is_explored", "i2"),
    ]
)
# Entries of `Rows.counts`: the rows that were ever begun, and the environment's steps that went into them.
BEGUN, STEPS = range(2)


class Rows(NamedTuple):
    """
    Row number ``n`` is at ``n % capacity`` in each of the first five arrays.

    :param present: For each stream, the number of the row of its present state.
    """

    observations: ndarray
    masks: ndarray
    actions: ndarray
    costs: ndarray
    outcomes: ndarray
    counts: ndarray
    present: ndarray


@helper
def write_state(rows: Rows, number: int, observation: ndarray, mask: ndarray) -> int:
    """Write it to the row with this number, or for ``NOWHERE`` to a new one. Returns the number."""
    if number == NOWHERE:
        number = rows.counts[BEGUN] = rows.counts[BEGUN] + 1
    at = number % len(rows.outcomes)
    rows.outcomes[at]["successor"] = NOWHERE
    for i in range(len(observation)):
        rows.observations[at, i] = observation[i]
    for i in range(len(mask)):
        rows.masks[at, i] = mask[i]
    return number


class ReplayBuffer:
    """
    TDAC's steps. Memory is taken up only as they come.

    :param widths: Those of an encoded observation, a mask, an action and the costs.
    :param is_pixels: Whether all of an observation is pixels, for which half the precision is enough.
    """

    def __init__(self, buffer_size: int, widths: tuple[int, ...], is_pixels: bool = False) -> None:
        self.buffer_size, self._widths, self._is_pixels = buffer_size, widths, is_pixels
        dtypes: list[Any] = [np.float16 if is_pixels else np.float32, bool, np.float64, np.float64]
        row_bytes = OUTCOME.itemsize + sum(np.zeros(*column).nbytes for column in zip(widths, dtypes, strict=True))
        _check_fits(buffer_size, row_bytes)
        columns = [np.zeros((buffer_size, width), dtype) for width, dtype in zip(widths, dtypes, strict=True)]
        counts, present = np.zeros(2, np.int64), np.zeros(0, np.int64)
        self.rows = Rows._make([*columns, np.zeros(buffer_size, OUTCOME), counts, present])

    def size(self) -> int:
        """The number of transitions that it holds. A held action is one."""
        return len(self.latest(self.buffer_size))

    def latest(self, n_rows: int) -> ndarray:
        """The outcomes among that many of the latest rows."""
        outcomes = self.rows.outcomes[self._places(n_rows)]
        return outcomes[outcomes["successor"] != NOWHERE]

    def resized(self, buffer_size: int) -> "ReplayBuffer":
        other = ReplayBuffer(buffer_size, self._widths, self._is_pixels)
        other._fill(self._contents())
        return other

    def fit_streams(self, n_streams: int) -> None:
        if len(self.rows.present) != n_streams:
            self.rows = self.rows._replace(present=np.zeros(n_streams, np.int64))

    def save(self, path: File, stamp: int) -> None:
        """:param stamp: Tells this moment of a run from others."""
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(atomic_write(_with_suffix(path))) if _is_name(path) else path
            np.savez(file, format_version=FORMAT_VERSION, stamp=stamp, **self._contents())

    def load(self, path: File, stamp: int) -> None:
        """Take a saved buffer's latest rows in place of these. Its streams go on only from the same moment."""
        try:
            with np.load(_with_suffix(path) if _is_name(path) else path) as archive:
                saved = {name: archive[name] for name in ("format_version", "stamp", *Rows._fields)}
        except (zipfile.BadZipFile, KeyError, EOFError, ValueError) as error:
            raise ValueError(
                f"{path} is cut off, damaged or not a replay buffer of TDAC's, so nothing was loaded. For the steps of "
                "another algorithm, use imitate with Transitions."
            ) from error
        check_format(path, int(saved["format_version"]), FORMAT_VERSION)
        if (widths := tuple(saved[name].shape[1] for name in Rows._fields[:4])) != self._widths:
            raise ValueError(
                f"The observations, masks, actions and costs in {path} have the widths {widths}, but this model's have "
                f"{self._widths}, so nothing was loaded. Use a model with the same spaces, history and limits."
            )
        if saved["stamp"] != stamp:
            saved["present"][:] = NOWHERE
        self._fill(saved)

    def _places(self, n_rows: int) -> ndarray:
        """Where that many of the latest rows are, from the oldest."""
        last = self.rows.counts[BEGUN]
        return np.arange(max(last - min(n_rows, self.buffer_size), 0) + 1, last + 1) % self.buffer_size

    def _contents(self) -> dict[str, Any]:
        places, fields = self._places(self.buffer_size), self.rows._asdict()
        return fields | {name: fields[name][places] for name in Rows._fields[:5]}

    def _fill(self, contents: dict[str, Any]) -> None:
        n_kept = min(len(contents["outcomes"]), self.buffer_size)
        self.rows.outcomes[: self.rows.counts[BEGUN] + 1] = 0
        self.rows.counts[:] = contents["counts"]
        places = self._places(n_kept)
        for name in Rows._fields[:5]:
            getattr(self.rows, name)[places] = contents[name][len(contents[name]) - n_kept :]
        self.rows = self.rows._replace(present=contents["present"].copy())

    def __reduce__(self) -> tuple:
        """A copy, too, takes memory only for the rows that there are."""
        return type(self), (self.buffer_size, self._widths, self._is_pixels), self._contents()

    __setstate__ = _fill


def _is_name(path: Any) -> bool:
    return isinstance(path, str | os.PathLike)


def _with_suffix(path: Any) -> Path:
    """SB3's, which its callbacks and RL Zoo look for. The file is NumPy's zip, and holds no pickle."""
    return Path(path) if Path(path).suffix else Path(f"{path}.pkl")


def _check_fits(buffer_size: int, row_bytes: int) -> None:
    """Windows has no ``sysconf``, but refuses by itself what it could not provide."""
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if buffer_size * row_bytes > memory:
        raise ValueError(
            f"A replay buffer of {buffer_size:,} rows needs {buffer_size * row_bytes / 1e9:,.1f} GB, but this machine "
            f"has {memory / 1e9:.1f}, so the run would be killed as it fills. Use buffer_size="
            f"{memory // 2 // row_bytes:_} or less."
        )
