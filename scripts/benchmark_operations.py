"""
STAC on problems that need `per`, `limits`, a generous bound or many components. It prints a Markdown table.

`per` and `limits` are the only settings. Finished runs are kept, so it resumes.
"""

import argparse
import contextlib
import io
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_tdac import STAC
from sb3_tdac.comparison.runner import Job, run_jobs
from scripts.benchmark_plant import costs
from scripts.tasks import operations as problems


class Row(NamedTuple):
    """`seconds` are of one core, with any imitation. `teacher` makes the rule to imitate first."""

    make: Callable[[], gym.Env]
    gap: Callable[[Any], Any]
    seconds: float
    goal: dict[str, Any] | None = None
    teacher: Callable[[], Callable] | None = None
    n_seeds: int = 5


def _truck(as_box: bool, seconds: float, teacher: Any = None) -> Row:
    return Row(
        partial(problems.joint_replenishment, as_box), problems.joint_replenishment_gap, seconds, teacher=teacher
    )


ROWS = {
    "Maintenance, per hour": Row(problems.maintenance, problems.maintenance_gap, 25, {"per": "hours"}),
    "A season's pricing": Row(problems.pricing, problems.pricing_gap, 15, {"per": "episode"}),
    "A fill rate of 95%": Row(
        problems.fill_rate, problems.fill_rate_gap, 10, {"limits": {"short": problems.MOST_SHORT}}
    ),
    "Orders up to 500": Row(partial(problems.wide_orders, 500), problems.wide_orders_gap, 2),
    "Orders up to 5,000": Row(partial(problems.wide_orders, 5000), problems.wide_orders_gap, 2),
    "One item with a fixed charge": Row(problems.fixed_charge, problems.fixed_charge_gap, 2),
    "Ten items, as a Box": _truck(True, 15),
    "Ten items, as a MultiDiscrete": _truck(False, 40),
    "Ten items, as a Box, after imitate": _truck(True, 20, problems.truck_rule),
    "Ten items, as a MultiDiscrete, after imitate": _truck(False, 20, problems.truck_rule),
    "300 items, in their own units": Row(partial(problems.many_skus, False), problems.many_skus_gap, 20, n_seeds=2),
    "300 items, scaled": Row(partial(problems.many_skus, True), problems.many_skus_gap, 10, n_seeds=2),
    "Haulage, per hour": Row(problems.haulage, problems.haulage_gap, 4, {"per": "hours"}),
    "Selling once": Row(problems.selling, problems.selling_gap, 4, {"per": "episode"}),
    "A queue of at most 3": Row(
        problems.server, problems.server_gap, 8, {"limits": {"waiting": problems.MOST_WAITING}}
    ),
    "Top-ups to a million": Row(problems.cash_machine, problems.cash_machine_gap, 4),
    "Eight pumps": Row(problems.pumps, problems.pumps_gap, 10),
    "Eight pumps, after imitate": Row(problems.pumps, problems.pumps_gap, 10, teacher=problems.pump_rule),
}


def run(name: str, seed: int, _: Path) -> dict[str, Any]:
    row, found = ROWS[name], {}
    STAC("MlpPolicy", row.make(), backend="compiled").learn(2)  # Compiling is not timed.
    model, teacher = STAC("MlpPolicy", row.make(), seed=seed, **row.goal or {}), row.teacher and row.teacher()
    with warnings.catch_warnings(record=True, action="always") as caught, contextlib.redirect_stdout(io.StringIO()):
        started = time.process_time()
        if teacher:
            found["worst"] = costs(model.imitate(teacher), 100).max()
        while time.process_time() - started < row.seconds:
            caught[:] = [one for one in caught if getattr(one.message, "kind", "") != "limits"]  # Only the last counts.
            model.learn(100_000, log_interval=None, reset_num_timesteps=False)
    if teacher:
        found["worst"] = problems.above(found["worst"], problems.simulated_cost(teacher, row.make()))
    gap, *limited = np.atleast_1d(row.gap(model)).tolist()
    return found | {"gap": gap, "limited": limited, "steps": model.num_timesteps, "warned": len(caught) > 0}


def remarks(runs: list[dict[str, Any]]) -> str:
    found = (
        [f"the limited number is at most {max(run['limited'][0] for run in runs):.3g}"] if runs[0]["limited"] else []
    )
    found += [f"the worst 2,000 steps: {max(run['worst'] for run in runs):+.0f}%"] if "worst" in runs[0] else []
    return "; ".join(found + [f"{n} warned" for n in [sum(run["warned"] for run in runs)] if n])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, help="in place of each row's own number")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/operations"))
    args, results = parser.parse_args(), defaultdict(list)
    todo = sorted((seed, name) for name in args.rows for seed in range(args.seeds or ROWS[name].n_seeds))
    jobs = [Job(name, seed, partial(run, name), {}) for seed, name in todo]
    for (_, name), done in zip(todo, run_jobs(jobs, args.out, workers=args.workers), strict=True):
        if done.status != "ok":
            raise SystemExit(f"{done.name}, seed {done.seed}: {done.error}")
        results[name].append(done.data)
    print("| Problem | Seconds | Mean gap | Each seed | Remarks |\n" + "|---" * 5 + "|")
    for name in args.rows:
        gaps = [run["gap"] for run in results[name]]
        each = "; ".join(f"{gap:.2f}" for gap in gaps).replace("-0.00", "0.00")
        print(f"| {name} | {ROWS[name].seconds} | {np.mean(gaps):.2f}% | {each} | {remarks(results[name])} |")


if __name__ == "__main__":
    main()
