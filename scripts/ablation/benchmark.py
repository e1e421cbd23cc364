"""
What each of STAC's mechanisms buys: the defaults with one switched off at a time. It prints a Markdown table.

Each runs on three general tasks, and on the case that it was made for. Finished runs are kept, so it resumes.
"""

import argparse
import contextlib
import dataclasses
import io
import warnings
from collections import defaultdict
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from sb3_tdac import STAC
from sb3_tdac.comparison.runner import Job, run_jobs
from sb3_tdac.stac.tuning import Tuning
from scripts.ablation.cases import CASES

GENERAL = ("Pendulum", "CartPole", "lost sales")
# For each mechanism: its own case, and the fields of `Tuning` or the arguments that switch it off.
OFF: dict[str, tuple[str, dict[str, Any]]] = {
    "Normalised steps": ("Pendulum", {"step_rule": "sgd", "learning_rate": 3e-3, "critic_learning_rate": 3e-3}),
    "Normalised observations": ("lost sales", {"normalize_observations": False}),
    "The rewards' unit": ("lost sales", {"normalize_rewards": False}),
    "Traces": ("CartPole", {"trace_decay": 0.0}),
    "The entropy term": ("lost sales", {"ent_coef": 0.0}),
    "Automatic idle steps": ("a tank that can trip", {"idle_reward": 0.0}),
    "The search on flat rewards": ("mountain car", {"search_flat_rewards": False}),
    "Quick forgetting": ("a wild first reward", {"forgetting": 3.0}),
    "Cutting outliers": ("a wild later reward", {"outlier": inf}),
    "Following a jump": ("a new charge of 10,000", {"follows_jumps": False}),
    "Following a persistent error": ("a new charge of 1", {"persistence": 0.0}),
    "Softening long shots": ("a large fine", {"long_shot_loss": inf}),
    "The stake in the unit": ("CartPole, for longer", {"keeps_stake": False}),
    "The anchor": ("300 items", {"anchor": 0.0}),
    "A long episode's memory": ("a busy queue", {"long_episode": inf}),
    "A short episode's memory": ("300 items", {"episode_memory": inf}),
    "Falling rates": ("lost sales, for longer", {"youth": inf}),
    "Averaging": ("lost sales, for longer", {"averaging": inf}),
    "Restarting on a change": ("a flipped actuator", {"restarts": False}),
    "Trying ranges": ("orders up to 5,000", {"first_radius": inf}),
    "Pacing a narrow mean": ("orders up to 5,000", {"full_pace_spread": 1e-9}),
    "A teacher's age": ("after a good PID", {"teacher_age": 0.0}),
    "Less exploring after a teacher": ("after a rule for ten items", {"keeps_together": False}),
    "The gate": ("a fixed charge", {"policy_kwargs": {"gate": False}}),
}
# These change nothing in the general tasks.
ONLY_OWN = ("a tank", "mountain", "orders up to", "after a", "a busy", "a flipped", "a fixed")


def build(changes: dict[str, Any], seed: int, env: Any, **arguments: Any) -> STAC:
    fields = {field.name for field in dataclasses.fields(Tuning)}
    kind: Any = type("STAC", (STAC,), {"_tuning": Tuning(**{key: changes[key] for key in changes.keys() & fields})})
    arguments |= {key: changes[key] for key in changes.keys() - fields}
    return kind("MlpPolicy", env, seed=seed, backend="compiled", **arguments)


def run(case: str, mechanism: str, seed: int, _: Path) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return {"cost": min(CASES[case](partial(build, OFF[mechanism][1] if mechanism else {}, seed)), 1e9)}


def cell(costs: list[float]) -> str:
    if not costs:
        return ""
    digits = 0 if abs(np.mean(costs)) >= 100 else 1 if abs(np.mean(costs)) >= 10 else 2
    return f"{np.mean(costs):,.{digits}f} ± {np.std(costs, ddof=1) / len(costs) ** 0.5:,.{digits}f}".replace("-", "−")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mechanisms", nargs="+", choices=OFF, default=list(OFF))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--own-only", action="store_true", help="leave out the general tasks")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/ablation"))
    args, pairs = parser.parse_args(), set()
    for name in args.mechanisms:
        own = OFF[name][0]
        cases = [own, *(() if args.own_only or own.startswith(ONLY_OWN) else GENERAL)]
        pairs |= {(case, mechanism) for case in cases for mechanism in (name, "")}
    todo = [(*pair, seed) for seed in range(args.seeds) for pair in sorted(pairs)]
    jobs = [Job(f"{case}, {name or 'defaults'}", seed, partial(run, case, name), {}) for case, name, seed in todo]
    costs = defaultdict(list)
    for (case, name, _), done in zip(todo, run_jobs(jobs, args.out, workers=args.workers), strict=True):
        if done.status != "ok":
            raise SystemExit(f"{done.name}, seed {done.seed}: {done.error}")
        costs[case, name].append(done.data["cost"])
    print("| Without |", " | ".join(GENERAL), "| Its own case | With it | Without |\n" + "|---" * 7 + "|")
    print("| Nothing |", " | ".join(cell(costs[case, ""]) for case in GENERAL), "| | | |")
    for name in args.mechanisms:
        own = OFF[name][0]
        cells = [*(cell(costs[case, name]) for case in GENERAL), own, cell(costs[own, ""]), cell(costs[own, name])]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
