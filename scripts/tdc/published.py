"""The linear experiments of Ghiassian et al. (2020): the mean of sqrt(J) over a run, with per-weight Adagrad."""

import gymnasium as gym
import numpy as np
import torch

import sb3_tdac
from sb3_tdac import Transitions
from sb3_tdac.callbacks import GradientNormCallback
from scripts.figures.experiment import histories, parse, sweep

N_POINTS = 30
PROBLEMS = {
    "RandomWalk": {"gamma": 1.0, "rate": 1 / 8, "share": 0.6, "target": [0.4, 0.6], "behavior": [0.5, 0.5]},
    "Baird": {"gamma": 0.99, "rate": 1.0, "share": 1.0, "target": [0.0, 1.0], "behavior": [6 / 7, 1 / 7]},
}


def run(seed: int, steps: int, problem: str, algo: str) -> dict:
    env, setting = gym.make(f"tdac/{problem}-v0"), PROBLEMS[problem]
    target, behavior = (np.tile(setting[name], (7, 1)) for name in ("target", "behavior"))
    settings = {"gamma": setting["gamma"], "step_rule": "adagrad", "normalize_rewards": False, "target_policy": target}
    rate, length = setting["rate"], round(setting["share"] * steps)
    model = getattr(sb3_tdac, algo)("LinearPolicy", env, rate, aux_learning_rate=rate, seed=seed, **settings)
    if problem == "Baird":
        torch.nn.utils.vector_to_parameters(torch.tensor([1.0] * 6 + [10, 1]), model.policy.parameters())
    callback = GradientNormCallback(np.geomspace(1, length, N_POINTS).round().astype(int).tolist())
    log = Transitions.from_mdp(env.unwrapped.mdp, behavior, length, seed=seed)
    model.learn_from(log, sampling="sequential", callback=callback)
    found = histories(callback)
    errors = np.sqrt(found["objective"])
    return {"mean": np.trapezoid(errors, found["timesteps"]) / length, "first": errors[0], "last": errors[-1]}


def main() -> None:
    args = parse(__doc__, seeds=50, steps=5000)
    cases = {f"{p} {algo}": {"problem": p, "algo": algo} for p in PROBLEMS for algo in ("TD", "TDRC", "TDC")}
    for name, data in sweep("published", run, cases, args).items():
        error = data["mean"].std(ddof=1) / np.sqrt(args.seeds)
        ends = f"first {data['first'].mean():.3g}, last {data['last'].mean():.3g}"
        print(f"{name}: {data['mean'].mean():.3g} (standard error {error:.1g}); {ends}")


if __name__ == "__main__":
    main()
