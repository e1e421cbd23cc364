"""What one core does: train a run for a while, and score a checkpoint."""

import io
import signal
import sys
import threading
import time
import warnings
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import torch
from tqdm.auto import tqdm

from sb3_tdac.core.errors import RunWarning
from sb3_tdac.core.goal import STEP, Goal
from sb3_tdac.evaluation.players import as_player
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.world import Maker, World, make
from sb3_tdac.kernels.futures import Futures
from sb3_tdac.search.recipes import Leg, Recipe
from sb3_tdac.stac import STAC

FIRST_CHUNK = 10  # steps, before the speed is known
MOST_LIVE = 3  # models that a worker keeps ready to go on


class Task(NamedTuple):
    """:param settings: Arguments of STAC that every run gets."""

    make_env: Maker
    goal: Goal
    baseline: Any
    settings: dict[str, Any] = {}  # noqa: RUF012

    def default(self) -> Leg:
        per = {} if self.goal.per == STEP else {"per": self.goal.per}
        return Leg(
            "the defaults", settings=self.settings | per | ({"limits": self.goal.limits} if self.goal.limits else {})
        )


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """
    :param saved: The model's zip file.
    :param score: On the futures that all checkpoints share.
    :param n_new: The steps since the checkpoint before.
    """

    recipe: Recipe
    saved: bytes
    score: Score
    n_new: int

    def load(self, env: gym.Env | None = None) -> STAC:
        return STAC.load(io.BytesIO(self.saved), env, device="cpu")


class Job(NamedTuple):
    """
    :param leg: To begin, unless it changes nothing and the worker still has the parent's model in mid-run.
    :param seconds: For all of it, with the scoring.
    """

    parent: Checkpoint | None
    leg: Leg
    seconds: float
    futures: Futures
    most_steps: int = sys.maxsize


class Worker:
    """Making one compiles all that it needs, and raises whatever is wrong with the task."""

    def __init__(self, task: Task) -> None:
        self.task, self.world = task, World(make(task.make_env), task.goal)
        self._live: dict[tuple[int, int], STAC] = {}
        self._overhead = 0.0
        env = make(task.make_env)
        if env.unwrapped is self.world.env.unwrapped:
            raise ValueError(
                "make_env returned the same environment twice, so scoring would disturb training. Make a new one in "
                "each call, as in lambda: MyEnv()."
            )
        with env, warnings.catch_warnings(action="ignore", category=RunWarning):
            self.untrained = task.default().begin(None, env, None).learn(2)
        self.world.run(as_player(self.untrained, self.world), Futures(0, 1, 1, True))

    def train(self, job: Job) -> Checkpoint:
        end = time.perf_counter() + max(job.seconds - self._overhead, job.seconds / 2)
        with warnings.catch_warnings(action="ignore"):  # They guess at what the scores measure.
            model, recipe = self._resume(job)
            try:
                n_new = _learn_until(model, end, job.most_steps)
                recipe = (*recipe[:-1], replace(recipe[-1], n_steps=recipe[-1].n_steps + n_new))
                began, file = time.perf_counter(), io.BytesIO()
                model.save(file)
                score = self._score(model, job.futures)
            except BaseException:
                model.env.close()  # type: ignore[union-attr]
                raise
        self._overhead, self._live[_place(recipe)] = time.perf_counter() - began, model
        while len(self._live) > MOST_LIVE:
            self._live.pop(next(iter(self._live))).env.close()  # type: ignore[union-attr]
        return Checkpoint(recipe, file.getvalue(), score, n_new)

    def score(self, checkpoint: Checkpoint, futures: Futures) -> Score:
        return self._score(checkpoint.load(), futures)

    def close(self) -> None:
        for env in (self.world.env, *(model.env for model in self._live.values())):
            env.close()  # type: ignore[union-attr]

    def _resume(self, job: Job) -> tuple[STAC, Recipe]:
        before = job.parent.recipe if job.parent else ()
        if before and not job.leg.factors and _place(before) in self._live:
            return self._live.pop(_place(before)), before
        with redirect_stdout(io.StringIO()):  # `imitate` prints.
            model = job.leg.begin(
                job.parent.load() if job.parent else None, make(self.task.make_env), self.task.baseline
            )
        return model, (*before, job.leg)

    def _score(self, model: STAC, futures: Futures) -> Score:
        return Score(self.world.run(as_player(model, self.world), futures), self.world.names, self.task.goal)


def _place(recipe: Recipe) -> tuple[int, int]:
    """No two legs of a search have the same seed."""
    return recipe[-1].seed, recipe[-1].n_steps


def _learn_until(model: STAC, end: float, most_steps: int) -> int:
    n_steps, first = FIRST_CHUNK, model.num_timesteps
    while True:
        began = time.perf_counter()
        model.learn(n_steps, log_interval=None, reset_num_timesteps=False)
        now = time.perf_counter()
        n_steps = min(int(n_steps * (end - now) / (now - began)) // FIRST_CHUNK * FIRST_CHUNK, 30 * n_steps)
        n_steps = min(n_steps, first + most_steps - model.num_timesteps)
        if n_steps <= 0 or end - now < 0.01:
            return model.num_timesteps - first


_own: list[Worker] = []  # in a process of its own


def pack(task: Task) -> bytes:
    """For :func:`start`. A function may make its environment from an id that only this process has registered."""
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
    with warnings.catch_warnings(action="ignore"):  # The parent has given them.
        specs, pickled_task = cloudpickle.loads(packed)
        for name, spec in specs:
            with suppress(Exception):
                gym.registry[name] = cloudpickle.loads(spec)
        _own[:] = [Worker(cloudpickle.loads(pickled_task))]


def serve(method: str, *arguments: Any) -> Any:
    return getattr(_own[0], method)(*arguments)
