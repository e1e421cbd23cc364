"""A table's cells as JSON, with their types."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from sb3_tdac.core.errors import warn

# For each type, the arguments that make a cell again, and what to call with them. A Timestamp is also a date.
_TYPES: dict[str, tuple[type, Callable[[Any], list], Callable[..., Any]]] = {
    "interval": (pd.Interval, lambda cell: [cell.left, cell.right, cell.closed], pd.Interval),
    "timestamp": (pd.Timestamp, lambda cell: [cell.isoformat()], pd.Timestamp),
    "timedelta": (pd.Timedelta, lambda cell: [cell.isoformat()], pd.Timedelta),
    "period": (pd.Period, lambda cell: [str(cell), cell.freqstr], pd.Period),
    "date": (datetime.date, lambda cell: [cell.year, cell.month, cell.day], datetime.date),
    "decimal": (Decimal, lambda cell: [str(cell)], Decimal),
}


def describe_cells(name: str | int, cells: list[Any] | None) -> list[Any] | None:
    def describe(cell: Any) -> Any:
        cell = cell.item() if isinstance(cell, np.generic) else cell
        if type(cell) in (bool, int, float, str):
            return cell
        for tag, (kind, arguments, _) in _TYPES.items():
            if isinstance(cell, kind):
                return {tag: list(map(describe, arguments(cell)))}
        unknown.add(type(cell).__name__)
        return str(cell)

    unknown: set[str] = set()
    described = None if cells is None else list(map(describe, cells))
    if unknown:
        warn(
            f"Column {name!r} holds {', '.join(sorted(unknown))} objects, which are saved as text, so a policy will "
            "get text from the loaded log. Convert the column to text or numbers first.",
            "cell_type",
        )
    return described


def rebuild_cells(described: list[Any] | None) -> Any:
    def rebuild(cell: Any) -> Any:
        if not isinstance(cell, dict):
            return cell
        ((tag, arguments),) = cell.items()
        return _TYPES[tag][2](*map(rebuild, arguments))

    return None if described is None else list(map(rebuild, described))
