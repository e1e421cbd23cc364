"""What a CompiledEnv makes of the functions that users write. The oracle is the same function, run by Python."""

import copy
import functools
import inspect
import math
import pickle
import random
import sys
import types
import warnings
from collections import namedtuple

import numba
import numpy as np
import pytest
from gymnasium import spaces

from tdac_envs import CompiledEnv

pytestmark = pytest.mark.filterwarnings("error")
THIS = sys.modules[__name__]
PRICE, TABLE, LIMITS = 2.0, np.arange(3.0), namedtuple("Limits", "low high")(-1.0, 1.0)
LOOKUP, MIXING = {"price": 3}, np.arange(9.0).reshape(3, 3) / 20


def idle(state, params, rng):
    pass


def make(step, reset=idle, **arguments):
    return CompiledEnv(reset, step, spaces.Box(-np.inf, np.inf, (3,), np.float64), spaces.Discrete(9), **arguments)


def first_reward(env, action=1):
    env.reset(seed=0)
    return env.step(action)[1]


def assert_same_as_python(env, step):
    state, rng = env.reset(seed=0)[0], np.random.default_rng(0)
    for action in np.arange(30) % 3:
        reward, terminated = step(state, np.array([action], float), env.params, rng)
        result = env.step(action)
        assert (*result[0], *result[1:3]) == pytest.approx((*state, reward, terminated), rel=1e-12)
        assert (type(result[1]), type(result[2])) == (float, bool)


def uniform(rng, scale=2.0):
    return scale * rng.uniform(LIMITS.low, LIMITS.high)


def priced(amount):
    return PRICE * amount


@numba.njit
def entry(values, index):
    return values[index]


library = types.ModuleType("library")
library.priced, library.entry, library.FEE = priced, entry, 1.0


def with_helpers(state, action, params, rng):
    state[0] += uniform(rng) + uniform(rng, scale=0.5) + entry(TABLE, int(action[0]))
    return priced(math.sin(state[0])), state[0] > 20


def with_a_module(state, action, params, rng):
    return library.priced(library.entry(TABLE, int(action[0]))) - library.FEE, False


def with_arrays(state, action, params, rng):
    state[:] = np.clip(MIXING @ state + rng.normal(0, 1, 3), -2, 2)
    state[state < -1] = 0
    return -np.sum(np.where(state > 0, state, 0.0) ** 2), np.any(state == 2)


def with_draws(state, action, params, rng):
    state[0] = rng.exponential(2.0) + rng.gamma(2.0, 1.0) + rng.beta(2.0, 3.0) + rng.lognormal(0.0, 1.0)
    state[1] = rng.binomial(20, 0.3) + rng.binomial(200, 0.4) + rng.poisson(30.0) + rng.geometric(0.2)
    return rng.integers(0, 7), False


def with_defaults(state, action, params, rng, fine=3):
    if action[0] == 2:
        return -fine, True
    return 0.5, False


@numba.njit
def jitted(state, action, params, rng):
    state += action[0]
    return 1, 0


@pytest.mark.parametrize("step", [with_helpers, with_a_module, with_arrays, with_draws, with_defaults, jitted])
def test_it_compiles_to_what_python_does(step):
    env = make(step)
    assert env._obstacle() is None
    assert_same_as_python(env, getattr(step, "py_func", step))


def refuse(state, action, params, rng):
    if action[0] > 2:
        raise RuntimeError(f"no shelf {int(action[0])}")
    return 0.0, False


def overfill(state, action, params, rng):
    state[:] = np.ones(2 * int(action[0]) + 1)
    return 0.0, False


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda state, action, params, rng: (state[int(action[0])], False), IndexError),
        (lambda state, action, params, rng: (state[action.astype(np.int64)][0], False), IndexError),
        (with_helpers, IndexError),
        (with_a_module, IndexError),
        (lambda state, action, params, rng: (1 / int(action[0] - 3), False), ZeroDivisionError),
        (refuse, RuntimeError),
        (overfill, ValueError),
    ],
)
def test_a_fault_is_an_exception_and_the_environment_survives(step, error):
    env = make(step)
    expected = first_reward(env)
    with pytest.raises(error, match="NUMBA_DISABLE_JIT"):
        env.step(3)
    assert first_reward(env) == expected


