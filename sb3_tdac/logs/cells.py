"""One column of a table, as people type and export them, read as numbers, flags or labels."""

import re
import unicodedata
from collections import Counter
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from sb3_tdac.core.errors import warn
from sb3_tdac.logs.layout import Label

MOST_LABELS = 256
MANY_AMOUNTS = 20  # Fewer distinct cells such as "10%" or "2 years" serve well as labels.
FLAGS = dict.fromkeys(["1", "true", "yes", "t", "y"], True) | dict.fromkeys(["0", "false", "no", "f", "n"], False)
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)")
_WRITTEN_NUMBER = re.compile(r"[(+-]?[$€£¥]? ?[+-]?\d+([., ']\d+)*[-)]?")
_AMOUNT = re.compile(r"[(+-]?([$€£¥]|usd|eur|gbp)? ?[+-]?\d+([., ']\d+)*[-)]? ?[^\d\s]{0,8}")


def key_of(cell: Any) -> str:
    """What two cells share if they mean the same: case, spacing and the way a number is stored do not count."""
    if isinstance(cell, Real | np.bool_):
        return str(int(cell)) if float(cell).is_integer() else f"{cell:.7g}"  # type: ignore[arg-type]
    text = " ".join(unicodedata.normalize("NFKC", str(cell)).replace("−", "-").casefold().split())
    return re.sub(r"(?<=\d)\.0+$|(?<=\w)\.$", "", text)


def _exact_key(cell: Any) -> str:
    return repr(float(cell)) if isinstance(cell, Real) and not float(cell).is_integer() else key_of(cell)


