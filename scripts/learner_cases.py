"""Short runs that each give a cost. Among them is the case that each of STAC's mechanisms was made for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from numpy import ndarray
from numpy.random import Generator

from scripts.benchmark_plant import PIDS, costs, pid
from scripts.benchmark_tasks import gap
from scripts.tasks import operations as problems
from scripts.tasks import plants as outside
from scripts.tasks.operations import empty, simulated_cost
from tdac_envs import CompiledEnv

Build = Callable[..., Any]  # from an environment and arguments to an untrained model


def _follow(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    """`params` holds the actuator's gain, a fixed charge, and a wild value for the next reward and the next reading."""
    state[0] = 0.9 * state[0] + 0.3 * params[0] * action[0] + 0.02 * rng.normal()
    cost, state[2] = (state[0] - state[1]) ** 2 + params[1] + params[2], params[3]
    if rng.random() < 0.02:
        state[1] = rng.uniform(-1, 1)
    return -cost, False


def _read(state: ndarray, params: ndarray, out: ndarray) -> None:
    out[0], out[1] = state[0] + state[2], state[1]


def servo(gain: float = 1.0) -> CompiledEnv:
    seen, push = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))
    return CompiledEnv(empty, _follow, seen, push, [gain, 0, 0, 0], state_size=3, observe=_read)


def _trade(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    """The state is the price, the charge and the hour. A trade that does not fit the battery is fined."""
    bought, price = 2 * action[0] - 6, state[0]
    fits = 0 <= state[1] + bought <= 24
    state[1], state[2] = state[1] + bought * fits, (state[2] + 1) % 24
    state[0] = 30 + 20 * np.sin(state[2] * np.pi / 12)
    return -bought * price if fits else -9999.0, False


def fined_battery() -> CompiledEnv:
    return CompiledEnv(empty, _trade, spaces.Box(0, 60, (3,)), spaces.Discrete(7))


def _roll_into_valley(state: ndarray, params: ndarray, rng: Generator) -> None:
    state[0] = rng.uniform(-0.6, -0.4)


def _drive(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    """Moore's mountain car."""
    speed = min(max(state[1] + 0.001 * (action[0] - 1) - 0.0025 * np.cos(3 * state[0]), -0.07), 0.07)
    state[0], state[1] = max(state[0] + speed, -1.2), speed * (state[0] + speed > -1.2)
    return -1.0, state[0] >= 0.5


def mountain_car() -> gym.Env:
    return TimeLimit(CompiledEnv(_roll_into_valley, _drive, spaces.Box(-2, 2, (2,)), spaces.Discrete(3)), 200)


def _episode_cost(model: Any, env: gym.Env, n_episodes: int = 20) -> float:
    envs, total = [gym.make(env.spec) if env.spec else mountain_car() for _ in range(n_episodes)], 0.0
    seen = np.array([one.reset(seed=999_000 + index)[0] for index, one in enumerate(envs)])
    while envs:
        results = [
            one.step(action) for one, action in zip(envs, model.predict(seen, deterministic=True)[0], strict=True)
        ]
        going = [(one, result[0]) for one, result in zip(envs, results, strict=True) if not (result[2] or result[3])]
        total, envs, seen = (
            total + sum(result[1] for result in results),
            [one for one, _ in going],
            np.array([x for _, x in going]),
        )
    return -total / n_episodes


def episodic(name: str, n_steps: int, build: Build, **arguments: Any) -> float:
    make = mountain_car if name == "car" else partial(gym.make, name)
    return _episode_cost(build(make(), **arguments).learn(n_steps, log_interval=None), make())


def exact(name: str, n_steps: int, build: Build, **options: Any) -> float:
    return gap(build(gym.make(name, **options)).learn(n_steps, log_interval=None), gym.make(name, **options))


def continuing(make: Callable[[], gym.Env], n_steps: int, build: Build, n_scored: int = 4000) -> float:
    return simulated_cost(build(make()).learn(n_steps, log_interval=None), make(), n_scored)


def changed(place: int, value: float, before: int, lasts: int, after: int, build: Build) -> float:
    """One of the servo's `params` has another value for some steps. The cost is the last policy's, in hundredths."""
    env = servo()
    model, usual = build(env).learn(before, log_interval=None), env.params[place]
    env.params[place] = value
    model.learn(lasts, log_interval=None, reset_num_timesteps=False)
    gain, env.params[place] = env.params[0], usual
    model.learn(after, log_interval=None, reset_num_timesteps=False)
    return 100 * simulated_cost(model, servo(gain), 4000)


def taught(teacher: str, build: Build) -> float:
    """The mean cost of the first 100,000 steps after imitating a PID on the oven, in hundredths."""
    return 100 * costs(build(outside.oven()).imitate(pid(*PIDS[teacher]), 4000), 50).mean()


def taught_together(build: Build) -> float:
    """The cost of the first 20,000 steps after imitating the rule for ten items that share a truck, with no gate."""
    model = build(problems.joint_replenishment(as_box=False), policy_kwargs={"gate": False})
    return costs(model.imitate(problems.truck_rule(), 6000), 10).mean()


def scored(make: Callable[[], gym.Env], scorer: Callable, n_steps: int, build: Build, **arguments: Any) -> float:
    return scorer(build(make(), **arguments).learn(n_steps, log_interval=None))


CASES: dict[str, Callable[[Build], float]] = {
    "Pendulum": partial(episodic, "tdac/Pendulum-v0", 100_000),
    "CartPole": partial(episodic, "tdac/CartPole-v0", 100_000),
    "CartPole, for longer": partial(episodic, "tdac/CartPole-v0", 500_000),
    "lost sales": partial(exact, "tdac/LostSales-v0", 250_000),
    "lost sales, for longer": partial(exact, "tdac/LostSales-v0", 4_000_000),
    "mountain car": partial(episodic, "car", 100_000),
    "a tank that can trip": partial(continuing, outside.tank, 50_000),
    "a busy queue": partial(exact, "tdac/CrissCross-v0", 500_000, load="IH"),
    "300 items": partial(scored, partial(problems.many_skus, False), problems.many_skus_gap, 400_000),
    "a new charge of 1": partial(changed, 1, 1, 100_000, 10_000, 0),
    "a new charge of 10,000": partial(changed, 1, 1e4, 40_000, 20_000, 0),
    "a wild first reward": partial(changed, 2, 1e9, 0, 1, 40_000),
    "a wild later reward": partial(changed, 2, 1e9, 40_000, 1, 20_000),
    "a flipped actuator": partial(changed, 0, -1, 300_000, 60_000, 0),
    "a large fine": partial(continuing, fined_battery, 500_000, n_scored=960),
    "orders up to 5,000": partial(scored, partial(problems.wide_orders, 5000), problems.wide_orders_gap, 200_000),
    "after a good PID": partial(taught, "good"),
    "after a rule for ten items": taught_together,
    "a fixed charge": partial(scored, problems.fixed_charge, problems.fixed_charge_gap, 100_000),
}
