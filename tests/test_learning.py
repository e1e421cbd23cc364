"""STAC's defaults learn, also where they are known to be at risk."""

import gc
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_tdac import STAC


def score(model, name, episodes):
    return evaluate_policy(model, make_vec_env(name, 10, seed=10_000), episodes)[0]


class Matching(gym.Env):
    """The right action is the sign of the observation. It pays, or keeps the episode alive, with some probability."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, pays, deadly):
        self.pays, self.deadly = pays, deadly

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.state, {}

    def step(self, action):
        right = bool(action == (self.state[0] > 0))
        reward = float(right and self.np_random.random() < self.pays)
        return self.reset()[0], reward, self.deadly and not right, False, {}


@pytest.mark.parametrize(("pays", "deadly"), [(1, True), (0.005, False)], ids=["short episodes", "rare rewards"])
def test_weak_spots(pays, deadly):
    model = STAC("MlpPolicy", Matching(pays, deadly), seed=0).learn(60_000)
    states = np.linspace(-1, 1, 100, dtype=np.float32)[:, None]
    assert np.mean(model.predict(states, deterministic=True)[0] == (states[:, 0] > 0)) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least"), [("Pendulum-v1", -220), ("CartPole-v1", 475), ("Acrobot-v1", -120), ("MountainCar-v0", -150)]
)
def test_four_of_five_seeds_solve_the_task(name, least):
    scores = [score(STAC("MlpPolicy", name, seed=seed).learn(100_000), name, 50) for seed in range(5)]
    assert sorted(scores)[1] >= least


@pytest.mark.slow
def test_ten_million_steps_keep_flat_memory_and_a_steady_critic():
    env = gym.make("tdac/AccessControl-v0", max_episode_steps=-1)
    mdp, model, blocks, sizes = env.unwrapped.mdp, STAC("MlpPolicy", env, seed=0), [], []
    for _ in range(10):
        model.learn(1_000_000, reset_num_timesteps=False)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
        sizes.append(model.policy.predict_values(torch.tensor(mdp.features)).abs().max().item())
    assert blocks[-1] - blocks[1] < 1000
    assert max(sizes[5:]) < 2 * max(sizes[:5])
    greedy = np.eye(2)[model.predict(mdp.features, deterministic=True)[0]]
    assert mdp.average_reward(greedy) > 0.97 * mdp.optimal_average_reward()
