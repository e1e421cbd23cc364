"""STAC at its defaults beside PPO and A2C. Finished runs are kept, so the script resumes."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3

from sb3_tdac import STAC, compare

NO_SEARCH = {"algo": "stac", "search_flat_rewards": False}
# RL Zoo's tuned settings, where it has some. Elsewhere they are SB3's defaults, with A2C on 8 environments, and
# PPO's rollout of 2,048 steps spread over 8 on the queue.
BASELINES = {
    "pendulum": {
        "ppo": {
            "n_envs": 4,
            "n_steps": 1024,
            "gamma": 0.9,
            "learning_rate": 1e-3,
            "use_sde": True,
            "sde_sample_freq": 4,
        },
        "a2c": {"n_envs": 8, "normalize": True, "n_steps": 8, "gamma": 0.9, "gae_lambda": 0.9, "vf_coef": 0.4}
        | {"learning_rate": "lin_7e-4", "use_sde": True, "policy_kwargs": {"log_std_init": -2, "ortho_init": False}},
    },
    "cartpole": {
        "ppo": {"n_envs": 8, "n_steps": 32, "batch_size": 256, "gamma": 0.98, "gae_lambda": 0.8, "n_epochs": 20}
        | {"learning_rate": "lin_1e-3", "clip_range": "lin_0.2"},
        "a2c": {"n_envs": 8},
    },
    "acrobot": {
        "ppo": {"n_envs": 16, "normalize": True, "n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4},
        "a2c": {"n_envs": 16, "normalize": True},
    },
    "mountaincar": {"no-search": NO_SEARCH},
    "access": {"ppo": {"n_envs": 8, "n_steps": 256}, "a2c": {"n_envs": 8}},
    "lqr": {"ppo": {}, "a2c": {"n_envs": 8}},
    "mountaincar-continuous": {"held": {"algo": "stac", "action_repeat": 16}},
    "swimmer": {"held": {"algo": "stac", "action_repeat": 5}},
}
CONTINUING = {"steps": 1_000_000, "seeds": 3, "evaluations": 1, "eval_steps": 100_000}
MUJOCO = {"steps": 1_000_000, "seeds": 3, "evaluations": 1, "eval_episodes": 10}
TASKS = {
    "pendulum": {"env": "Pendulum-v1", "steps": 100_000, "seeds": 10, "target": -250, "eval_episodes": 50},
    "cartpole": {"env": "CartPole-v1", "steps": 100_000, "seeds": 10, "target": 475, "evaluations": 4},
    "acrobot": {"env": "Acrobot-v1", "steps": 300_000, "seeds": 10, "target": -100, "evaluations": 3},
    "mountaincar": {"env": "MountainCar-v0", "steps": 300_000, "seeds": 10, "target": -150, "evaluations": 3},
    "mountaincar-continuous": {"env": "MountainCarContinuous-v0", "steps": 200_000, "seeds": 3, "evaluations": 1},
    "access": {"env": "tdac/AccessControl-v0", **CONTINUING},
    "lqr": {"env": "tdac/LQR-v0", **CONTINUING},
    "hopper": {"env": "Hopper-v5", **MUJOCO},
    "halfcheetah": {"env": "HalfCheetah-v5", **MUJOCO},
    "swimmer": {"env": "Swimmer-v5", **MUJOCO},
}


def exact_reward_per_step(folder: Path, name: str, seed: int) -> float:
    """Of a saved model's deterministic policy on the access-control queue."""
    algo = STAC if name == "stac" else getattr(stable_baselines3, name.upper())
    model = algo.load(folder / "models" / name / f"seed-{seed}" / "model.zip")
    mdp = gym.make(TASKS["access"]["env"]).unwrapped.mdp
    return mdp.average_reward(np.eye(mdp.n_actions)[model.predict(mdp.features, deterministic=True)[0]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--algos", nargs="+", default=["stac", "ppo", "a2c", "no-search", "held"])
    parser.add_argument("--seeds", type=int, help="in place of each task's own number")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/control"))
    args = parser.parse_args()
    for task in args.tasks:
        settings = {"stac": {}, **BASELINES.get(task, {})}
        settings = {name: settings[name] for name in args.algos if name in settings}
        print(f"\n{task}")
        options = TASKS[task] | ({"seeds": args.seeds} if args.seeds else {})
        result = compare(**options, settings=settings, out=args.out / task, workers=args.workers)
        for name in settings:
            runs = [run for run in result.runs if run.name == name and run.status == "ok"]
            scores = [run.data["score"] for run in runs]
            if task == "access":
                scores = [exact_reward_per_step(args.out / task, name, run.seed) for run in runs]
            print(f"{name}: mean {np.mean(scores):.5g}; each seed", *(f"{score:.5g}" for score in scores))


if __name__ == "__main__":
    main()
