"""The criss-cross queueing network: its environment, its optimum and its priority rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from tdac_envs import chains
from tdac_envs.compiled_env import CompiledEnv
from tdac_envs.compiler.jit import Portable, inlined
from tdac_envs.compiler.simulator import start_at_zero

SHARED_RATE = 2.0
MAX_LOAD = 0.92
_BLOCK = 250  # pairs of sweeps between looks at the cost
_PRECISION = 2e-6


@dataclass(frozen=True)
class Priority:
    """Serves class ``first``, 1 or 3, whenever it has a job. Takes batches too, and needs no masks."""

    first: int

    def __call__(self, observation: ArrayLike, masks: Any = None) -> np.ndarray:
        jobs = np.asarray(observation)
        return (jobs[..., 0] == 0 if self.first == 1 else jobs[..., 2] > 0).astype(np.int64)


@dataclass(frozen=True)
class Queues:
    """The rates λ and μ. As a :class:`chains.Model`, it turns arrivals away when it holds ``bound`` jobs."""

    arrival: float
    second: float
    n_actions, n_outcomes = 2, 4

    @property
    def chances(self) -> np.ndarray:
        """Of an arrival of class 1, one of class 3, a service by server 2, and one by server 1."""
        rates = np.array([self.arrival, self.arrival, self.second, SHARED_RATE])
        return rates / rates.sum()

    def shape(self, bound: int) -> tuple[int, ...]:
        return (bound + 1,) * 3

    def moves(self, states: np.ndarray, actions: np.ndarray, bound: int) -> chains.Moves:
        changes = np.array([[[1, 0, 0], [0, 0, 1], [0, -1, 0], served] for served in ([-1, 1, 0], [0, 0, -1])])
        successors, jobs = states[:, None] + changes[actions], states.sum(axis=1)
        possible = (successors.min(axis=2) >= 0) & (successors.sum(axis=2) <= bound)
        successors = np.where(possible[..., None], successors, states[:, None])
        chances = np.broadcast_to(self.chances, possible.shape)
        return chains.Moves(successors, chances, -1.0 * jobs, (jobs == bound) * self.chances[:2].sum())

    def bound(self, rarity: float) -> int:
        """A number of jobs that the busier server's queue reaches about this rarely."""
        if not (self.second > 0 and 0 < self.arrival <= MAX_LOAD * min(SHARED_RATE / 2, self.second)):
            raise ValueError(f"{self} cannot be solved exactly. Keep both servers' loads above 0 and up to {MAX_LOAD}.")
        return max(50, math.ceil(math.log(rarity, self.arrival / min(SHARED_RATE / 2, self.second))))

    def average_reward(self, policy: chains.Policy) -> float:
        return chains.average_reward(self, policy, self.bound(1e-6))


@cache
def least_cost(network: Queues) -> float:
    return solve(network, network.bound(1e-8)).cost


class Solution(NamedTuple):
    """The least cost, and the relative value of each state at ``values[rows[class 1, class 2] + class 3]``."""

    cost: float
    values: np.ndarray
    rows: np.ndarray


def solve(network: Queues, bound: int) -> Solution:
    """
    By relative value iteration, with at most ``bound`` jobs. The empty network's gain rises to the answer, in the end
    geometrically, so the rest of its rise is summed as a geometric series.
    """
    counts = np.arange(bound + 2)
    lengths = np.maximum(bound + 2 - counts[:, None] - counts, 0)  # with a place for one job too many
    rows = lengths.cumsum().reshape(lengths.shape) - lengths
    values, spare = np.zeros((2, lengths.sum()))
    cost, rise, limit = 0.0, math.inf, math.inf
    while True:
        gain = _iterate(values, spare, rows, network.chances)
        ratio, rise, cost, earlier = (gain - cost) / rise, gain - cost, gain, limit
        limit = cost + rise * ratio / (1 - ratio) if 0 < ratio < 1 else cost
        if abs(rise) <= 1e-10 * cost or abs(limit - earlier) <= _PRECISION * cost:
            return Solution(limit, values, rows)


@Portable
def _iterate(values: np.ndarray, spare: np.ndarray, rows: np.ndarray, chances: np.ndarray) -> float:
    gain = 0.0
    for _ in range(2 * _BLOCK):
        gain = _sweep(values, spare, rows, chances)
        values, spare = spare, values
    return gain


