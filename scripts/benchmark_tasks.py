"""
STAC at its defaults beside PPO, on operations problems and on other packages' tasks. It prints Markdown tables.

It needs `pip install gym-electric-motor mobile-env` and the extra `mujoco`. Finished runs are kept, so it resumes.
"""

import argparse
import itertools
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac import STAC, evaluate_average_reward
from sb3_tdac.comparison.runner import Job, run_jobs
from sb3_tdac.core.errors import RunWarning
from scripts.tasks import plants as outside

EVALUATION_SEED = 999_999


class Task(NamedTuple):
    """Both learners get the same `steps`, or else the same `seconds` of one core."""

    group: str
    make: Callable[[], gym.Env]
    score: Callable[[Any, gym.Env], float]
    is_held_out: bool
    steps: int = 0
    seconds: float = 0
    is_scaled: bool = False  # whether the task scales its own observations, so that PPO needs no VecNormalize


class Deployed:
    """A PPO model with the statistics of its VecNormalize."""

    def __init__(self, model: PPO | MaskablePPO) -> None:
        self.model, self.statistics = model, model.get_vec_normalize_env()

    def predict(self, observation: Any, state: Any = None, action_masks: Any = None, **options: Any) -> tuple:
        seen = self.statistics.normalize_obs(observation) if self.statistics else observation
        return self.model.predict(seen, **options, **({} if action_masks is None else {"action_masks": action_masks}))


def gap(model: Any, env: gym.Env) -> float:
    """The exact cost above the optimum, in percent; infinite if the state runs away."""

    def choose(states: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        return model.predict(np.float32(states), deterministic=True, action_masks=masks)[0]

    try:
        reward = env.unwrapped.average_reward(choose)
    except ValueError:
        return math.inf
    return 100 * (reward / env.unwrapped.optimal_average_reward() - 1)


def per_step(model: Any, env: gym.Env, n_steps: int) -> float:
    return evaluate_average_reward(model, env, n_steps, seed=EVALUATION_SEED).mean


def per_episode(model: Any, env: gym.Env) -> float:
    return float(evaluate_policy(model, make_vec_env(lambda: env, seed=EVALUATION_SEED), 20)[0])


def list_tasks() -> dict[str, Task]:
    tasks = {}
    for lead_time, penalty in itertools.product((1, 2, 3, 4), (4, 9, 19, 39)):
        make = partial(gym.make, "tdac/LostSales-v0", lead_time=lead_time, penalty=penalty)
        tasks[f"lead time {lead_time}, penalty {penalty}"] = Task("stock", make, gap, False, seconds=30)
    for load in ("IL", "BL", "IM", "BM", "IH", "BH"):
        make = partial(gym.make, "tdac/CrissCross-v0", load=load)
        tasks[load] = Task("queues", make, gap, False, seconds=60 if "H" in load else 15)
    for name in ("oven", "tank", "machines", "battery", "bakery"):
        score = partial(per_step, n_steps=20_000)
        tasks[name] = Task("written", getattr(outside, name), score, name not in ("oven", "tank"), seconds=10)
    for name in ("Cont-CC-PMSM", "Cont-CC-PermExDc", "Cont-CC-SynRM", "Finite-CC-PermExDc"):
        make, score = partial(outside.motor, f"{name}-v0"), partial(per_step, n_steps=4000)
        tasks[name] = Task("outside", make, score, False, steps=20_480, is_scaled=True)
    make, score = partial(outside.mobile, "mobile-small-central-v0"), partial(per_step, n_steps=1500)
    tasks["mobile-small-central"] = Task("outside", make, score, False, steps=10_240, is_scaled=True)
    for name in ("InvertedPendulum-v5", "Reacher-v5", "FrozenLake-v1", "Taxi-v4"):
        tasks[name] = Task("outside", partial(gym.make, name), per_episode, name != "Taxi-v4", seconds=15)
    return tasks


TASKS = list_tasks()


def with_float_actions(env: gym.Env) -> gym.Env:
    """PPO cannot learn an integer Box, so it gets the range from -1 to 1, rounded."""
    space = env.action_space
    if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer)):
        return env
    half = (space.high - space.low) / 2
    units = spaces.Box(-1, 1, space.shape)
    return TransformAction(env, lambda unit: np.rint(space.low + half * (unit + 1)).astype(space.dtype), units)


