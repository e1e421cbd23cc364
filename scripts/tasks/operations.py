"""
Textbook problems that need `per`, `limits`, a generous bound or many components. Each comes with a scorer.

A scorer gives the cost of a model's deterministic policy, in percent above the optimum or above a tuned rule. The
problems at the end took no part in tuning.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from numpy import ndarray
from numpy.random import Generator
from scipy import optimize, stats

from sb3_tdac import evaluate_average_reward
from tdac_envs import CompiledEnv


def empty(state: ndarray, params: ndarray, rng: Generator) -> None:
    """The state starts at 0."""


def decide(model: Any, states: ndarray) -> ndarray:
    return model.predict(np.float32(states).reshape(len(states), -1), deterministic=True)[0]


class Tables(NamedTuple):
    """A finite problem: `moves[s, a, s']`, and for each state and action the mean cost, time and limited number."""

    moves: ndarray
    costs: ndarray
    times: ndarray
    uses: ndarray

    @classmethod
    def zeros(cls, n_states: int, n_actions: int) -> "Tables":
        shape = n_states, n_actions
        return cls(np.zeros((*shape, n_states)), np.zeros(shape), np.ones(shape), np.zeros(shape))

    def rates(self, model: Any) -> tuple[float, float]:
        """The cost and the limited number per unit of time, from the first state."""
        states = np.arange(len(self.costs))
        taken = states, np.ceil(decide(model, states)).astype(int).ravel()
        visits = np.linalg.matrix_power((self.moves[taken] + np.eye(len(states))) / 2, 2**16)[0]
        return tuple(visits @ table[taken] / (visits @ self.times[taken]) for table in (self.costs, self.uses))

    def least_cost(self, limit: float = 0.0) -> float:
        """By the linear programme over the visits to each state and action in a unit of time."""
        n_states, n_actions = self.costs.shape
        balance = np.kron(np.eye(n_states), np.ones(n_actions)) - self.moves.reshape(-1, n_states).T
        equations = np.vstack([balance, self.times.ravel()]), np.append(np.zeros(n_states), 1)
        return optimize.linprog(self.costs.ravel(), [self.uses.ravel()], [limit], *equations).fun


def above(cost: float, least: float) -> float:
    return 100 * (cost - least) / abs(least)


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


def maintenance_gap(model: Any) -> float:
    tables, wear = Tables.zeros(WORN_OUT + 1, 6), np.arange(WORN_OUT + 1)
    for action, hours in enumerate(WAITS):
        tables.moves[:, action] = stats.poisson.pmf(wear - wear[:, None], hours / 2)
        tables.moves[:, action, -1] += 1 - tables.moves[:, action].sum(1)
        tables.costs[:, action], tables.times[:, action] = 5 + 0.3 * wear * hours, hours
    tables.moves[:, -1] = tables.moves[-1] = wear == 0
    tables.costs[:, -1], tables.costs[-1], tables.times[-1] = 40, 200, 5
    return above(tables.rates(model)[0], tables.least_cost())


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


def pricing_gap(model: Any) -> float:
    left, prices, demands = np.arange(UNITS + 1), 20 + 10 * np.arange(9), np.arange(30)
    sold, best, ours = np.minimum.outer(left, demands), np.zeros(UNITS + 1), np.zeros(UNITS + 1)
    for day in reversed(range(DAYS)):
        chances = stats.poisson.pmf(demands[:, None], 6 * np.exp(-prices / (35 - day / 8)))
        best, ours = (sold @ chances * prices + later[left[:, None] - sold] @ chances for later in (best, ours))
        best, ours = best.max(1), ours[left, decide(model, np.column_stack([left, 0 * left + day]))]
    return above(-ours[-1], -best[-1])


# Stock with a fixed charge for each order. Of a mean demand of 5, at most 0.25 may be lost: a fill rate of 95%.

SHELF, MOST_SHORT = 40, 0.25


def _restock(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net = state[0] - rng.poisson(5)
    state[0] = min(max(net, 0.0) + action[0], SHELF)
    return -max(net, 0.0) - 20 * (action[0] > 0), False, (max(-net, 0.0),)


def fill_rate() -> gym.Env:
    return CompiledEnv(empty, _restock, spaces.Box(0, SHELF, (1,)), spaces.Discrete(25), info=["short"])


def fill_rate_gap(model: Any) -> tuple[float, float]:
    """Also the limited number."""
    tables, (stock, order) = Tables.zeros(SHELF + 1, 25), np.indices((SHELF + 1, 25))
    for demand, chance in enumerate(stats.poisson.pmf(np.arange(40), 5)):
        left = np.maximum(stock - demand, 0)
        tables.moves[stock, order, np.minimum(left + order, SHELF)] += chance
        tables.costs[:] += chance * (left + 20 * (order > 0))
        tables.uses[:] += chance * np.maximum(demand - stock, 0)
    cost, short = tables.rates(model)
    return above(cost, tables.least_cost(MOST_SHORT)), short


# Lost sales with lead time 2 and penalty 4, where the bound on an order is generous and the store room cuts it down.


def _order(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net, order = state[0] - rng.poisson(5), min(action[0], 60 - state[0] - state[1])
    state[0], state[1] = max(net, 0.0) + state[1], order
    return -max(net, -4 * net), False


def wide_orders(most: int) -> gym.Env:
    return TimeLimit(CompiledEnv(empty, _order, spaces.Box(0, 60, (2,)), spaces.Box(0, most, (1,), np.int64)), 1000)


def wide_orders_gap(model: Any) -> float:
    def choose(states: ndarray) -> ndarray:
        return np.clip(np.minimum(decide(model, states)[:, 0], 60 - states.sum(1)), 0, None).astype(int)

    stock, coming = np.indices((61, 61)).reshape(2, -1)
    orders, visits, demands = choose(np.column_stack([stock, coming])), np.eye(1, 61 * 61)[0], np.arange(30)
    net, chances = stock[:, None] - demands, stats.poisson.pmf(demands, 5)
    following = np.minimum(np.maximum(net, 0) + coming[:, None], 60) * 61 + orders[:, None]
    for _ in range(400):
        visits = (visits + np.bincount(following.ravel(), np.outer(visits, chances).ravel(), 61 * 61)) / 2
    return above(visits @ np.maximum(net, -4 * net) @ chances, -_lost_sales_optimum())


@cache
def _lost_sales_optimum() -> float:
    return gym.make("tdac/LostSales-v0", lead_time=2, penalty=4).unwrapped.optimal_average_reward()


# One item with a mean demand of 5, where an order of up to 100 units costs 100.


def _order_seldom(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net = state[0] - rng.poisson(5)
    state[0] = min(max(net, 0.0) + action[0], 120)
    return -max(0.3 * net, -10 * net) - 100 * (action[0] > 0), False


def fixed_charge(dtype: type = np.int64) -> gym.Env:
    return TimeLimit(CompiledEnv(empty, _order_seldom, spaces.Box(0, 120, (1,)), spaces.Box(0, 100, (1,), dtype)), 1000)


def fixed_charge_gap(model: Any) -> float:
    """An order that is not whole is rounded up."""
    tables, (stock, order) = Tables.zeros(121, 101), np.indices((121, 101))
    for demand, chance in enumerate(stats.poisson.pmf(np.arange(40), 5)):
        net = stock - demand
        tables.moves[stock, order, np.minimum(np.maximum(net, 0) + order, 120)] += chance
        tables.costs[:] += chance * (np.maximum(0.3 * net, -10 * net) + 100 * (order > 0))
    return above(tables.rates(model)[0], tables.least_cost())


# Joint replenishment: ten items share a truck of 120 units, which costs 100 whenever it is sent.

DEMANDS = np.linspace(0.5, 4, 10)


def _four_days(state: ndarray, params: ndarray, rng: Generator) -> None:
    state[:] = np.floor(4 * DEMANDS)


def _send_truck(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    load = action.sum()
    cost, share = 100.0 * (load > 0), min(1.0, 120 / max(load, 1.0))
    for item in range(10):
        net, order = state[item] - rng.poisson(DEMANDS[item]), np.floor(action[item] * share)
        cost += max(0.3 * net, -10 * net) + 2 * (order > 0)
        state[item] = min(max(net, 0.0) + order, 60)
    return -cost, False


def joint_replenishment(as_box: bool) -> gym.Env:
    orders = spaces.Box(0, 30, (10,), np.int64) if as_box else spaces.MultiDiscrete([31] * 10)
    return TimeLimit(CompiledEnv(_four_days, _send_truck, spaces.Box(0, 60, (10,)), orders), 1000)


def _truck_rule(settings: ndarray, stock: ndarray) -> ndarray:
    """Fill up to ten levels once the load would reach the eleventh setting, or an item is below one of the last ten."""
    gaps = np.clip(settings[..., :10] - stock, 0, 30)
    is_due = (gaps.sum(-1) >= settings[..., 10]) | (stock < settings[..., 11:]).any(-1)
    return (gaps * is_due[..., None]).astype(np.int64)


@cache
def truck_rule() -> Callable[[ndarray], ndarray]:
    """Tuned by taking the best single change until none helps, on the same 10,000 days."""
    settings, demands = (
        np.r_[np.round(7 * DEMANDS + 2), 100, np.zeros(10)],
        np.random.default_rng(0).poisson(DEMANDS, (500, 20, 10)),
    )
    changes = np.vstack([np.zeros(21), *(size * np.eye(21) for size in (1, -1, 4, -4))])
    while True:
        trials, stock, total = (settings + changes)[:, None], np.floor(4 * DEMANDS) + np.zeros((len(changes), 20, 1)), 0
        for demand in demands:
            orders, net = _truck_rule(trials, stock), stock - demand
            load = orders.sum(-1, keepdims=True)
            orders = np.floor(orders * np.minimum(1, 120 / np.maximum(load, 1)))
            total += (np.maximum(0.3 * net, -10 * net) + 2 * (orders > 0) + 10 * (load > 0)).sum((1, 2))
            stock = np.minimum(np.maximum(net, 0) + orders, 60)
        if not (best := np.argmin(total)):
            return lambda stock: _truck_rule(settings, stock)
        settings = settings + changes[best]


def simulated_cost(policy: Any, env: gym.Env, n_steps: int = 10_000) -> float:
    return -evaluate_average_reward(policy, env, n_steps, seed=999_999).mean


@cache
def truck_rule_cost() -> float:
    return simulated_cost(truck_rule(), joint_replenishment(as_box=True))


def joint_replenishment_gap(model: Any) -> float:
    env = joint_replenishment(isinstance(model.action_space, spaces.Box))
    return above(simulated_cost(model, env), truck_rule_cost())


# One policy for 300 items, whose mean demands range from 0.5 to 50. Sales are lost, and the lead time is 2.

_DRAW = np.random.default_rng(0)
SKU_MEANS, SKU_PENALTIES = np.exp(_DRAW.uniform(np.log(0.5), np.log(50), 300)), _DRAW.uniform(4, 39, 300)


def _pick_sku(state: ndarray, params: ndarray, rng: Generator) -> None:
    item = rng.integers(0, 300)
    state[2], state[3] = SKU_MEANS[item], SKU_PENALTIES[item]
    state[0], state[1] = np.ceil(state[2]), np.round(state[2])


def _order_sku(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net, unit = state[0] - rng.poisson(state[2]), np.sqrt(state[2]) if params[0] else 1.0
    state[0] = max(net, 0.0) + state[1]
    state[1] = max(np.round(state[2] + unit * action[0]), 0.0) if params[0] else action[0]
    return -max(net, -state[3] * net) / unit, False


def _see_sku(state: ndarray, params: ndarray, out: ndarray) -> None:
    out[:] = state
    if params[0]:
        out[0], out[1] = (state[0] - state[2]) / np.sqrt(state[2]), (state[1] - state[2]) / np.sqrt(state[2])
        out[2] = np.log(state[2])


def many_skus(is_scaled: bool) -> gym.Env:
    """Scaled, it counts stock, orders and costs in standard deviations of each item's demand."""
    orders = spaces.Box(-3, 3, (1,)) if is_scaled else spaces.Box(0, 100, (1,), np.int64)
    env = CompiledEnv(_pick_sku, _order_sku, spaces.Box(-np.inf, np.inf, (4,)), orders, [is_scaled], observe=_see_sku)
    return TimeLimit(env, 200)


