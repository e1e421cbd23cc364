"""Many seeds of several algorithms on one task, and the table of their scores."""

import csv
import io
import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import scipy
from stable_baselines3.common.callbacks import BaseCallback

from sb3_tdac.comparison.entries import Entry, Training, make_entries, read_settings
from sb3_tdac.comparison.fingerprint import Fingerprint
from sb3_tdac.comparison.plots import draw_curves, interquartile_mean
from sb3_tdac.comparison.runner import Job, Run, file_name, run_jobs, versions
from sb3_tdac.comparison.task import Task, make_task
from sb3_tdac.core.errors import check_count, check_range, warn
from sb3_tdac.core.files import atomic_write, check_writable, save_figure
from sb3_tdac.evaluation.verdicts import is_over
from sb3_tdac.sb3.boundary import takes_masks

WINDOW = 20  # training episodes whose mean must reach the target
STATUSES = "ok", "diverged", "failed", "lost"
_OF_THE_TARGET = "reached_target", "steps_to_target", "seconds_to_target"


@dataclass(frozen=True)
class Comparison:
    """
    :param summary: The rows of ``summary.csv``.
    :param runs: Each has ``name``, ``seed``, ``status``, ``error`` and ``data``.
    """

    summary: list[dict[str, Any]]
    runs: list[Run] = field(repr=False)

    def __str__(self) -> str:
        failed = [run for run in self.runs if run.error]
        problems = [f"{run.name}, seed {run.seed}, {run.status}: {run.error.splitlines()[0]}" for run in failed]
        return "\n".join(_as_table(self.summary) + problems)


def compare(
    env: str | Callable[[], gym.Env],
    algos: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike,
    seeds: int | Sequence[int] = 5,
    steps: int = 100_000,
    settings: Mapping[str, Any] | str | os.PathLike | None = None,
    target: float | None = None,
    metric: str = "auto",
    per: str | None = None,
    limits: dict[str, float] | None = None,
    evaluations: int = 10,
    eval_episodes: int = 20,
    eval_steps: int = 20_000,
    callbacks: Callable[[], list[BaseCallback]] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
) -> Comparison:
    """
    Train each algorithm with each seed, print a table, and write the results to ``out``. Calling it again resumes.

    :param env: An id, which may be ``"module:Env-v0"``, or a function that makes one environment.
    :param algos: Names such as ``"ppo"``, classes, or policies to score as they are, such as a rule; or a
        dict from your own names to those. By default, those in ``settings``, or else STAC, PPO and A2C.
    :param out: The folder for the results.
    :param seeds: How many, from 0, or which.
    :param steps: Transitions in each run.
    :param settings: For each name, constructor arguments, plus ``algo``, ``policy``, ``n_envs`` and ``normalize``;
        a dict, or the path of a TOML file.
    :param target: A score, to report the steps and seconds that it takes.
    :param metric: ``"return"`` or ``"reward_per_step"``. ``"auto"`` takes the latter if the task never ends or knows
        its optimum.
    :param per: In place of ``metric``: ``"step"``, ``"episode"``, or the name of a duration in ``info``. STAC and TDAC
        are given it, and every algorithm is scored by it.
    :param limits: For names in ``info``, the most that each may average per the same unit. STAC and TDAC get them, and
        the table says how many runs of each algorithm met them.
    :param evaluations: How many times to evaluate each run, besides at the start.
    :param eval_episodes: Episodes in an evaluation of the return.
    :param eval_steps: Steps in an evaluation of the reward per step.
    :param callbacks: Makes a list of callbacks for each run. Their histories go to the run's ``data["history"]``.
    :param workers: The number of local processes; by default one for each core.
    :param scheduler: The address of a Dask scheduler to use instead.
    :param executor: Any ``concurrent.futures.Executor`` to use instead.
    """
    out = Path(out)
    if isinstance(settings, str | os.PathLike):
        settings = read_settings(settings)
    entries = make_entries(algos, settings or {})
    if not isinstance(seeds, Sequence):
        seeds = range(check_count("seeds", seeds))
    seeds = [check_count("A seed", seed, low=0) for seed in dict.fromkeys(seeds)]
    check_count("The number of seeds", len(seeds))
    steps = check_count("steps", steps)
    evaluations = check_count("evaluations", evaluations)
    if target is not None:
        check_range("target", target, low=-np.inf)
    if callbacks is not None and not callable(callbacks):
        raise TypeError("Every run needs callbacks of its own. Pass a function that returns a list of them.")
    task = make_task(env, metric, eval_episodes, eval_steps, per, limits)
    shared: dict[str, Any] = {"env": env, "steps": steps, "metric": task.metric, "evaluations": evaluations}
    shared |= {"callbacks": callbacks, "eval_episodes": task.eval_episodes, "eval_steps": task.eval_steps}
    if task.goal is not None:
        shared |= {"per": task.goal.per, "limits": task.goal.limits}
    jobs = []
    for entry in entries:
        work = Training(entry, task, steps, evaluations, callbacks)
        fingerprint = Fingerprint()
        algo = fingerprint.describe(entry.algo)
        if isinstance(entry.algo, type):  # Without its module, which may move.
            algo = entry.algo.__name__
        own = shared | {"algo": algo, "settings": entry.settings}
        jobs += [Job(entry.name, seed, work, own, task.code | fingerprint.source) for seed in seeds]
    _warn_of_ignored_masks(entries, task)
    _check_exports(out)
    runs = run_jobs(jobs, out, executor, scheduler, workers)
    rows = [_summarise(entry.name, [run for run in runs if run.name == entry.name], task, target) for entry in entries]
    result = Comparison(rows, runs)
    print(result)
    _export(result, task, out)
    return result


