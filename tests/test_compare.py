import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C, TD3
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import ROOT, SKEWED, UNIFORM, Each, Toy
from sb3_tdac import STAC, TDAC, FixedPolicy, compare
from sb3_tdac.callbacks import GradientNormCallback
from sb3_tdac.cli import main
from sb3_tdac.comparison.compare import time_to
from sb3_tdac.comparison.entries import Recorder, make_entries, read_settings
from sb3_tdac.comparison.fingerprint import Fingerprint
from sb3_tdac.comparison.plots import interquartile_mean
from sb3_tdac.comparison.runner import Run

QUICK = {"seeds": 2, "steps": 64, "evaluations": 2, "eval_episodes": 2, "eval_steps": 200}


@pytest.fixture
def run(tmp_path):
    with ThreadPoolExecutor(1) as executor:
        yield lambda env, algos, **options: compare(env, algos, out=tmp_path, executor=executor, **QUICK | options)


def test_it_writes_everything_for_any_kind_of_entry(run, tmp_path, capsys):
    settings = {"ppo": {"n_steps": 32, "n_envs": 2, "normalize": True}, "trpo": {"n_steps": 32, "batch_size": 32}}
    algos = {"stac": STAC, "ppo": "ppo", "trpo": "trpo", "lean": lambda o: int(o[2] + o[3] > 0)}
    result = run(lambda: gym.make("CartPole-v1", max_episode_steps=50), algos, settings=settings, target=45)
    rows = list(csv.DictReader((tmp_path / "summary.csv").open()))
    assert [(row["algorithm"], row["ok"]) for row in rows] == [(name, "2") for name in algos]
    assert (float(rows[-1]["iqm"]), float(rows[-1]["steps_to_target"])) == (50, 0)
    assert str(result) in capsys.readouterr().out
    assert STAC.load(tmp_path / "models/stac/seed-1/model.zip").num_timesteps == 64
    assert [
        e.step for e in EventAccumulator(str(tmp_path / "tensorboard/ppo/seed-0")).Reload().Scalars("eval/score")
    ] == [0, 32, 64]
    assert json.loads((tmp_path / "settings.json").read_text())["algorithms"]["ppo"]["settings"] == settings["ppo"]
    assert all((tmp_path / f"curves_by_{by}.png").read_bytes().startswith(b"\x89PNG") for by in ("steps", "seconds"))


class OneDoor(gym.Env):
    """Only the open door may be tried, and nothing but the mask shows which it is. An episode pays 5."""

    observation_space, action_space = gym.spaces.Box(-1, 1), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.steps = self.np_random.integers(6), 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.arange(6) == self.door

    def step(self, action):
        assert action == self.door, "forbidden"
        self.door, self.steps = self.np_random.integers(6), self.steps + 1
        return np.zeros(1, np.float32), 1.0, self.steps == 5, False, {}


@pytest.mark.parametrize(("metric", "expected"), [("auto", 5), ("reward_per_step", 1)])
def test_a_model_that_takes_masks_is_scored_with_them(metric, expected, run):
    plain = {"algo": "maskableppo", "n_steps": 32, "batch_size": 32}
    algos = {"plain": plain, "normalised": plain | {"normalize": True, "n_envs": 2}, "stac": "stac", "blind": "a2c"}
    with pytest.warns(UserWarning, match="masks, which blind cannot use"):
        result = run(OneDoor, algos, metric=metric, seeds=1, eval_steps=20)
    assert [row["iqm"] for row in result.summary] == [expected, expected, expected, None]


def test_a_policy_of_any_form_is_scored_and_told_from_another(run):
    model = STAC("MlpPolicy", "tdac/Garnet-v0", seed=0)
    algos = {"model": model, "fixed": FixedPolicy(model, deterministic=True), "table": SKEWED}
    first, second, third = (one.data["score"] for one in run("tdac/Garnet-v0", algos, seeds=1).runs)
    assert first == second != third
    for other in {"model": model.learn(100)}, {"table": UNIFORM}:
        with pytest.raises(ValueError, match="other settings"):
            run("tdac/Garnet-v0", other, seeds=1)


def test_tdac_is_known_by_name_and_is_given_the_goal(run, tmp_path):
    (one,) = run("CartPole-v1", {"tdac": {"backend": "torch"}}, seeds=1, per="step").runs
    assert one.status == "ok" and TDAC.load(tmp_path / "models/tdac/seed-0/model.zip").per == "step"


def test_stac_trains_on_whole_number_actions(run):
    (one,) = run(lambda: Toy(action_space=gym.spaces.Box(2, 6, (1,), np.int64), ends=1), ["stac"], seeds=1).runs
    assert one.status == "ok" and 2 <= one.data["score"] <= 6 and len(one.data["episodes"]) == 64


