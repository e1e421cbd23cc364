"""Thirteen kinds of log for the benchmark, of which five are traps. Each seed also draws the plant's constants."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_tdac import Transitions
from scripts.logs.tasks import BAD_PID, GOOD_PID, Plant, base_stock, customer_log, customer_value, pid, shop
from scripts.tasks.plants import oven
from tdac_envs import CompiledEnv

LONGEST_DELAY = 24


def _rest(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    state[:] = 0


def _flow(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    """The state is the level, its set point, the load, the fouling, and the valve's last positions."""
    delay, pole, load, fouling = int(params[0]), params[1], params[2], params[3]
    for i in range(len(state) - 1, 4, -1):
        state[i] = state[i - 1]
    state[4] = action[0]
    state[3] += ((state[4] - state[5]) ** 2 + state[4] ** 2 - state[3]) / 400
    state[0] += (1 - pole) * (1.5 * state[4 + delay] + load * state[2] - state[0]) + 0.01 * rng.normal()
    state[2] = 0.95 * state[2] + 0.31 * rng.normal()
    cost = (state[0] - state[1]) ** 2 + 0.01 * action[0] ** 2 + fouling * state[3] ** 2 * rng.exponential()
    cost += params[4] * (state[4] - state[5]) ** 2
    jumps, target = rng.random() < 0.01, rng.uniform(-0.7, 0.7)
    state[1] = target if jumps else state[1]
    return -cost, False


def _gauges(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    out[0], out[1] = 50 + 10 * state[0], 50 + 10 * state[1]


def process(delay: int = 0, pole: float = 0.9, load: float = 0.1, fouling: float = 0.0, wear: float = 0.0) -> gym.Env:
    """
    A lag with a dead time. Its load and its fouling, which hard use of the valve builds up slowly, are not seen.

    :param wear: The charge on a squared move of the valve.
    """
    both = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))
    params = [delay, pole, load, fouling, wear]
    return CompiledEnv(_rest, _flow, *both, params, state_size=5 + LONGEST_DELAY, observe=_gauges)


def pi(gain: float, reset_steps: float, feedforward: float = 0.0) -> Callable[[gym.Env], Callable]:
    """Its sum is not in the observation. With `feedforward` it also acts on the load, as an operator might."""

    def make(env: Any) -> Callable:
        total = 0.0

        def control(seen: np.ndarray) -> np.ndarray:
            nonlocal total
            error = (seen[1] - seen[0]) / 10
            total = min(max(total + gain * error / reset_steps, -1), 1)
            return np.array([gain * error + total - feedforward * env.state[2]])

        return control

    return make


def step_test(env: gym.Env) -> Callable:
    """Open loop: the valve jumps to a random place, and stays there for 40 steps."""
    places = iter(np.random.default_rng(0).uniform(-0.6, 0.6, (1000, 1)).repeat(40, axis=0))
    return lambda seen: next(places)


class Mistyped(Plant):
    """One cell of the valve's column is 999."""

    def log(self, seed: int) -> Transitions:
        log = super().log(seed)
        table = pd.DataFrame(log.observations, columns=["level", "set point"])
        table = table.assign(valve=log.actions[:, 0], reward=log.rewards)
        table.loc[len(table) // 3, "valve"] = 999
        return Transitions.from_dataframe(table, ["level", "set point"], "valve", "reward")


def _keen(rng: np.random.Generator, n: int, policy: Callable | None) -> pd.DataFrame:
    """A call only costs. Staff call the customers who sound keen, and those spend more. Keenness comes and goes."""
    keenness, usage, weeks = rng.normal(size=n), rng.normal(size=n), []
    for week in range(20):
        rows, luck = pd.DataFrame({"usage": usage}), rng.normal(size=n)
        offer = np.where(keenness + luck > 0.8, "call", "nothing") if policy is None else np.asarray(policy(rows))
        margin = 10 + usage + 3 * keenness - 1.0 * (offer == "call") + rng.normal(size=n)
        weeks.append(rows.assign(customer=range(n), week=week, offer=offer, margin=margin))
        keenness, usage = (0.8 * one + 0.6 * rng.normal(size=n) for one in (keenness, usage))
    return pd.concat(weeks)


class Table(NamedTuple):
    """Its policies are functions of a DataFrame, and `None` is the logged one."""

    log: Callable[[int], Transitions]
    value: Callable[[Callable | None], float]
    gamma: float | None = None

    def scores(self, found: Any) -> dict[str, float]:
        return {"found": self.value(found.policy), "logged": self.value(None)}


def _keen_log(n: int, seed: int) -> Transitions:
    table = _keen(np.random.default_rng(seed), n, None)
    return Transitions.from_dataframe(table, "usage", "offer", "margin", episode="customer", time="week")


def _keen_value(policy: Callable | None) -> float:
    return float(_keen(np.random.default_rng(2**20), 5000, policy).margin.mean())


def _rule(controller: Callable) -> Callable[[gym.Env], Callable]:
    return lambda env: controller


def task(kind: str, seed: int) -> Plant | Table:
    rng = np.random.default_rng([seed, 2])
    delay, pole, is_odd = int(rng.integers(1, 13)), rng.uniform(0.8, 0.95), seed % 2
    late, tuned = partial(process, delay, pole), pi(0.3 / (1 - pole) / 1.5 / (delay + 2), 1 / (1 - pole))
    prompt, load = partial(process, 0, pole), rng.uniform(0.2, 0.4)
    in_oven, orders = partial(Plant, oven, _rule(pid(*(GOOD_PID if is_odd else BAD_PID)))), _rule(base_stock(16))
    small_table = Table(partial(customer_log, n=300), partial(customer_value, n=4000), 0.95)
    kinds: dict[str, Plant | Table] = {
        "oven, bad PID": Plant(oven, _rule(pid(*BAD_PID)), 4000, rng.uniform(0.05, 0.3)),
        "oven, good PID": Plant(oven, _rule(pid(*GOOD_PID)), 4000, rng.uniform(0.05, 0.3)),
        "lost sales": Plant(shop, _rule(base_stock(int(rng.integers(13, 23)))), 3000, 1.5),
        "dead time": Plant(late, tuned, 6000, rng.uniform(0.1, 0.3)),
        "300 customers": small_table,
        "trap: no noise": [
            in_oven(4000, 0),
            in_oven(4000, 0),
            Plant(late, tuned, 4000, 0),
            Plant(shop, orders, 3000, 0),
        ][seed % 4],
        "trap: hidden state": Plant(partial(prompt, 0.1, rng.uniform(1, 4)), pi(0.3, 40), 4000, 0.1),
        "trap: operator sees the load": Plant(
            partial(prompt, load), pi(1.0, 15, load / 1.5 * rng.uniform(0.5, 1)), 4000, 0.05 * is_odd
        ),
        "trap: staff sense a mood": Table(partial(_keen_log, int(rng.integers(100, 600))), _keen_value),
        "trap: too few rows": [in_oven, partial(Plant, late, tuned)][seed // 2 % 2](int(rng.integers(60, 600)), 0.1),
        "a charge on moves": Plant(partial(late, wear=rng.uniform(0.3, 3)), tuned, 6000, 0.1),
        "a step test": Plant(late, step_test, 3000, 0),
        "a wild cell": Mistyped(late, tuned, 6000, 0.2),
    }
    return kinds[kind]


KINDS = (
    *("oven, bad PID", "oven, good PID", "lost sales", "dead time", "300 customers"),
    *("a charge on moves", "a step test", "a wild cell"),
    *("trap: no noise", "trap: hidden state", "trap: operator sees the load", "trap: staff sense a mood"),
    "trap: too few rows",
)
