"""An inventory whose unmet demand is lost: its environment, its optimum and its best simple rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from numbers import Integral, Real

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from scipy.stats import poisson

from tdac_envs import chains
from tdac_envs.compiled_env import CompiledEnv
from tdac_envs.compiler.simulator import start_at_zero

MAX_ENTRIES, MAX_PRODUCTS = 20_000_000, 2_000_000_000
_MAX_SWEEPS = 100_000
_PRECISION = 1e-7


@dataclass(frozen=True)
class BaseStock:
    """Orders what brings the stock and the orders under way up to ``level``, but at most ``cap``. Takes batches too."""

    level: int
    cap: int

    def __call__(self, observation: ArrayLike) -> np.ndarray:
        return np.clip(self.level - np.sum(observation, axis=-1), 0, self.cap).astype(np.int64)


@dataclass(frozen=True)
class Inventory:
    """The arguments of ``LostSalesEnv``. As a :class:`chains.Model`, it throws away stock above the bound."""

    lead_time: int
    penalty: float
    mean_demand: float
    max_order: int

    @property
    def n_actions(self) -> int:
        return self.max_order + 1

    @cached_property
    def n_outcomes(self) -> int:
        """The last one stands for all higher demands, which are too rare to change a sum."""
        return int(poisson.isf(1e-15, self.mean_demand)) + 2

    def shape(self, bound: int) -> tuple[int, ...]:
        return bound + 1, *[self.n_actions] * (self.lead_time - 1)

    def moves(self, states: np.ndarray, actions: np.ndarray, bound: int) -> chains.Moves:
        demands, stock = np.arange(self.n_outcomes), states[:, :1]
        exactly, at_least = poisson.pmf(demands, self.mean_demand), poisson.sf(demands - 1, self.mean_demand)
        most = np.minimum(stock, demands[-1])
        probabilities = np.where(demands < most, exactly, at_least * (demands == most))
        left = np.maximum(stock - demands, 0)
        successors = np.repeat(np.column_stack([states[:, 1:], actions])[:, None], len(demands), axis=1)
        arrived = successors[:, :, 0] + left
        successors[:, :, 0] = np.minimum(arrived, bound)
        rewards = -self.cost(stock[:, 0], (probabilities * left).sum(axis=1))
        return chains.Moves(successors, probabilities, rewards, (probabilities * (arrived > bound)).sum(axis=1))

    def cost(self, stock: np.ndarray, left: np.ndarray) -> np.ndarray:
        """Of a period, from the mean of what is left: whatever part of the mean demand was not sold is short."""
        return left + self.penalty * (self.mean_demand - (stock - left))

    def newsvendor(self, periods: int) -> int:
        """The stock that is cheapest for the demand of so many periods together."""
        level = poisson.isf(1 / (1 + self.penalty), periods * self.mean_demand)
        if not 0 <= level < 2**31:
            raise ValueError(f"{self} needs too much stock to be solved exactly. Lower the penalty or the demand.")
        return int(level)

    def average_reward(self, policy: chains.Policy) -> float:
        largest_order = min(self.max_order, self.n_outcomes)
        return chains.average_reward(self, policy, 2 * (self.newsvendor(self.lead_time + 1) + largest_order))


@cache
def least_cost(inventory: Inventory) -> float:
    """
    A best policy never orders more than one period's newsvendor stock, nor past that of ``lead_time + 1`` periods in
    all, so cutting the space there loses nothing. A lower ``max_order`` can make it worth building up more stock.
    """
    order, position = inventory.newsvendor(1), inventory.newsvendor(inventory.lead_time + 1)
    cost, previous = bounded_cost(inventory, min(order, inventory.max_order), position), math.inf
    while inventory.max_order < order and previous - cost > _PRECISION * cost:
        position += position // 2 + inventory.max_order
        cost, previous = bounded_cost(inventory, inventory.max_order, position), cost
    return cost


def bounded_cost(inventory: Inventory, order: int, position: int) -> float:
    """By relative value iteration, if no order is above ``order``, nor lifts stock and orders above ``position``."""
    _check_size(inventory, order, position)
    stock, mean = np.arange(position + 1), inventory.mean_demand
    leaves = poisson.pmf(stock[:, None] - stock, mean)  # [stock, what is left]
    leaves[:, 0] = poisson.sf(stock - 1, mean)
    costs = inventory.cost(stock, leaves @ stock)[:, None]
    ahead = np.zeros(1, int)  # the total of each line of orders under way
    for _ in range(inventory.lead_time - 1):
        ahead = np.add.outer(ahead, np.arange(order + 1)).ravel()
    room = np.maximum(position - stock[:, None] - ahead, 0)
    values = np.zeros(room.shape)
    for _ in range(_MAX_SWEEPS):
        gains = costs + _best_next(values, leaves, room, order) - values
        if np.ptp(gains) <= _PRECISION / 10 * gains.max():
            return float(gains.min() + gains.max()) / 2
        values += 0.9 * (gains - gains[0, 0])  # A short step damps the cycle of ordering and waiting.
    raise ValueError(f"The stock of {inventory} drains too slowly to be solved exactly. Count in longer periods.")


def _best_next(values: np.ndarray, leaves: np.ndarray, room: np.ndarray, order: int) -> np.ndarray:
    """The least expected next value of each ``[stock, orders under way]``, over the orders that there is room for."""
    padded = np.pad(values, [(0, order), (0, 0)], mode="edge")
    by_arrival = [leaves @ padded[arriving : arriving + len(values)] for arriving in range(order + 1)]
    by_action = np.stack(by_arrival, axis=1).reshape(*values.shape, order + 1)
    best = by_action[..., 0].copy()
    for action in range(1, order + 1):
        np.minimum(best, by_action[..., action], out=best, where=action <= room)
    return best


def _check_size(inventory: Inventory, order: int, position: int) -> None:
    entries = (position + 1) * max((order + 1) ** min(inventory.lead_time, 64), position + 1)
    if entries > MAX_ENTRIES or entries * (position + 1) > MAX_PRODUCTS:
        raise ValueError(
            f"{inventory} is too large to be solved exactly: it needs stocks up to {position:,} and orders up to "
            f"{order:,}. The limits are {MAX_ENTRIES:,} pairs of a state and an order, and {MAX_PRODUCTS:,} for that "
            "number times the highest stock. Shorten the lead time, or count demand in larger units."
        )


@cache
def best_base_stock(inventory: Inventory, capped: bool) -> BaseStock:
    """Climbs from a likely rule to one that none of its neighbours beats."""
    order, level = inventory.newsvendor(1), inventory.newsvendor(inventory.lead_time + 1)
    _check_size(inventory, min(order, inventory.max_order), level)
    rule = BaseStock(level, min(max(order - 1, 1), inventory.max_order) if capped else inventory.max_order)
    reward: Callable[[BaseStock], float] = cache(inventory.average_reward)
    while True:
        levels, caps = (rule.level + step for step in (-1, 0, 1)), (rule.cap + capped * step for step in (-1, 0, 1))
        near = [BaseStock(a, b) for a, b in product(levels, caps) if a >= 0 and 1 <= b <= inventory.max_order]
        best = max(near, key=reward)
        if reward(best) - reward(rule) <= _PRECISION * abs(reward(rule)):
            return rule
        rule = best


class LostSalesEnv(CompiledEnv):
    """
    In each period the order placed ``lead_time`` periods ago arrives, the action orders some units, and Poisson demand
    is served from stock. Each unit left costs 1, each unit short costs ``penalty``, and the reward is minus the cost.
    The observation is the stock after the arrival, then the ``lead_time - 1`` orders under way, the oldest first.
    All start at 0. ``params`` is ``[penalty, mean_demand]``.

    :param max_order: The actions are the orders from 0 to this.
    """

    def __init__(
        self,
        lead_time: int = 2,
        penalty: float = 4,
        mean_demand: float = 5,
        max_order: int = 15,
        render_mode: str | None = None,
    ) -> None:
        for name, count in (("lead_time", lead_time), ("max_order", max_order)):
            if not isinstance(count, Integral) or count < 1:
                raise ValueError(f"{name} is {count!r}, which makes no inventory. Use a whole number of at least 1.")
        _check_amounts(penalty=penalty, mean_demand=mean_demand)
        high = np.full(lead_time, max_order, np.float32)
        high[0] = np.inf
        both = spaces.Box(np.zeros_like(high), high), spaces.Discrete(max_order + 1)
        super().__init__(start_at_zero, _trade, *both, [penalty, mean_demand], render_mode=render_mode)
        self._sizes = int(lead_time), int(max_order)

    def optimal_average_reward(self) -> float:
        """Minus the least long-run cost per period, with no time limit."""
        return -least_cost(self._model())

    def average_reward(self, policy: chains.Policy) -> float:
        """
        The exact long-run reward per period. Raises a ``ValueError`` if the stock runs away.

        :param policy: A deterministic function from a batch of observations to their orders.
        """
        return self._model().average_reward(policy)

    def best_base_stock(self) -> BaseStock:
        """The best rule that orders up to a level, as far as ``max_order`` allows."""
        return best_base_stock(self._model(), capped=False)

    def best_capped_base_stock(self) -> BaseStock:
        """The best rule that orders up to a level, but at most a cap in one period."""
        return best_base_stock(self._model(), capped=True)

    def _model(self) -> Inventory:
        (lead_time, max_order), (penalty, mean_demand) = self._sizes, self.params.tolist()
        _check_amounts(penalty=penalty, mean_demand=mean_demand)
        return Inventory(lead_time, penalty, mean_demand, max_order)


def _check_amounts(**amounts: float) -> None:
    for name, amount in amounts.items():
        if not isinstance(amount, Real) or not 0 < amount < math.inf:
            raise ValueError(f"{name} is {amount!r}, which makes no inventory. Use a finite, positive number.")


def _trade(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    net_stock = state[0] - rng.poisson(params[1])
    left, short = max(net_stock, 0.0), max(-net_stock, 0.0)
    for i in range(len(state) - 1):
        state[i] = state[i + 1]
    state[-1] = action[0]
    state[0] += left
    return 0.0 - left - params[0] * short, False
