"""Which row of a table follows which, by their episodes and times, and so which rows are transitions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sb3_tdac.core.errors import warn
from sb3_tdac.logs.frames import Cells, plain
from tdac_envs.stdlib import ignoring_warnings

LONGEST_STEP = 1.5  # times the usual one, so that months and daylight saving leave no gaps
ROWS_PER_TIME = 10  # on average, for rows to be compared with those of the same time
_ISO_WEEK = r"^(\d{4})-?W(\d\d)$"
_FIX = "Convert the column with pd.to_datetime(..., format=...), or number the steps."


class TableSteps(NamedTuple):
    """
    For each transition, episode by episode.

    :param rows: Its row of the table.
    :param successors: The row with its next observation. A termination has its own.
    :param starts: Whether its row is its episode's first.
    """

    rows: np.ndarray
    successors: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    episode_ids: np.ndarray
    weights: np.ndarray
    starts: np.ndarray


def link_rows(
    contents: dict[Cells, np.ndarray],
    decided: np.ndarray,
    episode: Cells | None,
    time: Cells | None,
    terminated: Cells | None,
    one_off: bool,
    gaps: str,
) -> TableSteps:
    """
    :param contents: The other columns, as they were read.
    :param decided: Whether a row has an action. An episode's last may hold only its last observation.
    :param one_off: Whether every row is a termination, with no column to say so.
    """
    units, ids = (np.zeros(len(decided), np.int64), np.zeros(1)) if episode is None else episode.ids()
    times = np.arange(len(units)) if time is None else read_times(time)
    ended = np.full(len(units), one_off) if terminated is None else terminated.flags()
    order = np.lexsort((times, units))
    if time is not None and not (episode is None and ended.all()):  # One-off decisions may share a time.
        order = _without_repeats(order, units, times, time, contents | ({terminated: ended} if terminated else {}))
    units = units[order]
    times = times[order]
    ended = ended[order]
    goes_on = np.append(np.diff(units) == 0, False)
    if episode is not None and terminated is not None and (early := goes_on & ended).any():
        terminated.refuse(
            marked(order[early], len(decided)),
            f"but that {episode.name} has later rows, so its end is not known. Mark only the row in which an episode "
            "ends and drop those after it, or give one that starts again a new label. If the rows are one-off "
            "decisions that come in groups, name that column as cluster, not as episode.",
        )
    goes_on &= ~ended
    starts = np.append(True, ~goes_on[:-1])
    if time is not None and terminated is None and not one_off:
        _warn_of_early_ends(times[~goes_on], _usual_step(times, goes_on), time)
    followed = goes_on if time is None or gaps == "join" else _without_gaps(order, times, goes_on, time, gaps)
    if not (kept := np.flatnonzero(followed | ended)).size:
        raise ValueError(
            "No row has a next row in its episode or is a termination, so there are no transitions. Check episode and "
            "time. If each row is a decision with no later effects, pass terminated=True."
        )
    weights = _weights(times, starts, followed, ended, decided[order])
    truncations = ~ended[kept] & np.append(np.diff(kept) > 1, True)
    labels = starts.cumsum() - 1 if episode is None else ids[units]
    successors = order[kept + ~ended[kept]]
    return TableSteps(order[kept], successors, ended[kept], truncations, labels[kept], weights[kept], starts[kept])


def marked(rows: np.ndarray, n_rows: int) -> np.ndarray:
    return np.bincount(rows, minlength=n_rows) > 0


def _without_repeats(
    order: np.ndarray, units: np.ndarray, times: np.ndarray, time: Cells, contents: dict[Cells, np.ndarray]
) -> np.ndarray:
    again = np.flatnonzero((np.diff(units[order]) == 0) & (np.diff(times[order]) == 0))
    firsts = order[again]
    seconds = order[again + 1]
    for cells, column in contents.items() if again.size else ():
        same = np.isclose(column[firsts], column[seconds], rtol=1e-9, atol=0, equal_nan=True)
        if (differs := ~same.reshape(len(again), -1).all(axis=1)).any():
            first = firsts[differs][0]
            second = seconds[differs][0]
            time.refuse(
                marked(second[None], len(units)),
                f"which repeats row {time.series.index[first]} of the same episode, but {cells.name!r} is "
                f"{cells.cell(second)} in one and {cells.cell(first)} in the other. Keep one row for each episode and "
                "time, and check that episode names the column that tells them apart.",
            )
    return np.delete(order, again + 1)


def _usual_step(times: np.ndarray, goes_on: np.ndarray) -> float:
    """A low quantile, so that gaps are found even if they are the rule."""
    return float(np.quantile(np.diff(times)[goes_on[:-1]], 0.1, method="lower")) if goes_on.any() else np.inf


def _without_gaps(order: np.ndarray, times: np.ndarray, goes_on: np.ndarray, time: Cells, gaps: str) -> np.ndarray:
    leaps = goes_on & np.append(np.diff(times) > LONGEST_STEP * _usual_step(times, goes_on), False)
    if gaps == "error" and leaps.any():
        after = np.flatnonzero(leaps) + 1
        before = order[after[order[after].argmin()] - 1]
        time.refuse(
            marked(order[after], len(time.codes)),
            f"but the episode's row before it has {time.cell(before)}, so there is a gap in time. If rows are missing, "
            "pass gaps='skip'. If no decision was due in between, as over a weekend, pass gaps='join'.",
        )
    return goes_on & ~leaps


def _warn_of_early_ends(last_times: np.ndarray, step: float, time: Cells) -> None:
    if (early := last_times < last_times.max() - LONGEST_STEP * step).mean() > 0.1:
        warn(
            f"{early.sum():,} of {len(early):,} episodes stop before the table's last {plain(time.name)}. They count "
            "as cut off, and as going on earning. If they really ended, as when a customer leaves, the values will be "
            "wrong: mark their last rows in a column, and pass it as terminated.",
            "early_ends",
        )


def _weights(
    times: np.ndarray, starts: np.ndarray, followed: np.ndarray, ended: np.ndarray, decided: np.ndarray
) -> np.ndarray:
    """
    Where the log is cut off, a row that goes on is lost for want of a successor, but one that terminates is not.
    Terminations would seem too common, so each counts as the share of the other rows of its time that are kept.
    """
    groups = np.unique(times, return_inverse=True)[1]
    if len(times) < ROWS_PER_TIME * (groups.max() + 1):
        places = np.arange(len(times))
        groups = places - np.maximum.accumulate(places * starts)
    n_kept = np.bincount(groups, followed)
    n_alive = np.bincount(groups, followed | (decided & ~ended))
    shares = np.divide(n_kept, n_alive, out=np.ones(len(n_kept)), where=n_alive > 0)
    return np.where(ended, shares[groups], 1.0)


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
        with ignoring_warnings(UserWarning):  # that `dayfirst` did not fit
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
