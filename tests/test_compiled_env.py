"""CompiledEnv as an ordinary environment: spaces, algorithms, copies and other processes."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common import env_checker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from tdac_envs import CompiledEnv

pytestmark = pytest.mark.filterwarnings("error:.*CompiledEnv")
SHELF, ORDERS = spaces.Box(0, 20, (1,)), spaces.Discrete(8)


def reset(state, params, rng):
    state[0] = rng.integers(0, 5)


def step(state, action, params, rng):
    left = state[0] - rng.poisson(params[0])
    state[0] = min(max(left, 0) + action[0], 20)
    return -max(left, 0) - 4 * max(-left, 0), False


def room(state, params, out):
    for order in range(len(out)):
        out[order] = order == 0 or state[0] + order <= 9


def shop(**arguments):
    return CompiledEnv(reset, step, SHELF, ORDERS, [3.0], **arguments)


def closed_shop(demand=3.0):
    def sell(state, action, params, rng):
        return step(state, action, np.full(1, demand), rng)

    return CompiledEnv(lambda state, params, rng: state.fill(2), sell, SHELF, ORDERS, action_mask=room)


def idle(state, params, rng):
    pass


def echo(state, action, params, rng):
    for i in range(len(state)):
        state[i] = action[i]
    return 0.0, False


def play(env, n=20):
    return [(env.step(t % 6)[:2], env.action_masks().tolist()) for t in range(n)]


def test_it_follows_the_python_functions_draw_for_draw():
    env, state, rng = shop(), np.zeros(1), np.random.default_rng(5)
    reset(state, [3.0], rng)
    assert env.reset(seed=5)[0] == state and env._obstacle() is None
    for order in np.arange(200) % 7:
        reward, _ = step(state, [order], [3.0], rng)
        assert env.step(order) == (state, reward, False, False, {})
    assert not hasattr(env, "action_masks")


@pytest.mark.filterwarnings("ignore:.*not having a spec")
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (2, 3)),
        spaces.Box(-1, 1, (2,), np.float64),
        spaces.Box(-3, 9, (2,), np.int32),
        spaces.Box(-1, 1, ()),
        spaces.Discrete(4),
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([3, 5]),
        spaces.MultiDiscrete([[3, 5], [2, 2]], start=[[-1, 0], [0, -1]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:gymnasium", "ignore::UserWarning:stable_baselines3")
def test_every_kind_of_space_goes_in_and_comes_out(space):
    env = CompiledEnv(idle, echo, space, space)
    check_env(env)
    if not np.any(getattr(space, "start", 0)) and (space.shape or isinstance(space, spaces.Discrete)):
        env_checker.check_env(env)
    for action in (space.sample() for _ in range(10)):
        observation = env.step(action)[0]
        assert observation in space and observation.dtype == space.dtype and (observation == action).all()


def test_a_dict_takes_its_parts_in_the_order_of_its_keys():
    space = spaces.Dict([("stock", spaces.Box(0, 9, (2,))), ("day", spaces.Discrete(7))])
    env = CompiledEnv(idle, echo, space, spaces.MultiDiscrete([7] * 3))
    env_checker.check_env(env)
    observation = env.step([1, 2, 3])[0]
    assert (observation["stock"].tolist(), observation["day"]) == ([1, 2], 3)


@pytest.mark.parametrize(
    ("space", "size"), [(ORDERS, 8), (spaces.MultiDiscrete([3, 4]), 7), (spaces.MultiBinary(3), 6)], ids=str
)
def test_masks_have_sb3_contribs_length(space, size):
    env = CompiledEnv(idle, echo, SHELF, space, action_mask=room)
    env.state = [7]
    assert env.action_masks().tolist() == [True] * 3 + [False] * (size - 3)


def test_the_parts_of_an_action_lie_end_to_end_and_only_discrete_ones_have_masks():
    parts = {"how much": spaces.Box(0, 9, (2,)), "which": spaces.Discrete(3, start=1), "flag": spaces.MultiBinary(1)}
    action = {"flag": [1], "which": 3, "how much": np.array([0.5, 7])}
    for space, good, bad in [
        (spaces.Dict(list(parts.items())), action, [action | {"which": 0}, {"which": 1}, [0.5, 7, 3, 1]]),
        (spaces.Tuple(parts.values()), ([0.5, 7], 3, [1]), [([0.5], 3, [1, 1]), ([0.5, 7], 3), action, 1]),
    ]:
        env = CompiledEnv(idle, echo, spaces.Box(0, 9, (4,)), space, action_mask=room)
        assert env.step(good)[0].tolist() == [0.5, 7, 3, 1] and len(env.action_masks()) == 3 + 2
        for wrong in bad:
            with pytest.raises(ValueError, match="does not fit"):
                env.step(wrong)


@pytest.mark.parametrize(
    ("reporting", "expected"),
    [
        (lambda s, a, p, rng: (1, False, (a[0] / 2, 3, a[0] > 0)), {"hours": 2.5, "short": 3.0, "late": 1.0}),
        (lambda s, a, p, rng: (1, False, int(a[0])), {"hours": 5.0}),
    ],
)
def test_named_numbers_reach_info_as_floats(reporting, expected):
    env = CompiledEnv(idle, reporting, SHELF, ORDERS, info=list(expected))
    for one in env, pickle.loads(pickle.dumps(env)):
        *_, info = one.step(5)
        assert info == expected and set(map(type, info.values())) == {float} and one._obstacle() is None


@pytest.mark.parametrize(
    ("result", "names", "message"),
    [((1.0, False, (1, 2)), ["a"], "has 1 names"), ((1.0, False), ["a"], "three"), ((1.0, False, 2), [], "info=")],
)
def test_numbers_that_do_not_match_their_names_are_refused(result, names, message):
    env = CompiledEnv(idle, lambda s, a, p, rng: result, SHELF, ORDERS, info=names)
    with pytest.warns(UserWarning, match="must return"), pytest.raises(ValueError, match=message):
        env.step(0)


def test_an_observation_that_the_dtype_cannot_hold_is_not_rounded_into_the_space():
    env = CompiledEnv(idle, echo, spaces.Discrete(3), spaces.Box(0, 2, (1,)))
    env.reset()
    assert env.step([1.5])[0] not in env.observation_space


@pytest.mark.slow
def test_ppo_learns_on_it():
    model = PPO("MlpPolicy", TimeLimit(shop(), 50), n_steps=256, learning_rate=3e-3, gamma=0.5, seed=0).learn(2048)
    first, *_, last = np.array_split([info["r"] for info in model.ep_info_buffer], 4)
    assert last.mean() > first.mean() / 2


def test_maskable_ppo_obeys_its_masks():
    model = MaskablePPO("MlpPolicy", TimeLimit(shop(action_mask=room), 50), n_steps=128, n_epochs=1).learn(128)
    assert 5 < model.rollout_buffer.observations.max() <= 9


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["copy", "pickle"])
@pytest.mark.parametrize("make", [closed_shop, lambda: shop(action_mask=room)], ids=["closures", "module"])
def test_a_copy_in_mid_episode_goes_on_alone(make, clone):
    env = make()
    env.reset(seed=0)
    play(env)
    other = clone(env)
    assert play(env) == play(other) and other._obstacle() is None


def test_a_shallow_copy_has_its_own_masks():
    env = shop(action_mask=room)
    other = copy.copy(env)
    other.state = [9]
    assert (env.action_masks().sum(), other.action_masks().sum()) == (8, 1)


def test_params_can_be_changed_and_replaced():
    env, given = shop(), np.array([1000.0])
    env.reset(seed=0)
    env.params[0], env.state = 0, [5]
    assert env.step(0)[1] == -5
    env.params, given[0] = given, 0
    assert env.step(0)[1] < -3000


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: CompiledEnv(step, reset, SHELF, ORDERS), r"Write reset\(state, params, rng\)"),
        (lambda: CompiledEnv(reset, 3, SHELF, ORDERS), "step is a int"),
        (lambda: CompiledEnv(reset, step, spaces.Text(3), ORDERS), "observation_space is Text"),
        (lambda: CompiledEnv(reset, step, SHELF, spaces.Tuple([spaces.Tuple([ORDERS])])), "action_space is Tuple"),
        (lambda: CompiledEnv(reset, step, SHELF, spaces.Tuple([SHELF]), action_mask=room), "no mask"),
        *[(lambda info=info: shop(info=info), "not a list of names") for info in ("hours", [1], [""], {"a", "b"})],
        (lambda: shop(info=["a", "a"]), "its own name"),
        (lambda: shop(info=["episode"]), "SB3 uses"),
        (lambda: CompiledEnv(reset, step, SHELF, SHELF, action_mask=room), "no mask"),
        (lambda: CompiledEnv(reset, step, SHELF, ORDERS, {"demand": 3}), "params is {"),
        (lambda: CompiledEnv(reset, step, SHELF, ORDERS, [1, None]), r"params is \[1, None"),
        (lambda: shop(state_size=2), "Pass observe"),
        (lambda: shop(state_size=0), "state_size is 0"),
        *[(lambda action=action: shop().step(action), "does not fit") for action in (8, -1, 0.5, np.nan, [1, 2], "1")],
        (lambda: CompiledEnv(idle, echo, SHELF, spaces.MultiDiscrete([2, 3])).step([2, 2]), "does not fit"),
        (lambda: CompiledEnv(idle, echo, SHELF, spaces.MultiBinary(2)).step([0, 2]), "does not fit"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


def test_options_are_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="ignores options"):
        gym.make("tdac/Pendulum-v0").reset(options={"x_init": 0.1})


@pytest.mark.slow
def test_spawned_workers_give_the_same_steps():
    results = []
    for options in ({}, {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "spawn"}}):
        envs = make_vec_env(closed_shop, 2, seed=0, **options)
        envs.reset()
        results.append(
            [(envs.step([3, 4])[1].tolist(), np.array(envs.env_method("action_masks")).tolist()) for _ in range(20)]
        )
        envs.close()
    assert results[0] == results[1]


SCRIPT = """
import pickle, sys
from gymnasium import spaces
from tdac_envs import CompiledEnv

