"""A table's columns, as people type and export them: to the numbers of an observation, and back."""

import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from sb3_tdac.core.errors import warn
from sb3_tdac.logs.columns import Column, Label, Layout

MOST_LABELS = 256
MANY_AMOUNTS = 20  # Fewer distinct cells such as "10%" or "2 years" serve well as labels.
FLAGS = dict.fromkeys(["1", "true", "yes", "t", "y"], True) | dict.fromkeys(["0", "false", "no", "f", "n"], False)
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)")
_WRITTEN_NUMBER = re.compile(r"[(+-]?[$€£¥]? ?[+-]?\d+([., ']\d+)*[-)]?")
_AMOUNT = re.compile(r"[(+-]?([$€£¥]|usd|eur|gbp)? ?[+-]?\d+([., ']\d+)*[-)]? ?[^\d\s]{0,8}")
MOST_CODES = 10_000  # different numbers in a column of text, for the text to be kept too
# For each type, the arguments that make a cell again, and what to call with them. A Timestamp is also a date.
_TYPES: dict[str, tuple[type, Callable[[Any], list], Callable[..., Any]]] = {
    "interval": (pd.Interval, lambda cell: [cell.left, cell.right, cell.closed], pd.Interval),
    "timestamp": (pd.Timestamp, lambda cell: [cell.isoformat()], pd.Timestamp),
    "timedelta": (pd.Timedelta, lambda cell: [cell.isoformat()], pd.Timedelta),
    "period": (pd.Period, lambda cell: [str(cell), cell.freqstr], pd.Period),
    "date": (datetime.date, lambda cell: [cell.year, cell.month, cell.day], datetime.date),
    "decimal": (Decimal, lambda cell: [str(cell)], Decimal),
}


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


def _without_arrow(series: pd.Series) -> pd.Series:
    """pandas cannot make these two of Arrow's types again from their names."""
    values = series.array.__arrow_array__().to_pandas()
    return values.set_axis(series.index)


class Cells:
    """
    A column, as its distinct ``values`` and each row's place among them, which is -1 where the cell is empty.

    :param name: What the caller calls the column.
    """

    def __init__(self, name: str | int, series: pd.Series) -> None:
        if isinstance(series.dtype, pd.ArrowDtype) and str(series.dtype).startswith(("dictionary", "decimal")):
            series = _without_arrow(series)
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


def read_column(cells: Cells) -> tuple[Column, np.ndarray]:
    """What the column is, and each row's entry: its number, or its place among the labels."""
    cells.require()
    dtype = cells.series.dtype
    own = Column(cells.name, cells.kind, [], str(dtype))
    if cells.is_categorical:
        own = own._replace(categories=list(dtype.categories), ordered=bool(dtype.ordered))
    if cells.kind != "number":
        entries, spellings = cells.labels()
        commonest = commonest_cells(cells, entries)
        originals = [commonest.get(place, ways[0]) for place, ways in enumerate(spellings)]
        return own._replace(spellings=spellings, cells=originals), entries
    numbers = cells.numbers()
    if cells.is_numeric and len(cells.values) > len(np.unique(np.asarray(cells.values, float))):
        warn(
            f"Column {cells.name!r} has numbers with over 15 digits, which are rounded, so some become equal. If they "
            "are labels, say so with .astype('category'). If not, subtract the smallest.",
            "rounded",
        )
    if not cells.is_numeric and len(cells.values) <= MOST_CODES:
        commonest = commonest_cells(cells, numbers)
        own = own._replace(numbers=list(commonest), cells=list(commonest.values()))
    whole = (numbers == numbers.round()).all() and np.abs(numbers).max() < 2**53
    return own._replace(kind="whole" if whole else "number"), numbers


def commonest_cells(cells: Cells, entries: np.ndarray) -> dict:
    """The cell that stands most often for each entry, in the entries' order."""
    codes, firsts, counts = np.unique(cells.codes, return_index=True, return_counts=True)
    firsts = firsts[codes >= 0]
    counts = counts[codes >= 0]
    values = list(cells.values)
    return {entries[firsts[code]].item(): values[code] for code in np.lexsort((counts, entries[firsts]))}


def as_observations(columns: list[Column], entries: list[np.ndarray], n_rows: int) -> np.ndarray:
    """Labels become one-hot."""
    widths = [len(column.entry_names) for column in columns]
    observations = np.zeros((n_rows, max(sum(widths), 1)))
    for column, own, first in zip(columns, entries, np.cumsum(widths, dtype=int) - widths, strict=True):
        if column.kind == "labels":
            observations[np.arange(n_rows), first + own] = 1
        else:
            observations[:, first] = own
    return observations


def entries_of(layout: Layout, observations: np.ndarray) -> list[np.ndarray]:
    """The inverse of :func:`as_observations`."""
    parts = np.split(observations, layout.ends, axis=1)
    return [
        part.argmax(axis=1) if column.kind == "labels" else part[:, 0]
        for column, part in zip(layout.observations, parts, strict=False)
    ]


