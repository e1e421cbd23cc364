import inspect
import json
import subprocess
import sys

import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac import STAC
from test_compare import OneDoor

pytestmark = pytest.mark.slow


@pytest.fixture
def zoo(tmp_path):
    def call(command, *options, env="Pendulum-v1"):
        arguments = [command, "--algo", "stac", "--env", env, "-f", "logs", *options]
        done = subprocess.run(
            [sys.executable, "-m", "sb3_tdac.zoo", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return call


def test_it_trains_resumes_and_replays(zoo, tmp_path):
    first, second = (tmp_path / f"logs/stac/Pendulum-v1_{n}/Pendulum-v1.zip" for n in (1, 2))
    zoo("train", "-n", "300", "--hyperparams", "trace_decay:0.5", "learning_rate:'lin_1e-4'")
    assert STAC.load(first).trace_decay == 0.5
    zoo("train", "-n", "200", "-i", str(first))
    assert STAC.load(second)._n_updates == 500
    assert "Episode Reward" in zoo("enjoy", "--no-render", "-n", "200")


def test_it_trains_and_shows_one_of_our_environments(zoo, tmp_path):
    """The zoo reads `norm_reward` only inside `normalize`, as the docs say."""
    settings = {"policy": "MlpPolicy", "n_timesteps": 300, "normalize": {"norm_obs": True, "norm_reward": False}}
    (tmp_path / "mine.yml").write_text(json.dumps({"tdac/Garnet-v0": settings}))
    zoo("train", "--conf-file", "mine.yml", env="tdac/Garnet-v0")
    (statistics,) = tmp_path.glob("logs/stac/*/*/vecnormalize.pkl")
    assert not VecNormalize.load(statistics, make_vec_env("tdac/Garnet-v0")).norm_reward
    assert "Episode Length 1000" in zoo("enjoy", "-n", "1000", env="tdac/Garnet-v0")


def test_its_evaluations_and_its_replay_obey_masks(zoo, tmp_path):
    (tmp_path / "doors.py").write_text(
        f"import gymnasium as gym\nimport numpy as np\n{inspect.getsource(OneDoor)}gym.register('Door-v0', OneDoor)\n"
    )
    own = {"env": "Door-v0"}
    assert "episode_reward=5.00" in zoo("train", "-n", "100", "--eval-freq", "50", "--gym-packages", "doors", **own)
    assert "Episode Reward: 5.00" in zoo("enjoy", "--no-render", "-n", "50", "--gym-packages", "doors", **own)


def test_it_tunes(zoo, tmp_path):
    printed = zoo("train", "-n", "400", "-optimize", "--n-trials", "2", "--n-evaluations", "1", "--no-optim-plots")
    assert "Number of finished trials:  2" in printed
    (report,) = tmp_path.glob("logs/stac/report_*.csv")
    assert report.read_text().count("COMPLETE") == 2
