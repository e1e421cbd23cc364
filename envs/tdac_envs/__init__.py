"""Gymnasium environments whose answers are known exactly. Importing the package registers them."""

import gymnasium as gym

from tdac_envs.compiled_env import CompiledEnv
from tdac_envs.mdp import FiniteMDP
from tdac_envs.problems import FiniteMDPEnv

__all__ = ["CompiledEnv", "FiniteMDP", "FiniteMDPEnv"]

for _name in ("Garnet", "Spiral", "Baird", "RandomWalk", "AccessControl"):
    gym.register(f"tdac/{_name}-v0", f"tdac_envs.problems:{_name}Env", max_episode_steps=1000)
gym.register("tdac/LQR-v0", "tdac_envs.lqr:LQREnv", max_episode_steps=1000)
gym.register("tdac/LostSales-v0", "tdac_envs.lost_sales:LostSalesEnv", max_episode_steps=1000)
# No time limit: a reset empties the queues, which would hide the long-run cost.
gym.register("tdac/CrissCross-v0", "tdac_envs.criss_cross:CrissCrossEnv")
gym.register("tdac/Pendulum-v0", "tdac_envs.classic:PendulumEnv", max_episode_steps=200)
gym.register("tdac/CartPole-v0", "tdac_envs.classic:CartPoleEnv", max_episode_steps=500, reward_threshold=475.0)
