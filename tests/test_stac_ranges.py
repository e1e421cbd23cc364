"""`act` says when a reading is far outside what training saw, and is silent otherwise."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from helpers import ROOT, SMALL, Toy
from sb3_tdac import STAC, Transitions
from test_own_loop import build, drive, reload

pytestmark = pytest.mark.filterwarnings("error")

OVEN = spaces.Box(35, 55, (2,))


def told(model, readings):
    """The warnings of a loop over these readings, by the place of the reading."""
    found = {}
    for index, (reading, following) in enumerate(zip(readings, [*readings[1:], readings[-1]], strict=True)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.act(reading)
        for warning in caught:
            if getattr(warning.message, "kind", "") == "range":
                found[index] = str(warning.message)
        model.observe(0.0, following)
    return found


def imitated(wild=None):
    seen = np.random.default_rng(0).uniform(35, 55, (101, 2)).astype(np.float32)
    seen[0, 0] = wild or seen[0, 0]
    flags = np.zeros(100, bool)
    columns = {"observations": seen[:-1], "next_observations": seen[1:], "terminations": flags, "truncations": flags}
    log = Transitions(**columns, actions=(seen[:-1, 1] > 45).astype(int), rewards=flags * 1.0)
    return build(Toy(OVEN)).imitate(log)


def narrowed():
    model = STAC("MlpPolicy", Toy(spaces.Box(-500, 500, (2,))), seed=0).learn(100)
    model.describe_task(np.random.default_rng(0).uniform(35, 55, (100, 2)), {})
    return model


SOURCES = {
    "a log in place of a wider simulator": narrowed,
    "learn": lambda: STAC("MlpPolicy", Toy(OVEN), seed=0, normalize_observations=False).learn(1000),
    "history": lambda: STAC("MlpPolicy", Toy(OVEN), seed=0, history=2, action_repeat=2).learn(2000),
    "observe": lambda: drive(build(Toy(OVEN)), Toy(OVEN), 1000),
    "imitate": imitated,
    "a log with a wild first row": lambda: imitated(wild=1e6),
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_excursion_is_told_once_and_a_wild_reading_hides_no_later_one(source):
    usual = [[45, 45]] * 3
    readings = [*usual, [60, 30], *usual, [1e9, 45], *usual, *[[120, 45]] * 4, *usual, [45, -20]]
    found = told(reload(SOURCES[source]()), readings)
    assert list(found) == [7, 11, 18]
    assert "observation[0] is 120, far outside" in found[11] and "observation[1] is -20" in found[18]


def test_the_compiled_loop_keeps_the_range_too():
    model = STAC("MlpPolicy", "tdac/Pendulum-v0", seed=0).learn(3000)
    assert model.active_loop == "compiled"
    assert list(told(model, [[1, 0, 8], [1, 0, 40]])) == [1]


def test_a_part_of_a_dict_is_named_and_a_constant_one_may_not_move():
    space = spaces.Dict(kind=spaces.Discrete(3), level=spaces.Box(0, 1, (2, 2)), target=spaces.Box(5, 5, ()))
    model = STAC("MultiInputPolicy", Toy(space), seed=0, policy_kwargs=SMALL).learn(1000)
    usual = space.sample()
    found = told(model, [usual | {"level": [[0, 0], [9, 0]]}, usual | {"target": 6}])
    assert "observation['level'][1, 0] is 9" in found[0] and "observation['target'] is 6" in found[1]


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "tdac/CrissCross-v0"])
def test_ordinary_wandering_from_an_untrained_start_is_not_told(name):
    env = gym.make(name)
    env.action_masks = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else lambda: None
    assert drive(build(env), env, 3000).num_timesteps == 3000


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_earlier_releases_model_has_no_range_to_be_outside(release):
    model = STAC.load(ROOT / "tests" / "fixtures" / release / "models" / "STAC.zip")
    assert told(model, [np.full(model.observation_space.shape, 1e4)]) == {}
