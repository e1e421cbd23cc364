"""The cores of a search. This process works on one, and each other joins in as soon as its process has started."""

import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, wait
from typing import Any

from sb3_tdac.comparison.executors import LocalProcesses
from sb3_tdac.search import worker
from sb3_tdac.search.worker import Task, Worker

GLANCE = 0.02  # seconds


class Lane:
    """This process's own."""

    def __init__(self, own: Worker) -> None:
        self._own = own

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._own, method)(*arguments)


class FarLane(Lane):
    """:ivar started: Done once the process can work, or has failed to."""

    def __init__(self, packed: bytes) -> None:
        self._pool, self._task = LocalProcesses(1), packed
        self.started: Future = self._pool.submit(worker.start, packed)
        self.thread: threading.Thread | None = None

    @property
    def fault(self) -> BaseException | None:
        return self.started.exception() if self.started.done() and not self.started.cancelled() else None

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._pool.submit(worker.serve, method, *arguments).result()
        except BrokenExecutor:
            self.started = self._pool.submit(worker.start, self._task)
            raise

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Lanes:
    """The other processes start at once, so make this first. Set ``home`` before :meth:`each`."""

    home: Lane
    is_closed = False

    def __init__(self, task: Task, n_workers: int) -> None:
        self.far: list[FarLane] = []
        self._fault: BaseException | None = None
        try:
            pickled = worker.pack(task) if n_workers > 1 else b""
        except Exception as error:  # Pickling runs the user's code.
            self._fault = error
        else:
            self.far = [FarLane(pickled) for _ in range(n_workers - 1)]

    @property
    def fault(self) -> BaseException | None:
        """Why some cores could not be used."""
        return next(filter(None, (self._fault, *(lane.fault for lane in self.far))), None)

    def count(self, only_ready: bool = True) -> int:
        return 1 + sum(lane.fault is None and (lane.started.done() or not only_ready) for lane in self.far)

    def each(self, work: Callable[[Lane], bool], patience: Callable[[], float]) -> None:
        """
        Each lane calls ``work`` until that returns False.

        :param patience: The seconds left to wait for the others. One that hangs is left out from then on.
        """
        is_over = threading.Event()

        def loop(lane: FarLane) -> None:
            while not (is_over.is_set() or self.is_closed) and lane.fault is None:
                if not lane.started.done():
                    wait([lane.started], GLANCE)
                elif not work(lane):
                    return

        free = [lane for lane in self.far if lane.thread is None or not lane.thread.is_alive()]
        for lane in free:
            lane.thread = threading.Thread(target=loop, args=(lane,), daemon=True)
            lane.thread.start()
        try:
            while work(self.home):
                pass
        finally:
            is_over.set()
        for lane in free:
            lane.thread.join(patience())  # type: ignore[union-attr]

    def close(self) -> None:
        self.is_closed = True
        for lane in self.far:
            lane.close()