def _sku_costs(order: Callable[[ndarray, ndarray], ndarray], seed: int) -> ndarray:
    rng, stock, coming, total = np.random.default_rng(seed), np.ceil(SKU_MEANS), np.round(SKU_MEANS), 0
    for _ in range(1500):
        net, ordered = stock - rng.poisson(SKU_MEANS), order(stock, coming)
        total, stock, coming = total + np.maximum(net, -SKU_PENALTIES * net), np.maximum(net, 0) + coming, ordered
    return total / 1500


@cache
def _capped_base_stock_cost() -> float:
    """Each item gets the best of 40 levels and caps."""
    safety, slack = (grid.reshape(-1, 1) for grid in np.meshgrid(np.arange(0.2, 2.2, 0.2), [0, 0.5, 1, 3]))
    levels, caps = (
        np.round(3 * SKU_MEANS + safety * np.sqrt(3 * SKU_MEANS)),
        np.ceil(SKU_MEANS + slack * SKU_MEANS**0.5),
    )
    best = _sku_costs(lambda stock, coming: np.clip(levels - stock - coming, 0, caps), 0).argmin(0), np.arange(300)
    return _sku_costs(lambda stock, coming: np.clip(levels[best] - stock - coming, 0, caps[best]), 1).sum()


def many_skus_gap(model: Any) -> float:
    def order(stock: ndarray, coming: ndarray) -> ndarray:
        if model.action_space.dtype == np.int64:
            return decide(model, np.column_stack([stock, coming, SKU_MEANS, SKU_PENALTIES]))[:, 0]
        unit = np.sqrt(SKU_MEANS)
        seen = (stock - SKU_MEANS) / unit, (coming - SKU_MEANS) / unit, np.log(SKU_MEANS), SKU_PENALTIES
        return np.maximum(np.round(SKU_MEANS + unit * decide(model, np.column_stack(seen))[:, 0]), 0)

    return above(_sku_costs(order, 1).sum(), _capped_base_stock_cost())


