"""Faults in a user's functions lead to their line. Faults in Numba or in its cache lead to no error at all."""

import math
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env

from sb3_tdac import STAC
from tdac_envs import CompiledEnv

pytestmark = pytest.mark.filterwarnings("error")
DAYS = spaces.Box(0, 1000, (1,))


def idle(state, params, rng):
    pass


def margin(day):
    return math.sqrt(6 - day)


def ageing(state, action, params, rng):
    state[0] += 1
    return margin(state[0] * params[0]), False


def assert_leads_to_the_line(error, step):
    assert [frame.name for frame in traceback.extract_tb(error.__traceback__)][-2:] == ["ageing", "margin"]
    notes = " ".join(error.__notes__)
    assert "state=[6.] and action=[" in notes and notes.count("This was") == 1
    assert f"step 7 of the episode, and step {step} of the environment" in notes


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_fault_has_pythons_traceback_with_the_step_the_state_and_the_action(is_compiled):
    step = ageing if is_compiled else type("Model", (), {"__call__": staticmethod(ageing)})()
    env = CompiledEnv(idle, step, DAYS, spaces.Discrete(2), [1])
    if not is_compiled:
        with pytest.warns(UserWarning, match="runs as Python"):
            env.reset()
    env.step(0), env.reset()
    with pytest.raises(ValueError, match="math domain") as caught:
        for _ in range(7):
            env.step(1)
    assert_leads_to_the_line(caught.value, 8)
    assert env.state[0] == 7


def test_a_fault_inside_the_compiled_loop_has_the_same_traceback():
    paces = iter([0, 1, 0])
    envs = make_vec_env(lambda: CompiledEnv(idle, ageing, DAYS, spaces.Discrete(2), [next(paces)]), 3)
    model = STAC("MlpPolicy", envs, seed=0)
    with pytest.raises(ValueError, match="math domain") as caught:
        model.learn(100)
    assert model.active_loop == "compiled"
    assert_leads_to_the_line(caught.value, 7)


def halving(state, action, params, rng):
    state[0] += 1
    return 2 ** -int(state[0] % params[0] == 0), False


def test_the_compiled_loop_goes_on_after_a_step_that_only_python_can_take():
    env = TimeLimit(CompiledEnv(idle, halving, DAYS, spaces.Discrete(2), [50]), 100)
    model = STAC("MlpPolicy", env, seed=0).learn(300)
    assert model.active_loop == "compiled" and [episode["r"] for episode in model.ep_info_buffer] == [99] * 3


def test_a_line_that_python_must_often_take_over_is_named():
    env = CompiledEnv(idle, lambda s, a, p, rng: (3 ** -int(a[0]), False), DAYS, spaces.Discrete(2))
    with pytest.warns(UserWarning, match=r"faults.py, line \d+: a power.*2.0 \*\* k") as caught:
        assert {env.step(1)[1] for _ in range(300)} == {1 / 3}
    assert [warning.message.kind for warning in caught] == ["often replayed"] and env.step(0)[1] == 1


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends a signal")
def test_ctrl_c_stops_a_step_that_never_returns():
    def drain(level, rng):
        while level[0] >= 0:
            level[0] += rng.random()

    env = CompiledEnv(idle, lambda s, a, p, rng: (drain(s, rng), (0, False))[1], DAYS, spaces.Discrete(2))
    assert env._obstacle() is None
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            env.step(0)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert env.state[0] > 0


def run(script, *arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


SHOP = """
import gymnasium as gym, tdac_envs
own = tdac_envs.CompiledEnv(
    lambda s, p, rng: None, lambda s, a, p, rng: (s[int(a[0])], False), gym.spaces.Box(0, 1), gym.spaces.Discrete(2)
)
try:
    own.step(1)
except IndexError:
    print(own.step(0)[1], own._obstacle() is None)
for name in "LostSales", "Garnet":
    env = gym.make(f"tdac/{name}-v0")
    env.reset(seed=0), env.step(1)
"""


def test_switching_off_numbas_bounds_checks_leaves_those_on_users_code():
    assert run(SHOP, NUMBA_BOUNDSCHECK=0).stdout.split() == ["0.0", "True"]


BREAKAGES = {
    "Numba is gone": "import sys; sys.modules['numba'] = None",
    "a private name is gone": "from numba.core import caching; del caching.UserWideCacheLocator",
    "kernels fail": "from numba.core import compiler; compiler.CompileResult.entry_point = property(lambda _: 1 / 0)",
}


@pytest.mark.parametrize("breakage", BREAKAGES.values(), ids=list(BREAKAGES))
def test_environments_run_as_python_where_numba_has_changed(breakage):
    done = run(breakage + SHOP)
    assert done.stdout.split() == ["0.0", "False"] and "runs as Python" in done.stderr


EVALUATE = """
import sb3_tdac
model = sb3_tdac.TDC("MlpPolicy", "tdac/Garnet-v0", seed=0).learn(50)
print(model.active_backend, model.active_loop)
"""


@pytest.mark.slow
@pytest.mark.parametrize("breakage", BREAKAGES.values(), ids=list(BREAKAGES))
def test_tdc_goes_to_torch_where_numba_has_changed(breakage):
    done = run(breakage + EVALUATE)
    assert done.stdout.split() == ["torch", "python"] and "torch backend" in done.stderr


KERNEL = """
import sys
sys.path.insert(0, sys.argv[1])
if sys.argv[2:]:
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
from kernel import answer
print(answer())
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="a limit on files' size stands for a full disk")
def test_the_cache_is_only_a_cache(tmp_path):
    def answer(*limit):
        done = run(KERNEL, tmp_path, *limit, NUMBA_CACHE_DIR=tmp_path / "cache", PYTHONDONTWRITEBYTECODE=1)
        return int(done.stdout), "compiling" in done.stderr

    def release(number):
        source = f"from tdac_envs.compiler.jit import Kernel\nN = {number}\n@Kernel\ndef answer():\n    return N"
        (tmp_path / "kernel.py").write_text(source)

    release(1)
    assert [answer(), answer()] == [(1, True), (1, False)]
    (index,), (entry,) = (list(Path(tmp_path).rglob(pattern)) for pattern in ("*.nbi", "*.nbc"))
    whole = entry.read_bytes()
    for file, contents in (index, b"\x80"), (entry, b""), (entry, whole[:1000] + bytes(200) + whole[1200:]):
        file.write_bytes(contents)
        assert [answer(), answer()] == [(1, True), (1, False)]
    release(2)  # The disk then has room for the new index, but not for the new code.
    assert [answer("1500"), answer()] == [(2, True), (2, True)]
