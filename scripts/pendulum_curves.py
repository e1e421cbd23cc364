"""The STAC paper's Pendulum runs, and how their returns are drawn."""

import argparse

import gymnasium as gym
import numpy as np
import scipy
import torch
from stable_baselines3.common.monitor import Monitor

from experiment import draw_band, sweep
from sb3_tdac import STAC, presets
from sb3_tdac.comparison import plots

EPISODE, WINDOW = 1000, 40
WIDTHS, DEPTHS = (16, 64, 200), (1, 2, 3)


def run(seed: int, steps: int, width: int, depth: int, rate: float, printed: bool = False) -> dict:
    env, settings = gym.make("tdac/Pendulum-v0", max_episode_steps=EPISODE), presets.stac_pendulum(width, depth)
    settings |= {"learning_rate": rate, "critic_learning_rate": rate}
    if printed:  # The network assumes a state of norm at most 1, and float32 would round its updates away.
        env = gym.wrappers.TransformObservation(env, lambda state: state / np.float32(65**0.5), None)
        settings["step_rule"] = "sgd"
        settings["policy_kwargs"] |= {"network": "equation_5", "dtype": torch.float64}
    env = Monitor(env)
    STAC("MlpPolicy", env, seed=seed, **settings).learn(steps, log_interval=None)
    return {"returns": env.get_episode_rewards()}


def critic_panels(rate: float, width: int) -> dict[str, dict[str, dict]]:
    """The cases of a panel of widths, and of a panel of depths at this width."""
    return {
        "Critic's width, at depth 2": {f"width {n}": {"width": n, "depth": 2, "rate": rate} for n in WIDTHS},
        f"Critic's depth, at width {width}": {f"depth {n}": {"width": width, "depth": n, "rate": rate} for n in DEPTHS},
    }


def with_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the last axis, which is the runs, and half of Student's 95% interval."""
    return values.mean(axis=-1), scipy.stats.sem(values, axis=-1) * scipy.stats.t.ppf(0.975, values.shape[-1] - 1)


def draw(axes, returns: np.ndarray, index: int, label: str) -> None:
    """Each run's mean of its last 40 returns. A curve is flat if its last fifth changes it by about 0."""
    means = np.array([returns[:, max(end - WINDOW, 0) : end].mean(axis=1) for end in range(1, returns.shape[1] + 1)])
    middle, error = with_error(means)
    draw_band(axes, EPISODE * np.arange(1, len(means) + 1), middle, (middle - error, middle + error), index, label)
    change, its_error = with_error(means[-1] - means[len(means) * 4 // 5 - 1])
    print(
        f"{label}: {middle[-1]:.0f} +/- {error[-1]:.0f}, median {np.median(means[-1]):.0f}, "
        f"{(means[-1] > -300).sum()} runs above -300; change over the last fifth {change:.0f} +/- {its_error:.0f}"
    )


def figure_of(name: str, file: str, panels: dict[str, dict[str, dict]], title: str, args: argparse.Namespace) -> None:
    def key(case: dict) -> str:
        return "-".join(map(str, case.values()))

    data = sweep(name, run, {key(case): case for cases in panels.values() for case in cases.values()}, args)
    figure, grid = plots.new_figure(1, len(panels))
    for axes, (heading, cases) in zip(grid[0], panels.items(), strict=True):
        for index, (label, case) in enumerate(cases.items()):
            draw(axes, data[key(case)]["returns"], index, label)
        axes.set(title=heading, xlabel="steps", ylabel="return of 1,000 steps", ylim=(-8000, 0))
        axes.locator_params("x", nbins=4)
        axes.legend()
    figure.suptitle(f"{title}: mean of the last {WINDOW} returns, with the 95% interval of {args.seeds} runs")
    plots.save_figure(figure, args.out / file)
