"""What a history buys where the readings are not the whole state, and what its differences buy over raw readings."""

import argparse
import math

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from sb3_tdac import STAC, simulate_policies
from tdac_envs import CompiledEnv


def fill(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    state[:] = 0


def flow(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    state[0] = 0.98 * state[0] + state[3] + 0.1 * rng.normal()
    state[3], state[2], state[1] = state[2], state[1], action[0]
    return -(state[0] ** 2), False


def level(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    out[0] = state[0]


def pipe() -> gym.Env:
    """A level drifts, and an action takes three steps to reach it. The best policy leaves the noise of four steps."""
    env = CompiledEnv(fill, flow, Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,)), state_size=4, observe=level)
    return gym.wrappers.TimeLimit(env, 200)


def drop(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    state[0], state[1] = rng.uniform(-math.pi, math.pi), rng.uniform(-1, 1)


def swing(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    angle = (state[0] + math.pi) % (2 * math.pi) - math.pi
    cost = angle**2 + 0.1 * state[1] ** 2 + 0.001 * action[0] ** 2
    state[1] = min(max(state[1] + 0.05 * (15 * math.sin(state[0]) + 3 * action[0]), -8.0), 8.0)
    state[0] += 0.05 * state[1]
    return -cost, False


def position(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    out[0], out[1] = math.cos(state[0]), math.sin(state[0])


def pendulum() -> gym.Env:
    """Pendulum, without its speed."""
    env = CompiledEnv(drop, swing, Box(-1, 1, (2,)), Box(-2, 2, (1,)), state_size=2, observe=position)
    return gym.wrappers.TimeLimit(env, 200)


def trained(env: gym.Env, history: int, has_differences: bool, seed: int, n_steps: int) -> STAC:
    model = STAC("MlpPolicy", env, history=history, seed=seed, backend="compiled")
    if window := model.policy.parts().window:
        window.layout.amounts[:] *= has_differences
    return model.learn(n_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200_000)
    args = parser.parse_args()
    cases = {"history=0": (0, True), "history=3": (3, True), "history=3, raw readings": (3, False)}
    for task in pipe, pendulum:
        for name, case in cases.items():
            models = {str(seed): trained(task(), *case, seed, args.steps) for seed in range(args.seeds)}
            report = simulate_policies(task, models, n_steps=100_000, seed=0)
            costs = [-report[seed].value for seed in models]
            print(f"{task.__name__}, {name}: cost per step {np.mean(costs):.4g} ({min(costs):.4g} to {max(costs):.4g})")
    print(f"pipe, the best possible: {0.01 * sum(0.98 ** (2 * age) for age in range(4)):.4g}")


if __name__ == "__main__":
    main()
