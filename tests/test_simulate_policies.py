"""`simulate_policies`, against values that are known exactly."""

import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac import STAC, FixedPolicy, simulate_policies
from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.runners import EnvRunner
from sb3_tdac.kernels.scenarios import CHANGES, Scenarios
from sb3_tdac.policies.players import Constant
from tdac_envs import CompiledEnv

ONE = spaces.Box(-np.inf, np.inf, (1,))


def nothing(state, params, rng):
    pass


def shop():
    return gym.make("tdac/LostSales-v0", max_episode_steps=-1)


def up_to(level):
    return lambda stock: min(max(level - stock.sum(), 0), 15)


def serve(state, action, params, rng):
    """Action 1 pays 3 for 2 hours and 1 mishap in 4, and draws more numbers. Action 0 pays 1 for half an hour."""
    noise = rng.normal()
    if action[0] == 1:
        return 3 + noise, False, (2.0, 1.0 * (rng.random() < 0.25))
    return 1 + noise, False, (0.5, 0.0)


def desk():
    return CompiledEnv(nothing, serve, ONE, spaces.Discrete(2), info=["hours", "mishaps"])


def in_python(make):
    return lambda: TransformReward(make(), float)


QUICK_OR_SLOW = {"quick": lambda _: 0, "slow": lambda _: 1}


class Python(gym.Env):
    """Its reward is a function of itself and the action."""

    observation_space, action_space = ONE, spaces.Discrete(2)

    def __init__(self, reward, length=None):
        self.reward, self.length = reward, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.zeros(1, np.float32), self.reward(self, action), False, self.age == self.length, {"age": self.age}


def test_intervals_hold_the_exact_gain_and_pairing_narrows_them():
    exact = shop().unwrapped.average_reward
    values = [exact(lambda stock, n=n: np.clip(n - stock.sum(1), 0, 15).astype(int)) for n in (15, 16)]
    rules = {"low": up_to(15), "high": up_to(16)}
    found = [simulate_policies(shop, rules, seed=seed, n_steps=40_000)["high"] for seed in range(40)]
    assert sum(one.gain_interval[0] < values[1] - values[0] < one.gain_interval[1] for one in found) >= 35
    assert sum(one.interval[0] < values[1] < one.interval[1] for one in found) >= 35
    assert np.std([one.gain for one in found]) < 0.6 * np.std([one.value for one in found])


def test_policies_that_draw_differently_still_meet_the_same_numbers():
    result = simulate_policies(desk, QUICK_OR_SLOW, n_steps=5000)["slow"]
    assert result.gain_interval == pytest.approx((2, 2), abs=1e-6)
    assert result.interval[1] - result.interval[0] > 0.02


@pytest.mark.parametrize("make", [desk, in_python(desk)], ids=["compiled", "python"])
def test_per_and_limits_decide_the_verdict(make):
    def slow(**goal):
        return simulate_policies(make, QUICK_OR_SLOW, n_steps=8000, **goal)["slow"]

    assert slow().verdict == "better"
    hourly = slow(per="hours")
    assert (hourly.verdict, hourly.gain) == ("worse", pytest.approx(1.5 - 2, abs=0.15))
    assert slow(limits={"mishaps": 0.4}).verdict == "better"
    seen = simulate_policies(make, {"slow": QUICK_OR_SLOW["slow"]}, n_steps=8000).to_frame()["mishaps"].item()
    for limit, kind in (0.1, "limit"), (seen, "near_limit"):
        result = slow(limits={"mishaps": limit})
        assert (result.verdict, [doubt.kind for doubt in result.warnings]) == ("unclear", [kind])
    frame = simulate_policies(make, QUICK_OR_SLOW, n_steps=8000, per="hours").to_frame()
    assert frame["mishaps"].tolist() == pytest.approx([0, 0.125], abs=0.02)


def test_a_model_brings_its_own_goal():
    model = STAC("MlpPolicy", desk(), per="hours", limits={"mishaps": -1})
    report = simulate_policies(desk, {"rule": lambda _: 0, "model": model}, n_steps=500)
    assert "Reward per hours" in str(report)
    assert report["model"].warnings[0].kind == "limit"


