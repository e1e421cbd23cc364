"""Short runs that each give a cost. Among them is the case that each mechanism was made for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import RescaleAction
from numpy import ndarray
from numpy.random import Generator

from sb3_tdac import TDAC, evaluate_average_reward
from scripts.tasks.catalog import TASKS
from scripts.tasks.plants import empty
from scripts.tasks.scoring import play
from tdac_envs import CompiledEnv

PPO = {"learning_rate": 3e-4, "gamma": 0.99, "ent_coef": 0.01}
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


def _bid(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    """A bid has a fee, and wins only if it is above a rival's."""
    bid, worth = action[0], 900 + 100 * state[0]
    state[0] = rng.uniform(-1, 1)
    return (worth - bid) * (bid > rng.uniform(400, 600)) - 0.01 * bid, False


def auction() -> CompiledEnv:
    return CompiledEnv(empty, _bid, spaces.Box(-1, 1, (1,)), spaces.Box(0, 1000, (1,)))


def simulated_cost(policy: Any, env: gym.Env, n_steps: int) -> float:
    return -evaluate_average_reward(policy, env, n_steps, seed=999_999).mean


def episodic(task: str, n_steps: int, build: Build, **arguments: Any) -> float:
    """Minus the return, on a task of the scoreboard."""
    make = TASKS[task].make
    model = build(make(), **arguments).learn(n_steps, log_interval=None)
    return -play(model, [make() for _ in range(20)], episodes=1, per="episode", seed=999_000).value


def gap(task: str, n_steps: int, build: Build, **arguments: Any) -> float:
    """The percentage above the least cost, on a task of the scoreboard that has a solver."""
    solver = TASKS[task].solver()
    model = build(TASKS[task].make(), **arguments).learn(n_steps, log_interval=None)
    return 100 * (solver.evaluate(model).value / solver.optimum() - 1)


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


def pupil(name: str, n_steps: int, summary: Callable, build: Build) -> float:
    """A summary of what it costs, in hundredths, at each 500 steps of learning from a controller's level."""
    task = TASKS[name]
    model = build(task.make(), learner=TDAC).imitate(task.rules[0], task.lesson)
    costs = [-model.learn(500, reset_num_timesteps=False).average_reward for _ in range(n_steps // 500)]
    return 100 * summary(costs)


def pupil_in_per_cent(build: Build) -> float:
    """The mean cost, in hundredths, of learning from a bad PID whose power runs from 0 to 100."""
    task = TASKS["oven-after-bad-pid"]
    model = build(RescaleAction(task.make(), np.float32(0), np.float32(100)), learner=TDAC)
    model.imitate(lambda seen: 50 + 50 * task.rules[0](seen), task.lesson)
    return -100 * np.mean([model.learn(500, reset_num_timesteps=False).average_reward for _ in range(40)])


CASES: dict[str, Callable[[Build], float]] = {
    "Pendulum": partial(episodic, "pendulum", 100_000),
    "Pendulum, with PPO's arguments": partial(episodic, "pendulum", 100_000, **PPO),
    "CartPole": partial(episodic, "cartpole", 100_000),
    "lost sales": partial(gap, "lost-sales", 250_000),
    "lost sales, for longer": partial(gap, "lost-sales", 2_000_000),
    "mountain car": partial(episodic, "car", 100_000),
    "300 items": partial(gap, "300-items", 400_000),
    "a new charge of 10,000": partial(changed, 1, 1e4, 40_000, 20_000, 0),
    "a wild later reward": partial(changed, 2, 1e9, 40_000, 1, 20_000),
    "a flipped actuator": partial(changed, 0, -1, 300_000, 60_000, 0),
    "a large fine": partial(continuing, fined_battery, 500_000, n_scored=960),
    "orders up to 5,000": partial(gap, "orders-to-5000", 200_000),
    "an auction": partial(continuing, auction, 100_000),
    "a fixed charge": partial(gap, "fixed-charge", 100_000),
    "TDAC on Pendulum": partial(episodic, "pendulum", 2000, learner=TDAC),
    "TDAC on CartPole": partial(episodic, "cartpole", 20_000, learner=TDAC),
    "TDAC on the cliff": partial(episodic, "cliff", 10_000, learner=TDAC),
    "TDAC on mountain car": partial(episodic, "car", 40_000, learner=TDAC),
    "TDAC on the lander": partial(episodic, "lander-continuous", 20_000, learner=TDAC),
    "TDAC on Taxi": partial(
        episodic, "taxi", 40_000, learner=TDAC, batch_size=32, policy_kwargs={"net_arch": [64, 64]}
    ),
    "TDAC on a fixed charge": partial(gap, "fixed-charge", 20_000, learner=TDAC),
    "TDAC on lost sales": partial(gap, "lost-sales-p9-l3", 30_000, learner=TDAC),
    "TDAC after a good PID, at its worst": partial(pupil, "oven-after-good-pid", 10_000, max),
    "TDAC after a bad PID, at its end": partial(pupil, "oven-after-bad-pid", 40_000, lambda all_: np.mean(all_[-20:])),
    "TDAC after a bad PID, in per cent": pupil_in_per_cent,
}
