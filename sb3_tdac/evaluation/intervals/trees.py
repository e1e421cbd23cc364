"""What trees predict of each row from its state, when they have not seen the row's unit."""

import warnings
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces
from sklearn.isotonic import isotonic_regression
from sklearn.linear_model import Ridge
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from sb3_tdac.evaluation.intervals.sample import Problem, chunks, some

N_HALVINGS = 3
TREES_PER_HALF = 4
MOST_ROWS = 20_000  # that one tree learns from
MOST_TRIED = 16  # columns, at each split
MOST_SCORES = 4
N_LEVELS = 1024  # of rank, that calibration tells apart


def predict_actions(problem: Problem, x: np.ndarray) -> np.ndarray:
    """
    What the logger would do: ``[row, action]`` chances of Discrete actions, or else ``[row, component]`` means. They
    only have to rank the rows; :func:`calibrated` turns ranks into chances that agree with the log.
    """
    sample, space, generator = problem.sample, problem.action_space, problem.generator()
    listed = isinstance(space, spaces.Discrete)
    taken = sample.actions[:, 0].astype(np.int64) - space.start if listed else sample.actions  # type: ignore[attr-defined]
    total = np.zeros((sample.n_rows, spaces.flatdim(space) if listed else taken.shape[1]), np.float32)
    for known, asked in _halves(problem, np.ones(sample.n_rows, bool), N_HALVINGS, generator):
        inputs = _with_scores(x[: sample.n_rows], taken, known)
        for _ in range(TREES_PER_HALF):
            _add_tree(total, inputs, taken, known, asked, round(len(known) ** (1 / 3)), generator)
    return total / (N_HALVINGS * TREES_PER_HALF)


def local_means(problem: Problem, x: np.ndarray, numbers: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """For each row, the mean of ``numbers`` over the ``counted`` rows near it."""
    total, generator = np.zeros((len(numbers), 1)), problem.generator()
    for known, asked in _halves(problem, counted, N_HALVINGS, generator):
        _add_tree(total, x, numbers[:, None], known, asked, 50, generator)
    return total[:, 0] / N_HALVINGS


def _halves(
    problem: Problem, counted: np.ndarray, n_halvings: int, generator: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows to learn from, and rows of the other units to predict. Each row is predicted once in a halving."""
    for _ in range(n_halvings):
        side = (generator.permutation(problem.units.count) % 2 == 0)[problem.units.of_row]
        for half in (side, ~side):
            known = np.flatnonzero(half & counted if (half & counted).any() else half)
            yield some(known, MOST_ROWS, generator), np.flatnonzero(~half)


def _with_scores(x: np.ndarray, taken: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A log that acts on a score has edges that follow no column, so the trees also get linear scores."""
    answers = taken[known]
    responses = answers[:, None] == np.argsort(-np.bincount(answers)) if taken.ndim == 1 else answers
    slopes = Ridge(1.0).fit(x[known].astype(float), responses[:, : max(MOST_SCORES, 1)]).coef_.reshape(-1, x.shape[1])
    return np.hstack([x, x @ slopes[:MOST_SCORES].T], dtype=np.float32)


def _add_tree(
    total: np.ndarray,
    inputs: np.ndarray,
    answers: np.ndarray,
    known: np.ndarray,
    asked: np.ndarray,
    leaf: int,
    generator: np.random.Generator,
) -> None:
    """:param answers: Classes, or ``[row, number]``."""
    kind, seed = ExtraTreeClassifier if answers.ndim == 1 else ExtraTreeRegressor, generator.integers(2**31)
    tree = kind(min_samples_leaf=leaf, max_features=min(MOST_TRIED, inputs.shape[1]), random_state=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It suspects many classes of being amounts.
        tree.fit(inputs[known], answers[known])
    leaves = np.zeros((tree.tree_.node_count, total.shape[1]), total.dtype)
    leaves[:, tree.classes_ if answers.ndim == 1 else slice(None)] = tree.tree_.value.reshape(len(leaves), -1)
    for rows in chunks(asked):
        total[rows] += leaves[tree.tree_.apply(inputs[rows])]


def calibrated(scores: np.ndarray, wanted: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """
    The chance of each row's action: the rate at which actions of that score were taken, made to rise with the score.

    Each pair of a row and an action counts by the policy's chance of it. So the ratios have mean 1 at every score, an
    action that was taken has a chance above 0, and scores that predict nothing give one chance to all.

    :param scores: ``[row, action]``, as is ``wanted``, the policy's chances.
    """
    rows, levels = np.arange(len(taken)), (np.sqrt(scores) * N_LEVELS).astype(np.int16)
    offered = np.zeros(N_LEVELS + 1)
    for part in chunks(rows):
        offered += np.bincount(levels[part].ravel(), wanted[part].ravel(), N_LEVELS + 1)
    hits, used = np.bincount(levels[rows, taken], wanted[rows, taken], N_LEVELS + 1), np.flatnonzero(offered)
    rates = np.ones(N_LEVELS + 1)
    rates[used] = isotonic_regression(hits[used] / offered[used], sample_weight=offered[used])
    return np.where(wanted[rows, taken] > 0, rates[levels[rows, taken]], 1)