@pytest.mark.parametrize(
    ("name", "settings", "rule"),
    [
        ("tdac/CrissCross-v0", {}, lambda jobs, action_masks: int(action_masks[1])),
        ("tdac/Pendulum-v0", {"action_repeat": 3}, lambda seen: [-3 * seen[2]]),
        ("tdac/CartPole-v0", {}, lambda seen: int(seen[2] > 0)),
        ("tdac/AccessControl-v0", {}, lambda seen: 0),
    ],
)
def test_both_loops_give_the_same_totals(name, settings, rule):
    runner = EnvRunner(gym.make(name), Goal())
    model = STAC("MlpPolicy", name, seed=0, **settings).learn(3000)
    for player in map(runner.player, (model, rule, Constant(np.zeros(1)))):
        assert player.chooser is not None
        for scenarios in Scenarios(5, 3, 250, True, 50), Scenarios(5, 3, 70, False):
            compiled, chooser, player.chooser = runner.run(player, scenarios).totals[:, :CHANGES], player.chooser, None
            assert runner.run(player, scenarios).totals[:, :CHANGES] == pytest.approx(compiled, rel=1e-3)
            player.chooser = chooser


def test_a_rule_that_means_something_else_in_double_precision_stays_in_python():
    def tenth(state, params, rng):
        state[0] = 0.1

    runner = EnvRunner(CompiledEnv(tenth, serve, ONE, spaces.Discrete(2), info=["hours", "mishaps"]), Goal())
    assert runner.player(lambda seen: int(seen[0] > 0.1)).chooser is None
    assert runner.player(lambda seen: int(seen[0] > 0.2)).chooser is not None


def test_an_episodes_return_and_the_warning_about_terminations():
    rules = {"left": lambda seen: 0, "lean": lambda seen: int(seen[2] + seen[3] > 0)}
    report = simulate_policies("CartPole-v1", rules, n_steps=8000)
    assert report["left"].value == pytest.approx(9.35, abs=0.6)
    assert (report["lean"].verdict, report["lean"].warnings) == ("better", [])
    with pytest.warns(UserWarning, match="per='episode'"):
        result = simulate_policies("CartPole-v1", rules, per="step", n_steps=2000)["lean"]
    assert (result.value, result.verdict, result.warnings[0].kind) == (1, "unclear", "terminations")


def test_a_season_that_ends_by_itself_is_scored_whole():
    report = simulate_policies(lambda: Python(lambda env, a: env.age * a, 300), QUICK_OR_SLOW, n_steps=4000)
    assert report["slow"].value == pytest.approx(150.5)


def test_episodes_that_never_end_have_no_return():
    with pytest.raises(ValueError, match="no episode ended"):
        simulate_policies(desk, QUICK_OR_SLOW, per="episode")

    def stop(state, action, params, rng):
        return 1.0, action[0] == 0

    rules, env = QUICK_OR_SLOW, CompiledEnv(nothing, stop, ONE, spaces.Discrete(2))
    result = simulate_policies(lambda: env, rules, per="episode", n_steps=1000)["slow"]
    assert (result.verdict, result.warnings[0].kind) == ("unclear", "endless_episodes")


def test_a_gain_that_wears_off_is_not_better_and_a_runaway_is_worse():
    def slow(reward):
        return simulate_policies(lambda: Python(reward), QUICK_OR_SLOW, n_steps=8000)["slow"]

    fading, runaway = slow(lambda env, a: a * (1 - env.age / 400)), slow(lambda env, a: -a * env.age)
    assert (fading.verdict, fading.warnings[0].kind) == ("unclear", "unsettled")
    assert (runaway.verdict, runaway.warnings[0].kind) == ("worse", "unsettled")


