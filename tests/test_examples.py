"""The quickstart, the scripts and the docs' examples run as written."""

import os
import re
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import ROOT

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def python(*arguments, cwd, env=None):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def script(module, *arguments, cwd):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return python("-m", f"scripts.{module}", *arguments, cwd=cwd, env=os.environ | {"PYTHONPATH": path})


def test_the_quickstart_writes_event_files(tmp_path):
    printed = python(ROOT / "scripts" / "quickstart.py", "--steps", "2000", cwd=tmp_path)
    assert all(f"\n{name} " in printed for name in ("STAC", "PPO", "A2C", "TDAC"))
    assert "tensorboard --logdir runs" in printed
    curves = dict.fromkeys(("STAC", "PPO", "A2C"), "rollout/ep_rew_mean") | {"TDC": "exact/tracking_error_sq"}
    for name, key in curves.items():
        assert EventAccumulator(str(tmp_path / "runs" / f"{name}_1")).Reload().Scalars(key)[-1].step >= 2000


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples(page, tmp_path):
    """They run in order, as one script. Whatever a page claims of their results, it asserts in them."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    (tmp_path / "example.py").write_text(code)
    python(tmp_path / "example.py", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["garnet", "spirals", "tdc_rate", "stac_rate", "floor", "pendulum"])
def test_a_figure_script_draws_and_keeps_its_data(name, tmp_path):
    script(f"figures.{name}", "--seeds", "2", "--steps", "2048", "--workers", "1", "--out", ".", cwd=tmp_path)
    assert next(tmp_path.glob(f"{name}*.png")).read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / f"{name}.json").stat().st_size > 0
