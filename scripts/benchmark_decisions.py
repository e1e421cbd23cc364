"""
`evaluate_policies` on problems with known values: coverage, width, false verdicts, and how it scales. Finished runs
are kept, so the script resumes.
"""

import argparse
import os
import subprocess
import sys
import time
import tracemalloc
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

import decision_problems as problems
from sb3_tdac import Transitions, evaluate_policies
from sb3_tdac.comparison.runner import Job, run_jobs

# Each with the number of rows in a log.
PROBLEMS = {
    "lost sales": (problems.lost_sales(), 5000),
    "regulator": (problems.Regulator(), 2500),
    "subscriptions": (problems.Subscriptions(), 3000),
    "garnet": (problems.garnet(), 3000),
    "useless offers": (problems.Subscriptions(effect=0, n_policies=6), 2000),
    "six offers": (problems.Subscriptions(n_policies=6), 46_000),  # which gives about 50,000 transitions
}
METRICS = ("discounted", "reward_per_step")
# What release 0.1.0 documents for each candidate. Every fit does the same work, whatever its target.
OLD_FIT = """
import sys, time, numpy as np
from sb3_tdac import TDRC, Transitions
log, rule = Transitions.load(sys.argv[1]), lambda x: np.where(x[:, 1] < -0.5, 1, 2)
build = lambda: TDRC("MlpPolicy", None, gamma=0.95, target_policy=rule, action_values=True, seed=0)
build().learn_from(log, 1)
began = time.process_time()
build().learn_from(log, 1_000_000).estimate(log.observations[np.unique(log.episode_ids, return_index=True)[1]])
print(time.process_time() - began)
"""


def gamma_of(name: str, metric: str) -> float | None:
    return PROBLEMS[name][0].gamma if metric == "discounted" else None


def evaluate(name: str, metric: str, n_rows: int, traced: bool, seed: int, _: Path) -> dict:
    """:param traced: Whether to measure the memory, which slows the run a little."""
    problem = PROBLEMS[name][0]
    log, began = problem.log(n_rows, seed), time.process_time()
    if traced:
        tracemalloc.start()
    report = evaluate_policies(log, problem.policies(), gamma=gamma_of(name, metric), metric=metric, seed=seed)
    cost = {"seconds": time.process_time() - began, "bytes": tracemalloc.get_traced_memory()[1], "rows": len(log)}
    tracemalloc.stop()
    return cost | {"results": {policy: asdict(result) for policy, result in report.items()}}


def runs(args: argparse.Namespace, name: str, metric: str, seeds: range, times: int = 1, traced: bool = False) -> list:
    settings = {"name": name, "metric": metric, "n_rows": times * PROBLEMS[name][1], "traced": traced}
    jobs = [
        Job("-".join(map(str, settings.values())), s, partial(evaluate, *settings.values()), settings) for s in seeds
    ]
    found = run_jobs(jobs, args.out, workers=args.workers)
    if errors := [run.error for run in found if run.status != "ok"]:
        raise SystemExit(errors[0])
    return [run.data for run in found]


def column(found: list[dict], field: str) -> np.ndarray:
    """`[log, policy]`, and then an interval's two ends."""
    return np.array([[result[field] for result in data["results"].values()] for data in found])


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def covers(found: list[dict], field: str, truths: np.ndarray) -> str:
    """Over all candidates, and then the range of the single candidates' shares."""
    low, high = column(found, field).transpose(2, 0, 1)
    shares = ((low <= truths) & (truths <= high)).mean(axis=0)
    return f"{shares.mean():.0%} ({100 * shares.min():.0f} to {100 * shares.max():.0f})"


def coverage(args: argparse.Namespace) -> None:
    show("Problem", "Metric", "Values covered", "Gains covered", "Width of values", "Of gains", "Warnings")
    for name in args.problems:
        problem, n_rows = PROBLEMS[name]
        for metric in METRICS:
            found, truth = runs(args, name, metric, range(args.logs)), problem.truth(gamma_of(name, metric))
            values, widths = np.array([truth[policy] for policy in found[0]["results"]]), ["", ""]
            if isinstance(problem, problems.Finite):
                least = problem.efficient_errors(gamma_of(name, metric), n_rows)
                for place, field in enumerate(["interval", "gain_interval"]):
                    ratios = np.median(np.ptp(column(found, field), axis=2), axis=0)
                    ratios /= [3.92 * least[policy][place] for policy in found[0]["results"]]
                    widths[place] = f"{ratios.min():.2f} to {ratios.max():.2f}"
            warned = np.mean([bool(result["warnings"]) for data in found for result in data["results"].values()])
            shares = covers(found, "interval", values), covers(found, "gain_interval", values - truth[None])
            show(name, metric, *shares, *widths, f"{warned:.0%}")


def verdicts(args: argparse.Namespace) -> None:
    """Each metric gets half of the logs."""
    found = [
        data
        for k, metric in enumerate(METRICS)
        for data in runs(args, "useless offers", metric, range(k, args.logs, 2))
    ]
    for verdict in ("better", "worse"):
        n_logs = (column(found, "verdict") == verdict).any(axis=1).sum()
        print(f"Some candidate is called {verdict} in {n_logs} of {len(found)} logs.")


def scaling(args: argparse.Namespace) -> None:
    """The ratios of means over two logs of each size."""
    show("Problem", "Rows", "Width", "Time", "Memory")
    for name in args.problems:
        small, large = (runs(args, name, "discounted", range(2), times, traced=True) for times in (1, 10))
        wide, narrow = (np.ptp(column(found, "gain_interval"), axis=2).mean(0) for found in (small, large))
        costs = (sum(data[key] for data in large) / sum(data[key] for data in small) for key in ("seconds", "bytes"))
        rows = f"{PROBLEMS[name][1]:,} to {10 * PROBLEMS[name][1]:,}"
        show(name, rows, f"{(narrow / wide).mean():.2f}", *(f"{cost:.1f}" for cost in costs))


def speed(args: argparse.Namespace) -> None:
    (found,) = runs(args, "six offers", "discounted", range(1))
    print(f"Six candidates on {found['rows']:,} transitions take {found['seconds']:.1f} s.")
    if args.release:
        problem, n_rows = PROBLEMS["six offers"]
        log, path = problem.log(n_rows, 0), args.out.resolve() / "six-offers.npz"
        fields = ["observations", "actions", "rewards", "next_observations"]
        fields += ["terminations", "truncations", "episode_ids"]
        Transitions(**{field: getattr(log, field) for field in fields}).save(path)
        folders = os.pathsep.join(str(args.release.resolve() / part) for part in ("", "envs"))
        command, variables = [sys.executable, "-c", OLD_FIT, path], os.environ | {"PYTHONPATH": folders}
        seconds = float(subprocess.check_output(command, cwd=args.release, env=variables))
        print(f"One TDRC fit of release 0.1.0 takes {seconds:.1f} s.", end=" ")
        print(f"The ratio to six is {found['seconds'] / seconds / 6:.2f}.")


def main() -> None:
    parts = {part.__name__: part for part in (coverage, verdicts, scaling, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS)[:4], choices=list(PROBLEMS))
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--release", type=Path, help="a checkout of release 0.1.0, to time beside this one")
    parser.add_argument("--workers", type=int, help="processes (default: one for each core)")
    parser.add_argument("--out", type=Path, default=Path("results/decisions"))
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
