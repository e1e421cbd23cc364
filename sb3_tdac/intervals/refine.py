"""
Fits in rounds, with more features and less ridge, until each value stops moving.

The first round is a pilot, which finds the columns and the rows that matter. The second is the answer wherever noise
outweighs what its features miss. Later rounds also spend the features on the rows that the policy would visit, and not
on those whose TD errors are large.
"""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from sb3_tdac.intervals.actions import Target
from sb3_tdac.intervals.features import Columns, Features, Size
from sb3_tdac.intervals.fixed_point import Fit, Problem, Question, fit
from sb3_tdac.intervals.sample import chunks, some_rows

ROUNDS = (Size(96, 1.0), Size(256, 0.3), Size(256, 0.1, True), Size(384, 0.03, True), Size(512, 0.01, True))
ROWS_PER_BUMP = 8  # at least, in the second round
ROWS_PER_CELL = 300  # that share an estimate of the variance
POLICIES_AT_ONCE = 8  # which bounds the memory
FALSE_ALARMS = 0.005  # of each test for going on
MUCH_SHARPER = 0.7  # of the standard error before
LEAST_RELEVANCE = 0.1
LEAST_EMPHASIS = 0.02
LEAST_VARIANCE = 0.2  # of the mean, which any row's TD error is taken to have
UNEVEN = 2.0  # the mean of the variances over their harmonic mean, beyond which weighting by them is worth a round
TRACE = 0.95


class Refined(NamedTuple):
    """
    :param bias: The error that the features still seem to cause, if it stands out from the noise; else 0.
    :param settled: Whether another round would be of no use.
    """

    fit: Fit
    bias: float
    settled: bool


def refine(
    problem: Problem, targets: list[Target | None], generator: np.random.Generator, bar: tqdm
) -> tuple[list[Refined], list[Refined]]:
    """
    Policies share their features, which makes their errors alike, and so their differences precise.

    :return: The last fit of each, and that of the second round, in which all rows count alike.
    """
    sample, columns, used = problem.sample, Columns(problem.sample, problem.actions, generator), []
    found: dict[int, Refined] = {}
    for size in _rounds(len(sample.rewards)):
        if not (going := [index for index in range(len(targets)) if index not in found or not found[index].settled]):
            break
        earlier = [(found[index].fit, targets[index]) for index in going if found]
        relevance, attention = _relevance(problem, earlier, generator), _attention(problem, earlier, size.local)
        used.append(Features(sample, columns, problem.actions, size, relevance, attention, generator))
        asked = [_question(problem, targets[index], found[index].fit if len(used) > 2 else None) for index in going]
        for index, new in zip(going, _fit_in_groups(problem, used[-1], asked, bar), strict=True):
            found[index] = _compare(problem, targets[index], found.get(index), new, may_keep=len(used) > 2)
        if len(used) == 2:
            plain = list(found.values())
    return list(found.values()), plain


