"""What kind of number each part of a log's observations and actions is."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.spaces import Batch, bounds, check_spaces
from sb3_tdac.logs.columns import MOST_ACTIONS, MOST_COLUMNS, action_space_of, observation_space_of
from sb3_tdac.logs.history import History, history_of, thinned
from sb3_tdac.logs.transitions import Transitions, provenance_of
from tdac_envs.vectors import parts_of

MOST_ROWS, MOST_BYTES = 200_000, 100 * 2**20  # of a log that are read
MOST_FITTED = 128  # columns


class Column(NamedTuple):
    """
    :param low: The space's bound, as is ``high``.
    :param n_labels: Of a discrete column, whose values count from ``low``; otherwise 0.
    :param is_ordered: False if the values are known only to name things.
    """

    name: str
    low: float = -np.inf
    high: float = np.inf
    n_labels: int = 0
    is_ordered: bool = True


class Reading:
    """
    :ivar shown: For each number of an observation, its column and the label that it flags, if any.
    :ivar masks: The different masks of the log, whose number is the first column.
    """

    def __init__(self, log: Transitions) -> None:
        if not isinstance(log, Transitions):
            raise TypeError(
                f"The log is a {type(log).__name__}. Make a Transitions of it, with Transitions.from_dataframe."
            )
        self.observation_space = log.observation_space or observation_space_of(log.observations)
        self.action_space = log.action_space or _action_space(log.actions)
        check_spaces(self.observation_space, self.action_space)
        _check_size(len(bounds(self.observation_space)[0]), MOST_COLUMNS)
        self.log, self.layout = thinned(log, MOST_ROWS, MOST_BYTES), provenance_of(log).layout
        self.history = history_of(self.log, self.observation_space, self.action_space)
        steps, n_rows = self.history.steps, len(self.history.rows)
        seen = np.vstack([self.flat(steps.observations), self.flat(steps.next_observations)])
        self.masks, numbers = _masks(self.history)
        self.columns, values = [Column("mask", 0, len(self.masks) - 1, len(self.masks), False)], [numbers]
        self.shown: list[tuple[int, float]] = []
        self.entries = _columns(self.observation_space, "observation", self.layout and self.layout.entry_names)
        for first, count in _groups(seen):
            self.shown += [(len(self.columns), label if count > 1 else np.nan) for label in range(count)]
            own, name = self.entries[first], self.entries[first].name.partition(" == ")[0]
            self.columns.append(own if count == 1 else Column(name, 0, count - 1, count, False))
            values.append(seen[:, first] if count == 1 else seen[:, first : first + count].argmax(1))
        self.columns += self._action_columns()
        _check_size(len(self.columns) - 1, MOST_FITTED)
        both = np.column_stack(values).astype(float)
        self.now, self.following = np.hstack([both[:n_rows], steps.actions.reshape(n_rows, -1)]), both[n_rows:]

    def flat(self, observations: Batch) -> np.ndarray:
        space = self.observation_space
        parts = [observations[key] for key in space] if isinstance(space, spaces.Dict) else [observations]
        return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=float)

    def _action_columns(self) -> list[Column]:
        layout = self.layout
        columns = _columns(self.action_space, "action", layout and list(map(str, layout.action_names)))
        if max(column.n_labels for column in columns) > MOST_ACTIONS:
            raise ValueError(
                f"{self.action_space} has over {MOST_ACTIONS:,} actions, which is the limit. Group similar actions, "
                "or describe an action by numbers in a Box."
            )
        if layout and layout.action_labels and (layout.action_type == "label" or not layout.lists_numbers):
            return [columns[0]._replace(is_ordered=False)]
        return columns


def _check_size(count: int, most: int) -> None:
    if count > most:
        raise ValueError(
            f"A row of the log has {count:,} numbers, but a simulator can be fitted to {MOST_FITTED} at most, where a "
            "column of labels counts as one. Keep the readings that matter, or summarise them."
        )


def _action_space(actions: np.ndarray) -> spaces.Space:
    """As for a table, amounts are bounded by what was logged."""
    if actions.dtype.kind in "biu" and actions.size == len(actions):
        return action_space_of(actions)
    rows = actions.reshape(len(actions), -1) if actions.ndim == 1 else actions
    rows = rows.astype(np.int64) if rows.dtype.kind in "biu" else rows
    return spaces.Box(rows.min(0), rows.max(0), dtype=rows.dtype.type)


def _columns(space: spaces.Space, word: str, names: list[str] | None) -> list[Column]:
    columns, keys = [], list(space) if isinstance(space, spaces.Dict) else [word]
    for key, part in zip(keys, parts_of(space), strict=True):
        lows, highs = bounds(part)
        for index, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
            n_labels = 0 if isinstance(part, spaces.Box) else int(high - low) + 1
            columns.append(Column(f"{key}[{index}]" if len(lows) > 1 else str(key), low, high, n_labels))
    return [column._replace(name=name) for column, name in zip(columns, names, strict=True)] if names else columns


def _groups(seen: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first place and the length of each column. Neighbouring flags of which one is always set are one label."""
    are_flags, first = np.append(((seen == 0) | (seen == 1)).all(0), False), 0
    while first < seen.shape[1]:
        total, count = seen[:, first].copy(), 1
        while are_flags[first] and are_flags[first + count] and total.min() == 0 and total.max() <= 1:
            total += seen[:, first + count]
            count += 1
        count = count if (total == 1).all() else 1
        yield first, count
        first += count


def _masks(history: History) -> tuple[np.ndarray, np.ndarray]:
    """The different masks, and the number of each row's and then of each next row's: -1 if it was not seen."""
    if history.steps.masks is None or history.next_masks is None:
        return np.zeros((1, 0), bool), np.zeros(2 * len(history.rows))
    both = np.vstack([history.steps.masks, history.next_masks])
    numbers, is_seen = np.full(len(both), -1), both.any(1)
    masks, numbers[is_seen] = np.unique(both[is_seen], axis=0, return_inverse=True)
    return masks, numbers