def look_up(amount):
    return LOOKUP["price"] * amount  # not compiled


def through_a_helper(state, action, params, rng):
    return look_up(action[0]), False


def with_flat(state, action, params, rng):
    state[0] += 1
    return MIXING.flat[int(action[0])], False  # not compiled


def factorial(n):  # not compiled
    return n * factorial(n - 1) if n else 1


def with_recursion(state, action, params, rng):
    return factorial(action[0]), False


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return rf"test_compiled_functions.py, line {first + ['# not compiled' in line for line in lines].index(True)}: "


@pytest.mark.parametrize(
    ("step", "culprit"),
    [(through_a_helper, look_up), (with_flat, with_flat), (with_recursion, factorial)],
)
def test_it_runs_as_python_and_names_the_line_once(step, culprit):
    env = make(step)
    with pytest.warns(UserWarning, match=f"runs as Python.*{marked_line(culprit)}"):
        env.reset()
    assert_same_as_python(env, step)
    assert "cannot compile" in env._obstacle()
    assert_same_as_python(copy.deepcopy(env), step)


def test_a_variable_outside_the_function_really_changes():
    count = 0

    def step(state, action, params, rng):
        nonlocal count
        count += 1  # not compiled
        return count, False

    env = make(step)
    with pytest.warns(UserWarning, match=marked_line(step)):
        assert [first_reward(env) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("module", [np.random, random])
def test_a_global_generator_obeys_its_seed(module):
    draw = module.random
    for step in (lambda s, a, p, rng: (module.random(), False), lambda s, a, p, rng: (draw(), False)):
        module.seed(1)
        with pytest.warns(UserWarning, match="global generator"):
            reward = first_reward(make(step))
        module.seed(1)
        assert reward == draw()


def test_other_callables_run_as_python():
    with pytest.warns(UserWarning, match="step: it is a partial"):
        assert first_reward(make(functools.partial(with_defaults, fine=7)), 2) == -7


@pytest.mark.parametrize(
    "step",
    [
        lambda state, action, params, rng: None,
        lambda state, action, params, rng: action[0],
        lambda state, action, params, rng: (action[0] > 1, action[0]),
        lambda state, action, params, rng: (False, -1),
        lambda state, action, params, rng: (state[0], action[0]),
        lambda state, action, params, rng: (state, False),
        lambda state, action, params, rng: (1.0, False, False),
    ],
)
def test_a_wrong_result_is_refused(step):
    with pytest.warns(UserWarning, match="a number and a bool"), pytest.raises(ValueError, match="Return two things"):
        first_reward(make(step))


def test_a_returned_state_or_observation_is_refused():
    for functions in ({"reset": lambda state, params, rng: TABLE}, {"observe": lambda state, params, out: state}):
        with pytest.warns(UserWarning, match="must return nothing"), pytest.raises(ValueError, match="in place"):
            make(with_defaults, **functions).reset()


def test_a_state_that_is_only_rebound_is_noticed():
    def lost(state, action, params, rng):
        state = state + action
        return state[0], False

    def kept(state, action, params, rng):
        state = state.reshape(3, 1)
        state[0, 0] = 1
        return 0.0, False

    with pytest.warns(UserWarning, match=r"step assigns a new array.*state\[:\]"):
        make(lost)
    make(kept)


def test_a_changed_global_counts_from_the_next_reset(monkeypatch):
    monkeypatch.setattr(THIS, "TABLE", TABLE.copy())
    env = make(with_a_module)
    other = copy.deepcopy(env)
    assert first_reward(env) == 2 * 1 - 1
    monkeypatch.setattr(THIS, "PRICE", 5.0)
    env.reset()
    assert env.step(1)[1] == first_reward(other) == 5 * 1 - 1
    TABLE[1] = 7
    assert first_reward(env) == 5 * 7 - 1
    monkeypatch.setattr(library, "FEE", 0.5)
    assert first_reward(env) == 5 * 7 - 0.5
    monkeypatch.setattr(library, "priced", lambda amount: -amount)
    assert first_reward(env) == -7 - 0.5


@pytest.mark.parametrize("build", [lambda: np.zeros(125_000), lambda: np.zeros(125_001), lambda: np.zeros(8)[::2]])
def test_equal_arrays_in_two_closures_change_apart(build):
    def reading(table):
        return make(lambda state, action, params, rng: (table[1], False))

    envs = list(map(reading, tables := [build(), build()]))
    assert list(map(first_reward, envs)) == [0, 0]
    tables[1][1] = 4
    assert list(map(first_reward, envs)) == [0, 4]


def test_the_fallback_reads_its_own_closures_array():
    def reading(table):
        return make(lambda state, action, params, rng: (table[1] + 2 ** -int(action[0]), False))

    envs = list(map(reading, tables := [np.zeros(3), np.zeros(3)]))
    assert list(map(first_reward, envs)) == [0.5, 0.5]
    tables[0][1] = 4
    assert list(map(first_reward, envs)) == [4.5, 0.5]


def test_a_global_that_keeps_changing_gets_advice():
    env = make(lambda state, action, params, rng: (level, False))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for episode in range(14):
            level = episode % 2
            assert first_reward(env) == level
    assert ["Move that one to params" in str(warning.message) for warning in caught] == [True]


def test_a_reset_may_have_defaults():
    env = make(with_defaults, lambda state, params, rng, start=4.0: state.fill(start))
    assert env.reset()[0].tolist() == [4, 4, 4]


def test_a_function_with_no_file_or_module_compiles():
    assert first_reward(make(eval("lambda state, action, params, rng: (4.0, False)", {}))) == 4


Scratch = namedtuple("Scratch", "values")


def writes_to_an_outside_array(where):
    """A step whose reward is what it has just added up in an array that lasts from call to call."""
    array, module = np.zeros(1), types.ModuleType("plant")
    module.array, named = array, Scratch(array)

    def add(amount, total=array):
        total[0] += amount
        return total[0]

    def add_by_keyword(amount, *, total=array):
        total[0] += amount
        return total[0]

    def default(state, action, params, rng, total=array):
        total[0] += action[0]
        return total[0], False

    def view_of_a_default(state, action, params, rng, total=array):
        total[:1].fill(total[0] + action[0])
        return total[0], False

    def default_tuple(state, action, params, rng, totals=(array,)):
        totals[0][0] += action[0]
        return totals[0][0], False

    return {
        "default": default,
        "view of a default": view_of_a_default,
        "default tuple": default_tuple,
        "helper's default": lambda state, action, params, rng: (add(action[0]), False),
        "keyword default": lambda state, action, params, rng: (add_by_keyword(action[0]), False),
        "named tuple": lambda state, action, params, rng: (add(action[0], named.values), False),
        "module": lambda state, action, params, rng: (add(action[0], module.array), False),
    }[where]


@pytest.mark.parametrize(
    "where",
    ["default", "view of a default", "default tuple", "helper's default", "keyword default", "named tuple", "module"],
)
def test_a_write_to_an_outside_array_is_never_lost(where):
    env = make(writes_to_an_outside_array(where))
    with pytest.warns(UserWarning, match="runs as Python"):
        env.reset(seed=0)
    assert [env.step(action)[1] for action in (1, 2, 4)] == [1, 3, 7]


def test_a_default_array_that_is_only_read_compiles_and_stays_writable():
    prices = np.array([2.0, 5.0])
    env = make(lambda state, action, params, rng, prices=prices: (prices[int(action[0])], False))
    assert first_reward(env) == 5
    prices[1] = 6
    assert first_reward(env) == 6


ANNOTATED = """
def gain(x: OnlyForTypeCheckers) -> OnlyForTypeCheckers:
    return 3 * x

def step(state: OnlyForTypeCheckers, action, params, rng):
    return gain(action[0]), False
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="An older Python evaluates annotations at once.")
def test_annotations_are_never_evaluated():
    exec(ANNOTATED, scope := {"__name__": "__main__"})
    env = make(scope["step"])
    assert first_reward(env) == first_reward(pickle.loads(pickle.dumps(env))) == 3
