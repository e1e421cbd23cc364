"""The C file, compiled, gives `predict`'s deterministic actions."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from helpers import DOUBLE, ROOT, SMALL, Toy
from sb3_tdac import STAC, TDAC
from test_export import CASES, IMAGE
from test_own_loop import reload
from test_stac_masks import KINDS, Guarded, is_allowed, random_mask
from test_stac_mixed_actions import SPACES, Mixed

pytestmark = [
    pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler"),
    pytest.mark.filterwarnings("error", "ignore:::gymnasium"),
]

STRICT = ["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
OK, OUTSIDE, BAD_INPUT = 0, 1, -1
READINGS = spaces.Dict(level=spaces.Box(-1, 1, (2,)), kind=spaces.Discrete(3, start=1), on=spaces.MultiBinary(2))
TASKS = {name: (Toy, *pair) for name, pair in CASES.items() if name != "dict"}
TASKS |= {"dict": (Mixed, READINGS, SPACES[1]), "tuple": (Mixed, spaces.Box(0, 1, (2,), np.int8), SPACES[0])}


def flat(value, space):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space) if isinstance(space, spaces.Dict) else range(len(space))
        return np.concatenate([flat(value[key], space[key]) for key in keys])
    return np.array(value, np.float64).ravel()


def pointer(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


class Compiled:
    def __init__(self, model, folder, optimise="-O0"):
        model.export(source := folder / "oven.c")
        subprocess.run([*STRICT, optimise, "-shared", "-fPIC", source, "-o", folder / "oven.so", "-lm"], check=True)
        self.code, self.model, self.text = ctypes.CDLL(folder / "oven.so"), model, source.read_text()
        self.state = np.full(ctypes.c_ulong.in_dll(self.code, "oven_state_size").value, 0xFF, np.uint8)
        self.reset()

    def reset(self):
        self.code.oven_reset(pointer(self.state))

    def step(self, observation, mask=None):
        readings, mask = flat(observation, self.model.observation_space), mask if mask is None else np.uint8(mask)
        action = flat(self.model.action_space.sample(), self.model.action_space) * np.nan
        self.status = self.code.oven_step(pointer(self.state), pointer(readings), pointer(mask), pointer(action))
        return action

    def applied(self, action):
        done = flat(action, self.model.action_space)
        return self.code.oven_applied(pointer(self.state), pointer(done))

    def ranges(self, size):
        return [list((ctypes.c_double * size).in_dll(self.code, f"oven_{end}")) for end in ("low", "high")]


def trained(env, n_steps=60, network=None, **settings):
    """The output layer is enlarged, so that actions differ between observations and some lie on the bounds."""
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    model = STAC(policy, env, seed=0, policy_kwargs={"net_arch": [8, 6]} | (network or {}), **settings).learn(n_steps)
    model.policy.actor.layers[-1].weight.data *= 20
    if gate_at := model.policy.parts().head.components(model.action_space)["gate_at"][0]:
        model.policy.actor.layers[-1].weight.data[gate_at] -= model.policy.actor.layers[-1].weight.data[gate_at].mean()
        model.policy.actor.layers[-1].bias.data[gate_at] = 0
    return model


def assert_agree(file, space, masks=lambda: None, seen=lambda observation: observation):
    """Over three episodes, in which every fifth action is overridden."""
    model, kept, actions = file.model, None, []
    space.seed(1)
    for step in range(60):
        observation, mask = space.sample(), masks()
        if step % 23 == 0:
            file.reset()
        expected, kept = model.predict(seen(observation), kept, [step % 23 == 0], True, action_masks=mask)
        actions.append(file.step(observation, mask))
        assert actions[-1] == pytest.approx(flat(expected, model.action_space), 1e-5, 1e-4) and file.status >= 0
        if step % 5 == 0:
            done = model.action_space.sample()
            assert file.applied(done) == OK
            if model.history:
                kept[0][0] = done
    assert len(np.unique(actions, axis=0)) > 1


@pytest.mark.parametrize(
    ("task", "history", "hold"),
    [
        *((task, 0, 1) for task in TASKS),
        *((task, 2, 1) for task in TASKS if task != "image"),
        ("vectors", 0, 3),
        ("dict", 1, 2),
        ("discrete", 4, 3),
    ],
)
def test_every_kind_of_observation_and_action(task, history, hold, tmp_path):
    kind, *both = TASKS[task]
    model = reload(trained(kind(*both), history=history, action_repeat=hold))
    assert_agree(Compiled(model, tmp_path, "-O2" if task == "dict" else "-O0"), both[0])


@pytest.mark.parametrize(
    "actions",
    [spaces.Box(np.float32([-2, 0, 3]), np.float32([5, 900, 4])), spaces.Box(0, 50, (2,), np.int64), SPACES[1]],
)
def test_tdacs_amounts_on_their_logarithmic_scale(actions, tmp_path):
    env = Toy(action_space=actions) if isinstance(actions, spaces.Box) else Mixed(spaces.Box(-1, 1, (2,)), actions)
    model = TDAC("MlpPolicy", env, seed=0, history=1, backend="torch").learn(30)
    model.policy.actor.layers[-1].weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    assert_agree(Compiled(model, tmp_path), model.observation_space)
    model.export(tmp_path / "amounts.onnx", 13)  # It holds the file to predict.


@KINDS
def test_masks(kind, tmp_path):
    file, rng = Compiled(reload(trained(Guarded(kind), history=1)), tmp_path), np.random.default_rng(0)
    assert_agree(file, file.model.observation_space, lambda: random_mask(kind, rng))
    for _ in range(10):
        mask = random_mask(kind, rng)
        assert is_allowed(kind, file.step([np.nan, 0], mask).astype(int), mask)
    for bad in None, mask * False:
        assert np.isfinite(file.step([0, 0], bad)).all() and file.status == BAD_INPUT


def test_a_gate_that_is_open_half_of_the_time(tmp_path):
    model, rng = trained(Guarded("multi"), network={"gate": True}, history=1), np.random.default_rng(0)
    logits = model.policy.get_distribution(rng.uniform(-1, 1, (99, 9))).logit
    model.policy.actor.layers[-1].bias.data[-1] -= logits.median().item()
    assert_agree(Compiled(model, tmp_path), model.observation_space, lambda: random_mask("multi", rng))
    for opset in 13, None:  # Each holds the file to predict.
        model.export(tmp_path / "gate.onnx", opset)


def test_a_held_action_is_given_up_once_a_mask_forbids_it(tmp_path):
    file = Compiled(trained(Toy(), action_repeat=5), tmp_path)
    held = int(file.step([0, 0])[0])
    assert file.step([0, 0], np.arange(2) != held) == 1 - held


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        *(({"activation_fn": kind}, {}) for kind in (nn.ReLU, nn.Sigmoid, nn.ELU, nn.SiLU)),
        (DOUBLE | {"activation_fn": nn.GELU}, {}),
        ({"network": "equation_5", "activation_fn": nn.Tanh, "learn_std": False}, {}),
        ({"net_arch": [], "layer_norm": False}, {"normalize_observations": False}),
    ],
)
def test_other_networks(network, settings, tmp_path):
    model = trained(Toy(action_space=spaces.Box(-9, 9, (2,))), network=network, backend="torch", n_steps=20, **settings)
    assert_agree(Compiled(model, tmp_path), model.observation_space)


def test_vec_normalize_and_frozen_weights(tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1"), clip_obs=2)
    model = trained(env, history=1)
    model.policy.actor.requires_grad_(False)
    assert_agree(Compiled(model, tmp_path), env.observation_space, seen=env.normalize_obs)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_earlier_releases_model_has_no_ranges(release, tmp_path):
    file = Compiled(STAC.load(ROOT / "tests" / "fixtures" / release / "models" / "STAC.zip"), tmp_path)
    far = np.full(file.model.observation_space.shape, 1e4, np.float32)
    assert file.step(far) == file.model.predict(far, deterministic=True)[0]
    assert file.status == OK and "has not recorded the range" in file.text


def test_a_reading_far_outside_the_training_is_reported(tmp_path):
    env = Toy(spaces.Box(np.float32([35, 45.3]), np.float32([55, 45.3])))
    file = Compiled(trained(env, 1000), tmp_path)
    assert file.ranges(2) == [np.min(env.seen[:1000], 0).tolist(), np.max(env.seen[:1000], 0).tolist()]
    for reading, status in ([45, 45.3], OK), ([70, 45.3], OK), ([80, 45.3], OUTSIDE), ([45, 45], OUTSIDE):
        assert file.step(reading) == file.model.predict(np.float32(reading), deterministic=True)[0]
        assert file.status == status


def test_bad_input_repeats_the_last_action_and_leaves_no_trace(tmp_path):
    file = Compiled(trained(Toy(READINGS, spaces.Box(2, 9, (1,))), history=2), tmp_path)
    good = {"level": np.float32([0.5, -0.5]), "kind": 3, "on": [0, 1]}
    assert file.step(good | {"level": [np.nan, 0]}) == 2
    first = file.step(good)
    for bad in {"level": [0, -np.inf]}, {"level": [1e300, 0]}, {"kind": 0}, {"kind": 1.5}, {"kind": 4}, {"on": [2, 0]}:
        assert file.applied([7]) == OK and file.applied([np.nan]) == BAD_INPUT
        assert [file.step(good | bad), file.step(good | bad), file.status] == [7, 7, BAD_INPUT]
        assert file.step(good) == first and file.status == OK


@pytest.mark.parametrize(
    ("env", "network", "message"),
    [(Toy(IMAGE), {}, "NatureCNN"), (Toy(), {"activation_fn": nn.Softplus}, "Softplus")],
)
def test_other_layers_are_refused(env, network, message, tmp_path):
    model = STAC("MlpPolicy" if network else "CnnPolicy", env, policy_kwargs=SMALL | network, backend="torch")
    with pytest.raises(ValueError, match=f"{message}.*Export to ONNX"):
        model.export(tmp_path / "oven.c")
    assert not list(tmp_path.iterdir())


def test_several_fit_in_one_program_whatever_their_names_and_keys(tmp_path):
    keys = ["*/ oops /*", "line\nbreak\\", "why??/", "°C $p ${P}", '"']
    space = spaces.Dict({key: spaces.Box(-1, 1, (1,)) for key in keys})
    stems, includes, calls, apart, expected = ["oven", "2nd ??- $p *", "炉", "窯"], [], [], [], []
    for index, stem in enumerate(stems):
        model = trained(Toy(space, spaces.Box(-1, 1, (1,))), 20 + index, history=index)
        model.export(source := tmp_path / f"{stem}.c")
        expected += [*model.predict({key: np.float32([0]) for key in keys}, deterministic=True)[0]]
        name, source = re.search(r"(\w+)_reset", source.read_text())[1], source.rename(tmp_path / f"{index}.c")
        apart += [source] * (index > 1)
        includes += [f"#define {name.upper()}_DECLARATIONS_ONLY"] * (index > 1) + [f'#include "{source.name}"']
        calls += [f'{{ static {name}_state s; {name}_step(&s, seen, 0, &action); printf("%f ", action); }}']
    program = ["#include <stdio.h>", *includes, "int main(void) {", "double seen[5] = {0}, action;", *calls, "}\n"]
    (tmp_path / "main.c").write_text("\n".join(program))
    subprocess.run([*STRICT, tmp_path / "main.c", *apart, "-o", tmp_path / "main", "-lm"], check=True)
    printed = subprocess.run([tmp_path / "main"], check=True, capture_output=True, text=True).stdout
    assert list(map(float, printed.split())) == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(not shutil.which("avr-gcc"), reason="no compiler for AVR")
@pytest.mark.parametrize("compiler", [["avr-gcc", "-std=c99"], ["avr-g++", "-x", "c++"]], ids=["C", "Arduino's C++"])
def test_it_links_for_an_arduino_mega_with_its_weights_in_flash(compiler, tmp_path):
    """The weights take 17 kB, and the board has 8 kB of RAM."""
    STAC("MlpPolicy", Toy(), history=2, policy_kwargs={"net_arch": [64, 64]}).export(tmp_path / "oven.c")
    (tmp_path / "main.c").write_text(
        '#include "oven.c"\n'
        "oven_state state; double seen[OVEN_N_OBSERVATIONS], action[OVEN_N_ACTIONS];\n"
        "int main(void) { return oven_step(&state, seen, 0, action); }\n"
    )
    subprocess.run([*compiler, "-mmcu=atmega2560", "-Os", "-Werror", "main.c", "-lm"], cwd=tmp_path, check=True)
    sizes = subprocess.check_output(["avr-size", "a.out"], cwd=tmp_path).splitlines()[1].split()
    assert int(sizes[0]) > 17_000 and int(sizes[1]) + int(sizes[2]) < 2000
