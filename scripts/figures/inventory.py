"""The exact cost of STAC's ordering policy against the seconds of training."""

import time

import gymnasium as gym
import numpy as np

from sb3_tdac import STAC
from sb3_tdac.comparison import plots
from sb3_tdac.core.files import save_figure
from scripts.figures.experiment import draw_band, parse, sweep

TASK = "tdac/LostSales-v0"


def run(seed: int, steps: int) -> dict:
    STAC("MlpPolicy", TASK).learn(2)  # Compiling is not timed.
    model, shop, spent = STAC("MlpPolicy", TASK, seed=seed), gym.make(TASK).unwrapped, 0.0
    curve: dict[str, list] = {"seconds": [], "cost": []}
    for mark in np.geomspace(steps / 40, steps, 16).astype(int).tolist():
        started = time.process_time()
        model.learn(mark - model.num_timesteps, reset_num_timesteps=False)
        spent += time.process_time() - started
        try:
            cost = -shop.average_reward(lambda stocks: model.predict(stocks, deterministic=True)[0])
        except ValueError:  # The stock runs away, which is off the top of the picture.
            cost = 1e6
        curve["seconds"].append(spent)
        curve["cost"].append(cost)
    return curve


def main() -> None:
    args = parse(__doc__, seeds=5, steps=1_500_000)
    data, shop = sweep("inventory", run, {"STAC": {}}, args)["STAC"], gym.make(TASK).unwrapped
    seconds, costs, least = np.median(data["seconds"], 0), data["cost"], -shop.optimal_average_reward()
    figure, grid = plots.new_figure(1, 1, (7.5, 3.6))
    axes, label = grid[0, 0], f"STAC at its defaults: the median and range of {args.seeds} seeds"
    draw_band(axes, seconds, np.median(costs, 0), (costs.min(0), costs.max(0)), 0, label)
    axes.axhline(-shop.average_reward(shop.best_base_stock()), label="the best base-stock rule", **plots.style(1))
    axes.axhline(least, color="black", linewidth=1, label="the optimum")
    axes.set(xlabel="seconds of training on one core", ylabel="exact cost per period", xlim=0)
    axes.set(ylim=(0.99 * least, 1.15 * least), title="Learning to order stock (lead time 2, lost sales)")
    axes.legend()
    save_figure(figure, args.out / "inventory.png")
    for spent, cost in zip(seconds, np.median(costs, 0), strict=True):
        print(f"{spent:.1f} s: {cost / least - 1:.2%} above the optimum")


if __name__ == "__main__":
    main()
