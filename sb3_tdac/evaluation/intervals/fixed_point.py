"""
A policy's value at the TD fixed point of linear features, with each row's influence on it.

With ``rho`` a row's ratio, ``z`` its features, ``z'`` their mean under the policy at the next state, and ``c`` their
mean at the starts, the action values ``z . theta`` and the rows' weights ``w = rho z . beta`` solve::

    A theta = sum rho z r,    A' beta = c,    A = sum rho z (z - gamma z')' + ridge

The ratio accounts for the policy's choice of action, however detailed, so the features need only say how often it
visits a state. The value is ``c . theta + sum w delta``, where ``delta`` is the TD error, and it is wrong only by the
product of the errors of the two. A row's ``w`` and ``delta`` come from a fit to the other folds, so a fit that follows
the noise gets a wide interval, not a narrow one.

For reward per step, gamma is 1, a termination leads to a start, and the first entry of ``theta`` is the answer.

A state's features are *terms*, those of a regression that an analyst might write (columns, their products, and
segments), and radial basis functions (RBFs) round logged rows, which take up what the terms miss.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from gymnasium import spaces
from sklearn.cluster import kmeans_plusplus
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from sb3_tdac.evaluation.intervals.sample import Problem, chunks, some
from sb3_tdac.evaluation.intervals.targets import Target

FIT_ROWS = 10_000  # from which the columns' scales and the segments are read
POOL_ROWS = 2048  # among which the RBFs' centres are chosen
MOST_MULTIPLIED = 12  # columns, for their products to be terms
MOST_SQUARED = 64  # columns, for their squares to be
MOST_SEGMENTS = 16
LEAST_EVIDENCE = 15.0  # log-likelihood that a split of a segment must gain, which chance hardly ever does
WILD = 0.01  # the share of a column's cells, on each side, that may lie anywhere
RBF_WIDTH = 1.5  # in distances between neighbouring centres
PRODUCT_SIZE, RBF_SIZE = 0.3, 2.0  # expected of their coefficients, beside a column's


RIDGES = 10.0 ** np.arange(6, -3.1, -0.5)  # in rows
N_CHOICES = 3  # times that a ridge is chosen, each for the solution that the one before gave

# For reward per step, each step also leads to a start with this probability. Where a trait never changes, there is a
# long run for each of its values, and this mixes them as the starts do.
RESTART = 1e-4
MOST_CROSSED = 256  # products of a column and a number of an action's code
CROSSED_SIZE = 0.5  # expected of their coefficients, beside a column's
LEAST_CARRY = 0.05  # A trace that keeps less keeps nothing, which is quicker.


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


class Equations(NamedTuple):
    """For each fold: ``G``, ``A``, ``b`` and its part of ``c``; and the matrix that a ridge multiplies."""

    grams: np.ndarray
    matrices: np.ndarray
    rewards: np.ndarray
    starts: np.ndarray
    penalty: np.ndarray

    @property
    def transposed(self) -> "Equations":
        """Those of ``beta``, in the places of ``theta``'s."""
        return self._replace(matrices=self.matrices.transpose(0, 2, 1), rewards=self.starts)


def others(parts: np.ndarray) -> np.ndarray:
    """For each fold, the sum over all the others."""
    return parts.sum(axis=0) - parts


def solve(equations: Equations, ridge: float) -> np.ndarray:
    """``[fold, feature]``: for each fold, the solution on all the others. The constant is free."""
    penalty = scipy.linalg.block_diag(1e-9, ridge * equations.penalty[1:, 1:])
    return np.linalg.solve(others(equations.matrices) + penalty, others(equations.rewards)[..., None])[..., 0]


def choose_ridges(equations: Equations, apart: bool) -> tuple[float, float]:
    """
    The ridges of ``theta`` and ``beta``.

    ``A = G - M`` with ``G = sum rho z z'``, so each equation says that a regression returns what went into it::

        theta = (G + ridge)^-1 (b + M theta),    beta = (G + ridge)^-1 (c + M' beta)

    Each gets the ridge with which its regression best predicts the fold that was left out. A large one leaves only the
    constant, which is plain importance weighting. So a small or noisy log falls back on that.

    :param apart: Whether ``beta`` has one of its own. Without exact ratios no weights are the true ones, and its
        regression would favour ever sharper ones.
    """
    pairs = zip(others(equations.grams), equations.grams, strict=True)
    paths = [_Path(gram, held_out, equations.penalty) for gram, held_out in pairs]
    ridge = _choose(paths, equations)
    return ridge, _choose(paths, equations.transposed) if apart else ridge


