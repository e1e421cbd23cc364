"""The criss-cross network as a model: its transitions, its optimum and its priority rules."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tdac_envs import long_run
from tdac_envs.compiler.jit import Portable, inlined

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
class Network:
    """The rates λ and μ. As a :class:`long_run.Model`, it turns arrivals away when it holds ``bound`` jobs."""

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

    def moves(self, states: np.ndarray, actions: np.ndarray, bound: int) -> long_run.Moves:
        changes = np.array([[[1, 0, 0], [0, 0, 1], [0, -1, 0], served] for served in ([-1, 1, 0], [0, 0, -1])])
        successors, jobs = states[:, None] + changes[actions], states.sum(axis=1)
        possible = (successors.min(axis=2) >= 0) & (successors.sum(axis=2) <= bound)
        successors = np.where(possible[..., None], successors, states[:, None])
        chances = np.broadcast_to(self.chances, possible.shape)
        return long_run.Moves(successors, chances, -1.0 * jobs, (jobs == bound) * self.chances[:2].sum())

    def bound(self, rarity: float) -> int:
        """A number of jobs that the busier server's queue reaches about this rarely."""
        if not (self.second > 0 and 0 < self.arrival <= MAX_LOAD * min(SHARED_RATE / 2, self.second)):
            raise ValueError(f"{self} cannot be solved exactly. Keep both servers' loads above 0 and up to {MAX_LOAD}.")
        return max(50, math.ceil(math.log(rarity, self.arrival / min(SHARED_RATE / 2, self.second))))

    def average_reward(self, policy: long_run.Policy) -> float:
        return long_run.average_reward(self, policy, self.bound(1e-6))


@cache
def least_cost(network: Network) -> float:
    return solve(network, network.bound(1e-8)).cost


class Solution(NamedTuple):
    """The least cost, and the relative value of each state at ``values[rows[class 1, class 2] + class 3]``."""

    cost: float
    values: np.ndarray
    rows: np.ndarray


def solve(network: Network, bound: int) -> Solution:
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
