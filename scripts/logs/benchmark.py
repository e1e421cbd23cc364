"""
`find_policy` from logs, scored on the systems that made them. Results are kept, so a stopped run goes on.

The third-party plants need `tclab`, `gym-electric-motor` and `pcgym`, and their peer needs `d3rlpy`.
"""

import argparse
import contextlib
import io
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from stable_baselines3 import SAC

from sb3_tdac import Transitions, find_policy, simulate_policies
from scripts.logs import traps as log_traps
from scripts.logs.plants import PLANTS
from scripts.logs.tasks import (
    BAD_PID,
    GOOD_PID,
    Plant,
    base_stock,
    customer_log,
    customer_value,
    pid,
    record,
    rescue,
    shop,
)
from scripts.tasks.plants import oven

PEER_HISTORY, PEER_UPDATES = 5, 10_000


def searched(
    log: Transitions, seed: int, args: argparse.Namespace, seconds: float = 0, **more: Any
) -> tuple[Any, dict]:
    began = time.perf_counter()
    found = find_policy(log, seconds=seconds or args.seconds, seed=seed, workers=args.workers, **more)
    result, by_rows = found.result, "by evaluate_policies" in " ".join(str(found).split())
    said = {"verdict": result.verdict, "warnings": [doubt.kind for doubt in result.warnings], "by rows": by_rows}
    told = {"gain": result.gain, "low": result.gain_interval[0], "high": result.gain_interval[1]}
    return found, said | told | {"seconds": time.perf_counter() - began, "steps": found.n_steps}


def swing_ups(model: Any) -> float:
    """The mean return of the same 200 episodes."""
    return simulate_policies("tdac/Pendulum-v0", {"it": model}, per="episode", n_steps=40_000)["it"].value


def pendulum(seed: int, args: argparse.Namespace) -> dict:
    found, said = searched(Transitions.collect("Pendulum-v1", None, 500, seed=seed), seed, args)
    return {"score": swing_ups(found.model)} | said


def sac(n_steps: int, seed: int, args: argparse.Namespace) -> dict:
    """It learns live, with the rate that RL Zoo has for this task."""
    return {"score": swing_ups(SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed).learn(n_steps))}


def oven_pid(gains: tuple[float, float, float], seed: int, args: argparse.Namespace) -> dict:
    """The score is the cost above that of the PID without its noise, in per cent."""
    found, said = searched(record(oven(), pid(*gains), 8640, 0.1, seed), seed, args)
    report = simulate_policies(oven, {"pid": pid(*gains), "found": found.model}, n_steps=1_000_000)
    return {"score": 100 * (report["found"].value / report["pid"].value - 1)} | said


def lost_sales(seed: int, args: argparse.Namespace) -> dict:
    """The score is the exact cost above the optimum, in per cent."""
    found, said = searched(record(shop(), base_stock(16), 3000, 1.5, seed), seed, args)
    exact: Any = shop().unwrapped
    if found.model.history or found.model.action_repeat > 1:
        value = simulate_policies(shop, {"found": found.model}, n_steps=8_000_000)["found"].value
    else:
        value = exact.average_reward(lambda stocks: found.model.predict(stocks, deterministic=True)[0])
    return {"score": 100 * (value / exact.optimal_average_reward() - 1)} | said


def customers(seed: int, args: argparse.Namespace) -> dict:
    """The score is the share of the rescue rule's gain, in per cent."""
    found, said = searched(customer_log(seed), seed, args, gamma=0.95)
    logged, best, own = map(customer_value, (None, rescue, found.policy))
    return {"score": 100 * (own - logged) / (best - logged)} | said


def outside(plant: Plant, seed: int, args: argparse.Namespace) -> dict:
    """The score is the cost above that of the controller without its noise, in per cent."""
    found, said = searched(plant.log(seed), seed, args)
    scores = plant.scores(found)
    return {"score": 100 * (scores["found"] / scores["without noise"] - 1)} | scores | said


def td3_bc(plant: Plant, seed: int, args: argparse.Namespace) -> dict:
    """From the whole log, with scaled numbers. It sees the last few readings and actions too."""
    import d3rlpy

    log, space = plant.log(seed), plant.make_env().action_space
    frames = np.hstack([log.observations, np.roll(log.actions, 1, axis=0)])
    stacked = np.hstack([np.roll(frames, lag, axis=0) for lag in range(PEER_HISTORY)])
    cuts = log.truncations | (np.arange(len(log)) == len(log) - 1)
    scalers = {
        "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
        "action_scaler": d3rlpy.preprocessing.MinMaxActionScaler(space.low, space.high),
        "reward_scaler": d3rlpy.preprocessing.StandardRewardScaler(),
    }
    d3rlpy.seed(seed)
    with contextlib.redirect_stdout(io.StringIO()):
        data = d3rlpy.dataset.MDPDataset(stacked, log.actions, log.rewards, log.terminations, cuts & ~log.terminations)
        peer = d3rlpy.algos.TD3PlusBCConfig(**scalers).create()
        peer.fit(
            data, PEER_UPDATES, PEER_UPDATES, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False
        )

    def controller(env: Any) -> Callable:
        past, last = [], [log.actions.mean(0)]

        def control(seen: np.ndarray) -> np.ndarray:
            past[:] = ([np.append(seen, last[0])] * (1 if past else PEER_HISTORY) + past)[:PEER_HISTORY]
            last[0] = peer.predict(np.concatenate(past, dtype=np.float32)[None])[0]
            return last[0]

        return control

    return {"score": 100 * (plant.value(controller) / plant.value(plant.controller) - 1)}


