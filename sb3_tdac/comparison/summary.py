"""The table of a comparison."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from sb3_tdac.comparison.runner import Run
from sb3_tdac.comparison.task import Task
from sb3_tdac.evaluation.scores import is_over

WINDOW = 20  # training episodes whose mean must reach the target


def interquartile_mean(values: Any, axis: int = 0) -> Any:
    return scipy.stats.trim_mean(values, 0.25, axis=axis)


def interval(scores: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """95% percentile bootstrap of the interquartile mean. One run has none."""
    if len(scores) < 2:
        return None, None
    result = scipy.stats.bootstrap([scores], interquartile_mean, method="percentile", rng=np.random.default_rng(0))
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def time_to(run: Run, target: float, metric: str) -> tuple[float, float]:
    """Steps and seconds until the training episodes (or, without those, an evaluation) reach ``target``."""
    points = np.array(run.data["evaluations"], dtype=float)
    if metric == "return" and len(run.data["episodes"]) >= WINDOW:
        episodes = np.array(run.data["episodes"])
        points = episodes[WINDOW - 1 :].copy()
        points[:, 2] = np.lib.stride_tricks.sliding_window_view(episodes[:, 2], WINDOW).mean(axis=1)
    return next(((steps, seconds) for steps, seconds, score in points.tolist() if score >= target), (np.inf, np.inf))


def summarise(name: str, runs: Sequence[Run], task: Task, target: float | None) -> dict[str, Any]:
    """One row. Times to the target are medians, in which a run that never got there, or broke, counts as endless."""
    finished, statuses = [run for run in runs if run.status == "ok"], Counter(run.status for run in runs)
    scores = [run.data["score"] for run in finished]
    row: dict[str, Any] = {"algorithm": name, "metric": task.metric}
    row |= {status: statuses[status] for status in ("ok", "diverged", "failed", "lost")}
    row["iqm"] = float(interquartile_mean(scores)) if scores else None
    row["iqm_low"], row["iqm_high"] = interval(scores)
    row["seconds"] = float(np.median([run.data["seconds"] for run in finished])) if scores else None
    row |= dict.fromkeys(("reached_target", "steps_to_target", "seconds_to_target"))
    if target is not None:
        times = np.array([time_to(run, target, task.metric) if run.status == "ok" else (np.inf,) * 2 for run in runs])
        row["reached_target"] = int(np.isfinite(times[:, 0]).sum())
        if np.isfinite(medians := np.median(times, axis=0)).all():
            row["steps_to_target"], row["seconds_to_target"] = medians.tolist()
    row["gap_to_optimum"] = task.optimum - row["iqm"] if scores and task.optimum is not None else None
    if task.goal is not None and task.goal.limits:
        row |= _limited([run.data["numbers"] for run in finished], task.goal.limits)
    return row


def _limited(means: list[dict[str, float]], limits: dict[str, float]) -> dict[str, Any]:
    n_met = sum(not any(is_over(run[name], limit) for name, limit in limits.items()) for run in means)
    worst = {f"worst {name}": max((run[name] for run in means), default=None) for name in limits}
    return {"met_limits": n_met, **worst}


def as_csv(rows: Sequence[dict[str, Any]]) -> bytes:
    """An apostrophe keeps a spreadsheet from running a name that looks like a formula."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    for row in rows:
        name = row["algorithm"]
        writer.writerow({**row, "algorithm": f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name})
    return text.getvalue().encode()


def as_table(rows: Sequence[dict[str, Any]], runs: Sequence[Run]) -> str:
    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    lines = [["algorithm", "runs", f"{rows[0]['metric']} (IQM)", "95% interval", "seconds"]]
    extras = [key for key in ("steps_to_target", "seconds_to_target") if rows[0]["reached_target"] is not None]
    extras = ["reached_target", *extras] if extras else []
    extras += ["gap_to_optimum"] * any(row["gap_to_optimum"] is not None for row in rows)
    lines[0] += [key.replace("_", " ") for key in extras]
    if "met_limits" in rows[0]:
        worst = [key for key in rows[0] if key.startswith("worst ")]
        extras, lines[0] = [*extras, "met_limits", *worst], [*lines[0], "met limits", *worst]
    for row in rows:
        counts = ", ".join(f"{row[key]} {key}" for key in ("ok", "diverged", "failed", "lost") if row[key])
        spread = "-" if row["iqm_low"] is None else f"{number(row['iqm_low'])} to {number(row['iqm_high'])}"
        lines.append(
            [row["algorithm"], counts, number(row["iqm"]), spread, *(number(row[k]) for k in ["seconds", *extras])]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in lines]
    problems = [f"{run.name}, seed {run.seed}, {run.status}: {run.error.splitlines()[0]}" for run in runs if run.error]
    return "\n".join(table + problems)
