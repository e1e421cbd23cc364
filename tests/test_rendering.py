import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import tdac_envs  # noqa: F401

IDS = [name for name in gym.registry if name.startswith("tdac/")]
pytestmark = pytest.mark.filterwarnings("error")


def trajectory(env):
    env.action_space.seed(0)
    steps = [env.reset(seed=0)[0].tolist()]
    for _ in range(2):
        observation, *rest = env.step(env.action_space.sample())
        steps.append((observation.tolist(), rest))
    return steps


@pytest.mark.parametrize("name", IDS)
def test_a_render_mode_changes_nothing_until_render_is_called(name, capsys):
    plain, human, drawn = (gym.make(name, render_mode=mode) for mode in (None, "human", "rgb_array"))
    steps = trajectory(plain)
    assert steps == trajectory(human) == trajectory(drawn)
    assert plain.render() is None and drawn.render().shape == (128, 256, 3)
    assert capsys.readouterr().out == ""
    assert human.render() is None
    assert list(map(float, capsys.readouterr().out.strip("[]\n").split())) == pytest.approx(steps[-1][0], abs=1e-4)


@pytest.mark.parametrize("name", IDS)
def test_sb3_makes_an_environment_from_its_id(name):
    for envs in (make_vec_env(name, 2), PPO("MlpPolicy", name).get_env()):
        envs.reset()
        assert envs.render().dtype == np.uint8


def test_the_bars_follow_the_observation():
    env = gym.make("tdac/LostSales-v0", lead_time=3, render_mode="rgb_array")
    env.reset()
    env.step(2)
    env.step(9)
    stock, older, newer = (env.render()[:, [40, 128, 210]] != 255).any(axis=2).sum(axis=0)
    assert 0 == stock < older < newer


def test_an_unknown_render_mode_is_refused():
    with pytest.raises(ValueError, match="render_mode is 'ansi'"), pytest.warns(UserWarning, match="possible"):
        gym.make("tdac/LQR-v0", render_mode="ansi")


@pytest.mark.slow
def test_the_zoo_trains_and_shows_one(tmp_path):
    (tmp_path / "ppo.yml").write_text("tdac/LostSales-v0: {policy: MlpPolicy, n_timesteps: 64, n_steps: 64}")
    for command, *options in (("train", "-conf", "ppo.yml"), ("enjoy", "-n", "5")):
        common = ["--algo", "ppo", "--env", "tdac/LostSales-v0", "-f", "logs", "--gym-packages", "tdac_envs"]
        call = [sys.executable, "-m", f"rl_zoo3.{command}", *common, *options]
        done = subprocess.run(call, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert len(re.findall(r"^\[ ?\d+\. +\d+\.\]$", done.stdout, re.MULTILINE)) == 5
