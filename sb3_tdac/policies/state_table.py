"""A policy given as a table of states and actions."""

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.spaces import choices
from sb3_tdac.policies.distributions import Choices
from tdac_envs.mdp import probability_table


class StateTable:
    """
    Finds each observation's row: by its index in a Discrete space, or else by its place among an MDP's features.

    :param states: The MDP's ``features`` and ``terminal`` flags, if there is one.
    """

    def __init__(
        self,
        table: np.ndarray,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        states: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        if not isinstance(action_space, spaces.Discrete):
            raise ValueError(f"A table cannot list the actions in {action_space}. Give the policy as a function.")
        self._starts = choices(action_space)[1]
        self._first_state = None
        if isinstance(observation_space, spaces.Discrete):
            self._first_state = int(observation_space.start)
            terminal = np.zeros(int(observation_space.n), bool)
        elif states is None or states[0].shape[1:] != observation_space.shape:
            raise ValueError(
                "A table needs Discrete observations, or those of a FiniteMDP, to find each state's row. "
                "Give the policy as a function of the observations."
            )
        else:
            features, terminal = states
        table = probability_table("policy", table, (len(terminal), int(action_space.n)), unused=terminal)
        self.table = np.where(table.any(axis=1, keepdims=True), table, 1 / table.shape[1])
        self.terminal = terminal
        if self._first_state is None:
            self._index(features.reshape(len(features), -1))

    def __call__(self, observations: np.ndarray) -> Choices:
        return Choices([self.table.take(self.states(observations), axis=0)], self._starts)

    def states(self, observations: np.ndarray) -> np.ndarray:
        if self._first_state is not None:
            return observations.astype(np.int64) - self._first_state
        vectors = observations.reshape(len(observations), -1)
        keys = self._hash(vectors)
        places = self._keys[:-1].searchsorted(keys)
        states = self._states[places]
        missed = self._keys[places] != keys
        if missed.any():
            states[missed] = [self._nearest(vector) for vector in vectors[missed]]
        return states

    def _index(self, features: np.ndarray) -> None:
        self._features = features
        self._multipliers = np.random.default_rng(0).integers(2**63, size=features.shape[1], dtype=np.uint64) * 2 + 1
        # Terminal states come last, so that one with a live state's features never hides it.
        order = np.argsort(self.terminal, kind="stable")
        self._keys, first = np.unique(self._hash(features)[order], return_index=True)
        self._states = order[first]
        found = self.states(features)
        for state in np.flatnonzero((self.table[found] != self.table).any(axis=1) & ~self.terminal):
            raise ValueError(
                f"States {found[state]} and {state} have the same features but different rows in the policy, so no "
                "agent could follow it. Give them equal rows, or different features."
            )

    def _hash(self, vectors: np.ndarray) -> np.ndarray:
        """Exact integer arithmetic on the float32 bits. Adding 0 turns -0.0 into 0.0."""
        return (vectors.astype(np.float32) + np.float32(0)).view(np.uint32) @ self._multipliers

    def _nearest(self, vector: np.ndarray) -> int:
        """Undoing ``VecNormalize`` gives the features back only up to rounding."""
        distances = np.abs(self._features - vector).max(axis=1)
        if not distances.min() <= 1e-4 * np.abs(self._features).max():
            raise ValueError(
                f"The observation {vector} is no state's features, so the policy table has no row for it. "
                "Remove wrappers that change observations, or give the policy as a function."
            )
        return int(distances.argmin())