PRICE = 3

def pay(amount):
    return PRICE * amount

def step(state, action, params, rng):
    state[0] += rng.normal()
    return pay(state[0]), False

env = CompiledEnv(lambda state, params, rng: None, step, spaces.Box(-99, 99, (1,)), spaces.Discrete(2))
env.reset(seed=0)
env.step(0)
with open("env.pkl", "wb") as file:
    pickle.dump(env, file)
print(env.step(0)[1], env._obstacle())
"""


def run_script(folder, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reward, obstacle = done.stdout.strip().split(maxsplit=1)
    assert float(reward) == pytest.approx(3 * np.random.default_rng(0).normal(size=2).sum())
    return float(reward), obstacle


def test_a_scripts_own_functions_reach_another_process(tmp_path):
    expected = run_script(tmp_path)
    env = pickle.loads((tmp_path / "env.pkl").read_bytes())
    assert (env.step(0)[1], str(env._obstacle())) == expected


def test_it_runs_as_python_when_numba_is_switched_off(tmp_path):
    assert "NUMBA_DISABLE_JIT" in run_script(tmp_path, NUMBA_DISABLE_JIT=1)[1]


@pytest.mark.slow
def test_it_compiles_where_no_cache_can_be_written(tmp_path):
    (blocked := tmp_path / "file").touch()
    folders = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), blocked / "cache")
    assert run_script(tmp_path, **folders)[1] == "None"


def test_parts_filled_in_the_order_written_and_not_the_sorted_one_get_a_warning():
    def warm(state, params, rng):
        state[0], state[1] = 50, 0.5

    parts = {"temperature": spaces.Box(0, 100), "flow": spaces.Box(0, 1)}
    make = partial(CompiledEnv, warm, lambda state, action, params, rng: (0.0, False), action_space=spaces.Discrete(2))
    with pytest.warns(UserWarning, match=r"order \['flow', 'temperature'\]"):
        make(spaces.Dict(parts)).reset()
    with warnings.catch_warnings(action="error"):
        assert make(spaces.Dict(list(parts.items()))).reset()[0] == {"temperature": 50, "flow": 0.5}
