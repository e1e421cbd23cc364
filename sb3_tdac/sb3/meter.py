"""The means of rewards and of named numbers between log dumps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sb3_tdac.core.goal import EPISODE, STEP, Goal


@dataclass
class Meter:
    n_steps: int = 0
    n_endings: int = 0
    reward: float = 0.0
    numbers: dict[str, float] = field(default_factory=dict)

    def add_numbers(self, totals: Mapping[str, float]) -> None:
        for name, total in totals.items():
            self.numbers[name] = self.numbers.get(name, 0.0) + total

    def write(self, logger: Any, goal: Goal) -> None:
        """Named numbers are counted per the goal's unit, and a duration per step."""
        if self.n_steps:
            logger.record("rollout/reward_per_step", self.reward / self.n_steps)
        span = {STEP: self.n_steps, EPISODE: self.n_endings}.get(goal.per, self.numbers.get(goal.per, 0))
        if goal.duration and span:
            logger.record(f"rollout/reward_per_{goal.per}", self.reward / span)
        for name, total in self.numbers.items() if span else ():
            logger.record(f"info/{name}", total / (self.n_steps if name == goal.duration else span))

    def clear(self, goal: Goal) -> None:
        """Sums that are counted per episode wait for one to end."""
        self.numbers = self.numbers if goal.per == EPISODE and not self.n_endings else {}
        self.n_steps, self.n_endings, self.reward = 0, 0, 0.0