def test_a_rare_large_cost_seldom_makes_an_equal_policy_better():
    """Eight are expected by the first look, and a symmetric interval is too short where few have come."""

    def gamble(state, action, params, rng):
        return action[0] * (1 - 1000.0 * (rng.random() < 0.001)), False

    env = TimeLimit(CompiledEnv(nothing, gamble, ONE, spaces.Discrete(2)), 10)
    found = [simulate_policies(lambda: env, QUICK_OR_SLOW, seed=seed, n_steps=32_000)["slow"] for seed in range(40)]
    assert sum(one.gain_interval[0] > 0 for one in found) <= 2
    assert [one.verdict for one in found].count("better") <= 2


def test_global_generators_are_paired_and_left_as_they_were():
    def make():
        return Python(lambda env, a: a + random.random() + np.random.normal(), 20)

    before = random.getstate(), np.random.get_state()[1].tolist()
    first, second = (simulate_policies(make, QUICK_OR_SLOW, n_steps=3000)["slow"] for _ in range(2))
    assert first == second
    assert first.gain_interval == pytest.approx((1, 1))
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_sb3s_models_see_what_they_saw_in_training():
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    env.obs_rms.mean[:] = 5
    model = A2C("MlpPolicy", env, seed=0)
    model.policy.action_net.weight.data *= 100
    rules = {"model": model, "fixed": FixedPolicy(model, deterministic=True, vec_normalize=env)}
    rules["rule"] = lambda seen: model.predict(env.normalize_obs(seen), deterministic=True)[0]
    report = simulate_policies(lambda: gym.make("Pendulum-v1", max_episode_steps=10), rules, n_steps=100)
    assert [report["fixed"].gain, report["rule"].gain] == pytest.approx([0, 0], abs=1e-3)


def test_dict_observations_and_actions():
    def pay(state, action, params, rng):
        return action[0] + 10 * action[1], False

    seen, chosen = spaces.Dict(x=ONE), spaces.Dict(amount=spaces.Box(0, 1, (1,)), choice=spaces.Discrete(2))
    env = CompiledEnv(nothing, pay, seen, chosen)
    model = STAC("MultiInputPolicy", env, seed=0)
    action = model.predict({"x": np.zeros(1, np.float32)}, deterministic=True)[0]
    policies = {"rule": lambda seen: {"amount": seen["x"] + 2, "choice": 1}, "model": model}
    report = simulate_policies(lambda: env, policies, n_steps=500)
    assert [report["rule"].value, report["model"].value] == pytest.approx(
        [11, action["amount"][0] + 10 * action["choice"]]
    )
    assert "100% of its actions were outside" in str(report)


@pytest.mark.parametrize(
    ("make", "policy", "error", "words"),
    [
        (shop, lambda stock: 16 if stock[0] > 25 else 15, ValueError, "the policy returned"),
        (shop, lambda stock: 2.5, ValueError, "the policy returned"),
        (shop, lambda stock: None, ValueError, "the policy returned"),
        (shop, lambda stock: 6 if stock[0] < 900 else 1 // int(stock[1] - 6), ZeroDivisionError, "policy 'bad'"),
        (shop, lambda stock: 6 if stock[0] < 900 else 99, ValueError, "the policy returned"),
        ("tdac/CrissCross-v0", lambda jobs: 0, ValueError, "the mask forbids"),
        (shop, "model.zip", TypeError, "Load a saved model"),
        (shop, STAC("MlpPolicy", "CartPole-v1"), ValueError, "The model sees"),
        (lambda: Python(lambda env, a: np.nan), lambda _: 0, ValueError, "At step 1 of an episode"),
    ],
)
def test_a_faulty_policy_or_environment_is_named(make, policy, error, words):
    with pytest.raises(error, match=words):
        simulate_policies(make, {"bad": policy}, n_steps=100_000)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"baseline": "other"}, "names no policy"),
        ({"per": "days"}, "an info without 'days'"),
        ({"limits": {"mishaps": "few"}}, "not a finite number"),
        ({"seconds": 0}, "no time"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        simulate_policies(desk, QUICK_OR_SLOW, **arguments)
