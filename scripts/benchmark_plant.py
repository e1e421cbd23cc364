"""Starting from today's controller, and learning on after the plant has changed."""

import argparse
from collections.abc import Callable

import gymnasium as gym
import numpy as np
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_tdac import STAC, evaluate_average_reward
from scripts.tasks.plants import oven
from tdac_envs import CompiledEnv

WINDOW = 2000
PIDS = {"good": (3.0, 0.15, 3.0), "badly tuned": (0.3, 0.12, 0.0)}


class RewardCurve(KVWriter):
    def __init__(self) -> None:
        self.rewards: list[float] = []

    def write(self, key_values: dict, key_excluded: dict, step: int = 0) -> None:
        self.rewards.append(key_values["rollout/reward_per_step"])


def pid(proportional: float, integral: float, derivative: float) -> Callable[[np.ndarray], np.ndarray]:
    def control(seen: np.ndarray) -> np.ndarray:
        power = (proportional * (seen[1] - seen[0]) + integral * seen[2] - derivative * seen[3]) / 20
        return np.float32([min(max(power, -1), 1)])

    return control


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
        seen, reward, *_ = env.step(controller(seen))
        total[step] = -reward
    return total.reshape(n_windows, WINDOW).mean(1)


def from_a_pid(seeds: range) -> None:
    for name, gains in PIDS.items():
        for seed in seeds:
            plant, twin = oven(), oven()
            model = STAC("MlpPolicy", plant, seed=seed).imitate(pid(*gains))
            twin.np_random.bit_generator.state = plant.np_random.bit_generator.state
            ours, theirs = costs(model, 100), twin_costs(pid(*gains), twin, 100)
            model.learn(2_000_000 - model.num_timesteps, reset_num_timesteps=False)
            last, its = (evaluate_average_reward(one, oven(), 20_000, seed=1).mean for one in (model, pid(*gains)))
            print(
                f"{name} PID, seed {seed}: it costs {theirs.mean():.4f}. The first 200,000 steps of learning cost "
                f"{ours.sum() / theirs.sum() - 1:+.1%}, and their worst {WINDOW:,} {(ours / theirs).max() - 1:+.1%}. "
                f"After 2M steps the policy costs {last / its - 1:+.1%}."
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
