"""ONNX Runtime gives `predict`'s deterministic actions, from raw observations."""

import json
import sys

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from helpers import DOUBLE, ROOT, SMALL, Toy, same_state, state
from sb3_tdac import STAC, TDAC
from sb3_tdac.stac import MlpPolicy
from test_stac_masks import KINDS, Guarded, is_allowed, random_mask
from test_stac_mixed_actions import SPACES, Mixed

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
CASES = {
    "vectors": (spaces.Box(-3, 5, (3,)), spaces.Box(np.float32([-1, 10]), np.float32([2, 10.5]))),
    "matrices": (spaces.Box(1e9, 1e9 + 1, (2, 3), np.float64), spaces.Box(-1, 1, (2, 2), np.float64)),
    "scalars": (spaces.Box(0, 1, ()), spaces.Box(0, 1, ())),
    "whole": (spaces.Box(0, 99, (2,), np.int16), spaces.Box(-3, 20, (2,), np.int32)),
    "discrete": (spaces.Discrete(9, start=-2), spaces.Discrete(3, start=-1)),
    "multi": (spaces.MultiDiscrete([2, 3, 4], start=[1, 0, 5]), spaces.MultiDiscrete([[3, 4], [2, 2]])),
    "binary": (spaces.MultiBinary((2, 3)), spaces.MultiBinary(3)),
    "image": (IMAGE, spaces.Box(-1, 1, (2,))),
    "dict": (
        spaces.Dict(actions=spaces.Box(-1, 1, (2,)), kind=spaces.Discrete(3), camera=IMAGE, on=spaces.MultiBinary(2)),
        spaces.Box(-1, 1, (2,)),
    ),
}


@pytest.fixture
def exported(tmp_path):
    def export(model, opset=None):
        model.export(tmp_path / "policy.onnx", opset)
        onnx.checker.check_model(tmp_path / "policy.onnx")
        return onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    return export


@pytest.fixture
def reloaded(tmp_path):
    def reload(model, **options):
        model.save(tmp_path / "model")
        return STAC.load(tmp_path / "model", **options)

    return reload


def trained(env, policy="MlpPolicy", n_steps=30, **network):
    """The output layer is enlarged, so that actions differ between observations and some lie on the bounds."""
    model = STAC(policy, env, seed=0, policy_kwargs=SMALL | network).learn(n_steps)
    model.policy.actor.layers[-1].weight.data *= 20
    if gate_at := model.policy.parts().head.components(model.action_space)["gate_at"][0]:
        model.policy.actor.layers[-1].weight.data[gate_at] -= model.policy.actor.layers[-1].weight.data[gate_at].mean()
        model.policy.actor.layers[-1].bias.data[gate_at] = 0
    return model


def sample(space, n_rows):
    batches = batch_space(space, n_rows)
    batches.seed(n_rows)
    return batches.sample()


@pytest.mark.parametrize("opset", [None, 13])
@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_observation_and_action(case, opset, exported, reloaded):
    observations, actions = CASES[case]
    policy = {"image": "CnnPolicy", "dict": "MultiInputPolicy"}.get(case, "MlpPolicy")
    model = reloaded(trained(Toy(observations, actions), policy, 4 if policy != "MlpPolicy" else 30))
    session = exported(model, opset)
    for n_rows in 1, 2, 100:
        batch = sample(observations, n_rows)
        (found,) = session.run(None, dict(batch) if case == "dict" else {"observations": batch})
        expected = model.predict(batch, deterministic=True)[0]
        assert (found.shape, found.dtype) == (expected.shape, actions.dtype)
        assert found == pytest.approx(expected, abs=1e-4) and all(np.asarray(row) in actions for row in found)
    assert len(np.unique(found, axis=0)) > 1


@KINDS
def test_a_task_with_masks_needs_them_also_after_a_reload(kind, exported, reloaded):
    model, rng = reloaded(trained(Guarded(kind))), np.random.default_rng(0)
    session, batch = exported(model), sample(model.observation_space, 50)
    masks = np.array([random_mask(kind, rng) for _ in batch])
    (found,) = session.run(None, {"observations": batch, "action_masks": masks})
    assert np.array_equal(found, model.predict(batch, deterministic=True, action_masks=masks)[0])
    assert all(is_allowed(kind, *pair) for pair in zip(found, masks, strict=True))
    with pytest.raises(ValueError, match="action_masks"):
        session.run(None, {"observations": batch})


@pytest.mark.parametrize("opset", [None, 13])
def test_bad_input_gets_an_error_and_no_action(opset, exported):
    space = spaces.Dict(level=spaces.Box(0, 1), kind=spaces.Discrete(3, start=1))
    session = exported(trained(Guarded("multi", observation_space=space), "MultiInputPolicy"), opset)
    good = {"level": np.float32([[0.5], [7]]), "kind": np.array([1, 3]), "action_masks": np.ones((2, 5), bool)}
    assert session.run(None, good)[0].shape == (2, 2)
    for name, value in (
        ("level", np.nan),
        ("level", -np.inf),
        ("kind", 0),
        ("kind", 4),
        ("action_masks", [1, 1, 1, 0, 0]),
    ):
        bad = good[name].copy()
        bad[1] = value
        with pytest.raises(Exception, match="bad input: a NaN"):
            session.run(None, good | {name: bad})


