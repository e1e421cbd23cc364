"""The single-timescale actor-critic and its policies."""

from sb3_tdac.stac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_tdac.stac.stac import STAC

__all__ = ["STAC", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
