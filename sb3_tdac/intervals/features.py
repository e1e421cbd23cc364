"""
Features of a state and an action, in which action values are linear.

Each feature is a function of the state times a function of the action. There are *terms*, those of a regression that
an analyst might write (columns, bends, products, segments, and some of them by action), and *bumps* round logged
rows, which take up what the terms miss. Half of the bumps are shared by all actions.
"""

from typing import NamedTuple

import numpy as np
import scipy

from sb3_tdac.intervals.actions import Actions
from sb3_tdac.intervals.kernel import matern, spread_out, squared_distances
from sb3_tdac.intervals.sample import Sample, some_rows
from sb3_tdac.intervals.segments import find_segments, within

# A column's own ridge is tiny, because the value of a trait that never changes is many times that of one reward.
COLUMN_RIDGE = 1e-4
LOCAL_RIDGE = 0.1  # of the others', for local bumps, which overlap less
BUMP_WIDTH = 4.0  # in distances between neighbouring bumps
POOL_ROWS = 4096  # among which the bumps' centres are chosen
MOST_MULTIPLIED = 12  # columns, for their products to be terms
TREE_NUMBERS = 2**17  # rows times columns, in which segments are sought


class Size(NamedTuple):
    """
    :param n_bumps: How many bumps there may be, and about as many terms.
    :param ridge: The penalty, in rows.
    :param local: Whether bumps are narrower where they crowd. That resolves fine detail, and smooths noise less.
    """

    n_bumps: int
    ridge: float
    local: bool = False


