"""Threads that compile at the same time all get machine code, and leave the warnings' filters as they were."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from gymnasium import spaces

from tdac_envs import CompiledEnv
from tdac_envs.compiler import jit
from tdac_envs.stdlib import ignoring_warnings

pytestmark = pytest.mark.filterwarnings("error")


def test_threads_share_a_kernels_first_compilation(monkeypatch):
    def slow_njit(njit=jit.njit, **options):
        time.sleep(0.05)  # Every thread is then sure to find the kernel without a dispatcher.
        return njit(**options)

    monkeypatch.setattr(jit, "njit", slow_njit)
    kernel = jit.Kernel(eval("lambda x: 2 * x"))  # It has no file, and so is never cached.
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(kernel, [1, 2.5, 3])) == [2, 5, 6]


def test_threads_compile_their_own_environments():
    def reward(gain):
        def step(state, action, params, rng):
            return gain * action[0], False

        env = CompiledEnv(lambda state, params, rng: None, step, spaces.Box(0, 1, (1,)), spaces.Discrete(2))
        env.reset()
        return env.step(1)[1]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reward, [1.0, 2.0, 3.0])) == [1, 2, 3]
    with pytest.raises(UserWarning):
        warnings.warn("It is still an error.", stacklevel=1)


def test_warnings_are_ignored_in_one_thread_alone_and_come_back_after_an_overlap():
    filters, entered, left = list(warnings.filters), threading.Event(), threading.Event()

    def outlast():
        with ignoring_warnings(UserWarning):
            entered.set()
            left.wait(10)
            warnings.warn("ignored", stacklevel=1)
            with pytest.raises(FutureWarning):
                warnings.warn("of another category", FutureWarning, stacklevel=1)

    with ThreadPoolExecutor(1) as pool:
        with ignoring_warnings():
            other = pool.submit(outlast)
            entered.wait(10)
        with pytest.raises(UserWarning):
            warnings.warn("of this thread", stacklevel=1)
        left.set()
        other.result()
    assert warnings.filters == filters
