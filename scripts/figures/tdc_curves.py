"""TDC's exact diagnostics over a run, as the Garnet and spiral figures show them."""

from typing import Any

import numpy as np

from sb3_tdac import Transitions
from sb3_tdac.callbacks import GradientNormCallback, TrackingErrorCallback, UpdateVarianceCallback
from scripts.figures.experiment import draw_band, histories
from tdac_envs import FiniteMDP

N_POINTS = 9
SAMPLING = {"Markovian": False, "i.i.d.": True}
PANELS = {
    "grad_norm_sq": "‖∇J‖²",
    "update_variance": "variance of the update",
    "tracking_error_mu_sq": "tracking error in predictions",
    "tracking_error_sq": "tracking error in weights",
}


def watch(model: Any, mdp: FiniteMDP, iid: bool, steps: int, seed: int) -> dict[str, list[float]]:
    """Learn from the uniform policy's transitions, and measure at points that are evenly spread on a log scale."""
    uniform = np.full((mdp.n_states, mdp.n_actions), 1 / mdp.n_actions)
    log = Transitions.from_mdp(mdp, uniform, steps, iid=iid, seed=seed)
    points = np.geomspace(10, steps, N_POINTS).round().astype(int).tolist()
    callbacks = [kind(points) for kind in (GradientNormCallback, TrackingErrorCallback, UpdateVarianceCallback)]
    model.learn_from(log, sampling="sequential", callback=callbacks, log_interval=steps)
    return histories(*callbacks)


def draw_row(row: Any, title: str, curves: dict[str, dict]) -> None:
    """The mean over runs, in the band between their 5th and 95th percentiles. Prints the first and last means."""
    for axes, (key, label) in zip(row, PANELS.items(), strict=True):
        for index, (name, data) in enumerate(curves.items()):
            values = data[key][:, 1:]
            band = np.quantile(values, [0.05, 0.95], axis=0)
            draw_band(axes, data["timesteps"][0, 1:], values.mean(axis=0), band, index, name)
            print(f"{title}, {name}, {key}: {data[key][:, 0].mean():.3g} -> {values[:, -1].mean():.3g}")
        axes.set(xscale="log", yscale="log", xlabel="updates", ylabel=label, title=title)
    row[0].legend()
