"""The cores of a search, each of which trains a run for a while, or scores a checkpoint."""

import io
import signal
import sys
import threading
import time
from collections import deque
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
from sb3_tdac.core.checks import ObservationCheck
from sb3_tdac.core.errors import quiet
from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.runners import FAILED, EnvRunner, Maker, make, own_global_generators
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.verdicts import AutoGoal
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.sb3.compiled_loop import Wrapping
from sb3_tdac.sb3.vec_env import _checked_result
from sb3_tdac.search.recipes import Phase, Recipe
from sb3_tdac.stac import STAC
from tdac_envs.stdlib import dumps, ignoring_warnings

FIRST_CHUNK = 10  # steps, before the speed is known
MOST_LIVE = 3  # models that a worker keeps ready to go on
GLANCE = 0.02  # seconds
MOST_FAILURES, FAILURE_SPAN = 5, 500  # A simulator that fails so often within so many steps is taken to be broken.
WORTH_SAVING = 1000  # steps of a run that then failed


class SearchTask(NamedTuple):
    """:param settings: Arguments of STAC that every run gets."""

    make_env: Maker
    goal: Goal
    baseline: Any
    settings: dict[str, Any] = {}  # noqa: RUF012

    def default(self) -> Phase:
        settings = dict(self.settings)
        if not isinstance(self.goal, AutoGoal):
            settings["per"] = self.goal.per
        if self.goal.limits:
            settings["limits"] = self.goal.limits
        return Phase("the defaults", settings=settings)


class Forgiving(gym.Wrapper):
    """
    Cuts off an episode in which the simulator raises or returns no numbers, as a time limit would, if that is rare.

    :param failures: Gets a description of each.
    """

    def __init__(self, env: gym.Env, failures: list[str]) -> None:
        super().__init__(env)
        self._failures = failures
        self._check = ObservationCheck(env.observation_space)
        self._n_steps = 0
        self._failed_at: deque[int] = deque(maxlen=MOST_FAILURES)
        self._last: Any = None

    def __getattr__(self, name: str) -> Any:
        """A rule that asks for ``env`` finds the attributes of the user's own."""
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **arguments: Any) -> Any:
        while True:
            try:
                return self.env.reset(**arguments)
            except Exception as error:  # The user's code may raise anything.
                self._forgive(error)

    def step(self, action: Any) -> Any:
        self._n_steps += 1
        try:
            result = _checked_result(self.env.step(action))
            self._check.one(result[0])
        except Exception as error:
            self._forgive(error)
            observation, reward, _, _, info = self._last
            return observation, reward, False, True, {**info, FAILED: True}
        self._last = result
        return result

    def _forgive(self, error: Exception) -> None:
        self._failed_at.append(self._n_steps)
        is_frequent = len(self._failed_at) == MOST_FAILURES and self._n_steps - self._failed_at[0] < FAILURE_SPAN
        if is_frequent or (self._last is None and self._n_steps):
            raise error
        self._failures.append(named(error))


def make_forgiving(make_env: Maker, failures: list[str]) -> gym.Env:
    """One that can run in the compiled loop is left as it is."""
    env = make(make_env)
    return Forgiving(env, failures) if Wrapping(env).obstacle() else env


def named(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.300}"


@dataclass(frozen=True, eq=False)
class Trained:
    """
    :param saved: The model's zip file.
    :param n_new: The steps since it was last saved.
    :param failures: Those of the simulator that were forgiven meanwhile.
    """

    recipe: Recipe
    saved: bytes
    n_new: int
    failures: list[str]
    has_ended_an_episode: bool

    def load(self, env: gym.Env | None = None) -> STAC:
        return STAC.load(io.BytesIO(self.saved), env, device="cpu")


@dataclass(frozen=True, eq=False)
class Checkpoint(Trained):
    """:param score: On the scenarios that all checkpoints share."""

    score: Score


class Assignment(NamedTuple):
    """
    :param phase: To begin, unless it changes nothing and the worker still has the parent's model in mid-run.
    :param seconds: For all of it, with the scoring.
    :param scenarios: With ``None`` it is not scored.
    """

    parent: Checkpoint | None
    phase: Phase
    seconds: float
    scenarios: Scenarios | None
    most_steps: int = sys.maxsize


