"""
The range of each reading that training saw, and noticing one that lies far outside it.

``extremes.py`` keeps the few lowest and highest values of each amount. The range is theirs, without those that
lie far from the rest, so that a wild reading does not stretch it for good.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import RunWarning
from sb3_tdac.core.spaces import Batch
from sb3_tdac.stac.book import N_EXTREMES, Book

ENOUGH = 1000  # readings; a range from fewer is still growing fast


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


def note_only(model: Any, observations: Batch) -> None:
    """Give a STAC model the ranges of these observations, in place of those of a simulator that it was trained on."""
    encoder, state = model.policy.parts().reader, model._state
    ordered = np.sort(encoder(observations)[:, encoder.is_amount], axis=0).T
    if ordered.shape[1] >= 2 * N_EXTREMES:
        ends = -ordered[:, :N_EXTREMES], ordered[:, ::-1][:, :N_EXTREMES]
        state.get_buffer("extremes").numpy()[:] = np.stack(ends, axis=1)
        state.estimates.n_readings = max(ordered.shape[1], ENOUGH)


def input_names(space: spaces.Space, name: str = "observation") -> Iterator[str]:
    """How a user would write each number of an element of this space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from input_names(part, f"{name}[{key!r}]")
    else:
        yield from (f"{name}{list(index) or ''}" for index in np.ndindex(space.shape or ()))


class Lookout:
    """It warns when a reading goes far outside, and again only once that reading has been back."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._last_far = encoder, np.full(encoder.is_amount.sum(), -np.inf)

    def look(self, book: Book, step: int) -> RunWarning | None:
        """At a lone stream's present observation."""
        count, readings = book.estimates.n_readings, book.exchange.observations[0, book.amount_places]
        if (ranges := seen_ranges(book.extremes, count)) is None:
            return None
        low, high = ranges
        is_far = np.maximum(low - readings, readings - high) > margins(high - low, count)
        new = np.flatnonzero(is_far & (np.abs(step - self._last_far) > 1))
        self._last_far[is_far] = step
        if not len(new):
            return None
        first, encoder = new[0], self._encoder
        name = [*input_names(encoder.space)][np.flatnonzero(encoder.is_amount[encoder.columns()["offset"]])[first]]
        others = f" (and {len(new) - 1} more of its numbers are far outside theirs)" * (len(new) > 1)
        return RunWarning(
            f"At step {step:,} {name} is {readings[first]:.6g}, far outside the range that training saw, "
            f"{low[first]:.6g} to {high[first]:.6g}{others}. The policy's action there is a guess, and may be unsafe. "
            "Check the sensor and its units, or let a controller that you trust take over.",
            "range",
        )
