"""Measuring reward per step, also on tasks that never end."""

from sb3_tdac.evaluation.simulate import AverageReward, evaluate_average_reward

__all__ = ["AverageReward", "evaluate_average_reward"]
