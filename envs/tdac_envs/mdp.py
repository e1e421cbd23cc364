"""A finite Markov decision process and its exact solutions."""

from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from tdac_envs import chains


class FiniteMDP:
    """
    An MDP given by its tables, which solves itself in float64.

    A policy is an ``[n_states, n_actions]`` table of probabilities. The long-run quantities belong to the chain
    that restarts from ``start`` on a termination and has no time limit. An MDP may have up to 5,000 states and 200
    million transition entries.

    :param transitions: ``[s, a, s']`` probabilities.
    :param rewards: ``[s, a]`` or ``[s, a, s']``.
    :param features: ``[s]``, the float32 observation of each state; one-hot by default.
    :param start: ``[s]`` probabilities of the first state; by default uniform on the states that are not terminal.
    :param terminal: ``[s]`` booleans. Entering such a state ends the episode.
    """

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        features: ArrayLike | None = None,
        start: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
    ) -> None:
        shape = shape_of("transitions", transitions)
        if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
            raise ValueError(f"transitions has shape {shape}. Give it shape (n_states, n_actions, n_states).")
        self.n_states, self.n_actions = shape[:2]
        check_size(self.n_states, self.n_actions)
        self.terminal = _terminal_flags(terminal, self.n_states)
        self.transitions = probability_table("transitions", transitions, shape, unused=self.terminal)
        self.rewards = finite_table("rewards", rewards, shape[:2], shape)
        self.features = _feature_table(features, self.n_states)
        live = ~self.terminal
        self.start = probability_table("start", live / live.sum() if start is None else start, shape[:1])
        if self.start[self.terminal].any():
            state = np.argmax(self.start * self.terminal > 0)
            raise ValueError(f"start[{state}] is positive, but no episode can start in a terminal state. Make it 0.")

        mean_rewards = self.rewards if self.rewards.ndim == 2 else (self.transitions * self.rewards).sum(axis=2)
        self._mean_rewards = mean_rewards * live[:, None]
        self._ending = (self.transitions @ self.terminal) * live[:, None]

    def values(self, policy: ArrayLike, gamma: float) -> np.ndarray:
        """The expected discounted return from each state until termination; 0 in terminal states."""
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma is {gamma}, so the values are not defined. Use a number from 0 to 1.")
        table = self._policy_table(policy)
        chain = self._moves(table)
        if gamma == 1:
            for states in chains.closed_classes(chain):
                if not self.terminal[states[0]]:
                    raise ValueError(
                        f"Under this policy an episode in state {states[0]} never ends, so its undiscounted value "
                        "is not defined. Use gamma < 1, or differential_values."
                    )
        return np.linalg.solve(np.eye(self.n_states) - gamma * chain, (table * self._mean_rewards).sum(axis=1))

    def stationary_distribution(self, policy: ArrayLike) -> np.ndarray:
        """The long-run share of steps taken from each state."""
        return chains.stationary(self._restarting_chain(self._policy_table(policy)))

    def average_reward(self, policy: ArrayLike, reset_delay: float = 0) -> float:
        """The long-run reward per step, with ``reset_delay`` idle steps charged for each termination."""
        table = self._policy_table(policy)
        visits = self.stationary_distribution(table)[:, None] * table
        return float((visits * self._mean_rewards).sum() / (visits * self._durations(reset_delay)).sum())

    def differential_values(self, policy: ArrayLike, reset_delay: float = 0) -> np.ndarray:
        """
        The expected sum of (reward - average reward) from each state, with mean 0 in the stationary distribution.

        A terminal state is worth the start distribution less the reward forgone during the delay.
        """
        table = self._policy_table(policy)
        chain = self._restarting_chain(table)
        gain = self.average_reward(table, reset_delay)
        centred_rewards = (table * (self._mean_rewards - gain * self._durations(reset_delay))).sum(axis=1)
        centred_rewards[self.terminal] = -gain * reset_delay
        return np.linalg.solve(np.eye(self.n_states) - chain + chains.stationary(chain), centred_rewards)

    def optimal_average_reward(self, reset_delay: float = 0) -> float:
        """The highest :meth:`average_reward` that any policy reaches from the start distribution."""
        return chains.optimal_gain(self._restarting(), self._mean_rewards, self._durations(reset_delay), self.start)

    def _policy_table(self, policy: ArrayLike) -> np.ndarray:
        return probability_table("policy", policy, (self.n_states, self.n_actions), unused=self.terminal)

    def _durations(self, reset_delay: float) -> np.ndarray:
        if not 0 <= reset_delay < np.inf:
            raise ValueError(f"reset_delay is {reset_delay}, but it counts idle steps. Use 0 or more.")
        return 1 + reset_delay * self._ending

    def _moves(self, table: np.ndarray) -> np.ndarray:
        """``[s, s']`` under a policy, with no way out of a terminal state."""
        return np.einsum("sa,sat->st", table * ~self.terminal[:, None], self.transitions)

    def _restarting(self) -> Any:
        """Sparse ``[s * n_actions + a, s']``, with every termination redirected to the start distribution."""
        restarts = self._ending + self.terminal[:, None]
        blocks = [
            scipy.sparse.csr_array(moves * ~(self.terminal | ended) + np.outer(restart, self.start))
            for moves, restart, ended in zip(self.transitions, restarts, self.terminal, strict=True)
        ]
        return scipy.sparse.vstack(blocks, format="csr")

    def _restarting_chain(self, table: np.ndarray) -> np.ndarray:
        moves = self._moves(table)
        return moves * ~self.terminal + np.outer(moves @ self.terminal + self.terminal, self.start)


