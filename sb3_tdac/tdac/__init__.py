"""TDAC: an actor-critic that learns off-policy from a replay buffer."""

from sb3_tdac.tdac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_tdac.tdac.tdac import TDAC

__all__ = ["TDAC", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
