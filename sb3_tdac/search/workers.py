"""A search's other processes. Each runs a heat of its own, or steps a copy of the simulator for this process's run."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from loky.backend import get_context
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tqdm.auto import tqdm

from sb3_tdac.comparison.runner import ONE_THREAD, exit_with_parent
from sb3_tdac.evaluation.runners import Budget, EnvRunner, make, named, own_global_generators
from sb3_tdac.search.heat import Heat, Rules, Standing, close
from sb3_tdac.search.recipes import Recipe, SearchTask
from tdac_envs.stdlib import dumps, ignoring_warnings


def pack(task: SearchTask) -> bytes:
    """The task may use an id that only this process has registered."""
    specs = []
    for spec in gym.registry.values():
        with suppress(Exception):  # It may have nothing to do with the task.
            specs.append((spec.id, dumps(spec)))
    return dumps((specs, dumps(task)))


class Worker:
    """
    Another process. It starts at once, and gets ready while this one plans.

    :ivar standing: The last that its heat has sent.
    :ivar fault: What stopped it, if anything did.
    :ivar is_asked: Whether its environment owes an answer.
    """

    def __init__(self, packed: bytes) -> None:
        context = get_context("loky")  # It needs no `if __name__ == "__main__"` in the user's script.
        self.connection, theirs = context.Pipe()
        lifeline, self._held = context.Pipe(duplex=False)
        self.standing = Standing()
        self.fault: str | None = None
        self.is_asked = False
        self._process = context.Process(target=_serve, args=(theirs, lifeline), env=ONE_THREAD)
        self._process.start()
        theirs.close()
        lifeline.close()
        self._thread = threading.Thread(target=self._talk, args=(None, packed), daemon=True)
        self._thread.start()

    def begin_heat(self, recipes: Sequence[Recipe], rules: Rules, budget: Budget) -> None:
        order = dumps((recipes, rules, time.time() + budget.seconds_left, budget.n_steps))
        self._thread = threading.Thread(target=self._talk, args=(self._thread, order), daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Whether it has done all that it was asked."""
        self._thread.join(max(seconds, 0) if seconds < np.inf else None)
        return not self._thread.is_alive()

    def close(self) -> None:
        if self.wait(0):
            self.connection.close()  # It then closes its environment.
            self._process.join(0.1)
        self._held.close()
        self._process.terminate()
        self._process.join(1)

    def _talk(self, earlier: threading.Thread | None, message: bytes) -> None:
        if earlier:
            earlier.join()
        try:
            self.connection.send_bytes(message)
            while isinstance(answer := self.connection.recv(), Standing):
                self.standing = answer
        except (EOFError, OSError):
            answer = "the end of its process"
        self.fault = self.fault or answer


def _serve(connection: Connection, lifeline: Connection) -> None:
    """Runs in the other process. It answers an order with ``None``, or with a fault. Ctrl-C is the parent's."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(lifeline)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # Its own is shared between processes, and leaks when this one is ended.
    try:
        with ignoring_warnings():  # The parent has given them.
            specs, pickled_task = cloudpickle.loads(connection.recv_bytes())
            for name, spec in specs:
                with suppress(Exception):
                    gym.registry[name] = cloudpickle.loads(spec)
            task = cloudpickle.loads(pickled_task)
            with make(task.make_env) as env:
                connection.send(None)
                _obey(connection, task, env)
    except Exception as error:  # The user's code may raise anything.
        with suppress(OSError):
            connection.send(named(error))
    os._exit(0)


def _obey(connection: Connection, task: SearchTask, env: gym.Env) -> None:
    order = cloudpickle.loads(connection.recv_bytes())
    if not isinstance(order[0], str):
        recipes, rules, end, n_steps = order
        heat = Heat(task, EnvRunner(env, task.goal), rules, connection.send)
        heat.run(recipes, Budget(end - time.time(), n_steps))
        connection.send(None)
        return
    while True:
        method, arguments, keywords = order
        try:
            answer = env.get_wrapper_attr(method)(*arguments, **keywords)
        except Exception as error:
            answer = RuntimeError(f"{named(error)}, in another process")
        connection.send_bytes(dumps(answer))
        order = connection.recv()


class RemoteEnv(gym.Env):
    """A worker's environment. :meth:`ask` lets it step while this process does something else."""

    def __init__(self, worker: Worker, like: gym.Env) -> None:
        self.observation_space, self.action_space = like.observation_space, like.action_space
        self._worker, self._connection = worker, worker.connection
        if like.has_wrapper_attr("action_masks"):
            self.action_masks = lambda: self._call("action_masks")

    def ask(self, method: str, *arguments: Any, **keywords: Any) -> None:
        if self._worker.is_asked:  # Another environment failed before this one's answer was read.
            self._connection.recv_bytes()
        self._connection.send((method, arguments, keywords))
        self._worker.is_asked = True

    def reset(self, **keywords: Any) -> Any:
        return self._call("reset", **keywords)

    def step(self, action: Any) -> Any:
        return self._answer()

    def _call(self, method: str, **keywords: Any) -> Any:
        self.ask(method, **keywords)
        return self._answer()

    def _answer(self) -> Any:
        self._worker.is_asked = False
        if isinstance(answer := self._connection.recv(), Exception):
            raise answer
        return answer


class SideBySide(DummyVecEnv):
    """
    This process steps the first environment while the workers step the others. Unlike ``SubprocVecEnv``, it outlives
    an error in one of them.
    """

    def __init__(self, own: gym.Env, workers: Sequence[Worker]) -> None:
        self._remote = [RemoteEnv(worker, own) for worker in workers]
        super().__init__([lambda env=env: Monitor(env) for env in (own, *self._remote)])  # type: ignore[misc]

    def step_async(self, actions: np.ndarray) -> None:
        super().step_async(actions)
        for env, action in zip(self._remote, actions[1:], strict=True):
            env.ask("step", action)

    def close(self) -> None:
        close(self.envs[0])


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


@contextmanager
def watchdog(budget: Budget, grace: float) -> Iterator[threading.Event]:
    """
    If the block is still running so long after the budget's time, it gets a ``KeyboardInterrupt``, and the event is
    set. A background job ignores SIGINT, so another signal carries it.
    """
    has_fired = threading.Event()
    if not (budget.is_timed and hasattr(signal, "SIGVTALRM") and threading.current_thread() is threading.main_thread()):
        yield has_fired
        return

    def interrupt(*_: Any) -> None:
        has_fired.set()
        raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(budget.seconds_left + grace, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    timer.daemon = True
    timer.start()
    try:
        yield has_fired
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, earlier)
