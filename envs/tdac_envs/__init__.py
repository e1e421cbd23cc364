"""Gymnasium environments whose answers are known exactly. Importing the package registers them."""

import gymnasium as gym

from tdac_envs.compiled_env import CompiledEnv
from tdac_envs.finite_env import FiniteMDPEnv
from tdac_envs.mdp import FiniteMDP

__all__ = ["CompiledEnv", "FiniteMDP", "FiniteMDPEnv"]

for _name in ("Garnet", "Spiral", "Baird", "RandomWalk", "AccessControl"):
    gym.register(f"tdac/{_name}-v0", f"tdac_envs.problems:{_name}Env", max_episode_steps=1000)
gym.register("tdac/LQR-v0", "tdac_envs.lqr:LQREnv", max_episode_steps=1000)
