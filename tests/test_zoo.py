import subprocess
import sys

import pytest

from sb3_tdac import STAC

pytestmark = pytest.mark.slow


@pytest.fixture
def zoo(tmp_path):
    def call(command, *options):
        arguments = [command, "--algo", "stac", "--env", "Pendulum-v1", "-f", "logs", *options]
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


def test_it_tunes(zoo, tmp_path):
    printed = zoo("train", "-n", "400", "-optimize", "--n-trials", "2", "--n-evaluations", "1", "--no-optim-plots")
    assert "Number of finished trials:  2" in printed
    (report,) = tmp_path.glob("logs/stac/report_*.csv")
    assert report.read_text().count("COMPLETE") == 2
