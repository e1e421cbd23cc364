"""Where runs execute: local processes, or a Dask cluster."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import loky

from sb3_tdac.core.errors import check_count

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def _exit_with_parent(lifeline: Connection) -> None:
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
                1, initializer=_exit_with_parent, initargs=(self._lifeline,), env=_ONE_THREAD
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
def open_executor(executor: Executor | None, scheduler: str | None, workers: int | None) -> Iterator[Executor]:
    """The user's own executor, which is left open, or else one for the block."""
    if sum(choice is not None for choice in (executor, scheduler, workers)) > 1:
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
