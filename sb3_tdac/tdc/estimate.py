"""
A network's value of a policy, with an interval and warnings.

The interval does not trust the network. It comes from a fit of its own to the rows that the network learnt from, and
is then stretched to hold the network's value. So it is as right for a network that failed as for one that converged.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.spaces import Batch
from sb3_tdac.evaluation.intervals.rows import ArrangedRows
from sb3_tdac.evaluation.intervals.sample import LEAST_ROWS
from sb3_tdac.logs.columns import MOST_ACTIONS
from sb3_tdac.logs.history import actions_in, thinned
from sb3_tdac.logs.transitions import Transitions, columns_of, from_columns, provenance_of
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.tdc.coverage import masks_matter

MOST_ROWS, MOST_BYTES = 200_000, 2**25  # of the rows that an interval rests on
MOST_CHANCES = 2**26  # rows times Discrete actions
SAVED_BYTES = 2**23
MOST_OUTSIDE = 0.1  # of the starts
TOLERANCE = 0.03  # of the value's size


@dataclass(frozen=True)
class Estimate:
    """
    :param value: The network's mean discounted value of the start observations.
    :param interval: 95% for the true value, allowing for dependence within an episode, and stretched to hold ``value``.
    :param warnings: Reasons to distrust both, as strings that also have a ``kind``; empty if none was found.
    """

    value: float
    interval: tuple[float, float]
    warnings: list[Doubt]


class Estimand(NamedTuple):
    """What a value is the value of."""

    target: BoundPolicy
    gamma: float
    observation_space: spaces.Space
    behavior: BoundPolicy | None = None  # None: the target acts, and a log brings its own probabilities


class Evidence(NamedTuple):
    """
    What a model knows of the data that it learnt from.

    :param rows: Raw transitions, which serve any weights, target and discount.
    :param summary: What release 0.1.0 saved in their place, which serves only its own weights and ``summarised``.
    """

    rows: Transitions | None = None
    summary: dict[str, Any] | None = None
    summarised: Estimand | None = None

    def to_save(self, estimand: Callable[[], Estimand]) -> dict[str, Any] | None:
        if self.rows is not None:
            rows = thinned(self.rows, MOST_ROWS, SAVED_BYTES)
            columns = columns_of(rows) | {"autoreset": rows.autoreset, "infos": None}
            if provenance_of(rows).layout is not None:  # Its labels are not saved, so codes would lose their meaning.
                columns["actions"] = actions_in(rows, estimand().target.space)
            return {"rows": columns}
        return self.summary if self.summary and estimand() == self.summarised else None

    @classmethod
    def from_save(cls, saved: dict[str, Any] | None, changed: Collection[str]) -> Self:
        """:param changed: The arguments that ``load`` was given."""
        if saved and "rows" in saved:
            return cls(from_columns(saved["rows"]))
        return cls(summary=None if {"gamma", "target_policy", "behavior_policy"} & set(changed) else saved)

    def estimate(
        self,
        estimand: Estimand,
        weights: np.ndarray,
        starts: Batch,
        values_of: Callable[[Batch], np.ndarray],
        gradient: Callable[[], np.ndarray],
    ) -> Estimate:
        """
        :param values_of: The network's values of raw observations, which ``starts`` are too.
        :param gradient: That of their mean over the starts, which only a summary needs.
        """
        if self.rows is not None and len(self.rows.rewards) >= LEAST_ROWS:
            return _from_rows(self.rows, estimand, starts, values_of)
        if self.summary and estimand == self.summarised and np.array_equal(self.summary["weights"], weights):
            encoded = Encoder(estimand.observation_space)(starts)
            return _from_summary(self.summary, values_of(starts), gradient(), encoded)
        reason = "the model holds no data for this target, discount and weights. Call learn or learn_from."
        return _without_interval(values_of(starts), reason)


def _without_interval(values: np.ndarray, reason: str) -> Estimate:
    return Estimate(float(values.mean()), (-np.inf, np.inf), [Doubt(f"There is no interval: {reason}", "no_interval")])


def _from_rows(
    log: Transitions, estimand: Estimand, starts: Batch, values_of: Callable[[Batch], np.ndarray]
) -> Estimate:
    from sb3_tdac.evaluation.intervals.from_starts import assess_from_starts  # scikit-learn is slow to import.

    (target, gamma, space, _), values = estimand, values_of(starts)
    n_actions = int(target.space.n) if isinstance(target.space, spaces.Discrete) else 1
    if n_actions > MOST_ACTIONS:
        reason = (
            f"there are {n_actions:,} actions, and the limit is {MOST_ACTIONS:,}. Describe them by numbers in a Box."
        )
        return _without_interval(values, reason)
    if gamma == 1 and not log.terminations.any():
        return _without_interval(values, "gamma is 1 and no episode terminates, so returns are endless. Lower gamma.")
    most_rows = min(MOST_ROWS, MOST_CHANCES // n_actions, MOST_BYTES // 2 // spaces.flatdim(space))
    rows = ArrangedRows(thinned(log, most_rows, 4 * MOST_BYTES), space, target.space)
    steps = rows.history.steps
    if steps.masks is not None and masks_matter(target, steps.observations, steps.masks):
        reason = "the target depends on action masks, and those of the starts are not known. Use evaluate_policies."
        return _without_interval(values, reason)
    found, value = assess_from_starts(rows, target, gamma, starts, values_of), float(values.mean())
    (low, high), logged = found.interval(), Encoder(space)(rows.observations)
    warnings = _outside(Encoder(space)(starts), logged.min(axis=0), logged.max(axis=0)) + found.warnings
    if not low <= value <= high and abs(value - found.value) > TOLERANCE * max(abs(found.value), abs(values).mean()):
        text = (
            f"Training has not converged, or the network cannot represent the values: it gives {value:.4g}, but the "
            f"data give {low:.4g} to {high:.4g}. Train longer, or use evaluate_policies, which needs no training."
        )
        warnings.append(Doubt(text, "not_converged"))
    return Estimate(value, (min(low, value), max(high, value)), warnings)


def _outside(starts: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> list[Doubt]:
    margin = 0.1 * (highest - lowest)
    share = ((starts < lowest - margin) | (starts > highest + margin)).any(axis=1).mean()
    warning = f"{share:.0%} of the start observations lie outside the data. Log episodes that start there."
    return [Doubt(warning, "beyond_log")] if share > MOST_OUTSIDE else []


def _from_summary(summary: dict[str, Any], values: np.ndarray, psi: np.ndarray, starts: np.ndarray) -> Estimate:
    """The summary describes the TD fixed point of the network, linearised in the weights whose gradient is ``psi``."""
    value, shift, n_starts = float(values.mean()), float(psi @ summary["shift"]), len(values)
    data_error = 1.96 * np.sqrt(max(psi @ summary["covariance"] @ psi, 0))
    start_error = scipy.special.stdtrit(n_starts - 1, 0.975) * values.std(ddof=1) / n_starts**0.5 if n_starts > 1 else 0
    error = float(np.hypot(data_error, start_error)) + abs(shift)
    effective_rows = (psi @ summary["mean_weight"]) ** 2 / max(psi @ summary["mean_square_weight"] @ psi, 1e-300)
    tolerance = TOLERANCE * max(abs(value), summary["value_size"])
    doubts = {
        ("unsupported", "the target's action is rare or absent in the data"): summary["unsupported"] > 0.1,
        ("few_rows", f"the effective sample size is only {effective_rows:.0f} transitions"): effective_rows < 200,
        ("not_converged", "training has not converged"): abs(shift) > max(data_error, tolerance),
    }
    found = [pair for pair, holds in doubts.items() if holds]
    warnings = [Doubt(f"By the saved summary, {text}. Call learn_from for more.", kind) for kind, text in found]
    warnings += _outside(starts, summary["lowest"], summary["highest"])
    return Estimate(value, (value - error, value + error), warnings)
