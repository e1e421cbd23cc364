"""Seconds of training until the deterministic policy scores -250 on Pendulum, beside the fastest peers."""

import ctypes.util
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

from sb3_tdac import STAC, TDAC
from scripts.speed.timing import Line, Options, Times, faster, seconds_of

GOAL, N_STARTS = -250, 30
STRETCH, MOST_STRETCHES = 4096, 80  # the steps between evaluations, which is one rollout of either PPO
SHORT_STRETCH = 256  # of a learner that replays

# As RLtools' authors tuned them for Pendulum
RLTOOLS_SETTINGS = {
    "GAMMA": 0.9,
    "N_EPOCHS": 2,
    "BATCH_SIZE": 256,
    "N_ENVIRONMENTS": 4,
    "ON_POLICY_RUNNER_STEPS_PER_ENV": STRETCH // 4,
    "INITIAL_ACTION_STD": 2.0,
    "ACTION_ENTROPY_COEFFICIENT": 0.0,
    "NORMALIZE_OBSERVATIONS": True,
    "TOTAL_STEP_LIMIT": 400_000,
}
RLTOOLS_HEADER = """
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
namespace built_in = rl_tools::rl::environments;
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = built_in::Pendulum<built_in::pendulum::Specification<T, TI>>;
"""


class Run(NamedTuple):
    train: Callable[[], object]  # for one stretch
    torques: Callable[[np.ndarray], np.ndarray]  # for a batch of observations
    compiles: bool = False  # in its first stretch, even if another seed has run
    stretch: int = STRETCH


def mean_return(torques: Callable[[np.ndarray], np.ndarray]) -> float:
    """Of Pendulum-v1, from fixed starts. The episodes run side by side, since a race needs hundreds of scores."""
    angles, speeds = np.random.default_rng(0).uniform([[-np.pi], [-1]], [[np.pi], [1]], (2, N_STARTS))
    cost = 0.0
    for _ in range(200):
        seen = np.column_stack([np.cos(angles), np.sin(angles), speeds]).astype(np.float32)
        torque = np.ravel(torques(seen)).clip(-2, 2)
        cost += np.mean(np.arctan2(seen[:, 1], seen[:, 0]) ** 2 + speeds**2 / 10 + torque**2 / 1000)
        speeds = (speeds + 0.75 * np.sin(angles) + 0.15 * torque).clip(-8, 8)
        angles = angles + speeds / 20
    return -float(cost)


def _to_goal(run: Run, most: int) -> tuple[float, float]:
    """The seconds and the steps, which are infinite for a run that does not get there."""
    seconds = []
    for n in range(1, most + 1):
        seconds.append(seconds_of(run.train))
        if mean_return(run.torques) >= GOAL:
            return n * statistics.mean(seconds[run.compiles :] or seconds), n * run.stretch
    return math.inf, math.inf


def _sb3_run(model: Any, stretch: int = STRETCH) -> Run:
    train = partial(model.learn, stretch, reset_num_timesteps=False)
    return Run(train, lambda observations: model.predict(observations, deterministic=True)[0], stretch=stretch)


def _stac(env: str, seed: int) -> Run:
    return _sb3_run(STAC("MlpPolicy", env, seed=seed))


def _sbx(seed: int) -> Run:
    """RL Zoo's settings, without gSDE."""
    from sbx import PPO

    env = make_vec_env("Pendulum-v1", 4)
    model = PPO("MlpPolicy", env, n_steps=STRETCH // 4, gamma=0.9, learning_rate=1e-3, seed=seed)
    return _sb3_run(model)._replace(compiles=True)


def _rltools(name: str, env: Any, replays: bool = False) -> Callable[[int], Run]:
    import rltools

    if not ctypes.util.find_library("blas"):
        raise RuntimeError("There is no BLAS, and RLtools would run far below its speed. Install OpenBLAS.")
    build = partial(rltools.SAC, STEP_LIMIT=30_000) if replays else partial(rltools.PPO, **RLTOOLS_SETTINGS)
    module = build(env, interface_name=f"sb3_tdac_{name}", enable_evaluation=False)

    def start(seed: int) -> Run:
        state = module.State(seed)
        run = Run(state.step, lambda observations: 2 * np.array([state.action(row) for row in observations]))
        if replays:  # A call is then one step.
            return run._replace(train=lambda: [state.step() for _ in range(SHORT_STRETCH)], stretch=SHORT_STRETCH)
        return run

    return start


def _race(options: Options, work: str, ours: Callable[[int], Run], peers: dict[str, Any]) -> Iterator[Line]:
    """:param peers: For each name, what starts a run from a seed, and the number of seeds."""
    racers = {"ours": (ours, options.repeats), **peers}
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in racers}
    ours(options.repeats).train()  # compiles
    for seed in range(options.repeats):
        for name, (start, n_seeds) in racers.items():
            if seed < n_seeds:
                results[name].append(_to_goal(start(seed), options.amount(MOST_STRETCHES)))
    times = {name: Times([seconds for seconds, _ in runs]) for name, runs in results.items()}
    steps = {name: statistics.median(steps for _, steps in runs) for name, runs in results.items()}
    cells = {name: f"{times[name]}, {steps[name]:,.0f} steps" for name in racers}
    first = work, cells["ours"]
    for name in peers:
        yield *first, f"{name}: {cells[name]}", faster(times["ours"], times[name])
        first = "", ""


def compiled_race(options: Options) -> Iterator[Line]:
    folder = Path(tempfile.gettempdir(), "sb3_tdac_pendulum")  # With a new name RLtools would compile again.
    folder.mkdir(exist_ok=True)
    (folder / "environment.h").write_text(RLTOOLS_HEADER)
    peer = _rltools("cpp", {"path": str(folder), "action_dim": 1, "observation_dim": 3})
    peers = {"RLtools' PPO on its C++ one": (peer, options.repeats)}
    yield from _race(options, f"STAC to −{-GOAL} on compiled Pendulum", partial(_stac, "tdac/Pendulum-v0"), peers)


def python_race(options: Options) -> Iterator[Line]:
    rltools = _rltools("gym", lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1))
    peers = {"RLtools' PPO": (rltools, options.repeats), "SBX's PPO": (_sbx, 3)}
    yield from _race(options, f"STAC to −{-GOAL} on Gymnasium's Pendulum", partial(_stac, "Pendulum-v1"), peers)


def replay_race(options: Options) -> Iterator[Line]:
    """SBX and SB3 have RL Zoo's rate."""
    import sbx

    def start(kind: Any, seed: int, **settings: Any) -> Run:
        run = _sb3_run(kind("MlpPolicy", "Pendulum-v1", seed=seed, **settings), SHORT_STRETCH)
        return run._replace(compiles=kind is sbx.SAC)

    rltools = _rltools("sac", lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1), replays=True)
    peers = {
        "RLtools' SAC": (rltools, options.repeats),
        "SBX's SAC": (partial(start, sbx.SAC, learning_rate=1e-3), 1),
        "SB3's SAC": (partial(start, stable_baselines3.SAC, learning_rate=1e-3), 1),
    }
    yield from _race(options, f"TDAC to −{-GOAL} on Gymnasium's Pendulum", partial(start, TDAC), peers)
