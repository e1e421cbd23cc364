"""A continuing linear-quadratic regulator."""

import numpy as np
from gymnasium import spaces
from scipy.linalg import solve_discrete_are

from tdac_envs.compiled_env import CompiledEnv
from tdac_envs.compiler.simulator import start_at_zero

_DYNAMICS = 0.96 * np.eye(3) + 0.02 * (np.eye(3, k=1) + np.eye(3, k=-1))
_STATE_COST = 0.01


class LQREnv(CompiledEnv):
    """
    ``x' = A x + u + w`` in three dimensions from ``x = 0``, with unit Gaussian noise ``w`` and the reward
    ``-(0.01 x.x + u.u)``. ``A`` has 0.96 on the diagonal and 0.02 beside it: it is stable, since with bounded
    actions the state of an unstable system escapes for good. Actions are clipped to [-1, 1], which is six standard
    deviations of the optimal ones.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        both = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-1, 1, (3,))
        super().__init__(start_at_zero, _step, *both, np.zeros(6), render_mode=render_mode)

    def optimal_average_reward(self) -> float:
        """Minus the least cost per step: the trace of the Riccati equation's solution."""
        return -float(np.trace(solve_discrete_are(_DYNAMICS, np.eye(3), _STATE_COST * np.eye(3), np.eye(3))))


def _step(x: np.ndarray, action: np.ndarray, scratch: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    """It has no parameters, so ``params`` is scratch space, which saves two allocations in each step."""
    u, drift = scratch[:3], np.dot(_DYNAMICS, x, scratch[3:])
    state_cost = _STATE_COST * np.dot(x, x)
    for i in range(3):
        u[i] = min(max(action[i], -1.0), 1.0)
        x[i] = drift[i] + u[i] + rng.standard_normal()
    return -(state_cost + np.dot(u, u)), False
