"""
How usual each Discrete action is in a state, as a score.

A log that acts on a score of its own, such as a risk of leaving, has holes whose edges follow no column. Sorted by a
score that imitates it, the rows show such a hole at their low end.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy

from sb3_tdac.intervals.design import Design
from sb3_tdac.intervals.fixed_point import Problem
from sb3_tdac.intervals.holes import OUTLYING, SHORTEST_RUN, outlying_run
from sb3_tdac.intervals.sample import chunks

MOST_ROWS = 10_000
MOST_SHARPENED = 64  # columns
NEWTON_STEPS = 12


class Habits:
    """A regression of the logged action on the state's features, judged on some of the rows."""

    def __init__(self, problem: Problem, design: Design, generator: np.random.Generator) -> None:
        self._problem, self._design = problem, design
        self._rows = generator.permutation(len(problem.sample.rewards))[:MOST_ROWS]
        self._states, self._actions = problem.sample.states[self._rows], problem.sample.actions[self._rows]
        self._sharpened: dict[int, np.ndarray] = {}

    @cached_property
    def _rough(self) -> np.ndarray:
        return self._scores(self._states)

    def _scores(self, states: np.ndarray) -> np.ndarray:
        return np.concatenate([self._design.of_states(part) @ self._design.action_slopes for part in chunks(states)])

    def hole(self, action: int, wanted: np.ndarray) -> tuple[int, Callable[[np.ndarray], np.ndarray]] | None:
        """
        Where the policy takes the action and the log never does: the number of such rows, and a test of states.

        :param wanted: Marks the log's rows at which the policy takes the action.
        """
        asked, taken = wanted[self._rows], self._problem.actions.nearest(self._actions) == action
        marks = taken[asked]
        if marks.sum() < 2 * OUTLYING or marks[self._rough[asked, action].argsort()[:SHORTEST_RUN]].sum() > 1:
            return None
        inputs = self._inputs(self._states, self._rough[:, action])
        if action not in self._sharpened:
            self._sharpened[action] = _logistic_slopes(inputs, taken)
        slopes = self._sharpened[action]
        order = (scores := inputs[asked] @ slopes).argsort(kind="stable")
        if not (run := outlying_run(scores[order], marks[order])) or run[0] > -np.inf:
            return None

        def holds(states: np.ndarray) -> np.ndarray:
            return self._inputs(states, self._scores(states)[:, action]) @ slopes <= run[1]

        return round(run[2] * len(wanted) / len(asked)), holds

    def _inputs(self, states: np.ndarray, rough: np.ndarray) -> np.ndarray:
        """Least squares blurs an edge. A logistic regression on its score and the columns sharpens it."""
        few = slice(MOST_SHARPENED * (states.shape[1] <= MOST_SHARPENED))
        logged = self._states[:, few]
        standard = (states[:, few] - logged.mean(axis=0)) / (logged.std(axis=0) + 1e-12)
        return np.column_stack([np.ones(len(states)), rough, standard])


def _logistic_slopes(inputs: np.ndarray, marks: np.ndarray) -> np.ndarray:
    slopes, ridge = np.zeros(inputs.shape[1]), 0.01 * np.eye(inputs.shape[1])
    for _ in range(NEWTON_STEPS):
        chances = scipy.special.expit(inputs @ slopes)
        curvature = inputs.T * (chances * (1 - chances)) @ inputs + ridge
        slopes += np.linalg.solve(curvature, (marks - chances) @ inputs - ridge @ slopes)
    return slopes
