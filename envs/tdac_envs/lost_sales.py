"""An inventory whose unmet demand is lost."""

import math
from numbers import Integral, Real

import numpy as np
from gymnasium import spaces

from tdac_envs.compiled_env import CompiledEnv
from tdac_envs.compiler.simulator import start_at_zero
from tdac_envs.inventory import BaseStock, Inventory, best_base_stock, least_cost
from tdac_envs.long_run import Policy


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

    def average_reward(self, policy: Policy) -> float:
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
