"""The defaults that depend on the task: the networks' width, the gate, the rates and the entropy's weight."""

import math
from typing import Any

from gymnasium import spaces

from sb3_tdac.core.spaces import choices
from sb3_tdac.stac.rules import ETA_RATE
from tdac_envs.vectors import parts_of

FEW_INPUTS, NARROW, WIDE = 8, 32, 64
MOST_UNGATED = 1000  # combinations of discrete values
# The actor's, the critic's and eta's, for networks up to the wide default. Wider networks take smaller steps.
FIRST_RATES = {"learning_rate": 1e-4, "critic_learning_rate": 5e-4, "average_reward_learning_rate": ETA_RATE}
# Other step rules, and a user's optimizer, have units of their own. These rates stay constant.
PLAIN_RATES = {"learning_rate": 2e-5, "critic_learning_rate": 2.5e-4, "average_reward_learning_rate": 1e-3}
# A Gaussian that is pressed against a bound learns next to nothing, and the entropy term draws it back. Noise in many
# components adds up, so those of a Box share one weight, down to a least one each.
BOX_ENTROPY, LEAST_BOX_ENTROPY, DISCRETE_ENTROPY = 0.18, 0.06, 0.12


class AutomaticRate(float):
    """What ``"auto"`` becomes: a rate that starts at this value and follows the run's pace. So does a multiple."""

    def __mul__(self, factor: Any) -> Any:
        return AutomaticRate(float(self) * factor) if isinstance(factor, int | float) else NotImplemented

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    __rmul__ = __mul__


def default_width(observation_space: spaces.Space) -> int:
    return NARROW if spaces.flatdim(observation_space) <= FEW_INPUTS else WIDE


def default_gate(action_space: spaces.Space) -> bool:
    """For counts of things, and for so many choices that doing nothing in all of them at once would never be tried."""
    if isinstance(action_space, spaces.Box):
        return action_space.dtype.kind in "iu" and not action_space.low.any()
    is_several = (
        isinstance(action_space, spaces.MultiDiscrete | spaces.MultiBinary) and len(choices(action_space)[0]) > 1
    )
    return is_several and math.prod(choices(action_space)[0].tolist()) > MOST_UNGATED


def default_entropy(action_space: spaces.Space, is_taught: bool = False) -> float:
    """A teacher's components work together, and noise in any one may spoil them all, so it is kept far smaller."""
    parts = parts_of(action_space)
    n_components = sum(math.prod(part.shape or ()) for part in parts)
    has_box = any(isinstance(part, spaces.Box) for part in parts)
    weight = max(BOX_ENTROPY / n_components, LEAST_BOX_ENTROPY) if has_box else DISCRETE_ENTROPY
    return weight / n_components**1.5 if is_taught else weight


def automatic_rate(name: str, widest: int, is_rms: bool) -> float:
    """:param widest: The largest number of units in a hidden layer."""
    if not is_rms:
        return PLAIN_RATES[name]
    shrink = 1 if name == "average_reward_learning_rate" else min(WIDE / widest, 1)
    return AutomaticRate(FIRST_RATES[name] * shrink)
