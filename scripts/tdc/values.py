"""
Evaluate trained PPO policies from a noisier policy's log, with `evaluate_policies`, the four rules and d3rlpy's FQE,
against Monte Carlo truth. FQE needs `pip install d3rlpy==2.8.0`. Finished runs are kept, so the script resumes.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

import sb3_tdac
from sb3_tdac import FixedPolicy, Transitions, evaluate_policies
from sb3_tdac.comparison.runner import Job, run_jobs

TASKS = {"cartpole": "CartPole-v1", "pendulum": "Pendulum-v1"}
GAMMA, EPSILON, N_ROWS, N_UPDATES = 0.98, 0.3, 100_000, 10**6
METHODS = ["evaluate_policies", "TDRC", "TD", "TDC", "GTD2", "FQE"]
FQE = {"n_steps": 30_000, "learning_rate": 3e-4, "batch_size": 100, "target_update_interval": 100}
# RL Zoo's tuned settings of PPO
TARGETS = {
    "cartpole": {
        "n_envs": 8,
        "n_steps": 32,
        "batch_size": 256,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "n_epochs": 20,
        "learning_rate": LinearSchedule(1e-3, 0, 1),
        "clip_range": LinearSchedule(0.2, 0, 1),
    },
    "pendulum": {
        "n_envs": 4,
        "n_steps": 1024,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
}


def train_target(task: str, path: Path) -> None:
    settings = dict(TARGETS[task])
    env = make_vec_env(TASKS[task], settings.pop("n_envs"))
    PPO("MlpPolicy", env, seed=0, device="cpu", **settings).learn(100_000).save(path)


def monte_carlo(task: str, target: PPO, starts: np.ndarray) -> float:
    """The mean discounted return from the starts, with no time limit. All of them take their steps together."""
    if task == "cartpole":
        env = gym.make_vec(TASKS[task], len(starts), "vector_entry_point", max_episode_steps=10**6)
        env.reset(seed=0)
        env.state, step = starts.T.astype(np.float64), env.step
    else:  # Pendulum's step broadcasts over a last axis.
        env = gym.make(TASKS[task]).unwrapped
        env.state = np.array([np.arctan2(starts[:, 1], starts[:, 0]), starts[:, 2]], np.float64)

        def step(actions: np.ndarray) -> tuple:
            observations, *rest = env.step(actions.T)
            return observations.T, *rest

    observations, running, total = starts, np.ones(len(starts), bool), 0.0
    for index in range(int(10 / (1 - GAMMA))):
        observations, rewards, terminated, _, _ = step(target.predict(observations, deterministic=True)[0])
        total, running = total + GAMMA**index * rewards @ running, running & np.logical_not(terminated)
    return float(total / len(starts))


def with_evaluate_policies(log: Transitions, target: PPO, seed: int) -> dict:
    began = time.process_time()
    found = evaluate_policies(log, {"ppo": FixedPolicy(target, deterministic=True)}, gamma=GAMMA, seed=seed)["ppo"]
    return summary(found, began)


def with_rule(name: str, log: Transitions, target: PPO, starts: np.ndarray, seed: int) -> dict:
    policy = FixedPolicy(target, deterministic=True)
    build = partial(getattr(sb3_tdac, name), "MlpPolicy", None, gamma=GAMMA, action_values=True, target_policy=policy)
    build().learn_from(log, 1)  # loads the kernels
    began = time.process_time()
    return summary(build(seed=seed).learn_from(log, N_UPDATES).estimate(starts), began)


def summary(found: Any, began: float) -> dict:
    seconds = time.process_time() - began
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
    began = time.process_time()
    fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(Target(), config)
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    fqe.fit(dataset, FQE["n_steps"], FQE["n_steps"], **quiet)
    value = float(fqe.predict_value(starts, target.predict(starts, deterministic=True)[0]).mean())
    return {"value": value, "seconds": time.process_time() - began}


def evaluate(method: str, task: str, folder: Path, seed: int, _: Path) -> dict:
    log, target = Transitions.load(folder / f"log-{seed}.npz"), PPO.load(folder / "ppo.zip", device="cpu")
    starts = log.observations[np.unique(log.episode_ids, return_index=True)[1]]
    if method == "evaluate_policies":
        found = with_evaluate_policies(log, target, seed)
    else:
        found = with_fqe(log, target, starts, seed) if method == "FQE" else with_rule(method, log, target, starts, seed)
    return found | {"truth": monte_carlo(task, target, starts)}


def prepare(task: str, folder: Path, seeds: range) -> None:
    """Make whatever is missing of the target and the logs."""
    if not (folder / "ppo.zip").exists():
        train_target(task, folder / "ppo.zip")
    logger = FixedPolicy(PPO.load(folder / "ppo.zip", device="cpu"), epsilon=EPSILON)
    for seed in seeds:
        if not (path := folder / f"log-{seed}.npz").exists():
            Transitions.collect(make_vec_env(TASKS[task], 20), logger, N_ROWS, seed=1000 * seed).save(path)


def cells(found: list[dict]) -> list:
    errors = np.array([abs(data["value"] / data["truth"] - 1) for data in found])
    seconds = np.median([data["seconds"] for data in found])
    row = [f"{np.mean([data['truth'] for data in found]):.1f}", f"{errors.mean():.2%}", f"{errors.max():.2%}"]
    if "interval" not in found[0]:
        return [*row, f"{seconds:.0f}", "", "", ""]
    covers = np.array([data["interval"][0] <= data["truth"] <= data["interval"][1] for data in found])
    warns = np.array([bool(data["warnings"]) for data in found])
    return [*row, f"{seconds:.0f}", covers.sum(), warns.sum(), ((errors > 0.05) & ~covers & ~warns).sum()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="*", default=METHODS, choices=METHODS)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/evaluation"))
    args = parser.parse_args()
    print("| Task | Method | Truth | Mean error | Worst | Seconds | Cover | Warn | Wrong in silence | Diverged |")
    for task in args.tasks:
        folder, seeds = args.out.resolve() / task, range(args.seeds)
        prepare(task, folder, seeds)
        for method in args.methods:
            settings = FQE if method == "FQE" else {"updates": N_UPDATES}
            jobs = [Job(method, seed, partial(evaluate, method, task, folder), settings) for seed in seeds]
            runs = run_jobs(jobs, folder, workers=args.workers)
            for run in runs:
                if run.status in ("failed", "lost"):
                    raise SystemExit(run.error)
            found = [run.data for run in runs if run.status == "ok"]
            row = [task, method, *(cells(found) if found else [""] * 7), len(runs) - len(found)]
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
