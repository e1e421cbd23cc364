"""Runs jobs in local processes or on a cluster, and keeps each result as one file so that a sweep resumes."""

import hashlib
import io
import itertools
import json
import multiprocessing
import os
import platform
import re
import tempfile
import threading
import traceback
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import loky
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from sb3_tdac.comparison.fingerprint import Fingerprint, list_changes, module_digests
from sb3_tdac.core.errors import DivergenceError, check_count, warn
from sb3_tdac.core.files import atomic_write, check_format, check_writable, remove_abandoned
from tdac_envs.stdlib import dumps

FORMAT_VERSION = 1
_RECORD = "run.json"

# SB3 seeds and draws from generators that a whole process shares, so runs in the threads of one process take turns.
_TURN = threading.Lock()
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Job:
    """
    :param work: Runs on a worker. It takes the seed and an empty folder, whose files are kept, and returns JSON data.
    :param settings: All that the result depends on, besides the seed and the code.
    :param source: Hashes of the user's code that the settings do not lead to, by name.
    """

    name: str
    seed: int
    work: Callable[[int, Path], dict[str, Any]]
    settings: dict[str, Any]
    source: dict[str, str] = field(default_factory=dict)

    def described(self, modules: dict[str, str]) -> dict[str, Any]:
        """The settings as a run's file has them, with these hashes of the user's modules."""
        fingerprint = Fingerprint()
        return fingerprint.describe(self.settings) | {"source": modules | fingerprint.source | self.source}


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
    by_path = {out / "runs" / file_name(job.name) / f"seed-{job.seed}.zip": job for job in jobs}
    modules = module_digests()
    settings = {path: job.described(modules) for path, job in by_path.items()}
    with _open_executor(executor, scheduler, workers) as pool:
        for folder in dict.fromkeys([out, *(path.parent for path in by_path)]):
            check_writable(folder)
            remove_abandoned(folder)
        waiting = [path for path in by_path if not _is_finished(path, settings[path])]
        futures = {pool.submit(_execute, dumps(by_path[at].work), by_path[at].seed): at for at in waiting}
        took_turns = False
        for future in tqdm(as_completed(futures), total=len(jobs), initial=len(jobs) - len(waiting), unit="run"):
            path = futures.pop(future)
            try:
                record, files = future.result()
            except Exception as error:
                record = {"status": "lost", "error": f"The worker was lost: {error!r}"}
                files = {}
            took_turns |= record.pop("waited", False)
            header = {"name": by_path[path].name, "seed": by_path[path].seed, "settings": settings[path]}
            _write(path, header | record, files)
    if took_turns:
        warn(
            "Runs in the threads of one process take turns, since they share random generators. To run them at "
            "once, use processes with one thread each: for Dask, --nworkers N --nthreads 1.",
            "threads",
        )
    runs = [read_run(path) for path in by_path]
    if len({json.dumps(run.versions) for run in runs if run.status == "ok"}) > 1:
        warn(f"The runs in {out} were made with different library versions; each records its own.", "versions")
    if any("source" not in run.settings for run in runs):
        warn(
            f"Some runs in {out} are from an earlier release, so an edit to your own code or environment since then "
            "cannot be seen. They are used as they are. If you have made one, use another output folder.",
            "unchecked_code",
        )
    return runs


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


def _execute(pickled_work: bytes, seed: int) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Files travel back with the result, so workers need no shared disk."""
    record: dict[str, Any] = {"versions": versions(), "waited": _TURN.locked()}
    with _TURN, tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            record |= {"status": "ok", "data": cloudpickle.loads(pickled_work)(seed, Path(folder))}
        except (Exception, SystemExit) as error:
            record["status"] = "diverged" if isinstance(error, DivergenceError) else "failed"
            record["error"] = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        finally:
            torch.set_num_threads(threads)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        return record, {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _write(path: Path, record: dict[str, Any], files: dict[str, bytes]) -> None:
    blank = {"format_version": FORMAT_VERSION, "error": "", "data": {}, "versions": {}}
    text = json.dumps(blank | record, default=lambda value: value.tolist())
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {_RECORD: text.encode(), **files}.items():
            archive.writestr(name, content)


def exit_with_parent(lifeline: Connection) -> None:
    """Runs in a worker. Only the parent holds the pipe's other end, so its death, by any signal, ends the read."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class LocalProcesses(Executor):
    """Each worker process is a pool of its own, so one that dies takes only its own run with it."""

    def __init__(self, workers: int) -> None:
        self._threads = ThreadPoolExecutor(workers)
        self._pools: dict[int, loky.ProcessPoolExecutor] = {}
        self._lifeline, self._held = multiprocessing.Pipe(duplex=False)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        return self._threads.submit(self._call, fn, *args, **kwargs)

    def _call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread not in self._pools:
            self._pools[thread] = loky.ProcessPoolExecutor(
                1, initializer=exit_with_parent, initargs=(self._lifeline,), env=ONE_THREAD
            )
        try:
            return self._pools[thread].submit(fn, *args, **kwargs).result()
        except BrokenExecutor:
            del self._pools[thread]
            raise

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait=False, cancel_futures=cancel_futures)
        for pool in list(self._pools.values()):
            pool.shutdown(wait=wait, kill_workers=cancel_futures)


@contextmanager
def _open_executor(executor: Executor | None, scheduler: str | None, workers: int | None) -> Iterator[Executor]:
    """The user's own executor, which is left open, or else one for the block."""
    if [executor, scheduler, workers].count(None) < 2:
        raise ValueError("executor, scheduler and workers each say where runs execute. Give only one of them.")
    if executor is not None:
        yield executor
    elif scheduler is not None:
        try:
            from distributed import Client
        except ImportError as error:
            raise ImportError("A scheduler address needs Dask. Install sb3-tdac's extra 'dask'.") from error
        with Client(scheduler, set_as_default=False) as client:
            yield client.get_executor(pure=False)
    else:
        local = LocalProcesses(loky.cpu_count() if workers is None else check_count("workers", workers))
        try:
            yield local
        finally:
            local.shutdown(cancel_futures=True)
