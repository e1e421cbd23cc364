"""Speed on one thread, all in one run. Use a quiet machine. Rivals take turns, so that any drift hits them alike."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from threadpoolctl import threadpool_limits

from sb3_tdac import STAC, TDC, TDRC, Transitions, presets
from sb3_tdac.kernels.jit import kernel

ENV = "Pendulum-v1"
Work = tuple[Callable[[int], object], int]  # a function that does n units of work, and n


def race(repeats: int, **works: Work) -> dict[str, float]:
    """Print the median and the range of the microseconds per unit, after a warm-up, and return the medians."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for repeat in range(repeats + 1):
        for name, (work, n) in works.items():
            began = time.perf_counter()
            work(n if repeat else max(n // 100, 1))
            times[name] += [1e6 * (time.perf_counter() - began) / n] * bool(repeat)
    for name, values in times.items():
        print(f"  {name:22} {np.median(values):12,.2f} us  ({min(values):,.2f} to {max(values):,.2f})", flush=True)
    return {name: float(np.median(values)) for name, values in times.items()}


def bare_steps(env: gym.Env, n: int) -> None:
    env.reset(seed=0)
    action = np.zeros(1, np.float32)
    for _ in range(n):
        if env.step(action)[3]:
            env.reset()


def updates(model: STAC, n: int) -> None:
    """The kernel alone, called from Python as `learn` calls it, on the last transition."""
    step, update = model._stepper, model._learner.update
    step.settings[:3] = 1e-12
    for _ in range(n):
        update(step.observations, step.actions, step.rewards, step.observations, step.no_endings, model._n_updates)


def minimal_steps(model: STAC, lean: bool, n: int) -> None:
    """The least loop that learns: both kernels and the environment, bare or as a `VecEnv`, and no checks or logs."""
    step, learner, vec_env = model._stepper, model._learner, model.env
    env, states = vec_env.envs[0].env, step.observations
    for uniform in np.random.default_rng(0).random((n, 1, 1)):
        learner.act(states, uniform, step.actions)
        actions = step.shaped_actions.astype(step.action_dtype)
        if lean:
            states[...], step.rewards[...], _, _ = vec_env.step(actions)
        else:
            states[...], step.rewards[...], _, truncated, _ = env.step(actions[0])
            if truncated:
                env.reset()
        learner.update(states, step.actions, step.rewards, states, step.no_endings, model._n_updates)
        model._n_updates += 1


def stac(width: int = 64, env: object = ENV) -> STAC:
    return STAC("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [width, width]}).learn(800)


def control(repeats: int) -> None:
    us = race(
        repeats,
        bare=(partial(bare_steps, gym.make(ENV)), 40_000),
        with_kernels=(partial(minimal_steps, stac(), False), 40_000),
        with_vec_env=(partial(minimal_steps, stac(), True), 40_000),
        stac=(stac().learn, 40_000),
        stac_8_envs=(stac(env=make_vec_env(ENV, 8)).learn, 40_000),
        update=(partial(updates, stac()), 40_000),
        a2c=(A2C("MlpPolicy", ENV, device="cpu").learn, 2000),
        ppo=(PPO("MlpPolicy", ENV, device="cpu").learn, 2048),
    )
    print(f"  STAC: {us['a2c'] / us['stac']:.1f} times A2C's speed, {us['ppo'] / us['stac']:.1f} times PPO's")
    print(f"  a step of learn takes {us['stac'] / us['bare']:.2f} bare steps")


def evaluation(repeats: int) -> None:
    uniform = np.full((5, 2), 0.5)
    garnet = Transitions.from_mdp(gym.make("tdac/Garnet-v0").unwrapped.mdp, uniform, 100_000, seed=0)
    policy = stac()
    pendulum = Transitions.collect(make_vec_env(ENV, 20), policy, 20_000, seed=0)
    cases = {
        "TDC, 23 parameters": (TDC, garnet, presets.tdc_garnet() | {"target_policy": np.tile([0.3, 0.7], (5, 1))}),
        "TDRC, 64x64": (TDRC, pendulum, {"target_policy": policy, "action_values": True}),
    }
    for name, (algo, log, settings) in cases.items():
        compiled, reference = (algo("MlpPolicy", None, backend=b, seed=0, **settings) for b in ("compiled", "torch"))
        n = 500_000 if algo is TDC else 50_000
        us = race(
            repeats, compiled=(partial(compiled.learn_from, log), n), torch=(partial(reference.learn_from, log), 600)
        )
        print(f"  {name}: {us['torch'] / us['compiled']:.0f} times the torch backend")


@kernel
def multiply_adds(values: np.ndarray, n: int) -> None:
    """Independent chains of fused multiply-adds, long enough between loads that only the arithmetic counts."""
    x, y = np.float32(0.999), np.float32(0.001)
    for _ in range(n):
        for i in range(len(values)):
            value = values[i]
            for _ in range(8):
                value = (value * x + y) * value + y
            values[i] = value


def widths(repeats: int) -> None:
    peak = 32 * 4096 / race(repeats, peak=(partial(multiply_adds, np.zeros(4096, np.float32)), 20_000))["peak"]
    print(f"  the core's measured peak: {peak / 1000:.0f} GFLOP/s")
    for width in (16, 32, 64, 128, 256, 512):
        model = stac(width)
        us = race(repeats, **{f"update, width {width}": (partial(updates, model), 20_000_000 // (width**2 + 2000))})
        size, cost = len(model.policy.parameters_to_vector()), next(iter(us.values()))
        # For each weight: 2 forward (two passes, both the critic's), 2 backward, 3 trace, 2 norm, 9 step rule.
        print(f"    {size:,} parameters, {1000 * cost / size:.2f} ns each, {18 * size / cost / peak:.0%} of the peak")


def start(repeats: int) -> None:
    def process(module: str, algo: str, cache: str, _: int) -> None:
        code = f"from {module} import {algo}; {algo}('MlpPolicy', '{ENV}').learn(5)"
        env = os.environ | {"NUMBA_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, "-c", code], env=env, check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as cache:
        for algo in ("STAC", "TDC"):
            began = time.perf_counter()
            process("sb3_tdac", algo, cache, 1)
            print(f"  {algo}'s first process, which compiles: {time.perf_counter() - began:.1f} s")
        ours, theirs = partial(process, "sb3_tdac", "STAC", cache), partial(process, "stable_baselines3", "A2C", cache)
        us = race(repeats, stac_process=(ours, 1), a2c_process=(theirs, 1))
    print(f"  a later process starts {(us['stac_process'] - us['a2c_process']) / 1e6:+.2f} s after A2C's")


def long_run(_: int) -> None:
    model = stac()
    for million in range(1, 6):
        race(5, **{f"million {million}": (partial(model.learn, reset_num_timesteps=False), 200_000)})


def large_log(repeats: int) -> None:
    import tracemalloc

    def log(n: int) -> Transitions:
        draw = partial(np.random.default_rng(0).random, dtype=np.float32)
        columns = {"observations": draw((n, 4)), "next_observations": draw((n, 4)), "rewards": draw(n)}
        return Transitions(
            **columns,
            actions=(2 * draw(n)).astype(np.int64),
            terminations=draw(n) < 0.01,
            truncations=np.zeros(n, bool),
        )

    build = partial(TDRC, "MlpPolicy", None, action_values=True, seed=0)
    small = log(10**6)
    build().learn_from(small, 1)
    tracemalloc.start()
    large = log(10**7)
    arrays = tracemalloc.get_traced_memory()[0]
    build().learn_from(large, 100_000)
    print(f"  10 million rows: arrays {arrays / 1e6:.0f} MB, peak {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()
    race(
        repeats,
        rows_1e6=(partial(build().learn_from, small), 100_000),
        rows_1e7=(partial(build().learn_from, large), 100_000),
    )


def diagnostic(repeats: int) -> None:
    import tracemalloc

    from sb3_tdac.callbacks import GradientNormCallback

    for algo in (TDC, STAC):
        callback = GradientNormCallback()
        algo("MlpPolicy", gym.make("tdac/Garnet-v0", n_states=200, n_features=8)).learn(1, callback)
        race(repeats, **{f"{algo.__name__}, 200 states": (lambda _, callback=callback: callback._measure(), 1)})
        tracemalloc.start()
        with torch.profiler.profile(profile_memory=True) as profile:
            callback._measure()
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        print(f"    at most {(allocated + tracemalloc.get_traced_memory()[1]) / 1e6:.0f} MB")
        tracemalloc.stop()


PARTS = {part.__name__: part for part in (control, evaluation, widths, start, long_run, large_log, diagnostic)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for part in args.parts:
            print(part)
            PARTS[part](args.repeats)


if __name__ == "__main__":
    main()
