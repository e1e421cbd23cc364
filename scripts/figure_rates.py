"""The theorems' rates: errors averaged over a run of T steps on Garnet, with step sizes proportional to 1 / sqrt(T)."""

import gymnasium as gym
import numpy as np
import scipy
import torch

from experiment import draw_band, histories, parse, sweep
from figure_garnet import TARGET
from sb3_tdac import STAC, TDC, Transitions, presets
from sb3_tdac.callbacks import GradientNormCallback, TrackingErrorCallback
from sb3_tdac.comparison import plots

N_LENGTHS, N_POINTS = 5, 24
LABELS = {"grad_norm_sq": "‖∇J‖²", "tracking_error_sq": "tracking error", "average_reward_error_sq": "(η − J)²"}


def run(seed: int, steps: int, algo: str, divisor: int) -> dict:
    """The run's mean is a trapezoid sum over points that crowd at its start, where the errors change fastest."""
    length = steps // divisor
    points = np.geomspace(1, length, N_POINTS).round().astype(int).tolist()
    callbacks = [GradientNormCallback(points), TrackingErrorCallback(points)]
    if algo == "STAC":
        settings = presets.stac_theorem(length)
        settings["policy_kwargs"]["dtype"] = torch.float64
        env = gym.make("tdac/Garnet-v0", n_features=None, max_episode_steps=-1)
        STAC("MlpPolicy", env, seed=seed, **settings).learn(length, callbacks, log_interval=None)
    else:
        settings = presets.tdc_garnet() | {"learning_rate": length**-0.5, "aux_learning_rate": 5 * length**-0.5}
        settings["policy_kwargs"]["dtype"] = torch.float64
        log = Transitions.from_mdp(gym.make("tdac/Garnet-v0").unwrapped.mdp, np.full((5, 2), 0.5), length, seed=seed)
        model = TDC("MlpPolicy", None, target_policy=np.tile(TARGET, (5, 1)), seed=seed, **settings)
        model.learn_from(log, sampling="sequential", callback=callbacks)
    found = histories(*callbacks)
    return {key: np.trapezoid(found[key], found["timesteps"]) / length for key in LABELS if key in found}


def fit(lengths: np.ndarray, errors: np.ndarray) -> str:
    """The slope of log mean error on log T, with a 95% bootstrap interval over seeds. `errors` is `[seed, length]`."""

    def slope(seeds: np.ndarray) -> float:
        return np.polyfit(np.log(lengths), np.log(errors[seeds].mean(axis=0)), 1)[0]

    seeds = np.arange(len(errors))
    if len(seeds) < 2:
        return f"{slope(seeds):.2f}"
    low, high = scipy.stats.bootstrap([seeds], slope, n_resamples=2000, method="percentile", rng=0).confidence_interval
    return f"{slope(seeds):.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    args = parse(__doc__, seeds=10, steps=256_000)
    divisors = [4**power for power in reversed(range(N_LENGTHS))]
    cases = {f"{algo} {d}": {"algo": algo, "divisor": d} for algo in ("TDC", "STAC") for d in divisors}
    data, lengths = sweep("rates", run, cases, args), args.steps // np.array(divisors)
    figure, grid = plots.new_figure(1, 2, size=(5.8, 4.6))
    for axes, algo in zip(grid[0], ("TDC", "STAC"), strict=True):
        for index, key in enumerate(data[f"{algo} 1"]):
            errors = np.column_stack([data[f"{algo} {d}"][key] for d in divisors])
            label, mean = f"{LABELS[key]}: {fit(lengths, errors)}", errors.mean(axis=0)
            draw_band(axes, lengths, mean, np.quantile(errors, [0.05, 0.95], axis=0), index, label)
            guide = mean[0] * (lengths / lengths[0]) ** -0.5
            axes.plot(lengths, guide, color="grey", linewidth=0.8, label=None if index else "slope −½")
            print(algo, label)
        axes.set(xscale="log", yscale="log", xlabel="length of the run, T", ylabel="mean over the run", title=algo)
        axes.legend(title="fitted slope (95% interval)", loc="upper center", bbox_to_anchor=(0.5, -0.18))
    figure.suptitle(f"Garnet(5, 2, 5): mean and 5–95% band of {args.seeds} runs")
    plots.save_figure(figure, args.out / "rates.png")


if __name__ == "__main__":
    main()
