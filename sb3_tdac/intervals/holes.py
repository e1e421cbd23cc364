"""
Regions of the states in which a policy does something that the log never does.

Take the rows at which the policy wants some action, and mark those at which it was really taken. Sorted by a column,
the marks are scattered wherever the action had a chance, so a run of rows without one, far longer than any other such
run, is a hole. To find holes that take several columns to describe, the search is repeated inside the part of the rows
where marks are rarest.
"""

from typing import NamedTuple

import numpy as np

from sb3_tdac.intervals.segments import Bounds, narrowed, within

DEPTH = 3
SHORTEST_RUN = 12  # rows
OUTLYING = 5  # times the fifth longest run
SURPRISE = 5.0  # minus the logarithm of the chance that a column shows a hole by accident


class Hole(NamedTuple):
    """``n_rows`` rows with no mark, which lie between ``low`` and ``high`` in each column that ``bounds`` lists."""

    bounds: Bounds
    n_rows: int


def find_holes(states: np.ndarray, marks: np.ndarray) -> list[Hole]:
    """The rows must be in random order, since that breaks the ties within a column."""
    if not marks.any():
        return [Hole({}, len(marks))] if len(marks) >= SHORTEST_RUN else []
    bounds: Bounds = {}
    # Among the many runs that are searched, a shorter one is to be expected even if the marks are scattered evenly.
    shortest = (np.log(len(marks)) + SURPRISE) / -np.log1p(-min(marks.mean(), 0.999))
    for _ in range(DEPTH):
        if marks.sum() < 2 * OUTLYING or marks.all():
            break
        orders = np.argsort(states, axis=0, kind="stable").T
        runs = [(column, outlying_run(states[order, column], marks[order])) for column, order in enumerate(orders)]
        holes = [Hole(narrowed(bounds, column, *run[:2]), run[2]) for column, run in runs if run and run[2] >= shortest]
        if holes:
            return holes
        splits = [_poorer_side(states[order, column], marks[order]) for column, order in enumerate(orders)]
        column = int(np.argmax([split[0] for split in splits]))
        bounds = narrowed(bounds, column, *splits[column][1:])
        inside = within(bounds, states)
        states, marks = states[inside], marks[inside]
    return []


def outlying_run(values: np.ndarray, marks: np.ndarray) -> tuple[float, float, int] | None:
    """The range and the length of the longest run without a mark, if it is outlying. ``values`` are sorted."""
    edges = np.concatenate([[-1], np.flatnonzero(marks), [len(marks)]])
    lengths, fences = np.diff(edges) - 1, np.concatenate([[-np.inf], values, [np.inf]])[edges + 1]
    longest = int(lengths.argmax())
    run = values[edges[longest] + 1 : edges[longest + 1]]
    run = run[(run > fences[longest]) & (run < fences[longest + 1])]
    if len(run) < max(OUTLYING * np.partition(lengths, -5)[-5], SHORTEST_RUN):
        return None
    return (run[0] if longest else -np.inf), (run[-1] if longest < len(lengths) - 1 else np.inf), len(run)


def _poorer_side(values: np.ndarray, marks: np.ndarray) -> tuple[float, float, float]:
    """How well the best threshold separates the marks, and the range on its side with the lower rate."""
    below = np.arange(1, len(marks))
    excess = marks.cumsum()[:-1] - below * marks.mean()
    scores = np.where(values[1:] > values[:-1], excess**2 / (below * (len(marks) - below)), 0)
    best = int(scores.argmax())
    if not scores[best]:
        return 0.0, -np.inf, np.inf
    return (scores[best], -np.inf, values[best]) if excess[best] < 0 else (scores[best], values[best + 1], np.inf)
