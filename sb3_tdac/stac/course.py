"""How a run is going, judged once in each block of steps. It sets the pace of learning. All of it is plain Python."""

import math
from dataclasses import dataclass, field, replace

from sb3_tdac.stac.context import Tally
from sb3_tdac.stac.tuning import FALL_BLOCKS, FALL_DEPTH, FALL_SHARE, MEMORY, SLOWEST, Tuning


@dataclass
class Gauge:
    """
    The running mean of one figure from each block.

    :param noise: The figure's mean distance from that, and ``jitter`` from the figure before, which no trend inflates.
    """

    mean: float = 0.0
    noise: float = 0.0
    jitter: float = 0.0
    last: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        if self.count:
            weight = 1 / min(self.count, max(2 * MEMORY, self.count / 4))
            self.noise += weight * (abs(value - self.mean) - self.noise)
            self.jitter += weight * (abs(value - self.last) - self.jitter)
        self.last, self.count = value, self.count + 1
        self.mean += (value - self.mean) / min(self.count, MEMORY)

    def is_unlike(self, spread: float, n_blocks: int) -> bool:
        """For a gauge of the rewards' spread, which a constant cannot move. ``spread`` is the mean of some blocks."""
        return abs(spread - self.mean) > 3 * self.jitter / math.sqrt(n_blocks) + self.mean / FALL_DEPTH


@dataclass
class Course:
    """
    :param age: The updates since the start, or since the task last changed.
    :param is_taught: Whether the policy is a teacher's pupil, which takes the smallest steps.
    :param level: Of the reward per unit, and ``spread`` of the rewards' standard deviation.
    :param first: The level of the untrained policy, or of the teacher.
    :param best: The gauges as they stood when the level was highest, with ``best_spread``.
    :param n_low: Blocks in a row that were far below the level, and ``low_spread`` their mean spread. That
        leaves out the first, which holds the fall itself.
    """

    age: float = 0.0
    is_taught: bool = False
    level: Gauge = field(default_factory=Gauge)
    spread: Gauge = field(default_factory=Gauge)
    first: float = 0.0
    best: Gauge = field(default_factory=Gauge)
    best_spread: Gauge = field(default_factory=Gauge)
    n_scores: int = 0
    n_low: int = 0
    low_spread: float = 0.0

    def pace(self, tuning: Tuning) -> float:
        """The share of its first size that an automatic rate has now."""
        if self.is_taught:
            return SLOWEST
        return 1.0 if self.age <= tuning.youth else max(math.sqrt(tuning.youth / self.age), SLOWEST)

    def has_changed(self, score: float, spread: float) -> bool:
        """
        Take in a block, and say whether the task has changed. A lasting fall with the same spread is only a constant
        charge, so the levels that are remembered move with it.
        """
        level = self.level
        is_low = level.count > FALL_BLOCKS and score < level.mean - FALL_DEPTH * level.noise
        self.n_low = self.n_low + 1 if is_low else 0
        self.low_spread += (spread - self.low_spread) / max(self.n_low - 1, 1)
        if 0 < self.n_low < max(FALL_BLOCKS, FALL_SHARE * level.count):
            return False
        if has_changed := is_low and self.spread.is_unlike(self.low_spread, self.n_low - 1):
            self.level, self.spread = Gauge(), Gauge()
        elif is_low:
            self.first += score - level.mean
            self.best.mean += score - level.mean
            level.mean = score
        self._remember(score, spread)
        return has_changed

    def _remember(self, score: float, spread: float) -> None:
        self.n_low, self.n_scores = 0, self.n_scores + 1
        self.level.add(score)
        self.spread.add(spread)
        if self.n_scores <= 2:
            self.first = self.level.mean
        if self.n_scores <= MEMORY or self.level.mean > self.best.mean:
            self.best, self.best_spread = replace(self.level), replace(self.spread)


def score_and_spread(block: Tally) -> tuple[float, float]:
    """The reward per unit, and the standard deviation of a step's centred reward."""
    variance = block.squares / block.n_rewards - (block.centred / block.n_rewards) ** 2
    return block.paid / block.elapsed, math.sqrt(max(variance, 0.0))
