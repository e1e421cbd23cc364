"""A continuing linear-quadratic regulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.linalg import solve_discrete_are

from tdac_envs.compiler.simulator import Simulated, Twin, built_in_simulator, observe_state, start_at_zero
from tdac_envs.rendering import RenderedEnv

_DYNAMICS = 0.96 * np.eye(3) + 0.02 * (np.eye(3, k=1) + np.eye(3, k=-1))
_STATE_COST = 0.01


class LQREnv(RenderedEnv, Simulated):
    """
    ``x' = A x + u + w`` in three dimensions from ``x = 0``, with unit Gaussian noise ``w`` and the reward
    ``-(0.01 x.x + u.u)``. ``A`` has 0.96 on the diagonal and 0.02 beside it: it is stable, since with bounded
    actions the state of an unstable system escapes for good. Actions are clipped to [-1, 1], which is six standard
    deviations of the optimal ones.
    """

    _twin: Twin | None = None

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.action_space = spaces.Box(-1, 1, (3,), np.float32)
        self._state = np.zeros(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state = np.zeros(3)
        return self._state.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        x, u = self._state, np.asarray(action, dtype=np.float64).clip(-1, 1)
        self._state = _DYNAMICS @ x + u + self.np_random.standard_normal(3)
        return self._state.astype(np.float32), -float(_STATE_COST * (x @ x) + u @ u), False, False, {}

    def optimal_average_reward(self) -> float:
        """Minus the least cost per step: the trace of the Riccati equation's solution."""
        return -float(np.trace(solve_discrete_are(_DYNAMICS, np.eye(3), _STATE_COST * np.eye(3), np.eye(3))))

    def _shown(self) -> np.ndarray:
        return self._state

    @contextmanager
    def _simulation(self) -> Iterator[Any]:
        rng = self.np_random
        if self._twin is None or not self._twin.is_of(rng):
            functions = start_at_zero, _step, observe_state
            self._twin = Twin(built_in_simulator(functions, (3, 3, 3), np.zeros(6), rng), rng)
        simulator = self._twin.pointer.group
        simulator.state[:] = simulator.observation[:] = self._state
        try:
            yield self._twin.pointer
        finally:
            self._state = simulator.state.copy()


def _step(x: np.ndarray, action: np.ndarray, scratch: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    """``LQREnv.step`` in place. Its products go through BLAS too, so that they round alike."""
    u, drift = scratch[:3], np.dot(_DYNAMICS, x, scratch[3:])
    state_cost = _STATE_COST * np.dot(x, x)
    for i in range(3):
        u[i] = min(max(action[i], -1.0), 1.0)
        x[i] = drift[i] + u[i] + rng.standard_normal()
    return -(state_cost + np.dot(u, u)), False
