"""What the figure scripts share: their flags, their runs, and bands round a curve."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sb3_tdac.comparison import plots
from sb3_tdac.comparison.runner import Job, run_jobs


def flags(description: str, seeds: int, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=seeds, help=f"runs of each case (default {seeds})")
    parser.add_argument("--steps", type=int, default=steps, help=f"transitions in a run (default {steps:,})")
    parser.add_argument("--workers", type=int, help="processes (default: one for each core)")
    parser.add_argument("--out", type=Path, default=Path("results/figures"), help="folder for the results")
    return parser


def parse(description: str, seeds: int, steps: int) -> argparse.Namespace:
    return flags(description, seeds, steps).parse_args()


def sweep(name: str, run: Callable[..., dict], cases: dict[str, dict], args: argparse.Namespace) -> dict[str, dict]:
    """
    Call `run(seed, steps, **case)` for each case and seed, unless its result is already stored, and save the raw data.
    A case may have its own `steps`, and a lower number of `seeds`.

    :return: For each case and each key of the results, an array with a row for each seed.
    """
    jobs = []
    for seed in range(args.seeds):
        for label, case in cases.items():
            settings = {"steps": args.steps, **case}
            if seed < settings.pop("seeds", args.seeds):
                jobs.append(Job(label, seed, lambda seed, _, given=settings: run(1000 * seed, **given), settings))
    data: dict[str, dict[str, list]] = {label: {} for label in cases}
    for result in run_jobs(jobs, args.out / name, workers=args.workers):
        if result.status != "ok":
            raise SystemExit(f"{result.name}, seed {result.seed}: {result.error}")
        for key, value in result.data.items():
            data[result.name].setdefault(key, []).append(value)
    (args.out / f"{name}.json").write_text(json.dumps(data))
    return {label: {key: np.array(rows) for key, rows in columns.items()} for label, columns in data.items()}


def histories(*callbacks: Any) -> dict[str, list[float]]:
    return {key.removeprefix("exact/"): values for callback in callbacks for key, values in callback.history.items()}


def draw_band(axes: Any, x: np.ndarray, middle: np.ndarray, band: Any, index: int, label: str) -> None:
    axes.plot(x, middle, label=label, **plots.style(index))
    axes.fill_between(x, *band, color=plots.style(index)["color"], alpha=0.15, linewidth=0)
