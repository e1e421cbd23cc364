"""A compiled function gives what Python gives, or raises where it raises, or runs as Python and says why."""

import inspect
import random
import re

import numba
import numpy as np
import pytest
from gymnasium import spaces

import grammar
import simulators
from tdac_envs import CompiledEnv
from tdac_envs.compiler import draws, vocabulary
from tdac_envs.compiler.pointers import call
from tdac_envs.compiler.reading import Version
from tdac_envs.compiler.translation import Role, holds_numbers, translate

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("seed", range(30))
def test_a_random_function_means_what_it_means_in_python(seed):
    source = grammar.random_source(seed, calls=0.1 * (seed % 3 == 0))
    assert grammar.judge(grammar.define(source)).fault is None, source


@pytest.mark.parametrize("step", simulators.ALL, ids=lambda step: step.__name__)
def test_an_ordinary_simulator_compiles_or_names_the_line_and_the_fix(step):
    fault, refusal, replayed = grammar.judge(step)
    lines, first = inspect.getsourcelines(step)
    marks = [(first + index, line.partition("  # ")[2].strip()) for index, line in enumerate(lines) if "  # " in line]
    assert fault is None
    if marks:
        assert f"simulators.py, line {marks[0][0]}: " in refusal and marks[0][1] in refusal.partition(", line ")[2]
    else:
        assert refusal is None and replayed < 0.8


EDGES = [
    "x = int(state[2])",
    "x = n ** (9 * n * n) % 7 + 2**62 * n // 2**61",
    "x = (n << 62) // 2**61",
    "x = 7 >> (n - 1)",
    "x = math.exp(400 * state[0])",
    "x = round(n + 0.345, 2) + round(0.285, 2) + round(2.675, 2)",
    "x = max(state[1], state[2]) + min(costs)",
    "x = costs[n]",
    "costs[1:n] = costs\nx = costs[2]",
    "state[(state > 1)[:n]] = 0",
    "state[COUNTS[:n + 1]] = 0",
    "state += params[:n]",
    "state[1:] += state[:-1]",
    "whole = COUNTS.copy()\nwhole[0] = state[2]\nx = whole[0]",
    "if n > 0:\n late = [1.0]\nx = late[0]",
    "x = (((state > 0) + (state > 1)) * 2.0).sum()",
    "i = 0 if n else state[0] > 0\nstate[i] = 7",
    "whole = np.full(2, max(0, state[0]))\nwhole[0] = 0.5\nx = whole[0]",
]


@pytest.mark.parametrize("lines", EDGES)
def test_an_operation_that_numba_does_in_its_own_way_still_gives_pythons_answer(lines):
    assert grammar.judge(grammar.define(grammar.framed(lines))).fault is None


EVERYDAY = [
    "x = rng.choice(3) + rng.choice(PRICES) + rng.choice([1, 2, 3], p=[0.2, 0.3, 0.5]) + rng.choice(TABLE, p=CHANCES)",
    "x = rng.integers(5) + rng.integers(0, action[0] + 3) + rng.integers(2, size=3).sum() + np.clip(action[1], 0, 1)",
    "state[:] = rng.poisson(CHANCES) + rng.normal(TABLE, (1.0, 2.0, 3.0, 4.0)) + rng.binomial(9, CHANCES, size=4)",
    "x = rng.choice(9, 4, replace=False)[n] + rng.choice(4, 3, False, CHANCES)[2] + rng.choice(TABLE, 2)[1]",
]


@pytest.mark.parametrize("line", EVERYDAY)
def test_everyday_calls_draw_what_numpy_draws_without_help_from_python(line):
    assert grammar.judge(grammar.define(grammar.framed(line))) == (None, None, 0)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.Philox, np.random.SFC64, np.random.PCG64DXSM])
def test_the_fallback_rewinds_every_kind_of_generator_and_a_large_state(bits):
    def step(state, action, params, rng):
        state[-1] += rng.normal() + rng.integers(9)
        return state[-1] + 2 ** -int(action[0]), False

    size = 5000
    env = CompiledEnv(lambda s, p, rng: None, step, spaces.Box(-99, 99, (size,)), spaces.Discrete(2))
    env.np_random, rng, state = np.random.Generator(bits(1)), np.random.Generator(bits(1)), np.zeros(size)
    for action in random.Random(0).choices([0, 1], k=20):
        assert env.step(action)[1] == step(state, [action], (), rng)[0]
    assert env._obstacle() is None


@pytest.mark.parametrize(
    "rule", [lambda seen: np.clip(9 - seen, 0, 4), lambda seen: (int(seen[0]) // 2, 2 ** -int(seen[1]))]
)
def test_a_function_in_another_role_such_as_a_rule_is_compiled_alike(rule):
    vector = numba.float64[::1]
    role = Role("rule", ("seen",), numba.none(vector, vector), "an action", lambda kind: holds_numbers(kind, 2), list)
    pointer, out = translate(role, Version(rule)), np.zeros(2)
    for seen in np.array([[7.0, 0.0], [-3.0, 2.0]]):
        act(pointer, seen, out)
        assert out.tolist() == list(rule(seen))


@numba.njit
def act(rule, seen, out):
    call(rule, seen, out)


def test_the_grammar_uses_the_whole_vocabulary():
    forms = [*grammar.PLAIN.values(), *grammar.STATEMENTS, *grammar.ARRAY_STATEMENTS, *map(str, grammar.CALLS.values())]
    used = set(re.findall(r"\w+", " ".join(forms)))
    names = {function.__name__ for function in vocabulary.FUNCTIONS} | draws.METHODS
    aliases = {"absolute", "remainder", "prange"}
    assert names.union(*vocabulary.ATTRIBUTES.values()) - used == aliases
