"""`per`, `limits` and composite actions in the evaluation callback and in `compare`."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env

from sb3_tdac import STAC, compare, evaluate_average_reward
from sb3_tdac.callbacks import AverageRewardEvalCallback
from sb3_tdac.cli import main
from tdac_envs import CompiledEnv

ONE = spaces.Box(0, 1, (1,))
pytestmark = pytest.mark.filterwarnings("ignore::sb3_tdac.RunWarning")


def nothing(state, params, rng):
    pass


def work(state, action, params, rng):
    """Per hour the actions pay 2, 1.5 and 4. Only the last has mishaps."""
    choice = int(action[0])
    return (1.0, 3.0, 2.0)[choice], False, ((0.5, 2.0, 0.5)[choice], 1.0 * (choice == 2))


def desk():
    return TimeLimit(CompiledEnv(nothing, work, ONE, spaces.Discrete(3), info=["hours", "mishaps"]), 7)


def mix(state, action, params, rng):
    return action[0] + action[1], False


def mixer():
    return CompiledEnv(nothing, mix, ONE, spaces.Tuple([spaces.Discrete(3), ONE]))


@pytest.mark.parametrize("make", [desk, lambda: make_vec_env(desk, 2)], ids=["compiled", "vector"])
@pytest.mark.parametrize(
    ("own", "given", "values", "best"),
    [
        ({}, {}, [1, 3, 2], 1),
        ({"per": "hours"}, {}, [2, 1.5, 4], 2),
        ({"per": "hours", "limits": {"mishaps": 0.5}}, {}, [2, 1.5, 4], 0),
        ({"per": "hours"}, {"per": "episode"}, [7, 21, 14], 1),
        ({}, {"per": "hours", "limits": {"mishaps": 0.5}}, [2, 1.5, 4], 0),
    ],
)
def test_the_callback_keeps_the_best_by_the_goal(make, own, given, values, best, tmp_path):
    callback = AverageRewardEvalCallback(make(), n_steps=30, best_model_save_path=tmp_path, **given)
    model = STAC("MlpPolicy", desk(), seed=0, **own)
    for action in 2, 1, 0, 2:
        model.policy.actor.layers[-1].bias.data[:] = 0
        model.policy.actor.layers[-1].bias.data[action] = 50
        model.learn(0, callback)
    per = (own | given).get("per", "step")
    assert callback.history[f"eval/reward_per_{per}"] == pytest.approx([values[action] for action in (2, 1, 0, 2)])
    assert callback.history["eval/mishaps"][:2] == pytest.approx([{"step": 1, "hours": 2, "episode": 7}[per], 0])
    assert STAC.load(tmp_path / "best_model").predict(np.zeros(1), deterministic=True)[0] == best
    assert callback.best_mean_reward == pytest.approx(values[best])


def test_the_callbacks_scores_follow_the_exact_costs_of_close_checkpoints():
    env = gym.make("tdac/LostSales-v0", max_episode_steps=-1)
    model, callback, exact = (
        STAC("MlpPolicy", "tdac/LostSales-v0", seed=0).learn(150_000),
        AverageRewardEvalCallback(env),
        [],
    )
    for _ in range(4):
        model.learn(20_000, reset_num_timesteps=False).learn(0, callback, reset_num_timesteps=False)
        exact.append(
            env.unwrapped.average_reward(lambda stock: model.predict(np.float32(stock), deterministic=True)[0])
        )
    assert np.diff(callback.history["eval/reward_per_step"]) == pytest.approx(np.diff(exact), abs=0.015)


def run(make, algos, out, **arguments):
    sizes = {"seeds": 1, "steps": 50, "evaluations": 1, "eval_steps": 50}
    with ThreadPoolExecutor(1) as pool:
        return compare(make, algos, out=out, executor=pool, **sizes, **arguments)


def test_compare_gives_stac_the_goal_and_scores_all_by_it(tmp_path):
    algos, goal = (
        {"safe": lambda _: 0, "risky": lambda _: 2, "stac": "stac"},
        {"per": "hours", "limits": {"mishaps": 0.5}},
    )
    safe, risky, _ = run(desk, algos, tmp_path, **goal).summary
    assert [(row["iqm"], row["met_limits"], row["worst mishaps"]) for row in (safe, risky)] == [(2, 1, 0), (4, 0, 2)]
    model = STAC.load(tmp_path / "models" / "stac" / "seed-0" / "model.zip")
    assert (model.per, model.limits, safe["metric"]) == ("hours", {"mishaps": 0.5}, "reward_per_hours")
    with pytest.raises(ValueError, match="per was 'hours'"):
        run(desk, algos, tmp_path)
    row = run(desk, {"risky": algos["risky"]}, tmp_path / "whole", per="episode", limits={"mishaps": 7}).summary[0]
    assert (row["metric"], row["iqm"], row["met_limits"]) == ("return", 14, 1)


@pytest.mark.parametrize("per", [None, "episode"])
def test_tuple_actions_are_scored_everywhere(per, tmp_path):
    def rule(_):
        return 2, np.float32([0.5])

    make = (lambda: TimeLimit(mixer(), 4)) if per else mixer
    rows = run(make, {"rule": rule, "stac": "stac"}, tmp_path, per=per).summary
    assert (rows[0]["iqm"], rows[1]["ok"]) == (10 if per else 2.5, 1)
    assert evaluate_average_reward(rule, make(), 10).mean == 2.5
    callback = AverageRewardEvalCallback(make(), n_steps=10)
    action = STAC("MlpPolicy", make()).learn(0, callback).predict(np.zeros(1), deterministic=True)[0]
    assert callback.best_mean_reward == pytest.approx(action[0] + action[1][0])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--per", "hours"], "an info without 'hours'"),
        (["--limits", "short = 0.25"], "an info without 'short'"),
        (["--limits", "short=nan"], "not a finite number"),
        (["--limits", "short=0,25"], "write it like short=0.25"),
        (["--limits", "a=1", "--limits", "a=2"], "twice"),
        (["--per", "step", "--metric", "return"], "different scores"),
    ],
)
def test_the_command_refuses_a_bad_goal_before_any_run(flags, words, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["compare", "tdac/LostSales-v0", "--out", str(tmp_path / "out"), *flags]))
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