@pytest.mark.parametrize(
    "network",
    [DOUBLE | {"activation_fn": nn.GELU}, {"network": "equation_5", "activation_fn": nn.Tanh, "learn_std": False}],
    ids=["float64", "equation 5"],
)
def test_other_networks(network, exported):
    model = trained("Pendulum-v1", **network)
    batch = sample(model.observation_space, 20)
    found = exported(model).run(None, {"observations": batch})[0]
    assert found == pytest.approx(model.predict(batch, deterministic=True)[0], abs=1e-4)


def test_exporting_changes_no_run_and_the_file_names_the_hold(exported, tmp_path, capfd):
    one, other = (STAC("MlpPolicy", "CartPole-v1", action_repeat=4, seed=0).learn(30) for _ in range(2))
    capfd.readouterr()
    assert exported(one).get_modelmeta().custom_metadata_map["action_repeat"] == "4"
    assert capfd.readouterr() == ("", "")
    assert same_state(*(state(model.learn(30, reset_num_timesteps=False)) for model in (one, other)))
    (file,) = tmp_path.iterdir()
    assert str(ROOT).encode() not in file.read_bytes()


def test_the_statistics_of_vec_normalize_go_into_the_file(exported, reloaded):
    env = VecNormalize(VecFrameStack(make_vec_env("Pendulum-v1"), 2), clip_obs=2)
    model, batch = trained(env), sample(env.observation_space, 20)
    with pytest.raises(ValueError, match=r"env=VecNormalize.load"):
        exported(reloaded(model))
    found = exported(reloaded(model, env=env)).run(None, {"observations": batch})[0]
    assert found == pytest.approx(model.predict(env.normalize_obs(batch), deterministic=True)[0], abs=1e-4)
    with pytest.raises(ValueError, match="outermost"):
        exported(trained(VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1")), 2)))


def test_a_file_that_would_act_otherwise_than_predict_is_not_written(tmp_path):
    class Cautious(MlpPolicy):
        def _predict(self, observation, deterministic=False):
            return torch.clamp(super()._predict(observation, deterministic), -0.01, 0.01)

    (tmp_path / "policy.onnx").write_text("earlier")
    with pytest.raises(ValueError, match="disagrees with predict"):
        trained(gym.make("Pendulum-v1"), Cautious).export(tmp_path / "policy.onnx")
    assert (tmp_path / "policy.onnx").read_text() == "earlier"


@pytest.mark.parametrize("suffix", ["onnx", "c"])
@pytest.mark.parametrize(
    ("space", "seen", "trip"),
    [
        (spaces.Box(100, 300, (2,)), None, 290),
        (spaces.Box(100, 300, (2,)), spaces.Box(100, 120, (2,)), 290),
        (spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(5000, 5020, (2,)), 5030),
    ],
    ids=["untrained", "beyond the training", "no bounds"],
)
def test_an_interlock_in_predict_is_noticed_in_a_plants_units(space, seen, trip, suffix, tmp_path):
    class Interlocked(STAC):
        def predict(self, observation, **options):
            power, kept = super().predict(observation, **options)
            return np.where(observation[..., :1] > trip, 77, power), kept

    env = gym.Wrapper(Toy(seen or space, spaces.Box(0, 100, (1,))))
    env.observation_space = space
    model = Interlocked("MlpPolicy", env, seed=0, policy_kwargs=SMALL).learn(100 if seen else 0)
    with pytest.raises(ValueError, match="disagrees with predict"):
        model.export(tmp_path / f"oven.{suffix}", 13 if suffix == "onnx" else None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 7), (15, 8), (17, 8), (21, 10)])
def test_the_file_has_the_opset_and_the_layout_of_its_day(opset, ir_version, tmp_path):
    trained("Pendulum-v1", activation_fn=nn.GELU).export(tmp_path / "policy.onnx", opset=opset)
    file = onnx.load(tmp_path / "policy.onnx")
    assert ([(one.domain, one.version) for one in file.opset_import], file.ir_version) == ([("", opset)], ir_version)
    assert str(ROOT).encode() not in (tmp_path / "policy.onnx").read_bytes()


