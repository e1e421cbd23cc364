"""
What a termination costs under the average-reward objective.

A termination is followed by ``reset_delay`` idle steps. If they pay 0, they punish it where rewards are positive and
reward it where rewards are costs. That is what an ordinary ending means, but it would make a fined failure attractive
among costs, and a paid goal unattractive among gains. With ``idle_reward="auto"`` those two endings get idle steps that
pay the average reward, which is the same as having none.
"""

import math
from typing import NamedTuple

import numpy as np

from tdac_envs.compiler.jit import helper

# How far, in standard deviations of the ordinary rewards, an ending's reward must lie to count as a fine or a prize.
# Missing a fine teaches the policy to fail, and so does taking a fall for a prize: the margins lean against both.
FINE_MARGIN, PRIZE_MARGIN = 1.0, 5.0
_ROUNDING = 1e-6


@helper
def ending_bounds(n_ordinary: float, mean: float, variance: float) -> tuple[float, float]:
    """An ending that pays less than the first is fined, and one that pays more than the second is a prize."""
    if n_ordinary == 0:
        return -math.inf, math.inf
    spread = math.sqrt(variance) + _ROUNDING * abs(mean)
    return mean - FINE_MARGIN * spread, mean + PRIZE_MARGIN * spread


@helper
def is_neutral(reward: float, average_reward: float, low: float, high: float) -> bool:
    """Whether idle steps that pay 0 would work against this ending's own reward. It also takes arrays."""
    return ((reward < low) & (average_reward < 0)) | ((reward > high) & (average_reward > 0))


class Idling(NamedTuple):
    """
    The idle steps of a model's objective, for whatever scores a policy as that model would.

    :param pay: What each idle step pays.
    :param low: With ``high``, the :func:`ending_bounds`; infinite unless ``idle_reward`` is ``"auto"``.
    """

    delay: float = 0.0
    pay: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    def delays(self, rewards: np.ndarray, total_reward: float) -> np.ndarray:
        """
        The idle steps after terminations with these rewards.

        :param total_reward: Any number with the sign of the policy's reward per step.
        """
        return np.where(is_neutral(rewards, total_reward, self.low, self.high), 0.0, self.delay)  # type: ignore[arg-type]
