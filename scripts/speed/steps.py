"""What one step of STAC costs, and one call of ``predict``."""

from collections.abc import Callable, Iterator
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_tdac import STAC
from scripts.speed.timing import Line, Options, Times, Work, digits, faster, in_turn, seconds_of
from tdac_envs import CompiledEnv

PENDULUM = "Pendulum-v1"
ROLLOUT = 2048  # PPO's default, which is the least that it can learn from


def _fill(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    state[0] = rng.uniform(0, 10)


def _drain(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    state[0] = min(max(state[0] + action[0] - rng.exponential(params[0]), 0), 10)
    return -abs(state[0] - 5), False


def tank() -> gym.Env:
    """The user's own simulator of docs/environments.md."""
    env = CompiledEnv(_fill, _drain, gym.spaces.Box(0, 10, (1,)), gym.spaces.Discrete(3), params=[1.0])
    return gym.wrappers.TimeLimit(env, 200)


def stac(env: object, loop: str, **settings: object) -> STAC:
    model = STAC("MlpPolicy", env, seed=0, **settings).learn(1)
    assert model.active_loop == loop
    return model


def ppo_steps(env: gym.Env | str, options: Options) -> Work:
    model = PPO("MlpPolicy", env, seed=0, device="cpu", n_steps=max(options.amount(ROLLOUT), 64))
    return model.learn, ROLLOUT


def compiled_step(options: Options) -> Iterator[Line]:
    pendulum = stac("tdac/Pendulum-v0", "compiled")
    compiling = Times([seconds_of(stac, env := tank(), "compiled")])
    times = in_turn(
        options,
        tank=(stac(env, "compiled").learn, 100_000),
        pendulum=(pendulum.learn, 100_000),
        ppo=ppo_steps(tank(), options),
    )
    ours, ppo = times["tank"], times["ppo"]
    yield "A step of `learn` on a user's `CompiledEnv`", f"{ours}", f"PPO: {ppo}", faster(ours, ppo)
    yield "The same on `tdac/Pendulum-v0`", f"{times['pendulum']}", "", ""
    yield "Compiling one more environment", f"{compiling}", "", ""


def _bare_steps(env: gym.Env, n: int) -> None:
    env.reset(seed=0)
    action = np.zeros(1, np.float32)
    for _ in range(n):
        if env.step(action)[3]:
            env.reset()


def python_step(options: Options) -> Iterator[Line]:
    times = in_turn(
        options,
        stac=(stac(PENDULUM, "python").learn, 20_000),
        bare=(partial(_bare_steps, gym.make(PENDULUM)), 10_000),
        eight=(stac(make_vec_env(PENDULUM, 8), "python").learn, 16_000),
        ppo=ppo_steps(PENDULUM, options),
        a2c=(A2C("MlpPolicy", PENDULUM, seed=0, device="cpu").learn, 500),
        torch=(stac(PENDULUM, "python", backend="torch").learn, 100),
    )
    ours, bare = times["stac"], times["bare"]
    yield "A step of `learn` on Gymnasium's Pendulum", f"{ours}", f"PPO: {times['ppo']}", faster(ours, times["ppo"])
    yield "", "", f"A2C: {times['a2c']}", faster(ours, times["a2c"])
    yield "", "", f"STAC's torch backend: {times['torch']}", faster(ours, times["torch"])
    yield "", "", f"the bare environment: {bare}", f"{digits(ours / bare)} bare steps"
    yield "A transition with 8 such environments", f"{times['eight']}", "", ""


def calls(function: Callable[[], object], n: int) -> None:
    for _ in range(n):
        function()


def predictions(model: STAC | PPO, deterministic: bool) -> Callable[[int], None]:
    return partial(calls, partial(model.predict, np.float32([0.6, 0.8, 1.5]), deterministic=deterministic))


def predict(options: Options) -> Iterator[Line]:
    model, peer = stac(PENDULUM, "python").learn(1000), PPO("MlpPolicy", PENDULUM, seed=0, device="cpu")
    for name, deterministic in ("`predict` on one observation", False), ("The same, deterministic", True):
        ours, ppo = in_turn(
            options, ours=(predictions(model, deterministic), 5000), ppo=(predictions(peer, deterministic), 500)
        ).values()
        yield name, f"{ours}", f"PPO: {ppo}", faster(ours, ppo)


def widths(options: Options) -> Iterator[Line]:
    for width in 16, 64, 256:
        model = stac("tdac/Pendulum-v0", "compiled", policy_kwargs={"net_arch": [width, width]})
        (step,) = in_turn(options, step=(model.learn, 200_000_000 // (width**2 + 2000))).values()
        size = len(model.policy.parameters_to_vector())
        each = f"{digits(1e9 * step.median / size)} ns for each of {size:,} weights"
        yield f"A compiled step with {width}×{width} networks", f"{step}", "", each
