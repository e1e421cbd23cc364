"""What can go wrong around a sweep: damage, kills, threads, edits, and folders that take no files."""

import os
import select
import subprocess
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from sb3_tdac import compare
from sb3_tdac.cli import main
from sb3_tdac.comparison.runner import Job, run_jobs
from sb3_tdac.core.files import atomic_write

QUICK = {"seeds": 1, "steps": 20, "evaluations": 1, "eval_episodes": 1, "eval_steps": 20}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def leave_a_model(seed, folder):
    (folder / "model.zip").write_bytes(b"weights" * 9)
    return {"score": 1}


def test_a_run_file_with_any_byte_flipped_is_harmless_or_set_aside_and_made_again(pool, tmp_path):
    jobs = [Job("a", 0, leave_a_model, {})]
    path = run_jobs(jobs, tmp_path, pool)[0].path
    good, set_aside = path.read_bytes(), []
    for at in range(0, len(good), 13):
        path.write_bytes(bad := good[:at] + bytes([good[at] ^ 0xFF]) + good[at + 1 :])
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert run_jobs(jobs, tmp_path, pool)[0].data == {"score": 1}
        if caught:
            set_aside.append(bad)
            assert f"kept as seed-0.damaged-{len(set_aside)}" in str(caught[0].message)
    assert len(set_aside) > len(good) / 13 / 2
    assert {file.read_bytes() for file in path.parent.glob("*.damaged-*")} == set(set_aside)


@pytest.mark.parametrize("obstacle", ["out", "out/runs", "out/models"])
def test_a_folder_that_takes_no_files_is_refused_before_any_run(obstacle, tmp_path, capsys, monkeypatch):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    monkeypatch.setattr("sb3_tdac.comparison.runner.LocalProcesses.submit", lambda *_: pytest.fail("A run began."))
    assert main(["compare", "CartPole-v1", "--out", str(tmp_path / "out")]) == 2
    assert "Nothing can be written in" in capsys.readouterr().err and (tmp_path / obstacle).read_text() == "mine"


def test_runs_in_threads_take_turns_and_keep_their_seeds(tmp_path):
    def scores(threads):
        with ThreadPoolExecutor(threads) as executor:
            options = QUICK | {"seeds": 2, "steps": 100}
            result = compare("Pendulum-v1", ["a2c"], out=tmp_path / str(threads), executor=executor, **options)
        return [run.data["score"] for run in result.runs]

    with pytest.warns(UserWarning, match="take turns"):
        assert scores(2) == scores(1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_killed_writers_file_is_removed_but_not_a_live_writers_or_the_users(tmp_path):
    (tmp_path / ".mine.partial").touch()
    if (child := os.fork()) == 0:
        with atomic_write(tmp_path / "killed"):
            os._exit(0)
    os.waitpid(child, 0)
    assert len(list(tmp_path.iterdir())) == 2
    with atomic_write(tmp_path / "slow") as slow:
        with atomic_write(tmp_path / "quick"):
            slow.write(b"all")
        slow.write(b" of it")
    assert {file.name for file in tmp_path.iterdir()} == {".mine.partial", "slow", "quick"}
    assert (tmp_path / "slow").read_bytes() == b"all of it"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs select on a pipe")
def test_a_busy_worker_ends_with_its_killed_parent(tmp_path):
    """The worker shares the parent's output, so that closes only when both are gone."""
    program = (
        "import time, sb3_tdac\n"
        "def slow(_): print('busy', flush=True); time.sleep(300)\n"
        "sb3_tdac.compare('CartPole-v1', [slow], out='out', seeds=1, workers=1)\n"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"busy\n"
        parent.kill()
        assert select.select([parent.stdout], [], [], 120)[0] and parent.stdout.read() == b""


SCRIPT = """
import functools
import gymnasium as gym
import tariffs
from stable_baselines3 import A2C

PRICE = 2
FEES = {"step": 3}

@functools.cache
def bonus():
    return 4  # a comment

class Base(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    scale = 5
    def reset(self, *, seed=None, options=None):
        return 0, {}

class Shop(Base):
    def __init__(self, size=6):
        self.size = size
    def step(self, action):
        return 0, float(self.scale * PRICE - FEES["step"] + bonus() + tariffs.TOLL), True, False, {}

class Mine(A2C):
    def train(self):
        self.limit = 7
        return self.seeds if self.seed else None

def wrap(env):
    return gym.wrappers.TimeLimit(env, 8)

def make():
    return wrap(gym.make("Shop-v0"))

seeds = 11

def unused():
    return 9

gym.register("Shop-v0", Shop, kwargs={"size": 10})
"""


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_resuming_notices_edits_to_a_module_and_to_what_a_script_uses(pool, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def resume(text, tariffs="TOLL = 1"):
        (tmp_path / "tariffs.py").write_text(tariffs)
        monkeypatch.delitem(sys.modules, "tariffs", raising=False)
        monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
        exec(text, vars(script))
        return compare(script.make, [script.Mine], out=tmp_path / "out", executor=pool, **QUICK).runs[0]

    first = resume(SCRIPT)
    harmless = SCRIPT.replace("a comment", "another\n\n").replace("return 9", "return 0").replace("= 11", "= 12")
    assert first.status == "ok" and resume(harmless, "TOLL = 1  # a day").data == first.data
    edits = dict.fromkeys(["PRICE = 2", ": 3", "return 4", "=6"], "Shop has been edited")
    edits |= {"= 5": "Base has", "= 7": "Mine has", ", 8": "env was", ": 10": "registration of Shop-v0 has"}
    for old, message in edits.items():
        with pytest.raises(ValueError, match=message):
            resume(SCRIPT.replace(old, old[:-1] + "1"))
    with pytest.raises(ValueError, match="tariffs has been edited"):
        resume(SCRIPT, "TOLL = 1\nUNUSED = 2")