def _warn_of_ignored_masks(entries: list[Entry], task: Task) -> None:
    blind = [entry.name for entry in entries if hasattr(entry.algo, "predict") and not takes_masks(entry.algo)]
    if task.masked and blind:
        warn(
            f"The environment has action masks, which {', '.join(blind)} cannot use, so forbidden actions may be taken "
            "in training and in scoring. Compare with maskableppo instead.",
            "masks",
        )


def _check_exports(out: Path) -> None:
    """The folders that an earlier call left must take this call's files too."""
    for name in ("models", "tensorboard"):
        for folder in (*out.glob(name), *out.glob(f"{name}/*/"), *out.glob(f"{name}/*/*/")):
            check_writable(folder)


def _export(result: Comparison, task: Task, out: Path) -> None:
    """Everything here is derived from the runs' files, and is written anew each time."""
    settings = {
        "algorithms": {run.name: run.settings for run in result.runs},
        "versions": versions(),
        "seeds": sorted({run.seed for run in result.runs}),
    }
    with atomic_write(out / "settings.json") as file:
        file.write(json.dumps(settings, indent=2).encode())
    with atomic_write(out / "summary.csv") as file:
        file.write(_as_csv(result.summary).encode())
    for by in ("steps", "seconds"):
        save_figure(draw_curves(result.runs, task, by), out / f"curves_by_{by}.png")
    for run in result.runs:
        place = Path(file_name(run.name), f"seed-{run.seed}")
        shutil.rmtree(out / "tensorboard" / place, ignore_errors=True)  # of an earlier try at this run
        with zipfile.ZipFile(run.path) as archive:
            for member in set(archive.namelist()) - {"run.json"}:
                folder = "tensorboard" if member.startswith("tensorboard/") else "models"
                with atomic_write(out / folder / place / Path(member).name) as file:
                    file.write(archive.read(member))


def _interval(scores: Sequence[float]) -> list[float]:
    """95% percentile bootstrap of the interquartile mean."""
    rng = np.random.default_rng(0)
    result = scipy.stats.bootstrap([scores], interquartile_mean, method="percentile", rng=rng)
    return list(map(float, result.confidence_interval))


def time_to(run: Run, target: float, metric: str) -> tuple[float, float]:
    """Steps and seconds until the training episodes (or, without those, an evaluation) reach ``target``."""
    points = run.data.get("evaluations", [])
    if metric == "return" and len(run.data.get("episodes", [])) >= WINDOW:
        steps, seconds, returns = np.transpose(run.data["episodes"])
        means = np.lib.stride_tricks.sliding_window_view(returns, WINDOW).mean(axis=1)
        points = zip(steps[WINDOW - 1 :], seconds[WINDOW - 1 :], means, strict=True)
    return next(((steps, seconds) for steps, seconds, score in points if score >= target), (np.inf, np.inf))


def _summarise(name: str, runs: Sequence[Run], task: Task, target: float | None) -> dict[str, Any]:
    """One row. Times to the target are medians, in which a run that never got there, or broke, counts as endless."""
    finished = [run.data for run in runs if run.status == "ok"]
    row: dict[str, Any] = {"algorithm": name, "metric": task.metric}
    row |= {status: sum(run.status == status for run in runs) for status in STATUSES}
    row |= dict.fromkeys(["iqm", "iqm_low", "iqm_high", "seconds", *_OF_THE_TARGET, "gap_to_optimum"])
    if scores := [data["score"] for data in finished]:
        row["iqm"] = float(interquartile_mean(scores))
        row["seconds"] = float(np.median([data["seconds"] for data in finished]))
    if len(scores) > 1:
        row["iqm_low"], row["iqm_high"] = _interval(scores)
    if scores and task.optimum is not None:
        row["gap_to_optimum"] = task.optimum - row["iqm"]
    if target is not None:
        times = np.array([time_to(run, target, task.metric) for run in runs])
        row["reached_target"] = int(np.isfinite(times[:, 0]).sum())
        if np.isfinite(medians := np.median(times, axis=0)).all():
            row["steps_to_target"], row["seconds_to_target"] = medians.tolist()
    if task.goal is not None and (limits := task.goal.limits):
        means = [data["numbers"] for data in finished]
        row["met_limits"] = sum(not any(is_over(mean[key], limits[key]) for key in limits) for mean in means)
        row |= {f"worst {key}": max((mean[key] for mean in means), default=None) for key in limits}
    return row


def _as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """An apostrophe keeps a spreadsheet from running a name that looks like a formula."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(row | {"algorithm": re.sub(r"^(?=\s*[=+@-])", "'", row["algorithm"])} for row in rows)
    return text.getvalue()


def _as_table(rows: Sequence[dict[str, Any]]) -> list[str]:
    first = rows[0]
    keys = ["seconds"]
    if first["reached_target"] is not None:
        keys += _OF_THE_TARGET
    if any(row["gap_to_optimum"] is not None for row in rows):
        keys.append("gap_to_optimum")
    if "met_limits" in first:
        keys.append("met_limits")
    worst = [key for key in first if key.startswith("worst ")]
    titles = [key.replace("_", " ") for key in keys] + worst
    lines = [["algorithm", "runs", f"{first['metric']} (IQM)", "95% interval", *titles]]
    for row in rows:
        counts = ", ".join(f"{row[status]} {status}" for status in STATUSES if row[status])
        interval = f"{_number(row['iqm_low'])} to {_number(row['iqm_high'])}".replace("- to -", "-")
        others = [_number(row[key]) for key in keys + worst]
        lines.append([row["algorithm"], counts, _number(row["iqm"]), interval, *others])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return format(value, ",.0f" if abs(value) >= 1000 else ".4g")
