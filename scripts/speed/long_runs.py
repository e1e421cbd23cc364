"""Whether time and memory stay flat: in a long ``learn``, and in a long loop of ``act`` and ``observe``."""

import time
from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
from stable_baselines3 import PPO

from sb3_tdac import STAC
from scripts.speed.steps import PENDULUM, predictions, stac
from scripts.speed.timing import Line, Options, Times, digits, faster, in_turn, seconds_of

N_PARTS = 10


def _megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def _growth(work: str, sizes: list[float]) -> Line:
    return work, f"{sizes[-1]:.1f} MB", f"after the first tenth: {sizes[0]:.1f} MB", f"{sizes[-1] - sizes[0]:+.1f} MB"


def long_run(options: Options) -> Iterator[Line]:
    old, young = (stac("tdac/Pendulum-v0", "compiled") for _ in range(2))
    n, sizes = options.amount(10**8 // N_PARTS), []
    for _ in range(N_PARTS):
        old.learn(n, reset_num_timesteps=False)
        sizes.append(_megabytes())
    go_on = partial(STAC.learn, reset_num_timesteps=False)
    late, early = in_turn(options, late=(partial(go_on, old), 50_000), early=(partial(go_on, young), 50_000)).values()
    yield f"A compiled step after {n * N_PARTS:,}", f"{late}", f"of a new model: {early}", faster(late, early)
    yield _growth("The process's memory by then", sizes)


def own_loop(options: Options) -> Iterator[Line]:
    env = gym.make("tdac/Pendulum-v0")
    model = STAC("MlpPolicy", None, observation_space=env.observation_space, action_space=env.action_space, seed=0)
    peer = predictions(PPO("MlpPolicy", PENDULUM, seed=0, device="cpu"), deterministic=False)
    waits = np.ones((N_PARTS, options.amount(5_000_000 // N_PARTS)), np.float32)  # Zeros would take memory only later.
    observation = _drive(model, env, env.reset(seed=0)[0], np.ones(1000))
    peer(1)
    sizes, peer_seconds = [], []
    for part in waits:
        observation = _drive(model, env, observation, part)
        peer_seconds.append(seconds_of(peer, 500) / 500)
        sizes.append(_megabytes())
    ours, ppo = Times(waits.mean(axis=1, dtype=np.float64).tolist()), Times(peer_seconds)
    yield "One `act` and one `observe`", f"{ours}", f"PPO's `predict`: {ppo}", faster(ours, ppo)
    for percent in 99.9, 99.99:
        tail = Times([float(np.percentile(waits, percent))])
        yield f"Their {percent}th percentile", f"{tail}", "", f"{digits(tail / ours)} times their mean"
    yield _growth(f"The process's memory after {2 * waits.size:,} calls", sizes)


def _drive(model: STAC, env: gym.Env, observation: np.ndarray, waits: np.ndarray) -> np.ndarray:
    """Fill in the seconds that the plant waits for us at each step. Only the wall's clock is fine enough for that."""
    clock = time.perf_counter
    for step in range(len(waits)):
        began = clock()
        action = model.act(observation)
        acted = clock()
        observation, reward, terminated, truncated, _ = env.step(action)
        stepped = clock()
        model.observe(reward, observation, terminated, truncated)
        waits[step] = clock() - stepped + acted - began
        if terminated or truncated:
            observation, _ = env.reset()
    return observation
