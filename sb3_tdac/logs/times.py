"""A table's time column, as numbers that put its rows in order."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sb3_tdac.logs.cells import Cells

_ISO_WEEK = r"^(\d{4})-?W(\d\d)$"
_FIX = "Convert the column with pd.to_datetime(..., format=...), or number the steps."


def read_times(cells: Cells) -> np.ndarray:
    cells.require()
    values = pd.Index(cells.values.tolist()) if cells.is_categorical else cells.values
    if isinstance(values, pd.PeriodIndex | pd.DatetimeIndex | pd.TimedeltaIndex):
        return cells.spread(values.asi8 - values.asi8.min(), np.nan)
    numbers = pd.to_numeric(pd.Series(cells.keys if not cells.is_numeric else values), errors="coerce")
    if numbers.notna().mean() <= 0.5:
        return cells.spread(_dates(cells, pd.Series([str(value).strip() for value in values])), np.nan)
    if numbers.between(1900_01_01, 2100_01_01).all():
        days = _seconds(numbers.astype(np.int64).astype(str), "%Y%m%d")
        if not np.isnan(days).any():
            return cells.spread(days, np.nan)
    return cells.numbers()


def _seconds(texts: pd.Series, form: str) -> np.ndarray:
    """NaN for a text that does not have the form."""
    times = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    return (times - times.min()).dt.total_seconds().to_numpy() if times.notna().any() else np.full(len(texts), np.nan)


def _readings(texts: pd.Series) -> Iterator[np.ndarray]:
    """A date that begins with its year has its month next. Any other may have its day or its month first."""
    if texts.str.match(_ISO_WEEK).mean() > 0.5:
        yield _seconds(texts + "-1", "%G-W%V-%u" if "-" in texts[0] else "%GW%V-%u")
    elif texts.str.match(r"\d{4}\D").mean() > 0.5:
        yield _seconds(texts, "ISO8601")
    else:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that `dayfirst` did not fit
            forms = {guess_datetime_format(text, dayfirst=first) for text in texts[:20] for first in (False, True)}
        forms = {form for form in forms if form} | {"%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y"}
        yield from (_seconds(texts, form) for form in sorted(forms))


def _dates(cells: Cells, texts: pd.Series) -> np.ndarray:
    readings = list(_readings(texts))
    if not (whole := [seconds for seconds in readings if not np.isnan(seconds).any()]):
        unread = min(map(np.isnan, readings), key=np.sum)
        cells.refuse(cells.spread(unread, False), f"which is neither a number nor a date like the others. {_FIX}")
    ranks = [seconds.argsort(kind="stable").argsort() for seconds in whole]
    if (moved := np.ptp(ranks, axis=0) > 0).any():
        cells.refuse(
            cells.spread(moved, False),
            f"where either the day or the month may come first, so the order of the rows is not known. {_FIX}",
        )
    # The first of each month reads as twelve days in January too, but then a year's end is a leap.
    return min(whole, key=lambda seconds: _unevenness(np.diff(np.unique(seconds))))


def _unevenness(steps: np.ndarray) -> float:
    return float(steps.max() / steps.min()) if len(steps) else 1.0
