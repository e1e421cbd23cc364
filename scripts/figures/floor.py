"""
STAC's floor: the errors that remain late in a run, against the width of the critic of equation 5.

The states are one-hot, so the critic has no approximation error, and any floor is the theorem's term in the width.
"""

import gymnasium as gym
import numpy as np
import torch

from sb3_tdac import STAC, presets
from sb3_tdac.callbacks import GradientNormCallback, TrackingErrorCallback
from sb3_tdac.comparison import plots
from sb3_tdac.core.files import save_figure
from scripts.figures.experiment import draw_band, histories, parse, sweep
from scripts.figures.rates import draw_guide, fit
from scripts.figures.stac_rate import LABELS

WIDTHS, DIVISORS, N_POINTS = (4, 16, 64, 256), (64, 8, 1), 6
# Equation 5's squared gradient falls as 1 / width, so at one step size a wider critic learns more slowly.
STEPS = {"The theorem's step": False, "The critic's step times width / 4": True}


def run(seed: int, steps: int, width: int, scaled: bool) -> dict:
    """Each error's mean over the second half of the run."""
    settings = presets.stac_theorem(steps)
    settings["critic_learning_rate"] *= width / WIDTHS[0] if scaled else 1
    network = {"network": "equation_5", "net_arch": {"pi": [4], "vf": [width]}, "dtype": torch.float64}
    settings["policy_kwargs"] |= network
    points = np.linspace(steps / 2, steps, N_POINTS).round().astype(int).tolist()
    callbacks = [GradientNormCallback(points), TrackingErrorCallback(points)]
    env = gym.make("tdac/Garnet-v0", n_features=None, max_episode_steps=-1)
    STAC("MlpPolicy", env, seed=seed, **settings).learn(steps, callbacks, log_interval=steps)
    return {key: np.mean(values[1:]) for key, values in histories(*callbacks).items() if key in LABELS}


def main() -> None:
    args = parse(__doc__, seeds=5, steps=640_000)
    lengths, widths = [args.steps // divisor for divisor in DIVISORS], np.array(WIDTHS)

    def name(length: int, width: int, scaled: bool) -> str:
        return f"{length} {width}" + " scaled" * (scaled and width > WIDTHS[0])

    cases = {
        name(length, width, scaled): {"steps": length, "width": width, "scaled": scaled}
        for scaled in STEPS.values()
        for length in lengths
        for width in WIDTHS
    }
    data = sweep("floor", run, cases, args)
    figure, grid = plots.new_figure(len(STEPS), len(LABELS))
    for row, (title, scaled) in zip(grid, STEPS.items(), strict=True):
        for axes, (key, label) in zip(row, LABELS.items(), strict=True):
            for index, length in enumerate(lengths):
                errors = np.column_stack([data[name(length, width, scaled)][key] for width in WIDTHS])
                mean, band = errors.mean(axis=0), (errors.min(axis=0), errors.max(axis=0))
                draw_band(axes, widths, mean, band, index, f"T = {length:,}")
                means, medians = (" ".join(f"{x:.2g}" for x in both) for both in (mean, np.median(errors, axis=0)))
                print(f"{title}, {label}, T = {length}: means {means}; slope {fit(widths, errors)}; medians {medians}")
            draw_guide(axes, widths, (widths[0], mean[0]))
            axes.set(xscale="log", yscale="log", xlabel="critic's width", ylabel=label, title=title)
    grid[0, 1].legend(loc="lower right", fontsize="small")
    figure.suptitle(f"STAC on Garnet(5, 2, 5), second half of a run of T steps: mean and range of {args.seeds} runs")
    save_figure(figure, args.out / "floor.png")


if __name__ == "__main__":
    main()