# Held out. A lorry is offered one of twenty loads, and may wait an hour for the next offer.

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


def haulage_gap(model: Any) -> float:
    def rate(takes: ndarray) -> float:
        return np.where(takes, LOAD_FEES, -2).sum() / np.where(takes, LOAD_HOURS, 1).sum()

    best = 0.0
    for _ in range(20):  # Dinkelbach's method
        best = rate(LOAD_FEES - best * LOAD_HOURS > -2 - best)
    return above(-rate(decide(model, np.column_stack([LOAD_FEES, LOAD_HOURS]))), -best)


# Held out. An owner gets an offer from 0 to 100 each week, pays 1 a week to wait, and sells once.


def _first_offer(state: ndarray, params: ndarray, rng: Generator) -> None:
    state[0] = rng.uniform(0, 100)


def _consider(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    offer, state[0] = state[0], rng.uniform(0, 100)
    return (offer, True) if action[0] else (-1.0, False)


def selling() -> gym.Env:
    return CompiledEnv(_first_offer, _consider, spaces.Box(0, 100, (1,)), spaces.Discrete(2))


def selling_gap(model: Any) -> float:
    offers = np.linspace(0.025, 99.975, 2000)
    sells = decide(model, offers)
    return above(-(sells @ offers - (1 - sells).sum()) / max(sells.sum(), 1), 200**0.5 - 101)


# Held out. A server picks one of five speeds at a cost of their square, and must keep the mean queue below 3.

MOST_WAITING = 3.0


def _serve(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    waiting = state[0]
    state[0] = min(max(waiting - (rng.random() < action[0] / 4), 0.0) + (rng.random() < 0.4), 20)
    return -(action[0] ** 2), False, (waiting,)


def server() -> gym.Env:
    return CompiledEnv(empty, _serve, spaces.Box(0, 20, (1,)), spaces.Discrete(5), info=["waiting"])


def server_gap(model: Any) -> tuple[float, float]:
    tables, (waiting, speed) = Tables.zeros(21, 5), np.indices((21, 5))
    for served, arrived in np.ndindex(2, 2):
        chance = (speed / 4 if served else 1 - speed / 4) * (0.4 if arrived else 0.6)
        tables.moves[waiting, speed, np.minimum(np.maximum(waiting - served, 0) + arrived, 20)] += chance
    tables.costs[:], tables.uses[:] = speed**2, waiting
    cost, queue = tables.rates(model)
    return above(cost, tables.least_cost(MOST_WAITING)), queue


# Held out. A cash machine is topped up each night with up to a million. A day's withdrawals are about 3,000.


def _top_up(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net = min(state[0] + action[0], 50_000) - rng.normal(3000, 500)
    state[0] = max(net, 0.0)
    return -max(net, -9 * net) / 1000, False


def cash_machine() -> gym.Env:
    return CompiledEnv(empty, _top_up, spaces.Box(0, 50_000, (1,)), spaces.Box(0, 1e6, (1,)))


def cash_machine_gap(model: Any) -> float:
    """The best rule fills up to the 90th percentile of a day's withdrawals."""

    def best(cash: ndarray) -> ndarray:
        return np.maximum(stats.norm.ppf(0.9, 3000, 500) - cash, 0)

    return above(simulated_cost(model, cash_machine()), simulated_cost(best, cash_machine()))


# Held out. Eight pumps wear, and each can get one of three kinds of care. The crew's visit costs 15.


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
def pump_rule() -> Callable[[ndarray], ndarray]:
    """Call the crew at some total of squared wear, and overhaul the pumps above some wear: the best of twelve."""
    rules = [partial(_pump_rule, call, overhaul) for call in (200, 275, 350, 425) for overhaul in (3, 4, 5)]
    return min(rules, key=lambda rule: -evaluate_average_reward(rule, pumps(), 3000, seed=0).mean)


def pumps_gap(model: Any) -> float:
    return above(simulated_cost(model, pumps()), simulated_cost(pump_rule(), pumps()))