def _rounds(n_rows: int) -> list[Size]:
    shrink = min(max(n_rows // ROWS_PER_BUMP, 32) / ROUNDS[1].n_bumps, 1)
    return [size._replace(n_bumps=round(size.n_bumps * shrink)) for size in ROUNDS]


def _fit_in_groups(problem: Problem, features: Features, asked: list[Question], bar: tqdm) -> list[Fit]:
    groups = [asked[first : first + POLICIES_AT_ONCE] for first in range(0, len(asked), POLICIES_AT_ONCE)]
    bar.total += 2 * len(problem.sample.rewards) * len(groups)
    bar.set_postfix(features=features.size, refresh=False)
    return [one for group in groups for one in fit(problem, features, group, bar.update)]


def _question(problem: Problem, target: Target | None, earlier: Fit | None) -> Question:
    """Taking the root of the visits keeps rows in sight that the earlier fit wrongly thought the policy avoids."""
    ones = np.ones(len(problem.sample.rewards))
    if target is None or earlier is None:
        return Question(target, ones, ones * (0 if earlier is None else TRACE))
    visits, agreement = (_relative(part) + LEAST_EMPHASIS for part in (earlier.weights.clip(0), target.agreement))
    emphasis = np.sqrt(visits) * agreement / _variances(problem, earlier)
    return Question(target, _relative(emphasis), TRACE * target.agreement)


def _variances(problem: Problem, found: Fit) -> np.ndarray:
    """
    The relative variance of the TD errors near each row's state. It is the median over the folds, since a mean would
    give a rare large reward the power to take away its own weight.
    """
    most = len(found.td_errors) // ROWS_PER_CELL + 1
    cells = np.concatenate([found.features.cells(states, most) for states in chunks(problem.sample.states)])
    squares, size = _relative(found.td_errors**2), cells.max() + 1
    means = [
        np.bincount(cells[rows], squares[rows], size) / np.bincount(cells[rows], minlength=size).clip(1)
        for rows in problem.units.folds
    ]
    return np.median(means, axis=0)[cells] + LEAST_VARIANCE


def _relative(sizes: np.ndarray) -> np.ndarray:
    return sizes / max(float(sizes.mean()), 1e-30)


def _compare(problem: Problem, target: Target | None, old: Refined | None, new: Fit, may_keep: bool) -> Refined:
    """:param may_keep: Whether the old fit stands if the new one is no clear gain."""
    if old is None:
        return Refined(new, 0.0, False)
    before, now = (problem.units.noise(one.pulls).error for one in (old.fit, new))
    drift = _if_clear(problem, new.value - old.fit.value, new.pulls - old.fit.pulls, now)
    if may_keep and not drift and now > (2 * (before + old.bias) if old.bias else MUCH_SHARPER * before):
        return old._replace(settled=True)
    bias = max(drift, _misfit(problem, target, new, now))
    # Where the world has little noise, the error is that of the features, and more of them go on reducing it.
    much_sharper = problem.resolution < now < MUCH_SHARPER * before
    settled = not bias and not much_sharper
    if settled and not may_keep and target is not None and now > problem.resolution:
        variances = _variances(problem, new)
        settled = variances.mean() * (1 / variances).mean() < UNEVEN
    return Refined(new, bias, bool(settled))


def _misfit(problem: Problem, target: Target | None, found: Fit, error: float) -> float:
    """
    With the right values, TD errors have mean 0 under any weights. So try some that lack the faults of linear ones,
    which go below 0 and count actions that the policy would not take.
    """
    weights = _relative(found.weights.clip(0) * (1 if target is None else target.agreement)) * found.weights.mean()
    pulls = problem.units.add_up((weights - found.weights) * found.td_errors)
    return _if_clear(problem, pulls.sum(), pulls, error)


def _if_clear(problem: Problem, change: float, pulls: np.ndarray, error: float) -> float:
    """The size of a change, if it is beyond its own noise, and matters beside the value's standard ``error``."""
    least = max(problem.units.noise(pulls).reach(FALSE_ALARMS), error / 2, problem.resolution)
    return float(abs(change)) if abs(change) > least else 0.0


def _attention(problem: Problem, earlier: list[tuple[Fit, Target | None]], local: bool) -> np.ndarray:
    """Half goes to all rows alike, and half to those that the policies visit. Local bumps go mostly to the latter."""
    alike = np.ones(len(problem.sample.rewards))
    if local:
        return alike / 10 + sum(_relative(one.weights.clip(0)) ** 2 / len(earlier) for one, _ in earlier)
    return alike + sum(_relative(np.abs(one.weights)) / len(earlier) for one, _ in earlier)


def _relevance(
    problem: Problem, earlier: list[tuple[Fit, Target | None]], generator: np.random.Generator
) -> np.ndarray:
    """How much a column matters to any of the policies: the change in the values when it is shuffled."""
    sample = problem.sample
    if not earlier:
        return np.ones(sample.states.shape[1])
    rows, features = some_rows(len(sample.rewards), 256, generator), earlier[0][0].features
    states, codes = sample.states[rows], problem.actions.code(sample.actions[rows])
    others, plain, changes = states[generator.permutation(len(rows))], features.of_states(states), []
    for shuffled in np.eye(states.shape[1], dtype=bool):
        moved = features.of_states(np.where(shuffled, others, states)) - plain
        by_state, by_pair = features.of_pairs(moved, None), features.of_pairs(moved, codes)
        changes.append([_signal((by_pair if target else by_state) @ one.thetas.T) for one, target in earlier])
    most = np.max(changes, axis=0)
    shares = np.divide(changes, most, out=np.full((len(changes), len(most)), float(not most.any())), where=most > 0)
    return np.maximum(shares.max(axis=1) ** 0.25, LEAST_RELEVANCE)


def _signal(changes: np.ndarray) -> float:
    """The mean square of ``[row, fold]`` estimates, less the jackknife's estimate of their noise."""
    return max(float(np.mean(changes.mean(axis=1) ** 2 - (changes.shape[1] - 1) * changes.var(axis=1))), 0.0)
