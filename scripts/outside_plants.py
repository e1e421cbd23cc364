"""Two plants from other packages, for `benchmark_logs.py`. Nothing was tuned on them."""

import contextlib
import io
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from log_tasks import Plant


class Heaters(gym.Env):
    """
    The model of the Temperature Control Lab in the package `tclab`: two coupled heaters whose sensors lag and are
    coarse. A step is 10 s. We add set points, which move about every 10 minutes, and the cost: the squared errors.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(0, 100, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        from tclab import TCLabModel

        super().reset(seed=seed)
        random.seed(seed)  # Its sensors draw from this.
        with contextlib.redirect_stdout(io.StringIO()):
            self.lab, self.time, self.targets = TCLabModel(synced=False), 0.0, np.array([40.0, 35.0])
        self.lab.tlast = 0.0
        return self._read(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.lab.Q1(float(action[0]))
        self.lab.Q2(float(action[1]))
        self.time += 10
        self.lab.update(self.time)
        moves, targets = self.np_random.random(2) < 1 / 60, self.np_random.uniform([35, 32], [60, 45])
        self.targets = np.where(moves, targets, self.targets)
        seen = self._read()
        return seen, -float(np.square(seen[:2] - seen[2:]).sum()), False, False, {}

    def _read(self) -> np.ndarray:
        return np.float32([self.lab.T1, self.lab.T2, *self.targets])


def motor() -> gym.Env:
    """Current control of a DC motor from `gym-electric-motor`, with its own reward, and a dead time of 4 steps."""
    import gym_electric_motor as gem
    from gym_electric_motor.physical_system_wrappers import DeadTimeProcessor

    env = gem.make(
        "Cont-CC-SeriesDc-v0", visualization=(), physical_system_wrappers=(DeadTimeProcessor(4),), state_filter=["i"]
    )
    return TransformObservation(env, lambda pair: np.float32(np.concatenate(pair)), spaces.Box(-np.inf, np.inf, (2,)))


def pi(gain: Any, reset_steps: float, bias: Any) -> Callable[[gym.Env], Callable]:
    """For observations that hold the readings and then their set points. Its sum stops at the action's bounds."""

    def make(env: Any) -> Callable:
        total, space = np.array(bias, float), env.action_space

        def control(seen: np.ndarray) -> np.ndarray:
            push = gain * np.subtract(*seen.reshape(2, -1)[::-1])
            is_free = (push + total > space.low) & (push + total < space.high)
            total[:] += is_free * push / reset_steps
            return push + total

        return control

    return make


PLANTS = {
    "heaters": Plant(Heaters, pi(np.array([10.0, 15.0]), 15, [40, 40]), 8640, 5.0, 5000),
    "motor with dead time": Plant(motor, pi(20, 36, [0.1]), 8640, 0.1, 5000),
}
