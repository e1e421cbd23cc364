"""
`find_policy` beside one plain run of STAC, and how honest and how quick `simulate_policies` is. It prints Markdown.

It needs the extra `mujoco`, and `pip install dynaplex` for that part. Finished runs are kept, so it resumes.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_tdac import STAC, find_policy, simulate_policies
from sb3_tdac.comparison.runner import Job, run_jobs
from scripts.search_tasks import TASKS, Task, exact_gap
from scripts.tasks.operations import empty
from tdac_envs import CompiledEnv

EVALUATION_SEED = 999_999
GROUPS = list(dict.fromkeys(task.group for task in TASKS.values()))
PEERS_TASK = "lead time 4, penalty 39"


def score(task: Task, model: STAC) -> str:
    """The exact gap, or else the reward on futures that no search has seen."""
    if task.gap is not None:
        gap, *limited = np.ravel(task.gap(model))
        return f"{gap:.2f}%" + "".join(f" ({number:.3f})" for number in limited)
    n_steps = 1_000_000 if isinstance(task.make().unwrapped, CompiledEnv) else 12_000
    goal = {"per": "step", "limits": {}, **task.goal}
    result = simulate_policies(task.make, {"model": model}, seed=EVALUATION_SEED, n_steps=n_steps, **goal)["model"]
    doubts = "".join(f" ({doubt.kind})" for doubt in result.warnings)
    return f"{result.value:.4g} ± {np.ptp(result.interval) / 2:.2g}{doubts}"


def search(name: str, seed: int, _: Path, seconds: float = 0, workers: int | None = None) -> dict[str, Any]:
    task = TASKS[name]
    baseline, seconds = task.rule and task.rule(), seconds or task.seconds
    began, spent = time.perf_counter(), time.process_time()
    found = find_policy(task.make, baseline=baseline, seconds=seconds, seed=seed, workers=workers, **task.goal)
    times = {"wall": time.perf_counter() - began, "processor": time.process_time() - spent}
    data = {"verdict": found.result.verdict, "steps": found.n_steps, "printed": str(found), **times}
    if task.group == "stock":
        shop = task.make().unwrapped
        data["rule"] = 100 * (shop.average_reward(shop.best_base_stock()) / shop.optimal_average_reward() - 1)
    return {"score": score(task, found.model), **data}


def plain_run(name: str, seed: int, _: Path) -> dict[str, Any]:
    task = TASKS[name]
    with warnings.catch_warnings(action="ignore"):
        STAC("MlpPolicy", task.make(), **task.goal).learn(2)  # Compiling is not timed.
        model, began = STAC("MlpPolicy", task.make(), seed=seed, **task.goal), time.process_time()
        chunk = 50_000 if model.active_loop == "compiled" else 3000
        while time.process_time() - began < task.seconds:
            model.learn(chunk, reset_num_timesteps=False)
    return {"score": score(task, model), "steps": model.num_timesteps}


def up_to(level: int) -> Callable[[np.ndarray], Any]:
    return lambda stock: min(max(level - stock.sum(), 0), 15)


def _gamble(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple:
    return action[0] * (1 - 10_000.0 * (rng.random() < 1e-4)), False


def _either(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple:
    """The two actions have the same mean, and use the generator in different ways."""
    reward = rng.exponential(1.0) if action[0] == 0 else rng.poisson(4) / 4
    return reward, rng.random() < 0.1


def _coins(step: Callable[..., tuple]) -> gym.Env:
    return CompiledEnv(empty, step, spaces.Box(0, 1, (1,)), spaces.Discrete(2))


def honesty_cases() -> dict[str, tuple[Callable[[], gym.Env], dict[str, Any], dict[str, Any], float]]:
    """The environment, the policies, the arguments and the true gain."""
    shop, either = partial(gym.make, "tdac/LostSales-v0", max_episode_steps=-1), {"a": lambda _: 0, "b": lambda _: 1}
    low, high = (
        shop().unwrapped.average_reward(lambda s, n=n: np.clip(n - s.sum(1), 0, 15).astype(int)) for n in (15, 16)
    )
    rules, queue = {"a": up_to(15), "b": up_to(16)}, partial(gym.make, "tdac/CrissCross-v0")
    first, third = (queue().unwrapped.average_reward(queue().unwrapped.priority_rule(kind)) for kind in (1, 3))
    priorities = {"a": lambda _, action_masks: 1 - action_masks[0], "b": lambda _, action_masks: int(action_masks[1])}
    return {
        "Two base-stock levels": (shop, rules, {"n_steps": 100_000}, high - low),
        "Two priority rules, with masks": (queue, priorities, {"n_steps": 100_000}, third - first),
        "Equal returns from different draws": (
            partial(_coins, _either),
            either,
            {"n_steps": 20_000, "per": "episode"},
            0,
        ),
        "Equal, with a cost of 10,000 in one step of 10,000": (
            partial(_coins, _gamble),
            either,
            {"n_steps": 400_000},
            0,
        ),
    }


def honesty(name: str, n_runs: int, seed: int, _: Path) -> dict[str, Any]:
    make, policies, arguments, truth = honesty_cases()[name]
    results = [simulate_policies(make, policies, seed=seed + run, **arguments)["b"] for run in range(n_runs)]
    covered = sum(result.gain_interval[0] <= truth <= result.gain_interval[1] for result in results)
    return {"truth": truth, "covered": covered, "better": sum(result.verdict == "better" for result in results)}


def speed(seed: int, _: Path, n_steps: int = 500_000) -> dict[str, Any]:
    make = TASKS[PEERS_TASK].make
    model = STAC("MlpPolicy", make(), seed=seed).learn(10)
    simulate_policies(make, {"model": model}, n_steps=10)
    began = time.process_time()
    model.learn(n_steps)
    trained = time.process_time()
    simulate_policies(make, {"model": model}, n_steps=n_steps)
    return {"training": 1e6 * (trained - began) / n_steps, "scoring": 1e6 * (time.process_time() - trained) / n_steps}


def dynaplex(samples: int, rollouts: int, seed: int, _: Path) -> dict[str, Any]:
    """One generation of deep controlled learning, from its own base-stock rule and within its own bounds on orders."""
    import dynaplex as dp
    from dynaplex.modelling import DiscreteDist
    from dynaplex.models import lost_sales

    mdp = lost_sales.LostSalesMDP(39.0, 1.0, 4, DiscreteDist.poisson(5.0))
    sizes = {"n": samples, "m": rollouts, "h": 40, "network": dp.MLP(hidden=[64, 64])}
    with tempfile.TemporaryDirectory() as folder:
        start, options = lost_sales.BaseStockPolicy(mdp=mdp), {"root": folder, "verbose": False, "machine": "laptop"}
        learner, began = (
            dp.DCL(mdp, start, features=lost_sales.LostSalesFeaturizer, **sizes, **options),
            time.process_time(),
        )
        agent = learner.run(1)[-1]
        spent = time.process_time() - began

        def predict(stock: np.ndarray, **_: Any) -> tuple:
            room = np.maximum(mdp.max_system_inv - stock.sum(1, keepdims=True), 0)
            return np.asarray(agent.act({"v": stock}, np.arange(mdp.num_actions) <= room)), None

        return {
            "score": f"{exact_gap(TASKS[PEERS_TASK].make, SimpleNamespace(predict=predict)):.2f}%",
            "processor": spent,
        }


class Runs:
    def __init__(self, out: Path, seeds: int) -> None:
        self.out, self.seeds = out, seeds

    def __call__(self, works: dict[str, Callable[..., dict]], is_alone: bool, seeds: int = 0) -> dict[str, list[dict]]:
        """:param is_alone: Whether each has the machine to itself. If not, each has a core."""
        jobs = [Job(name, seed, work, {}) for seed in range(seeds or self.seeds) for name, work in works.items()]
        with ThreadPoolExecutor(1) as thread:
            runs = run_jobs(jobs, self.out, thread if is_alone else None)
        for run in (run for run in runs if run.error):
            raise SystemExit(f"{run.name}, seed {run.seed}: {run.error}")
        return {name: [run.data for run in runs if run.name == name] for name in works}


def table(head: str, rows: list[list[Any]]) -> None:
    print(
        "",
        f"| {head} |",
        "|---" * (head.count("|") + 1) + "|",
        *(f"| {' | '.join(map(str, row))} |" for row in rows),
        sep="\n",
    )


def each(runs: list[dict], key: str, style: str = "") -> str:
    return "; ".join(format(run[key], style) for run in runs)


def report_tasks(run: Runs, names: list[str], plain_groups: list[str]) -> None:
    found = run({f"{name}, search": partial(search, name) for name in names}, True)
    longest_first = sorted((n for n in names if TASKS[n].group in plain_groups), key=lambda n: -TASKS[n].seconds)
    plain, rows = run({f"{name}, plain": partial(plain_run, name) for name in longest_first}, False), []
    for name in names:
        ours, theirs = found[f"{name}, search"], plain.get(f"{name}, plain", [])
        rule = each(ours[:1], "rule", ".2f") + "%" if "rule" in ours[0] else ""
        rows.append(
            [name, TASKS[name].seconds, each(ours, "score"), each(theirs, "score"), each(ours, "verdict"), rule]
        )
        rows[-1] += [each(ours, "wall", ".0f"), each(ours, "steps", ","), each(theirs, "steps", ",")]
    table("Task | Seconds | Search | One run | Verdict | Baseline | Wall | Its steps | The run's", rows)


def report_honesty(run: Runs, n_runs: int) -> None:
    found = run({f"{name}, {n_runs}": partial(honesty, name, n_runs) for name in honesty_cases()}, False, seeds=1)
    rows = [
        [name.rpartition(",")[0], f"{data['truth']:.3g}", data["covered"], data["better"]]
        for name, (data,) in found.items()
    ]
    table(f"Case | True gain | Covered, of {n_runs} | Called better", rows)


def report_speed(run: Runs) -> None:
    works = {"speed": speed, "one core": partial(search, PEERS_TASK, workers=1)}
    times, one, two = run(works | {f"{PEERS_TASK}, search": partial(search, PEERS_TASK)}, True).values()
    table("A step of training, µs | Of scoring", [[each(times, "training", ".2f"), each(times, "scoring", ".2f")]])
    table(
        "Cores | Steps | Gap",
        [[n, each(runs, "steps", ","), each(runs, "score")] for n, runs in (("1", one), ("all", two))],
    )


def report_dynaplex(run: Runs) -> None:
    works = {"DynaPlex, with its default samples": partial(dynaplex, 5000, 1000)}
    works |= {"DynaPlex, with a twelfth of them": partial(dynaplex, 2000, 200)}
    works |= {
        f"find_policy, {seconds} s": partial(search, PEERS_TASK, seconds=seconds, workers=1) for seconds in (2, 15)
    }
    rows = [[name, each(runs, "processor", ".1f"), each(runs, "score")] for name, runs in run(works, True).items()]
    table("Method | Processor seconds | Gap", rows)


def main() -> None:
    parser, extras = argparse.ArgumentParser(description=__doc__), ["honesty", "speed", "dynaplex"]
    parser.add_argument("--parts", nargs="+", default=GROUPS + extras, help=f"tasks' names, or {GROUPS + extras}")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--runs", type=int, default=200, help="of each case of honesty")
    parser.add_argument("--plain", nargs="*", default=["held-out"], help="the groups that also get a plain run")
    parser.add_argument("--out", type=Path, default=Path("results/search"))
    args = parser.parse_args()
    run = Runs(args.out, args.seeds)
    if names := [name for name, task in TASKS.items() if {name, task.group} & set(args.parts)]:
        report_tasks(run, names, args.plain)
    for part, report in zip(
        extras, (partial(report_honesty, n_runs=args.runs), report_speed, report_dynaplex), strict=True
    ):
        if part in args.parts:
            report(run)


if __name__ == "__main__":
    main()
