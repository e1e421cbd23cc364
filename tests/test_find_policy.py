"""`find_policy`. Its searches are timed, so these tasks are learnt in far less time than they get."""

import itertools
import threading
import time
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from helpers import weights
from sb3_tdac import STAC, RunWarning, find_policy
from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.runners import EnvRunner
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.search import recipes
from sb3_tdac.search.baselines import ConstantSearch
from sb3_tdac.search.recipes import Phase
from sb3_tdac.search.workers import Assignment, Cores, SearchTask, Worker
from tdac_envs import CompiledEnv


def toss(state, params, rng):
    state[0] = rng.random() < 0.3


def guess(state, action, params, rng):
    """Naming the coin pays 1. The best constant action earns 0.7."""
    reward, state[0] = 1.0 * (action[0] == state[0]), rng.random() < 0.3
    return reward, False, (action[0],)


def coin():
    return CompiledEnv(toss, guess, spaces.Dict(coin=spaces.Box(0, 1, (1,))), spaces.Discrete(2), info=["heads"])


def test_it_beats_the_best_constant_and_the_printed_lines_train_the_same_model(tmp_path):
    before = torch.get_rng_state()
    found = find_policy(coin, seconds=3, workers=1)
    assert torch.equal(before, torch.get_rng_state())
    assert (found.result.verdict, found.result.value, found.result.gain) == ("better", 1, pytest.approx(0.3, abs=0.03))
    assert "constant action 0" in str(found) and found.code.splitlines()[-1] in str(found)
    exec(found.code, names := {"STAC": STAC, "make_env": coin, "torch": torch})
    assert (weights(names["model"]) == weights(found.model)).all()
    figure = found.plot(tmp_path / "policy.png", ["$coin_", "call"])
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("$coin_", "call")
    assert (tmp_path / "policy.png").read_bytes().startswith(b"\x89PNG")
    found.model.learn(10)


def test_a_perfect_baseline_is_not_beaten_and_a_limit_is_not_broken_for_a_gain():
    assert find_policy(coin, baseline=lambda seen: seen["coin"][0], seconds=1, workers=1).result.verdict != "better"
    found = find_policy(coin, limits={"heads": 0.1}, seconds=2, workers=1)
    heads = found.report.to_frame()["heads"]["found"]
    assert found.result.verdict != "better" and (heads == 0 or found.result.warnings[0].kind == "limit")


def test_a_run_of_several_phases_on_several_workers_can_be_repeated():
    task, scenarios = SearchTask("tdac/LostSales-v0", Goal(), None), Scenarios(1, 2, 10, False)
    one, other = Worker(task), Worker(task)
    last, first = None, recipes.from_constant(task.default(), one.untrained, np.array([4.0]))
    for worker, phase in (
        (one, first),
        (one, Phase("", 1)),
        (other, Phase("", 2)),
        (other, Phase("", 3, factors={"learning_rate": 0.3})),
    ):
        last = worker.train(Assignment(last, phase, 0.4, scenarios))
    assert [phase.seed for phase in last.recipe] == [0, 2, 3]
    code = recipes.as_code(last.recipe, "MlpPolicy", "gym.make('tdac/LostSales-v0')")
    exec(code, names := {"STAC": STAC, "gym": gym, "torch": torch})
    assert (weights(names["model"]) == weights(last.load())).all()


def test_the_best_constant_is_found_inside_a_generous_bound():
    def aim(state, action, params, rng):
        return -abs(action[0] - 37) - abs(action[1] - 3), False

    chosen = spaces.Tuple([spaces.Box(0, 5000, (1,), np.int64), spaces.Discrete(9)])
    runner = EnvRunner(CompiledEnv(toss, aim, spaces.Box(0, 1, (1,)), chosen), Goal())
    assert ConstantSearch(runner, Scenarios(1, 2, 5, True), 60).best.tolist() == [37, 3]


class Fragile(gym.Wrapper):
    """The environments with these serial numbers call ``fault`` from their fifth step on."""

    def __init__(self, serial, faulty, fault):
        super().__init__(TimeLimit(coin(), 20))
        self.fault, self.steps = fault if next(serial) in faulty else lambda: None, itertools.count()

    def step(self, action):
        if next(self.steps) >= 4:
            self.fault()
        return super().step(action)


