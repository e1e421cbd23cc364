"""
Every constant of STAC's defaults, and the defaults that depend on the task. ``docs/stac.md`` says what each mechanism
is for, and ``scripts/ablation/`` switches them off one at a time.
"""

import math
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from sb3_tdac.core.spaces import choices
from tdac_envs.vectors import parts_of

BLOCK = 1000  # transitions between reviews of the run

# Networks. The actor starts near uniform. Lowering its normalised units leaves about 30% of them active, so that an
# update in one state disturbs the actions in others less.
FEW_INPUTS, NARROW, WIDE = 8, 32, 64
ACTOR = {"output_gain": 0.1, "input_gain": 0.6, "shift": -0.5}
CRITIC = {"output_gain": 1.0}

# Actions
WIDEST_LINEAR = 16.0  # the width of a Box beyond which it is on a logarithmic scale
FIRST_AMOUNT, FIRST_SPREAD = 3.0, 0.45  # there: the most that an untrained policy's median is, and its draws' spread
FLAT = 0.1  # of the first spread of the rewards; below it, a policy that does nothing tries all amounts
MOST_UNGATED = 1000  # combinations of discrete values
# Noise in many components adds up, so those of a Box share one weight of the entropy, down to a least one each.
BOX_ENTROPY, LEAST_BOX_ENTROPY, DISCRETE_ENTROPY = 0.18, 0.06, 0.12

# Rates, for narrow networks. Other step rules than "rms", and a user's optimizer, have units of their own.
ETA_RATE = 1e-3  # what "auto" stands for; a multiple of it scales eta's automatic rate
FIRST_RATES = {"learning_rate": 3e-4, "critic_learning_rate": 8e-4, "average_reward_learning_rate": ETA_RATE}
PLAIN_RATES = {"learning_rate": 2e-5, "critic_learning_rate": 2.5e-4, "average_reward_learning_rate": 1e-3}
SLOWEST = 0.05  # the least pace
LEAST_AVERAGING = 4.0  # so the average never spans more than a quarter of the run

# The horizon, in decisions. Under a time limit, reward per step is counted over half of that, or over `LEAST_CAP`.
SHORTEST_HORIZON, LEAST_CAP, LONGEST_HORIZON = 20, 100, 10_000
EPISODIC_GROWTH = 10  # times as fast, since terminations pin the values' level, and a short sight would rush into one

# Fresh noise at every step mostly cancels, so it seldom reaches a distant reward. Until enough events have been seen,
# the noise behind the actions is held for 1, 2, 4, ... 64 decisions, for one spell of updates each in turn.
EVENTS_NEEDED, SPELL, N_HOLDS = 20, 1024, 7

# A fall of the reward counts once it is this many mean deviations deep, and has lasted for some blocks and for a share
# of the run: a busy queue has long bad spells that pass by themselves.
FALL_DEPTH, FALL_BLOCKS, FALL_SHARE = 8.0, 3, 0.01
MEMORY = 16  # blocks, of the reward's running level

# Warnings
RUNAWAY_BLOCKS, SEEKING_BLOCKS, COLLAPSE_BLOCKS = 12, 6, 32
LONG_RUN = 80_000  # transitions, by which a run should have improved
LEAST_GAIN = 0.01  # standard deviations of a step's reward
VANISHED = 1e-3  # of the untrained policy's cost

# A teacher's steps: the critic's updates on them, the most passes, and the age that a pupil starts at.
CRITIC_UPDATES, MOST_PASSES, TEACHER_AGE = 60_000, 10, 100_000


@dataclass(frozen=True)
class Tuning:
    """
    The constants that switch a mechanism on.

    :param forgetting: The rewards' statistics span about the last ``1 / forgetting`` of the run, and the observations'
        twice as much.
    :param reward_unit: One unit of the critic's output, in root mean squares of the centred reward.
    :param outlier: A centred reward is cut to this many times the largest that is remembered.
    :param follows_jumps: Whether two outliers in a row, on one side, move eta to the second.
    :param unlikely: A discrete value is unlikely below this share of the likeliest one's probability.
    :param unlikely_loss: The most that an unlikely value is taken to lose, in the same root mean squares.
    :param horizon_growth: The updates in which the horizon grows by one decision.
    :param step_bound: The most that the actor's rate may be, times the recent norm of its score for each component
        of the action, as a root mean square.
    :param entropy_floor: The share of the default weight of the entropy that a young run has at least.
    :param youth: The pace is 1 for this many updates, and then falls as the square root of the age.
    :param averaging: The user's actor is the mean of about the last ``1 / (averaging * pace)`` of the run.
    :param restarts: Whether the age starts again when the task has changed.
    :param has_log_scale: Whether a wide Box is on a logarithmic scale.
    :param widens: Whether a policy on that scale that has come to do nothing starts again, with amounts of every size.
    """

    forgetting: float = 10.0
    reward_unit: float = 15.0
    outlier: float = 4.0
    follows_jumps: bool = True
    unlikely: float = 0.1
    unlikely_loss: float = 5.0
    horizon_growth: float = 300.0
    step_bound: float = 3e-3
    entropy_floor: float = 1.0
    youth: float = 40_000
    averaging: float = 10.0
    restarts: bool = True
    has_log_scale: bool = True
    widens: bool = True


class AutomaticRate(float):
    """What ``"auto"`` becomes: a rate that starts at this value and follows the run's pace. So does a multiple."""

    def __mul__(self, factor: Any) -> Any:
        return AutomaticRate(float(self) * factor) if isinstance(factor, int | float) else NotImplemented

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    __rmul__ = __mul__


def automatic_rate(name: str, widest: int, is_rms: bool) -> float:
    """:param widest: The largest number of units in a hidden layer. Wider networks take smaller steps."""
    if not is_rms:
        return PLAIN_RATES[name]
    if name == "average_reward_learning_rate":
        return AutomaticRate(ETA_RATE)
    return AutomaticRate(FIRST_RATES[name] * min(NARROW / widest, 1))


def default_width(observation_space: spaces.Space) -> int:
    return NARROW if spaces.flatdim(observation_space) <= FEW_INPUTS else WIDE


def is_wide(space: spaces.Space) -> bool:
    """Whether this is a Box whose bounds may be far beyond the amounts that matter."""
    return _holds_zero(space) and bool((space.high.astype(float) - space.low > WIDEST_LINEAR).any())  # type: ignore[attr-defined]


def default_gate(action_space: spaces.Space) -> bool:
    """
    For amounts, and for so many choices that doing nothing in all of them at once would never be tried. A narrow range
    of floats round 0 is taken for a control, such as a torque.
    """
    if isinstance(action_space, spaces.Box):
        is_control = action_space.dtype.kind == "f" and (action_space.low * action_space.high < 0).any()
        return is_wide(action_space) or (_holds_zero(action_space) and not is_control)
    if not isinstance(action_space, spaces.MultiDiscrete | spaces.MultiBinary):
        return False
    sizes = choices(action_space)[0].tolist()
    return len(sizes) > 1 and math.prod(sizes) > MOST_UNGATED


def default_entropy(action_space: spaces.Space) -> float:
    parts = parts_of(action_space)
    if not any(isinstance(part, spaces.Box) for part in parts):
        return DISCRETE_ENTROPY
    return max(BOX_ENTROPY / sum(math.prod(part.shape or ()) for part in parts), LEAST_BOX_ENTROPY)


def _holds_zero(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and bool(((space.low <= 0) & (space.high >= 0)).all())