@inlined
def _sweep(old: np.ndarray, new: np.ndarray, rows: np.ndarray, chances: np.ndarray) -> float:
    """Fills ``new``, less the empty network's gain, which it returns. Each row runs over the jobs of class 3."""
    arrival, second, shared, bound = chances[0], chances[2], chances[3], len(rows) - 2
    gain = arrival * (old[rows[1, 0]] + old[1])
    for one in range(bound + 1):
        for two in range(bound + 1 - one):
            here, joined, out = old[rows[one, two] :], old[rows[one + 1, two] :], new[rows[one, two] :]
            finished, moved = old[rows[one, max(two - 1, 0)] :], old[rows[one - 1, two + 1] :] if one else here
            full, cost = bound - one - two, one + two - gain
            out[0] = cost + arrival * (joined[0] + here[1]) + second * finished[0] + shared * min(moved[0], here[0])
            for fewer in range(full):
                three = fewer + 1
                served = second * finished[three] + shared * min(moved[three], here[fewer])
                # AVX2 cannot turn a vector of int64 into floats.
                out[three] = cost + np.int32(three) + arrival * (joined[three] + here[three + 1]) + served
            out[full] += arrival * (2 * here[full] - joined[full] - here[full + 1])  # Those arrivals are turned away.
    return gain


# The rate of each kind of arrival, and of server 2
_LOADS = {"IL": (0.3, 1.5), "BL": (0.3, 1), "IM": (0.6, 1.5), "BM": (0.6, 1), "IH": (0.9, 1.5), "BH": (0.9, 1)}


class CrissCrossEnv(CompiledEnv):
    """
    Jobs of classes 1 and 3 arrive at rate λ each, and share server 1, whose rate is 2. Class 3 then leaves, and class 1
    becomes class 2 and waits for server 2, whose rate is μ. The observation counts the three classes, and starts at 0.

    Action 0 has server 1 serve class 1, and action 1 class 3. An empty class is masked unless both are; choosing one
    anyway idles the server. A step is one event of the uniformised chain, whose rate is 2λ + 2 + μ. The reward is minus
    the number of jobs before the event. ``params`` is ``[λ, μ]``. An episode never ends, and the id has no time limit.

    :param load: ``I`` (imbalanced, μ = 1.5) or ``B`` (balanced, μ = 1), then ``L``, ``M`` or ``H`` (λ = 0.3, 0.6, 0.9).
    """

    def __init__(self, load: str = "BM", render_mode: str | None = None) -> None:
        if not isinstance(load, str) or load not in _LOADS:
            raise ValueError(f"load is {load!r}, which is unknown. Use one of {', '.join(map(repr, _LOADS))}.")
        both = spaces.Box(0, np.inf, (3,)), spaces.Discrete(2)
        super().__init__(
            start_at_zero, _happen, *both, _LOADS[load], action_mask=_allow_waiting, render_mode=render_mode
        )

    def optimal_average_reward(self) -> float:
        """Minus the least long-run mean number of jobs, with no time limit."""
        return -least_cost(Queues(*self.params.tolist()))

    def average_reward(self, policy: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float:
        """
        The exact long-run reward per step. Raises a ``ValueError`` if the queues run away.

        :param policy: A deterministic function from a batch of observations, and their masks, to their actions.
        """
        return Queues(*self.params.tolist()).average_reward(lambda states: policy(states, _masks(states)))

    def priority_rule(self, first: int = 3) -> Priority:
        """The rule that serves class ``first``, 1 or 3, whenever it has a job."""
        if first not in (1, 3):
            raise ValueError(f"first is {first!r}, but server 1 has no such class. Use 1 or 3.")
        return Priority(first)


def _masks(states: np.ndarray) -> np.ndarray:
    waiting = states[:, ::2] > 0
    return waiting | ~waiting[:, ::-1]


def _happen(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    arrival, second, jobs = params[0], params[1], state[0] + state[1] + state[2]
    event = rng.random() * (2 * arrival + second + SHARED_RATE)
    if event < 2 * arrival:
        state[0 if event < arrival else 2] += 1
    elif event < 2 * arrival + second:
        state[1] = max(state[1] - 1, 0.0)
    elif action[0] == 1:
        state[2] = max(state[2] - 1, 0.0)
    elif state[0] > 0:
        state[0] -= 1
        state[1] += 1
    return 0.0 - jobs, False


def _allow_waiting(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    out[0] = state[0] > 0 or state[2] == 0
    out[1] = state[2] > 0 or state[0] == 0
