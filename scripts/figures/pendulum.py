"""The STAC paper's experiment: Pendulum against the critic's width and depth, with equation 5 as printed beside it."""

import gymnasium as gym
import numpy as np
import scipy
import torch
from stable_baselines3.common.monitor import Monitor

from sb3_tdac import STAC, presets
from sb3_tdac.comparison import plots
from sb3_tdac.core.files import save_figure
from scripts.figures.experiment import draw_band, flags, sweep

EPISODE, WINDOW, UPRIGHT = 1000, 40, -400
# A case is the critic's width and depth, and the run's length as a multiple of --steps. Small critics learn slowly.
PANELS = {
    "Critic's width, at depth 2": {"width 16": (16, 2, 2), "width 64": (64, 2, 2), "width 200": (200, 2, 1)},
    "Critic's depth, at width 200": {"depth 1": (200, 1, 2), "depth 2": (200, 2, 1), "depth 3": (200, 3, 1)},
}
PRINTED = "Equation 5 with SGD"


def run(seed: int, steps: int, width: int, depth: int, rate: float, printed: bool = False) -> dict:
    env, settings = gym.make("tdac/Pendulum-v0", max_episode_steps=EPISODE), presets.stac_pendulum(width, depth)
    settings |= {"learning_rate": rate, "critic_learning_rate": rate}
    if printed:  # The network assumes a state of norm at most 1, and float32 would round its updates away.
        env = gym.wrappers.TransformObservation(env, lambda state: state / np.float32(65**0.5), None)
        settings["step_rule"] = "sgd"
        settings["policy_kwargs"] |= {"network": "equation_5", "dtype": torch.float64}
    env = Monitor(env)
    STAC("MlpPolicy", env, seed=seed, **settings).learn(max(steps, EPISODE), log_interval=100_000)
    return {"returns": env.get_episode_rewards()}


def with_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the last axis, which is the runs, and half of Student's 95% interval."""
    return values.mean(axis=-1), scipy.stats.sem(values, axis=-1) * scipy.stats.t.ppf(0.975, values.shape[-1] - 1)


def running_means(returns: np.ndarray) -> np.ndarray:
    """`[episode, run]`: the mean of the run's last 40 returns."""
    return np.array([returns[:, max(end - WINDOW, 0) : end].mean(axis=1) for end in range(1, returns.shape[1] + 1)])


def describe(returns: np.ndarray, common: int) -> str:
    """A curve is flat if its last quarter is no better than its third. All cases run for `common` episodes."""
    means, quarter = running_means(returns), max(returns.shape[1] // 4, 1)
    last, before = returns[:, -quarter:], returns[:, -2 * quarter :][:, :quarter]
    found = {
        "first 40": returns[:, :WINDOW].mean(axis=1),
        f"after {common} episodes": means[:common][-1],
        "at the end": means[-1],
        "last quarter less the third": last.mean(axis=1) - before.mean(axis=1),
    }
    figures = "; ".join("{} {:.0f} +/- {:.0f}".format(name, *with_error(runs)) for name, runs in found.items())
    return f"{figures}; last quarter's median episode {np.median(last):.0f}, {(last > UPRIGHT).mean():.0%} upright"


def main() -> None:
    parser = flags(__doc__, seeds=10, steps=400_000)
    parser.add_argument("--rate", type=float, default=5e-5, help="the step size (default 5e-5; the paper's is 5e-6)")
    args = parser.parse_args()
    cases = {
        f"{width}x{depth}": {"width": width, "depth": depth, "rate": args.rate, "steps": length * args.steps}
        for panel in PANELS.values()
        for width, depth, length in panel.values()
    }
    # Equation 5's gradients are so small that it can take ten times the step again.
    cases[PRINTED] = {"width": 64, "depth": 2, "rate": 10 * args.rate, "steps": args.steps // 4, "printed": True}
    data = sweep("pendulum", run, cases, args)
    for name, case in data.items():
        print(f"{name}: {describe(case['returns'], max(args.steps // EPISODE, 1))}")

    shown = {title: {label: "{}x{}".format(*case) for label, case in panel.items()} for title, panel in PANELS.items()}
    shown[f"{PRINTED}, step {10 * args.rate:g}"] = {"width 64, depth 2": PRINTED}
    figure, grid = plots.new_figure(1, len(shown))
    for axes, (title, names) in zip(grid[0], shown.items(), strict=True):
        for index, (label, name) in enumerate(names.items()):
            middle, error = with_error(running_means(data[name]["returns"]))
            draw_band(axes, np.arange(1, len(middle) + 1), middle, (middle - error, middle + error), index, label)
        axes.set(title=title, xlabel="episodes of 1,000 steps", ylabel="return", ylim=(-8000, 0))
        axes.legend()
    summary = f"mean of the last {WINDOW} returns, with the 95% interval of {args.seeds} runs"
    figure.suptitle(f"Pendulum, step {args.rate:g}: {summary}")
    save_figure(figure, args.out / "pendulum_critics.png")


if __name__ == "__main__":
    main()
