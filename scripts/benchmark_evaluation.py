"""
Evaluate trained PPO policies from a noisier policy's log, with the four rules and with d3rlpy's FQE, against Monte
Carlo truth. FQE needs `pip install d3rlpy==2.8.0`. Finished runs are kept, so the script resumes.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import sb3_tdac
from benchmark_control import BASELINES
from sb3_tdac import FixedPolicy, Transitions
from sb3_tdac.comparison.entries import make_entries
from sb3_tdac.comparison.runner import Job, run_jobs

TASKS = {"cartpole": "CartPole-v1", "pendulum": "Pendulum-v1"}
GAMMA, EPSILON, N_ROWS, N_STARTS = 0.98, 0.3, 100_000, 500
# Updates for each method. TDRC also gets a longer run, which still takes under a third of FQE's time.
RULES = {"TDRC": 10**6, "TDRC long": 3 * 10**6, "TD": 10**6, "TDC": 10**6, "GTD2": 10**6}
FQE = {"n_steps": 30_000, "learning_rate": 3e-4, "batch_size": 100, "target_update_interval": 100}


def train_target(task: str, path: Path) -> None:
    (entry,) = make_entries(None, {"ppo": BASELINES[task]["ppo"]})
    settings = dict(entry.settings)
    env = make_vec_env(TASKS[task], settings.pop("n_envs"))
    PPO("MlpPolicy", env, seed=0, device="cpu", **settings).learn(100_000).save(path)


def monte_carlo(task: str, target: PPO) -> tuple[np.ndarray, float]:
    """Start observations and their mean discounted return, with no time limit. Only the starts are random."""
    envs = [gym.make(TASKS[task], max_episode_steps=-1) for _ in range(N_STARTS)]
    starts = np.array([env.reset(seed=10**6 + index)[0] for index, env in enumerate(envs)])
    observations, running, total = starts.copy(), np.ones(N_STARTS, bool), 0.0
    for step in range(int(10 / (1 - GAMMA))):
        actions = target.predict(observations, deterministic=True)[0]
        for index in np.flatnonzero(running):
            observations[index], reward, terminated, _, _ = envs[index].step(actions[index])
            total, running[index] = total + GAMMA**step * reward, not terminated
    return starts, total / N_STARTS


def with_rule(name: str, log: Transitions, target: PPO, starts: np.ndarray, seed: int) -> dict:
    policy = FixedPolicy(target, deterministic=True)
    algo = getattr(sb3_tdac, name.split()[0])
    build = partial(algo, "MlpPolicy", None, gamma=GAMMA, action_values=True, target_policy=policy)
    build().learn_from(log, 1)  # loads the kernels
    began = time.perf_counter()
    found = build(seed=seed).learn_from(log, RULES[name]).estimate(starts)
    seconds = time.perf_counter() - began
    return {"value": found.value, "interval": found.interval, "warnings": found.warnings, "seconds": seconds}


def with_fqe(log: Transitions, target: PPO, starts: np.ndarray, seed: int) -> dict:
    import d3rlpy
    import torch

    d3rlpy.seed(seed)
    discrete, ends = log.actions.ndim == 1, log.terminations | log.truncations
    scaler = d3rlpy.preprocessing.StandardObservationScaler(mean=log.observations.mean(0), std=log.observations.std(0))

    class Target:
        """FQE takes only d3rlpy's own algorithms, of which it needs this much."""

        impl = property(lambda self: self)

        def predict_best_action(self, scaled: torch.Tensor) -> torch.Tensor:
            with torch.no_grad():
                actions = target.policy._predict(scaler.reverse_transform(scaled), deterministic=True)
            return (
                actions
                if discrete
                else actions.clamp(*map(torch.tensor, (log.action_space.low, log.action_space.high)))
            )

    timeouts = log.truncations | ((np.arange(len(log)) == len(log) - 1) & ~ends)
    dataset = d3rlpy.dataset.MDPDataset(log.observations, log.actions, log.rewards, log.terminations, timeouts)
    settings = {name: value for name, value in FQE.items() if name != "n_steps"}
    config = d3rlpy.ope.FQEConfig(gamma=GAMMA, observation_scaler=scaler, **settings)
    began = time.perf_counter()
    fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(Target(), config)
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    fqe.fit(dataset, FQE["n_steps"], FQE["n_steps"], **quiet)
    value = float(fqe.predict_value(starts, target.predict(starts, deterministic=True)[0]).mean())
    return {"value": value, "seconds": time.perf_counter() - began}


def evaluate(method: str, folder: Path, seed: int, _: Path) -> dict:
    log, target = Transitions.load(folder / f"log-{seed}.npz"), PPO.load(folder / "ppo.zip", device="cpu")
    starts = np.load(folder / "truth.npz")["starts"]
    return with_fqe(log, target, starts, seed) if method == "FQE" else with_rule(method, log, target, starts, seed)


def prepare(task: str, folder: Path, seeds: range) -> float:
    """Make whatever is missing of the target, the truth and the logs, and return the truth."""
    if not (folder / "ppo.zip").exists():
        train_target(task, folder / "ppo.zip")
    target = PPO.load(folder / "ppo.zip", device="cpu")
    if not (folder / "truth.npz").exists():
        np.savez(folder / "truth.npz", **dict(zip(("starts", "value"), monte_carlo(task, target), strict=True)))
    for seed in seeds:
        if not (path := folder / f"log-{seed}.npz").exists():
            logger = FixedPolicy(target, epsilon=EPSILON)
            Transitions.collect(make_vec_env(TASKS[task], 20), logger, N_ROWS, seed=1000 * seed).save(path)
    return float(np.load(folder / "truth.npz")["value"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=[*RULES, "FQE"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/evaluation"))
    args = parser.parse_args()
    print("| Task | Method | Mean error | Worst | Seconds | Interval covers | Runs that warn | Diverged |")
    for task in TASKS:
        folder, seeds = args.out.resolve() / task, range(args.seeds)
        truth = prepare(task, folder, seeds)
        for method in args.methods:
            settings = FQE if method == "FQE" else {"updates": RULES[method]}
            runs = run_jobs(
                [Job(method, s, partial(evaluate, method, folder), settings) for s in seeds],
                folder,
                workers=args.workers,
            )
            for run in runs:
                if run.status in ("failed", "lost"):
                    raise SystemExit(run.error)
            found = [run.data for run in runs if run.status == "ok"]
            errors = [abs(data["value"] / truth - 1) for data in found] or [np.nan]
            seconds = np.median([data["seconds"] for data in found] or [np.nan])
            ours = [data for data in found if "interval" in data]
            covers = sum(data["interval"][0] <= truth <= data["interval"][1] for data in ours) if ours else "-"
            warns = sum(bool(data["warnings"]) for data in ours) if ours else "-"
            cells = [f"{task} ({truth:.1f})", method, f"{np.mean(errors):.2%}", f"{max(errors):.2%}", f"{seconds:.0f}"]
            print("|", " | ".join(map(str, [*cells, covers, warns, len(runs) - len(found)])), "|", flush=True)


if __name__ == "__main__":
    main()
