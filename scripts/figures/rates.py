"""What the figures of the theorems' rates share: a run's mean error, and its slope on log-log axes."""

from typing import Any

import numpy as np
import scipy

from sb3_tdac.callbacks import GradientNormCallback, TrackingErrorCallback
from scripts.figures.experiment import histories

POINTS_PER_DECADE = 6


def run_means(model: Any, length: int) -> dict[str, float]:
    """
    Learn, and return each exact error's mean over the run, by the trapezoid rule.

    With steps of 1 / sqrt(T) the errors change fastest in the first sqrt(T) updates, so the points crowd there. Later
    the errors are noisy, so a long run gets evenly spread points too.
    """
    first = max(length**0.5 / 10, 1)
    crowded = np.geomspace(first, length, int(POINTS_PER_DECADE * np.log10(length / first)) + 2)
    points = np.union1d(crowded.round(), np.arange(0, length, 500_000)).astype(int).tolist()
    callbacks = [GradientNormCallback(points), TrackingErrorCallback(points)]
    model.learn(length, callbacks, log_interval=length)
    found = histories(*callbacks)
    steps = found.pop("timesteps")
    return {key: np.trapezoid(values, steps) / length for key, values in found.items()}


def fit(x: np.ndarray, errors: np.ndarray) -> str:
    """The slope of log mean error on log x, with a 95% bootstrap interval over seeds. `errors` is `[seed, x]`."""

    def slope(seeds: np.ndarray) -> float:
        return np.polyfit(np.log(x), np.log(errors[seeds].mean(axis=0)), 1)[0]

    seeds = np.arange(len(errors))
    if len(seeds) < 5:
        return f"{slope(seeds):.2f}"
    low, high = scipy.stats.bootstrap([seeds], slope, n_resamples=2000, method="percentile", rng=0).confidence_interval
    return f"{slope(seeds):.2f} ({low:.2f} to {high:.2f})"


def draw_guide(axes: Any, x: np.ndarray, through: tuple[float, float], label: str | None = "slope −½") -> None:
    axes.plot(x, through[1] * (np.asarray(x) / through[0]) ** -0.5, color="grey", linewidth=0.8, label=label)
