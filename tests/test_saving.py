import base64
import io
import json
import random
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

import sb3_tdac
from helpers import SKEWED, SMALL, UNIFORM, Each, Toy, garnet, same_state, state, weights
from sb3_tdac import GTD2, STAC, TD, TDC, TDRC, ByUpdate, FixedPolicy, Transitions
from sb3_tdac.comparison.runner import read_run
from sb3_tdac.sb3 import saving

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=[STAC, TDC, TDRC])
def algo(request):
    return request.param


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(members["data"])
    change(data)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, "data": json.dumps(data)}.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_n_steps_and_n_more_are_2n_steps(algo, backend, through_a_file, tmp_path):
    def build():
        options = {"projection_radius": 0.05, "step_rule": "rms", "seed": 0, "backend": backend, "policy_kwargs": SMALL}
        own = {} if algo is STAC else {"action_values": True}
        return algo("MlpPolicy", gym.make("Pendulum-v1", max_episode_steps=13), 1e-3, **options, **own)

    model = build().learn(20)
    if through_a_file:
        model.save(tmp_path / "model")
        model = algo.load(tmp_path / "model", model.env, force_reset=False)
    assert same_state(state(model.learn(20, reset_num_timesteps=False)), state(build().learn(40)))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_saving_or_rebinding_in_mid_run_shifts_no_draw(n_envs, tmp_path):
    def run(event):
        def act(callback):
            if callback.n_calls == 7:
                event(callback.model)

        model = STAC("MlpPolicy", make_vec_env("Pendulum-v1", n_envs), seed=0).learn(300 * n_envs, Each(act))
        return weights(model)

    plain = run(lambda _: None)
    assert np.array_equal(run(lambda model: model.save(tmp_path / "model")), plain)
    assert np.array_equal(run(lambda model: model.policy.load_from_vector(weights(model))), plain)
    assert not np.array_equal(run(lambda model: model.set_random_seed(1)), plain)

    saved, stream = STAC.load(tmp_path / "model"), STAC("MlpPolicy", "Pendulum-v1", seed=0)._streams["acting"]
    assert saved._streams["acting"].random() == stream.random(7 * n_envs + 1)[-1]


@pytest.mark.parametrize("sampling", ["iid", "sequential"])
def test_a_checkpoint_from_the_middle_of_a_log_resumes_exactly(sampling, tmp_path):
    log = Transitions.from_mdp(garnet().unwrapped.mdp, UNIFORM, 40, seed=0)
    model = TDRC("MlpPolicy", None, 0.01, target_policy=SKEWED, seed=0, policy_kwargs=SMALL)
    model.learn_from(log, 90, sampling, Each(lambda c: c.n_calls != 33 or model.save(tmp_path / "model")))
    resumed = TDRC.load(tmp_path / "model").learn_from(log, 57, sampling, reset_num_timesteps=False)
    assert same_state(state(resumed), state(model))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.sampled_from([STAC, TD, TDC, GTD2, TDRC]),
    st.lists(st.integers(2, 9), max_size=2),
    st.integers(0, 20),
    st.booleans(),
)
def test_save_then_load_on_the_other_backend_is_the_identity(algo, net_arch, steps, double):
    network = {"net_arch": net_arch, "dtype": torch.float64 if double else torch.float32}
    model, file = algo("MlpPolicy", Toy(ends=5), policy_kwargs=network, seed=steps).learn(steps), io.BytesIO()
    model.save(file)
    loaded, observations = algo.load(file, backend="torch"), np.zeros((30, 2))
    assert same_state(state(loaded), state(model)) and loaded.active_backend == "torch"
    assert (loaded.predict(observations)[0] == model.predict(observations)[0]).all()


def test_schedules_are_saved_and_the_update_count_survives_a_reset(algo, tmp_path):
    algo("MlpPolicy", Toy(), lambda left: np.float64(1e-4) * left).learn(5).save(tmp_path / "model")
    assert algo.load(tmp_path / "model", Toy()).learn(2).learning_rate(0.5) == 5e-5
    counts = []
    algo.load(tmp_path / "model", Toy(), learning_rate=ByUpdate(lambda n: counts.append(n) or 0.0)).learn(2)
    assert min(counts) == 5


def test_load_takes_another_number_of_environments_and_reseeds_nothing(algo, tmp_path):
    first = Toy()
    algo("MlpPolicy", first, seed=0).learn(3).save(tmp_path / "model")

    def draws():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, second = draws(), Toy()
    algo.load(tmp_path / "model", second).learn(3)
    assert draws() == before and (first.seen[0] != second.seen[0]).all()
    assert algo.load(tmp_path / "model", make_vec_env(Toy, 3)).learn(6).num_timesteps == 6


def test_values_come_from_a_model_loaded_without_an_environment(tmp_path):
    model = TDRC("MlpPolicy", garnet(), action_values=True, target_policy=SKEWED).learn(200)
    model.save(tmp_path / "model", include=["rows"])
    loaded, features = TDRC.load(tmp_path / "model"), garnet().unwrapped.mdp.features
    assert loaded.predict_values(features[0]).shape == (1,)
    assert loaded.predict_values(features) == pytest.approx(model.predict_values(features))
    assert loaded.estimate(features) == model.estimate(features)


