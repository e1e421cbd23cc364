"""`find_policy`. Budgets are in steps, except where the clock is what a test is about."""

import itertools
import threading
import time
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env

from helpers import weights
from sb3_tdac import STAC, TDAC, RunWarning, evaluate_average_reward, find_policy
from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.runners import Budget, EnvRunner
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.search.baselines import ConstantSearch
from tdac_envs import CompiledEnv


def toss(state, params, rng):
    state[0] = rng.random() < 0.3


def guess(state, action, params, rng):
    """Naming the coin pays 1. The best constant action earns 0.7."""
    reward, state[0] = 1.0 * (action[0] == state[0]), rng.random() < 0.3
    return reward, False, (action[0],)


def coin():
    return CompiledEnv(toss, guess, spaces.Dict(coin=spaces.Box(0, 1, (1,))), spaces.Discrete(2), info=["heads"])


def repeated(found, **names):
    exec(found.code, names := {"STAC": STAC, "TDAC": TDAC, "gym": gym, "make_vec_env": make_vec_env} | names)
    return names["model"]


def test_it_beats_the_best_constant_and_the_printed_lines_train_the_same_model(tmp_path):
    before = torch.get_rng_state()
    found = find_policy(coin, n_steps=250_000, workers=1)
    assert torch.equal(before, torch.get_rng_state())
    assert (found.result.verdict, found.result.value, found.result.gain) == ("better", 1, pytest.approx(0.3, abs=0.03))
    assert "constant action 0" in str(found) and found.code.splitlines()[-1] in str(found) and "3 runs" in str(found)
    assert (weights(repeated(found, make_env=coin)) == weights(found.model)).all()
    figure = found.plot(tmp_path / "policy.png", ["$coin_", "call"], ["_tails", "$heads"])
    shares, *_, numbers = figure.axes
    assert (shares.get_xlabel(), shares.get_ylabel()) == ("$coin_", "share of call") and "+4" in figure.get_suptitle()
    assert [text.get_text().strip() for text in shares.get_legend().get_texts()] == ["_tails", "$heads"]
    assert [bar.get_height() for bar in figure.axes[1].patches] == [1, 0, 0, 1]
    assert numbers.get_title() == "The mean per step" and numbers.get_yticklabels()[0].get_text() == "heads"
    assert (tmp_path / "policy.png").read_bytes().startswith(b"\x89PNG")
    found.model.learn(10)


def test_a_perfect_baseline_is_not_beaten_and_a_limit_is_not_broken_for_a_gain():
    def search(**arguments):
        return find_policy(lambda: TimeLimit(coin(), 20), n_steps=20_000, workers=1, **arguments)

    assert search(baseline=lambda seen: seen["coin"][0]).result.verdict != "better"
    found = search(limits={"heads": 0.1})
    heads = found.report.to_frame()["heads"]["found"]
    assert found.result.verdict != "better" and (heads == 0 or found.result.warnings[0].kind == "limit")


def test_dear_steps_go_to_tdac_and_a_seed_repeats_the_search():
    steps = itertools.count()

    def search():
        return find_policy(lambda: Fragile([0], lambda: next(steps)), n_steps=4000, workers=1)

    found = search()
    assert 0.6 * 4000 < found.n_steps < next(steps) <= 4000
    assert isinstance(found.model, TDAC) and found.result.verdict == "better"
    again = search()
    assert (weights(again.model) == weights(found.model)).all() and again.result == found.result


def test_with_dear_steps_a_poor_baseline_does_not_hold_the_search_back():
    """A pupil of this rule is still at -5.3 after these steps, and the optimum is -4.4."""
    make_env = partial(gym.make, "tdac/LostSales-v0", max_episode_steps=400)
    found = find_policy(make_env, baseline=lambda _: 4, n_steps=30_000, workers=1)
    assert "2 runs" in str(found) and "imitate" not in found.code
    assert evaluate_average_reward(found.model, make_env(), 20_000, seed=0).mean > -4.9


def test_it_goes_on_from_an_earlier_result_and_leaves_that_as_it_was(tmp_path):
    first = find_policy("tdac/Pendulum-v0", n_steps=12_000, workers=1)
    before = weights(first.model)
    found = find_policy("tdac/Pendulum-v0", start_from=first, n_steps=12_000, workers=1)
    assert (weights(first.model) == before).all() and found.model.num_timesteps > first.model.num_timesteps
    assert found.result.value > -2
    first.model.save(tmp_path / "first")
    assert (weights(repeated(found, start_from=tmp_path / "first")) == weights(found.model)).all()