class NamesTheLoop(BaseCallback):
    def next_due(self):
        return np.inf

    def _on_step(self):
        return True

    def _on_training_end(self):
        self.history = {"timesteps": [self.num_timesteps], "loop": [self.model.active_loop]}


def test_the_compiled_loop_stays_on_and_its_episodes_are_recorded(run):
    (one,) = run("tdac/CartPole-v0", ["stac"], seeds=1, steps=400, callbacks=lambda: [NamesTheLoop()]).runs
    steps, _, returns = np.array(one.data["episodes"]).T
    assert one.data["history"]["loop"][1] == ["compiled"] and np.array_equal(steps, returns.cumsum())
    assert [steps for steps, *_ in one.data["evaluations"]] == [0, 200, 400]


def test_ars_reaches_the_target_by_its_training_episodes(run):
    result = run(lambda: Toy(reward=lambda *_: 1.0, ends=2), ["ars"], target=2, seeds=1)
    assert [steps for steps, *_ in result.runs[0].data["episodes"]] == list(range(2, 65, 2))
    assert result.summary[0]["steps_to_target"] == 40


def test_the_recorder_says_when_it_must_next_run():
    recorder, asked = Recorder(lambda: 0.0, 30, 3), []
    A2C("MlpPolicy", Toy()).learn(30, [recorder, Each(lambda _: asked.append(recorder.next_due()))])
    assert asked == [10] * 9 + [20] * 10 + [np.inf] * 11


def test_a_toml_list_stands_for_a_tuple(run, tmp_path):
    (tmp_path / "s.toml").write_text(
        '[td3]\ntrain_freq = [1, "episode"]\nbuffer_size = 100\nlearning_starts = 60\n'
        "policy_kwargs = { net_arch = [4], optimizer_kwargs = { betas = [0.5, 0.9] } }\n"
    )
    run(lambda: gym.make("Pendulum-v1", max_episode_steps=8), None, settings=tmp_path / "s.toml", seeds=1)
    model = TD3.load(tmp_path / "models/td3/seed-0/model.zip")
    assert (model.train_freq.unit.value, *model.actor.optimizer.defaults["betas"]) == ("episode", 0.5, 0.9)
    (entry,) = make_entries(None, read_settings(tmp_path / "s.toml"))  # SB3 saves a tuple as a list.
    assert entry.settings["policy_kwargs"]["optimizer_kwargs"]["betas"] == (0.5, 0.9)


def test_the_gap_to_a_known_optimum(run):
    (row,) = run("tdac/AccessControl-v0", {"accept": lambda _: 1}, eval_steps=8000).summary
    assert row["gap_to_optimum"] == pytest.approx(2.7476 - 2.1814, abs=0.15)


def test_statistics_by_hand():
    assert interquartile_mean([0, 1, 2, 3, 4, 5, 6, 100]) == 3.5
    episodes = [[10 * (i + 1), i / 2, float(i >= 20)] for i in range(40)]
    assert time_to(Run("", 0, "ok", "", {"episodes": episodes, "evaluations": []}, {}, {}, None), 0.5, "return") == (
        300,
        14.5,
    )


def test_it_resumes_and_never_mixes_settings(run, tmp_path):
    first = run("CartPole-v1", ["stac"]).runs
    kept = first[0].path.read_bytes()
    first[1].path.unlink()
    again = run("CartPole-v1", ["stac"]).runs
    assert again[0].path.read_bytes() == kept and again[1].data["score"] == first[1].data["score"]
    with pytest.raises(ValueError, match="steps was 64 and is now 65"):
        run("CartPole-v1", ["stac"], steps=65)
    assert again[0].path.read_bytes() == kept


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_released_run_is_reused_with_a_warning_unless_its_settings_differ(release, run, tmp_path):
    stored = (ROOT / "tests/fixtures" / release / "run.zip").read_bytes()
    (path := tmp_path / "runs/stac/seed-0.zip").parent.mkdir(parents=True)
    path.write_bytes(stored)
    same = {"seeds": 1, "steps": 100, "evaluations": 1, "eval_episodes": 20}
    with pytest.warns(match="earlier release"):
        result = run("tdac/Garnet-v0", {"stac": {"policy_kwargs": {"net_arch": [4]}}}, **same)
    assert result.summary[0]["iqm"] == pytest.approx(0.72916897)
    with pytest.raises(ValueError, match="other settings"):
        run("tdac/Garnet-v0", {"stac": {"policy_kwargs": {"net_arch": [5]}}}, **same)
    assert path.read_bytes() == stored


def test_functions_are_told_apart_by_their_code_and_what_they_capture():
    def factory(size):
        return lambda: gym.make("tdac/Garnet-v0", n_states=size)

    describe = Fingerprint().describe
    assert describe(factory(3)) == describe(factory(3)) != describe(factory(4))
    assert describe(lambda o: o + 1) != describe(lambda o: o + 2)


