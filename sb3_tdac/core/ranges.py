"""
The range of each reading that training saw, and noticing one that lies far outside it.

We keep the few lowest and highest values of each amount. The range is theirs, without those that
lie far from the rest, so that a wild reading does not stretch it for good.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import warn
from tdac_envs.compiler.jit import helper

ENOUGH = 1000  # readings; a range from fewer is still growing fast
N_EXTREMES = 8


class Readings(NamedTuple):
    """
    :param observations: Each stream's present observation, and ``places`` where its amounts are.
    :param kept: Those amounts as they were when an action was last chosen. They count once its step is learnt from.
    :param is_extreme: Whether any of them would be among ``extremes``.
    :param extremes: ``[amount, side, rank]``: its lowest values, negated, and its highest, each from the outermost.
    :param n_seen: One number: the observations so far.
    """

    observations: np.ndarray
    places: np.ndarray
    kept: np.ndarray
    is_extreme: np.ndarray
    extremes: np.ndarray
    n_seen: np.ndarray

    def replace(self, encoded: np.ndarray) -> None:
        """Take the ranges of these observations. They are all that is known, so the range is not a young one."""
        if len(encoded) >= 2 * N_EXTREMES:
            ordered = np.sort(encoded[:, self.places], axis=0).T
            self.extremes[:, 0] = -ordered[:, :N_EXTREMES]
            self.extremes[:, 1] = ordered[:, ::-1][:, :N_EXTREMES]
            self.n_seen[0] = max(len(encoded), ENOUGH)


@helper
def keep_readings(readings: Readings) -> None:
    extremes = readings.extremes
    for stream in range(len(readings.kept)):
        is_extreme = readings.n_seen[0] < N_EXTREMES
        for i in range(len(extremes)):
            readings.kept[stream, i] = value = readings.observations[stream, readings.places[i]]
            is_extreme |= (-value > extremes[i, 0, N_EXTREMES - 1]) | (value > extremes[i, 1, N_EXTREMES - 1])
        readings.is_extreme[stream] = is_extreme


@helper
def note_readings(readings: Readings) -> None:
    for stream in range(len(readings.kept)):
        if readings.is_extreme[stream]:
            n_kept = int(min(readings.n_seen[0], N_EXTREMES))
            for i in range(len(readings.extremes)):
                _insert(readings.extremes[i, 0], n_kept, -readings.kept[stream, i])
                _insert(readings.extremes[i, 1], n_kept, readings.kept[stream, i])
        readings.n_seen[0] += 1


@helper
def _insert(ranked: np.ndarray, rank: int, value: float) -> None:
    """Into the first ``rank`` entries of a falling list, whose last may drop out."""
    while rank > 0 and value > ranked[rank - 1]:
        if rank < N_EXTREMES:
            ranked[rank] = ranked[rank - 1]
        rank -= 1
    if rank < N_EXTREMES:
        ranked[rank] = value


def seen_ranges(extremes: np.ndarray, n_readings: float) -> np.ndarray | None:
    """The low and the high end for each amount, as two rows; ``None`` if there have been too few readings."""
    if n_readings < 2 * N_EXTREMES:
        return None
    ends = extremes[:, :, -1].copy()
    for rank in range(N_EXTREMES - 2, -1, -1):
        for side in range(2):
            value = extremes[:, side, rank]
            is_near = value - ends[:, side] <= margins(ends.sum(axis=1), n_readings)
            ends[is_near, side] = value[is_near]
    return ends.T * [[-1], [1]] + 0.0


def margins(widths: np.ndarray, n_readings: float) -> np.ndarray:
    """How far outside a range is far: its own width, and more while the range is young."""
    if n_readings >= ENOUGH:
        return widths
    return np.where(widths > 0, widths * (ENOUGH / n_readings) ** 2, np.inf)


def input_names(space: spaces.Space, name: str = "observation") -> Iterator[str]:
    """How a user would write each number of an element of this space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from input_names(part, f"{name}[{key!r}]")
    else:
        yield from (f"{name}{list(index) or ''}" for index in np.ndindex(space.shape or ()))


class RangeCheck:
    """It warns when a reading goes far outside, and again only once that reading has been back."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._last_far = np.full(encoder.is_amount.sum(), -np.inf)

    def __call__(self, seen: Readings, step: int) -> None:
        """At a lone stream's present observation."""
        count, readings = seen.n_seen.item(), seen.kept[0]
        if (ranges := seen_ranges(seen.extremes, count)) is None:
            return
        low, high = ranges
        is_far = np.maximum(low - readings, readings - high) > margins(high - low, count)
        new = np.flatnonzero(is_far & (np.abs(step - self._last_far) > 1))
        self._last_far[is_far] = step
        if not len(new):
            return
        first, encoder = new[0], self._encoder
        name = [*input_names(encoder.space)][np.flatnonzero(encoder.is_amount[encoder.columns()["offset"]])[first]]
        others = f" (and {len(new) - 1} more of its numbers are far outside theirs)" if len(new) > 1 else ""
        warn(
            f"At step {step:,} {name} is {readings[first]:.6g}, far outside the range that training saw, "
            f"{low[first]:.6g} to {high[first]:.6g}{others}. The policy's action there is a guess, and may be unsafe. "
            "Check the sensor and its units, or let a controller that you trust take over.",
            "range",
        )
