"""How often the interval of `simulate_policies` holds a gain that is known exactly. It prints a Markdown table."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_tdac import simulate_policies
from scripts.tasks.plants import empty
from tdac_envs import CompiledEnv


def up_to(level: int) -> Callable[[np.ndarray], Any]:
    return lambda stock: min(max(level - stock.sum(), 0), 15)


def _gamble(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple:
    return action[0] * (1 - 10_000.0 * (rng.random() < 1e-4)), False


def _either(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple:
    """The two actions have the same mean, and use the generator in different ways."""
    reward = rng.exponential(1.0) if action[0] == 0 else rng.poisson(4) / 4
    return reward, rng.random() < 0.1


def _coins(step: Callable[..., tuple]) -> gym.Env:
    return CompiledEnv(empty, step, spaces.Box(0, 1, (1,)), spaces.Discrete(2))


def cases() -> dict[str, tuple[Callable[[], gym.Env], dict[str, Any], dict[str, Any], float]]:
    """The environment, the policies, the arguments and the true gain."""
    shop, either = partial(gym.make, "tdac/LostSales-v0", max_episode_steps=-1), {"a": lambda _: 0, "b": lambda _: 1}
    low, high = (
        shop().unwrapped.average_reward(lambda s, n=n: np.clip(n - s.sum(1), 0, 15).astype(int)) for n in (15, 16)
    )
    rules, queue = {"a": up_to(15), "b": up_to(16)}, partial(gym.make, "tdac/CrissCross-v0")
    first, third = (queue().unwrapped.average_reward(queue().unwrapped.priority_rule(kind)) for kind in (1, 3))
    priorities = {"a": lambda _, action_masks: 1 - action_masks[0], "b": lambda _, action_masks: int(action_masks[1])}
    return {
        "Two base-stock levels": (shop, rules, {"n_steps": 100_000}, high - low),
        "Two priority rules, with masks": (queue, priorities, {"n_steps": 100_000}, third - first),
        "Equal returns from different draws": (
            partial(_coins, _either),
            either,
            {"n_steps": 20_000, "per": "episode"},
            0,
        ),
        "Equal, with a cost of 10,000 in one step of 10,000": (
            partial(_coins, _gamble),
            either,
            {"n_steps": 400_000},
            0,
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="of each case")
    seeds = range(parser.parse_args().runs)
    print("| Case | True gain | The interval holds it | Called `better` |\n|---|---|---|---|")
    for name, (make, policies, arguments, truth) in cases().items():
        results = [simulate_policies(make, policies, seed=seed, **arguments)["b"] for seed in seeds]
        covered = np.mean([result.gain_interval[0] <= truth <= result.gain_interval[1] for result in results])
        better = np.mean([result.verdict == "better" for result in results])
        print(f"| {name} | {truth:.3g} | {covered:.1%} | {better:.1%} |", flush=True)


if __name__ == "__main__":
    main()
