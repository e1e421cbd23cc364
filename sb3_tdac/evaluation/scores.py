"""From the totals of futures to values and their intervals."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.goal import EPISODE, STEP, Goal
from sb3_tdac.evaluation.intervals.units import Noise, noise_of
from sb3_tdac.evaluation.verdicts import MISS
from sb3_tdac.kernels.futures import CUT, EPISODES, NUMBERS, REWARD, STEPS

ROUNDING = 1e-10  # of a value; a difference below it may come from the order of a sum


@dataclass(frozen=True)
class Mean:
    """
    A total over a total, or the difference of two such on the same futures.

    :param pulls: Each row's share of the error, to first order. The rows are independent.
    :param sizes: Each row's steps.
    """

    value: float
    pulls: np.ndarray
    sizes: np.ndarray
    rounding: float
    warnings: list[Doubt] = field(default_factory=list)

    @classmethod
    def of(cls, amounts: np.ndarray, spans: np.ndarray, sizes: np.ndarray) -> Self:
        value = float(amounts.sum() / spans.sum())
        return cls._rounded(value, (amounts - value * spans) / spans.sum(), sizes, ROUNDING * abs(value))

    @classmethod
    def _rounded(cls, value: float, pulls: np.ndarray, sizes: np.ndarray, rounding: float) -> Self:
        return cls(value if abs(value) > rounding else 0.0, pulls * (np.abs(pulls).sum() > rounding), sizes, rounding)

    @property
    def effective_rows(self) -> float:
        return float(self.sizes.sum())

    @property
    def noise(self) -> Noise:
        return noise_of(self.pulls, self.sizes)

    def interval(self, miss: float = MISS) -> tuple[float, float]:
        """
        Where a few futures lie far out on one side, the sample may have too few of their kind, and then has too small
        a spread as well. Room for two more of them gives about the exact bound for a Poisson count.
        """
        reach, lopsided = self.noise.reach(miss), 2 * float(self.pulls.max() + self.pulls.min())
        return self.value - reach + min(lopsided, 0), self.value + reach + max(lopsided, 0)

    def minus(self, other: Self) -> Self:
        sizes, rounding = (self.sizes + other.sizes) / 2, max(self.rounding, other.rounding)
        return self._rounded(self.value - other.value, self.pulls - other.pulls, sizes, rounding)

    def differs_from(self, other: Self, miss: float) -> bool:
        """For means of different futures."""
        return abs(self.value - other.value) > self.noise.plus(other.noise).reach(miss) + self.rounding


class Score(NamedTuple):
    """A policy's totals, and what they mean under a goal."""

    totals: np.ndarray
    names: tuple[str, ...]
    goal: Goal

    def count(self, column: int) -> int:  # type: ignore[override]
        return int(self.totals[:, column].sum())

    @property
    def reward(self) -> Mean:
        return self._mean(REWARD)

    def number(self, name: str) -> Mean:
        return self._mean(NUMBERS + self.names.index(name))

    def numbers(self, keep_unknown: bool = False) -> dict[str, float]:
        """The mean of each named number that every step had."""
        spans, sums = self._spans().sum(), self.totals[:, NUMBERS:].sum(0)
        pairs = zip(self.names, (sums / spans).tolist(), strict=True)
        return {
            name: mean for name, mean in pairs if (keep_unknown or np.isfinite(mean)) and name != self.goal.duration
        }

    def excess(self, miss: float = MISS) -> float:
        """How far the limited numbers may lie above their limits, each as a share of its size. At 1, their means."""
        means = [(self.number(name), limit) for name, limit in self.goal.limits.items()]
        tops = [(mean.interval(miss)[1] if miss < 1 else mean.value, limit) for mean, limit in means]
        return sum((top - limit) / (abs(top) + abs(limit) + 1) for top, limit in tops if is_over(top, limit))

    def standing(self) -> tuple[float, bool]:
        """Larger is better: meeting the limits, and then doing so surely."""
        return -self.excess(1), not self.excess()

    def rank(self, miss: float = MISS) -> tuple[float, ...]:
        """Larger is better: ending its episodes, then meeting the limits, then the value, and last the return."""
        n_episodes = max(self.count(EPISODES), 1)
        unfinished = self.count(CUT) / n_episodes * (self.goal.per == EPISODE)
        value = float(f"{self.reward.value:.9g}")
        return -unfinished, -self.excess(miss), value, float(self.totals[:, REWARD].sum()) / n_episodes

    def _mean(self, column: int) -> Mean:
        return Mean.of(self.totals[:, column], self._spans(), self.totals[:, STEPS])

    def _spans(self) -> np.ndarray:
        per = self.goal.per
        spans = self.totals[
            :, STEPS if per == STEP else EPISODES if per == EPISODE else NUMBERS + self.names.index(per)
        ]
        if not spans.sum() > 0:
            raise ValueError(
                f"info[{per!r}] was 0 at every step, so there is no reward per {per}. Make time pass under this policy."
            )
        return spans


def is_over(mean: float, limit: float) -> bool:
    return mean > limit + 100 * ROUNDING * abs(limit)
