"""Logs for `scripts/logs/benchmark.py`, each with the true system that a policy is then scored on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_tdac import Transitions

GOOD_PID, BAD_PID = (3.0, 0.15, 3.0), (0.3, 0.12, 0.0)


def pid(proportional: float, integral: float, derivative: float) -> Callable[[np.ndarray], np.ndarray]:
    """For the oven of `scripts/tasks/plants.py`."""

    def control(seen: np.ndarray) -> np.ndarray:
        power = (proportional * (seen[1] - seen[0]) + integral * seen[2] - derivative * seen[3]) / 20
        return np.array([min(max(power, -1.0), 1.0)])

    return control


def shop() -> gym.Env:
    return gym.make("tdac/LostSales-v0", max_episode_steps=-1)


def base_stock(level: int) -> Callable[[np.ndarray], float]:
    return lambda stock: max(level - stock.sum(), 0)


def record(env: gym.Env, controller: Callable, n_steps: int, noise: Any, seed: int) -> Transitions:
    """A controller's log, with normal noise on its actions. As a plant's historian would, it keeps no propensities."""
    rng, space, rows = np.random.default_rng([seed, 1]), env.action_space, []
    seen = env.reset(seed=seed)[0]
    for _ in range(n_steps):
        action = controller(seen) + noise * rng.normal(size=space.shape)
        if isinstance(space, spaces.Box):
            action = np.clip(action, space.low, space.high).astype(space.dtype)
        else:
            action = int(np.clip(np.rint(action), 0, space.n - 1))
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((seen, action, reward, following, terminated, truncated))
        seen = env.reset()[0] if terminated or truncated else following
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return Transitions(**columns, observation_space=env.observation_space, action_space=space, autoreset="disabled")


def remembering(model: Any) -> Callable:
    """A model as a controller, with its history and its held actions."""
    state = None

    def control(seen: np.ndarray) -> np.ndarray:
        nonlocal state
        action, state = model.predict(seen, state, np.array([state is None]), deterministic=True)
        return action

    return control


class Plant(NamedTuple):
    """:param controller: Makes the logged controller for an environment."""

    make_env: Callable[[], gym.Env]
    controller: Callable[[gym.Env], Callable]
    n_rows: int
    noise: Any
    n_scored: int = 30_000
    gamma: None = None

    def log(self, seed: int) -> Transitions:
        return record(env := self.make_env(), self.controller(env), self.n_rows, self.noise, seed)

    def value(self, controller: Callable[[gym.Env], Callable], noise: Any = 0.0) -> float:
        """The reward per step. Every controller meets the same future."""
        return float(record(env := self.make_env(), controller(env), self.n_scored, noise, 2**20).rewards.mean())

    def scores(self, found: Any) -> dict[str, float]:
        own, logged = self.value(lambda env: remembering(found.model)), self.value(self.controller, self.noise)
        return {"found": own, "logged": logged, "without noise": self.value(self.controller)}


def customers(policy: Callable | None, n: int, n_weeks: int, seed: int) -> pd.DataFrame:
    """The world of docs/policy-evaluation.md. Without a policy, offers are random. One seed is one future for all."""
    rng, weeks = np.random.default_rng(seed), []
    now = pd.DataFrame({"customer": range(n), "usage": rng.normal(size=n)})
    now["plan"] = rng.choice(["basic", "premium"], n)
    for week in range(n_weeks):
        offer, luck = rng.choice(["nothing", "discount", "call"], n, p=[0.5, 0.25, 0.25]), rng.random(n)
        offer = offer[now.customer] if policy is None else np.asarray(policy(now[["usage", "plan"]]))
        margin = 10 + 5 * (now.plan == "premium") - 3 * (offer == "discount") - 4 * (offer == "call")
        leaves = luck[now.customer] < np.where((now.usage < -0.5) & (offer != "discount"), 0.12, 0.02)
        weeks.append(now.assign(week=week, offer=offer, margin=margin + rng.normal(size=n)[now.customer], left=leaves))
        now = now.assign(usage=0.8 * now.usage + 0.6 * rng.normal(size=n)[now.customer])[~leaves]
    return pd.concat(weeks)


def customer_log(seed: int, n: int = 3000) -> Transitions:
    table = customers(None, n, 26, seed).round({"usage": 2, "margin": 2})
    return Transitions.from_dataframe(
        table, ["usage", "plan"], "offer", "margin", episode="customer", time="week", terminated="left"
    )


def customer_value(policy: Callable | None, gamma: float = 0.95, n: int = 20_000) -> float:
    table = customers(policy, n, 130, seed=2**20)
    return float((table.margin * gamma**table.week).sum() / n)


def rescue(rows: pd.DataFrame) -> np.ndarray:
    return np.where(rows["usage"] < -0.5, "discount", "nothing")
