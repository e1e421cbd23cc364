"""TDC on the paper's two spirals, and TD beside it on a third where TD diverges."""

import contextlib
import copy

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

import sb3_tdac
from sb3_tdac import TDC, DivergenceError, Transitions, presets
from sb3_tdac.comparison import plots
from sb3_tdac.core.files import save_figure
from scripts.figures.experiment import draw_band, parse, sweep
from scripts.figures.tdc_curves import SAMPLING, draw_row, watch

SPIRALS = {1: "Spiral 1", 2: "Spiral 2"}
LARGEST_EXPONENT = 100


class Thetas(BaseCallback):
    """Keeps the spiral's one weight after every update, since TD's last climb takes only a few."""

    def _on_training_start(self) -> None:
        (self.theta,), self.thetas = self.model.policy.parameters(), []
        self._on_step()

    def _on_step(self) -> bool:
        self.thetas.append(self.theta.item())
        return True


def settings(example: int | str) -> dict:
    preset = presets.tdc_spiral(example)
    preset["policy_kwargs"]["dtype"] = torch.float64
    return preset


def run(seed: int, steps: int, example: int, iid: bool) -> dict:
    model = TDC("SpiralPolicy", None, seed=seed, **settings(example))
    return watch(model, gym.make("tdac/Spiral-v0").unwrapped.mdp, iid, steps, seed)


def run_divergent(seed: int, steps: int, algo: str) -> dict:
    """A run that overflows keeps its last norm. One that is thrown back to 0 shows only in its peak."""
    log = Transitions.from_mdp(
        gym.make("tdac/Spiral-v0", direction=-1).unwrapped.mdp, np.ones((3, 1)), steps, seed=seed
    )
    seen, model = Thetas(), getattr(sb3_tdac, algo)("SpiralPolicy", None, **settings("divergent"))
    with contextlib.suppress(DivergenceError):
        model.learn_from(log, sampling="sequential", callback=seen)
    spiral, thetas = settings("divergent")["policy_kwargs"], np.array(seen.thetas)
    values = np.outer(np.cos(spiral["k"] * thetas), spiral["a"]) + np.outer(np.sin(spiral["k"] * thetas), spiral["b"])
    norms = np.linalg.norm(values, axis=1) * np.exp(np.minimum(spiral["epsilon"] * thetas, LARGEST_EXPONENT))
    norms, points = np.pad(norms, (0, steps + 1 - len(norms)), "edge"), np.linspace(0, steps, 201, dtype=int)
    return {"timesteps": points, "norm": norms[points], "peak": np.fmax.accumulate(norms)[points]}


def main() -> None:
    args = parse(__doc__, seeds=40, steps=400_000)
    cases = {f"{n} {name}": {"example": n, "iid": iid} for n in SPIRALS for name, iid in SAMPLING.items()}
    data = sweep("spirals", run, cases, args)
    figure, grid = plots.new_figure(2, 4, size=(3.8, 3.2))
    for row, (n, title) in zip(grid, SPIRALS.items(), strict=True):
        draw_row(row, title, {name: data[f"{n} {name}"] for name in SAMPLING})
    figure.suptitle(f"TDC: mean and 5–95% band of {args.seeds} runs")
    save_figure(figure, args.out / "spirals.png")

    short = copy.copy(args)
    short.steps = min(args.steps, 10_000)
    data = sweep("divergence", run_divergent, {algo: {"algo": algo} for algo in ("TDC", "TD")}, short)
    figure, grid = plots.new_figure(1, 1, size=(6, 3.8))
    for index, (algo, curves) in enumerate(data.items()):
        shown = curves["peak" if algo == "TD" else "norm"]
        low, median, high = np.quantile(shown / shown[:, :1], [0.05, 0.5, 0.95], axis=0)
        draw_band(
            grid[0, 0], curves["timesteps"][0], median, (low, high), index, algo + ", peak so far" * (algo == "TD")
        )
        print(f"{algo}: the values' norm is multiplied by {median[-1]:.3g} ({low[-1]:.3g} to {high[-1]:.3g})")
    grid[0, 0].set(yscale="log", ylim=(0.5, 1e5), xlabel="updates", ylabel="‖V‖ over its first value (the truth is 0)")
    grid[0, 0].legend(title=f"median and 5–95% band of {args.seeds} runs")
    save_figure(figure, args.out / "divergence.png")


if __name__ == "__main__":
    main()