def build_ppo(task: Task, seed: int) -> PPO | MaskablePPO:
    """SB3's defaults. Against the clock its rollout is spread over 8 environments, which is faster."""
    n_envs = 8 if task.seconds else 1
    env = make_vec_env(lambda: with_float_actions(task.make()), n_envs, seed)
    if not task.is_scaled:
        env = VecNormalize(env, norm_obs=isinstance(env.observation_space, spaces.Box))
    return (MaskablePPO if env.has_attr("action_masks") else PPO)("MlpPolicy", env, n_steps=2048 // n_envs, seed=seed)


def run(name: str, algo: str, seed: int, _: Path | None = None) -> dict[str, Any]:
    task = TASKS[name]
    model = STAC("MlpPolicy", task.make(), seed=seed) if algo == "stac" else build_ppo(task, seed)
    with warnings.catch_warnings(record=True) as caught:
        if algo == "stac":
            STAC("MlpPolicy", task.make()).learn(2)  # Compiling is not timed.
        started = time.process_time()
        while model.num_timesteps < task.steps or time.process_time() - started < task.seconds:
            model.learn(task.steps or (20_480 if algo == "stac" else 2048), reset_num_timesteps=False)
    alarms = [str(warning.message) for warning in caught if warning.category is RunWarning]
    policy, env = (model, task.make()) if algo == "stac" else (Deployed(model), with_float_actions(task.make()))
    return {"score": task.score(policy, env), "steps": model.num_timesteps, "alarms": alarms}


def _marked(run: dict[str, Any], digits: str) -> str:
    return f"{run['score']:{digits}}" + (" (warned)" if run["alarms"] else "")


def print_tables(results: dict[tuple[str, str], list[dict]]) -> None:
    for group, named in itertools.groupby(TASKS.items(), lambda item: item[1].group):
        print(f"\n{group}\n\n| Task | Held out | STAC | Its seeds | Its steps | PPO | Its steps |\n" + "|---" * 7 + "|")
        for name, task in named:
            cells, digits = [name, "yes" if task.is_held_out else "no"], ".2f" if task.score is gap else ".4g"
            for algo in ("stac", "ppo"):
                runs = results[name, algo] or [{"score": math.nan, "steps": 0, "alarms": []}]
                cells.append(f"{np.mean([run['score'] for run in runs]):{digits}}")
                if algo == "stac":
                    cells.append("; ".join(_marked(run, digits) for run in runs))
                cells.append(f"{round(np.mean([run['steps'] for run in runs]), -3):,.0f}")
            print("|", " | ".join(cells).replace("-0.00", "0.00"), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), help="names, or stock, queues, written or outside")
    parser.add_argument("--seeds", type=int, default=3, help="of STAC")
    parser.add_argument("--ppo-seeds", type=int, default=1)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/tasks"))
    args = parser.parse_args()
    names = [name for name, task in TASKS.items() if {name, task.group} & set(args.tasks)]
    cases = [(seed, name, "stac") for seed in range(args.seeds) for name in names]
    cases += [(seed, name, "ppo") for seed in range(args.ppo_seeds) for name in names]
    jobs = [Job(f"{name} {algo}", seed, partial(run, name, algo), {}) for seed, name, algo in cases]
    results = defaultdict(list)
    for (_, name, algo), done in zip(cases, run_jobs(jobs, args.out, workers=args.workers), strict=True):
        if done.status != "ok":
            raise SystemExit(f"{done.name}, seed {done.seed}: {done.error}")
        results[name, algo].append(done.data)
    print_tables(results)


if __name__ == "__main__":
    main()
