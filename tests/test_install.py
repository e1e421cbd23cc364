"""The package as users get it: built, installed elsewhere, and run from outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from helpers import ROOT

TRAIN = """
import sb3_tdac, tdac_envs
for algo, env in (sb3_tdac.STAC, "Pendulum-v1"), (sb3_tdac.TDAC, "Pendulum-v1"), (sb3_tdac.TDC, "tdac/Garnet-v0"):
    print(algo("MlpPolicy", env).learn(250).active_backend)
print(sb3_tdac.__file__, tdac_envs.__file__, sep="\\n")
"""


def run(*command, cwd, **variables):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    folder = tmp_path / "source"
    for name in ("sb3_tdac", "envs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, folder):
    """Into a new environment that borrows this one's dependencies. Returns its interpreter and its packages' folder."""
    venv.create(folder)
    python = Path(sysconfig.get_path("scripts", vars={"base": folder}), Path(sys.executable).name)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=folder)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return python, packages


def check_it_trains(python, packages, **variables):
    *backends, ours, envs = run(python, "-B", "-c", TRAIN, cwd=python.parent, **variables)
    assert backends == ["compiled"] * 3
    assert Path(ours).parents[1] == Path(envs).parents[1] == packages


def test_every_folder_of_code_is_a_package():
    """A checkout imports one without `__init__.py`, but a wheel leaves it out."""
    folders = {path.parent for name in ("sb3_tdac", "envs/tdac_envs") for path in (ROOT / name).rglob("*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []


@pytest.mark.slow
def test_the_wheel_trains_even_where_no_cache_can_be_written(source, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"sb3_tdac", "tdac_envs"}
    assert {"sb3_tdac/py.typed", "tdac_envs/py.typed", "sb3_tdac/export/controller.c.in"} <= set(names)
    python, packages = install(wheel, tmp_path / "venv")
    blocked = tmp_path / "file"  # A file in place of each cache folder stops even root, which permissions would not.
    blocked.touch()
    check_it_trains(python, packages, **dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked)))
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.slow
def test_a_git_url_trains_and_uninstalling_leaves_nothing_to_hide_a_later_install(source, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in ("init",), ("add", "."), (*identity, "commit", "-m", "Copy"):
        run("git", *command, cwd=source)
    python, packages = install(f"git+{source.as_uri()}", tmp_path / "venv")
    check_it_trains(python, packages)
    assert "compare" in "".join(run(python.with_name("sb3-tdac"), "--help", cwd=tmp_path))
    run(sys.executable, "-m", "pip", "--python", python, "uninstall", "--yes", "sb3-tdac", cwd=tmp_path)
    assert [path.name for path in packages.iterdir()] == ["borrowed.pth"]
