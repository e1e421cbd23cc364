"""The tasks of the benchmark of `find_policy`. The three simulators here took no part in any tuning."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy import ndarray
from numpy.random import Generator

from scripts.benchmark_tasks import gap
from scripts.tasks import operations as problems
from scripts.tasks import plants as outside
from tdac_envs import CompiledEnv

EPISODE = {"per": "episode"}


class Task(NamedTuple):
    """
    :param gap: A model's cost above the optimum or a tuned rule, in percent. Without it the score is the reward.
    :param rule: Makes the baseline.
    """

    group: str
    make: Callable[[], gym.Env]
    seconds: float
    goal: dict[str, Any] = {}  # noqa: RUF012
    gap: Callable[[Any], Any] | None = None
    rule: Callable[[], Any] | None = None


def _release(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    flow = min(action[0], state[0])
    earned, level = np.sqrt(flow * state[0]), state[0] - flow + rng.exponential(6 + 4 * np.sin(state[1]))
    state[0], state[1] = min(level, 100.0), (state[1] + np.pi / 26) % (2 * np.pi)
    return earned - 20 * max(level - 100, 0.0), False


def reservoir() -> gym.Env:
    """Power grows with the flow and the head, rain follows the seasons, and a flood is dear."""
    return CompiledEnv(problems.empty, _release, spaces.Box(0, 100, (2,)), spaces.Box(0, 30, (1,)))


def _serve(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    state[0] = min(max(state[0] - rng.poisson(action[0]), 0.0) + rng.poisson(2), 50)
    return -(action[0] ** 2), False, (state[0],)


def servers() -> gym.Env:
    """Power costs the square of the speed, and the mean queue has a limit."""
    return CompiledEnv(problems.empty, _serve, spaces.Box(0, 50, (1,)), spaces.Discrete(7), info=["queue"])


def _exercise(state: ndarray, action: ndarray, params: ndarray, rng: Generator) -> tuple:
    if action[0] == 1 or state[1] == 49:
        return max(40 - 36 * np.exp(state[0]), 0.0) * np.exp(-0.0012 * state[1]), True
    state[0], state[1] = state[0] + 0.0008 + 0.0283 * rng.normal(), state[1] + 1
    return 0.0, False


def put_option() -> gym.Env:
    """When to exercise an American put."""
    return CompiledEnv(problems.empty, _exercise, spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2))


def _blackjack() -> gym.Env:
    return gym.wrappers.FlattenObservation(gym.make("Blackjack-v1"))


def exact_gap(make: Callable[[], gym.Env], model: Any) -> float:
    return gap(model, make())


def _base_stock(make: Callable[[], gym.Env]) -> Callable[[ndarray], Any]:
    level = make().unwrapped.best_base_stock().level
    return lambda stock: min(max(level - stock.sum(), 0), 15)


def _first_class() -> Callable[..., int]:
    return lambda jobs, action_masks: int(action_masks[1])


def list_tasks() -> dict[str, Task]:
    tasks = {}
    for lead_time, penalty in itertools.product((1, 2, 3, 4), (4, 9, 19, 39)):
        make = partial(gym.make, "tdac/LostSales-v0", lead_time=lead_time, penalty=penalty)
        task = Task("stock", make, 30, {}, partial(exact_gap, make), partial(_base_stock, make))
        tasks[f"lead time {lead_time}, penalty {penalty}"] = task
    make = partial(gym.make, "tdac/CrissCross-v0", load="IH")
    tasks["criss-cross IH"] = Task("hard", make, 120, {}, partial(exact_gap, make), _first_class)
    for name, seconds in ("MountainCarContinuous-v0", 20), ("Taxi-v4", 60), ("Swimmer-v5", 120):
        tasks[name] = Task("hard", partial(gym.make, name), seconds, EPISODE)
    for name, make in ("machines", outside.machines), ("battery", outside.battery), ("bakery", outside.bakery):
        tasks[name] = Task("held-out", make, 15)
    tasks["reservoir"] = Task("held-out", reservoir, 15)
    tasks["servers"] = Task("held-out", servers, 15, {"limits": {"queue": 5}})
    tasks["put option"] = Task("held-out", put_option, 15, EPISODE)
    tasks["Blackjack-v1"] = Task("held-out", _blackjack, 15, EPISODE)
    tasks["CliffWalking-v1"] = Task(
        "held-out", partial(gym.make, "CliffWalking-v1", max_episode_steps=200), 15, EPISODE
    )
    for name in ("FrozenLake-v1", "FrozenLake8x8-v1", "InvertedPendulum-v5", "InvertedDoublePendulum-v5", "Reacher-v5"):
        tasks[name] = Task("held-out", partial(gym.make, name), 15, EPISODE)
    tasks["maintenance"] = Task("operations", problems.maintenance, 15, {"per": "hours"}, problems.maintenance_gap)
    tasks["pricing"] = Task("operations", problems.pricing, 15, EPISODE, problems.pricing_gap)
    limits = {"limits": {"short": problems.MOST_SHORT}}
    tasks["fill rate"] = Task("operations", problems.fill_rate, 15, limits, problems.fill_rate_gap)
    tasks["orders up to 5,000"] = Task(
        "operations", partial(problems.wide_orders, 5000), 15, {}, problems.wide_orders_gap
    )
    floats = partial(problems.fixed_charge, np.float32)
    tasks["a fixed charge, in floats"] = Task("operations", floats, 15, {}, problems.fixed_charge_gap)
    for name, as_box in ("Box", True), ("MultiDiscrete", False):
        make = partial(problems.joint_replenishment, as_box)
        tasks[f"joint replenishment, {name}"] = Task(
            "operations", make, 15 if as_box else 60, {}, problems.joint_replenishment_gap
        )
    return tasks


TASKS = list_tasks()
