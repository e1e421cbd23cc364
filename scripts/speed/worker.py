"""
Work that releases from 0.2.0 on can do, so it uses only public names.

As a program, it reads lines with a work's name and an amount, and answers each with the seconds that it took.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

import sb3_tdac
import tdac_envs
from sb3_tdac import STAC, TDC, TDRC, Transitions, presets

Work = Callable[[int], object]
PENDULUM = "Pendulum-v1"


def stac_steps(env: str, n_envs: int = 1, **network: object) -> Work:
    return STAC("MlpPolicy", make_vec_env(env, n_envs) if n_envs > 1 else env, seed=0, policy_kwargs=network).learn


def compiled_steps(env: str) -> Work:
    """Past the age at which the policy is averaged."""
    return STAC("MlpPolicy", env, seed=0).learn(30_000).learn


def stac_turns() -> Work:
    model, observation = STAC("MlpPolicy", PENDULUM, seed=0).learn(25_000), np.float32([0.6, 0.8, 1.5])
    act, observe = model.act, model.observe
    return lambda n: [(act(observation), model.predict(observation), observe(-1.0, observation)) for _ in range(n)]


def stac_predictions() -> Work:
    model, observation = STAC("MlpPolicy", PENDULUM, seed=0).learn(100), np.float32([0.6, 0.8, 1.5])
    return lambda n: [model.predict(observation) for _ in range(n)]


def _garnet_settings() -> dict[str, object]:
    return presets.tdc_garnet() | {"target_policy": np.tile([0.3, 0.7], (5, 1)), "seed": 0}


def tdc_on_garnet(backend: str = "compiled") -> Work:
    log = Transitions.from_mdp(gym.make("tdac/Garnet-v0").unwrapped.mdp, np.full((5, 2), 0.5), 100_000, seed=0)
    return functools.partial(TDC("MlpPolicy", None, backend=backend, **_garnet_settings()).learn_from, log)


def tdc_steps() -> Work:
    return TDC("MlpPolicy", "tdac/Garnet-v0", **_garnet_settings()).learn


def tdrc_on_pendulum(backend: str = "compiled") -> Work:
    policy = STAC("MlpPolicy", PENDULUM, seed=0, policy_kwargs={"net_arch": [64, 64]}).learn(800)
    log = Transitions.collect(make_vec_env(PENDULUM, 20), policy, 10_000, seed=0)
    model = TDRC("MlpPolicy", None, target_policy=policy, action_values=True, backend=backend, seed=0)
    return functools.partial(model.learn_from, log)


# What builds each work, and the units of it that are timed at once
WORKS: dict[str, tuple[Callable[[], Work], int]] = {
    "A step of STAC on Gymnasium's Pendulum": (functools.partial(stac_steps, PENDULUM), 10_000),
    "A TDC update, 23 weights": (tdc_on_garnet, 200_000),
    "A compiled step of STAC on Pendulum": (functools.partial(compiled_steps, "tdac/Pendulum-v0"), 100_000),
    "A compiled step of STAC on a queue": (functools.partial(compiled_steps, "tdac/CrissCross-v0"), 100_000),
    "An `act`, a `predict` and an `observe`": (stac_turns, 3000),
    "A step of STAC with 64×64 networks": (functools.partial(stac_steps, PENDULUM, net_arch=[64, 64]), 10_000),
    "A transition of STAC with 8 environments": (functools.partial(stac_steps, PENDULUM, 8), 8000),
    "A step of STAC on Gymnasium's CartPole": (functools.partial(stac_steps, "CartPole-v1"), 10_000),
    "STAC's `predict`": (stac_predictions, 200),
    "A step of TDC's `learn` on Garnet": (tdc_steps, 10_000),
    "A TDRC update, 64×64": (tdrc_on_pendulum, 10_000),
}


def serve(checkout: Path) -> None:
    for package in sb3_tdac, tdac_envs:
        if not Path(str(package.__file__)).is_relative_to(checkout):
            sys.exit(f"{checkout} has no {package.__name__}, so it cannot be timed. Give the root of a checkout.")
    built = functools.cache(lambda index: list(WORKS.values())[index][0]())
    for line in sys.stdin:
        index, n = map(int, line.split())
        began = time.process_time()
        with contextlib.redirect_stdout(sys.stderr):
            built(index)(n)
        print(time.process_time() - began, flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
