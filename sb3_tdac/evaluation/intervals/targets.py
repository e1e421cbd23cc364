"""
All that the estimate needs to know of a policy: how much each logged action speaks for it, and what it does elsewhere.

An action's *code* is a few numbers in which action values are linear. The mean code under the policy therefore gives
a state's value.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from sklearn.isotonic import isotonic_regression
from sklearn.linear_model import Ridge
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from sb3_tdac.evaluation.intervals.sample import PolicyAt, Problem, chunks, some
from sb3_tdac.evaluation.intervals.units import effective_count
from sb3_tdac.logs.support import spread_of
from sb3_tdac.policies.distributions import Distribution
from tdac_envs.stdlib import ignoring_warnings

MOST_CODED = 64  # Discrete actions that have features of their own
N_DRAWS = 16  # that stand for a random amount
# In standard deviations: so near, a logged amount speaks for the policy's. Further off, values cease to be quadratic in
# the amount, and the interval does not cover that bias.
BANDWIDTH = 0.3
ENOUGH_RATIOS = 100  # in effect, for random amounts to be weighted by their densities

N_HALVINGS = 3
TREES_PER_HALF = 4
MOST_TREE_ROWS = 20_000  # that one tree learns from
MOST_TRIED = 16  # columns, at each split
MOST_SCORES = 4
N_LEVELS = 1024  # of rank, that calibration tells apart


class Target(NamedTuple):
    """
    :param ratios: The policy's chance of each row's action over the logger's. If not ``exact``, its nearness instead.
    :param agreement: From 0 to 1, how much each row's action is what the policy would do.
    :param codes: ``[row, number]``, of the logged actions.
    :param mean_codes: ``[point, number]``, of the policy's.
    :param n_leading: How many of a code's first numbers may matter differently from state to state.
    :param drawn: An action of the policy's for each row.
    """

    ratios: np.ndarray
    exact: bool
    agreement: np.ndarray
    codes: np.ndarray
    mean_codes: np.ndarray
    n_leading: int
    drawn: np.ndarray


def logged_target(problem: Problem) -> Target:
    """The policy that made the log, whose values are functions of the state alone."""
    sample = problem.sample
    ones = np.ones(problem.sample.n_rows)
    none = np.zeros((len(sample.points), 0), np.float32)
    return Target(ones, True, ones, none[: sample.n_rows], none, 0, sample.actions)


def as_labels(problem: Problem, policy_at: PolicyAt, predicted: np.ndarray, first: int) -> Target:
    """
    No action says anything of another, and its code is its indicator.

    :param predicted: The logger's actions, which serve where no propensities were logged.
    :param first: The lowest action of the space.
    """
    sample = problem.sample
    n_rows = problem.sample.n_rows
    table = np.concatenate(
        [policy_at(part).table().astype(np.float32) for part in chunks(np.arange(len(sample.points)))]
    )
    taken = sample.actions[:, 0].astype(np.int64) - first
    wanted = table[:n_rows]
    logged = sample.log_propensities
    agreement = wanted[np.arange(n_rows), taken].astype(float)
    ratios = agreement / (calibrated(predicted, wanted, taken) if logged is None else np.exp(logged).clip(1e-30))
    shares = np.bincount(taken, ratios)
    coded = np.argsort(-shares, kind="stable")[: min(np.count_nonzero(shares), MOST_CODED)]
    if len(coded) == 1:  # The constant feature serves for a single action.
        coded = coded[:0]
    sums = wanted.cumsum(axis=1)
    drawn = (sums <= problem.generator().random((n_rows, 1)) * sums[:, -1:]).sum(axis=1, keepdims=True) + first
    return Target(ratios, True, agreement, taken[:, None] == coded, table[:, coded], len(coded), drawn)


def as_amounts(problem: Problem, policy_at: PolicyAt) -> Target:
    """
    Near amounts are alike. The code measures an amount from the policy's own, so it follows any policy.

    Its slope and its curvature carry each row to the policy's amount. Both may differ from state to state: one
    curvature for all leaves a small error in every step, which a long episode adds up.
    """
    sample = problem.sample
    generator = problem.generator()
    n_rows = problem.sample.n_rows
    centre = sample.actions.mean(axis=0)
    scale = spread_of(sample.actions)
    parts = []
    for points in chunks(np.arange(len(sample.points))):
        draws = (_draws(policy_at(points), len(points), len(scale), generator) - centre) / scale
        own = draws.mean(axis=0)
        taken = (sample.actions[points[points < n_rows]] - centre) / scale
        nearness = np.exp(-((draws[:, : len(taken)] - taken) ** 2).mean(axis=2) / (2 * BANDWIDTH**2)).mean(axis=0)
        mean_codes = np.mean([_code(draw, own) for draw in draws], axis=0)
        parts.append((nearness, _code(taken, own[: len(taken)]), mean_codes, draws[0, : len(taken)]))
    nearness, codes, mean_codes, drawn = map(np.concatenate, zip(*parts, strict=True))
    nearness *= nearness > max(0.01 * nearness.max(), 1e-6)  # The rest would only take time.
    return Target(nearness, False, nearness, codes, mean_codes, 2 * len(scale), drawn * scale + centre)


def with_densities(problem: Problem, policy_at: PolicyAt, target: Target) -> Target:
    """Random amounts have true ratios, if the logger's densities are known and enough rows count."""
    sample = problem.sample
    if sample.log_propensities is None or not policy_at(np.arange(1)).has_density:
        return target
    densities = [policy_at(rows).log_prob(sample.actions[rows]) for rows in chunks(np.arange(sample.n_rows))]
    ratios = np.exp((np.concatenate(densities) - sample.log_propensities).clip(max=70))
    return target._replace(ratios=ratios, exact=True) if effective_count(ratios) >= ENOUGH_RATIOS else target


