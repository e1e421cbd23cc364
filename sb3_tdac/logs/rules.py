"""Policies that are written as functions of a table's own columns and labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from sb3_tdac.logs.cells import Cells
from sb3_tdac.logs.layout import Label, Layout
from sb3_tdac.logs.spellings import Spelling
from sb3_tdac.logs.table_actions import place_labels
from sb3_tdac.sb3.evaluations import parameters_of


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
