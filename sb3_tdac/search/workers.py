"""The cores of a search, each of which trains a run for a while, or scores a checkpoint."""

import io
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import torch
from tqdm.auto import tqdm

from sb3_tdac.comparison.runner import LocalProcesses
from sb3_tdac.core.errors import quiet
from sb3_tdac.core.goal import STEP, Goal
from sb3_tdac.evaluation.runners import EnvRunner, Maker, make, own_global_generators
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.search.recipes import Phase, Recipe
from sb3_tdac.stac import STAC
from tdac_envs.stdlib import ignoring_warnings

FIRST_CHUNK = 10  # steps, before the speed is known
MOST_LIVE = 3  # models that a worker keeps ready to go on

GLANCE = 0.02  # seconds


class SearchTask(NamedTuple):
    """:param settings: Arguments of STAC that every run gets."""

    make_env: Maker
    goal: Goal
    baseline: Any
    settings: dict[str, Any] = {}  # noqa: RUF012

    def default(self) -> Phase:
        settings = dict(self.settings)
        if self.goal.per != STEP:
            settings["per"] = self.goal.per
        if self.goal.limits:
            settings["limits"] = self.goal.limits
        return Phase("the defaults", settings=settings)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """
    :param saved: The model's zip file.
    :param score: On the scenarios that all checkpoints share.
    :param n_new: The steps since the checkpoint before.
    """

    recipe: Recipe
    saved: bytes
    score: Score
    n_new: int

    def load(self, env: gym.Env | None = None) -> STAC:
        return STAC.load(io.BytesIO(self.saved), env, device="cpu")


class Assignment(NamedTuple):
    """
    :param phase: To begin, unless it changes nothing and the worker still has the parent's model in mid-run.
    :param seconds: For all of it, with the scoring.
    """

    parent: Checkpoint | None
    phase: Phase
    seconds: float
    scenarios: Scenarios
    most_steps: int = sys.maxsize


class Worker:
    """Making one compiles all that it needs, and raises whatever is wrong with the task."""

    def __init__(self, task: SearchTask) -> None:
        self.task = task
        self.runner = EnvRunner(make(task.make_env), task.goal)
        self._live: dict[tuple[int, int], STAC] = {}
        self._overhead = 0.0
        env = make(task.make_env)
        if env.unwrapped is self.runner.env.unwrapped:
            raise ValueError(
                "make_env returned the same environment twice, so scoring would disturb training. Make a new one in "
                "each call, as in lambda: MyEnv()."
            )
        with env, quiet():
            self.untrained = task.default().begin(None, env, None).learn(2)
        self.runner.run(self.runner.player(self.untrained), Scenarios(0, 1, 1, True))

    def train(self, assignment: Assignment) -> Checkpoint:
        end = time.perf_counter() + max(assignment.seconds - self._overhead, assignment.seconds / 2)
        with quiet(), ignoring_warnings():  # Warnings guess at what the scores measure.
            model, recipe = self._resume(assignment)
            try:
                n_new = _learn_until(model, end, assignment.most_steps)
                recipe = (*recipe[:-1], replace(recipe[-1], n_steps=recipe[-1].n_steps + n_new))
                began = time.perf_counter()
                file = io.BytesIO()
                model.save(file)
                score = self.runner.run(self.runner.player(model), assignment.scenarios)
            except BaseException:
                model.env.close()  # type: ignore[union-attr]
                raise
        self._overhead = time.perf_counter() - began
        self._live[_place(recipe)] = model
        while len(self._live) > MOST_LIVE:
            self._live.pop(next(iter(self._live))).env.close()  # type: ignore[union-attr]
        return Checkpoint(recipe, file.getvalue(), score, n_new)

    def score(self, checkpoint: Checkpoint, scenarios: Scenarios) -> Score:
        return self.runner.run(self.runner.player(checkpoint.load()), scenarios)

    def close(self) -> None:
        for env in (self.runner.env, *(model.env for model in self._live.values())):
            env.close()  # type: ignore[union-attr]

    def _resume(self, assignment: Assignment) -> tuple[STAC, Recipe]:
        before = assignment.parent.recipe if assignment.parent else ()
        if before and not assignment.phase.factors and _place(before) in self._live:
            return self._live.pop(_place(before)), before
        parent = assignment.parent.load() if assignment.parent else None
        model = assignment.phase.begin(parent, make(self.task.make_env), self.task.baseline)
        return model, (*before, assignment.phase)


