import subprocess
import sys
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3.common import env_checker

import oracles
from helpers import garnet, random_mdp, random_policy
from tdac_envs import FiniteMDP, FiniteMDPEnv

FINITE = [f"tdac/{name}-v0" for name in ("Garnet", "Spiral", "Baird", "RandomWalk", "AccessControl")]
STAY = np.eye(2)[:, None]


@pytest.mark.filterwarnings("error", "ignore:.*infinity", "ignore:.*symmetric and normalized")
@pytest.mark.parametrize("name", [name for name in gym.registry if name.startswith("tdac/")])
def test_environment_passes_both_checkers(name):
    env = gym.make(name, render_mode="rgb_array")
    check_env(env.unwrapped)
    env_checker.check_env(env.unwrapped, skip_render_check=False)
    limits = {"tdac/Pendulum-v0": 200, "tdac/CartPole-v0": 500, "tdac/CrissCross-v0": None}
    assert env.spec.max_episode_steps == limits.get(name, 1000)


@pytest.mark.parametrize("name", FINITE)
def test_sampled_frequencies_match_the_tables(name):
    env, rng = gym.make(name).unwrapped, np.random.default_rng(0)
    mdp, state = env.mdp, env.reset(seed=1)[1]["state"]
    counts = np.zeros(mdp.transitions.shape)
    for action in rng.integers(mdp.n_actions, size=20_000):
        observation, reward, terminated, _, info = env.step(action)
        assert (reward, terminated) == (mdp.rewards[state, action], mdp.terminal[info["state"]])
        assert (observation == mdp.features[info["state"]]).all()
        counts[state, action, info["state"]] += 1
        state = env.reset()[1]["state"] if terminated else info["state"]
    low, high = stats.binom.interval(1 - 1e-6, counts.sum(2, keepdims=True), mdp.transitions)
    assert ((low <= counts) & (counts <= high)).all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(2, 5), st.integers(1, 3), st.booleans(), st.floats(0, 0.99), st.integers(0, 9))
def test_exact_solutions_satisfy_their_bellman_equations(seed, n_states, n_actions, terminal, gamma, delay):
    mdp = random_mdp(seed, n_states, n_actions, terminal)
    policy, live = random_policy(seed, mdp), ~mdp.terminal
    values, gain, bias = (
        mdp.values(policy, gamma),
        mdp.average_reward(policy, delay),
        mdp.differential_values(policy, delay),
    )

    def backup(following):
        return np.einsum("sa,sat->s", policy, mdp.transitions * (mdp.rewards + following))

    assert values == pytest.approx(backup(gamma * values) * live)
    assert bias[live] == pytest.approx(
        backup(np.where(live, bias, mdp.start @ bias - delay * gain) - gain)[live], abs=1e-9
    )
    assert mdp.stationary_distribution(policy) == pytest.approx(oracles.visits(mdp, policy), abs=1e-7)
    assert gain == pytest.approx(oracles.reward_per_step(mdp, policy, delay), abs=1e-6)
    every_policy = (np.eye(n_actions)[list(actions)] for actions in product(range(n_actions), repeat=n_states))
    assert mdp.optimal_average_reward(delay) == pytest.approx(max(mdp.average_reward(p, delay) for p in every_policy))


def test_textbook_answers():
    queue = gym.make("tdac/AccessControl-v0").unwrapped.mdp
    assert queue.optimal_average_reward() == pytest.approx(2.7476419, abs=1e-6)
    assert queue.average_reward(np.tile([0, 1], (44, 1))) == pytest.approx(2.181413)
    walk = gym.make("tdac/RandomWalk-v0", features="dependent").unwrapped.mdp
    assert walk.values(np.full((7, 2), 0.5), 1) == pytest.approx([0, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 0])
    assert (walk.features[1:6] > 0).tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]]


def test_the_regulators_optimum_is_reached_by_the_riccati_gain():
    env, a = gym.make("tdac/LQR-v0").unwrapped, np.array([[0.96, 0.02, 0], [0.02, 0.96, 0.02], [0, 0.02, 0.96]])
    cost = np.zeros((3, 3))
    for _ in range(500):
        gain = np.linalg.solve(np.eye(3) + cost, cost @ a)
        cost = 0.01 * np.eye(3) + a.T @ cost @ (a - gain)
    state, total = env.reset(seed=0)[0], 0
    for _ in range(30_000):
        state, reward, *_ = env.step(-gain @ state)
        total += reward / 30_000
    assert env.optimal_average_reward() == pytest.approx(-np.trace(cost))
    assert total == pytest.approx(-np.trace(cost), rel=0.05)


def test_periodic_chains_and_transient_states_have_a_stationary_distribution():
    mdp = FiniteMDP(np.eye(3)[[1, 2, 1]][:, None], [[5], [1], [3]])
    assert mdp.stationary_distribution(np.ones((3, 1))) == pytest.approx([0, 0.5, 0.5])


def test_the_optimum_ignores_states_that_cannot_be_reached():
    assert FiniteMDP(STAY, [[1], [9]], start=[1, 0]).optimal_average_reward() == pytest.approx(1)


def test_garnet_has_its_branching_and_its_own_seed():
    first, second, other = (garnet(n_states=9, branching=3, mdp_seed=s).unwrapped.mdp for s in (4, 4, 5))
    assert ((first.transitions > 0).sum(2) == 3).all()
    assert (first.transitions == second.transitions).all() and (first.rewards != other.rewards).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FiniteMDP([[[1, 0]], [[0.5, 0.4]]], [[0], [0]]), r"transitions\[1, 0\] sums to 0.9"),
        (lambda: FiniteMDP([[[1.5, -0.5]], [[0, 1]]], [[0], [0]]), r"transitions\[0, 0, 1\] is -0.5"),
        (lambda: FiniteMDP(STAY, [[0], [np.nan]]), r"rewards\[1, 0\] is nan"),
        (lambda: FiniteMDP(STAY, [0, 0]), r"rewards has shape \(2,\)"),
        (lambda: FiniteMDP(STAY, [[0], [0, 1]]), "rows of rewards differ"),
        (lambda: FiniteMDP(STAY, [[0], [0]], start=[0, 1], terminal=[0, 1]), r"start\[1\]"),
        (lambda: FiniteMDP(STAY, [[0], [0]]).stationary_distribution([[1], [1]]), "states 0 and 1.*no unique"),
        (lambda: FiniteMDP(STAY, [[0], [0]]).values([[1], [1]], 1), "never ends"),
        (lambda: FiniteMDP(STAY, [[0], [0]]).values([[1], [2]], 0.5), r"policy\[1\] sums to 2"),
        (lambda: FiniteMDP(np.broadcast_to(0.0, (10**6, 2, 10**6)), 0), "too large"),
        (lambda: garnet(n_states=10**6), "too large"),
        (lambda: garnet(branching=6), "branching is 6"),
        (lambda: FiniteMDPEnv(FiniteMDP(STAY, [[0], [0]])).step(-1), "no action -1"),
    ],
)
def test_bad_tables_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_the_environments_import_neither_torch_nor_sb3():
    code = "import sys, gymnasium; gymnasium.make('tdac_envs:tdac/Garnet-v0'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