def test_names_stay_text(run, tmp_path):
    names = ["../up", "=1+1", "a/b", "a:b", "$x^$", "_hidden", "CON", "ü" * 300]
    result = run("CartPole-v1", dict.fromkeys(names, lambda _: 0), seeds=1)
    assert len({one.path for one in result.runs}) == 8 and {one.path.parents[1] for one in result.runs} == {
        tmp_path / "runs"
    }
    written = [row["algorithm"] for row in csv.DictReader((tmp_path / "summary.csv").open(encoding="utf-8"))]
    assert written == [name.replace("=", "'=") for name in names]


def test_a_sweep_of_evaluation_rules_collects_the_callbacks_histories(run):
    settings = {
        name: {"target_policy": SKEWED, "behavior_policy": UNIFORM, "aux_learning_rate": 0.01} for name in ("td", "tdc")
    }
    result = run("tdac/Garnet-v0", None, settings=settings, callbacks=lambda: [GradientNormCallback(32)])
    for one in result.runs:
        steps, values = one.data["history"]["exact/objective"]
        assert steps == [0, 32, 64] and values[-1] < values[0]


@pytest.mark.slow
def test_runs_that_fail_diverge_or_lose_their_worker_do_not_stop_the_rest(tmp_path):
    wild = {"algo": "stac", "critic_learning_rate": 1e9, "step_rule": "sgd"}
    algos = {"dies": lambda _: os._exit(1), "sac": "sac", "wild": wild, "stac": "stac"}
    result = compare("CartPole-v1", algos, out=tmp_path, workers=1, **QUICK | {"seeds": 1})
    assert [one.status for one in result.runs] == ["lost", "failed", "diverged", "ok"]
    assert "1 lost" in str(result) and "wild, seed 0, diverged: DivergenceError" in str(result)


@pytest.mark.slow
def test_a_dask_worker_with_two_threads_gives_the_local_result(run, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = run("CartPole-v1", ["stac", "a2c"])
    with distributed.LocalCluster(
        1, 2, host="127.0.0.1", dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
    ) as cluster:
        remote = compare(
            "CartPole-v1", ["stac", "a2c"], out=tmp_path / "dask", scheduler=cluster.scheduler_address, **QUICK
        )
    assert [one.data["score"] for one in remote.runs] == [one.data["score"] for one in local.runs]
    assert (tmp_path / "dask/models/stac/seed-1/model.zip").exists()


@pytest.mark.slow
def test_the_command_takes_a_users_module_and_resumes_after_a_kill(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=30)\n"
        "def left(observation): return 0\n"
    )
    command = [sys.executable, "-m", "sb3_tdac.cli", "compare", "mine:Mine-v0", "--algos", "mine:left", "stac"]
    command += ["--seeds", "3", "--steps", "2e4", "--workers", "1", "--out", "out"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as process:
        while not (first := tmp_path / "out/runs/stac/seed-0.zip").exists() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, 9)
    kept = first.read_bytes()
    assert subprocess.check_output(command, cwd=tmp_path, text=True).count("3 ok") == 2
    assert first.read_bytes() == kept


def test_a_settings_file_as_windows_saves_it(tmp_path):
    text = '[Wide]\nalgo = "PPO"\nlearning_rate = "lin_1e-3"\npolicy_kwargs = {activation_fn = "nn.ReLU"}\n'
    (tmp_path / "s.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (entry,) = make_entries(["wide"], read_settings(tmp_path / "s.toml"))
    assert (entry.algo.__name__, entry.settings["policy_kwargs"]["activation_fn"].__name__) == ("PPO", "ReLU")
    assert np.isclose(entry.settings["learning_rate"](0.5), 5e-4)


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        (["Nope-v0"], "[ppo]", "cannot be made"),
        (["CartPole-v1", "--algos", "pop"], "[ppo]", "not a known algorithm"),
        (["CartPole-v1", "--algos", "ppo", "PPO"], "[ppo]", "names that differ"),
        (["CartPole-v1", "--seeds", "0"], "[ppo]", "seeds is 0"),
        (["CartPole-v1"], "[ppo]\ngamma: 1", "line 2"),
        (["CartPole-v1"], "", "holds no settings"),
        (["CartPole-v1"], "gamma = 1", "belongs to no algorithm"),
        (["CartPole-v1"], '[ppo]\nuse_sde = "False"', "Write use_sde = false"),
    ],
)
def test_bad_commands_name_the_cause_and_run_nothing(arguments, text, message, tmp_path, capsys):
    (tmp_path / "s.toml").write_text(text)
    assert main(["compare", *arguments, "--settings", str(tmp_path / "s.toml"), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
