"""The rows that an answer rests on, and the limits of their size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LEAST_ROWS = 10
CHUNK_ROWS = 1024


class Sample(NamedTuple):
    """
    Logged transitions. The rows of an episode are together, in order of time.

    :param states: Encoded observations, ``[row, column]``.
    :param actions: ``[row, component]``.
    :param episodes: Each row's episode, or whatever larger unit is independent of the others, counted from 0.
    :param weights: How much each row counts.
    :param log_propensities: The log-probability with which each action was chosen, if it was logged.
    :param starts: The encoded observations whose mean value is wanted.
    :param start_rows: The row at which each start occurs, or ``None`` if the starts come from elsewhere.
    """

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    terminations: np.ndarray
    episodes: np.ndarray
    weights: np.ndarray
    log_propensities: np.ndarray | None
    starts: np.ndarray
    start_rows: np.ndarray | None

    @property
    def start_shares(self) -> np.ndarray:
        weights = np.ones(len(self.starts)) if self.start_rows is None else self.weights[self.start_rows]
        return weights / weights.sum()

    def state_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of each column, in the rows that count."""
        counted = (self.weights > 0)[:, None]
        return self.states.min(0, where=counted, initial=np.inf), self.states.max(0, where=counted, initial=-np.inf)


def chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Row numbers, a few at a time, so that their features never fill the memory."""
    for first in range(0, len(rows), CHUNK_ROWS):
        yield rows[first : first + CHUNK_ROWS]


def some_rows(n_rows: int, most: int, generator: np.random.Generator) -> np.ndarray:
    return np.arange(n_rows) if n_rows <= most else np.sort(generator.choice(n_rows, most, replace=False))
