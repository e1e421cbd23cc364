"""TDC on the paper's two Garnet problems, from Markovian and from i.i.d. samples."""

import gymnasium as gym
import numpy as np
import torch

from sb3_tdac import TDC, presets
from sb3_tdac.comparison import plots
from sb3_tdac.core.files import save_figure
from scripts.figures.experiment import parse, sweep
from scripts.figures.tdc_curves import SAMPLING, draw_row, watch

TARGET = [0.3, 0.7]  # in every state; the behaviour policy is uniform


def run(seed: int, steps: int, n_states: int, iid: bool, sigmoid: bool) -> dict:
    mdp, settings = gym.make("tdac/Garnet-v0", n_states=n_states).unwrapped.mdp, presets.tdc_garnet()
    settings["policy_kwargs"] |= {"dtype": torch.float64, "output_activation_fn": torch.nn.Sigmoid if sigmoid else None}
    model = TDC("MlpPolicy", None, target_policy=np.tile(TARGET, (n_states, 1)), seed=seed, **settings)
    return watch(model, mdp, iid, steps, seed)


def main() -> None:
    args = parse(__doc__, seeds=40, steps=100_000)
    kinds = {name: {"iid": iid, "sigmoid": False} for name, iid in SAMPLING.items()}
    kinds["Markovian, sigmoid output"] = {"iid": False, "sigmoid": True}
    cases = {f"{n} {name}": {"n_states": n, **kind} for n in (5, 3) for name, kind in kinds.items()}
    data = sweep("garnet", run, cases, args)
    figure, grid = plots.new_figure(2, 4, size=(3.8, 3.2))
    for row, n in zip(grid, (5, 3), strict=True):
        draw_row(row, f"Garnet({n}, 2, {n})", {name: data[f"{n} {name}"] for name in kinds})
    for name, curves in data.items():
        print(f"{name}: last value error {curves['value_error_sq'][:, -1].mean():.3g}")
    figure.suptitle(f"TDC: mean and 5–95% band of {args.seeds} runs")
    save_figure(figure, args.out / "garnet.png")


if __name__ == "__main__":
    main()
