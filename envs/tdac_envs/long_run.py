"""The exact reward per step of a deterministic policy, in a task whose states are counts with no upper bound."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, gmres

MAX_TRANSITIONS = 15_000_000
_ENLARGEMENTS, _GROWTH = 5, 1.4
_TOLERANCE = 1e-3
_STRIDE = 24

Policy = Callable[[np.ndarray], np.ndarray]


class Moves(NamedTuple):
    """
    What follows each of n states of d counts, by each of k outcomes.

    :param successors: ``[n, k, d]``, within the bound.
    :param probabilities: ``[n, k]``.
    :param rewards: ``[n]``, expected.
    :param leaks: ``[n]``, the probability that the bound changed the outcome.
    """

    successors: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    leaks: np.ndarray


class Model(Protocol):
    """A task that starts with all counts at 0, and that a bound on the counts makes finite."""

    @property
    def n_actions(self) -> int: ...

    @property
    def n_outcomes(self) -> int: ...

    def shape(self, bound: int) -> tuple[int, ...]:
        """How many values each count can take."""

    def moves(self, states: np.ndarray, actions: np.ndarray, bound: int) -> Moves: ...


class NotEvaluable(ValueError):
    """The policy's states do not fit in the largest space that can be solved."""


def average_reward(model: Model, policy: Policy, bound: int) -> float:
    """
    Raises the bound until it hardly matters. A count near the bound takes up to about ``bound`` steps to drain for
    each of its units, so dropping one saves up to about ``bound ** 2``: the leaks are weighed by that.
    """
    found = ""
    for _ in range(_ENLARGEMENTS + 1):
        if (chain := _reachable_chain(model, policy, bound)) is None:
            break
        flows, rewards, leaks = chain
        shares = _long_run_shares(flows)
        reward, leak = float(shares @ rewards), float(shares @ leaks)
        if leak * bound**2 <= _TOLERANCE * abs(reward):
            return reward
        found = f" With counts cut off at {bound} it earns {reward:.6g} a step, and is cut in {leak:.2g} of its steps."
        if leak > 1e-3 and flows.nnz > MAX_TRANSITIONS / 30:  # A larger space would take minutes to say the same.
            break
        bound = math.ceil(bound * _GROWTH)
    raise NotEvaluable(
        f"This policy's states run away, or have more than {MAX_TRANSITIONS:,} transitions, so its exact reward per "
        f"step is unknown.{found} Simulate it instead."
    )


def _reachable_chain(
    model: Model, policy: Policy, bound: int
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray] | None:
    """The ``[to, from]`` probabilities, rewards and leaks of the states that the policy reaches; None if too many."""
    shape = model.shape(bound)
    if math.prod(shape) >= 2**62:
        return None
    numbers, fresh, parts = {0: 0}, [0], []
    while fresh:
        if len(numbers) * model.n_outcomes > MAX_TRANSITIONS:
            return None
        states = np.column_stack(np.unravel_index(fresh, shape))
        moves = model.moves(states, _actions(policy, states, model.n_actions), bound)
        possible = moves.probabilities > 0
        keys, places = np.unique(np.ravel_multi_index(tuple(moves.successors[possible].T), shape), return_inverse=True)
        fresh = [key for key in keys.tolist() if key not in numbers]
        targets = np.array([numbers.setdefault(key, len(numbers)) for key in keys.tolist()], np.int32)[places]
        parts.append((moves.probabilities[possible], targets, possible.sum(axis=1), moves.rewards, moves.leaks))
    probabilities, targets, counts, rewards, leaks = map(np.concatenate, zip(*parts, strict=True))
    starts = np.cumsum(np.append(0, counts), dtype=np.int32)
    return sparse.csc_array((probabilities, targets, starts), (len(numbers),) * 2).tocsr(), rewards, leaks


def _actions(policy: Policy, states: np.ndarray, n_actions: int) -> np.ndarray:
    actions = np.asarray(policy(states.astype(np.float32)))
    if actions.size != len(states):
        raise ValueError(
            f"The policy gave actions of shape {actions.shape} for {len(states)} observations. Return one for each."
        )
    actions = actions.reshape(-1)
    if (wrong := ~((actions >= 0) & (actions < n_actions) & (actions == np.floor(actions)))).any():
        raise ValueError(
            f"The policy takes action {actions[wrong][0]} in state {states[wrong][0]}, which does not exist. "
            f"Use whole numbers from 0 to {n_actions - 1}."
        )
    return actions.astype(np.int64)


def _long_run_shares(flows: sparse.csr_array) -> np.ndarray:
    """
    The share of time in each state, from state 0. GMRES adds to that start only changes which the chain itself makes,
    so this also holds for a chain with several closed classes.
    """

    def change(shares: np.ndarray) -> np.ndarray:
        later = (shares + flows @ shares) / 2  # The pause stops a periodic chain from coming back to where it was.
        for _ in range(_STRIDE):
            later = flows @ later
        return shares - later

    start = np.eye(1, flows.shape[0])[0]
    operator = LinearOperator(flows.shape, change, dtype=np.float64)
    correction, failed = gmres(operator, -change(start), rtol=0, atol=1e-11, restart=30, maxiter=100)
    if failed:
        raise NotEvaluable("This policy's states mix too slowly for their shares to be found. Simulate it instead.")
    return start + correction
