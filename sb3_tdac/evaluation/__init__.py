"""Measuring reward per step, also on tasks that never end."""

from sb3_tdac.sb3.scoring import AverageReward, evaluate_average_reward

__all__ = ["AverageReward", "evaluate_average_reward"]