def test_a_run_that_fails_is_reported_and_does_not_end_the_search():
    serial = itertools.count()  # The first scores, the second compiles, and the third is the default run's.
    found = find_policy(lambda: Fragile(serial, [2], lambda: 1 / 0), seconds=2, workers=1)
    assert "1 of the runs failed, the first with ZeroDivisionError" in str(found)
    serial = itertools.count()
    with pytest.raises(ZeroDivisionError, match="Every run"):
        find_policy(lambda: Fragile(serial, range(2, 99), lambda: 1 / 0), seconds=2, workers=1)


def test_a_rare_failure_is_counted_and_costs_no_run():
    steps = itertools.count(1)

    def rarely():
        if next(steps) % 1000 == 0:
            raise OverflowError("the solver diverged")

    found = find_policy(lambda: Fragile(itertools.repeat(0), [0], rarely), seconds=2, workers=1)
    text = " ".join(str(found).split())
    assert "The first was OverflowError: the solver diverged" in text and "runs failed" not in text
    assert found.n_steps > 1000 and found.result.value > 0


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError("no licence")])
def test_training_outlives_an_early_ctrl_c_and_a_simulator_that_breaks_for_good(fault):
    serial, steps = itertools.count(), itertools.count()

    class Plant(gym.Wrapper):
        """The first scores, and the second compiles."""

        def __init__(self):
            super().__init__(Market(None))
            self.is_trained_on = next(serial) >= 2

        def step(self, action):
            if self.is_trained_on and next(steps) >= 3000:
                raise fault
            return super().step(action)

    with mock.patch("sb3_tdac.search.search.SCORING", 1e-4):
        found = find_policy(Plant, baseline=lambda seen: 0, seconds=600, workers=1)
    assert 2900 < found.model.num_timesteps < 3100 and found.result.verdict == "unclear"
    assert ("interrupted" if fault is KeyboardInterrupt else "no licence") in str(found)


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
        return find_policy(lambda: Market(0), baseline=lambda seen: 0, seconds=1.5, workers=1, **arguments)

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
    found = find_policy("Market-v0", seconds=1, workers=1)
    found.model.env.close()
    assert not still_open and not list(tmp_path.glob("SB3-*"))


def test_auto_counts_whole_episodes_where_they_terminate():
    found = find_policy("CartPole-v1", seconds=1, workers=1)
    assert str(found).startswith("Reward per episode") and found.report["baseline"].value == pytest.approx(9.4, abs=1)


def test_another_process_trains_from_a_lambda_and_a_task_that_cannot_travel_stays_here(monkeypatch):
    monkeypatch.setitem(gym.registry, "Coin-v0", gym.envs.registration.EnvSpec("Coin-v0", lambda: coin()))
    cores = Cores(SearchTask(lambda: gym.make("Coin-v0"), Goal(), None), 2)
    try:
        cores.remote[0].started.result()
        assert cores.remote[0].call("train", Assignment(None, Phase(""), 0.2, Scenarios(1, 2, 10, True))).n_new > 0
        cores.remote[0]._pool.submit(exec, "import sb3_tdac.search.workers as own; own._own.clear()").result()
        assert cores.remote[0].call("train", Assignment(None, Phase(""), 0.1, None)).n_new > 0  # as if it were new
    finally:
        cores.close()
    lock = threading.Lock()
    assert "Not every core was used" in str(find_policy(lambda: lock and coin(), seconds=0.5, workers=2))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"seconds": -1}, ValueError, "seconds is -1"),
        ({"workers": 0}, ValueError, "workers is 0"),
        ({"per": "hours"}, ValueError, "without 'hours'"),
        ({"per": "episode"}, ValueError, "no episode ended"),
        ({"baseline": "today"}, TypeError, "chooses no actions"),
        ({"baseline": lambda seen: seen["stock"]}, KeyError, "policy 'baseline'"),
        ({"make_env": gym.make("CartPole-v1")}, TypeError, "an environment of its own"),
        ({"make_env": "NoSuch-v0"}, ValueError, "cannot be made"),
        ({"make_env": lambda env=gym.make("CartPole-v1"): env}, ValueError, "same environment twice"),  # noqa: B008
    ],
)
def test_bad_input_is_refused_at_once(arguments, error, words):
    with pytest.raises(error, match=words):
        find_policy(**{"make_env": coin, "workers": 1, **arguments})