def own_series(column: Column, entries: np.ndarray) -> pd.Series:
    """With the table's own type and values. Numbers that were text are text again, if each has its own."""
    if column.cells is not None and column.numbers is None:
        values = pd.Series(column.cells, dtype=object)
        if column.categories is not None:
            return values.astype(pd.CategoricalDtype(column.categories, column.ordered)).take(_places(entries))
        return values.astype(column.dtype).take(_places(entries))
    if column.numbers is not None and (places := pd.Index(column.numbers).get_indexer(entries)).min() >= 0:
        return pd.Series(column.cells, dtype=column.dtype).take(places)
    if column.dtype is not None and pd.api.types.is_numeric_dtype(column.dtype):
        return pd.Series(entries.round() if pd.api.types.is_integer_dtype(column.dtype) else entries).astype(
            column.dtype
        )
    return plain_series(column, entries)


def plain_series(column: Column, entries: np.ndarray) -> pd.Series:
    """As int64, float64, or each label's commonest spelling."""
    if column.spellings:
        return pd.Series([ways[0] for ways in column.spellings]).take(_places(entries))
    return pd.Series(_places(entries) if column.kind == "whole" else entries)


def _places(entries: np.ndarray) -> np.ndarray:
    return entries.round().astype(np.int64)


def frame_from(layout: Layout, series: list[pd.Series], n_rows: int) -> pd.DataFrame:
    named = zip(layout.observations, series, strict=True)
    return pd.DataFrame({column.name: own.reset_index(drop=True) for column, own in named}, pd.RangeIndex(n_rows))


def to_frame(layout: Layout, observations: np.ndarray) -> pd.DataFrame:
    """Observations as the table's own columns. Numbers that it stored as text are numbers."""
    entries = zip(layout.observations, entries_of(layout, observations), strict=True)
    series = [(plain_series if column.numbers else own_series)(column, own) for column, own in entries]
    return frame_from(layout, series, len(observations))


def from_frame(layout: Layout, frame: pd.DataFrame) -> np.ndarray:
    """The observations of rows like the table's. A label that it never had gets an error."""
    entries = []
    for column in layout.observations:
        cells = Cells(column.name, find_series(frame, column.name))
        cells.require()
        entries.append(_label_places(column, cells) if column.spellings else cells.numbers())
    return as_observations(layout.observations, entries, len(frame))


def _label_places(column: Column, cells: Cells) -> np.ndarray:
    known = {key_of(way): place for place, ways in enumerate(column.spellings) for way in ways}
    known |= {key: int(flag) for key, flag in FLAGS.items()} if column.kind == "flag" else {}
    if ((places := cells.spread([known.get(key, -1) for key in cells.keys], -1)) < 0).any():
        labels = [ways[0] for ways in column.spellings]
        cells.refuse(places < 0, f"which the log never shows, so nothing is known of it. Use one of {labels[:20]}.")
    return places


def find_series(table: pd.DataFrame, name: str | int) -> pd.Series:
    """A name matches whatever its case and spacing, and may be that of a level of the index."""
    titles = list(table.columns)
    places = [place for place, title in enumerate(titles) if title == name]
    if not places and name in table.index.names:
        return pd.Series(table.index.get_level_values(name), table.index)
    places = places or [place for place, title in enumerate(titles) if loose_name(title) == loose_name(name)]
    if len(places) > 1:
        raise ValueError(f"The table has {len(places)} columns called {name!r}, so the name is unclear. Keep one.")
    if not places:
        misread = len(titles) < 3 or sum(str(title).startswith("Unnamed") for title in titles) > len(titles) / 2
        fix = "The file seems to be misread: pass sep= or skiprows= to read_csv." if misread else "Use one of those."
        raise ValueError(f"The table has no column {name!r}. It has {', '.join(map(repr, titles[:40]))}. {fix}")
    return table.iloc[:, places[0]]


def loose_name(title: object) -> str:
    return key_of(str(title).replace("_", " "))


def describe_layout(layout: Layout) -> dict[str, Any]:
    """As JSON, with the types of the table's own cells."""
    return layout._asdict() | {"observations": [_describe_column(column) for column in layout.observations]}


def _describe_column(column: Column) -> dict[str, Any]:
    def describe(cell: Any) -> Any:
        if isinstance(cell, np.generic):
            cell = cell.item()
        if type(cell) in (bool, int, float, str):
            return cell
        for tag, (kind, arguments, _) in _TYPES.items():
            if isinstance(cell, kind):
                return {tag: list(map(describe, arguments(cell)))}
        unknown.add(type(cell).__name__)
        return str(cell)

    unknown: set[str] = set()
    described = _map_cells(describe, column._asdict())
    if unknown:
        warn(
            f"Column {column.name!r} holds {', '.join(sorted(unknown))} objects, which are saved as text, so a policy "
            "will get text from the loaded log. Convert the column to text or numbers first.",
            "cell_type",
        )
    return described


def rebuild_layout(description: dict[str, Any]) -> Layout:
    columns = [Column(**_map_cells(_rebuild_cell, column)) for column in description["observations"]]
    fields: dict[str, Any] = description | {"observations": columns}
    return Layout(**fields)


def _rebuild_cell(cell: Any) -> Any:
    if not isinstance(cell, dict):
        return cell
    ((tag, arguments),) = cell.items()
    return _TYPES[tag][2](*map(_rebuild_cell, arguments))


def _map_cells(change: Callable[[Any], Any], column: dict[str, Any]) -> dict[str, Any]:
    return column | {field: list(map(change, column[field])) for field in ("cells", "categories") if column.get(field)}
