"""Whatever an environment returns is understood rightly, or refused with nothing learnt. CI adds bounds checks."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from helpers import Each, Toy, same_state, state, weights
from sb3_tdac import STAC, TDRC, Transitions, evaluate_average_reward

FAULT, N = 3, 5  # the spoilt step, and the steps of a run
SPACES = [
    spaces.Box(-1, 1, (3,)),
    spaces.Box(-1, 1, (2, 2), np.float64),
    spaces.Box(0, 9, (2,), np.int16),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 3], start=[1, 0]),
    spaces.MultiBinary(2),
]
LEARNERS = st.sampled_from([STAC, TDRC])
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NUMBERS = st.integers(-2, 3) | st.sampled_from([0.5, 1.0, True, np.nan, np.inf, -np.inf, 1e39, 1e200, 2**63, 10**400])
ODD = st.sampled_from([None, "1", b"1", 1j, {}, {"x": 1}, (), [[1], [1, 2]], [None], object(), np.datetime64(1, "s")])
DTYPES = st.sampled_from(["f2", "f4", ">f4", "f8", "g", "i1", "i8", "u8", "?", "c8", "U1"])


def nested(shape, leaves):
    return st.lists(nested(shape[1:], leaves), min_size=shape[0], max_size=shape[0]) if shape else leaves


def anything(shape):
    """Values of this shape and of others, most of them nearly right."""
    shapes = st.just(shape) | st.sampled_from([(1, *shape), (*shape, 2), shape[1:], shape[::-1], (0,), (500,)])
    small = shapes.flatmap(lambda shape: arrays.arrays("i8", shape, elements=st.integers(0, 1)))
    return st.one_of(
        st.builds(np.ndarray.astype, small, DTYPES),
        st.builds(lambda array: np.asfortranarray(array).astype(object), small),
        arrays.arrays(DTYPES, shapes),
        nested(shape, NUMBERS),
        nested(shape, NUMBERS | ODD),
        NUMBERS,
        ODD,
    )


def meaning(value, space):
    """The element that a value stands for, number by number. It fails if there is none."""
    numbers = np.array(value, object).ravel().tolist()
    assert all(isinstance(number, int | float | np.number | np.bool_) and number.imag == 0 for number in numbers)
    element = np.array([float(number) for number in numbers]).reshape(space.shape).astype(space.dtype)
    assert np.isfinite(element).all()
    if space.dtype.kind != "f":
        assert element.ravel().tolist() == numbers
    assert isinstance(space, spaces.Box) or space.contains(element)
    return element


class Spoilt(gym.Wrapper):
    """At one step it replaces one of the five results, or the mask."""

    def __init__(self, space, field, value, ends=None):
        super().__init__(Toy(copy.deepcopy(space), reward=lambda step, _: step % 2, ends=ends))
        self.field, self.value = field, value
        if field == "mask":
            self.action_masks = lambda: value if self.env.steps == FAULT - 1 else [True, True]

    def step(self, action):
        result = self.env.step(action)
        return tuple(self.value if (self.env.steps, i) == (FAULT, self.field) else x for i, x in enumerate(result))


class SpoiltVector(VecEnvWrapper):
    def __init__(self, space, field, value):
        super().__init__(make_vec_env(lambda: Toy(copy.deepcopy(space), ends=FAULT if field == "last" else None), 2))
        self.field, self.value, self.steps = field, value, 0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        result, self.steps = list(self.venv.step_wait()), self.steps + 1
        if self.steps == FAULT and self.field == "last":
            result[3][1]["terminal_observation"] = self.value
        elif self.steps == FAULT:
            result[self.field] = self.value
        return tuple(result)


def learnt(algo, env):
    """The weights after the run, or None if the spoilt step was refused as it should be."""
    model, kept = algo("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [3]}), []
    try:
        return weights(model.learn(N * model.n_envs, Each(lambda _: kept.append(state(model)))))
    except ValueError as error:
        assert f"At step {FAULT * model.n_envs} the environment returned" in str(error)
        assert len(kept) == FAULT - 1 and same_state(state(model), kept[-1])
        return None


def check(algo, build, value, space):
    """A value is taken only if it has a meaning, and then the run is the one that its meaning gives."""
    if (result := learnt(algo, build(value))) is not None:
        assert result == pytest.approx(learnt(algo, build(meaning(value, space))), abs=1e-4)
    elif isinstance(value, np.ndarray) and (value.shape, value.dtype) == (space.shape, space.dtype):
        assert value not in space


def batched(space):
    """Gymnasium's own batch of categories is a Box, which `meaning` would let values leave."""
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete([space.nvec] * 2, start=[space.start] * 2)
    return spaces.MultiBinary((2, 2)) if isinstance(space, spaces.MultiBinary) else batch_space(space, 2)


CASES = st.sampled_from(SPACES).flatmap(lambda space: st.tuples(st.just(space), anything(space.shape)))
REWARD, FLAG = spaces.Box(-9, 9, ()), spaces.Discrete(2)


@seeded
@given(LEARNERS, CASES, st.sampled_from([None, FAULT]))
@example(STAC, (SPACES[0], 0.5), None)
@example(STAC, (SPACES[0], np.zeros(12, np.float32)), None)
@example(TDRC, (SPACES[3], -2), None)
@example(STAC, (SPACES[4], np.array([3, 0])), FAULT)
def test_an_observation(algo, case, ends):
    space, value = case
    check(algo, lambda value: Spoilt(space, 0, value, ends), value, space)


