"""Runs jobs through an executor, and keeps each result as one file so that a sweep resumes."""

import hashlib
import json
import platform
import re
import tempfile
import traceback
import warnings
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from sb3_tdac.comparison.executors import open_executor
from sb3_tdac.comparison.fingerprint import describe
from sb3_tdac.core.errors import DivergenceError
from sb3_tdac.core.files import atomic_write, check_format

FORMAT_VERSION = 1
_RECORD = "run.json"


@dataclass(frozen=True)
class Job:
    """
    :param work: Runs on a worker. It takes the seed and an empty folder, whose files are kept, and returns JSON data.
    :param settings: All that the result depends on, besides the seed.
    """

    name: str
    seed: int
    work: Callable[[int, Path], dict[str, Any]]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Run:
    """
    One finished run.

    :param status: ``"ok"``, ``"diverged"``, ``"failed"``, or ``"lost"`` if its worker died.
    :param error: What went wrong, with the traceback.
    :param data: What the run measured.
    :param path: Its file, a zip archive.
    """

    name: str
    seed: int
    status: str
    error: str
    data: dict[str, Any]
    settings: dict[str, Any]
    versions: dict[str, str]
    path: Path


def file_name(name: str) -> str:
    """A name that is safe on every file system, and that no other name shares even where case is ignored."""
    if re.fullmatch(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] or "run"
    return f"{readable}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def versions() -> dict[str, str]:
    packages = ("sb3-tdac", "stable-baselines3", "sb3-contrib", "gymnasium", "torch", "numpy", "numba")
    found = {package: own.version for package in packages for own in metadata.distributions(name=package)}
    return {"python": platform.python_version(), **found}


def run_jobs(
    jobs: Sequence[Job],
    out: Path,
    executor: Executor | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
) -> list[Run]:
    """Run the jobs that have no result under ``out`` yet, and return every job's, in order."""
    paths = [out / "runs" / file_name(job.name) / f"seed-{job.seed}.zip" for job in jobs]
    settings = [describe(job.settings) for job in jobs]
    waiting = [index for index, path in enumerate(paths) if not _is_finished(path, settings[index])]
    bar = tqdm(total=len(jobs), initial=len(jobs) - len(waiting), unit="run")
    with bar, open_executor(executor, scheduler, workers) as pool:
        futures = {pool.submit(_execute, cloudpickle.dumps(jobs[i].work), jobs[i].seed): i for i in waiting}
        for future in as_completed(futures):
            index = futures.pop(future)
            try:
                record, files = future.result()
            except Exception as error:
                record, files = {"status": "lost", "error": f"The worker was lost: {error!r}"}, {}
            header = {"name": jobs[index].name, "seed": jobs[index].seed, "settings": settings[index]}
            _write(paths[index], {"error": "", "data": {}, "versions": {}, **header, **record}, files)
            bar.update()
    runs = [read_run(path) for path in paths]
    if len({json.dumps(run.versions) for run in runs if run.status == "ok"}) > 1:
        warnings.warn(
            f"The runs in {out} were made with different library versions; each records its own.", stacklevel=2
        )
    return runs


def read_run(path: Path) -> Run:
    with zipfile.ZipFile(path) as archive:
        record = json.loads(archive.read(_RECORD))
    check_format(path, record.pop("format_version"), FORMAT_VERSION)
    return Run(**record, path=path)


def _is_finished(path: Path, settings: dict[str, Any]) -> bool:
    """Failed and lost runs are tried again. So is a diverged one, once its settings have changed."""
    try:
        run = read_run(path)
    except FileNotFoundError:
        return False
    except (zipfile.BadZipFile, KeyError, json.JSONDecodeError):
        warnings.warn(f"{path} is damaged, so that run is made again.", stacklevel=3)
        return False
    if run.status == "ok" and run.settings != settings:
        changes = [
            f"{key} was {run.settings.get(key)!r} and is now {settings.get(key)!r}"
            for key in sorted(settings.keys() | run.settings.keys())
            if run.settings.get(key) != settings.get(key)
        ]
        raise ValueError(
            f"{path} was made with other settings ({'; '.join(changes)}), so it cannot be mixed with the new runs. "
            "Use another output folder or another name, or delete the old runs."
        )
    return run.status in ("ok", "diverged") and run.settings == settings


def _execute(pickled_work: bytes, seed: int) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Files travel back with the result, so workers need no shared disk."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        try:
            record = {"status": "ok", "data": cloudpickle.loads(pickled_work)(seed, Path(folder))}
        except (Exception, SystemExit) as error:
            status = "diverged" if isinstance(error, DivergenceError) else "failed"
            record = {"status": status, "error": f"{type(error).__name__}: {error}\n{traceback.format_exc()}"}
        finally:
            torch.set_num_threads(threads)
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
        }
    return {**record, "versions": versions()}, files


def _write(path: Path, record: dict[str, Any], files: dict[str, bytes]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, default=lambda value: value.tolist())
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {_RECORD: text.encode(), **files}.items():
            archive.writestr(name, content)
