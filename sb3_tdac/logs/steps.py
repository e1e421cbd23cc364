"""Which row of a table follows which, by their episodes and times, and so which rows are transitions."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
from pandas.tseries.api import guess_datetime_format

from sb3_tdac.core.errors import warn
from sb3_tdac.logs.frames import Cells, plain
from tdac_envs.stdlib import ignoring_warnings

LONGEST_STEP = 1.5  # times the usual one, so that months and daylight saving leave no gaps
ROWS_PER_TIME = 10  # on average, for rows to be compared with those of the same time
JITTER_ROWS = 10  # on either side of a long step, which show whether the time is made up for
_CLOCK_CHANGE = "If a clock was changed, give the times their zone, with .dt.tz_localize(zone, ambiguous='infer')."
_DATE_AND_TIME = r"^(.*?)(?:[\sT,]+(\d{1,2}:\d\d.*))?$"
_YEAR_FIRST = "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"
_SHORT_YEAR = "%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%d %b %y"  # pandas does not guess these.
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
    units = np.zeros(len(decided), np.int64)
    if episode:
        units, ids = episode.ids()
    times = read_times(time) if time else np.arange(len(units))
    ended = np.full(len(units), one_off)
    if terminated:
        contents[terminated] = ended = terminated.flags()
    order = np.lexsort((times, units))
    if time and (episode or not ended.all()):  # One-off decisions may share a time, and their order says nothing.
        order = _without_repeats(order, units, times, time, contents)
        _check_sorting(order, units, time)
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
    followed = goes_on
    if time and gaps != "join" and goes_on.any():
        followed = goes_on & ~_gaps(order, times, goes_on, time, gaps)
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
                f"time, and check that episode names the column that tells them apart. {_CLOCK_CHANGE}",
            )
    if again.size:
        warn(
            f"{len(again):,} of {len(order):,} rows repeat another in every column that is read, as row "
            f"{time.series.index[seconds[0]]} does, and were dropped. Drop them yourself to silence this.",
            "dropped_rows",
        )
    return np.delete(order, again + 1)


def _check_sorting(order: np.ndarray, units: np.ndarray, time: Cells) -> None:
    """Where a clock goes back, the table has two runs of rows in order, which sorting would deal into each other."""
    is_inner = np.diff(units[order]) == 0
    places = np.empty(len(units), np.int64)  # among the kept rows, episode by episode, as the table has them
    places[order[np.lexsort((order, units[order]))]] = np.arange(len(order))
    leaps = np.diff(places[order])[is_inner]
    if (leaps == 1).all():
        return
    goes_back = (np.diff(np.argsort(places[order])) < 0)[is_inner]
    if goes_back.mean() > 0.5:  # The newest rows come first.
        goes_back = ~goes_back
    # A row that is only late parts three pairs of neighbours.
    if goes_back.mean() < 0.05 and (np.abs(leaps) != 1).sum() > 4 * goes_back.sum():
        time.refuse(
            marked(order[np.argsort(places[order])][1:][is_inner][goes_back], len(units)),
            "where the time jumps into a span that other rows already cover, so sorting would join rows that do not "
            f"follow each other. {_CLOCK_CHANGE} If the rows are from several sources, name those as episode. If "
            "the times are right, sort the table by them first.",
        )
    warn(
        f"The rows were not in the order of {time.name!r}, and were sorted by it. Sort them yourself to silence this.",
        "reordered",
    )


def _usual_step(times: np.ndarray, goes_on: np.ndarray) -> float:
    """A low quantile, so that gaps are found even if they are the rule."""
    return float(np.quantile(np.diff(times)[goes_on[:-1]], 0.1, method="lower")) if goes_on.any() else np.inf


def _gaps(order: np.ndarray, times: np.ndarray, goes_on: np.ndarray, time: Cells, gaps: str) -> np.ndarray:
    """Marks the rows after which others are missing."""
    befores = np.flatnonzero(goes_on)
    steps = np.diff(times)[befores]
    lengths = _without_jitter(steps)
    if lengths is None:
        lengths = steps / _usual_step(times, goes_on)
    two_rates = "If the table has two rates, resample it to one, or keep the rows of one."
    if (is_short := lengths < 1 / LONGEST_STEP).any():
        warn(
            f"{is_short.sum():,} of {len(steps):,} steps in {time.name!r} are far shorter than the rest, such as that "
            f"after row {time.series.index[order[befores[is_short][0]]]}, but count as whole steps. {two_rates}",
            "short_steps",
        )
    if (is_long := lengths > LONGEST_STEP).any():
        first = order[befores[is_long] + 1].argmin()
        before = order[befores[is_long][first]]
        if gaps == "error":
            time.refuse(
                marked(order[befores[is_long] + 1], len(time.codes)),
                f"but the episode's row before it has {time.cell(before)}, {lengths[is_long][first]:.3g} usual steps "
                "earlier, so there is a gap in time. If rows are missing, pass gaps='skip'. If no decision was due in "
                f"between, as over a weekend, pass gaps='join'. {two_rates} {_CLOCK_CHANGE}",
            )
        warn(
            f"gaps='skip' dropped {is_long.sum():,} of {len(steps):,} steps ({is_long.mean():.0%}), such as that after "
            f"row {time.series.index[before]}, which is {lengths[is_long][first]:.3g} usual steps long. {two_rates}",
            "dropped_rows",
        )
    return marked(befores[is_long], len(order))


def _without_jitter(steps: np.ndarray) -> np.ndarray | None:
    """
    If the stamps scatter about a steady beat, each step's length in beats. A late stamp makes one step long and the
    next short, while after a missing row all the stamps stay a beat later.
    """
    beat = np.median(steps)
    excess = steps / beat - 1
    near = excess.clip(-1, 1)
    if len(steps) < 5 * JITTER_ROWS or np.quantile(excess, 0.1) > -0.1 or near[1:] @ near[:-1] > -0.3 * near @ near:
        return None
    shifts = np.convolve(excess, scipy.signal.windows.triang(2 * JITTER_ROWS - 1), "same")
    shifts[:JITTER_ROWS] = np.minimum(shifts, excess - 0.5)[:JITTER_ROWS]  # The ends have too few rows on one side.
    shifts[-JITTER_ROWS:] = np.minimum(shifts, excess - 0.5)[-JITTER_ROWS:]
    is_peak = shifts == scipy.ndimage.maximum_filter1d(shifts, 3)
    return np.where(((shifts > 0.6) & is_peak) | (excess > 1), np.maximum(1 + excess, 2), 1)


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


def _readings(texts: pd.Series) -> list[np.ndarray]:
    """A date that begins with its year has its month next. Any other may have its day or its month first."""
    if texts.str.match(_ISO_WEEK).mean() > 0.5:
        return [_seconds(texts + "-1", "%G-W%V-%u" if "-" in texts[0] else "%GW%V-%u")]
    begins_with_year = texts.str.match(r"\d{4}\D").mean() > 0.5
    if begins_with_year and not np.isnan(seconds := _seconds(texts, "ISO8601")).any():
        return [seconds]
    # A time of day can be read in only one way, so pandas may read each as it likes. A date must be like the others.
    parts = texts.str.extract(_DATE_AND_TIME)
    with ignoring_warnings():  # that `dayfirst` did not fit, or that a zone is unknown
        of_day = _seconds("2000-01-01 " + parts[1].fillna("00:00"), "mixed")
        forms = {guess_datetime_format(text, dayfirst=first) for text in parts[0][:20] for first in (False, True)}
    known = _YEAR_FIRST if begins_with_year else sorted({*filter(None, forms), *_SHORT_YEAR})
    return [_seconds(parts[0], form) + of_day for form in known]


def _dates(cells: Cells, texts: pd.Series) -> np.ndarray:
    readings = _readings(texts)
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