def trap(kind: str, seed: int, args: argparse.Namespace) -> dict:
    """The score is the true gain over the logged policy, in per cent of its value."""
    task = log_traps.task(kind, seed)
    found, said = searched(task.log(seed), seed, args, args.trap_seconds, gamma=task.gamma)
    scores = task.scores(found)
    return {"score": 100 * (scores["found"] - scores["logged"]) / abs(scores["logged"])} | scores | said


def cases(args: argparse.Namespace) -> Iterator[tuple[str, str, Callable[..., dict], int]]:
    """Each part, name, function and number of seeds."""
    yield "targets", "Pendulum", pendulum, args.seeds
    yield "targets", "oven, bad PID", partial(oven_pid, BAD_PID), args.seeds
    yield "targets", "oven, good PID", partial(oven_pid, GOOD_PID), args.seeds
    yield "targets", "lost sales", lost_sales, args.seeds
    yield "targets", "customers", customers, args.seeds
    yield from (("outside", name, partial(outside, plant), args.seeds) for name, plant in PLANTS.items())
    yield from (("peers", f"Pendulum, SAC after {n:,}", partial(sac, n), args.peer_seeds) for n in (500, 10_000))
    yield from (("peers", f"{name}, TD3+BC", partial(td3_bc, plant), args.peer_seeds) for name, plant in PLANTS.items())
    yield from (("traps", kind, partial(trap, kind), args.trap_seeds) for kind in log_traps.KINDS)


def summarise(rows: pd.DataFrame) -> None:
    for (part, name), own in rows.groupby(["part", "name"], sort=False):
        line = (
            f"{part}: {name}: {own.score.mean():.1f} ({own.score.min():.1f} to {own.score.max():.1f}), {len(own)} logs"
        )
        if part != "peers":
            warned = own.warnings.explode().value_counts().to_dict()
            line += f"; {own.verdict.value_counts().to_dict()}, {own['by rows'].sum()} by rows, warnings {warned}"
            line += f"; {own.seconds.mean():.0f} s, {own.steps.mean():,.0f} steps"
        print(line)
    if len(traps := rows[rows.part == "traps"]):
        to_beat, is_called = traps.filter(["logged", "without noise"]).max(axis=1), traps.verdict == "better"
        is_worse, gains = traps.found < to_beat, traps.found - traps.logged
        silent = traps.warnings.map(len) == 0
        print(
            f"Of {len(traps)} logs, {is_worse.sum()} gave a policy that is worse than the logged one, with or without "
            f"its noise, and {(is_worse & is_called).sum()} of those were called better. Of the others, "
            f"{(is_called & ~is_worse).sum()} were. With no warning, "
            f"{(silent & (traps.low <= gains) & (gains <= traps.high)).sum()} of {silent.sum()} intervals were right, "
            f"and {(silent & (gains > traps.high)).sum()} understated the gain."
        )
        kinds = {"Logs": True, "Worse": is_worse, "Worse, called better": is_worse & is_called}
        kinds |= {"Others called better": is_called & ~is_worse, "With a warning": ~silent}
        print(traps.assign(**kinds).groupby("name", sort=False)[list(kinds)].sum().to_string())


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["targets", "outside", "peers", "traps"]
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--names", nargs="+", help="only the cases whose name holds one of these")
    for name, default in ("seeds", 5), ("peer-seeds", 3), ("trap-seeds", 10), ("first-seed", 0), ("workers", 2):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--trap-seconds", type=float, default=6)
    parser.add_argument("--out", type=Path, default=Path("results/logs.jsonl"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    rows = list(map(json.loads, args.out.read_text().splitlines())) if args.out.exists() else []
    for part, name, run, n_seeds in cases(args):
        done = {row["seed"] for row in rows if (row["part"], row["name"]) == (part, name)}
        is_wanted = part in args.parts and any(word in name for word in args.names or [""])
        for seed in sorted({*range(args.first_seed, args.first_seed + n_seeds * is_wanted)} - done):
            rows.append({"part": part, "name": name, "seed": seed} | run(seed, args))
            with args.out.open("a") as file:
                file.write(json.dumps(rows[-1]) + "\n")
    if rows:
        summarise(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