def test_the_best_constant_is_found_inside_a_generous_bound():
    def aim(state, action, params, rng):
        return -abs(action[0] - 37) - abs(action[1] - 3), False

    chosen = spaces.Tuple([spaces.Box(0, 5000, (1,), np.int64), spaces.Discrete(9)])
    runner = EnvRunner(CompiledEnv(toss, aim, spaces.Box(0, 1, (1,)), chosen), Goal())
    assert ConstantSearch(runner, Scenarios(1, 2, 5, True), Budget()).best.tolist() == [37, 3]


class Fragile(gym.Wrapper):
    """It calls ``fault`` at each step, if the next of the ``choices`` is 0."""

    def __init__(self, choices, fault):
        super().__init__(TimeLimit(coin(), 20))
        self.fault = fault if next(iter(choices)) == 0 else lambda: None

    def step(self, action):
        self.fault()
        return super().step(action)


def test_a_run_that_fails_is_reported_and_does_not_end_the_search():
    choices = itertools.chain([1, 1, 1, 0], itertools.repeat(1))  # One scores, two compile, and then the runs begin.
    with mock.patch("sb3_tdac.search.search.STAC_STEPS", 10_000):
        found = find_policy(lambda: Fragile(choices, lambda: 1 / 0), n_steps=10_000, workers=1)
    assert "1 of the runs failed, the first with ZeroDivisionError" in str(found) and found.result.verdict == "better"
    choices = itertools.chain([1, 1], itertools.repeat(0))
    with pytest.raises(ZeroDivisionError, match="No run"):
        find_policy(lambda: Fragile(choices, lambda: 1 / 0), n_steps=5000, workers=1)


def test_a_rare_failure_is_counted_and_costs_no_run():
    steps = itertools.count(1)

    def rarely():
        if next(steps) % 1000 == 0:
            raise OverflowError("the solver diverged")

    found = find_policy(lambda: Fragile([0], rarely), n_steps=10_000, workers=1)
    text = " ".join(str(found).split())
    assert f"failed {next(steps) // 1000} times" in text and "The first was OverflowError: the solver diverged" in text
    assert "runs failed" not in text and found.n_steps > 6000 and found.result.value == 1


@pytest.mark.parametrize("words", ["interrupted", "no licence", "hung"])
def test_training_outlives_an_early_ctrl_c_and_a_simulator_that_breaks_or_hangs_for_good(words):
    serial, steps = itertools.count(), itertools.count()

    class Plant(gym.Wrapper):
        """The first scores, and the second compiles."""

        def __init__(self):
            super().__init__(Market(None))
            self.is_trained_on = next(serial) >= 2

        def step(self, action):
            if self.is_trained_on and next(steps) >= 3000:
                time.sleep(60 if words == "hung" else 0)
                raise KeyboardInterrupt if words == "interrupted" else RuntimeError("no licence")
            return super().step(action)

    with mock.patch("sb3_tdac.search.search.GRACE", 0):
        seconds = 3 if words == "hung" else None
        found = find_policy(Plant, baseline=lambda seen: 0, n_steps=100_000, seconds=seconds, workers=1)
    assert found.model.num_timesteps > 0 and found.n_steps > 0 and found.result.verdict == "unclear"
    assert words in str(found)


