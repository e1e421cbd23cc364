"""TDC on the paper's two spirals, and TD beside it on a third where TD diverges."""

import contextlib
import copy

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

import sb3_tdac
from experiment import draw_band, parse, sweep
from sb3_tdac import TDC, DivergenceError, Transitions, presets
from sb3_tdac.comparison import plots
from tdc_curves import SAMPLING, draw_row, watch

SPIRALS = {1: "Spiral 1", 2: "Spiral 2"}


class Peak(BaseCallback):
    """Keeps the values' norm every `every` updates."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self.every, self.norms = every, []

    def _on_training_start(self) -> None:
        self._on_step()

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every == 0:
            with torch.no_grad():
                self.norms.append(self.model.policy.value_net(torch.eye(3)).norm().item())
        return True


def settings(example: int | str) -> dict:
    preset = presets.tdc_spiral(example)
    preset["policy_kwargs"]["dtype"] = torch.float64
    return preset


def run(seed: int, steps: int, example: int, iid: bool) -> dict:
    model = TDC("SpiralPolicy", None, seed=seed, **settings(example))
    return watch(model, gym.make("tdac/Spiral-v0").unwrapped.mdp, iid, steps, seed)


def run_divergent(seed: int, steps: int, algo: str) -> dict:
    """A run that overflows keeps its last norm."""
    log = Transitions.from_mdp(
        gym.make("tdac/Spiral-v0", direction=-1).unwrapped.mdp, np.ones((3, 1)), steps, seed=seed
    )
    peak, model = Peak(max(steps // 50, 1)), getattr(sb3_tdac, algo)("SpiralPolicy", None, **settings("divergent"))
    with contextlib.suppress(DivergenceError):
        model.learn_from(log, sampling="sequential", callback=peak)
    timesteps = np.arange(0, steps + 1, peak.every)
    return {"timesteps": timesteps, "norm": np.pad(peak.norms, (0, len(timesteps) - len(peak.norms)), "edge")}


def main() -> None:
    args = parse(__doc__, seeds=40, steps=100_000)
    cases = {f"{n} {name}": {"example": n, "iid": iid} for n in SPIRALS for name, iid in SAMPLING.items()}
    data = sweep("spirals", run, cases, args)
    figure, grid = plots.new_figure(2, 3)
    for row, (n, title) in zip(grid, SPIRALS.items(), strict=True):
        draw_row(row, title, {name: data[f"{n} {name}"] for name in SAMPLING})
    figure.suptitle(f"TDC: mean and 5–95% band of {args.seeds} runs")
    plots.save_figure(figure, args.out / "spirals.png")

    short = copy.copy(args)
    short.steps = max(args.steps // 10, 1)
    data = sweep("divergence", run_divergent, {algo: {"algo": algo} for algo in ("TDC", "TD")}, short)
    figure, grid = plots.new_figure(1, 1, size=(6, 3.8))
    for index, (algo, curves) in enumerate(data.items()):
        shown = np.maximum.accumulate(curves["norm"], axis=1) if algo == "TD" else curves["norm"]
        low, median, high = np.quantile(shown / shown[:, :1], [0.05, 0.5, 0.95], axis=0)
        draw_band(
            grid[0, 0], curves["timesteps"][0], median, (low, high), index, algo + ", peak so far" * (algo == "TD")
        )
        print(f"{algo}: the values' norm is multiplied by {median[-1]:.3g} ({low[-1]:.3g} to {high[-1]:.3g})")
    grid[0, 0].set(yscale="log", xlabel="updates", ylabel="‖V‖ over its first value (the truth is 0)")
    grid[0, 0].legend(title=f"median and 5–95% band of {args.seeds} runs")
    plots.save_figure(figure, args.out / "divergence.png")


if __name__ == "__main__":
    main()
