"""Each of STAC's rules of thumb does its job, on the case that it was made for, and the job is not done without it."""

import sys
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from helpers import ROOT, Toy, weights
from sb3_tdac import STAC
from tdac_envs import CompiledEnv
from test_stac_health import alarms, plant

sys.path.append(str(ROOT))
from scripts.ablation.benchmark import OFF, build
from scripts.ablation.cases import CASES, simulated_cost

pytestmark = pytest.mark.filterwarnings("ignore::sb3_tdac.RunWarning")
# The most that the mean cost of some seeds may be. It is higher than that without the mechanism.
# Those that the update's own arguments control are worked by hand in other files, as are the pace and the average.
BOUNDS = {
    "Normalised observations": (20, 1),
    "The rewards' unit": (20, 1),
    "Cutting outliers": (1.7, 5),
    "Following a jump": (2.5, 3),
    "Capping the loss of unlikely actions": (-30, 2),
    "The growing horizon": (200, 3),
    "The bound on the actor's step": (170, 8),
    "The floor on exploring": (170, 5),
    "Restarting on a change": (2.5, 3),
    "The logarithmic scale": (20, 1),
    "Widening": (-200, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDS)
def test_a_mechanism_keeps_its_case_within_a_bound(name):
    (case, off), (most, n_seeds) = OFF[name], BOUNDS[name]
    with_it, without = (
        np.mean([CASES[case](partial(build, changes, seed)) for seed in range(n_seeds)]) for changes in ({}, off)
    )
    assert with_it < most < without


def test_a_teachers_pupil_starts_at_an_old_runs_rate():
    model = STAC("MlpPolicy", Toy(), seed=0).imitate(lambda seen: 1, 60)
    assert model.current_learning_rate == pytest.approx(1.5e-5)


@pytest.mark.parametrize("charge", [-100.0, 0.5, 1000.0])
def test_a_constant_from_the_start_changes_nothing_but_the_rounding(charge):
    def run(charge):
        env = plant()
        env.params[1] = charge
        return STAC("MlpPolicy", env, seed=0).learn(300)

    plain, charged = run(0.0), run(charge)
    assert weights(charged) == pytest.approx(weights(plain), abs=2e-3)
    assert charged.average_reward == pytest.approx(plain.average_reward - charge, abs=1e-3)


@pytest.mark.parametrize("charge", [-1e4, 0.5, 30.0])
def test_a_constant_in_mid_run_is_no_change_of_the_task(charge):
    env = plant()
    model = STAC("MlpPolicy", env, seed=0).learn(100_000)
    env.params[1], rate = charge, model.current_learning_rate
    assert alarms(model, 60_000) == []
    assert model.current_learning_rate < rate
    assert model.average_reward == pytest.approx(-charge, rel=0.02, abs=0.025)


def short_episode(state, action, params, rng):
    state[0] += 1
    return action[0] + rng.random(), state[0] >= 10


@pytest.mark.parametrize("rate", ["auto", 1e-3])
def test_a_long_reset_delay_does_not_diverge(rate):
    env = CompiledEnv(lambda state, params, rng: None, short_episode, spaces.Box(0, 10, (1,)), spaces.Discrete(2))
    model = STAC("MlpPolicy", env, reset_delay=10_000, average_reward_learning_rate=rate, seed=0).learn(20_000)
    assert abs(model.average_reward) < 0.1
    assert rate != "auto" or model.predict(np.arange(10.0)[:, None], deterministic=True)[0].mean() > 0.7


def aim(state, action, params, rng):
    return -min(abs(action[0] / params[0] - 1), 3) + 0.1 * rng.normal(), False


@pytest.mark.parametrize("target", [3.0, 300.0, 40_000.0])
def test_a_wide_box_finds_its_scale_whether_that_is_small_or_large(target):
    env = CompiledEnv(lambda state, params, rng: None, aim, spaces.Box(0, 1, (1,)), spaces.Box(0, 1e5, (1,)), [target])
    model = STAC("MlpPolicy", env, seed=0).learn(60_000)
    assert model.predict([0.0], deterministic=True)[0] == pytest.approx(target, rel=0.1)


def bid(state, action, params, rng):
    return (1000 - action[0]) * (action[0] > 600 + 50 * rng.normal()) - 0.02 * action[0], False


def test_where_only_large_amounts_pay_it_comes_to_try_them():
    env = CompiledEnv(lambda state, params, rng: None, bid, spaces.Box(0, 1, (1,)), spaces.Box(0, 1000, (1,)))
    assert 640 < STAC("MlpPolicy", env, seed=0).learn(100_000).predict([0.0], deterministic=True)[0] < 720


def hoard(state, action, params, rng):
    net = state[0] - rng.poisson(5)
    state[0] = max(net, 0.0) + action[0]
    return -max(0.3 * net, -10 * net), False


def test_a_store_with_no_capacity_learns_its_orders_under_a_generous_bound():
    seen, orders = spaces.Box(0, np.inf, (1,)), spaces.Box(0, 5000, (1,), np.int64)
    make = lambda: TimeLimit(CompiledEnv(lambda state, params, rng: None, hoard, seen, orders), 1000)  # noqa: E731
    assert (
        simulated_cost(STAC("MlpPolicy", make(), seed=0).learn(100_000), make(), 3000) < 3.5
    )  # Never ordering costs 50.


@pytest.mark.parametrize("most", [100, 5000, 10**6])
def test_looking_for_the_scale_does_not_flood_the_system(most):
    env = Toy(None, spaces.Box(0, most, (1,)), reward=lambda _, action: -abs(action[0] - 5))
    STAC("MlpPolicy", env, seed=0).learn(3000)
    assert np.mean(env.actions) < 15


def test_a_teacher_that_uses_a_thousandth_of_its_range_is_matched():
    model = STAC("MlpPolicy", Toy(None, spaces.Box(0, 5000, (1,))), seed=0).imitate(lambda seen: 5 + 4 * seen[:1], 1000)
    assert model.predict([[-0.5, 0], [0.5, 0]], deterministic=True)[0].ravel() == pytest.approx([3, 7], abs=0.2)
