"""Problems of ordering stock, each with an exact solver or a tuned rule."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from numpy import ndarray
from numpy.random import Generator
from scipy import sparse, stats

from scripts.tasks.plants import empty
from scripts.tasks.scoring import Outcome, Solver, Tables, decide
from tdac_envs import CompiledEnv

# Stock with a fixed charge for each order. Of a mean demand of 5, at most 0.25 may be lost: a fill rate of 95%.

SHELF, MOST_SHORT = 40, 0.25


def _restock(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net = state[0] - rng.poisson(5)
    state[0] = min(max(net, 0.0) + action[0], SHELF)
    return -max(net, 0.0) - 20 * (action[0] > 0), False, (max(-net, 0.0),)


def fill_rate() -> gym.Env:
    return CompiledEnv(empty, _restock, spaces.Box(0, SHELF, (1,)), spaces.Discrete(25), info=["short"])


def fill_rate_solver() -> Solver:
    tables, (stock, order) = Tables.zeros(SHELF + 1, 25), np.indices((SHELF + 1, 25))
    for demand, chance in enumerate(stats.poisson.pmf(np.arange(40), 5)):
        left = np.maximum(stock - demand, 0)
        tables.moves[stock, order, np.minimum(left + order, SHELF)] += chance
        tables.costs[:] += chance * (left + 20 * (order > 0))
        tables.uses[:] += chance * np.maximum(demand - stock, 0)
    return tables.solver(MOST_SHORT)


# Lost sales with lead time 2 and penalty 4, where the bound on an order is generous and the store room cuts it down.
# Here and below, an order that is not whole is rounded up.


def _order(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net, order = state[0] - rng.poisson(5), min(np.ceil(action[0]), 60 - state[0] - state[1])
    state[0], state[1] = max(net, 0.0) + state[1], order
    return -max(net, -4 * net), False


def wide_orders(most: int, dtype: type = np.int64) -> gym.Env:
    return TimeLimit(CompiledEnv(empty, _order, spaces.Box(0, 60, (2,)), spaces.Box(0, most, (1,), dtype)), 1000)


def _wide_orders_outcome(model: Any) -> Outcome:
    def choose(states: ndarray) -> ndarray:
        return np.clip(np.minimum(np.ceil(decide(model, states)[:, 0]), 60 - states.sum(1)), 0, None).astype(int)

    stock, coming = np.indices((61, 61)).reshape(2, -1)
    orders, visits, demands = choose(np.column_stack([stock, coming])), np.eye(1, 61 * 61)[0], np.arange(30)
    net, chances = stock[:, None] - demands, stats.poisson.pmf(demands, 5)
    following = np.minimum(np.maximum(net, 0) + coming[:, None], 60) * 61 + orders[:, None]
    sources = np.repeat(np.arange(61 * 61), len(demands))
    moves = sparse.csr_array((np.tile(chances, 61 * 61), (following.ravel(), sources)), shape=(61 * 61, 61 * 61))
    for _ in range(400):
        visits = (visits + moves @ visits) / 2
    return Outcome(-visits @ np.maximum(net, -4 * net) @ chances)


def wide_orders_solver() -> Solver:
    shop = gym.make("tdac/LostSales-v0", lead_time=2, penalty=4).unwrapped
    return Solver(_wide_orders_outcome, shop.optimal_average_reward)


# One item with a mean demand of 5, where an order of up to 100 units costs 100.


def _order_seldom(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    net = state[0] - rng.poisson(5)
    state[0] = min(max(net, 0.0) + np.ceil(action[0]), 120)
    return -max(0.3 * net, -10 * net) - 100 * (action[0] > 0), False


def fixed_charge(dtype: type = np.int64) -> gym.Env:
    return TimeLimit(CompiledEnv(empty, _order_seldom, spaces.Box(0, 120, (1,)), spaces.Box(0, 100, (1,), dtype)), 1000)


def fixed_charge_solver() -> Solver:
    tables, (stock, order) = Tables.zeros(121, 101), np.indices((121, 101))
    for demand, chance in enumerate(stats.poisson.pmf(np.arange(40), 5)):
        net = stock - demand
        tables.moves[stock, order, np.minimum(np.maximum(net, 0) + order, 120)] += chance
        tables.costs[:] += chance * (np.maximum(0.3 * net, -10 * net) + 100 * (order > 0))
    return tables.solver()


# A balance drifts both ways, and a transfer of up to 60 in either direction costs 20.


def _transfer(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    balance = state[0] + np.ceil(action[0])
    state[0] = min(max(balance + rng.integers(-3, 4), -30.0), 30.0)
    return -0.5 * abs(balance) - 20 * (action[0] != 0), False


def transfers() -> gym.Env:
    return TimeLimit(
        CompiledEnv(empty, _transfer, spaces.Box(-30, 30, (1,)), spaces.Box(-60, 60, (1,), np.int64)), 1000
    )


def transfers_solver() -> Solver:
    tables, (state, action) = Tables.zeros(61, 121), np.indices((61, 121))
    balance = state - 30 + action - 60
    for drift in range(-3, 4):
        tables.moves[state, action, np.clip(balance + drift, -30, 30) + 30] += 1 / 7
    tables.costs[:] = 0.5 * abs(balance) + 20 * (action != 60)
    return tables.solver(first_state=-30, first_action=-60)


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
def _truck_settings() -> ndarray:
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
            return settings
        settings = settings + changes[best]


def truck_rule(stock: ndarray) -> ndarray:
    return _truck_rule(_truck_settings(), stock)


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


def _capped_base_stock_reward() -> float:
    """Each item gets the best of 40 levels and caps."""
    safety, slack = (grid.reshape(-1, 1) for grid in np.meshgrid(np.arange(0.2, 2.2, 0.2), [0, 0.5, 1, 3]))
    levels, caps = (
        np.round(3 * SKU_MEANS + safety * np.sqrt(3 * SKU_MEANS)),
        np.ceil(SKU_MEANS + slack * SKU_MEANS**0.5),
    )
    best = _sku_costs(lambda stock, coming: np.clip(levels - stock - coming, 0, caps), 0).argmin(0), np.arange(300)
    return -_sku_costs(lambda stock, coming: np.clip(levels[best] - stock - coming, 0, caps[best]), 1).mean()


def _many_skus_outcome(is_scaled: bool, model: Any) -> Outcome:
    def order(stock: ndarray, coming: ndarray) -> ndarray:
        if not is_scaled:
            return decide(model, np.column_stack([stock, coming, SKU_MEANS, SKU_PENALTIES]))[:, 0]
        unit = np.sqrt(SKU_MEANS)
        seen = (stock - SKU_MEANS) / unit, (coming - SKU_MEANS) / unit, np.log(SKU_MEANS), SKU_PENALTIES
        return np.maximum(np.round(SKU_MEANS + unit * decide(model, np.column_stack(seen))[:, 0]), 0)

    return Outcome(-_sku_costs(order, 1).mean())


def many_skus_solver(is_scaled: bool) -> Solver:
    """It simulates all items at once, and its reference is a tuned rule."""
    return Solver(partial(_many_skus_outcome, is_scaled), _capped_base_stock_reward)
