"""Small environments and builders that the tests share."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from tdac_envs import FiniteMDP

ROOT = Path(__file__).parents[1]
DOUBLE = {"dtype": torch.float64}
SMALL = {"net_arch": [8]}
UNIFORM = np.full((5, 2), 0.5)
SKEWED = np.array([[0.9, 0.1], [0.2, 0.8], [0.7, 0.3], [0.1, 0.9], [0.6, 0.4]])


class Toy(gym.Env):
    """Random observations, a reward that `reward(step, action)` gives, and a record of what it received."""

    def __init__(self, observation_space=None, action_space=None, reward=None, ends=None, terminates=False):
        self.observation_space = observation_space or spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = action_space or spaces.Discrete(2)
        self.reward, self.ends, self.terminates = reward, ends, terminates
        self.steps, self.resets, self.actions, self.seen = 0, 0, [], []

    def observe(self):
        self.seen.append(self.observation_space.sample())
        return self.seen[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.resets += 1
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        self.actions.append(np.array(action))
        reward = self.reward(self.steps, action) if self.reward else float(np.sum(action))
        ended = bool(self.ends and self.steps % self.ends == 0)
        return self.observe(), reward, ended and self.terminates, ended and not self.terminates, {}


class Each(BaseCallback):
    """Calls `action(callback)` at every step; a result of False stops."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def _on_step(self):
        return self.action(self) is not False


def weights(model):
    return model.policy.parameters_to_vector()


def state(model):
    """A copy of every saved tensor."""
    parts = model.get_parameters()
    return {(part, name): value.clone() for part in ("policy", "_state") for name, value in parts[part].items()}


def same_state(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[key], right[key]) for key in left)


def garnet(**kwargs):
    return gym.make("tdac/Garnet-v0", **{"max_episode_steps": -1, **kwargs})


def random_mdp(seed, n_states=4, n_actions=2, terminal=True):
    """Rewards depend on the successor, features have two components, and the last state may be terminal."""
    rng = np.random.default_rng(seed)
    return FiniteMDP(
        rng.dirichlet(np.ones(n_states), (n_states, n_actions)),
        rng.normal(size=(n_states, n_actions, n_states)),
        rng.normal(size=(n_states, 2)),
        terminal=np.arange(n_states) == (n_states - 1 if terminal else -1),
    )


def random_policy(seed, mdp):
    return np.random.default_rng(seed).dirichlet(np.full(mdp.n_actions, 3.0), mdp.n_states)


def finite_differences(function, point, step=1e-5):
    """The derivative along each coordinate, in the last axis."""
    moves = step * np.eye(len(point))
    return np.stack([(function(point + move) - function(point - move)) / (2 * step) for move in moves], axis=-1)
