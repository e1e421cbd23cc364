"""Small plants and games of control, written as a user would write them."""

import math
from collections.abc import Callable

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from numpy import ndarray
from numpy.random import Generator

from tdac_envs import CompiledEnv


def empty(state: ndarray, params: ndarray, rng: Generator) -> None:
    """The state starts at 0."""


def _heat(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple[float, bool]:
    """The state is the temperature and its set point as deviations, the heater's own heat, and the load."""
    temperature, target, heater, load = state[0], state[1], state[2], state[3]
    state[2] = 0.7 * heater + 0.3 * params[0] * action[0]
    state[3] = 0.99 * load + 0.02 * rng.normal()
    state[0] = 0.9 * temperature + 0.2 * (state[2] + load) + 0.01 * rng.normal()
    state[4] = 0.98 * state[4] + (target - state[0])
    state[5] = state[0] - temperature
    if rng.random() < 0.01:
        state[1] = rng.uniform(-1, 1)
    return -((state[0] - target) ** 2) - 0.01 * action[0] ** 2, False


def _read_oven(state: ndarray, params: ndarray, out: ndarray) -> None:
    out[0], out[1], out[2], out[3] = 180 + 20 * state[0], 180 + 20 * state[1], 20 * state[4], 20 * state[5]


def oven(gain: float = 1.0) -> gym.Env:
    """It shows the temperature, the set point, the error's leaky sum and the last change. It never ends."""
    seen, heat = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-1, 1, (1,))
    return CompiledEnv(empty, _heat, seen, heat, [gain], state_size=6, observe=_read_oven)


PIDS = {"good": (3.0, 0.15, 3.0), "badly tuned": (0.3, 0.12, 0.0)}


def pid(proportional: float, integral: float, derivative: float) -> Callable[[ndarray], ndarray]:
    """For the oven."""

    def control(seen: ndarray) -> ndarray:
        power = (proportional * (seen[1] - seen[0]) + integral * seen[2] - derivative * seen[3]) / 20
        return np.float32([min(max(power, -1), 1)])

    return control


def _fill(state: ndarray, params: ndarray, rng: Generator) -> None:
    state[0], state[1] = rng.uniform(-0.3, 0.3), 0


def _pump(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple[float, bool]:
    state[1] = 0.95 * state[1] + 0.02 * rng.normal()
    state[0] += 0.3 * action[0] + state[1]
    trips = abs(state[0]) >= 1
    return (-50.0 if trips else -1 - state[0] ** 2 - 0.1 * action[0] ** 2), trips


def tank() -> gym.Env:
    """Running it costs money, and letting it overflow or run dry is fined."""
    return TimeLimit(CompiledEnv(_fill, _pump, spaces.Box(-3, 3, (2,)), spaces.Box(-1, 1, (1,))), 200)


def _flow(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple[float, bool]:
    state[0] = 0.98 * state[0] + state[3] + 0.1 * rng.normal()
    state[3], state[2], state[1] = state[2], state[1], action[0]
    return -(state[0] ** 2), False


def _level(state: ndarray, params: ndarray, out: ndarray) -> None:
    out[0] = state[0]


def pipe() -> gym.Env:
    """A level drifts, and an action takes three steps to reach it. The best policy leaves the noise of four steps."""
    env = CompiledEnv(
        empty, _flow, spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,)), state_size=4, observe=_level
    )
    return TimeLimit(env, 200)


def _drop(state: ndarray, params: ndarray, rng: Generator) -> None:
    state[0], state[1] = rng.uniform(-math.pi, math.pi), rng.uniform(-1, 1)


def _swing(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple[float, bool]:
    angle = (state[0] + math.pi) % (2 * math.pi) - math.pi
    cost = angle**2 + 0.1 * state[1] ** 2 + 0.001 * action[0] ** 2
    state[1] = min(max(state[1] + 0.05 * (15 * math.sin(state[0]) + 3 * action[0]), -8.0), 8.0)
    state[0] += 0.05 * state[1]
    return -cost, False


def _position(state: ndarray, params: ndarray, out: ndarray) -> None:
    out[0], out[1] = math.cos(state[0]), math.sin(state[0])


def blind_pendulum() -> gym.Env:
    """Pendulum, without its speed."""
    env = CompiledEnv(_drop, _swing, spaces.Box(-1, 1, (2,)), spaces.Box(-2, 2, (1,)), state_size=2, observe=_position)
    return TimeLimit(env, 200)


def _roll_into_valley(state: ndarray, params: ndarray, rng: Generator) -> None:
    state[0] = rng.uniform(-0.6, -0.4)


def _drive(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    """Moore's mountain car."""
    speed = min(max(state[1] + 0.001 * (action[0] - 1) - 0.0025 * np.cos(3 * state[0]), -0.07), 0.07)
    state[0], state[1] = max(state[0] + speed, -1.2), speed * (state[0] + speed > -1.2)
    return -1.0, state[0] >= 0.5


def mountain_car() -> gym.Env:
    return TimeLimit(CompiledEnv(_roll_into_valley, _drive, spaces.Box(-2, 2, (2,)), spaces.Discrete(3)), 200)


def _walk(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple[float, bool]:
    state[0] = max(state[0] + 2 * action[0] - 1, 0.0)
    if state[0] == 5:
        return -10.0, True
    return -1.0, False


def toll_exit() -> gym.Env:
    """Each step in a corridor costs 1, and its exit costs 10. Leaving at once returns -14, and staying -100."""
    return TimeLimit(CompiledEnv(empty, _walk, spaces.Box(0, 5, (1,)), spaces.Discrete(2)), 100)