class Columns:
    """
    Puts the columns of the states on one scale, and makes terms of them.

    Beyond the range of the logged states, a column counts as at its edge. Otherwise one that only grows, such as a
    tenure, would let any multiple of ``gamma ** -tenure`` be added to the values with no change in a TD error.
    """

    def __init__(self, sample: Sample, actions: Actions, generator: np.random.Generator) -> None:
        states = sample.states
        low, high = self._range = sample.state_range()
        self._graded = np.flatnonzero(((states > low) & (states < high)).any(axis=0))
        self._mean, self._scale = states.mean(axis=0, dtype=np.float64), np.where(high > low, (high - low) / 2, np.inf)
        self._scale[self._graded] = states[:, self._graded].std(axis=0, dtype=np.float64)
        self.varying = np.flatnonzero(high > low)
        self._knots = np.quantile(self.standard(states[:: len(states) // 20_000 + 1]), [0.5, 0.2, 0.8], axis=0)
        self._pairs = [
            self.varying[i] for i in np.triu_indices(len(self.varying) * (len(self.varying) <= MOST_MULTIPLIED))
        ]
        rows = some_rows(len(states), max(TREE_NUMBERS // states.shape[1], 2000), generator)
        self._segments = find_segments(states[rows], actions.traits(sample.actions[rows]))
        sizes = [1, states.shape[1], 3 * len(self._graded), len(self._pairs[0]), len(self._segments)]
        _, _, self.bends, self.products, self.segments = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        self.linear = 1 + self.varying

    def standard(self, states: np.ndarray) -> np.ndarray:
        return (states.clip(*self._range) - self._mean) / self._scale

    def place(self, states: np.ndarray) -> np.ndarray:
        """Coordinates for distances, in which a long tail is drawn in."""
        return 2 * np.arcsinh(self.standard(states) / 2)

    def terms(self, states: np.ndarray) -> np.ndarray:
        x = self.standard(states).astype(np.float32)
        bends = [np.abs(x[:, self._graded] - knots[self._graded]) for knots in self._knots]
        tame = x.clip(-6, 6)
        products = tame[:, self._pairs[0]] * tame[:, self._pairs[1]] / 2
        segments = [within(bounds, states)[:, None] for bounds in self._segments]
        return np.hstack([np.ones((len(x), 1)), x, *bends, products, *segments], dtype=np.float32)


class Features:
    """
    :param relevance: The weight of each column in distances.
    :param attention: For each row, how much a bump there is wanted.
    """

    def __init__(
        self,
        sample: Sample,
        columns: Columns,
        actions: Actions,
        size: Size,
        relevance: np.ndarray,
        attention: np.ndarray,
        generator: np.random.Generator,
    ) -> None:
        self._columns, self._relevance, (n_bumps, ridge, local) = columns, relevance, size
        pool = some_rows(len(sample.rewards), max(POOL_ROWS, 8 * n_bumps), generator)
        places, nearest = self.place(sample.states[pool]), actions.nearest(sample.actions[pool])
        shared = spread_out(places, attention[pool], n_bumps // 2, generator)
        pairs = np.hstack([places, actions.centres[nearest]])
        own = spread_out(pairs, attention[pool], n_bumps - len(shared), generator)
        self._width = BUMP_WIDTH * _spacing(places[shared])
        self._centres = places[np.concatenate([shared, own])] / self._width

        state_terms, action_terms, ridges = _terms(columns, actions, max(n_bumps, 64), ridge)
        self._state_terms, self._n_terms = state_terms, len(state_terms)
        action_columns = np.concatenate([action_terms, np.zeros(len(shared), np.int64), actions.bumps[nearest[own]]])
        self._table = actions.table[:, action_columns].astype(np.float32)
        self.size, self.shared = len(action_columns), np.flatnonzero(action_columns == 0)
        self._widths = _local_widths(self._centres, len(shared)) if local else None
        near = [matern(part, part) + 1e-4 * np.eye(len(part)) for part in np.split(self._centres, [len(shared)])]
        near = [LOCAL_RIDGE * np.eye(len(part)) for part in near] if local else near
        alike = actions.similarity[np.ix_(nearest[own], nearest[own])]
        self.penalty = scipy.linalg.block_diag(np.diag(ridges), ridge * near[0], ridge * near[1] * alike)

    def place(self, states: np.ndarray) -> np.ndarray:
        return self._columns.place(states) * self._relevance

    def of_states(self, states: np.ndarray) -> np.ndarray:
        """Each feature's function of the state. Those in ``shared`` are features as they are; the first is 1."""
        terms = self._columns.terms(states).take(self._state_terms, axis=1)
        return np.hstack([terms, matern(self.place(states) / self._width, self._centres, self._widths)])

    def cells(self, states: np.ndarray, most: int) -> np.ndarray:
        """The nearest to each state of the first ``most`` bumps, which are spread over all the rows."""
        return squared_distances(self.place(states) / self._width, self._centres[:most]).argmin(axis=1)

    def of_pairs(self, of_states: np.ndarray, codes: np.ndarray | None) -> np.ndarray:
        """The features, in float32. Without ``codes``, only those that do not depend on the action."""
        if codes is None:
            return of_states.take(self.shared, axis=1)
        of_actions = codes @ self._table
        of_actions *= of_states
        return of_actions


def _spacing(centres: np.ndarray) -> float:
    """The typical distance from a centre to the next."""
    if len(centres) < 2:
        return 1.0
    distances = squared_distances(centres, centres) + np.diag(np.full(len(centres), np.inf))
    return max(float(np.median(np.sqrt(distances.min(axis=1)))), 0.02)


def _local_widths(centres: np.ndarray, n_distinct: int) -> np.ndarray:
    """Twice the distance to the second next of the first centres, which are distinct."""
    distances = np.sort(squared_distances(centres, centres[:n_distinct]), axis=1)[:, min(2, n_distinct - 1)]
    return np.maximum(2 * np.sqrt(distances), 0.02)


def _terms(columns: Columns, actions: Actions, room: int, ridge: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each term's function of the state, that of the action, and its ridge. A group is kept whole or left out."""
    one = np.zeros(1, np.int64)
    groups = [(one, one, 1e-10), (columns.linear, one, COLUMN_RIDGE), (one, np.concatenate(actions.terms), ridge)]
    optional = [(columns.linear, actions.terms[0], ridge), (columns.segments, np.append(one, actions.terms[0]), ridge)]
    optional += [(columns.bends, one, ridge), (columns.products, one, ridge)]
    optional += [(columns.linear, more, ridge) for more in actions.terms[1:]]
    for group in optional:
        if (size := len(group[0]) * len(group[1])) <= room:
            groups.append(group)
            room -= size
    terms = [(state, action, own) for states, functions, own in groups for state in states for action in functions]
    state_terms, action_terms, ridges = map(np.array, zip(*terms, strict=True))
    return state_terms, action_terms, ridges
