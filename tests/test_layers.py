"""The shape of the source: which folder may import which, and how often one object reads another's private names."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from helpers import ROOT

# A module imports from its own folder and from earlier rows, never from its own row's other folders or later rows.
LAYERS = [
    {"core"},
    {"kernels"},
    {"sb3"},
    {"policies"},
    {"logs"},
    {"evaluation"},
    {"export"},
    {"learning"},
    {"stac", "tdc", "tdac"},
    {"diagnostics"},
    {"comparison", "fitting"},
    {"search"},
    {"callbacks", "presets"},
    {"__init__"},
    {"cli", "zoo"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def nodes(*folders):
    for path in (path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))):
        yield from ((path.relative_to(ROOT), node) for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports(folder):
    """Also those inside functions and under `TYPE_CHECKING`."""
    for path, node in nodes(folder):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((path, alias.name) for alias in node.names)


def test_imports_run_down_the_layers():
    upward = []
    for path, name in imports("sb3_tdac"):
        package, folder, *_ = [*name.split("."), "__init__"]
        own, other = path.parts[1].removesuffix(".py"), folder if folder in RANK else "__init__"
        if package == "sb3_tdac" and other != own and RANK[other] >= RANK[own]:
            upward.append(f"{path} imports {name}")
    assert upward == []


def test_no_files_import_each_other_in_a_circle():
    graph = {}
    for path, name in (*imports("sb3_tdac"), *imports("envs/tdac_envs")):
        own = ".".join(path.with_suffix("").parts).removeprefix("envs.").removesuffix(".__init__")
        graph.setdefault(own, set()).add(name)
    for own, names in graph.items():  # A name is a module, or a thing in one.
        graph[own] = {name if name in graph else name.rpartition(".")[0] for name in names} & graph.keys() - {own}
        graph[own] -= {one for one in graph[own] if own.startswith(f"{one}.")}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_the_environments_need_neither_torch_nor_sb3():
    heavy = {"torch", "stable_baselines3", "sb3_contrib", "sb3_tdac"}
    assert [(path, name) for path, name in imports("envs/tdac_envs") if name.split(".")[0] in heavy] == []


GUEST = """
import random, sys
import gymnasium as gym, numba, numpy as np, sb3_contrib, torch

def settings():
    draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    numbas = {name: value for name, value in vars(numba.config).items() if name.isupper()}
    return draws, numbas, np.geterr(), torch.get_num_threads(), torch.get_default_dtype(), gym.wrappers.TimeLimit

before = settings()
import sb3_tdac
assert settings() == before
assert not {"rl_zoo3", "matplotlib.pyplot", "onnx", "minari", "distributed"} & sys.modules.keys()

@numba.experimental.jitclass([("total", numba.float64)])
class Sum:
    def __init__(self):
        self.total = 1.5

assert Sum().total == 1.5
"""


def test_importing_leaves_other_libraries_as_they_were():
    done = subprocess.run([sys.executable, "-c", GUEST], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# Reads of another object's private names, in each package. They may only become fewer.
PRIVATE_READS = {"sb3_tdac": 63, "envs/tdac_envs": 8}


@pytest.mark.parametrize("folder", PRIVATE_READS)
def test_objects_seldom_read_each_others_private_names(folder):
    reads = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, node in nodes(folder)
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_(?!_|replace$|fields$|make$|asdict$)\w+", node.attr)
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
    assert len(reads) <= PRIVATE_READS[folder], "\n".join(reads)
