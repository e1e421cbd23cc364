"""
Ten kinds of awkward simulator and controller. Each builds a case from a seed.

In most of them an episode has four steps, and the reward is a price times the amount that the policy takes.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LENGTH, MEAN = 4, 0.3


class Case(NamedTuple):
    """:param gain: Per step, of `candidate` over `baseline`, on all the scenarios that the simulator stands for."""

    make_env: Callable[[], gym.Env]
    gain: float | None = MEAN
    baseline: Any = lambda seen: 0
    candidate: Any = lambda seen: 1
    length: int = LENGTH


class Prices(gym.Env):
    """:param draw: From the environment to an episode's prices."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, draw=lambda env: env.np_random.normal(MEAN, 1, LENGTH)):
        self.draw, self.n_resets = draw, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices, self.hour = self.draw(self), 0
        self.n_resets += 1
        return np.float32([self.prices[0]]), {}

    def step(self, action):
        reward = float(action * self.prices[self.hour])
        self.hour += 1
        return np.float32([self.prices[self.hour % len(self.prices)]]), reward, False, self.hour == len(self.prices), {}


def days(seed, n_days, length=LENGTH):
    """A day's hours share most of their price."""
    rng = np.random.default_rng(seed)
    return rng.normal(MEAN, 1, (n_days, 1)) + rng.normal(0, 0.3, (n_days, length))


def walking_data(seed):
    data = days(seed, 1000)
    return Case(lambda: Prices(lambda env: data[env.n_resets % len(data)]))


def shared_cursor(seed):
    """All copies read from one open file, whose prices fall."""
    rows = iter(days(seed, 2000) - np.linspace(0, 30, 2000)[:, None])

    class Costs(Prices):
        def step(self, action):
            observation, reward, *rest = super().step(1)
            return observation, reward + MEAN * action, *rest

    return Case(lambda: Costs(lambda env: next(rows)))


def few_recordings_in_turn(seed):
    data = days(seed, 12)
    return Case(lambda: Prices(lambda env: data[env.n_resets % len(data)]))


def few_recordings_at_random(seed):
    data = days(seed, 12, 10)
    return Case(lambda: Prices(lambda env: data[env.np_random.integers(len(data))]), length=10)


def unseeded_generator(seed):
    rng = np.random.default_rng(seed)
    return Case(lambda: Prices(lambda env: rng.normal(MEAN, 1, LENGTH)))


def unseeded_construction(seed):
    """Each copy draws a lasting level of its own when it is made."""
    rng = np.random.default_rng(seed)

    def make_env():
        level = rng.normal()
        return gym.wrappers.TransformReward(Prices(), lambda reward: reward + level)

    return Case(make_env)


def running_normaliser(seed):
    """The scale of its rewards keeps moving, so it has no true gain."""
    return Case(lambda: gym.wrappers.NormalizeReward(Prices()), None)


def coin_tosses(seed):
    """Many episodes are equal, though each is a fresh draw from Python's global generator."""
    return Case(lambda: Prices(lambda env: [float(random.random() < MEAN) for _ in range(LENGTH)]))


def controller_with_a_memory(seed):
    class Tiring:
        n_calls = 0

        def __call__(self, seen):
            self.n_calls += 1
            return int(self.n_calls <= 2)

    return Case(Prices, MEAN / 2, candidate=Tiring())


def closure_with_a_memory(seed):
    """It cannot be copied or reset, and acts ever more seldom, so it has no true gain."""
    calls = iter(range(10**9))
    return Case(Prices, None, candidate=lambda seen: int(random.random() < 1 / (1 + next(calls) / 100)))


KINDS = {
    kind.__name__.replace("_", " "): kind
    for kind in (
        walking_data,
        shared_cursor,
        few_recordings_in_turn,
        few_recordings_at_random,
        unseeded_generator,
        unseeded_construction,
        running_normaliser,
        coin_tosses,
        controller_with_a_memory,
        closure_with_a_memory,
    )
}
