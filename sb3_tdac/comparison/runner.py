"""Runs jobs through an executor, and keeps each result as one file so that a sweep resumes."""

import hashlib
import io
import itertools
import json
import platform
import re
import tempfile
import threading
import traceback
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from sb3_tdac.comparison.executors import open_executor
from sb3_tdac.comparison.fingerprint import describe, list_changes
from sb3_tdac.core.errors import DivergenceError, warn
from sb3_tdac.core.files import atomic_write, check_format, check_writable, remove_abandoned

FORMAT_VERSION = 1
_RECORD = "run.json"

# SB3 seeds and draws from generators that a whole process shares, so runs in the threads of one process take turns.
_TURN = threading.RLock()


@dataclass(frozen=True)
class Job:
    """
    :param work: Runs on a worker. It takes the seed and an empty folder, whose files are kept, and returns JSON data.
    :param settings: All that the result depends on, besides the seed and the code.
    :param code: Digests of the user's classes and functions, by name.
    """

    name: str
    seed: int
    work: Callable[[int, Path], dict[str, Any]]
    settings: dict[str, Any]
    code: dict[str, str] = field(default_factory=dict)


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
    settings = [describe(job.settings) | ({"code": job.code} if job.code else {}) for job in jobs]
    with open_executor(executor, scheduler, workers) as pool:
        for folder in dict.fromkeys([out, *(path.parent for path in paths)]):
            check_writable(folder)
            remove_abandoned(folder)
        waiting = [each for each in zip(jobs, paths, settings, strict=True) if not _is_finished(*each[1:])]
        with tqdm(total=len(jobs), initial=len(jobs) - len(waiting), unit="run") as bar:
            _run_all(waiting, pool, bar.update)
    runs = [read_run(path) for path in paths]
    if len({json.dumps(run.versions) for run in runs if run.status == "ok"}) > 1:
        warn(f"The runs in {out} were made with different library versions; each records its own.", "versions")
    return runs


def _run_all(waiting: list[tuple[Job, Path, dict[str, Any]]], pool: Executor, on_finished: Callable[[], Any]) -> None:
    futures = {pool.submit(_execute_in_turn, cloudpickle.dumps(each[0].work), each[0].seed): each for each in waiting}
    warned = False
    for future in as_completed(futures):
        job, path, settings = futures.pop(future)
        try:
            record, files, waited = future.result()
        except Exception as error:
            record, files, waited = {"status": "lost", "error": f"The worker was lost: {error!r}"}, {}, False
        header = {"name": job.name, "seed": job.seed, "settings": settings}
        _write(path, {"error": "", "data": {}, "versions": {}, **header, **record}, files)
        on_finished()
        if waited and not warned:
            warned = True
            warn(
                "Runs in the threads of one process take turns, since they share random generators. To run them at "
                "once, use processes with one thread each: for Dask, --nworkers N --nthreads 1.",
                "threads",
            )


class _DamagedError(ValueError):
    pass


def read_run(path: Path) -> Run:
    content = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(content) as archive:
            record = json.loads({name: archive.read(name) for name in archive.namelist()}[_RECORD])  # checks each CRC
        if (version := record.pop("format_version")) <= FORMAT_VERSION:
            run = Run(**record, path=path)
    except MemoryError:
        raise
    except Exception as error:  # By where the damage is, zipfile and its decompressors raise a dozen kinds.
        raise _DamagedError(f"{path} is damaged ({error})") from error
    check_format(path, version, FORMAT_VERSION)
    return run


def _is_finished(path: Path, settings: dict[str, Any]) -> bool:
    """Failed, lost and damaged runs are tried again. So is a diverged one, once its settings have changed."""
    try:
        run = read_run(path)
    except FileNotFoundError:
        return False
    except _DamagedError as damage:
        aside = next(name for n in itertools.count(1) if not (name := path.with_suffix(f".damaged-{n}")).exists())
        path.rename(aside)
        warn(f"{damage}, so that run is made again. The file is kept as {aside.name}.", "damaged_run")
        return False
    changes = list_changes(run.settings, settings)
    if run.status == "ok" and changes:
        raise ValueError(
            f"{path} was made with other settings ({'; '.join(changes)}), so it cannot be mixed with the new runs. "
            "Use another output folder or another name, or delete the old runs."
        )
    return run.status in ("ok", "diverged") and not changes


def _execute_in_turn(pickled_work: bytes, seed: int) -> tuple[dict[str, Any], dict[str, bytes], bool]:
    """Also says whether the run had to wait for another."""
    if waited := not _TURN.acquire(blocking=False):
        _TURN.acquire()
    try:
        return *_execute(pickled_work, seed), waited
    finally:
        _TURN.release()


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
