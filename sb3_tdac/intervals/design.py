"""What the log's states and actions look like, whatever the policy: how well they fill the features, and why."""

from functools import cached_property

import numpy as np
import scipy

from sb3_tdac.intervals.features import Features
from sb3_tdac.intervals.fixed_point import Problem
from sb3_tdac.intervals.kernel import squared_distances
from sb3_tdac.intervals.sample import chunks

RIDGE = 0.1  # of the features' own, so that what no row shows has a leverage well above 1
NEIGHBOURS = 200


class Design:
    def __init__(self, problem: Problem, features: Features) -> None:
        self._problem, self._features = problem, features
        self._parts = list(chunks(np.arange(len(problem.sample.rewards))))
        gram, self._moment = RIDGE * features.penalty, np.zeros(features.size)
        code_moments = np.zeros((len(features.shared), problem.actions.size))
        for rows in self._parts:
            pairs = self._pairs(rows).astype(np.float64)
            code_moments += pairs[:, features.shared].T @ problem.actions.code(problem.sample.actions[rows])
            gram += pairs.T @ pairs
            if problem.sample.log_propensities is not None:
                self._moment += problem.sample.log_propensities[rows] @ pairs
        self._factors = scipy.linalg.lu_factor(gram)
        self._state_inverse = np.linalg.inv(gram[np.ix_(features.shared, features.shared)])
        self.action_slopes = self._state_inverse @ code_moments  # the regression of an action's code on `of_states`

    def _pairs(self, rows: np.ndarray) -> np.ndarray:
        sample, features = self._problem.sample, self._features
        return features.of_pairs(
            features.of_states(sample.states[rows]), self._problem.actions.code(sample.actions[rows])
        )

    def of_states(self, states: np.ndarray) -> np.ndarray:
        """The features that do not depend on the action."""
        return self._features.of_pairs(self._features.of_states(states), None).astype(np.float64)

    def unexplained(self, numbers: np.ndarray) -> np.ndarray:
        """The part of ``[row, anything]`` that the rows' states do not predict."""
        states = self._problem.sample.states
        slopes = self._state_inverse @ sum(self.of_states(states[rows]).T @ numbers[rows] for rows in self._parts)
        return numbers - np.concatenate([self.of_states(states[rows]) @ slopes for rows in self._parts])

    def leverages(self, states: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """One over the number of rows that speak for each state and action. No logged row's is above 1."""
        pairs = self._features.of_pairs(self._features.of_states(states), codes).T
        return (pairs * scipy.linalg.lu_solve(self._factors, pairs)).sum(axis=0)

    @cached_property
    def surprises(self) -> np.ndarray | None:
        """The part of each row's log-propensity that its state and action do not explain."""
        if (logged := self._problem.sample.log_propensities) is None or np.ptp(logged) < 1e-6:
            return None
        slopes = scipy.linalg.lu_solve(self._factors, self._moment)
        return logged - np.concatenate([self._pairs(rows) @ slopes for rows in self._parts]).clip(
            logged.min(), logged.max()
        )

    @cached_property
    def rarest_chance(self) -> float:
        """About the least probability with which a Discrete action was tried; if not logged, its share nearby."""
        sample = self._problem.sample
        if sample.log_propensities is not None:
            return float(np.exp(np.quantile(sample.log_propensities, 0.02)))
        pool = slice(None, None, len(sample.rewards) // 5000 + 1)
        places, actions = self._features.place(sample.states[pool]), sample.actions[pool, 0]
        asked, count = slice(None, None, len(places) // 500 + 1), min(NEIGHBOURS, len(places) - 1)
        nearest = np.argpartition(squared_distances(places[asked], places), count, axis=1)[:, :count]
        return max(float(np.quantile((actions[nearest] == actions[asked, None]).mean(axis=1), 0.02)), 1 / count)
