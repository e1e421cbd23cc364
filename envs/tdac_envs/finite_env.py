"""The Gymnasium environment of a finite MDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tdac_envs.compiler.simulator import Simulated, Twin
from tdac_envs.finite_twin import finite_twin
from tdac_envs.mdp import FiniteMDP
from tdac_envs.rendering import RenderedEnv


def cumulative(probabilities: np.ndarray) -> np.ndarray:
    """Running sums along the last axis that end at exactly 1, so that no uniform draw falls beyond them."""
    sums = np.cumsum(probabilities, axis=-1)
    return sums / np.where(sums[..., -1:] > 0, sums[..., -1:], 1)


class FiniteMDPEnv(RenderedEnv, Simulated):
    """
    Samples a :class:`FiniteMDP`. The observation is ``mdp.features[s]`` and ``info["state"]`` is ``s``.

    :param mdp: The tables to sample.
    :param render_mode: With ``"human"``, ``render()`` prints the observation; with ``"rgb_array"`` it draws bars.
    """

    _twin: Twin | None = None

    def __init__(self, mdp: FiniteMDP, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.mdp = mdp
        low, high = min(mdp.features.min(), 0), max(mdp.features.max(), 1)
        self.observation_space = spaces.Box(low, high, mdp.features.shape[1:], np.float32)
        self.action_space = spaces.Discrete(mdp.n_actions)
        self._successors = cumulative(mdp.transitions)
        self._starts = cumulative(mdp.start)
        self._state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state = self._draw(self._starts)
        return self.mdp.features[self._state].copy(), {"state": self._state}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        mdp, index = self.mdp, int(action)
        if index != action or not 0 <= index < mdp.n_actions:
            raise ValueError(f"This MDP has no action {action}. Use an integer from 0 to {mdp.n_actions - 1}.")
        if mdp.terminal[self._state]:
            raise gym.error.ResetNeeded(f"The episode ended in state {self._state}. Call reset() before step().")
        reward = mdp.rewards[self._state, index]
        self._state = state = self._draw(self._successors[self._state, index])
        reward = reward[state] if mdp.rewards.ndim == 3 else reward
        return mdp.features[state].copy(), float(reward), bool(mdp.terminal[state]), False, {"state": state}

    @contextmanager
    def _simulation(self) -> Iterator[Any]:
        mdp = self.mdp
        sources = self._starts, self._successors, mdp.rewards, mdp.features, mdp.terminal, self.np_random
        if self._twin is None or not self._twin.is_of(*sources):
            self._twin = finite_twin(*sources)
        simulator = self._twin.pointer.group
        simulator.state[0], simulator.observation[:] = self._state, mdp.features[self._state].ravel()
        try:
            yield self._twin.pointer
        finally:
            self._state = int(simulator.state[0])

    def _shown(self) -> np.ndarray:
        return self.mdp.features[self._state]

    def _draw(self, sums: np.ndarray) -> int:
        return int(sums.searchsorted(self.np_random.random(), side="right"))
