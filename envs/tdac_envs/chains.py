"""The long run of Markov chains: where one spends its time, what a policy earns, and what the best one does."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy  # Its submodules load on first use, which keeps `import tdac_envs` quick.


def closed_classes(chain: Any) -> list[np.ndarray]:
    """The sets of states that the chain, a dense or a sparse array, never leaves once it is there."""
    edges = scipy.sparse.coo_array(chain > 0)
    n_classes, labels = scipy.sparse.csgraph.connected_components(edges, connection="strong")
    leaking = labels[edges.row][labels[edges.row] != labels[edges.col]]
    return [np.flatnonzero(labels == label) for label in np.setdiff1d(np.arange(n_classes), leaking)]


def stationary(chain: np.ndarray) -> np.ndarray:
    """The distribution ``mu`` with ``mu @ chain = mu``; exactly 0 on transient states."""
    states, *others = closed_classes(chain)
    if others:
        raise ValueError(
            f"Under this policy states {states[0]} and {others[0][0]} never reach each other, so there is no unique "
            "stationary distribution. Use a policy that connects them, such as one that tries every action."
        )
    balance = np.eye(len(states)) - chain[np.ix_(states, states)].T + 1
    mu = np.zeros(len(chain))
    mu[states] = np.maximum(np.linalg.solve(balance, np.ones(len(states))), 0)
    return mu / mu.sum()


# The best reward per step of any finite MDP, periodic or not, connected or not. In the long run every policy stays in
# an *end component*: a set of states that some of its actions keep closed and connected. Within one, the best reward
# per step is a single number. What is left is to reach the best of them.

ROUNDS = 100
LONGEST_WAIT = 1e11  # steps. A move that takes longer on average is lost in float64's rounding.
FINEST, COARSEST = 1e-12, 1e-6  # accuracy aimed at, and settled for, as shares of the largest reward in use


@dataclass(frozen=True)
class _Problem:
    """``moves`` is sparse ``[s * n_actions + a, s']``. A reward of minus infinity forbids an action."""

    moves: Any
    rewards: np.ndarray
    durations: np.ndarray

    def best(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each state's highest rate ``(r + P v - v) / duration``, and the row of ``moves`` that has it."""
        rates = (self.rewards + (self.moves @ values).reshape(self.rewards.shape) - values[:, None]) / self.durations
        rows = np.arange(len(values)) * rates.shape[1] + rates.argmax(axis=1)
        return rates.ravel()[rows], rows

    def sweeps(self) -> range:
        """As many sweeps of value iteration as cost about one :meth:`leap`."""
        return range(30 + len(self.rewards) ** 3 // (100 * (self.moves.nnz + 20_000)))

    def leap(self, rates: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The change in the values over ``LONGEST_WAIT`` steps of one policy: policy iteration, never singular."""
        durations, matrix = self.durations.ravel()[rows], -self.moves[rows].toarray()
        matrix[np.diag_indices_from(matrix)] += 1 + durations / LONGEST_WAIT
        return np.linalg.solve(matrix, rates * durations)


def optimal_gain(moves: Any, rewards: np.ndarray, durations: np.ndarray, start: np.ndarray) -> float:
    """
    :param moves: Sparse ``[s * n_actions + a, s']`` probabilities.
    :param rewards: ``[s, a]``.
    :param durations: ``[s, a]``, each at least 1.
    """
    gains, n_actions = np.full(len(start), np.nan), rewards.shape[1]
    for states, stays in _end_components(moves, n_actions, start):
        rows = (states[:, None] * n_actions + np.arange(n_actions)).ravel()
        inner = moves if len(states) == len(start) else moves[rows][:, states]
        gains[states] = _connected_gain(_Problem(inner, np.where(stays, rewards[states], -np.inf), durations[states]))
    lowest, spread = np.nanmin(gains), np.nanmax(gains) - np.nanmin(gains)
    if spread == 0:
        return float(lowest)
    reaching = _Problem(moves, np.zeros_like(rewards), np.ones_like(rewards))
    return float(lowest + spread * (start @ _best_prizes(reaching, np.nan_to_num((gains - lowest) / spread))))


def _end_components(moves: Any, n_actions: int, start: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each largest one that can be reached from the start: its states, and ``[state, action]`` flags for staying."""
    graphs, stays = scipy.sparse.csgraph, np.ones((len(start), n_actions), bool)
    distances = graphs.dijkstra(_graph(moves, stays), indices=np.flatnonzero(start), unweighted=True, min_only=True)
    stays[np.isinf(distances)] = False
    while True:
        labels = graphs.connected_components(_graph(moves, stays), connection="strong")[1]
        least, most = (f.reduceat(labels[moves.indices], moves.indptr[:-1]) for f in (np.minimum, np.maximum))
        leaves = ((least != most) | (least != labels.repeat(n_actions))).reshape(stays.shape)
        if not (stays & leaves).any():
            break
        stays &= ~leaves
    for label in np.unique(labels[stays.any(axis=1)]):
        yield np.flatnonzero(labels == label), stays[labels == label]


def _graph(moves: Any, allowed: np.ndarray) -> Any:
    """``[s, s']``, positive where an allowed action can lead."""
    rows = np.flatnonzero(allowed)
    owners = np.ones(len(rows)), (rows // allowed.shape[1], rows)
    return scipy.sparse.csr_array(owners, shape=(len(allowed), allowed.size)) @ moves


def _connected_gain(problem: _Problem) -> float:
    """
    For any values, the optimum is at most the highest rate, and at least the lowest rate in a closed class of the
    greedy policy. Value iteration closes that gap where the chain mixes quickly, and leaps close it elsewhere.
    """
    values = np.zeros(len(problem.rewards))
    for accuracy in np.geomspace(FINEST, COARSEST, ROUNDS):
        for _ in problem.sweeps():
            rates, rows = problem.best(values)
            tolerance = accuracy * np.abs(problem.rewards.ravel()[rows]).max()
            if np.ptp(rates) <= tolerance:
                return float(rates.max() + rates.min()) / 2
            values += (rates - rates.max()) / 2  # Half a step, so that periodic chains settle too.
        rates, rows = problem.best(values)
        lower, upper = max(rates[states].min() for states in closed_classes(problem.moves[rows])), rates.max()
        rounding = min(4 * np.spacing(np.abs(values).max()), tolerance * COARSEST / accuracy)
        if upper - lower <= max(tolerance, rounding):
            return float(lower + upper) / 2
        values += problem.leap(rates - lower, rows)
        values -= values.max()
    raise _unsettled(f"lies between {lower:.8g} and {upper:.8g}")


def _best_prizes(problem: _Problem, prizes: np.ndarray) -> np.ndarray:
    """The highest expected prize, from 0 to 1, of the end component in which a run from each state comes to stay."""
    for _ in range(ROUNDS):
        for _ in problem.sweeps():
            rates = problem.best(prizes)[0]
            if rates.max() <= 1e-14:
                return prizes
            prizes = prizes + rates
        rates, rows = problem.best(prizes)
        prizes = prizes + problem.leap(np.where(rates > 1e-15, rates, 0), rows)
    raise _unsettled("depends on where a run comes to stay")


def _unsettled(fact: str) -> ValueError:
    return ValueError(
        f"The optimal reward per step {fact}, but some states take so long to reach each other that float64 cannot "
        f"settle it. Remove moves whose probability is below {1 / LONGEST_WAIT:g}, or connect those states better."
    )


# The exact reward per step of a deterministic policy, in a task whose states are counts with no upper bound.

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
    raise ValueError(
        f"This policy's states run away, or have more than {MAX_TRANSITIONS:,} transitions, so its exact reward per "
        f"step is unknown.{found} Simulate it instead."
    )


def _reachable_chain(model: Model, policy: Policy, bound: int) -> tuple[Any, np.ndarray, np.ndarray] | None:
    """The sparse ``[to, from]`` probabilities, rewards and leaks of the states that are reached; None if too many."""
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
    return scipy.sparse.csc_array((probabilities, targets, starts), (len(numbers),) * 2).tocsr(), rewards, leaks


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


def _long_run_shares(flows: Any) -> np.ndarray:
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
    operator = scipy.sparse.linalg.LinearOperator(flows.shape, change, dtype=np.float64)
    correction, failed = scipy.sparse.linalg.gmres(
        operator, -change(start), rtol=0, atol=1e-11, restart=30, maxiter=100
    )
    if failed:
        raise ValueError("This policy's states mix too slowly for their shares to be found. Simulate it instead.")
    return start + correction