@pytest.mark.parametrize(
    ("name", "opset", "message"),
    [("a.onnx", 12, "at least 13"), ("a.onnx", 99, "newest"), ("a.c", 13, "belongs to ONNX"), ("a.h", None, "in .c")],
)
def test_a_wrong_opset_or_ending_is_refused(name, opset, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        STAC("MlpPolicy", Toy()).export(tmp_path / name, opset)


@pytest.mark.parametrize("opset", [None, 13])
def test_any_key_names_an_input(opset, exported):
    keys = ["view", "_view", "input_0", "_input_0", "output_0", "val_0", "Temp °C / 'in'", "batch", "actions"]
    space = spaces.Dict({key: spaces.Box(-1, 1, (1,)) for key in keys})
    model, batch = trained(Toy(space, spaces.Box(-1, 1, (1,))), "MultiInputPolicy"), sample(space, 5)
    (found,) = exported(model, opset).run(None, dict(batch))
    assert found == pytest.approx(model.predict(batch, deterministic=True)[0], abs=1e-4)


@pytest.mark.parametrize(("opset", "k", "hold"), [(None, 1, 1), (13, 3, 2)])
def test_the_history_goes_round_as_one_array_and_takes_an_override(opset, k, hold, exported):
    space = spaces.Dict(level=spaces.Box(-1, 1, (2,)), kind=spaces.Discrete(3, start=1))
    env = Mixed(space, SPACES[0])
    model = STAC("MultiInputPolicy", env, history=k, action_repeat=hold, seed=0, policy_kwargs=SMALL).learn(60)
    model.policy.actor.layers[-1].weight.data *= 20
    session, kept = exported(model, opset), None
    assert session.get_modelmeta().custom_metadata_map["history"] == str(k)
    history = np.zeros((1, session.get_inputs()[-1].shape[1]))
    for step in range(12):
        observation = space.sample()
        expected, kept = model.predict(observation, kept, episode_start=step % 7 == 0, deterministic=True)
        history *= step % 7 > 0
        *found, history = session.run(None, {key: np.array([observation[key]]) for key in space} | {"history": history})
        assert all(one[0] == pytest.approx(other, abs=1e-4) for one, other in zip(found, expected, strict=True))
        if step == 2:
            kept[0][0], history[0, :6] = ([4, 0], 3, -2, [1, 1]), [4, 0, 3, -2, 1, 1]


def test_the_metadata_holds_the_range_that_training_saw(exported):
    env = Toy(spaces.Dict(level=spaces.Box(35, 55, (2,)), kind=spaces.Discrete(3, start=1)))
    models = STAC("MultiInputPolicy", env), trained(env, "MultiInputPolicy", 200)
    untrained, found = (json.loads(exported(m, 13).get_modelmeta().custom_metadata_map["input_ranges"]) for m in models)
    seen = np.array([observation["level"] for observation in env.seen[:200]])
    assert untrained == {"kind": {"low": 1, "high": 3}}
    assert found == untrained | {"level": {"low": seen.min(0).tolist(), "high": seen.max(0).tolist()}}


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="extra 'onnx'"):
        STAC("MlpPolicy", Toy()).export(tmp_path / "policy.onnx")


@pytest.mark.parametrize("algo", [STAC, TDAC])
@pytest.mark.parametrize("actions", [spaces.Box(0, 9, (2,)), spaces.Box(-2, 9, (2,), int), spaces.Discrete(4, start=1)])
def test_a_plain_file_has_only_float32_and_acts_as_predict_does(algo, actions, tmp_path):
    model = algo("MlpPolicy", Toy(action_space=actions), seed=0, backend="torch").learn(10)
    model.policy.actor.layers[-1].weight.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    model.export(path := str(tmp_path / "plain.onnx"), opset=13, plain=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {one.type.tensor_type.elem_type for one in graph.value_info} | {one.data_type for one in graph.initializer}
    assert types <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}  # Shapes are whole numbers.
    seen = np.random.default_rng(0).uniform(-1, 1, (50, 2)).astype(np.float32)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"observations": seen})
    assert np.allclose(found, model.predict(seen, deterministic=True)[0], atol=1e-4) and np.ptp(found) > 0


def test_a_plain_file_holds_no_history(tmp_path):
    with pytest.raises(ValueError, match="Leave out plain"):
        STAC("MlpPolicy", Toy(), history=1).export(tmp_path / "plain.onnx", plain=True)


@pytest.mark.parametrize("algo", [STAC, TDAC])
@pytest.mark.parametrize("actions", [spaces.Box(0, 9, (2,)), spaces.Discrete(4, start=1)])
def test_opencv_runs_a_plain_file(algo, actions, tmp_path):
    cv2 = pytest.importorskip("cv2")
    model = algo("MlpPolicy", Toy(action_space=actions), seed=0, backend="torch").learn(10)
    model.policy.actor.layers[-1].weight.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    model.export(path := str(tmp_path / "plain.onnx"), opset=13, plain=True)
    network = cv2.dnn.readNetFromONNX(path)
    for seen in np.random.default_rng(0).uniform(-1, 1, (20, 1, 2)).astype(np.float32):
        network.setInput(seen)
        assert np.allclose(network.forward(), model.predict(seen, deterministic=True)[0], atol=1e-4)
