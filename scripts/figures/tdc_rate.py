"""TDC's rate: its errors averaged over a run of T updates, with step sizes proportional to 1 / sqrt(T)."""

from itertools import pairwise

import gymnasium as gym
import numpy as np
import torch

from sb3_tdac import TDC, presets
from sb3_tdac.comparison import plots
from sb3_tdac.core.files import save_figure
from scripts.figures.experiment import parse, sweep
from scripts.figures.garnet import TARGET
from scripts.figures.rates import draw_guide, fit, run_means
from scripts.figures.tdc_curves import PANELS

PROBLEMS = {"garnet": "Garnet(5, 2, 5), where A is singular", "spiral": "Spiral 1, where A is invertible"}
KEYS = ("grad_norm_sq", "tracking_error_mu_sq", "tracking_error_sq")
# What --steps is divided by, and the share of --seeds that run so long. A long run averages its own noise.
LENGTHS = {10_000: 1, 1000: 1, 100: 1, 10: 0.3, 1: 0.1}


def run(seed: int, steps: int, problem: str) -> dict:
    settings = presets.tdc_garnet() if problem == "garnet" else presets.tdc_spiral(1)
    settings |= {"learning_rate": steps**-0.5, "aux_learning_rate": 5 * steps**-0.5, "seed": seed}
    settings["policy_kwargs"]["dtype"] = torch.float64
    if problem == "spiral":
        return run_means(TDC("SpiralPolicy", gym.make("tdac/Spiral-v0", max_episode_steps=-1), **settings), steps)
    policies = {"target_policy": np.tile(TARGET, (5, 1)), "behavior_policy": np.full((5, 2), 0.5)}
    return run_means(TDC("MlpPolicy", gym.make("tdac/Garnet-v0", max_episode_steps=-1), **policies, **settings), steps)


def main() -> None:
    args = parse(__doc__, seeds=10, steps=10**8)
    shares = {args.steps // divisor: share for divisor, share in LENGTHS.items() if args.steps >= 100 * divisor}
    cases = {
        f"{problem} {length}": {"problem": problem, "steps": length, "seeds": max(round(share * args.seeds), 1)}
        for length, share in shares.items()
        for problem in PROBLEMS
    }
    data, lengths = sweep("tdc_rate", run, cases, args), list(shares)
    figure, grid = plots.new_figure(1, 2, size=(5.4, 4.2))
    for axes, (problem, title) in zip(grid[0], PROBLEMS.items(), strict=True):
        for index, key in enumerate(KEYS):
            errors, style = {length: data[f"{problem} {length}"][key] for length in lengths}, plots.style(index)
            means = [runs.mean() for runs in errors.values()]
            axes.plot(lengths, means, label=PANELS[key], **style)
            for length, runs in errors.items():
                axes.plot([length] * len(runs), runs, ".", color=style["color"], alpha=0.5)
            if index == 0:
                draw_guide(axes, lengths, (lengths[-1], means[-1]))
            # A seed's first weights set its level, so a slope takes only the seeds that ran both lengths.
            slopes = [
                fit(np.array([short, long]), np.column_stack([errors[short][: len(errors[long])], errors[long]]))
                for short, long in pairwise(lengths)
            ]
            print(f"{problem}, {key}: means {', '.join(f'{mean:.2g}' for mean in means)}; slopes {', '.join(slopes)}")
        axes.set(xscale="log", yscale="log", xlabel="length of the run, T", ylabel="mean over the run", title=title)
    grid[0, 0].legend()
    figure.suptitle("TDC: each dot is a run, and the lines join their means")
    save_figure(figure, args.out / "tdc_rate.png")


if __name__ == "__main__":
    main()