def plain(cell: Any) -> Label:
    """A cell as JSON can hold it."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return cell if isinstance(cell, bool | int | float) else " ".join(str(cell).split())


class Cells:
    """
    A column, as its distinct ``values`` and each row's place among them, which is -1 where the cell is empty.

    :param name: What the caller calls the column.
    """

    def __init__(self, name: str | int, series: pd.Series) -> None:
        self.name = name
        self.series = series
        self.is_numeric = pd.api.types.is_numeric_dtype(series.dtype)
        self.is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
        try:
            codes, self.values = pd.factorize(series, sort=self.is_categorical)
        except TypeError:
            nested = ~series.map(pd.api.types.is_scalar).to_numpy(bool)
            self.refuse(nested, "which is more than one value. Give each of them a column.")
        if not self.is_numeric:
            filled = np.array([bool(str(value).strip()) for value in self.values], bool)
            codes = np.append(np.where(filled, filled.cumsum() - 1, -1), -1)[codes]
            self.values = self.values[filled]
        self.codes = codes
        self.missing = codes < 0

    @cached_property
    def keys(self) -> list[str]:
        return [key_of(value) for value in self.values]

    def spread(self, by_value: Any, missing: Any) -> np.ndarray:
        """From something for each distinct value to the same for each row."""
        return np.append(np.asarray(by_value, type(missing)), missing)[self.codes]

    def cell(self, row: int) -> str:
        return "empty" if self.missing[row] else repr(plain(self.series.iloc[row]))

    def refuse(self, rows: np.ndarray, problem: str) -> NoReturn:
        """:param rows: Marks the rows that are wrong. The first is named by its label in the table's index."""
        first = int(rows.argmax())
        n_more = int(rows.sum()) - 1
        cell = self.series.iloc[first]
        shown = "empty" if pd.isna(cell) is True or not str(cell).strip() else repr(plain(cell))
        more = f" (and is like that in {n_more:,} more)" if n_more else ""
        raise ValueError(f"Column {self.name!r} is {shown} at row {self.series.index[first]}{more}, {problem}")

    def require(self, rows: np.ndarray | bool = True) -> None:
        if (absent := self.missing & rows).any():
            self.refuse(
                absent,
                "so the step is not known. Fill in the missing value, or drop the row and pass gaps='skip'. "
                "If the file has a label such as 'None' or 'NA' there, pass keep_default_na=False to read_csv.",
            )

    def numbers(self) -> np.ndarray:
        """NaN where a cell is empty."""
        if self.is_numeric:
            numbers = self.spread(self.values, np.nan)
        else:
            if (wrong := self.spread([not _NUMBER.fullmatch(key) for key in self.keys], False)).any():
                self.refuse(
                    wrong,
                    "which is not a plain number. Correct it, remove units, or pass decimal= and thousands= to "
                    "read_csv. If the column holds labels, say so with .astype('category').",
                )
            pairs = zip(self.values, self.keys, strict=True)
            numbers = self.spread([float(key if isinstance(value, str) else value) for value, key in pairs], np.nan)
        if np.isinf(numbers).any():
            self.refuse(np.isinf(numbers), "and infinity would spoil every value. Correct it.")
        return numbers

    def flags(self) -> np.ndarray:
        """False where a cell is empty."""
        if (wrong := self.spread([key not in FLAGS for key in self.keys], False)).any():
            self.refuse(wrong, "which is neither yes nor no. Use True and False, yes and no, or 1 and 0.")
        return self.spread([FLAGS[key] for key in self.keys], False)

    @cached_property
    def kind(self) -> str:
        """``"flag"``, ``"number"`` or ``"labels"``. Numbers with a few typing errors are numbers, and get an error."""
        if pd.api.types.is_bool_dtype(self.series.dtype):
            return "flag"
        if self.is_numeric:
            return "number"
        if self.series.dtype.kind in "mM":
            self.refuse(~self.missing, "which is a time. Make a number of it, such as the days since joining.")
        if {FLAGS.get(key) for key in self.keys} == {True, False}:
            return "flag"
        written = self.spread([bool(_NUMBER.fullmatch(key) or _WRITTEN_NUMBER.fullmatch(key)) for key in self.keys], 0)
        n_amounts = sum(bool(_AMOUNT.fullmatch(key)) for key in self.keys)
        numeric = 2 * written.sum() > (~self.missing).sum() or n_amounts > max(MANY_AMOUNTS, len(self.keys) / 2)
        return "number" if numeric and not self.is_categorical else "labels"

    def groups(self, keys: list[Any], order: list[Any]) -> tuple[np.ndarray, list[list[Label]]]:
        """Each row's place in ``order`` by its value's key, and the spellings of each key, commonest first."""
        places = {key: place for place, key in enumerate(order)}
        counts = np.bincount(self.codes + 1)[1:]
        ways: list[Counter] = [Counter() for _ in order]
        for value, key, count in zip(self.values, keys, counts, strict=True):
            ways[places[key]][plain(value)] += count
        spellings = [sorted(seen, key=lambda way, seen=seen: (-seen[way], str(way))) for seen in ways]  # type: ignore[misc]
        return self.spread([places[key] for key in keys], -1), spellings

    def ids(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's id, numbered in an order that does not depend on the rows', and the label of each."""
        self.require()
        keys = [_exact_key(value) for value in self.values]
        numbers, spellings = self.groups(keys, sorted(set(keys), key=lambda key: (len(key), key)))
        if len(spellings) < len(keys):
            key, count = Counter(keys).most_common(1)[0]
            ways = [value for value, own in zip(self.values, keys, strict=True) if own == key]
            warn(
                f"Column {self.name!r} has ids that differ only in case, spacing or type, such as {ways[0]!r} and "
                f"{ways[count - 1]!r}, and they count as one. If they are different, number them with pd.factorize. "
                "If not, spell them alike.",
                "spelling",
            )
        ids = np.array([ways[0] for ways in spellings])
        return numbers, ids.astype(str) if ids.dtype == object else ids

    def labels(self, most: int = MOST_LABELS) -> tuple[np.ndarray, list[list[Label]]]:
        """As :meth:`groups`, in the order of a Categorical's categories, or else of the alphabet; no before yes."""
        if self.kind == "flag":
            codes, spellings = self.groups([FLAGS[key] for key in self.keys], [False, True])
            return codes, [ways or [bool(place)] for place, ways in enumerate(spellings)]
        order = list(dict.fromkeys(self.keys)) if self.is_categorical else sorted(set(self.keys))
        if len(order) > most:
            raise ValueError(
                f"Column {self.name!r} has {len(order):,} different labels, such as {plain(self.values[0])!r}, but the "
                f"limit is {most:,}. Group the rare ones, or leave out a column that only identifies a row."
            )
        return self.groups(self.keys, order)
