"""Many seeds of several algorithms on one task."""

import json
import os
import shutil
import zipfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback

from sb3_tdac.comparison import plots
from sb3_tdac.comparison.entries import Entry, make_entries, read_settings
from sb3_tdac.comparison.runner import Job, Run, file_name, run_jobs, versions
from sb3_tdac.comparison.summary import as_csv, as_table, summarise
from sb3_tdac.comparison.task import Task, make_task
from sb3_tdac.comparison.training import Training
from sb3_tdac.comparison.user_code import code_digests
from sb3_tdac.core.errors import check_count, check_range, warn
from sb3_tdac.core.files import atomic_write, check_writable
from sb3_tdac.sb3.scoring import takes_masks


@dataclass(frozen=True)
class Comparison:
    """
    :param summary: The rows of ``summary.csv``.
    :param runs: Each has ``name``, ``seed``, ``status``, ``error`` and ``data``.
    """

    summary: list[dict[str, Any]]
    runs: list[Run] = field(repr=False)
    _task: Task = field(repr=False)

    def __str__(self) -> str:
        return as_table(self.summary, self.runs)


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
    :param algos: Names such as ``"ppo"``, classes, or heuristics (functions from one observation to one action); or a
        dict from your own names to those. By default, those in ``settings``, or else STAC, PPO and A2C.
    :param out: The folder for the results.
    :param seeds: How many, from 0, or which.
    :param steps: Transitions in each run.
    :param settings: For each name, constructor arguments, plus ``algo``, ``policy``, ``n_envs`` and ``normalize``;
        a dict, or the path of a TOML file.
    :param target: A score, to report the steps and seconds that it takes.
    :param metric: ``"return"`` or ``"reward_per_step"``. ``"auto"`` takes the latter if the task never ends or knows
        its optimum.
    :param per: In place of ``metric``: ``"step"``, ``"episode"``, or the name of a duration in ``info``. STAC is given
        it, and every algorithm is scored by it.
    :param limits: For names in ``info``, the most that each may average per the same unit. STAC is given them, and the
        table says how many runs of each algorithm met them.
    :param evaluations: How many times to evaluate each run, besides at the start.
    :param eval_episodes: Episodes in an evaluation of the return.
    :param eval_steps: Steps in an evaluation of the reward per step.
    :param callbacks: Makes a list of callbacks for each run. Their histories go to the run's ``data["history"]``.
    :param workers: The number of local processes; by default one for each core.
    :param scheduler: The address of a Dask scheduler to use instead.
    :param executor: Any ``concurrent.futures.Executor`` to use instead.
    """
    out = Path(out)
    entries = make_entries(
        algos, read_settings(settings) if isinstance(settings, str | os.PathLike) else settings or {}
    )
    listed = seeds if isinstance(seeds, Sequence) else range(check_count("seeds", seeds))
    chosen = [check_count("A seed", seed, low=0) for seed in dict.fromkeys(listed)]
    check_count("The number of seeds", len(chosen))
    if target is not None:
        check_range("target", target, low=-float("inf"))
    if callbacks is not None and not callable(callbacks):
        raise TypeError("Every run needs callbacks of its own. Pass a function that returns a list of them.")
    steps, evaluations = check_count("steps", steps), check_count("evaluations", evaluations)
    task = make_task(env, metric, eval_episodes, eval_steps, per, limits)
    shared: dict[str, Any] = {"env": env, "steps": steps, "metric": task.metric, "evaluations": evaluations}
    shared |= {"callbacks": callbacks, "eval_episodes": task.eval_episodes, "eval_steps": task.eval_steps}
    shared |= {} if task.goal is None else {"per": task.goal.per, "limits": task.goal.limits}
    jobs = []
    for entry in entries:
        work = Training(entry, task, steps, evaluations, callbacks)
        own = {"algo": entry.algo.__name__ if isinstance(entry.algo, type) else entry.algo, "settings": entry.settings}
        code = task.code | code_digests(env, callbacks, entry.algo, entry.settings)
        jobs += [Job(entry.name, seed, work, shared | own, code) for seed in chosen]
    _warn_of_ignored_masks(entries, task)
    _check_exports(out)
    runs = run_jobs(jobs, out, executor, scheduler, workers)
    rows = [summarise(entry.name, [run for run in runs if run.name == entry.name], task, target) for entry in entries]
    result = Comparison(rows, runs, task)
    print(result)
    _export(result, out)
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


def _export(result: Comparison, out: Path) -> None:
    """Everything here is derived from the runs' files, and is written anew each time."""
    settings = {"algorithms": {run.name: run.settings for run in result.runs}, "versions": versions()}
    settings["seeds"] = sorted({run.seed for run in result.runs})
    for name, content in (
        ("summary.csv", as_csv(result.summary)),
        ("settings.json", json.dumps(settings, indent=2).encode()),
    ):
        with atomic_write(out / name) as file:
            file.write(content)
    for by in ("steps", "seconds"):
        figure, grid = plots.new_figure(1, 1, size=(7, 4.5))
        plots.draw_curves(grid[0, 0], result.runs, result._task, by)
        plots.save_figure(figure, out / f"curves_by_{by}.png")
    for run in result.runs:
        place = Path(file_name(run.name), f"seed-{run.seed}")
        shutil.rmtree(out / "tensorboard" / place, ignore_errors=True)  # of an earlier try at this run
        with zipfile.ZipFile(run.path) as archive:
            for member in map(Path, set(archive.namelist()) - {"run.json"}):
                folder = "tensorboard" if member.parts[0] == "tensorboard" else "models"
                with atomic_write(out / folder / place / member.name) as file:
                    file.write(archive.read(member.as_posix()))
