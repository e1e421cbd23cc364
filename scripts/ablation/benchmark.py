"""
What each of STAC's and TDAC's mechanisms buys: the defaults with one switched off at a time.

It prints a Markdown table. Each runs on the case that it was made for. Finished runs are kept, so it resumes.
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

from sb3_tdac import STAC, TDAC
from sb3_tdac.comparison.runner import Job, run_jobs
from scripts.ablation.cases import CASES

# For each mechanism: its own case, and the fields of `Tuning` or the arguments that switch it off.
OFF: dict[str, tuple[str, dict[str, Any]]] = {
    "Normalised steps": ("Pendulum", {"step_rule": "sgd", "learning_rate": 3e-3, "critic_learning_rate": 3e-3}),
    "Normalised observations": ("lost sales", {"normalize_observations": False}),
    "The rewards' unit": ("lost sales", {"normalize_rewards": False}),
    "Traces": ("CartPole", {"trace_decay": 0.0}),
    "The entropy term": ("lost sales", {"ent_coef": 0.0, "entropy_floor": 0.0}),
    "The floor on exploring": ("Pendulum, with PPO's arguments", {"entropy_floor": 0.0}),
    "The bound on the actor's step": ("Pendulum, with PPO's arguments", {"step_bound": 1e9}),
    "The growing horizon": ("300 items", {"horizon_growth": 0}),
    "The search on flat rewards": ("mountain car", {"search_flat_rewards": False}),
    "Cutting outliers": ("a wild later reward", {"outlier": inf}),
    "Following a jump": ("a new charge of 10,000", {"follows_jumps": False}),
    "Capping the loss of unlikely actions": ("a large fine", {"unlikely_loss": inf}),
    "Falling rates": ("lost sales, for longer", {"youth": inf}),
    "Averaging": ("lost sales, for longer", {"averaging": inf}),
    "Restarting on a change": ("a flipped actuator", {"restarts": False}),
    "The logarithmic scale": ("orders up to 5,000", {"has_log_scale": False}),
    "Widening": ("an auction", {"widens": False}),
    "The gate": ("a fixed charge", {"policy_kwargs": {"gate": False}}),
}
OFF_IN_TDAC: dict[str, tuple[str, dict[str, Any]]] = {
    "Two critics": ("TDAC on the lander", {"policy_kwargs": {"n_critics": 1}}),
    "LayerNorm": ("TDAC on Pendulum", {"policy_kwargs": {"layer_norm": False}}),
    "Target networks": ("TDAC on CartPole", {"tau": 1.0}),
    "Three-step returns": ("TDAC on CartPole", {"n_steps": 1}),
    "Cutting returns": ("TDAC on the cliff", {"cuts_returns": False}),
    "Temporally extended exploration": ("TDAC on mountain car", {"search_share": 0.0}),
    "A high first entropy": ("TDAC on Taxi", {"search_entropy": 0.3}),
    "A draw after doing nothing": ("TDAC on a fixed charge", {"patience": inf}),
    "Dropping the first rows": ("TDAC on lost sales", {"window": 1.0, "forgetting": 1.0}),
    "A falling rate and a growing batch": ("TDAC on lost sales", {"rate_age": inf, "largest_batch": 32}),
    "Averaging the actor": ("TDAC on lost sales", {"averaging": 1e9}),
    "Self-imitation": ("TDAC on a fixed charge", {"self_imitation": 0.0}),
    "Critics that see departures": ("TDAC after a bad PID, in per cent", {"sees_departures": False}),
    "A pupil's slow start": ("TDAC after a good PID, at its worst", {"warm_up": 1.0}),
    "A pupil's anchor": ("TDAC after a good PID, at its worst", {"pull": 0.0}),
    "Holding it in far states": ("TDAC after a good PID, at its worst", {"far": 1.0}),
    "Letting it follow": ("TDAC after a bad PID, at its end", {"anchor_rate": 0.0}),
}
OFF |= OFF_IN_TDAC


def build(changes: dict[str, Any], seed: int, env: Any, learner: Any = STAC, **arguments: Any) -> STAC | TDAC:
    fields = vars(learner._tuning).keys()
    tuning = dataclasses.replace(learner._tuning, **{key: changes[key] for key in changes.keys() & fields})
    kind = type(learner.__name__, (learner,), {"_tuning": tuning})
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
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/ablation"))
    args = parser.parse_args()
    pairs = {(OFF[name][0], mechanism) for name in args.mechanisms for mechanism in (name, "")}
    todo = [(*pair, seed) for seed in range(args.seeds) for pair in sorted(pairs)]
    jobs = [Job(f"{case}, {name or 'defaults'}", seed, partial(run, case, name), {}) for case, name, seed in todo]
    costs = defaultdict(list)
    for (case, name, _), done in zip(todo, run_jobs(jobs, args.out, workers=args.workers), strict=True):
        if done.status != "ok":
            raise SystemExit(f"{done.name}, seed {done.seed}: {done.error}")
        costs[case, name].append(done.data["cost"])
    print("| Mechanism | Its case | With it | Without |\n|---|---|---|---|")
    for name in args.mechanisms:
        case = OFF[name][0]
        print(f"| {name} | {case} | {cell(costs[case, ''])} | {cell(costs[case, name])} |")


if __name__ == "__main__":
    main()
