"""Store a small file of every format, with its expected outputs, for all later versions to load."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import sb3_tdac
from sb3_tdac import Transitions, compare

COLUMNS = (
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminations",
    "truncations",
    "behavior_log_probs",
)


def garnet() -> gym.Env:
    return gym.make("tdac/Garnet-v0", max_episode_steps=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder, such as tests/fixtures/0.2.0")
    out = parser.parse_args().out
    (out / "models").mkdir(parents=True)  # Released fixtures are never overwritten.
    uniform, target = np.full((5, 2), 0.5), np.eye(2)[[0, 1, 1, 0, 1]] * 0.6 + 0.2
    log = Transitions.from_mdp(garnet().unwrapped.mdp, uniform, 12, seed=0)
    log.save(out / "log.npz")
    expected = {"log": {name: getattr(log, name).tolist() for name in COLUMNS}}
    for name in ("STAC", "TDC", "TDRC", "GTD2", "TD"):
        algo, path = getattr(sb3_tdac, name), out / "models" / f"{name}.zip"
        own = {} if name == "STAC" else {"gamma": 0.5, "target_policy": target, "behavior_policy": uniform}
        model = algo("MlpPolicy", garnet(), seed=0, policy_kwargs={"net_arch": [4]}, **own).learn(500)
        model.save(path)
        expected[name] = {"actions": model.predict(log.observations, deterministic=True)[0].tolist()}
        if name != "STAC":
            estimate = model.estimate(log.observations)
            expected[name]["estimate"] = [estimate.value, *estimate.interval]
        later = algo.load(path, garnet(), seed=1).learn(50)
        expected[name]["weights_after_50_more"] = later.policy.parameters_to_vector().tolist()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"stac": {"policy_kwargs": {"net_arch": [4]}}}
        options = {"seeds": 1, "steps": 100, "evaluations": 1, "eval_steps": 200}
        (run,) = compare("tdac/Garnet-v0", out=folder, settings=settings, **options).runs
        shutil.copyfile(run.path, out / "run.zip")
    (out / "expected.json").write_text(json.dumps(expected | {"run_score": run.data["score"]}) + "\n")


if __name__ == "__main__":
    main()
