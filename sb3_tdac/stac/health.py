"""How a run is going, judged once in each block of steps: its pace, whether the task has changed, and warnings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from sb3_tdac.core.goal import AUTO, EPISODE
from sb3_tdac.stac.context import Tally
from sb3_tdac.stac.tuning import (
    BLOCK,
    COLLAPSE_BLOCKS,
    FALL_BLOCKS,
    FALL_DEPTH,
    FALL_SHARE,
    FLAT,
    LEAST_GAIN,
    LONG_RUN,
    MEMORY,
    RUNAWAY_BLOCKS,
    SEEKING_BLOCKS,
    SLOWEST,
    VANISHED,
    Tuning,
)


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


@dataclass
class Alarms:
    """
    :param farthest: The largest size of each component of an observation at a block's end, in the present episode.
    :param lowest: The least score of the present episode's blocks, and ``highest`` the greatest.
    :param n_records: Blocks that ended further out than any before, and paid about the least.
    :param first_fines: Fined endings in the first block, and ``n_seeking`` the blocks in a row with far more.
    :param n_down: Blocks in which most of the gain was lost.
    :param n_stalled: Blocks in a row in which no episode terminated, and nearly all steps cost the same.
    :param n_rewards: Transitions since an untrained start, if it was one.
    """

    farthest: np.ndarray
    lowest: float = 0.0
    highest: float = 0.0
    n_records: float = 0.0
    first_fines: float = 0.0
    n_seeking: int = 0
    n_down: float = 0.0
    n_rewards: float = 0.0
    n_blocks: int = 0
    n_stalled: int = 0
    is_untaught: bool = True
    has_run_away: bool = False
    has_sought_fines: bool = False
    has_collapsed: bool = False
    has_no_gain: bool = False
    has_no_goal: bool = False
    first_spread: float = 0.0
    n_idle: int = 0

    def review(self, block: Tally, score: float, observation: np.ndarray) -> None:
        self.n_blocks += 1
        self.n_rewards += block.n_rewards
        self._look_for_runaway(block, score, np.abs(observation))
        self._look_for_fines(block)
        is_flat = block.n_changes < 0.02 * block.n_rewards and block.paid < 0 and block.n_terminations == 0
        self.n_stalled = self.n_stalled + 1 if is_flat else 0

    def has_given_up(self, spread: float, is_at_rest: bool) -> bool:
        """Take in a block. True, once in a run, when the policy does nothing and the rewards have ceased to vary."""
        if self.n_blocks == 1:
            self.first_spread = spread
        self.n_idle = self.n_idle + 1 if is_at_rest and spread < FLAT * self.first_spread else 0
        if self.n_idle < FALL_BLOCKS:
            return False
        self.first_spread = 0.0
        return True

    def review_level(self, course: Course, score: float, n_steps: float, has_terminated: bool) -> None:
        """
        A collapse has lost most of what was gained, stays there, and is not just a constant in the rewards.

        :param n_steps: In one unit of the score.
        """
        best, level = course.best, course.level
        lost = best.mean - max(level.mean, score)
        is_down = lost > 0.75 * max(best.mean - course.first, FALL_DEPTH * best.noise)
        is_down &= course.best_spread.is_unlike(course.spread.mean, MEMORY)
        self.n_down = self.n_down + 1 if is_down else self.n_down / 2
        self.has_collapsed |= self.n_down >= max(COLLAPSE_BLOCKS, self.n_blocks / 10)
        if self.n_rewards >= LONG_RUN:
            pays_nothing = not has_terminated and VANISHED * course.first < score <= 0 and course.first < 0
            self.has_no_goal = self.n_stalled >= min(SEEKING_BLOCKS, self.n_blocks / 2) or pays_nothing
            # A noisy reward can hide a real gain, so the doubt counts for the policy.
            if self.is_untaught and level.count >= MEMORY:
                gain = max(level.mean, best.mean - 2 * best.noise) - course.first
                self.has_no_gain = gain + 3 * level.noise <= LEAST_GAIN * course.spread.mean * min(n_steps, 1)
                self.is_untaught = self.has_no_gain or gain < 3 * level.noise

    def raised(self, course: Course, unit: str, per: str) -> Iterator[tuple[str, str]]:
        """Each warning, after its kind. A poor level is not reported if one of the other alarms explains it."""
        levels = f"it earns {course.level.mean:.4g} per {unit}, against {course.first:.4g} at first"
        if self.has_run_away:
            yield "runaway", _RUNAWAY
        elif self.has_sought_fines:
            if per == AUTO:
                yield "fines", _FINES + _FINES_PER_EPISODE
            elif per != EPISODE:
                yield "fines", _FINES + _FINES_PER_STEP
        elif self.has_collapsed:
            yield "collapse", _COLLAPSE.format(levels, course.best.mean)
        elif self.has_no_goal:
            yield "no_gain", _NO_GOAL
        elif self.has_no_gain:
            yield "no_gain", _NO_GAIN.format(levels)

    def _look_for_runaway(self, block: Tally, score: float, sizes: np.ndarray) -> None:
        if block.n_endings > 0 or self.n_blocks == 1:
            self.farthest[:], self.lowest, self.highest, self.n_records = sizes, score, score, 0.0
            return
        is_poor = score <= self.lowest + 0.02 * (self.highest - self.lowest) and score < self.highest
        is_record = is_poor and bool((sizes > self.farthest).any())
        np.maximum(self.farthest, sizes, out=self.farthest)
        self.lowest, self.highest = min(self.lowest, score), max(self.highest, score)
        self.n_records = self.n_records + 1 if is_record else max(self.n_records - 0.25, 0.0)
        self.has_run_away |= self.n_records >= RUNAWAY_BLOCKS

    def _look_for_fines(self, block: Tally) -> None:
        """An ending is fined if ordinary steps are costs, and it costs over twice as much."""
        ordinary = (block.paid - block.final_rewards) / max(block.n_rewards - block.n_terminations, 1)
        count = block.n_terminations if block.final_rewards < 2 * ordinary * block.n_terminations < 0 else 0.0
        count *= BLOCK / block.n_rewards  # A block may be longer.
        if self.n_blocks == 1:
            self.first_fines = count
        is_many = count > 1.25 * self.first_fines + 3 * math.sqrt(self.first_fines) + 5
        self.n_seeking = self.n_seeking + 1 if is_many else 0
        self.has_sought_fines |= self.n_seeking >= SEEKING_BLOCKS


_RUNAWAY = (
    "The state is running away: it keeps reaching new extremes while the reward keeps falling, and no episode ends. "
    "STAC may never learn from such states. Add a time limit (gymnasium.wrappers.TimeLimit, with about 1,000 steps), "
    "mask the actions that let it grow, or start from a stable rule with model.imitate."
)
_FINES = "The policy seeks a costly ending: episodes now terminate on a large cost far more often than at first. "
_FINES_PER_EPISODE = (
    "That is right for an exit with a toll, since STAC maximises each episode's return. But if the ending is a failure "
    "of a process that should run on, pass per='step'."
)
_FINES_PER_STEP = "Raise that cost, or pass reset_delay with an idle_reward well below an ordinary step's reward."
_COLLAPSE = (
    "The policy has collapsed and is not recovering: {} and {:.4g} at best. Unless the task itself now pays less, do "
    "not use it. Load an earlier checkpoint, or let find_policy try other ways to train and keep the best."
)
_WAYS_OUT = "Try TDAC or find_policy, hold the actions with action_repeat, or start from a rule with model.imitate."
_NO_GOAL = (
    "Its episodes do not terminate, and the policy has at most learnt to avoid penalties. If the task has a goal, it "
    f"does not reach it. {_WAYS_OUT}"
)
_NO_GAIN = f"The policy has not improved on the untrained one: {{}}. Do not use it yet. {_WAYS_OUT}"