def _draws(distribution: Distribution, n_points: int, width: int, generator: np.random.Generator) -> np.ndarray:
    """Each component's draws are evenly spread from a random offset, so their mean is close, and unbiased."""
    offsets = generator.random((n_points, width + 1))
    steps = generator.random((N_DRAWS, width + 1)).argsort(axis=0) / N_DRAWS
    draws = np.array([distribution.sample((offsets + step) % 1) for step in steps])
    return draws[:1] if (draws == draws[0]).all() else draws


def _code(actions: np.ndarray, own: np.ndarray) -> np.ndarray:
    gaps = (actions - own).clip(-10, 10)
    own = own.clip(-10, 10)
    return np.hstack([gaps, gaps**2, own, gaps * own, own**2], dtype=np.float32)


def predict_actions(problem: Problem, x: np.ndarray) -> np.ndarray:
    """
    What the logger would do: ``[row, action]`` chances of Discrete actions, or else ``[row, component]`` means. They
    only have to rank the rows; :func:`calibrated` turns ranks into chances that agree with the log.
    """
    sample = problem.sample
    space = problem.action_space
    generator = problem.generator()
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
    total = np.zeros((len(numbers), 1))
    generator = problem.generator()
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
            yield some(known, MOST_TREE_ROWS, generator), np.flatnonzero(~half)


def _with_scores(x: np.ndarray, taken: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A log that acts on a score has edges that follow no column, so the trees also get linear scores."""
    answers = taken[known]
    responses = answers[:, None] == np.argsort(-np.bincount(answers)) if taken.ndim == 1 else answers
    slopes = Ridge(1.0).fit(x[known].astype(float), responses[:, :MOST_SCORES]).coef_.reshape(-1, x.shape[1])
    return np.hstack([x, x @ slopes.T], dtype=np.float32)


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
    kind = ExtraTreeClassifier if answers.ndim == 1 else ExtraTreeRegressor
    seed = generator.integers(2**31)
    tree = kind(min_samples_leaf=leaf, max_features=min(MOST_TRIED, inputs.shape[1]), random_state=seed)
    with ignoring_warnings(UserWarning):  # It suspects many classes of being amounts.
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
    rows = np.arange(len(taken))
    levels = (np.sqrt(scores) * N_LEVELS).astype(np.int16)
    offered = np.zeros(N_LEVELS + 1)
    for part in chunks(rows):
        offered += np.bincount(levels[part].ravel(), wanted[part].ravel(), N_LEVELS + 1)
    hits = np.bincount(levels[rows, taken], wanted[rows, taken], N_LEVELS + 1)
    used = np.flatnonzero(offered)
    rates = np.ones(N_LEVELS + 1)
    rates[used] = isotonic_regression(hits[used] / offered[used], sample_weight=offered[used])
    return np.where(wanted[rows, taken] > 0, rates[levels[rows, taken]], 1)