@seeded
@given(LEARNERS, st.sampled_from(SPACES), st.data())
def test_a_vectors_observations(algo, space, data):
    if data.draw(st.booleans()):
        check(algo, lambda value: SpoiltVector(space, "last", value), data.draw(anything(space.shape)), space)
    else:
        check(algo, lambda value: SpoiltVector(space, 0, value), data.draw(anything((2, *space.shape))), batched(space))


@pytest.mark.parametrize(("space", "value"), [(SPACES[2], [0, 0.5]), (SPACES[0], [0, 1e39, 0])])
def test_an_episodes_last_observation_is_not_rounded_to_fit_its_vector(space, value):
    assert learnt(STAC, SpoiltVector(space, "last", value)) is None


@seeded
@given(LEARNERS, st.sampled_from([1, 2, 3]), anything(()))
@example(STAC, 1, None)
def test_a_reward_or_a_flag(algo, field, value):
    check(algo, lambda value: Spoilt(SPACES[0], field, value), value, REWARD if field == 1 else FLAG)


@seeded
@given(st.sampled_from([1, 2]), anything((2,)))
def test_a_vectors_rewards_or_flags(field, value):
    space = spaces.Box(-9, 9, (2,)) if field == 1 else spaces.MultiBinary(2)
    check(STAC, lambda value: SpoiltVector(SPACES[0], field, value), value, space)


@seeded
@given(anything((2,)))
@example(np.array(0))
def test_a_mask(value):
    env = Spoilt(SPACES[0], "mask", value)
    if learnt(STAC, env) is not None:
        assert meaning(value, spaces.MultiBinary(2))[env.env.actions[FAULT - 1]]


@seeded
@given(CASES)
def test_a_log_holds_what_was_meant(case):
    space, value = case
    try:
        log = Transitions.collect(Spoilt(space, 0, value), None, N)
    except ValueError as error:
        assert f"At step {FAULT}" in str(error)
    else:
        assert np.array_equal(log.observations[FAULT], meaning(value, space))


@pytest.mark.parametrize("value", [None, {}, {"x": np.zeros(3)}, {"x": np.zeros(3), "kind": 2}, np.zeros(4)], ids=str)
def test_a_dict_needs_all_its_parts(value):
    model = STAC("MultiInputPolicy", Spoilt(spaces.Dict(x=SPACES[0], kind=SPACES[3]), 0, value))
    with pytest.raises(ValueError, match=f"At step {FAULT} .* an observation"):
        model.learn(N)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (0, np.zeros(6), r"an observation of shape \(6,\).*needs \(3,\).*Make observation_space describe"),
        (1, None, "a reward with the value None.*Return the reward as one number"),
        (2, 0.5, "a terminated flag with the value 0.5.*Return True or False"),
        (4, None, "the info None.*Return a dict"),
    ],
)
def test_every_user_of_an_environment_names_the_step_the_field_and_the_fix(field, value, message):
    for job in (
        lambda env: STAC("MlpPolicy", env).learn(N),
        lambda env: TDRC("MlpPolicy", env).learn(N),
        lambda env: Transitions.collect(env, None, N),
        lambda env: evaluate_average_reward(lambda _: 0, env, N),
    ):
        with pytest.raises(ValueError, match=f"At step {FAULT} .*{message}"):
            job(Spoilt(SPACES[0], field, value))


class Conveyor(VecEnv):
    """Hand-written, with no more than A2C needs. It writes every step into the same arrays."""

    def __init__(self, flags=bool, ending=()):
        self.place, self.pay, self.done = np.zeros((3, 1), np.float32), np.zeros(3), np.zeros(3, flags)
        self.ending = dict(ending)
        super().__init__(3, spaces.Box(0, 9, (1,)), spaces.Discrete(2))

    def reset(self):
        self.place[:, 0] = 0, 1, 2
        return self.place

    def step_wait(self):
        self.pay[:], self.done[:] = self.place[:, 0], self.place[:, 0] == 3
        self.place[:] = (self.place + 1) % 4
        return self.place, self.pay, self.done, [dict(self.ending) if done else {} for done in self.done]

    def get_attr(self, name, indices=None):
        if name != "render_mode":
            raise NotImplementedError
        return [None] * 3

    step_async = close = set_attr = env_method = env_is_wrapped = lambda *_: None


@pytest.mark.parametrize("flags", [bool, np.float32, np.uint8])
def test_a_hand_written_vector_that_reuses_its_arrays(flags):
    log = Transitions.collect(Conveyor(flags), None, 12)
    assert log.observations[:, 0].tolist() == log.rewards.tolist() == [0, 1, 2, 3, 1, 2, 3, 0, 2, 3, 0, 1]
    assert np.array_equal(log.terminations, log.rewards == 3)
    model = STAC("MlpPolicy", Conveyor(flags), reset_delay=0, average_reward_from="reward").learn(12_000)
    assert model.average_reward == pytest.approx(1.5, abs=0.05)


def test_a_time_limit_needs_its_last_observation():
    with pytest.raises(ValueError, match=r"At step 6 .*info\['terminal_observation'\]"):
        STAC("MlpPolicy", Conveyor(ending={"TimeLimit.truncated": True})).learn(12)
