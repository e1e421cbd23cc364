"""The best action that is the same in every state."""

import time
from collections.abc import Iterator

import numpy as np

from sb3_tdac.evaluation.players import Constant
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.world import World
from sb3_tdac.kernels.futures import Futures

FEWEST = 4  # are tried however long that takes
MOST_LISTED = 32  # values of a component that are all tried
SHARES = 0, 0.5, 1, 0.25, 0.75, 0.125, 1 / 32, 1 / 128  # of the range; a generous bound hides the small amounts
N_HALVINGS = 10


class ConstantSearch:
    """
    First all components move together, and then one at a time.

    :ivar best: The action, as a row.
    """

    def __init__(self, world: World, futures: Futures, seconds: float) -> None:
        self.world, self.futures, head = world, futures, world.head
        self._low, self._high, self._is_whole = head["low"], head["high"], (head["is_whole"] + head["n_values"]) > 0
        self._ranks: dict[tuple[float, ...], tuple[float, ...]] = {}
        self._errors: list[Exception] = []
        end = time.perf_counter() + seconds
        for row in self._candidates():
            self._try(row)
            if time.perf_counter() > end and len(self._ranks) >= FEWEST:
                break
        if len(self._errors) == len(self._ranks):
            raise self._errors[0]

    @property
    def best(self) -> np.ndarray:
        return np.array(max(self._ranks, key=self._ranks.__getitem__))

    @property
    def n_tried(self) -> int:
        return len(self._ranks)

    def _try(self, row: np.ndarray) -> None:
        row = np.where(self._is_whole, np.rint(row), [float(f"{value:.3g}") for value in row]).clip(
            self._low, self._high
        )
        if (key := tuple(row.tolist())) not in self._ranks:
            try:
                totals = self.world.run(Constant(self.world, row), self.futures)
                self._ranks[key] = Score(totals, self.world.names, self.world.goal).rank()
            except Exception as error:  # An extreme action may break the user's simulator.
                self._ranks[key] = (-np.inf,)
                self._errors.append(error)

    def _candidates(self) -> Iterator[np.ndarray]:
        span, axes = self._high - self._low, np.eye(len(self._low))
        yield 0 * span
        yield from (self._low + share * span for share in SHARES)
        for halving in range(2, 2 + N_HALVINGS):
            for axis, size, is_whole in zip(axes, span, self._is_whole, strict=True):
                if is_whole and size < MOST_LISTED:
                    start = self.best
                    yield from (start + axis * move for move in sorted(range(-int(size), int(size) + 1), key=abs))
                else:
                    yield from (self.best + sign * axis * max(size / 2**halving, is_whole) for sign in (1, -1))
