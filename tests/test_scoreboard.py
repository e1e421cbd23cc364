"""The scoreboard's scorers, statistics and bookkeeping, each against an answer that is worked out another way."""

import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from helpers import ROOT
from test_examples import script

sys.path.append(str(ROOT))
from scripts.scoreboard import anchors, results, statistics, tables
from scripts.scoreboard.results import Result, Row
from scripts.tasks.catalog import HELD_OUT, TASKS
from scripts.tasks.scoring import Rule, play


class Countdown(gym.Env):
    """An episode lasts 2 steps if its seed is even, and otherwise 4. A step pays the action, and takes 3 hours."""

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(9)

    def reset(self, seed=None, options=None):
        self.left = 2 + 2 * (seed % 2)
        return np.float32([self.left]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.left]), action, self.left == 0, False, {"hours": 3, "fuel": 6}


@pytest.mark.parametrize(("per", "units"), [("episode", 4), ("step", 12), ("hours", 36)])
def test_whole_episodes_are_counted_in_the_tasks_unit(per, units):
    envs, rule = [Countdown(), Countdown()], Rule(lambda seen: int(seen[0]))
    outcome = play(rule, envs, episodes=2, per=per, limited="fuel", seed=0)
    assert outcome == pytest.approx((2 * (3 + 10) / units, 72 / units, 4))


RULES = {
    "maintenance": lambda wear: 5 if wear[0] > 5 else 2,
    "pricing": lambda seen: 4,
    "haulage": lambda load: int(load[0] > 8 * load[1]),
    "selling": lambda offer: int(offer[0] > 70),
    "put": lambda seen: int(seen[0] < -0.08),
    "server": lambda queue: min(int(queue[0]) + 1, 4),
    "fill-rate": lambda stock: 20 * int(stock[0] < 10),
    "orders-to-5000-floats": lambda stock: np.float32([max(15.5 - stock.sum(), 0)]),
    "fixed-charge-floats": lambda stock: np.float32([50.5 * (stock[0] < 8)]),
    "signed-transfers": lambda balance: np.int64(-balance * (abs(balance[0]) > 6)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_an_exact_solver_agrees_with_its_simulator(name):
    task, rule = TASKS[name], Rule(RULES[name])
    length = {"episodes": 100} if task.per == "episode" else {"steps": 4000}
    env, exact = task.make(), task.solver().evaluate(rule)
    samples = [
        play(rule, [env], per=task.per, limited=task.limit[0], seed=1000 * seed, **length)[:2] for seed in range(12)
    ]
    errors = abs(np.mean(samples, axis=0) - exact[:2])
    assert (errors <= 4 * stats.sem(samples)).all() and errors[0] < 0.06 * abs(exact.value)
    assert exact.value < anchors.anchors()[name]["reference"] or exact.limited > task.limit[1]


def test_every_task_has_a_reference_above_its_floor_and_a_third_of_the_families_are_held_out():
    assert list(anchors.anchors()) == list(TASKS)
    for name, task in TASKS.items():
        levels = anchors.anchors()[name]
        assert levels["floor"] < levels["reference"] == pytest.approx(task.best_known or levels["reference"]), name
    families = {task.family for task in TASKS.values()}
    assert families > HELD_OUT and len(HELD_OUT) / len(families) == pytest.approx(1 / 3, abs=0.04)


def test_the_interquartile_mean_is_a_trimmed_mean_in_which_each_row_weighs_the_same():
    few, many = np.split(np.random.default_rng(0).random(16), [4])
    assert statistics.interquartile_mean([few, many]) == pytest.approx(stats.trim_mean([*few.repeat(3), *many], 0.25))


def test_holms_correction():
    assert statistics.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def result(values, task="cartpole", label="old", commit="a", first=0, **facts):
    runs = {first + seed: {"value": value, **facts} for seed, value in enumerate(values)}
    return Result(label, Row(task, "stac", 100_000), commit, "a machine", runs)


def test_a_failed_run_and_one_that_breaks_the_limit_score_nothing():
    best = anchors.anchors()["server"]["reference"]
    assert result([best, None], "server", limited=2.9).scores() == pytest.approx([1, 0])
    assert result([best], "server", limited=3.5).scores() == [0]


def test_a_comparison_finds_a_shift_and_new_disasters_but_not_noise():
    def verdict(old, new):
        text, n_worse = tables.comparison([(result(old), result(new, label="new"))])
        return text.rpartition("Rows: 1 ")[2], n_worse

    first, second = np.random.default_rng(0).normal(490, 3, (2, 30))
    assert verdict(first, first) == ("identical.", 0)
    assert verdict(first, second) == ("within noise.", 0)
    assert verdict(first, second + 5) == ("better.", 0)
    assert verdict(first, [*second[:22] + 2, *[None] * 8]) == ("WORSE.", 1)
    assert verdict(first[:3], second[:3] - 300) == ("too few seeds to tell.", 0)


def test_runs_of_different_commits_never_share_a_row(tmp_path):
    def stored():
        (row,) = results.read(tmp_path / "runs").values()
        return row.values().tolist()

    for one in result([1]), result([2], first=1):
        results.append(tmp_path / "runs", one)
    assert stored() == [1, 2]
    results.append(tmp_path / "runs", result([3], commit="b", first=2))
    assert stored() == [3]


def test_the_docs_tables_are_those_of_the_committed_results():
    published = list(results.read(results.PUBLISHED).values())
    pages = [path.read_text(encoding="utf-8") for path in tables.DOCS.glob("*.md")]
    assert published and any(map(tables.MARKED.search, pages))
    assert [tables.filled(page, published) for page in pages] == pages, "run python -m scripts.scoreboard publish"


@pytest.mark.slow
def test_the_command_runs_resumes_and_compares(tmp_path):
    def run(label, n_seeds):
        options = "--tasks", "cartpole", "--budget", "2000", "--envs", "1", "2", "--workers", "2"
        script("scoreboard", "run", *options, "--label", label, "--seeds", n_seeds, cwd=tmp_path)
        return [json.loads(line) for line in (tmp_path / "results" / "scoreboard.jsonl").read_text().splitlines()]

    first = run("one", "1")
    more = run("one", "2")
    assert (len(first), len(more)) == (2, 4) and more[:2] == first
    script("scoreboard", "repeat", "one", "--label", "other", "--workers", "2", cwd=tmp_path)
    assert "Rows: 2 identical." in script("scoreboard", "compare", "one", "other", cwd=tmp_path)
