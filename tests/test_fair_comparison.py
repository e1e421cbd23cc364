"""Verdicts on simulators that keep a state, replay data, fail or are slow."""

import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env

from helpers import ROOT
from sb3_tdac import STAC, RunWarning, simulate_policies
from sb3_tdac.callbacks import AverageRewardEvalCallback
from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.comparing import compare_policies
from sb3_tdac.evaluation.runners import Budget
from tdac_envs import CompiledEnv

sys.path.append(str(ROOT))
from scripts.verdicts.__main__ import against_itself, covers
from scripts.verdicts.kinds import KINDS, Prices, days

RULES = {"out": lambda seen: 0, "in": lambda seen: 1}
ONE = spaces.Box(-np.inf, np.inf, (1,))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_policy_is_seldom_unlike_itself_and_intervals_hold_the_gain(kind):
    assert sum(against_itself(kind, seed) for seed in range(12)) <= 2
    assert kind(0).gain is None or sum(covers(kind, seed) for seed in range(12)) >= 10


def test_no_policy_inherits_the_wear_that_another_caused():
    class Machine(Prices):
        wear = 0

        def step(self, action):
            self.wear += action
            observation, _, *rest = super().step(action)
            return observation, -float(self.wear), *rest

    report = simulate_policies(Machine, RULES, n_steps=200)
    assert report["out"].value == 0 and report["in"].value == pytest.approx(-100.5)


def test_replays_do_not_narrow_an_interval():
    """Student's interval for the mean of the eight days 0 to 7."""
    for n_steps in 64, 6400:
        report = simulate_policies(lambda: Prices(lambda env: [env.n_resets % 8] * 4), RULES, n_steps=n_steps)
        assert report["in"].gain_interval == pytest.approx((3.5 - 2.048, 3.5 + 2.048), abs=0.01)
        assert "8 distinct ones" in str(report)


@pytest.mark.parametrize("noise", [0, 1])
def test_the_compiled_loop_tells_a_recording_that_is_picked_from_fresh_draws(noise):
    def pick(state, params, rng):
        state[0] = rng.integers(0, 8)

    def pay(state, action, params, rng):
        state[1] += 1
        is_lucky = params[0] > 0 and rng.random() < 1e-9
        return action[0] * (state[0] + np.cos(np.pi * state[1]) + is_lucky), False

    def make():
        seen = spaces.Box(-np.inf, np.inf, (2,))
        return TimeLimit(CompiledEnv(pick, pay, seen, spaces.Discrete(2), params=[noise]), 10)

    width = np.ptp(simulate_policies(make, RULES, n_steps=40_000)["in"].gain_interval)
    assert width == pytest.approx(3.92 * 2.29 / 4000**0.5 if noise else 4.1, rel=0.4)


def test_equal_outcomes_of_fresh_draws_keep_their_weight():
    def make():
        return Prices(lambda env: [env.np_random.integers(2)] * 4)

    result = simulate_policies(make, RULES, n_steps=1600)["in"]
    assert np.ptp(result.gain_interval) == pytest.approx(3.92 * 0.5 / 400**0.5, rel=0.35)


def test_one_series_gives_its_exact_gain_and_three_give_no_verdict():
    data = days(0, 3) + 9
    one = simulate_policies(lambda: Prices(lambda env: data[0]), RULES, n_steps=100)["in"]
    assert one.gain_interval == pytest.approx([data[0].mean()] * 2) and one.warnings[0].kind == "one_scenario"
    three = simulate_policies(lambda: Prices(lambda env: data[env.n_resets % 3]), RULES, n_steps=100)["in"]
    assert (three.verdict, three.warnings[0].kind) == ("unclear", "replays")


def test_an_explicit_budget_is_spent_in_full_however_clear_the_verdict():
    result = simulate_policies(lambda: Prices(lambda env: env.np_random.normal(9, 1, 4)), RULES, n_steps=2001)["in"]
    assert (result.verdict, result.effective_rows) == ("better", 2004)


class Year(Prices):
    """Taking pays at first, and costs for the rest of the year."""

    def __init__(self, delay):
        super().__init__(lambda env: np.where(np.arange(365) < 30, 1, -1) + env.np_random.normal(size=365) / 10)
        self.delay = delay

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        return super().step(action)


@pytest.mark.parametrize("make", [lambda: Year(0.005), lambda: TimeLimit(Year(0.005), 365)], ids=["own", "wrapper"])
def test_a_year_is_not_judged_by_its_first_days(make):
    with pytest.warns(RunWarning, match=r"It would take \d+ seconds"):
        result = simulate_policies(make, RULES, seconds=0.7)["in"]
    assert result.gain_interval == (-np.inf, np.inf)
    assert result.verdict == "unclear" and "budget" in [doubt.kind for doubt in result.warnings]
    assert simulate_policies(lambda: Year(0), RULES, n_steps=50)["in"].gain == pytest.approx(-305 / 365, abs=0.01)


def test_failed_episodes_are_counted_and_a_policy_that_causes_them_is_not_better():
    class Brittle(Prices):
        def step(self, action):
            if action and self.hour == 3 and self.n_resets % 100 == 0:
                raise OverflowError
            return super().step(action)

    report = compare_policies(Brittle, Goal(), RULES, "out", 2800, Budget(failures=[]), np.random.default_rng(0))
    assert report["in"].gain_interval[0] > 0 and report["in"].verdict == "unclear"
    assert "0 under 'out', 7 under 'in'" in report["in"].warnings[0] and report["out"].effective_rows < 2800


class Walk(gym.Env):
    """Action 1 ends the episode at its third step, and draws more numbers. Each step pays the episode's luck."""

    observation_space, action_space = ONE, spaces.Discrete(2)

    def __init__(self, lucks=None):
        self.lucks = [] if lucks is None else lucks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lucks.append(self.np_random.uniform(1, 2))
        self.luck, self.age = self.lucks[-1], 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.np_random.random(action)
        self.age += 1
        return np.zeros(1, np.float32), self.luck, bool(action) and self.age == 3, self.age == 10, {"level": 1.0}


def test_auto_has_one_unit_keeps_limits_per_step_and_the_columns_say_what_they_are():
    report = simulate_policies(Walk, RULES, per="auto", limits={"level": 1}, n_steps=500)
    assert report["in"].value == pytest.approx(0.3 * report["out"].value) and not report["in"].warnings
    assert str(report).startswith("Reward per episode") and "level: The mean per step." in str(report)
    assert str(simulate_policies(Walk, {"out": RULES["out"]}, per="auto", n_steps=100)).startswith("Reward per step")
    totals = simulate_policies(Walk, RULES, per="episode", n_steps=100)
    assert totals.to_frame()["level"].tolist() == [10, 3] and "level: The total per episode." in str(totals)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_all_checkpoints_meet_the_same_scenarios(n_envs):
    callback = AverageRewardEvalCallback(make_vec_env(Walk, n_envs), n_steps=90, per="episode")
    model = STAC("MlpPolicy", Walk(), seed=0)
    for action in 0, 1:
        model.policy.actor.layers[-1].bias.data[:] = 0
        model.policy.actor.layers[-1].bias.data[action] = 50
        model.learn(0, callback)
    long, short = callback.history["eval/reward_per_episode"]
    assert short == pytest.approx(0.3 * long)
