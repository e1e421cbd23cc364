"""Tasks that this project did not ship: some from other packages, and some written as a user would write them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation

from tdac_envs import CompiledEnv


def motor(name: str) -> gym.Env:
    """From gym-electric-motor, whose observation is a tuple of the state and the reference."""
    import gym_electric_motor as gem

    env = gem.make(name, visualization=())
    size = sum(part.shape[0] for part in env.observation_space)
    joined = TransformObservation(env, lambda pair: np.float32(np.concatenate(pair)), spaces.Box(-2, 2, (size,)))
    return TimeLimit(joined, 1000)


def mobile(name: str) -> gym.Env:
    import mobile_env  # noqa: F401

    return gym.make(name)


def _start_at_zero(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    state[:] = 0


def _heat(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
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


def _read_oven(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    out[0], out[1], out[2], out[3] = 180 + 20 * state[0], 180 + 20 * state[1], 20 * state[4], 20 * state[5]


def oven(gain: float = 1.0) -> gym.Env:
    """It shows the temperature, the set point, the error's leaky sum and the last change. It never ends."""
    seen, heat = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-1, 1, (1,))
    return CompiledEnv(_start_at_zero, _heat, seen, heat, [gain], state_size=6, observe=_read_oven)


def _fill(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    state[0], state[1] = rng.uniform(-0.3, 0.3), 0


def _pump(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    state[1] = 0.95 * state[1] + 0.02 * rng.normal()
    state[0] += 0.3 * action[0] + state[1]
    trips = abs(state[0]) >= 1
    return (-50.0 if trips else -1 - state[0] ** 2 - 0.1 * action[0] ** 2), trips


def tank() -> gym.Env:
    """Running it costs money, and letting it overflow or run dry is fined."""
    return TimeLimit(CompiledEnv(_fill, _pump, spaces.Box(-3, 3, (2,)), spaces.Box(-1, 1, (1,))), 200)


def _wear(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    cost = 4.0 * (action.max() > 0)  # calling the crew out
    for i in range(len(state)):
        if action[i] > 0:
            cost, state[i] = cost + 2 + 8 * (state[i] >= 10), 0
        state[i] = min(state[i] + rng.poisson(0.4 + 0.2 * i), 10)
        cost += 0.05 * state[i] + 5 * (state[i] >= 10)
    return -cost, False


def machines() -> gym.Env:
    """Four machines wear out. Servicing them together saves a call-out, and a broken one costs more."""
    return CompiledEnv(_start_at_zero, _wear, spaces.Box(0, 10, (4,)), spaces.MultiBinary(4))


def _store(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    flow = action[0] - 1
    paid = -state[1] * (flow / 0.95 if flow > 0 else flow * 0.95)
    state[0] += flow
    state[1] = 50 + 0.9 * (state[1] - 50) + 8 * rng.normal()
    return paid, False


def _within_capacity(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    out[0], out[1], out[2] = state[0] > 0, True, state[0] < 4


def battery() -> gym.Env:
    """It sells, waits or buys at a price that reverts to its mean. Masks keep the charge within its capacity."""
    seen = spaces.Box(-np.inf, np.inf, (2,))
    return CompiledEnv(_start_at_zero, _store, seen, spaces.Discrete(3), action_mask=_within_capacity)


def _sell(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    wanted, sold = rng.poisson(20), 0.0
    for age in range(2, -1, -1):  # the oldest first
        taken = min(state[age], wanted - sold)
        state[age], sold = state[age] - taken, sold + taken
    wasted = state[2]
    state[2], state[1], state[0] = state[1], state[0], action[0]
    return 3 * sold - 2 * action[0] - wasted - 0.1 * (state[1] + state[2]), False


def bakery() -> gym.Env:
    """Its goods keep for three days, and the order is a whole number."""
    return CompiledEnv(_start_at_zero, _sell, spaces.Box(0, 60, (3,)), spaces.Box(0, 60, (1,), np.int64))
