"""
A policy's value at the TD fixed point of linear features, with each row's pull on it.

With ``z`` the features of a row, ``z'`` their mean under the policy at the next state, and ``c`` their mean at the
starts, the action values ``z . theta`` and the rows' weights ``w = z . beta`` solve::

    A theta = sum z r,    A' beta = c,    A = sum z (z - gamma z')' + ridge

The weights estimate how often the policy visits a row, relative to the log. The value is ``c . theta + sum w delta``,
where ``delta`` is the TD error, and it is wrong only by the product of the errors of the two. A row's ``w`` and
``delta`` come from a fit to the other folds, so a fit that follows the noise gets a wide interval, not a narrow one.

For reward per step, gamma is 1, a termination leads to a start, and the first entry of ``theta`` is the answer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from sb3_tdac.intervals.actions import Actions, Target
from sb3_tdac.intervals.features import Features
from sb3_tdac.intervals.sample import Sample, chunks
from sb3_tdac.intervals.units import Units

# For reward per step, each step also leads to a start with this probability. Where a trait never changes, there is a
# long run for each of its values, and this mixes them as the starts do.
RESTART = 1e-4
LEAST_CARRY = 0.05  # A trace that keeps less keeps nothing, which is quicker.


@dataclass(frozen=True)
class Problem:
    """:param gamma: The discount, or ``None`` for reward per step."""

    sample: Sample
    actions: Actions
    units: Units
    gamma: float | None

    @cached_property
    def follows(self) -> np.ndarray:
        """Whether each row goes on from the one before, in the same unit."""
        sample = self.sample
        joins = (sample.states[1:] == sample.next_states[:-1]).all(axis=1) & ~sample.terminations[:-1]
        return np.append(False, joins & (np.diff(self.units.of_row) == 0))

    @cached_property
    def resolution(self) -> float:
        """A difference of values that is too small to mean anything, even where there is no noise."""
        return float(1e-4 * self.sample.rewards.std() + 1e-6 * np.abs(self.sample.rewards).mean()) * self.horizon

    @cached_property
    def horizon(self) -> float:
        """About how many rewards a value adds up."""
        return 1.0 if self.gamma is None else float(1 / (1 - self.gamma * (1 - self.sample.terminations.mean())))


class Question(NamedTuple):
    """
    :param target: ``None`` stands for the policy that made the log, whose values are functions of the state alone.
    :param emphasis: How much each row counts in the sums. It may depend on the row's state and action only.
    :param carry: How much of the row before, in the same episode, each row's trace keeps. Again any choice leaves the
        true values a solution; longer traces lean less on the features, and add noise.
    """

    target: Target | None
    emphasis: np.ndarray
    carry: np.ndarray


class Fit(NamedTuple):
    """
    :param pulls: Each unit's share of the value's error.
    :param start_pulls: That of each start, if the starts are not rows of the log.
    :param weights: ``w``, for each row.
    :param thetas: ``theta``, for each fold.
    """

    value: float
    pulls: np.ndarray
    start_pulls: np.ndarray
    weights: np.ndarray
    td_errors: np.ndarray
    thetas: np.ndarray
    features: Features


class _Chunk(NamedTuple):
    fold: int
    rows: np.ndarray
    next_states: np.ndarray
    pairs: np.ndarray


def fit(problem: Problem, features: Features, asked: list[Question], tick: Callable[[int], object]) -> list[Fit]:
    """:param tick: Hears of each number of rows that is done. Every row is done twice."""
    systems = [_System(problem, features, question) for question in asked]
    for chunk in _chunks(problem, features, tick):
        for system in systems:
            system.add(chunk)
    for system in systems:
        system.solve()
    for chunk in _chunks(problem, features, tick):
        for system in systems:
            system.judge(chunk)
    return [system.result() for system in systems]


def _chunks(problem: Problem, features: Features, tick: Callable[[int], object]) -> Iterator[_Chunk]:
    sample = problem.sample
    for fold, members in enumerate(problem.units.folds):
        for rows in chunks(members):
            states, next_states = features.of_states(sample.states[rows]), features.of_states(sample.next_states[rows])
            pairs = features.of_pairs(states, problem.actions.code(sample.actions[rows]))
            yield _Chunk(fold, rows, next_states, pairs.astype(np.float64))
            tick(len(rows))


class _System:
    """One policy's equations, summed for each fold."""

    def __init__(self, problem: Problem, features: Features, question: Question) -> None:
        target, emphasis, carry = question
        self.sample, self.units, self.features, self.target = problem.sample, problem.units, features, target
        self.per_step, self.emphasis = problem.gamma is None, emphasis
        self.discounts = ~self.sample.terminations * (1 - RESTART if problem.gamma is None else problem.gamma)
        self.restarts = (1 - self.discounts) * self.per_step
        self.carry = carry * np.roll(self.discounts, 1) * problem.follows
        self.used = features.shared if target is None else np.arange(features.size)
        n_folds, size, n_rows = len(self.units.folds), len(self.used), len(self.discounts)
        self.matrices = np.zeros((n_folds, size, size))
        self.sums = np.zeros((n_folds, 3, size))  # of z r, z and z times the chance of a restart
        self.weights, self.td_errors = np.zeros(n_rows), np.zeros(n_rows)
        shares = self.sample.start_shares
        self.start = sum(shares[rows] @ start for rows, start in self._start_features())

    def _start_features(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows in chunks(np.arange(len(self.sample.starts))):
            codes = None if self.target is None else self.target.first.codes[rows]
            yield rows, self.features.of_pairs(self.features.of_states(self.sample.starts[rows]), codes)

    def _features(self, chunk: _Chunk) -> tuple[np.ndarray, np.ndarray]:
        """``z`` and ``z - gamma z'``."""
        codes = None if self.target is None else self.target.following.codes[chunk.rows]
        z = chunk.pairs.take(self.used, axis=1) if self.target is None else chunk.pairs
        steps = self.features.of_pairs(chunk.next_states, codes) * -self.discounts[chunk.rows, None]
        steps += z
        return z, steps

    def add(self, chunk: _Chunk) -> None:
        (z, steps), rows = self._features(chunk), chunk.rows
        traces = self._traces(z, rows)
        self.matrices[chunk.fold] += traces.T @ steps
        self.sums[chunk.fold] += np.array([self.sample.rewards[rows], np.ones(len(z)), self.restarts[rows]]) @ traces

    def _traces(self, z: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """``e = emphasis z + carry e_before``, times the row's weight. A trace starts afresh in each chunk."""
        traces, carry = z * self.emphasis[rows, None], self.carry[rows]
        for row in np.flatnonzero(carry[1:] > LEAST_CARRY).tolist():
            traces[row + 1] += carry[row + 1] * traces[row]
        light = np.flatnonzero(self.sample.weights[rows] != 1)
        traces[light] *= self.sample.weights[rows[light], None]
        return traces

    def solve(self) -> None:
        """For each fold, on all the others."""
        for matrix, sums in zip(self.matrices, self.sums, strict=True) if self.per_step else ():
            matrix -= np.outer(sums[2], self.start)
            matrix[:, 0] = sums[1]
        total = self.matrices.sum(axis=0) + self.features.penalty[np.ix_(self.used, self.used)]
        totals, self.wanted = self.sums.sum(axis=0), np.eye(1, len(total))[0] if self.per_step else self.start
        self.thetas, self.betas = np.zeros((2, len(self.matrices), len(total)))
        for fold, (matrix, sums) in enumerate(zip(self.matrices, self.sums, strict=True)):
            factors = scipy.linalg.lu_factor(total - matrix, overwrite_a=True, check_finite=False)
            self.thetas[fold] = scipy.linalg.lu_solve(factors, totals[0] - sums[0], check_finite=False)
            self.betas[fold] = scipy.linalg.lu_solve(factors, self.wanted, trans=1, check_finite=False)
        self.shares = self.sums[:, 1, 0] / totals[1, 0]
        self.betas *= 1 - self.shares[:, None]
        del self.matrices

    def judge(self, chunk: _Chunk) -> None:
        """The rows' weights and TD errors, by the fit that has not seen them."""
        (z, steps), rows, theta = self._features(chunk), chunk.rows, self.thetas[chunk.fold]
        rewards = self.sample.rewards[rows] + self.restarts[rows] * (self.start @ theta) - self.per_step * theta[0]
        self.td_errors[rows] = rewards - steps @ theta
        self.weights[rows] = self._traces(z @ self.betas[chunk.fold, :, None], rows)[:, 0]

    def result(self) -> Fit:
        theta, pulls = self.shares @ self.thetas, self.weights * self.td_errors
        value = float(self.wanted @ theta + pulls.sum())
        surprises = np.concatenate([start @ theta for _, start in self._start_features()]) - self.start @ theta
        start_pulls = self.sample.start_shares * surprises * (self.weights @ self.restarts if self.per_step else 1)
        if self.sample.start_rows is not None:
            pulls[self.sample.start_rows] += start_pulls
            start_pulls = np.zeros(1)
        unit_pulls = self.units.add_up(pulls)
        return Fit(value, unit_pulls, start_pulls, self.weights, self.td_errors, self.thetas, self.features)
