"""Starting from today's controller, and learning on after the plant has changed."""

import argparse
from collections.abc import Callable

import gymnasium as gym
import numpy as np
from stable_baselines3.common.logger import KVWriter, Logger

from outside_tasks import oven
from sb3_tdac import STAC
from tdac_envs import CompiledEnv

WINDOW = 2000
PIDS = {"good": (3.0, 0.15, 3.0), "badly tuned": (0.3, 0.12, 0.0)}


class RewardCurve(KVWriter):
    def __init__(self) -> None:
        self.rewards: list[float] = []

    def write(self, key_values: dict, key_excluded: dict, step: int = 0) -> None:
        self.rewards.append(key_values["rollout/reward_per_step"])


def pid(proportional: float, integral: float, derivative: float) -> Callable[[np.ndarray], float]:
    return lambda seen: (proportional * (seen[1] - seen[0]) + integral * seen[2] - derivative * seen[3]) / 20


def costs(model: STAC, n_windows: int) -> np.ndarray:
    """Learn on, and return the cost per step in each window."""
    curve = RewardCurve()
    model.set_logger(Logger(None, [curve]))
    model.learn(n_windows * WINDOW, log_interval=WINDOW, reset_num_timesteps=False)
    return -np.array(curve.rewards)


def twin_costs(controller: Callable, env: CompiledEnv, n_windows: int) -> np.ndarray:
    """The controller's own cost in each window, from a reset. It meets the same set points and loads as a learner."""
    seen, total = env.reset()[0], np.zeros(n_windows * WINDOW)
    for step in range(len(total)):
        seen, reward, *_ = env.step(np.float32([np.clip(controller(seen), -1, 1)]))
        total[step] = -reward
    return total.reshape(n_windows, WINDOW).mean(1)


def from_a_pid(seeds: range) -> None:
    for name, gains in PIDS.items():
        for seed in seeds:
            plant, twin = oven(), oven()
            model = STAC("MlpPolicy", plant, seed=seed).imitate(pid(*gains))
            twin.np_random.bit_generator.state = plant.np_random.bit_generator.state
            ours, theirs = costs(model, 100), twin_costs(pid(*gains), twin, 100)
            worst, last = (ours / theirs).max() - 1, ours[-10:].sum() / theirs[-10:].sum() - 1
            print(
                f"{name} PID, seed {seed}: it costs {theirs.mean():.4f}; the worst {WINDOW:,} steps of learning cost "
                f"{worst:+.1%}, and the last 20,000 {last:+.1%}"
            )


def from_base_stock(seeds: range) -> None:
    for seed in seeds:
        env = gym.make("tdac/LostSales-v0", max_episode_steps=-1)
        shop, rule = env.unwrapped, env.unwrapped.best_base_stock()
        model = STAC("MlpPolicy", env, seed=seed).imitate(rule)
        worst, best = costs(model, 1500).max(), shop.optimal_average_reward()
        learnt = shop.average_reward(lambda stocks, model=model: model.predict(stocks, deterministic=True)[0])
        print(
            f"base stock, seed {seed}: above the optimum, the rule costs {shop.average_reward(rule) / best - 1:.1%}, "
            f"the worst {WINDOW:,} steps {-worst / best - 1:.1%}, and the last policy {learnt / best - 1:.2%}"
        )


def after_a_flip(seeds: range) -> None:
    for seed in seeds:
        plant = oven()
        model = STAC("MlpPolicy", plant, seed=seed)
        fresh = costs(model, 50)
        plant.params[0] = -1
        print(f"flip, seed {seed}: steps 20,000 to 30,000 cost {fresh[10:15].mean():.4f} fresh, ", end="")
        print(f"and {costs(model, 15)[10:].mean():.4f} after the heater's sign has flipped")


PARTS = {part.__name__: part for part in (from_a_pid, from_base_stock, after_a_flip)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part](range(args.seeds))


if __name__ == "__main__":
    main()
