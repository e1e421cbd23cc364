"""
The form in which a user's function gets each column.

It gets the table's own. But ``plan == "premium"`` is silently false of ``"Premium"``, and ``code == "03"`` of the
number 3. So a column is tried in other forms if the function fails on it or ignores it, or if the table itself spells
it in several ways.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sb3_tdac.logs.frames import entries_of, frame_from, own_series, plain_series
from sb3_tdac.logs.layout import Column, Layout

TRIAL_ROWS = 1000
ROWS_PER_LABEL = 5  # are in the trial, however rare the label is

Form = Callable[[np.ndarray], pd.Series]  # from a column's entries to its cells


class Spelling:
    """:param ask: From a DataFrame to the function's answers."""

    def __init__(self, ask: Callable[[pd.DataFrame], Any], layout: Layout, observations: np.ndarray) -> None:
        self._ask, self._layout, self._n_rows = ask, layout, len(observations)
        self._entries, forms = entries_of(layout, observations), [_forms(column) for column in layout.observations]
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
        present, untidy = self._chosen[place], any(len(ways) > 1 for ways in self._layout.observations[place].spellings)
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
    own, plain = partial(own_series, column), partial(plain_series, column)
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
