"""The rows that an answer rests on, and the limits of their size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MOST_COLUMNS = 1024  # of an encoded observation
MOST_ACTIONS = 1024  # in a Discrete space
MOST_NUMBERS = 2**29  # that are held for all rows together; 4 GB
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


def check_size(n_rows: int, n_columns: int, n_actions: int, n_policies: int) -> None:
    """Refuse what is past a limit, before any of it is computed. ``n_actions`` is 0 unless they are Discrete."""
    if n_columns > MOST_COLUMNS:
        raise ValueError(
            f"An observation has {n_columns:,} numbers, with one for each label of a category, but the limit is "
            f"{MOST_COLUMNS:,}. Summarise it in fewer, or for images use TDRC with a CnnPolicy."
        )
    if n_actions > MOST_ACTIONS:
        raise ValueError(
            f"There are {n_actions:,} actions, but the limit for a value from a log is {MOST_ACTIONS:,}. "
            "Group similar actions, or describe an action by numbers in a Box."
        )
    most_rows = MOST_NUMBERS // (2 * n_columns + n_policies * (max(n_actions, 16) // 2 + 4))
    if n_rows > most_rows:
        raise ValueError(
            f"There are {n_rows:,} rows, but with these columns, actions and policies the limit is {most_rows:,}, "
            "which takes about 4 GB. Pass a random sample of the episodes, or fewer policies."
        )


def chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Row numbers, a few at a time, so that their features never fill the memory."""
    for first in range(0, len(rows), CHUNK_ROWS):
        yield rows[first : first + CHUNK_ROWS]


def some_rows(n_rows: int, most: int, generator: np.random.Generator) -> np.ndarray:
    return np.arange(n_rows) if n_rows <= most else np.sort(generator.choice(n_rows, most, replace=False))