class _Path:
    """A regression for every ridge at once. The constant is free, so the other features are centred."""

    def __init__(self, gram: np.ndarray, held_out: np.ndarray, penalty: np.ndarray) -> None:
        self._count = gram[0, 0] + 1e-9
        self._held_out = held_out
        self._means = gram[0, 1:] / self._count
        centred = gram[1:, 1:] - np.outer(gram[0, 1:], self._means)
        self._sizes, self._axes = scipy.linalg.eigh(centred, penalty[1:, 1:], check_finite=False)

    def losses(self, known: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        """Up to a constant, the squared errors on the held-out fold. Both arguments are ``sum rho z y``."""
        along = self._axes.T @ (known[1:] - self._means * known[0])
        slopes = self._axes @ (along[:, None] / (self._sizes.clip(0)[:, None] + RIDGES))
        fits = np.vstack([known[0] / self._count - self._means @ slopes, slopes])
        return (fits * (self._held_out @ fits - 2 * held_out[:, None])).sum(axis=0)


def _choose(paths: list[_Path], equations: Equations) -> float:
    """The ridge shrinks for as long as that helps. Far beyond that point the losses are noise, and some are low."""
    ridge = RIDGES[0]
    sides = equations.rewards
    moves = equations.grams - equations.matrices
    for _ in range(N_CHOICES):
        solutions = solve(equations, ridge)
        held_out = sides + (moves @ solutions[..., None])[..., 0]
        known = sides.sum(axis=0) + solutions @ moves.sum(axis=0).T - held_out
        losses = np.sum(list(map(_Path.losses, paths, known, held_out)), axis=0)
        earlier = ridge
        ridge = RIDGES[np.append(np.diff(losses) > 1e-9 * abs(losses[0]), True).argmax()]
        if ridge == earlier:
            break
    return float(ridge)


class Fit(NamedTuple):
    """
    :param influences: Each unit's share of the value's error.
    :param start_influences: That of each start, if the starts are not rows of the log.
    :param weights: ``w``, for each row.
    """

    value: float
    influences: np.ndarray
    start_influences: np.ndarray
    weights: np.ndarray
    td_errors: np.ndarray
    ridges: tuple[float, float]


class Pairs:
    """Features of a state and an action: those of the state, the action's code, and columns times its numbers."""

    def __init__(self, features: Features, target: Target) -> None:
        self._features = features
        self._n_leading = target.n_leading if features.n_columns * target.n_leading <= MOST_CROSSED else 0
        n_more = target.codes.shape[1] + features.n_columns * self._n_leading
        self.penalty = scipy.linalg.block_diag(features.penalty, np.eye(n_more))

    def __call__(self, points: np.ndarray, codes: np.ndarray) -> np.ndarray:
        own = self._features(points)
        crossed = CROSSED_SIZE * own[:, None, 1 : 1 + self._features.n_columns] * codes[:, : self._n_leading, None]
        return np.hstack([own, codes, crossed.reshape(len(own), -1)], dtype=float)


class System:
    """
    :param emphasis: ``rho``, or that times any positive function of the state.
    :param carry: How much of the row before each row's trace keeps. Any choice leaves the true values a solution;
        longer traces lean less on the features, and add noise.
    """

    def __init__(self, problem: Problem, pairs: Pairs, target: Target, emphasis: np.ndarray, carry: np.ndarray) -> None:
        self.sample = problem.sample
        self.units = problem.units
        self.pairs = pairs
        self.target = target
        self.per_step = problem.gamma is None
        self.emphasis = emphasis * self.sample.weights
        self.emphasis *= np.count_nonzero(self.emphasis) / self.emphasis.sum()
        self.discounts = ~self.sample.terminations * (1 - RESTART if problem.gamma is None else problem.gamma)
        self.restarts = (1 - self.discounts) * self.per_step
        in_unit = np.diff(self.units.of_row, prepend=-1) == 0
        self.carry = carry * problem.passed_on(self.emphasis > 0) * in_unit * self.sample.weights

    def fit(self, ridges: tuple[float, float] | None = None) -> Fit:
        """:param ridges: By default they are chosen, which needs a system without traces."""
        equations = self._equations(with_grams=ridges is None)
        ridges = ridges or choose_ridges(equations, self.target.exact)
        thetas = solve(equations, ridges[0])
        betas = solve(equations.transposed, ridges[1])
        sizes = np.bincount(self.units.fold_of_row, self.sample.weights) / self.sample.weights.sum()
        weights, td_errors = self._judge_rows(thetas, betas * ((1 - sizes) / others(equations.starts)[:, 0])[:, None])
        plain, start_influences = self._judge_starts(thetas)
        if self.per_step:
            plain = sizes @ thetas[:, 0]
            start_influences = start_influences * (weights @ self.restarts)
        value = float(plain + weights @ td_errors)
        influences = weights * td_errors
        if self.sample.starts_are_rows:
            influences[self.sample.starts] += start_influences
            start_influences = np.zeros(0)
        return Fit(value, self.units.add_up(influences), start_influences, weights, td_errors, ridges)

    def _rows(self) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """A fold, some of its rows that count, ``z``, and ``z - gamma z'``."""
        for fold in range(self.units.n_folds):
            for rows in chunks(np.flatnonzero((self.units.fold_of_row == fold) & (self.emphasis > 0))):
                z = steps = self.pairs(rows, self.target.codes[rows])
                if self.discounts[rows].any():
                    later = rows + self.sample.n_rows
                    steps = z - self.discounts[rows, None] * self.pairs(later, self.target.mean_codes[later])
                yield fold, rows, z, steps

    def _starts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The features of some starts, and how much of each is in each fold. Unless all have some, they share all."""
        sample = self.sample
        folds = np.arange(self.units.n_folds)
        own = self.units.fold_of_row[sample.starts] if sample.starts_are_rows else None
        apart = own is not None and np.bincount(own, sample.start_shares, len(folds)).all()
        for points in chunks(sample.starts):
            shared = np.full((len(points), len(folds)), 1 / len(folds))
            parts = self.units.fold_of_row[points, None] == folds if apart else shared
            yield self.pairs(points, self.target.mean_codes[points]), parts

    def _traces(self, z: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """``e = emphasis z + carry e_before``. A trace starts afresh in each chunk."""
        traces = z * self.emphasis[rows, None]
        carry = self.carry[rows]
        for row in np.flatnonzero(carry[1:] > LEAST_CARRY).tolist():
            traces[row + 1] += carry[row + 1] * traces[row]
        return traces

    def _equations(self, with_grams: bool) -> Equations:
        n_folds = self.units.n_folds
        size = len(self.pairs.penalty)
        grams, matrices = np.zeros((2, n_folds, size, size))
        sums = np.zeros((n_folds, 3, size))
        for fold, rows, z, steps in self._rows():
            traces = self._traces(z, rows)
            matrices[fold] += traces.T @ steps
            sums[fold] += np.array([self.sample.rewards[rows], np.ones(len(z)), self.restarts[rows]]) @ traces
            if with_grams:
                roots = z * np.sqrt(self.emphasis[rows, None])
                grams[fold] += roots.T @ roots
        pieces = zip(self._starts(), chunks(self.sample.start_shares), strict=True)
        starts = np.sum([(parts.T * shares) @ z for (z, parts), shares in pieces], axis=0)
        self._start = starts.sum(axis=0)
        if self.per_step:
            matrices -= sums[:, 2, :, None] * self._start
            matrices[:, :, 0] = sums[:, 1]
            starts = np.eye(1, size) * starts[:, :1]
        return Equations(grams, matrices, sums[:, 0], starts, self.pairs.penalty)

    def _judge_rows(self, thetas: np.ndarray, betas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' weights and TD errors, by the fit that has not seen them."""
        weights, td_errors = np.zeros((2, self.sample.n_rows))
        for fold, rows, z, steps in self._rows():
            theta = thetas[fold]
            rewards = self.sample.rewards[rows] + self.restarts[rows] * (self._start @ theta) - self.per_step * theta[0]
            td_errors[rows] = rewards - steps @ theta
            weights[rows] = self._traces(z @ betas[fold, :, None], rows)[:, 0]
        return weights, td_errors

    def _judge_starts(self, thetas: np.ndarray) -> tuple[float, np.ndarray]:
        """Their mean value, and each one's influence. For reward per step, each fold's values have their own zero."""
        zeros = self.per_step * (thetas @ self._start)
        shares = self.sample.start_shares
        values = np.concatenate([((z @ thetas.T - zeros) * parts).sum(axis=1) for z, parts in self._starts()])
        return shares @ values, shares * (values - shares @ values)
