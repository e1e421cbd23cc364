"""Noticing that a run is going wrong, and what the user is told. Nothing here changes the run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sb3_tdac.stac.context import Tally
from sb3_tdac.stac.course import FALL_DEPTH, MEMORY, Course

RUNAWAY_BLOCKS, SEEKING_BLOCKS, COLLAPSE_BLOCKS = 12, 6, 32
LONG_RUN = 80_000  # transitions, by which a run should have improved
LEAST_GAIN = 0.1  # standard deviations of a step's reward


@dataclass
class Alarms:
    """
    :param farthest: The largest size of each component of an observation at a block's end, in the present episode.
    :param lowest: The least score of the present episode's blocks, and ``highest`` the greatest.
    :param n_records: Blocks that ended further out than any before, and paid about the least.
    :param first_fines: Fined endings in the first block, and ``n_seeking`` the blocks in a row with far more.
    :param n_down: Blocks in which most of the gain was lost.
    :param n_stalled: Blocks in a row in which time limits ended all episodes, and nearly all steps cost the same.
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
    has_been_fined: bool = False
    is_untaught: bool = True
    has_run_away: bool = False
    has_sought_fines: bool = False
    has_collapsed: bool = False
    has_no_gain: bool = False

    def review(self, block: Tally, score: float, observation: np.ndarray) -> None:
        self.n_blocks += 1
        self.n_rewards += block.n_rewards
        self._look_for_runaway(block, score, np.abs(observation))
        self._look_for_fines(block.n_fined)
        is_flat = block.n_changes < 0.02 * block.n_rewards and block.paid < 0 and block.n_terminations == 0
        self.n_stalled = self.n_stalled + int(block.n_endings > 0) if is_flat else 0
        self.has_been_fined |= block.n_fined > 0

    def review_level(self, course: Course, block: Tally, score: float) -> None:
        """A collapse has lost most of what was gained, stays there, and is not just a constant in the rewards."""
        best = course.best
        lost = best.mean - max(course.level.mean, score)
        is_down = lost > 0.75 * max(best.mean - course.first, FALL_DEPTH * best.noise)
        is_down &= course.best_spread.is_unlike(course.spread.mean, MEMORY)
        self.n_down = self.n_down + 1 if is_down else self.n_down / 2
        self.has_collapsed |= self.n_down >= max(COLLAPSE_BLOCKS, self.n_blocks / 10)
        if self.is_untaught and self.n_rewards >= LONG_RUN:
            gain, doubt = max(course.level.mean, best.mean - 2 * best.noise) - course.first, 3 * course.level.noise
            least = LEAST_GAIN * course.spread.mean * min(block.n_rewards / block.elapsed, 1)  # A step may last long.
            self.has_no_gain = gain + doubt <= least or (self.n_stalled >= SEEKING_BLOCKS and not self.has_been_fined)
            self.is_untaught = not self.has_no_gain and gain - doubt <= least  # If it is unclear, look again later.

    def raised(self, course: Course, unit: str, idle_reward: float | str) -> Iterator[tuple[str, str]]:
        """Each warning, after its kind. A poor level is not reported if one of the other alarms explains it."""
        if self.has_run_away:
            yield "runaway", _RUNAWAY
        if self.has_sought_fines:
            cause = "the fine is small beside the cost of going on. Raise the fine, or set"
            if idle_reward != "auto":
                cause = f"idle_reward is {idle_reward:g}. Use idle_reward='auto', or set"
            yield "fines", _FINES.format(cause)
        if self.has_run_away or self.has_sought_fines:
            return
        levels = f"it earns {course.level.mean:.4g} per {unit}, against {course.first:.4g} at first"
        if self.has_collapsed:
            yield "collapse", _COLLAPSE.format(levels, course.best.mean)
        elif self.has_no_gain:
            yield "no_gain", _NO_GAIN.format(_STALLED if self.n_stalled else levels)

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

    def _look_for_fines(self, count: float) -> None:
        if self.n_blocks == 1:
            self.first_fines = count
        is_many = count > 1.5 * self.first_fines + 4 * math.sqrt(self.first_fines) + 5
        self.n_seeking = self.n_seeking + 1 if is_many else 0
        self.has_sought_fines |= self.n_seeking >= SEEKING_BLOCKS


_RUNAWAY = (
    "The state is running away: it keeps reaching new extremes while the reward keeps falling, and no episode ends. "
    "STAC may never learn from such states. Add a time limit (gymnasium.wrappers.TimeLimit, with about 1,000 steps), "
    "mask the actions that let it grow, or start from a stable rule with model.imitate."
)
_FINES = (
    "The policy seeks a fined ending: episodes now terminate on an unusually low reward far more often than at first, "
    "so it is learning to fail. Probably {} idle_reward well below an ordinary step's reward."
)
_COLLAPSE = (
    "The policy has collapsed and is not recovering: {} and {:.4g} at best. Unless the task itself now pays less, do "
    "not use it. Load an earlier checkpoint, or let find_policy try other ways to train and keep the best."
)
_STALLED = "every episode runs to its time limit at the same cost a step, so it has at most learnt to avoid penalties"
_NO_GAIN = (
    "The policy has not improved on the untrained one: {}. Do not use it yet. Let find_policy try other ways to train, "
    "such as held actions, or start from a rule with model.imitate."
)
