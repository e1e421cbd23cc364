"""Policy evaluation and its value networks."""

from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.policy import FixedPolicy
from sb3_tdac.tdc.algorithms import GTD2, TD, TDC, TDRC
from sb3_tdac.tdc.evaluation import PolicyEvaluation
from sb3_tdac.tdc.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy, SpiralPolicy

__all__ = [
    "GTD2",
    "TD",
    "TDC",
    "TDRC",
    "CnnPolicy",
    "FixedPolicy",
    "LinearPolicy",
    "MlpPolicy",
    "MultiInputPolicy",
    "PolicyEvaluation",
    "SpiralPolicy",
    "Transitions",
]
