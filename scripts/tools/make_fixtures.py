"""Store a small file of every format, with its expected outputs, for all later versions to load."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import sb3_tdac
from sb3_tdac import Transitions, compare
from tdac_envs import CompiledEnv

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


def _empty(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    pass


def _buy(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple:
    net = state[0] - rng.poisson(5)
    state[0] = min(max(net, 0.0) + action[1], 60)
    return -max(0.3 * net, -10 * net) - 20 * (action[1] > 0), False, (1 + action[0], max(-net, 0.0))


def store_every_option(path: Path) -> list:
    """A model with all that format 3 added. Returns its actions as its stock falls from 30."""
    orders = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 500, (), np.int64)])
    env = CompiledEnv(_empty, _buy, spaces.Box(0, 60, (1,)), orders, info=["hours", "short"])
    options = {"per": "hours", "limits": {"short": 1}, "history": 2, "policy_kwargs": {"net_arch": [8], "gate": True}}
    model, state, actions = sb3_tdac.STAC("MlpPolicy", env, seed=0, **options).learn(400_000), None, []
    model.save(path)
    for stock in range(30, -1, -5):
        action, state = model.predict([stock], state, deterministic=True)
        actions.append([int(part) for part in action])
    return actions


def store_tdac(out: Path, log: Transitions) -> dict[str, list]:
    """With its replay buffer."""
    model = sb3_tdac.TDAC("MlpPolicy", garnet(), buffer_size=300, seed=0, policy_kwargs={"net_arch": [4]}).learn(500)
    model.save(out / "models" / "TDAC.zip")
    model.save_replay_buffer(out / "replay_buffer.pkl")
    later = sb3_tdac.TDAC.load(out / "models" / "TDAC.zip", garnet(), seed=1).learn(50)
    actions = model.predict(log.observations, deterministic=True)[0].tolist()
    return {"actions": actions, "weights_after_50_more": later.policy.parameters_to_vector().tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder, such as tests/fixtures/0.3.0")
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
        model.save(path, include=["rows"])
        expected[name] = {"actions": model.predict(log.observations, deterministic=True)[0].tolist()}
        if name != "STAC":
            estimate = model.estimate(log.observations)
            expected[name]["estimate"] = [estimate.value, *estimate.interval]
        later = algo.load(path, garnet(), seed=1).learn(50)
        expected[name]["weights_after_50_more"] = later.policy.parameters_to_vector().tolist()
    expected["TDAC"] = store_tdac(out, log)
    expected["every_option"] = store_every_option(out / "every_option.zip")
    with tempfile.TemporaryDirectory() as folder:
        settings = {"stac": {"policy_kwargs": {"net_arch": [4]}}}
        options = {"seeds": 1, "steps": 100, "evaluations": 1, "eval_steps": 200}
        (run,) = compare("tdac/Garnet-v0", out=folder, settings=settings, **options).runs
        shutil.copyfile(run.path, out / "run.zip")
    (out / "expected.json").write_text(json.dumps(expected | {"run_score": run.data["score"]}) + "\n")


if __name__ == "__main__":
    main()
