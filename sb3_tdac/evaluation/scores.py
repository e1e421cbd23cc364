"""From the totals of scenarios to values and their intervals."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from sb3_tdac.core.goal import EPISODE, STEP, Goal, Idling
from sb3_tdac.evaluation.intervals.units import Noise, noise_of
from sb3_tdac.evaluation.verdicts import ALPHA, ROUNDING, AutoGoal, is_over, unit_of_limits
from sb3_tdac.kernels.scenarios import CUT, EPISODES, FAILURES, NUMBERS, REWARD, STEPS, TERMINATIONS

MOST_ROWS = 1024  # of totals; further scenarios share them


@dataclass(frozen=True)
class Mean:
    """
    A total over a total, or the difference of two such on the same scenarios.

    :param influences: Each row's share of the error, to first order. The rows are independent.
    :param sizes: Each row's steps.
    :param slack: An error that the rows cannot show, which widens the interval on both sides.
    """

    value: float
    influences: np.ndarray
    sizes: np.ndarray
    rounding: float
    slack: float = 0.0

    @classmethod
    def of(cls, amounts: np.ndarray, spans: np.ndarray, sizes: np.ndarray) -> Self:
        value = float(amounts.sum() / spans.sum())
        return cls._rounded(value, (amounts - value * spans) / spans.sum(), sizes, ROUNDING * abs(value))

    @classmethod
    def _rounded(cls, value: float, influences: np.ndarray, sizes: np.ndarray, rounding: float) -> Self:
        if np.abs(influences).sum() <= rounding:
            influences = np.zeros_like(influences)
        return cls(value if abs(value) > rounding else 0.0, influences, sizes, rounding)

    @property
    def effective_rows(self) -> float:
        return float(self.sizes.sum())

    @property
    def noise(self) -> Noise:
        return noise_of(self.influences, self.sizes)

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """
        Where a few scenarios lie far out on one side, the sample may have too few of their kind, and then has too small
        a spread as well. Room for two more of them gives about the exact bound for a Poisson count.
        """
        half_width = self.noise.half_width(alpha) + self.slack
        lopsided = 2 * float(self.influences.max() + self.influences.min())
        return self.value - half_width + min(lopsided, 0), self.value + half_width + max(lopsided, 0)

    def minus(self, other: Self) -> Self:
        sizes = (self.sizes + other.sizes) / 2
        rounding = max(self.rounding, other.rounding)
        difference = self._rounded(self.value - other.value, self.influences - other.influences, sizes, rounding)
        return replace(difference, slack=self.slack + other.slack)

    def differs_from(self, other: Self, alpha: float) -> bool:
        """For means of different scenarios."""
        return abs(self.value - other.value) > self.noise.plus(other.noise).half_width(alpha) + self.rounding


class Score(NamedTuple):
    """A policy's totals, and what they mean under a goal."""

    totals: np.ndarray
    names: tuple[str, ...]
    goal: Goal

    @classmethod
    def joined(cls, scores: list[Self]) -> Self:
        return scores[0]._replace(totals=np.vstack([score.totals for score in scores]))

    def count(self, column: int) -> int:  # type: ignore[override]
        return int(self.totals[:, column].sum())

    @property
    def reward(self) -> Mean:
        return self._mean(REWARD, self.goal.per)

    @property
    def episode_length(self) -> float:
        return self.count(STEPS) / max(self.count(EPISODES), 1)

    def per_step(self, idling: Idling) -> Mean:
        """The reward per step, with idle steps after terminations."""
        rewards, steps, terminations = self.totals[:, [REWARD, STEPS, TERMINATIONS]].T
        idle = idling.delay * terminations
        return Mean.of(rewards + idling.pay * idle, steps + idle, steps)

    def number(self, name: str) -> Mean:
        return self._mean(NUMBERS + self.names.index(name), unit_of_limits(self.goal))

    def numbers(self) -> dict[str, float]:
        """The total of each named number that every step had, per the unit of the limits."""
        means = (self.totals[:, NUMBERS:].sum(0) / self._spans(unit_of_limits(self.goal)).sum()).tolist()
        pairs = zip(self.names, means, strict=True)
        return {name: mean for name, mean in pairs if np.isfinite(mean) and name != self.goal.duration}

    def excess(self, alpha: float = ALPHA) -> float:
        """How far the limited numbers may lie above their limits, each as a share of its size. At 1, their means."""
        total = 0.0
        for name, limit in self.goal.limits.items():
            top = self.number(name).interval(alpha)[1] if alpha < 1 else self.number(name).value
            if is_over(top, limit):
                total += (top - limit) / (abs(top) + abs(limit) + 1)
        return total

    def rank(self, alpha: float = ALPHA) -> tuple[float, ...]:
        """Larger is better: ending its episodes, then meeting the limits, then the value, and last the return."""
        is_whole = self.totals[:, FAILURES] == 0
        if is_whole.any() and not is_whole.all():  # A scenario in which the simulator failed says nothing.
            return self._replace(totals=self.totals[is_whole]).rank(alpha)
        n_episodes = max(self.count(EPISODES), 1)
        unfinished = self.count(CUT) / n_episodes if self.goal.per == EPISODE else 0
        # Until episodes terminate they are equally long, so their returns rank them as the reward per step does.
        by_return = isinstance(self.goal, AutoGoal) and self.count(EPISODES) >= len(self.totals)
        value = float(f"{self._mean(REWARD, EPISODE if by_return else self.goal.per).value:.9g}")
        return -unfinished, -self.excess(alpha), value, float(self.totals[:, REWARD].sum()) / n_episodes

    def _mean(self, column: int, per: str) -> Mean:
        return Mean.of(self.totals[:, column], self._spans(per), self.totals[:, STEPS])

    def _spans(self, per: str) -> np.ndarray:
        columns = {name: NUMBERS + place for place, name in enumerate(self.names)} | {STEP: STEPS, EPISODE: EPISODES}
        spans = self.totals[:, columns[per]]
        if not spans.sum() > 0:
            raise ValueError(
                f"info[{per!r}] was 0 at every step, so there is no reward per {per}. Make time pass under this policy."
            )
        return spans