def _place(recipe: Recipe) -> tuple[int, int]:
    """No two phases of a search have the same seed."""
    return recipe[-1].seed, recipe[-1].n_steps


def _learn_until(model: STAC, end: float, most_steps: int) -> int:
    n_steps = FIRST_CHUNK
    first = model.num_timesteps
    while True:
        began = time.perf_counter()
        model.learn(n_steps, log_interval=None, reset_num_timesteps=False)
        now = time.perf_counter()
        n_steps = min(int(n_steps * (end - now) / (now - began)) // FIRST_CHUNK * FIRST_CHUNK, 30 * n_steps)
        n_steps = min(n_steps, first + most_steps - model.num_timesteps)
        if n_steps <= 0 or end - now < 0.01:
            return model.num_timesteps - first


@contextmanager
def as_a_guest() -> Iterator[None]:
    """This process is one worker among others, and afterwards its generators and threads are as they were."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with own_global_generators(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(n_threads)


_own: list[Worker] = []  # in a process of its own


def pack(task: SearchTask) -> bytes:
    """For :func:`start`. The task may use an id that only this process has registered."""
    specs = []
    for spec in gym.registry.values():
        with suppress(Exception):  # It may have nothing to do with the task.
            specs.append((spec.id, cloudpickle.dumps(spec)))
    return cloudpickle.dumps((specs, cloudpickle.dumps(task)))


def start(packed: bytes) -> None:
    """Runs in another process, as does :func:`serve`. Ctrl-C is the parent's to deal with."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # Its own is shared between processes, and leaks when this one is ended.
    with ignoring_warnings():  # The parent has given them.
        specs, pickled_task = cloudpickle.loads(packed)
        for name, spec in specs:
            with suppress(Exception):
                gym.registry[name] = cloudpickle.loads(spec)
        _own[:] = [Worker(cloudpickle.loads(pickled_task))]


def serve(method: str, *arguments: Any) -> Any:
    return getattr(_own[0], method)(*arguments)


class Core:
    """This process's own."""

    def __init__(self, own: Worker) -> None:
        self._own = own

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._own, method)(*arguments)


class RemoteCore(Core):
    """:ivar started: Done once the process can work, or has failed to."""

    def __init__(self, packed: bytes) -> None:
        self._pool = LocalProcesses(1)
        self._task = packed
        self.started: Future = self._pool.submit(start, packed)
        self.thread: threading.Thread | None = None

    @property
    def fault(self) -> BaseException | None:
        return self.started.exception() if self.started.done() and not self.started.cancelled() else None

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._pool.submit(serve, method, *arguments).result()
        except BrokenExecutor:
            self.started = self._pool.submit(start, self._task)
            raise

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Cores:
    """
    This process works on one, and each other joins in as soon as its process has started. Those start at once, so make
    this first. Set ``home`` before :meth:`each`.
    """

    home: Core
    is_closed = False

    def __init__(self, task: SearchTask, n_workers: int) -> None:
        self.remote: list[RemoteCore] = []
        self._fault: BaseException | None = None
        try:
            pickled = pack(task) if n_workers > 1 else b""
        except Exception as error:  # Pickling runs the user's code.
            self._fault = error
        else:
            self.remote = [RemoteCore(pickled) for _ in range(n_workers - 1)]

    @property
    def fault(self) -> BaseException | None:
        """Why some cores could not be used."""
        return next(filter(None, (self._fault, *(core.fault for core in self.remote))), None)

    def count(self, only_ready: bool = True) -> int:
        return 1 + sum(core.fault is None and (core.started.done() or not only_ready) for core in self.remote)

    def each(self, work: Callable[[Core], bool], patience: Callable[[], float]) -> None:
        """
        Each core calls ``work`` until that returns False.

        :param patience: The seconds left to wait for the others. One that hangs is left out from then on.
        """
        is_over = threading.Event()

        def loop(core: RemoteCore) -> None:
            while not (is_over.is_set() or self.is_closed) and core.fault is None:
                if not core.started.done():
                    wait([core.started], GLANCE)
                elif not work(core):
                    return

        free = [core for core in self.remote if core.thread is None or not core.thread.is_alive()]
        for core in free:
            core.thread = threading.Thread(target=loop, args=(core,), daemon=True)
            core.thread.start()
        try:
            while work(self.home):
                pass
        finally:
            is_over.set()
        for core in free:
            core.thread.join(patience())  # type: ignore[union-attr]

    def close(self) -> None:
        self.is_closed = True
        for core in self.remote:
            core.close()
