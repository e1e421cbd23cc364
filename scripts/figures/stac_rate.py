"""STAC's rate: its errors averaged over a run of T steps on Garnet, with step sizes of 1 / sqrt(T)."""

import gymnasium as gym
import numpy as np

from sb3_tdac import STAC, presets
from sb3_tdac.comparison import plots
from sb3_tdac.core.files import save_figure
from scripts.figures.experiment import draw_band, parse, sweep
from scripts.figures.rates import draw_guide, fit, run_means

DIVISORS = (256, 64, 16, 4, 1)
LABELS = {"grad_norm_sq": "‖∇J‖²", "tracking_error_sq": "critic's error", "average_reward_error_sq": "(η − J)²"}


def run(seed: int, steps: int) -> dict:
    env = gym.make("tdac/Garnet-v0", n_features=None, max_episode_steps=-1)
    return run_means(STAC("MlpPolicy", env, seed=seed, **presets.stac_theorem(steps)), steps)


def main() -> None:
    args = parse(__doc__, seeds=10, steps=256_000)
    lengths = args.steps // np.array(DIVISORS)
    data = sweep("stac_rate", run, {str(length): {"steps": int(length)} for length in lengths}, args)
    figure, grid = plots.new_figure(1, 1, size=(7.5, 4.2))
    axes = grid[0, 0]
    for index, (key, name) in enumerate(LABELS.items()):
        errors = np.column_stack([case[key] for case in data.values()])
        label, mean = f"{name}: {fit(lengths, errors)}", errors.mean(axis=0)
        draw_band(axes, lengths, mean, np.quantile(errors, [0.05, 0.95], axis=0), index, label)
        draw_guide(axes, lengths, (lengths[0], mean[0]), "slope −½" if index == len(LABELS) - 1 else None)
        print(label)
    axes.set(xscale="log", yscale="log", xlabel="length of the run, T", ylabel="mean over the run")
    axes.legend(title="fitted slope (95% interval)", loc="center left", bbox_to_anchor=(1, 0.5))
    figure.suptitle(f"STAC on Garnet(5, 2, 5): mean and 5–95% band of {args.seeds} runs")
    save_figure(figure, args.out / "stac_rate.png")


if __name__ == "__main__":
    main()
