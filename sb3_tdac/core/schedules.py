"""Step sizes that change during a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from sb3_tdac.core.errors import check_range

Rate = float | Callable[[float], float]


@dataclass(frozen=True)
class ByUpdate:
    """
    A step size that depends on the number of updates so far, which is saved with the model and never reset.

    :param fn: Maps that number, 0 at the first update, to the step size.
    """

    fn: Callable[[int], float]

    def __call__(self, n_updates: float) -> float:
        return self.fn(int(n_updates))


def rate_at(name: str, rate: Rate, progress_remaining: float, n_updates: int) -> float:
    """The checked value of a number, an SB3 schedule or a :class:`ByUpdate`."""
    if callable(rate):
        rate = float(rate(n_updates if isinstance(rate, ByUpdate) else progress_remaining))
        if 0 <= rate < math.inf:
            return rate
    return check_range(name, rate)


def rates_at(name: str, rate: Rate, progress_remaining: np.ndarray, n_updates: int) -> np.ndarray:
    """:func:`rate_at` for consecutive updates."""
    if not callable(rate):
        return np.full(len(progress_remaining), check_range(name, rate))
    return np.array([rate_at(name, rate, *at) for at in zip(progress_remaining.tolist(), count(n_updates))])
