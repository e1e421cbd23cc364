"""
The columns of a log: checks on them, and what their numbers stood for in a table. The checks work in chunks and copy
nothing, so a long log takes no more memory.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_tdac.core.spaces import Batch, bounds, choices

CHUNK_NUMBERS = 2**20
MOST_COLUMNS = 1024  # of an encoded observation, in a table or for a value
MOST_ACTIONS = 1024  # in a list of actions
MOST_NUMBERS = 2**29  # that are held for all rows together; 4 GB


Label = str | float | bool


def check_size(n_rows: int, n_columns: int, n_actions: int) -> None:
    """Refuse a table or an estimate that is past a limit, before any of it is computed. Amounts count as 0 actions."""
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
    if n_rows > (most_rows := MOST_NUMBERS // (2 * n_columns + max(n_actions, 16) + 16)):
        raise ValueError(
            f"There are {n_rows:,} rows, but with these columns and actions the limit is {most_rows:,}, which takes "
            "about 4 GB. Pass a random sample of the episodes, or group the rare labels."
        )


def as_column(name: str, values: Any) -> Batch:
    """A numeric array, or a dict of them, from arrays, lists, pandas columns or a list of dicts."""
    if isinstance(values, dict):
        return {key: as_column(f"{name}[{key!r}]", part) for key, part in values.items()}
    try:
        array = np.asarray(values)
        if array.dtype == object and array.ndim and len(array):
            rows = array.tolist()
            if isinstance(rows[0], dict):
                return as_column(name, {key: [row[key] for row in rows] for key in rows[0]})
            array = np.array(rows)
    except ValueError as error:
        rows = list(values)
        row = next((i for i, row in enumerate(rows) if np.shape(row) != np.shape(rows[0])), 0)
        raise ValueError(
            f"{name} changes shape at row {row}, so it is not an array. Give every row one shape."
        ) from error
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(f"{name} is empty, so there is nothing to learn from. Give it one entry for each transition.")
    if array.dtype.kind not in "biuf":
        cells = np.asarray(values, dtype=object).reshape(len(array), -1).tolist()
        row = next((i for i, row in enumerate(cells) if not all(map(_is_number, row))), 0)
        raise ValueError(
            f"{name} holds {cells[row][0] if len(cells[row]) == 1 else cells[row]!r} at row {row}, which is not a "
            "number. Convert text to numbers, and drop or fill missing values."
        )
    return array


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def refuse_rows(name: str, array: np.ndarray, wrong: Callable[[np.ndarray], np.ndarray], problem: str) -> None:
    """:param wrong: Marks the bad entries in a chunk of rows, flattened to two dimensions."""
    size = max(CHUNK_NUMBERS // max(array[0].size, 1), 1)
    for first in range(0, len(array), size):
        chunk = array[first : first + size]
        if (marks := wrong(chunk.reshape(len(chunk), -1))).any():
            row = first + int(marks.any(axis=1).argmax())
            raise ValueError(f"{name} is {array[row]} at row {row}, {problem}")


def check_finite(name: str, array: np.ndarray) -> None:
    refuse_rows(
        name, array, lambda rows: ~np.isfinite(rows), "and NaN or infinity would spoil every value. Drop or fix it."
    )


def scalar_column(name: str, values: Any) -> np.ndarray:
    array = as_column(name, values)
    if isinstance(array, dict) or array.size != len(array):
        raise ValueError(f"{name} has more than one number in a row. Give it one for each transition.")
    check_finite(name, array)
    return array.reshape(-1)


def flag_column(name: str, values: Any) -> np.ndarray:
    array = scalar_column(name, values)
    if array.dtype != bool:
        refuse_rows(name, array, lambda rows: (rows != 0) & (rows != 1), "which is not a flag. Use True or False.")
    return array.astype(bool, copy=False)


def label_column(name: str, values: Any) -> np.ndarray:
    labels = np.ravel(values)
    return labels.astype(str) if labels.dtype == object else labels


def mask_column(name: str, values: Any) -> np.ndarray:
    array = as_column(name, values)
    refuse_rows(name, array, lambda rows: (rows != 0) & (rows != 1), "which is not a mask. Use True and False.")
    return array.astype(bool, copy=False).reshape(len(array), -1)


def check_masks(
    masks: np.ndarray | None, next_masks: np.ndarray | None, actions: np.ndarray, space: spaces.Space | None
) -> None:
    if next_masks is not None and (masks is None or masks.shape != next_masks.shape):
        raise ValueError("next_action_masks has no action_masks of the same shape, so it cannot be used. Give both.")
    if masks is None:
        return
    space = space or spaces.Discrete(masks.shape[1])
    if isinstance(space, spaces.Box) or masks.shape[1] != choices(space)[0].sum():
        raise ValueError(
            f"The rows of action_masks have {masks.shape[1]} flags, which do not fit {space}. Give one for each value "
            "of each component of a discrete action space."
        )
    sizes, starts = choices(space)
    places = check_column("actions", actions, space).reshape(len(masks), -1).astype(np.int64) - starts
    if not (allowed := np.take_along_axis(masks, places + sizes.cumsum() - sizes, 1).all(axis=1)).all():
        raise ValueError(
            f"The action {actions[allowed.argmin()]} at row {allowed.argmin()} is one that its mask forbids, so the "
            "masks do not belong to these rows. Give each row the mask of its own observation, with True for allowed."
        )


def check_column(name: str, column: Batch, space: spaces.Space, finite: bool = True) -> Batch:
    """
    The column with rows of the space's shape. Box observations may leave their bounds, as many environments' do.

    :param finite: False skips the search for NaN in a column that has had it.
    """
    if isinstance(space, spaces.Dict) != isinstance(column, dict) or (
        isinstance(space, spaces.Dict) and set(space.spaces) != set(column)
    ):
        raise ValueError(f"{name} does not have the keys of {space}. Pass the data that belongs to that space.")
    if isinstance(space, spaces.Dict):
        return {key: check_column(f"{name}[{key!r}]", column[key], part, finite) for key, part in space.items()}
    shape = space.shape or ()
    if len(column) == 0:
        raise ValueError(f"{name} is empty. Give at least one.")
    if column.ndim == 4:
        column = maybe_transpose(column, space)
    if column.shape[1:] != shape and not column[0].size == np.prod(shape) == 1:
        raise ValueError(f"The rows of {name} have shape {column.shape[1:]}, but {space} needs {shape}.")
    column = column.reshape(len(column), *shape)
    if finite:
        check_finite(name, column)
    low, high = bounds(space)
    problem = f"which is outside {space}. Log it as the environment had it, after any clipping."
    if not isinstance(space, spaces.Box):
        refuse_rows(name, column, lambda rows: (rows < low) | (rows > high) | (rows != rows.round()), problem)
    elif name == "actions":
        slack = 1e-6 * np.maximum(np.abs(low), np.abs(high))
        refuse_rows(name, column, lambda rows: (rows < low - slack) | (rows > high + slack), problem)
    return column


def observation_space_of(column: Batch) -> spaces.Space:
    if isinstance(column, dict):
        return spaces.Dict({key: observation_space_of(part) for key, part in column.items()})
    if column.dtype == np.uint8 and column.ndim == 4:
        return spaces.Box(0, 255, column.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, column.shape[1:] or (1,), np.float32)


def action_space_of(column: np.ndarray) -> spaces.Space:
    """Whole numbers are taken for Discrete actions. The bounds of continuous ones cannot be told from a sample."""
    if column.dtype.kind in "biu" and column.size == len(column):
        start = min(int(column.min()), 0)
        return spaces.Discrete(int(column.max()) - start + 1, start=start)
    raise ValueError(
        "The log has no action_space, and its actions are not integers, so their range is unknown. "
        "Pass action_space to Transitions, or env to the model."
    )


class Column(NamedTuple):
    """
    :param kind: ``"number"``, ``"whole"`` and ``"flag"`` take one entry of an observation, and ``"labels"`` one for
        each label, of which the row's is 1.
    :param spellings: For each label, or for a flag's False and True, the ways the table wrote it, commonest first.
    :param dtype: The name of the type that the table gave the column, if it is known.
    :param cells: The table's own cell for each label; or for each of ``numbers``, if those were stored as text.
    :param categories: All those of a Categorical, in its order, and ``ordered`` its flag.
    """

    name: str | int
    kind: str
    spellings: list[list[Label]]
    dtype: str | None = None
    cells: list[Any] | None = None
    numbers: list[float] | None = None
    categories: list[Any] | None = None
    ordered: bool = False

    @property
    def entry_names(self) -> list[str]:
        if self.kind == "labels":
            return [f"{self.name} == {ways[0]!r}" for ways in self.spellings]
        return [str(self.name)]


class Layout(NamedTuple):
    """
    :param observations: With none, as in an A/B test, an observation is a single 0.
    :param action_labels: What each Discrete action stands for; empty if the actions are amounts.
    :param action_type: ``"label"`` or ``"amount"``, if the user said which.
    """

    observations: list[Column]
    action_names: list[str | int]
    action_labels: list[Label]
    action_type: str | None = None

    @property
    def entry_names(self) -> list[str]:
        return [name for column in self.observations for name in column.entry_names]

    @property
    def ends(self) -> list[int]:
        """Where each column's entries end in an observation."""
        return list(accumulate(len(column.entry_names) for column in self.observations))

    @property
    def lists_numbers(self) -> bool:
        return bool(self.action_labels) and all(type(label) in (int, float) for label in self.action_labels)

    def numbers_in(self, space: spaces.Space) -> np.ndarray | None:
        """The action of ``space`` that each code stands for, or ``None`` if the codes are its actions themselves."""
        numbers = np.array(self.action_labels)
        if isinstance(space, spaces.Box) and self.action_labels and (self.action_type or not self.lists_numbers):
            raise ValueError(
                f"The table's actions are the labels {self.action_labels[:20]}, so they are no amounts in {space}. "
                f"Use Discrete({len(numbers)}), whose actions count through them."
            )
        if not self.lists_numbers or space == spaces.Discrete(len(numbers)):
            return None
        return numbers
