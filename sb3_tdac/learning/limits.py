"""
Meeting limits on the long-run means of named numbers.

Each has a Lagrange multiplier, which rises while its mean is too high. But the learner explores, and its user will not,
so now and then the averaged actor is validated: it takes its most likely actions, and nothing is learnt. The user gets
the best actor that has met every limit in such a validation.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

# A multiplier's logarithm follows the mean's excess, measured in that excess's own recent size.
INTEGRAL, PROPORTIONAL, MEMORY, WIDEST = 0.1, 0.3, 16, math.log(1e4)
LEAST_SPELL, SPELL_SHARE = 4, 0.1  # of learning between validations: in blocks, and as a share of the run
N_BATCHES, CONFIDENCE = 10, 0.99  # of a validation
RECHECK_EVERY = 4  # validations are of the kept actor: the task may have changed, or it may have been lucky


@dataclass
class Multipliers:
    """
    :param gaps: How far a validation's means, with their margins, have lain above those of the exploring policy.
    :param explored: The sums of the limited numbers while exploring, and last their span. They fade.
    """

    first: np.ndarray
    logs: np.ndarray
    squares: np.ndarray
    gaps: np.ndarray
    explored: np.ndarray
    n_blocks: int = 0

    @classmethod
    def zeros(cls, n: int) -> Self:
        return cls(np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n + 1))

    @property
    def explored_means(self) -> np.ndarray:
        return self.explored[:-1] / (self.explored[-1] or 1)

    def steer(self, totals: np.ndarray, span: float, bounds: np.ndarray, pace: float, scale: float) -> np.ndarray:
        """
        The multipliers for the next block.

        :param scale: An amount of reward that matters in one block. A first excess costs this.
        """
        self.n_blocks += 1
        self.explored += (np.append(totals, span) - self.explored) / min(self.n_blocks, self.spell)
        excess = totals - (bounds - self.gaps) * span
        self.squares += (excess * excess - self.squares) / min(self.n_blocks, MEMORY)
        sizes = np.where(self.squares > 0, np.sqrt(self.squares), np.inf)
        self.first[:] = np.where(self.first > 0, self.first, scale / sizes)
        self.logs[:] = np.clip(self.logs + INTEGRAL * pace * excess / sizes, -WIDEST, WIDEST)
        return self.first * np.exp(self.logs + PROPORTIONAL * pace * excess / sizes)

    @property
    def spell(self) -> float:
        return max(LEAST_SPELL, SPELL_SHARE * self.n_blocks)


@dataclass
class Outcome:
    """Of a validation: the mean of each limited number and last of the reward, and how far off each may be."""

    means: np.ndarray
    margins: np.ndarray
    is_known: bool = False
    has_passed: bool = False

    def is_better(self, kept: Self, bounds: np.ndarray) -> bool:
        """A later actor has learnt more, so it gets the benefit of some doubt."""
        if not kept.is_known or self.has_passed != kept.has_passed:
            return self.has_passed or not kept.is_known
        if self.has_passed:
            return bool(self.means[-1] > kept.means[-1] - kept.margins[-1] / 3)
        ours, theirs = (np.maximum(one.means[:-1] + one.margins[:-1] - bounds, 0) for one in (self, kept))
        return bool((ours - theirs).dot(1 / np.where(ours + theirs > 0, ours + theirs, 1)) <= 0)


@dataclass
class Validation:
    """
    :param bounds: The limits that ``kept`` was judged by.
    :param batches: For each part of a validation: the sum of each limited number, the reward, and their two spans.
    :param length: Of the present validation in blocks, or 0. The first of them is left out, as the state settles.
    :param n_blocks: Of the present validation or spell of learning.
    """

    bounds: np.ndarray
    batches: np.ndarray
    kept: Outcome
    multipliers: Multipliers
    length: int = 0
    n_blocks: int = 0
    count: int = 0

    @classmethod
    def zeros(cls, n: int) -> Self:
        return cls(
            np.zeros(n), np.zeros((N_BATCHES, n + 3)), Outcome(np.zeros(n + 1), np.zeros(n + 1)), Multipliers.zeros(n)
        )

    @property
    def is_recheck(self) -> bool:
        return self.kept.is_known and self.count % RECHECK_EVERY == 0

    def set_bounds(self, bounds: list[float]) -> None:
        if self.bounds.tolist() != bounds:
            self.bounds[:] = bounds
            # A limit that has long been slack may bind now, and its multiplier would take as long to come back.
            np.maximum(self.multipliers.logs, 0, out=self.multipliers.logs)
            self.multipliers.gaps[:] = 0  # They were those of another policy.
            self.kept.has_passed = bool(self.kept.is_known and self._passes(self.kept.means + self.kept.margins))

    def begins(self) -> bool:
        """Count a block of learning, and say whether a validation starts now."""
        self.n_blocks += 1
        if self.n_blocks < self.multipliers.spell:
            return False
        self.length = 2 + self.n_blocks // 2
        self.n_blocks = 0
        self.count += 1
        self.batches[:] = 0
        return True

    def ends(self, totals: np.ndarray, paid: float, span: float, elapsed: float) -> bool:
        """Count a block of a validation, and say whether that was its last."""
        if self.n_blocks > 0:
            batch = (self.n_blocks - 1) * min(N_BATCHES, self.length - 1) // (self.length - 1)
            self.batches[batch] += [*totals, paid, span, elapsed]
        self.n_blocks += 1
        return self.n_blocks == self.length

    def judge(self) -> bool:
        """Close the validation, and say whether its actor is to replace the user's."""
        outcome, is_recheck = self._outcome(), self.is_recheck
        self.length = self.n_blocks = 0
        if is_recheck:
            outcome.has_passed |= self.kept.has_passed and self._passes(outcome.means - outcome.margins / 2)
        else:
            gaps = (outcome.means + outcome.margins)[:-1] - self.multipliers.explored_means
            self.multipliers.gaps += (gaps - self.multipliers.gaps) / RECHECK_EVERY
        if is_kept := is_recheck or outcome.is_better(self.kept, self.bounds):
            self.kept = outcome
        return is_kept and not is_recheck

    def shortfall(self, names: list[str], unit: str) -> str | None:
        """What the user must be told, unless their policy is known to meet the limits."""
        kept = self.kept
        if kept.has_passed or not names:
            return None
        means = kept.means[:-1] if kept.is_known else self.multipliers.explored_means
        facts = [
            f"{name!r} averages {mean:.4g} per {unit}, "
            + (f"which is {mean - bound:.3g} above" if mean > bound else "which may be no lower than")
            + f" its limit of {bound:g}"
            for name, mean, margin, bound in zip(names, means, kept.margins, self.bounds, strict=False)
            if mean + margin > bound
        ]
        if not kept.is_known:
            seen = f" While it explored, {'; '.join(facts)}." if facts and self.multipliers.n_blocks else ""
            return f"The run is too short to show whether the policy meets its limits on {names}.{seen} Learn on."
        return (
            f"The policy does not surely meet its limits: {'; '.join(facts)}. Learn on. If that does not help, "
            "probably no policy can meet them, so loosen them."
        )

    def _outcome(self) -> Outcome:
        rows = self.batches[: min(N_BATCHES, self.length - 1)]
        sums, spans = rows[:, :-2], rows[:, [*[-2] * len(self.bounds), -1]]
        means = sums.sum(0) / spans.sum(0)
        errors = np.std(sums - means * spans, axis=0, ddof=1) * math.sqrt(len(rows)) / spans.sum(0)
        margins = scipy.special.stdtrit(len(rows) - 1, CONFIDENCE) * errors
        return Outcome(means, margins, is_known=True, has_passed=self._passes(means + margins))

    def _passes(self, means: np.ndarray) -> bool:
        return bool((means[:-1] <= self.bounds).all())
