"""Textbook problems of maintenance, pricing, stopping and storage, most with an exact solver or a tuned rule."""

from collections.abc import Callable
from functools import cache, partial
from statistics import NormalDist
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy import ndarray
from numpy.random import Generator
from scipy import stats

from scripts.tasks.plants import empty
from scripts.tasks.scoring import Outcome, Rule, Solver, Tables, decide, play
from tdac_envs import CompiledEnv

# Maintenance: inspect again after one of five waits, or replace.

WAITS, WORN_OUT = (1.0, 2.0, 4.0, 8.0, 12.0), 12


def _inspect(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    wear, state[0] = state[0], 0
    if wear == WORN_OUT:
        return -200.0, False, (5.0,)
    if action[0] == len(WAITS):
        return -40.0, False, (1.0,)
    hours = WAITS[int(action[0])]
    state[0] = min(wear + rng.poisson(hours / 2), WORN_OUT)
    return -5 - 0.3 * wear * hours, False, (hours,)


def maintenance() -> gym.Env:
    return CompiledEnv(empty, _inspect, spaces.Box(0, WORN_OUT, (1,)), spaces.Discrete(6), info=["hours"])


def maintenance_solver() -> Solver:
    tables, wear = Tables.zeros(WORN_OUT + 1, 6), np.arange(WORN_OUT + 1)
    for action, hours in enumerate(WAITS):
        tables.moves[:, action] = stats.poisson.pmf(wear - wear[:, None], hours / 2)
        tables.moves[:, action, -1] += 1 - tables.moves[:, action].sum(1)
        tables.costs[:, action], tables.times[:, action] = 5 + 0.3 * wear * hours, hours
    tables.moves[:, -1] = tables.moves[-1] = wear == 0
    tables.costs[:, -1], tables.costs[-1], tables.times[-1] = 40, 200, 5
    return tables.solver()


# A season's pricing (Gallego and van Ryzin): 60 units, 120 days, and it ends when they are sold.

UNITS, DAYS = 60, 120


def _stock_up(state: ndarray, params: ndarray, rng: Generator) -> None:
    state[0] = UNITS


def _sell(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    price = 20 + 10 * action[0]
    sold = min(state[0], rng.poisson(6 * np.exp(-price / (35 - state[1] / 8))))
    state[0], state[1] = state[0] - sold, state[1] + 1
    return price * sold, state[0] == 0 or state[1] == DAYS


def pricing() -> gym.Env:
    return CompiledEnv(_stock_up, _sell, spaces.Box(0, DAYS, (2,)), spaces.Discrete(9))


def _season_revenue(model: Any = None) -> float:
    """By backward induction, under the model's prices or else the best ones."""
    left, prices, demands = np.arange(UNITS + 1), 20 + 10 * np.arange(9), np.arange(30)
    sold, values = np.minimum.outer(left, demands), np.zeros(UNITS + 1)
    for day in reversed(range(DAYS)):
        chances = stats.poisson.pmf(demands[:, None], 6 * np.exp(-prices / (35 - day / 8)))
        by_price = sold @ chances * prices + values[left[:, None] - sold] @ chances
        if model is None:
            values = by_price.max(1)
        else:
            values = by_price[left, decide(model, np.column_stack([left, np.full(UNITS + 1, day)]))]
    return values[-1]


def pricing_solver() -> Solver:
    return Solver(lambda model: Outcome(_season_revenue(model)), _season_revenue)


# A lorry is offered one of twenty loads, and may wait an hour for the next offer.

LOAD_HOURS, LOAD_FEES = (
    np.linspace(1, 30, 20),
    np.random.default_rng(1).uniform(5, 25, 20) * np.linspace(1, 30, 20) ** 0.8,
)


def _haul(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    fee, hours, load = state[0], state[1], rng.integers(0, 20)
    state[0], state[1] = LOAD_FEES[load], LOAD_HOURS[load]
    return (fee, False, (hours * rng.exponential(1.0),)) if action[0] else (-2.0, False, (1.0,))


def haulage() -> gym.Env:
    return CompiledEnv(empty, _haul, spaces.Box(0, 500, (2,)), spaces.Discrete(2), info=["hours"])


def haulage_solver() -> Solver:
    def rate(takes: ndarray) -> float:
        return np.where(takes, LOAD_FEES, -2).sum() / np.where(takes, LOAD_HOURS, 1).sum()

    best = 0.0
    for _ in range(20):  # Dinkelbach's method
        best = rate(LOAD_FEES - best * LOAD_HOURS > -2 - best)
    return Solver(lambda model: Outcome(rate(decide(model, np.column_stack([LOAD_FEES, LOAD_HOURS])))), lambda: best)


# An owner gets an offer from 0 to 100 each week, pays 1 a week to wait, and sells once.


def _first_offer(state: ndarray, params: ndarray, rng: Generator) -> None:
    state[0] = rng.uniform(0, 100)


def _consider(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    offer, state[0] = state[0], rng.uniform(0, 100)
    return (offer, True) if action[0] else (-1.0, False)


def selling() -> gym.Env:
    return CompiledEnv(_first_offer, _consider, spaces.Box(0, 100, (1,)), spaces.Discrete(2))


def selling_solver() -> Solver:
    def evaluate(model: Any) -> Outcome:
        offers = np.linspace(0.025, 99.975, 2000)
        sells = decide(model, offers)
        return Outcome((sells @ offers - (1 - sells).sum()) / max(sells.sum(), 1))

    return Solver(evaluate, lambda: 101 - 200**0.5)


# A server picks one of five speeds at a cost of their square, and must keep the mean queue below 3.

MOST_WAITING = 3.0


def _serve(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    waiting = state[0]
    state[0] = min(max(waiting - (rng.random() < action[0] / 4), 0.0) + (rng.random() < 0.4), 20)
    return -(action[0] ** 2), False, (waiting,)


def server() -> gym.Env:
    return CompiledEnv(empty, _serve, spaces.Box(0, 20, (1,)), spaces.Discrete(5), info=["waiting"])


def server_solver() -> Solver:
    tables, (waiting, speed) = Tables.zeros(21, 5), np.indices((21, 5))
    for served, arrived in np.ndindex(2, 2):
        chance = (speed / 4 if served else 1 - speed / 4) * (0.4 if arrived else 0.6)
        tables.moves[waiting, speed, np.minimum(np.maximum(waiting - served, 0) + arrived, 20)] += chance
    tables.costs[:], tables.uses[:] = speed**2, waiting
    return tables.solver(MOST_WAITING)


# A cash machine is topped up each night with up to a million. A day's withdrawals are about 3,000.


def _top_up(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net = min(state[0] + action[0], 50_000) - rng.normal(3000, 500)
    state[0] = max(net, 0.0)
    return -max(net, -9 * net) / 1000, False


def cash_machine() -> gym.Env:
    return CompiledEnv(empty, _top_up, spaces.Box(0, 50_000, (1,)), spaces.Box(0, 1e6, (1,)))


def top_up_rule(cash: ndarray) -> ndarray:
    """The best rule fills up to the 90th percentile of a day's withdrawals."""
    return np.maximum(3000 + 500 * NormalDist().inv_cdf(0.9) - cash, 0)


# Eight pumps wear, and each can get one of three kinds of care. The crew's visit costs 15.


def _care(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    cost = 15.0 * (action.max() > 0)
    for pump in range(8):
        state[pump] = min((state[pump], state[pump] // 2, 0.0)[int(action[pump])] + rng.poisson(0.2 + pump / 10), 20)
        cost += 1.5 * action[pump] + state[pump] ** 2 / 50
    return -cost, False


def pumps() -> gym.Env:
    return CompiledEnv(empty, _care, spaces.Box(0, 20, (8,)), spaces.MultiDiscrete([3] * 8))


def _pump_rule(call: float, overhaul: float, wear: ndarray) -> ndarray:
    return 2 * (wear >= overhaul) * (np.square(wear).sum() >= call)


@cache
def _tuned_pump_rule() -> Callable[[ndarray], ndarray]:
    """Call the crew at some total of squared wear, and overhaul the pumps above some wear: the best of twelve."""
    rules = [partial(_pump_rule, call, overhaul) for call in (200, 275, 350, 425) for overhaul in (3, 4, 5)]
    return max(rules, key=lambda rule: play(Rule(rule), [pumps()], steps=3000, seed=0).value)


def pump_rule(wear: ndarray) -> ndarray:
    return _tuned_pump_rule()(wear)


# Machines, stores and servers whose optimum is not known, and an option.


def _wear(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple[float, bool]:
    cost = 4.0 * (action.max() > 0)  # calling the crew out
    for i in range(len(state)):
        if action[i] > 0:
            cost, state[i] = cost + 2 + 8 * (state[i] >= 10), 0
        state[i] = min(state[i] + rng.poisson(0.4 + 0.2 * i), 10)
        cost += 0.05 * state[i] + 5 * (state[i] >= 10)
    return -cost, False


def machines() -> gym.Env:
    """Four machines wear out. Servicing them together saves a call-out, and a broken one costs more."""
    return CompiledEnv(empty, _wear, spaces.Box(0, 10, (4,)), spaces.MultiBinary(4))


def _store(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple[float, bool]:
    flow = action[0] - 1
    paid = -state[1] * (flow / 0.95 if flow > 0 else flow * 0.95)
    state[0] += flow
    state[1] = 50 + 0.9 * (state[1] - 50) + 8 * rng.normal()
    return paid, False


def _within_capacity(state: ndarray, params: ndarray, out: ndarray) -> None:
    out[0], out[1], out[2] = state[0] > 0, True, state[0] < 4


def battery() -> gym.Env:
    """It sells, waits or buys at a price that reverts to its mean. Masks keep the charge within its capacity."""
    seen = spaces.Box(-np.inf, np.inf, (2,))
    return CompiledEnv(empty, _store, seen, spaces.Discrete(3), action_mask=_within_capacity)


def _bake(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple[float, bool]:
    wanted, sold = rng.poisson(20), 0.0
    for age in range(2, -1, -1):  # the oldest first
        taken = min(state[age], wanted - sold)
        state[age], sold = state[age] - taken, sold + taken
    wasted = state[2]
    state[2], state[1], state[0] = state[1], state[0], action[0]
    return 3 * sold - 2 * action[0] - wasted - 0.1 * (state[1] + state[2]), False


def bakery() -> gym.Env:
    """Its goods keep for three days, and the order is a whole number."""
    return CompiledEnv(empty, _bake, spaces.Box(0, 60, (3,)), spaces.Box(0, 60, (1,), np.int64))


def _release(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    flow = min(action[0], state[0])
    earned, level = np.sqrt(flow * state[0]), state[0] - flow + rng.exponential(6 + 4 * np.sin(state[1]))
    state[0], state[1] = min(level, 100.0), (state[1] + np.pi / 26) % (2 * np.pi)
    return earned - 20 * max(level - 100, 0.0), False


def reservoir() -> gym.Env:
    """Power grows with the flow and the head, rain follows the seasons, and a flood is dear."""
    return CompiledEnv(empty, _release, spaces.Box(0, 100, (2,)), spaces.Box(0, 30, (1,)))


def _serve_batch(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    state[0] = min(max(state[0] - rng.poisson(action[0]), 0.0) + rng.poisson(2), 50)
    return -(action[0] ** 2), False, (state[0],)


def servers() -> gym.Env:
    """Power costs the square of the speed, and the mean queue has a limit."""
    return CompiledEnv(empty, _serve_batch, spaces.Box(0, 50, (1,)), spaces.Discrete(7), info=["queue"])


def _exercise(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    if action[0] == 1 or state[1] == 49:
        return max(40 - 36 * np.exp(state[0]), 0.0) * np.exp(-0.0012 * state[1]), True
    state[0], state[1] = state[0] + 0.0008 + 0.0283 * rng.normal(), state[1] + 1
    return 0.0, False


def put_option() -> gym.Env:
    """When to exercise an American put."""
    return CompiledEnv(empty, _exercise, spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2))


def _put_value(model: Any = None) -> float:
    """By backward induction on a grid of log prices, under the model's choices or else the best ones."""
    logs = np.linspace(-1, 1, 401)
    moves = stats.norm.pdf(logs - logs[:, None], 0.0008, 0.0283)
    moves /= moves.sum(1, keepdims=True)
    payoff = np.maximum(40 - 36 * np.exp(logs), 0)
    values = payoff * np.exp(-0.0012 * 49)
    for day in reversed(range(49)):
        now, later = payoff * np.exp(-0.0012 * day), moves @ values
        exercises = now > later if model is None else decide(model, np.column_stack([logs, np.full(401, day)]))
        values = np.where(exercises, now, later)
    return values[200]


def put_solver() -> Solver:
    return Solver(lambda model: Outcome(_put_value(model)), _put_value)