def test_a_default_save_names_no_private_module_and_holds_no_function(algo, tmp_path):
    own = {} if algo is STAC else {"target_policy": FixedPolicy(STAC("MlpPolicy", Toy()), epsilon=0.1)}
    algo("MlpPolicy", Toy(), **own).learn(3).save(tmp_path / "model")
    data = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    pickles = [
        base64.b64decode(entry[":serialized:"])
        for entry in data.values()
        if isinstance(entry, dict) and ":serialized:" in entry
    ]
    assert pickles and not any(b"sb3_tdac." in content or b"_make_function" in content for content in pickles)


def test_a_failed_save_leaves_the_earlier_file(algo, tmp_path, monkeypatch):
    model = algo("MlpPolicy", Toy())
    model.save(tmp_path / "model")
    before = weights(model)

    def full_disk(file, *_):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(saving, "save_to_zip_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.learn(3).save(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model.zip"]
    assert (weights(algo.load(tmp_path / "model")) == before).all()


def test_files_that_cannot_be_loaded_say_why(tmp_path):
    path = tmp_path / "model.zip"
    TDC("MlpPolicy", Toy()).save(path)
    with pytest.raises(ValueError, match=r"holds a TDC model.*TDC\.load"):
        GTD2.load(path)
    with pytest.raises(TypeError, match="'lerning_rate'"):
        TDC.load(path, lerning_rate=1)
    rewritten(path, lambda data: data.pop("target_policy"))
    with pytest.raises(ValueError, match="target_policy could not be restored"):
        TDC.load(path)
    rewritten(path, lambda data: data["sb3_tdac"].update(format_version=99))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        TDC.load(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match="cut off"):
        TDC.load(path)
    A2C("MlpPolicy", Toy()).save(path)
    with pytest.raises(ValueError, match="another algorithm"):
        STAC.load(path)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/models/*.zip")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
def test_models_of_every_released_format_load_and_go_on(path):
    folder = path.parents[1]
    expected, log = json.loads((folder / "expected.json").read_text())[path.stem], Transitions.load(folder / "log.npz")
    model = getattr(sb3_tdac, path.stem).load(path, garnet(), seed=1)
    assert model.predict(log.observations, deterministic=True)[0].tolist() == expected["actions"]
    before, theirs = weights(model), np.array(expected["weights_after_50_more"])
    if path.stem == "TDAC":  # It waits for its buffer to refill.
        assert 0 < np.abs(weights(model.learn(300)) - before).max() < 1
    elif path.stem == "STAC":  # Its rules of thumb may improve, so it need only move about as far as it did.
        assert 0.2 < np.linalg.norm(weights(model.learn(50)) - before) / np.linalg.norm(theirs - before) < 5
    else:
        assert weights(model.learn(50)) == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/replay_buffer.pkl")), ids=lambda path: path.parent.name)
def test_a_released_replay_buffer_opens_whole(path):
    model = sb3_tdac.TDAC.load(path.parent / "models" / "TDAC.zip", garnet())
    model.load_replay_buffer(path)
    before = weights(model)
    assert model.replay_buffer.size() >= 299
    assert not np.array_equal(weights(model.learn(10, reset_num_timesteps=False)), before)


@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda folder: folder.name)
def test_logs_values_and_runs_of_every_released_format_load(folder):
    expected, log = json.loads((folder / "expected.json").read_text()), Transitions.load(folder / "log.npz")
    assert {name: getattr(log, name).tolist() for name in expected["log"]} == expected["log"]
    for name in ("TDC", "TDRC", "GTD2", "TD"):
        estimate = getattr(sb3_tdac, name).load(folder / "models" / name).estimate(log.observations)
        value, low, high = expected[name]["estimate"]
        assert estimate.value == pytest.approx(value, rel=1e-3)
        if folder.name == "0.1.0":  # It saved no rows.
            assert "learn_from(log, 0)" in estimate.warnings[0]
            continue
        assert estimate.interval == pytest.approx((low, high), abs=0.1 * (high - low))  # It is worked out anew.
    assert read_run(folder / "run.zip").data["score"] == expected["run_score"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/every_option.zip")), ids=lambda path: path.parent.name)
def test_a_released_model_with_a_goal_a_history_and_a_gate_acts_as_it_did_and_goes_on(path):
    model, state = STAC.load(path), None
    assert (model.per, model.limits, model.history) == ("hours", {"short": 1}, 2)
    expected = json.loads((path.parent / "expected.json").read_text())["every_option"]
    for stock, wanted in zip(range(30, -1, -5), expected, strict=True):
        action, state = model.predict([stock], state, deterministic=True)
        assert list(action) == wanted
    model.act([10])
    model.observe(-3.0, [5], info={"hours": 1, "short": 0})
    assert model.num_timesteps == 400_001
