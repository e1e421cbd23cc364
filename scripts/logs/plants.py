"""
Four plants from other packages, for `scripts/logs/benchmark.py`.

The heaters and the motor were used in developing the search. The reactor and the tanks were not.
"""

import contextlib
import io
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from scipy.integrate import odeint

from scripts.logs.tasks import Plant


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


class Reactor(gym.Env):
    """
    The stirred tank `cstr` of the package `pcgym`, whose reaction gives off heat. The jacket's temperature sets the
    concentration. A step is 6 s. We add a dead time of 5 steps, a feed whose temperature drifts unseen, a noisy
    sensor, a set point that moves about every 10 minutes, and the cost: the squared error, in mmol/l.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(295, 302, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        from pcgym.model_classes import cstr

        super().reset(seed=seed)
        self.model, self.state, self.on_its_way = cstr(int_method="casadi"), np.array([0.89, 323.0]), [299.0] * 5
        self.drift, self.target = 0.0, 0.89
        return np.float32([self.state[0], self.target]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.on_its_way.append(float(action[0]))
        self.drift = 0.98 * self.drift + 0.1 * self.np_random.normal()
        inputs = np.array([self.on_its_way.pop(0), 350 + self.drift, 1])
        self.state = odeint(lambda state, _: self.model(state, inputs), self.state, [0, 0.1])[-1]
        reading = self.state[0] + 0.001 * self.np_random.normal()
        cost = (1000 * (reading - self.target)) ** 2
        moves, target = self.np_random.random() < 0.01, self.np_random.uniform(0.87, 0.91)
        self.target = target if moves else self.target
        return np.float32([reading, self.target]), -float(cost), False, False, {}


class Tanks(gym.Env):
    """
    `four_tank` of `pcgym`: each of two pumps mainly fills the other's tank, through an upper tank that is not seen.
    The actions are in the order that pairs them so. A step is 10 s. We add noisy sensors, set points that move about
    every 15 minutes, and the cost: the squared errors, in cm.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(1, 10, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        from pcgym.model_classes import four_tank

        super().reset(seed=seed)
        self.model, self.levels = four_tank(int_method="casadi"), np.array([0.13, 0.15, 0.27, 0.14])
        self.targets = self.levels[:2].copy()
        return np.float32([*self.levels[:2], *self.targets]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        pumps = np.array(action[::-1], float)
        self.levels = odeint(lambda levels, _: self.model(levels, pumps), self.levels, [0, 10])[-1]
        readings = self.levels[:2] + 0.001 * self.np_random.normal(size=2)
        cost = np.square(100 * (readings - self.targets)).sum()
        moves, targets = self.np_random.random(2) < 1 / 90, self.np_random.uniform([0.1, 0.12], [0.17, 0.2])
        self.targets = np.where(moves, targets, self.targets)
        return np.float32([*readings, *self.targets]), -float(cost), False, False, {}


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
    "heaters": Plant(Heaters, pi(np.array([10.0, 15.0]), 15, [40, 40]), 8640, 5.0),
    "motor with dead time": Plant(motor, pi(20, 36, [0.1]), 8640, 0.1),
    # Their gains are near the best of a grid on the true plant.
    "reactor with dead time": Plant(Reactor, pi(-100, 35, [299]), 8640, 0.35),
    "tanks": Plant(Tanks, pi(60, 25, [6, 6]), 8640, 0.45),
}
