"""From a table's columns to the numbers of an observation, and back; and their types, as a file keeps them."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from sb3_tdac.core.errors import warn
from sb3_tdac.logs.cells import FLAGS, Cells, key_of
from sb3_tdac.logs.layout import Column, Layout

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


def read_column(cells: Cells) -> tuple[Column, np.ndarray]:
    """What the column is, and each row's entry: its number, or its place among the labels."""
    cells.require()
    dtype = cells.series.dtype
    own = Column(cells.name, cells.kind, [], str(dtype))
    if cells.is_categorical:
        own = own._replace(categories=list(dtype.categories), ordered=bool(dtype.ordered))
    if cells.kind != "number":
        entries, spellings = cells.labels()
        commonest = _commonest(cells, entries)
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
        commonest = _commonest(cells, numbers)
        own = own._replace(numbers=list(commonest), cells=list(commonest.values()))
    whole = (numbers == numbers.round()).all() and np.abs(numbers).max() < 2**53
    return own._replace(kind="whole" if whole else "number"), numbers


def _commonest(cells: Cells, entries: np.ndarray) -> dict:
    """The cell that stands most often for each entry, in the entries' order."""
    _, firsts, counts = np.unique(cells.codes, return_index=True, return_counts=True)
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
    return Layout(**description | {"observations": columns})


def _rebuild_cell(cell: Any) -> Any:
    if not isinstance(cell, dict):
        return cell
    ((tag, arguments),) = cell.items()
    return _TYPES[tag][2](*map(_rebuild_cell, arguments))


def _map_cells(change: Callable[[Any], Any], column: dict[str, Any]) -> dict[str, Any]:
    return column | {field: list(map(change, column[field])) for field in ("cells", "categories") if column.get(field)}
