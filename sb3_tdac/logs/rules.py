"""Policies that are written as functions of a table's own columns and labels."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from sb3_tdac.logs.cells import FLAGS, MOST_LABELS, Cells, key_of, plain
from sb3_tdac.logs.layout import Column, Label, Layout

TRIAL_ROWS = 1000


class Rule:
    """
    Asks a function what it does at some observations.

    A table may spell a label in several ways, and ``plan == "premium"`` is silently false of ``"Premium"``. So the
    function is first tried with each way, and then gets the one that it responds to.
    """

    def __init__(self, function: Callable[[pd.DataFrame], Any], layout: Layout, observations: np.ndarray) -> None:
        self._function, self._layout, self._n_rows = function, layout, len(observations)
        parts = np.split(observations, layout.ends[:-1], axis=1)
        self._entries = {
            column.name: part.argmax(axis=1) if column.kind == "labels" else part[:, 0]
            for column, part in zip(layout.observations, parts, strict=True)
        }
        self._spelt = {column.name: next(_styles(column)) for column in layout.observations if column.spellings}
        self._trial = np.random.default_rng(0).permutation(self._n_rows)[:TRIAL_ROWS]
        unsure = [column for column in layout.observations if len(list(_styles(column))) > 1]
        # Twice, since a rule may respond to one column only once another is spelt its way.
        for column in unsure + unsure[:-1]:
            self._spelt[column.name] = self._best_style(column)

    def _best_style(self, column: Column) -> list[Label]:
        """That under which the most answers change when each label is swapped for another; the first, in a tie."""
        styles = list(_styles(column))
        answers = [self._try(column, style) for style in styles]
        if all(np.array_equal(answers[0], answer) for answer in answers):  # type: ignore[arg-type]
            return styles[0]
        swapped = [self._try(column, style[1:] + style[:1]) for style in styles]
        return styles[int(np.argmax(list(map(_count_changes, answers, swapped))))]

    def _frame(self, rows: np.ndarray | slice, spelt: dict[Any, list[Label]]) -> pd.DataFrame:
        def cells(column: Column) -> Any:
            entries = self._entries[column.name][rows]
            entries = entries if column.kind == "number" else entries.astype(np.int64)
            return pd.Series(spelt[column.name]).array.take(entries) if column.spellings else entries

        return pd.DataFrame({column.name: cells(column) for column in self._layout.observations})

    def _try(self, column: Column, style: list[Label]) -> np.ndarray | None:
        try:
            answer = pd.DataFrame(self._ask(self._frame(self._trial, self._spelt | {column.name: style})))
        except Exception:  # It does not know this spelling. If it knows none, the real call raises the error.
            return None
        return None if answer.isna().any(axis=None) else answer.to_numpy()

    def _ask(self, frame: pd.DataFrame) -> pd.Series | pd.DataFrame:
        """The answers in the order of the rows, even if the function sorted them."""
        n_rows, answer = len(frame), self._function(frame)
        if answer is None:
            raise ValueError("The function returned None. Make it return an action for each row of its DataFrame.")
        if pd.api.types.is_scalar(answer):
            return pd.Series([answer] * n_rows)
        if isinstance(answer, dict):
            answer = pd.DataFrame(answer, None if any(map(np.ndim, answer.values())) else range(n_rows))
        elif not isinstance(answer, pd.Series | pd.DataFrame):
            answer = pd.DataFrame(np.asarray(answer))
            if answer.shape[1] > 1 and self._layout.action_labels:
                raise ValueError(
                    f"The function returned {answer.shape[1]} numbers for each row, with no labels to say which action "
                    "each is for. Return actions, or a DataFrame of probabilities whose columns are the actions."
                )
            answer = answer[0] if answer.shape[1] == 1 else answer
        if len(answer) != n_rows:
            raise ValueError(f"The function got {n_rows:,} rows but returned {len(answer):,}. Return one for each.")
        return answer.sort_index() if pd.RangeIndex(n_rows).isin(answer.index).all() else answer

    def _answer(self) -> pd.Series | pd.DataFrame:
        frame = self._frame(slice(None), self._spelt)
        try:
            answer = self._ask(frame.copy())
        except (KeyError, AttributeError, TypeError) as error:
            error.add_note(f"The function gets a DataFrame of many rows, with the columns {list(frame.columns)}.")
            raise
        if (absent := pd.DataFrame(answer).isna().any(axis=1).to_numpy()).any():
            row = frame.iloc[[absent.argmax()]].to_dict("records")[0]
            raise ValueError(f"The function's answer is missing (NaN) for {row}. Make it cover every case.")
        names = self._layout.action_names
        return answer[names[0]] if isinstance(answer, pd.DataFrame) and list(answer) == names[:1] == names else answer

    def amounts(self) -> np.ndarray:
        """``[row, component]``, for a table whose actions are amounts."""
        answer, names = pd.DataFrame(self._answer()), self._layout.action_names
        if answer.shape[1] != len(names):
            raise ValueError(f"The function returned {answer.shape[1]} columns, but an action is the amounts {names}.")
        if len(names) > 1 and not isinstance(answer.columns, pd.RangeIndex):
            if set(answer) != set(names):
                raise ValueError(f"The function returned the columns {list(answer)}. Return {names}.")
            answer = answer[names]
        return np.column_stack([Cells(name, answer.iloc[:, place]).numbers() for place, name in enumerate(names)])

    def chances(self, labels: list[Label]) -> tuple[np.ndarray, list[Label]]:
        """``[row, action]`` probabilities, and ``labels`` with any others that the function uses added."""
        answer = self._answer()
        if isinstance(answer, pd.Series):
            codes, used = pd.factorize(answer)
            places, labels = place_labels(list(used), labels)
            return np.eye(len(labels), dtype=np.float32)[places[codes]], labels
        given = answer.to_numpy(np.float64)
        if (wrong := (given < 0).any(axis=1) | ~(np.abs(given.sum(axis=1) - 1) < 1e-3)).any():
            raise ValueError(
                f"The function's probabilities for a row are {answer.iloc[wrong.argmax()].to_dict()}. "
                "Make them at least 0, with a sum of 1."
            )
        places, labels = place_labels(list(answer.columns), labels)
        return (given / given.sum(axis=1, keepdims=True) @ np.eye(len(labels))[places]).astype(np.float32), labels


def _count_changes(answer: np.ndarray | None, other: np.ndarray | None) -> int:
    if answer is None or other is None or answer.shape != other.shape:
        return -1 if answer is None else 0
    return int((answer != other).any(axis=1).sum())


def place_labels(used: list[Any], labels: list[Label]) -> tuple[np.ndarray, list[Label]]:
    """The place of each of ``used`` among ``labels``, to which those that are new are added."""
    are_flags = [FLAGS.get(key_of(label)) for label in labels[:2]] == [False, True]
    places = {key_of(label): place for place, label in enumerate(labels)}
    if are_flags and len(labels) == 2:
        places |= {key: int(flag) for key, flag in FLAGS.items()}
    new = {key_of(label): plain(label) for label in used if key_of(label) not in places}
    if len(new) > MOST_LABELS or (len(new) == len(used) > 1):
        raise ValueError(
            f"The policy takes {len(new):,} actions that the log never shows, such as {next(iter(new.values()))!r}, so "
            f"the log cannot speak for it. Make it choose among {labels[:20]}."
        )
    places |= {key: len(labels) + place for place, key in enumerate(new)}
    return np.array([places[key_of(label)] for label in used]), [*labels, *new.values()]


def _styles(column: Column) -> Iterator[list[Label]]:
    """Ways to spell all of a column's labels, with the table's commonest first."""
    most = min(max(map(len, column.spellings), default=0), 4)
    styles = [[ways[min(rank, len(ways) - 1)] for ways in column.spellings] for rank in range(most)]
    if styles and all(isinstance(label, str) for label in styles[0]):
        styles += [[change(str(label)) for label in styles[0]] for change in (str.lower, str.title, str.upper)]
    if column.kind == "flag":
        styles += [[False, True]]
    yield from (style for rank, style in enumerate(styles) if style not in styles[:rank])
