"""The STAC paper's experiment: Pendulum against the critic's width and depth, with equation 5 as printed beside it."""

import gymnasium as gym
import numpy as np
import scipy
import torch
from stable_baselines3.common.monitor import Monitor

from experiment import draw_band, parse, sweep
from sb3_tdac import STAC, presets
from sb3_tdac.comparison import plots

EPISODE, WINDOW = 1000, 40
WIDTHS, DEPTHS = (16, 64, 200), (1, 2, 3)


def run(seed: int, steps: int, width: int, depth: int, printed: bool = False) -> dict:
    env, settings = gym.make("Pendulum-v1", max_episode_steps=EPISODE), presets.stac_pendulum(width, depth)
    if printed:  # The network assumes a state of norm at most 1, and float32 would round its updates away.
        env = gym.wrappers.TransformObservation(env, lambda state: state / np.float32(65**0.5), None)
        settings["step_rule"] = "sgd"
        settings["policy_kwargs"] |= {"network": "equation_5", "dtype": torch.float64}
    env = Monitor(env)
    STAC("MlpPolicy", env, seed=seed, **settings).learn(steps, log_interval=None)
    return {"returns": env.get_episode_rewards()}


def draw(axes, returns: np.ndarray, index: int, label: str) -> None:
    """The mean of each run's last 40 returns, averaged over the runs, with Student's 95% interval."""
    means = np.array([returns[:, max(end - WINDOW, 0) : end].mean(axis=1) for end in range(1, returns.shape[1] + 1)])
    middle, error = means.mean(axis=1), scipy.stats.sem(means, axis=1) * scipy.stats.t.ppf(0.975, len(returns) - 1)
    draw_band(axes, EPISODE * np.arange(1, len(means) + 1), middle, (middle - error, middle + error), index, label)
    print(f"{label}: {middle[-1]:.0f} +/- {error[-1]:.0f}")


def main() -> None:
    args = parse(__doc__, seeds=10, steps=2_000_000)
    panels = {
        "Critic's width, at depth 2": {f"width {width}": {"width": width, "depth": 2} for width in WIDTHS},
        "Critic's depth, at width 200": {f"depth {depth}": {"width": 200, "depth": depth} for depth in DEPTHS},
        "Equation 5 with SGD, as printed": {"width 64, depth 2": {"width": 64, "depth": 2, "printed": True}},
    }

    def name(case: dict) -> str:
        return "-".join(map(str, case.values()))

    data = sweep("pendulum", run, {name(case): case for cases in panels.values() for case in cases.values()}, args)
    figure, grid = plots.new_figure(1, 3)
    for axes, (title, cases) in zip(grid[0], panels.items(), strict=True):
        for index, (label, case) in enumerate(cases.items()):
            draw(axes, data[name(case)]["returns"], index, label)
        axes.set(title=title, xlabel="steps", ylabel="return of 1,000 steps", ylim=(-8000, 0))
        axes.legend()
    figure.suptitle(f"Pendulum: mean of the last {WINDOW} returns, with the 95% interval of {args.seeds} runs")
    plots.save_figure(figure, args.out / "pendulum_critics.png")


if __name__ == "__main__":
    main()
