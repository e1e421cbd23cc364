"""The wrappers that the compiled loop sees through, and how it keeps their books."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor

from sb3_tdac.sb3.vec_env import LeanMonitor, record_episode
from tdac_envs.compiler.simulator import Simulated

NO_LIMIT = 2**62
_MONITORS = (Monitor, LeanMonitor)
_TRANSPARENT = (*_MONITORS, TimeLimit, OrderEnforcing, PassiveEnvChecker)


class Wrapping:
    """One environment's wrappers, outermost first. Their types must match exactly: a subclass may do anything."""

    def __init__(self, env: gym.Env) -> None:
        self.layers: list[Any] = []
        while isinstance(env, gym.Wrapper):
            self.layers.append(env)
            env = env.env
        self.core: Any = env
        self.limits: list[Any] = [layer for layer in self.layers if type(layer) is TimeLimit]
        self.monitors = [layer for layer in self.layers if type(layer) in _MONITORS]

    def obstacle(self) -> str | None:
        own = self.core.observation_space, self.core.action_space
        if not isinstance(self.core, Simulated):
            return f"{type(self.core).__name__} is not a CompiledEnv"
        for layer in self.layers:
            patched = vars(layer).keys() & {"step", "reset", "action_masks"}
            spaces = layer.observation_space, layer.action_space
            if type(layer) not in _TRANSPARENT or patched or spaces != own:
                return f"the wrapper {type(layer).__name__} runs in Python"
        if any(monitor.info_keywords or monitor.reset_keywords for monitor in self.monitors):
            return "the Monitor has keywords, which only Python can read"
        if self.monitors and self.limits and self.layers.index(self.monitors[-1]) > self.layers.index(self.limits[0]):
            return "a Monitor lies inside a TimeLimit"
        return self.core._obstacle()

    def clock(self) -> tuple[int, int]:
        """The steps left in this episode, and those in a whole one."""
        lengths = [min(limit._max_episode_steps, NO_LIMIT) for limit in self.limits]
        left = [length - (limit._elapsed_steps or 0) for length, limit in zip(lengths, self.limits, strict=True)]
        return min(left, default=NO_LIMIT), min(lengths, default=NO_LIMIT)

    def needs_reset(self) -> bool:
        guards = [layer for layer in self.layers if type(layer) is OrderEnforcing]
        return any(monitor.needs_reset for monitor in self.monitors) or not all(guard.has_reset for guard in guards)

    def enter(self, rewards: np.ndarray, endings: np.ndarray) -> list[tuple[int, dict]]:
        """Bring the wrappers up to date with these steps. Returns the last step and the summary of each episode."""
        ends = np.flatnonzero(endings).tolist()
        for limit in self.limits:
            limit._elapsed_steps = len(rewards) - ends[-1] - 1 if ends else limit._elapsed_steps + len(rewards)
        episodes = [list(_episodes(monitor, rewards, ends)) for monitor in self.monitors]
        return episodes[0] if episodes else []


def _episodes(monitor: Any, rewards: np.ndarray, ends: list[int]) -> Iterator[tuple[int, dict]]:
    is_lean, start = type(monitor) is LeanMonitor, 0
    monitor.total_steps += len(rewards)
    for end in [*ends, None]:
        part = rewards[start : None if end is None else end + 1]
        if is_lean:
            monitor.episode_return += float(part.sum())
            monitor.episode_length += len(part)
        else:
            monitor.rewards += part.tolist()
        if end is not None:
            totals = (
                (monitor.episode_return, monitor.episode_length)
                if is_lean
                else (sum(monitor.rewards), len(monitor.rewards))
            )
            yield end, record_episode(monitor, *totals)
            monitor.rewards, start = [], end + 1
            if is_lean:
                monitor.episode_return, monitor.episode_length = 0.0, 0