class Market(gym.Env):
    """Holding pays the sign that is shown. With a seed for the data, it replays one series."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self, data_seed, direction=1, delay=0):
        self.data_seed, self.direction, self.delay = data_seed, direction, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random if self.data_seed is None else np.random.default_rng(self.data_seed)
        self.signs, self.day = np.float32(rng.normal(size=(31, 1))), 0
        return self.signs[0], {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.day += 1
        return (
            self.signs[self.day],
            float(action * self.direction * self.signs[self.day - 1, 0]),
            False,
            self.day == 30,
            {},
        )


def test_the_verdict_comes_from_test_env_and_one_replayed_series_proves_nothing_without_it():
    def search(**arguments):
        return find_policy(lambda: Market(0), baseline=lambda seen: 0, n_steps=6000, workers=1, **arguments)

    alone, named, reversed_ = search(), search(test_env=lambda: Market(0)), search(test_env=lambda: Market(None, -1))
    signs = np.float32(np.random.default_rng(0).normal(size=(31, 1)))[:30]
    exact = np.mean(alone.model.predict(signs, deterministic=True)[0] * signs[:, 0])
    assert exact > 0 and alone.result.gain_interval == pytest.approx((exact, exact))
    assert (alone.result.verdict, alone.result.warnings[0].kind) == ("unclear", "one_scenario")
    assert (named.result.verdict, reversed_.result.verdict) == ("better", "worse")
    assert "come from the simulator that the policy was trained on" in str(alone) and "from test_env" in str(named)
    with pytest.raises(ValueError, match="The model sees"):
        search(test_env="Pendulum-v1")


def test_a_budget_that_buys_no_verdict_is_said_at_once_and_still_trains():
    with pytest.warns(RunWarning, match=r"It would take \d+ seconds or more. The search trains"):
        found = find_policy(lambda: Market(None, delay=0.02), baseline=lambda seen: 0, seconds=2, workers=1)
    assert (found.result.verdict, found.result.warnings[0].kind) == ("unclear", "budget") and found.n_steps >= 10
    assert found.plot().axes


def test_it_closes_its_environments_leaves_no_folders_and_takes_an_id_with_wrappers(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    still_open = set()

    class Counted(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.wrappers.TransformReward(Market(None), lambda reward: 2 * reward))
            still_open.add(self)

        def close(self):
            still_open.discard(self)

    monkeypatch.setitem(gym.registry, "Market-v0", gym.envs.registration.EnvSpec("Market-v0", lambda: Counted()))
    found = find_policy("Market-v0", n_steps=3000, workers=1)
    found.model.env.close()
    assert not still_open and not list(tmp_path.glob("SB3-*"))


def test_auto_counts_whole_episodes_where_they_terminate():
    found = find_policy("CartPole-v1", n_steps=20_000, workers=1)
    assert str(found).startswith("Reward per episode") and found.report["baseline"].value == pytest.approx(9.4, abs=1)


def test_another_process_races_too_and_a_task_that_cannot_travel_stays_here(monkeypatch):
    monkeypatch.setitem(gym.registry, "Coin-v0", gym.envs.registration.EnvSpec("Coin-v0", lambda: coin()))
    found = find_policy(lambda: gym.make("Coin-v0"), n_steps=220_000, workers=2)
    assert "on 2 cores, 3 runs" in str(found) and "fail" not in str(found) and 150_000 < found.n_steps < 220_000
    lock = threading.Lock()
    assert "Only one core was used" in str(find_policy(lambda: lock and Market(None), n_steps=2000, workers=2))


def test_cores_step_a_dear_simulator_side_by_side_as_a_vector_would():
    def make_env():
        return gym.make("Pendulum-v1", max_episode_steps=50)

    found = find_policy(make_env, n_steps=6000, workers=2)
    assert "on 2 cores, 1 run " in str(found) and "make_vec_env(make_env, 2)" in found.code
    assert (weights(repeated(found, make_env=make_env)) == weights(found.model)).all()


def test_no_more_workers_start_than_memory_holds():
    with mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=1e6)):
        assert "only 1 core" in str(find_policy(lambda: Market(None), n_steps=2000, workers=8))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"seconds": -1}, ValueError, "seconds is -1"),
        ({"start_from": "model.zip"}, TypeError, "start_from is a str"),
        ({"n_steps": 0}, ValueError, "n_steps is 0"),
        ({"workers": 0}, ValueError, "workers is 0"),
        ({"per": "hours"}, ValueError, "without 'hours'"),
        ({"per": "episode", "seconds": None, "n_steps": 10**8}, ValueError, "no episode ended"),
        ({"baseline": "today"}, TypeError, "chooses no actions"),
        ({"baseline": lambda seen: seen["stock"]}, KeyError, "policy 'baseline'"),
        ({"make_env": gym.make("CartPole-v1")}, TypeError, "an environment of its own"),
        ({"make_env": "NoSuch-v0"}, ValueError, "cannot be made"),
        ({"make_env": lambda env=gym.make("CartPole-v1"): env}, ValueError, "same environment twice"),  # noqa: B008
    ],
)
def test_bad_input_is_refused_at_once(arguments, error, words):
    with pytest.raises(error, match=words):
        find_policy(**{"make_env": coin, "workers": 1, "seconds": 5, **arguments})
