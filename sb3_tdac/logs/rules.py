"""Policies that are written as functions of a table's own columns and labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sb3_tdac.logs.columns import Column, Label, Layout
from sb3_tdac.logs.frames import Cells, entries_of, frame_from, own_series, plain_series
from sb3_tdac.logs.table import place_labels
from sb3_tdac.sb3.boundary import parameters_of

TRIAL_ROWS = 1000
ROWS_PER_LABEL = 5  # are in the trial, however rare the label is

Form = Callable[[np.ndarray], pd.Series]  # from a column's entries to its cells


class Rule:
    """Asks a function what it does at some observations."""

    def __init__(self, function: Callable[[pd.DataFrame], Any], layout: Layout, observations: np.ndarray) -> None:
        for name in ("env", "action_masks"):
            if (parameter := parameters_of(function).get(name)) and parameter.default is parameter.empty:
                raise ValueError(
                    f"The rule asks for {name}, but for a table it gets only a DataFrame of the observation columns. "
                    "Leave that parameter out. If it returns probabilities, the table's masks are applied to them."
                )
        self._function = function
        self._layout = layout
        self._spelling = Spelling(self._ask, layout, observations)

    def _ask(self, frame: pd.DataFrame) -> pd.Series | pd.DataFrame:
        """The answers in the order of the rows, even if the function sorted them."""
        n_rows = len(frame)
        answer = self._function(frame)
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
        frame = self._spelling.frame()
        try:
            answer = self._ask(frame.copy())
        except (KeyError, AttributeError, TypeError) as error:
            error.add_note(f"The function gets a DataFrame of many rows, with the columns {list(frame.columns)}.")
            raise
        if (absent := pd.DataFrame(answer).isna().any(axis=1).to_numpy()).any():
            row = frame.iloc[absent.argmax()].to_dict()
            raise ValueError(f"The function's answer is missing (NaN) for {row}. Make it cover every case.")
        names = self._layout.action_names
        return answer[names[0]] if isinstance(answer, pd.DataFrame) and list(answer) == names[:1] == names else answer

    def amounts(self) -> np.ndarray:
        """``[row, component]``, for a table whose actions are amounts."""
        answer = pd.DataFrame(self._answer())
        names = self._layout.action_names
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


class Spelling:
    """:param ask: From a DataFrame to the function's answers."""

    def __init__(self, ask: Callable[[pd.DataFrame], Any], layout: Layout, observations: np.ndarray) -> None:
        self._ask = ask
        self._layout = layout
        self._n_rows = len(observations)
        self._entries = entries_of(layout, observations)
        forms = [_forms(column) for column in layout.observations]
        self._chosen = [own[0] for own in forms]
        self._trial = self._trial_rows()
        if any(len(own) > 1 for own in forms) and self._try(self._chosen) is None:
            self._chosen = self._working_forms(forms)
        unsure = [place for place, column in enumerate(layout.observations) if column.spellings or column.numbers]
        # Twice, since a function may respond to one column only once another is spelt its way.
        for place in unsure + unsure[:-1]:
            self._chosen[place] = self._best_form(place, forms[place])

    def frame(self) -> pd.DataFrame:
        series = [form(entries) for form, entries in zip(self._chosen, self._entries, strict=True)]
        return frame_from(self._layout, series, self._n_rows)

    def _trial_rows(self) -> np.ndarray:
        shuffled = np.random.default_rng(0).permutation(self._n_rows)
        rows = [shuffled[:TRIAL_ROWS]]
        for column, entries in zip(self._layout.observations, self._entries, strict=True):
            if column.spellings or column.numbers:
                rows.append(pd.Series(shuffled).groupby(entries[shuffled]).head(ROWS_PER_LABEL).to_numpy())
        return np.unique(np.concatenate(rows))

    def _working_forms(self, forms: list[list[Form]]) -> list[Form]:
        """All columns plain, or all as text, or one in another form. If none works, the real call raises the error."""
        options: list[list[Form]] = [[own[-1] for own in forms]]
        options += [[partial(own_series, column) for column in self._layout.observations]]
        options += [self._with(place, form) for place, own in enumerate(forms) for form in own[1:]]
        return next((option for option in options if self._try(option) is not None), self._chosen)

    def _with(self, place: int, form: Form) -> list[Form]:
        return [*self._chosen[:place], form, *self._chosen[place + 1 :]]

    def _best_form(self, place: int, forms: list[Form]) -> Form:
        """That in which the most answers change when each of the column's values is swapped for another."""
        present = self._chosen[place]
        untidy = any(len(ways) > 1 for ways in self._layout.observations[place].spellings)
        if len(forms) == 1 or (not untidy and self._count_changes(place, present) > 0):
            return present
        return max([present, *forms], key=partial(self._count_changes, place))

    def _count_changes(self, place: int, form: Form) -> int:
        distinct, codes = np.unique(self._entries[place][self._trial], return_inverse=True)
        answer = self._try(self._with(place, form))
        swapped = self._try(self._with(place, lambda _: form(np.roll(distinct, 1)[codes])))
        if answer is None or swapped is None or answer.shape != swapped.shape:
            return -1 if answer is None else 0
        return int((answer != swapped).any(axis=1).sum())

    def _try(self, forms: list[Form]) -> np.ndarray | None:
        try:
            series = [form(entries[self._trial]) for form, entries in zip(forms, self._entries, strict=True)]
            answer = pd.DataFrame(self._ask(frame_from(self._layout, series, len(self._trial))))
        except Exception:  # It does not know this form.
            return None
        return None if answer.isna().any(axis=None) else answer.to_numpy()


def _forms(column: Column) -> list[Form]:
    """The first is the one to give if nothing speaks against it, and the last is the plain one."""
    own = partial(own_series, column)
    plain = partial(plain_series, column)
    if column.numbers:
        return [plain, own, plain]
    if not column.spellings:
        return [own] if column.dtype == ("int64" if column.kind == "whole" else "float64") else [own, plain]
    most = min(max(map(len, column.spellings)), 4)
    styles = [[ways[min(rank, len(ways) - 1)] for ways in column.spellings] for rank in range(most)]
    if all(isinstance(label, str) for label in styles[0]):
        styles += [[change(str(label)) for label in styles[0]] for change in (str.lower, str.title, str.upper)]
    styles += [[False, True]] * (column.kind == "flag")
    others = [style for rank, style in enumerate(styles) if style not in styles[:rank]][1:]
    spelt = [partial(plain_series, column._replace(spellings=[[label] for label in style])) for style in others]
    return [own, *spelt, plain]