class Worker:
    """
    Making one compiles all that it needs, and raises whatever is wrong with the task.

    :ivar rescued: The longest run that an error or Ctrl-C stopped before it was scored.
    """

    def __init__(self, task: SearchTask) -> None:
        self.task = task
        self.rescued: Trained | None = None
        self._failures: list[str] = []
        self.runner = EnvRunner(make_forgiving(task.make_env, self._failures), task.goal)
        self._live: dict[tuple[int, int], STAC] = {}
        self._overhead = 0.0
        env = make_forgiving(task.make_env, self._failures)
        if env.unwrapped is self.runner.env.unwrapped:
            raise ValueError(
                "make_env returned the same environment twice, so scoring would disturb training. Make a new one in "
                "each call, as in lambda: MyEnv()."
            )
        with env, quiet():
            self.untrained = task.default().begin(None, env, None).learn(2)
        self.runner.run(self.runner.player(self.untrained), Scenarios(0, 1, 1, True))

    def train(self, assignment: Assignment) -> Trained:
        end = time.perf_counter() + max(assignment.seconds - self._overhead, assignment.seconds / 2)
        with quiet(), ignoring_warnings():  # Warnings guess at what the scores measure.
            model, recipe = self._resume(assignment)
            first = model.num_timesteps
            try:
                _learn_until(model, end, first + assignment.most_steps)
                began = time.perf_counter()
                trained = self._saved(model, recipe, first)
                if assignment.scenarios:
                    trained = Checkpoint(**vars(trained), score=self._score(model, assignment.scenarios))
            except BaseException as error:
                least = WORTH_SAVING if isinstance(error, Exception) else 0
                if model.num_timesteps - first > max(least, self.rescued.n_new if self.rescued else 0):
                    self.rescued = self._saved(model, recipe, first)
                _close(model.env)
                raise
        self._overhead = time.perf_counter() - began
        self._live[_place(trained.recipe)] = model
        while len(self._live) > MOST_LIVE:
            _close(self._live.pop(next(iter(self._live))).env)
        return trained

    def score(self, checkpoint: Checkpoint, scenarios: Scenarios) -> Score:
        return self._score(checkpoint.load(), scenarios)

    def _score(self, model: STAC, scenarios: Scenarios) -> Score:
        return self.runner.run(self.runner.player(model), scenarios)

    def _saved(self, model: STAC, recipe: Recipe, first: int) -> Trained:
        n_new = model.num_timesteps - first
        file = io.BytesIO()
        model.save(file)
        failures = self._failures.copy()
        self._failures.clear()
        recipe = (*recipe[:-1], replace(recipe[-1], n_steps=recipe[-1].n_steps + n_new))
        return Trained(recipe, file.getvalue(), n_new, failures, len(model.ep_info_buffer or ()) > len(failures))

    def close(self) -> None:
        for env in (self.runner.env, *(model.env for model in self._live.values())):
            _close(env)

    def _resume(self, assignment: Assignment) -> tuple[STAC, Recipe]:
        before = assignment.parent.recipe if assignment.parent else ()
        if before and not assignment.phase.factors and _place(before) in self._live:
            return self._live.pop(_place(before)), before
        parent = assignment.parent.load() if assignment.parent else None
        model = assignment.phase.begin(parent, make_forgiving(self.task.make_env, self._failures), self.task.baseline)
        return model, (*before, assignment.phase)


def _close(env: Any) -> None:
    with suppress(Exception):  # A simulator that has broken may fail here too, which must not cost the result.
        env.close()


def _place(recipe: Recipe) -> tuple[int, int]:
    """No two phases of a search have the same seed."""
    return recipe[-1].seed, recipe[-1].n_steps


def _learn_until(model: STAC, end: float, last_step: int) -> None:
    n_steps = FIRST_CHUNK
    while True:
        began = time.perf_counter()
        model.learn(n_steps, log_interval=None, reset_num_timesteps=False)
        now = time.perf_counter()
        n_steps = min(int(n_steps * (end - now) / (now - began)) // FIRST_CHUNK * FIRST_CHUNK, 30 * n_steps)
        n_steps = min(n_steps, last_step - model.num_timesteps)
        if n_steps <= 0 or end - now < 0.01:
            return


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
            specs.append((spec.id, dumps(spec)))
    return dumps((specs, dumps(task)))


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
    """``None`` in a process that has not been started. loky replaces one that has grown much."""
    return getattr(_own[0], method)(*arguments) if _own else None


def restart(packed: bytes, method: str, *arguments: Any) -> Any:
    start(packed)
    return serve(method, *arguments)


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
            answer = self._pool.submit(serve, method, *arguments).result()
            return answer or self._pool.submit(restart, self._task, method, *arguments).result()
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

    @property
    def n_hung(self) -> int:
        """The processes that have not answered, though :meth:`each` has waited for them."""
        return sum(core.thread is not None and core.thread.is_alive() for core in self.remote)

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
