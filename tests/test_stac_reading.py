"""Reading a model never changes its run, from any thread, and a policy that the user holds gives one answer."""

import io
import threading

import numpy as np
import pytest

from helpers import Each, same_state, state
from sb3_tdac import STAC
from test_stac_health import plant

POINT = np.float32([0.2, 0.25])


def save_and_load(model, _):
    model.save(file := io.BytesIO())
    assert np.isfinite(STAC.load(file).predict(POINT)[0]).all()


@pytest.mark.parametrize(
    "read",
    [
        lambda model, _: model.predict(POINT, deterministic=True),
        lambda model, _: model.predict(POINT),
        save_and_load,
        pytest.param(lambda model, folder: model.export(folder / "policy.onnx"), marks=pytest.mark.slow),
    ],
    ids=["predict", "sample", "save", "export"],
)
@pytest.mark.parametrize("callback", [None, Each(lambda _: True)], ids=["compiled loop", "python loop"])
def test_another_thread_leaves_the_run_as_it_was(read, callback, tmp_path):
    served, is_done, reads = STAC("MlpPolicy", plant(), seed=0).learn(20_000), threading.Event(), []

    def serve():
        while not is_done.wait(0.002):
            reads.append(read(served, tmp_path))

    thread = threading.Thread(target=serve)
    thread.start()
    while thread.is_alive() and (served.num_timesteps < 26_000 or not reads):
        served.learn(2000, callback, reset_num_timesteps=False)
    assert thread.is_alive()
    is_done.set()
    thread.join()
    assert same_state(state(served), state(STAC("MlpPolicy", plant(), seed=0).learn(served.num_timesteps)))


def test_a_held_policy_is_the_models_and_follows_its_learning():
    env, model = plant(), STAC("MlpPolicy", plant(), seed=0).learn(30_000)
    policy, seen, answers = model.policy, env.reset(seed=0)[0], set()
    for step in range(3000):
        seen, reward, *_ = env.step(model.act(seen))
        model.observe(reward, seen)
        if step % 500 == 0:
            held = policy.predict(POINT, deterministic=True)[0]
            assert model.policy is policy and model.predict(POINT, deterministic=True)[0] == held
            answers.add(held.item())
    assert len(answers) == 3


def test_the_rate_in_use_can_be_read():
    automatic, scheduled = (
        STAC("MlpPolicy", plant(), rate, seed=0) for rate in ("auto", lambda left: 1e-4 * (1 + left))
    )
    assert automatic.learn(160_000).current_learning_rate == pytest.approx(1.5e-4)
    assert scheduled.learn(10).current_learning_rate == pytest.approx(1e-4)
