"""
Features of a state, in which values and visits are linear.

There are *terms*, those of a regression that an analyst might write (columns, their products, and segments), and
radial basis functions (RBFs) round logged rows, which take up what the terms miss.
"""

import numpy as np
import scipy
from gymnasium import spaces
from sklearn.cluster import kmeans_plusplus
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from sb3_tdac.evaluation.intervals.sample import Problem, chunks, some

FIT_ROWS = 10_000  # from which the columns' scales and the segments are read
POOL_ROWS = 2048  # among which the RBFs' centres are chosen
MOST_MULTIPLIED = 12  # columns, for their products to be terms
MOST_SQUARED = 64  # columns, for their squares to be
MOST_SEGMENTS = 16
LEAST_EVIDENCE = 15.0  # log-likelihood that a split of a segment must gain, which chance hardly ever does
WILD = 0.01  # the share of a column's cells, on each side, that may lie anywhere
RBF_WIDTH = 1.5  # in distances between neighbouring centres
PRODUCT_SIZE, RBF_SIZE = 0.3, 2.0  # expected of their coefficients, beside a column's


class Columns:
    """
    The columns of all points, on one scale.

    A cell counts as no further out than a fence round most of its column, so a wild one does no harm; and as no
    further than the logged states go. Otherwise a column that only grows, such as a tenure, would let any multiple of
    ``gamma ** -tenure`` be added to the values with no change in a TD error.

    :ivar x: ``[point, column]``. A flag spans 1, so that a rare one stays small, and ``graded`` ones have spread 1.
    :ivar places: Coordinates for distances, in which a long tail is drawn in.
    """

    def __init__(self, problem: Problem) -> None:
        sample = problem.sample
        rows = some(np.flatnonzero(sample.weights), FIT_ROWS, problem.generator())
        low, high = np.array([_fences(column) for column in sample.states[rows].T]).T
        kept = np.flatnonzero(high > low) if (high > low).any() else np.zeros(1, np.int64)
        low, high = low[kept], high[kept]
        logged = sample.states[rows][:, kept].clip(low, high)
        graded = ((logged > low) & (logged < high)).any(axis=0)
        scale = np.where(graded, np.maximum(logged.std(axis=0), (high - low) / 20), high - low + (high == low))
        centre = logged.mean(axis=0)
        parts = chunks(sample.points)
        self.x = np.vstack([((part[:, kept].clip(low, high) - centre) / scale).astype(np.float32) for part in parts])
        self.graded = np.flatnonzero(graded)
        self.places = 2 * np.arcsinh(self.x / 2)
        squared = self.graded if len(self.graded) <= MOST_SQUARED else self.graded[:0]
        self._pairs = np.triu_indices(len(kept)) if len(kept) <= MOST_MULTIPLIED else (squared, squared)
        self._segments, self._of_point = np.unique(_segments(problem, self.x, rows), return_inverse=True)

    def terms(self, points: np.ndarray) -> np.ndarray:
        x = self.x[points]
        segments = self._of_point[points, None] == np.arange(len(self._segments))
        products = x[:, self._pairs[0]] * x[:, self._pairs[1]] * PRODUCT_SIZE
        return np.hstack([np.ones((len(x), 1)), x, products, segments * RBF_SIZE], dtype=np.float32)


def _fences(column: np.ndarray) -> tuple[float, float]:
    """Cells that hold the median do not count, or the few others of a sparse column would all seem wild."""
    middle = np.median(column)
    if not (others := np.sort(column[column != middle])).size:
        return middle, middle
    cut = int(np.ceil(WILD * len(others))) if len(others) > 2 else 0
    low = min(others[cut], middle)
    high = max(others[-1 - cut], middle)
    return max(low - (high - low) / 2, column.min()), min(high + (high - low) / 2, column.max())


def _segments(problem: Problem, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """
    Each point's group among those that the logger treated differently, such as "spends over 50 and has not logged
    in". What such a group earns anyway would be credited to its action, if no feature told it from its neighbours.
    """
    actions = problem.sample.actions[rows]
    settings = {"max_leaf_nodes": MOST_SEGMENTS, "min_samples_leaf": 20, "random_state": 0}
    settings["min_impurity_decrease"] = 2 * LEAST_EVIDENCE / len(rows)  # type: ignore[assignment]
    if isinstance(problem.action_space, spaces.Discrete):
        taken = np.unique(actions[:, 0], return_inverse=True)[1].clip(max=len(rows) // 2 - 1)
        return DecisionTreeClassifier(criterion="entropy", **settings).fit(x[rows], taken).apply(x)
    return DecisionTreeRegressor(**settings).fit(x[rows], actions / (actions.std(axis=0) + 1e-30)).apply(x)


class Features:
    """
    The first feature is 1, and the columns come next.

    :param attention: For each row, how much an RBF there is wanted.
    :ivar penalty: The matrix of the ridge. That of the RBFs is the kernel's own norm, which favours smooth sums.
    """

    def __init__(self, columns: Columns, n_rbfs: int, attention: np.ndarray, generator: np.random.Generator) -> None:
        self._columns = columns
        self.n_columns = columns.x.shape[1]
        pool = generator.choice(len(attention), max(POOL_ROWS, 4 * n_rbfs), p=attention / attention.sum())
        centres = _spread_out(columns.places[pool], max(n_rbfs, 1), generator)
        self._width = RBF_WIDTH * _spacing(centres)
        self._centres = centres / self._width
        near = _matern(self._centres, self._centres).astype(float)
        near += (1e-4 - min(np.linalg.eigvalsh(near)[0], 0)) * np.eye(len(near))  # Rounding can make it indefinite.
        self.penalty = scipy.linalg.block_diag(np.eye(columns.terms(pool[:1]).shape[1]), near / RBF_SIZE**2)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        rbfs = _matern(self._columns.places[points] / self._width, self._centres)
        return np.hstack([self._columns.terms(points), rbfs])


def _spread_out(places: np.ndarray, most: int, generator: np.random.Generator) -> np.ndarray:
    _, firsts, counts = np.unique(places @ generator.random(places.shape[1]), return_index=True, return_counts=True)
    if len(firsts) <= most:
        return places[firsts]
    seed = generator.integers(2**31)
    return kmeans_plusplus(
        places[firsts].astype(float), most, sample_weight=counts, random_state=seed, n_local_trials=1
    )[0]


def _spacing(centres: np.ndarray) -> float:
    """The typical distance from a centre to the next."""
    if len(centres) < 2:
        return 1.0
    return max(float(np.median(np.partition(_distances(centres, centres), 1, axis=1)[:, 1])), 0.02)


def _distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """``[point, centre]``, in float32, by one matrix product."""
    left = np.column_stack([points, (points**2).sum(axis=1), np.ones(len(points))]).astype(np.float32)
    right = np.column_stack([-2 * centres, np.ones(len(centres)), (centres**2).sum(axis=1)]).astype(np.float32)
    return np.sqrt(np.abs(left @ right.T))  # Rounding can take a distance of 0 below 0.


def _matern(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The Matérn 3/2 kernel ``(1 + r) exp(-r)``, where ``r`` is the distance."""
    distances = _distances(points, centres)
    return (1 + distances) * np.exp(-np.minimum(distances, 30))  # Subnormal numbers are slow.
