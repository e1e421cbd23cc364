"""Sampling a path through a finite MDP."""

from numpy import ndarray

from tdac_envs.compiler.jit import Portable, helper


@Portable
def walk(starts: ndarray, policy: ndarray, moves: ndarray, restarts: ndarray, uniform: ndarray, path: ndarray) -> None:
    """Fill ``path`` with rows ``(s, a, s')``. The first three tables are cumulative probabilities."""
    for t in range(len(path)):
        fresh = t == 0 or restarts[path[t - 1, 2]]
        path[t, 0] = state = _draw(starts, uniform[t, 0]) if fresh else path[t - 1, 2]
        path[t, 1] = action = _draw(policy[state], uniform[t, 1])
        path[t, 2] = _draw(moves[state, action], uniform[t, 2])


@helper
def _draw(sums: ndarray, uniform: float) -> int:
    low, high = 0, len(sums) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if uniform < sums[middle] else (middle + 1, high)
    return low
