"""The README's picture, from the TensorBoard logs that scripts/quickstart.py wrote."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def curve(run: Path, key: str) -> tuple[list[int], list[float]]:
    points = EventAccumulator(str(run)).Reload().Scalars(key)
    return [point.step for point in points], [point.value for point in points]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument("--out", type=Path, default=Path("docs/figures/quickstart.png"))
    args = parser.parse_args()
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    spiral, pendulum = figure.subplots(1, 2)
    for key in "exact/grad_norm_sq", "exact/tracking_error_sq":
        spiral.semilogy(*curve(args.runs / "TDC_1", key), label=key)
    for name in "STAC", "PPO", "A2C", "TDAC":
        pendulum.plot(*curve(args.runs / f"{name}_1", "rollout/ep_rew_mean"), label=name)
    spiral.set(title="TDC on a spiral where TD diverges", xlabel="steps")
    pendulum.set(title="Pendulum, one seed", xlabel="steps", ylabel="mean return of the last 100 episodes")
    spiral.legend()
    pendulum.legend(loc="center right")
    for axes in spiral, pendulum:
        axes.locator_params("x", nbins=5)
    figure.savefig(args.out, dpi=110)
