import inspect
import json
import subprocess
import sys

import pandas
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac import STAC, TDAC
from sb3_tdac.stac.tuning import AutomaticRate
from test_compare import OneDoor

pytestmark = pytest.mark.slow


@pytest.fixture
def zoo(tmp_path):
    def call(command, *options, env="Pendulum-v1", algo="stac"):
        arguments = [command, "--algo", algo, "--env", env, "-f", "logs", *options]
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


def test_tdac_trains_and_goes_on_with_its_buffer(zoo, tmp_path):
    first, second = (tmp_path / f"logs/tdac/Pendulum-v1_{n}/Pendulum-v1.zip" for n in (1, 2))
    zoo("train", "-n", "300", "--save-replay-buffer", algo="tdac")
    zoo("train", "-n", "200", "-i", str(first), algo="tdac")
    assert TDAC.load(second)._n_updates == TDAC.load(first)._n_updates + 200
    assert "Episode Reward" in zoo("enjoy", "--no-render", "-n", "200", algo="tdac")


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


def test_a_task_with_no_time_limit_is_evaluated_and_rates_may_be_automatic(zoo, tmp_path):
    rates = "learning_rate:'auto'", "critic_learning_rate:'auto_3e-4'", "average_reward_learning_rate:2e-3"
    options = "-n", "100", "--eval-freq", "100", "--eval-episodes", "1", "--hyperparams", *rates
    printed = zoo("train", *options, env="tdac/CrissCross-v0")
    assert "Episode length: 10000.00" in printed
    model = STAC.load(next(tmp_path.glob("logs/stac/*/best_model.zip")))
    found = model.learning_rate, model.critic_learning_rate, model.average_reward_learning_rate
    assert found == (STAC("MlpPolicy", "tdac/CrissCross-v0").learning_rate, 3e-4, 2e-3)
    assert [isinstance(rate, AutomaticRate) for rate in found] == [True, True, False]


def test_it_tunes_and_trains_with_a_trials_settings(zoo, tmp_path):
    study = "--storage", "sqlite:///study.db", "--study-name", "mine"
    trials = "-optimize", "--n-trials", "2", "--n-evaluations", "1", "--no-optim-plots"
    assert "Number of finished trials:  2" in zoo("train", "-n", "400", *trials, *study)
    (report,) = tmp_path.glob("logs/stac/report_*.csv")
    tried = pandas.read_csv(report)
    assert list(tried.state) == ["COMPLETE"] * 2
    assert "Python loop" not in zoo("train", "-n", "50", "--trial-id", "1", *study, env="tdac/Pendulum-v0")
    model = STAC.load(next(tmp_path.glob("logs/stac/*/tdac*.zip")))
    assert isinstance(model.learning_rate, AutomaticRate)
    assert f"auto_{model.learning_rate:.3g}" == tried.user_attrs_learning_rate[1]
    assert model.learning_rate == pytest.approx(tried.params_first_learning_rate[1], rel=0.01)