def _terminal_flags(terminal: ArrayLike | None, n_states: int) -> np.ndarray:
    table = finite_table("terminal", np.zeros(n_states) if terminal is None else terminal, (n_states,))
    flags = table.astype(bool)
    if (flags != table).any():
        raise ValueError(f"terminal[{np.argmax(flags != table)}] is not a boolean. Give True or False for each state.")
    if flags.all():
        raise ValueError("Every state is terminal, so no episode can start. Set terminal to False for some.")
    flags.flags.writeable = False
    return flags


def _feature_table(features: ArrayLike | None, n_states: int) -> np.ndarray:
    if features is None:
        features = np.eye(n_states)
    table = finite_table("features", features, (n_states, *shape_of("features", features)[1:])).astype(np.float32)
    table.flags.writeable = False
    return table[:, None] if table.ndim == 1 else table


MAX_STATES = 5_000
MAX_TRANSITION_ENTRIES = 200_000_000


def check_size(n_states: int, n_actions: int) -> None:
    """Refuse an MDP whose dense tables would not fit, before they are allocated."""
    if n_states > MAX_STATES or n_states**2 * n_actions > MAX_TRANSITION_ENTRIES:
        raise ValueError(
            f"An MDP with {n_states:,} states and {n_actions:,} actions is too large for dense tables: the limits "
            f"are {MAX_STATES:,} states and {MAX_TRANSITION_ENTRIES:,} transition entries. Merge states, or write "
            "it as an ordinary Gymnasium environment."
        )


def shape_of(name: str, values: ArrayLike) -> tuple[int, ...]:
    """The shape of a table, without copying one that is already an array."""
    try:
        return np.shape(values)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length, so it is not a table. Fill in every row.") from error


def finite_table(name: str, values: ArrayLike, *shapes: tuple[int, ...]) -> np.ndarray:
    """A read-only float64 copy of ``values``, which must be finite and have one of ``shapes``."""
    shape = shape_of(name, values)
    if shape not in shapes:
        raise ValueError(
            f"{name} has shape {shape}, which does not fit the MDP's states and actions. "
            f"Give it shape {' or '.join(map(str, shapes))}."
        )
    table = np.array(values, dtype=np.float64)
    _refuse_first(name, table, ~np.isfinite(table), "is {}, so nothing can be computed from it. Make it finite.")
    table.flags.writeable = False
    return table


def probability_table(
    name: str, values: ArrayLike, shape: tuple[int, ...], unused: np.ndarray | None = None
) -> np.ndarray:
    """
    Like :func:`finite_table`, with a probability distribution along the last axis.

    :param unused: Marks the leading indices whose rows are never read, and so may be all zero.
    """
    table = finite_table(name, values, shape)
    _refuse_first(name, table, table < 0, "is {}, which is not a probability. Make it 0 or more.")
    sums = table.sum(axis=-1)
    wrong = np.abs(sums - 1) > 1e-6
    if unused is not None:
        wrong[unused] &= sums[unused] != 0
    _refuse_first(name, sums, wrong, "sums to {}, so it is not a probability distribution. Make it sum to 1.")
    # Rows that were rounded to float32 would otherwise leak probability in the exact solutions.
    table = table / np.where((np.abs(sums - 1) > 1e-12) & (sums > 0), sums, 1)[..., None]
    table.flags.writeable = False
    return table


def _refuse_first(name: str, table: np.ndarray, wrong: np.ndarray, problem: str) -> None:
    if wrong.any():
        index = np.unravel_index(np.argmax(wrong), wrong.shape)
        entry = f"{name}[{', '.join(map(str, index))}]" if index else name
        raise ValueError(f"{entry} {problem.format(f'{table[index]:.8g}')}")
