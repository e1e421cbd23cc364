"""Which row of a table follows which, and so which rows are transitions."""

from typing import NamedTuple

import numpy as np

from sb3_tdac.core.errors import warn
from sb3_tdac.logs.cells import Cells, plain
from sb3_tdac.logs.times import read_times

LONGEST_STEP = 1.5  # times the usual one, so that months and daylight saving leave no gaps
ROWS_PER_TIME = 10  # on average, for rows to be compared with those of the same time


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
    units, times, ended = units[order], times[order], ended[order]
    goes_on = np.append(np.diff(units) == 0, False)
    if episode is not None and terminated is not None and (early := goes_on & ended).any():
        terminated.refuse(
            _marked(order[early], len(decided)),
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


def _marked(rows: np.ndarray, n_rows: int) -> np.ndarray:
    return np.bincount(rows, minlength=n_rows) > 0


def _without_repeats(
    order: np.ndarray, units: np.ndarray, times: np.ndarray, time: Cells, contents: dict[Cells, np.ndarray]
) -> np.ndarray:
    again = np.flatnonzero((np.diff(units[order]) == 0) & (np.diff(times[order]) == 0))
    firsts, seconds = order[again], order[again + 1]
    for cells, column in contents.items() if again.size else ():
        same = np.isclose(column[firsts], column[seconds], rtol=1e-9, atol=0, equal_nan=True)
        if (differs := ~same.reshape(len(again), -1).all(axis=1)).any():
            first, second = firsts[differs][0], seconds[differs][0]
            time.refuse(
                _marked(second[None], len(units)),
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
            _marked(order[after], len(time.codes)),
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
    n_kept, n_alive = np.bincount(groups, followed), np.bincount(groups, followed | (decided & ~ended))
    shares = np.divide(n_kept, n_alive, out=np.ones(len(n_kept)), where=n_alive > 0)
    return np.where(ended, shares[groups], 1.0)
