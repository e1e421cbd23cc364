"""The machine code that compiled loops step, against the environments' Python methods."""

import copy
import pickle
import tracemalloc
import types

import gymnasium as gym
import numba
import numpy as np
import pytest

from tdac_envs import FiniteMDP, FiniteMDPEnv
from tdac_envs.compiler.simulator import advance, restart
from tdac_envs.lqr import LQREnv
from tdac_envs.problems import RandomWalkEnv


@numba.njit
def run(simulator, actions, rows):
    """A row is the observation before the step, the reward, the ending and the first number of the next state."""
    for t in range(len(actions)):
        for i in range(len(simulator.observation)):
            rows[t, i] = np.float32(simulator.observation[i])
        for i in range(len(simulator.action)):
            simulator.action[i] = actions[t, i]
        rows[t, -3], rows[t, -2] = advance(simulator)
        rows[t, -1] = simulator.state[0]
        if rows[t, -2]:
            restart(simulator)


def simulate(env, actions):
    rows = np.zeros((len(actions), np.prod(env.observation_space.shape) + 3))
    with env._simulation() as simulator:
        run(simulator, np.array(actions, float).reshape(len(actions), -1), rows)
    return rows


def interpret(env, observation, actions):
    rows = []
    for action in actions:
        following, reward, terminated, _, info = env.step(action)
        rows.append([*observation.ravel(), reward, terminated, info.get("state", np.nan)])
        observation = env.reset()[0] if terminated else following
    return np.array(rows)


def awkward_mdp():
    """Rewards of the next state, pictures for features, and tables in Fortran's order."""
    rng = np.random.default_rng(0)
    tables = rng.dirichlet(np.ones(6), (6, 3)), rng.normal(size=(6, 3, 6)), rng.normal(size=(6, 2, 4))
    return FiniteMDPEnv(FiniteMDP(*map(np.asfortranarray, tables), terminal=np.arange(6) == 2))


@pytest.mark.parametrize("name", ["Garnet", "Spiral", "Baird", "RandomWalk", "AccessControl", "LQR", None])
def test_the_simulator_and_the_methods_take_turns_on_one_trajectory(name):
    plain, mixed = (gym.make(f"tdac/{name}-v0").unwrapped if name else awkward_mdp() for _ in range(2))
    assert mixed._obstacle() is None
    plain.action_space.seed(0)
    actions = [plain.action_space.sample() * (2 if name == "LQR" else 1) for _ in range(900)]
    for seed in (1, 2):
        expected = interpret(plain, plain.reset(seed=seed)[0], actions)
        interpret(mixed, mixed.reset(seed=seed)[0], actions[:300])
        middle = simulate(mixed, actions[300:600])
        last = interpret(mixed, expected[600, :-3], actions[600:])
        if name == "LQR":  # NumPy and Numba may have different builds of BLAS.
            np.testing.assert_allclose(np.vstack([middle, last])[:, :-1], expected[300:, :-1], rtol=1e-13)
        else:
            np.testing.assert_array_equal(np.vstack([middle, last]), expected[300:])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("make", [awkward_mdp, LQREnv])
def test_a_copy_has_its_own_simulator(make, clone):
    env = make()
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(50)]
    simulate(env, actions)
    other = clone(env)
    assert (simulate(env, actions) == simulate(other, actions)).all()


def test_the_simulator_follows_a_change_of_rewards():
    env = gym.make("tdac/Spiral-v0").unwrapped
    env.reset(seed=0)
    assert simulate(env, [0])[0, -3] == 0
    env.mdp = FiniteMDP(env.mdp.transitions, np.full((3, 1), 7))
    assert simulate(env, [0])[0, -3] == env.step(0)[1] == 7


def test_large_tables_are_not_copied():
    env = FiniteMDPEnv(FiniteMDP(np.full((500, 2, 500), 1 / 500), np.ones((500, 2, 500))))
    env.reset(seed=0)
    simulate(copy.copy(env), [0])
    tracemalloc.start()
    simulate(env, [0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < env.mdp.features.nbytes / 4


def test_the_simulator_refuses_what_step_refuses_and_hands_back_its_state():
    env = RandomWalkEnv()
    env.reset(seed=0)
    with pytest.raises(ValueError, match="no such action"):
        simulate(env, [1, 1, 2])
    assert env.step(1)[1:] == (1, True, False, {"state": 6})
    with pytest.raises(gym.error.ResetNeeded):
        simulate(env, [0])


@pytest.mark.parametrize("method", ["step", "reset", "action_masks"])
@pytest.mark.parametrize("name", ["RandomWalk", "LQR", "CrissCross"])
def test_a_method_of_the_users_own_is_an_obstacle(name, method):
    env = gym.make(f"tdac/{name}-v0").unwrapped
    assert type("Renamed", (type(env),), {})()._obstacle() is None
    assert f"Mine has its own {method}" in type("Mine", (type(env),), {method: lambda *_: None})()._obstacle()
    setattr(env, method, types.MethodType(lambda *_: None, env))
    assert f"its own {method}" in env._obstacle()
