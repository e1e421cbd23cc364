"""
A network's value of a policy, with an interval and warnings.

The interval does not trust the network. It comes from a fit of its own to the rows that the network learnt from, and
is then stretched to hold the network's value. So it is as right for a network that failed as for one that converged.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.spaces import Batch, batch_size, take
from sb3_tdac.evaluation.intervals.sample import LEAST_ROWS, ArrangedRows
from sb3_tdac.logs.columns import MOST_ACTIONS
from sb3_tdac.logs.history import actions_in, thinned
from sb3_tdac.logs.transitions import Transitions, columns_of
from sb3_tdac.policies.distributions import Point
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.tdc.block import Estimand, masks_matter, target_inputs
from sb3_tdac.tdc.policies import ValuePolicy

MOST_ROWS = 200_000  # that an interval rests on
MOST_BYTES = 2**25
MOST_CHANCES = 2**26  # rows times Discrete actions
SAVED_BYTES = 2**23
MOST_OUTSIDE = 0.1  # of the starts
TOLERANCE = 0.03  # of the value's size
ACTION_DRAWS = 64  # that stand for a stochastic target's action, where the actions cannot be listed


class Values(NamedTuple):
    """
    Values are in the environment's units, and observations are as the network sees them.

    :param as_raw: Turns those into the observations that the target takes.
    :param block_rows: The most states to work on at once.
    """

    policy: ValuePolicy
    target: BoundPolicy
    as_raw: Callable[[Batch], Batch]
    block_rows: int

    def of_states(self, observations: Batch) -> np.ndarray:
        blocks = self._state_inputs(observations)
        return np.concatenate([np.mean([self.policy.values_of(*draw) for draw in draws], axis=0) for draws in blocks])

    def of_actions(self, observations: Batch, actions: np.ndarray) -> np.ndarray:
        return self.policy.values_of(self.policy.encoder(observations), *self.policy.action_inputs(actions))

    def _state_inputs(self, observations: Batch) -> Iterator[list[tuple[np.ndarray, ...]]]:
        """For each block of observations, the sets of network inputs whose mean value is V(s)."""
        policy, target = self.policy, self.target
        for first in range(0, batch_size(observations), self.block_rows):
            block = take(observations, slice(first, first + self.block_rows))
            encoded = policy.encoder(block)
            if not policy.action_values:
                yield [(encoded, *policy.action_inputs(encoded))]
                continue
            distribution = target(self.as_raw(block))
            n_draws = 1 if policy.has_heads or isinstance(distribution, Point) else ACTION_DRAWS
            # Fixed, evenly spread draws make the result repeatable and leave the model's generators alone.
            ranks = target.uniform(n_draws, np.random.default_rng(0)).argsort(axis=0)
            draws = [np.tile((rank + 0.5) / n_draws, (len(encoded), 1)) for rank in ranks]
            yield [(encoded, *target_inputs(policy, target, distribution, draw.copy)) for draw in draws]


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


def columns_to_save(log: Transitions, action_space: spaces.Space) -> dict[str, Any]:
    rows = thinned(log, MOST_ROWS, SAVED_BYTES)
    # A table's labels are not saved, so its codes would lose their meaning.
    return columns_of(rows) | {"autoreset": rows.autoreset, "infos": None, "actions": actions_in(rows, action_space)}


def _without_interval(values: np.ndarray, reason: str) -> Estimate:
    return Estimate(float(values.mean()), (-np.inf, np.inf), [Doubt(f"There is no interval: {reason}", "no_interval")])


def estimate(
    log: Transitions | None,
    estimand: Estimand,
    space: spaces.Space,
    starts: Batch,
    values_of: Callable[[Batch], np.ndarray],
) -> Estimate:
    """:param values_of: The network's values of raw observations, which ``starts`` are too."""
    from sb3_tdac.evaluation.intervals.assess import assess_from_starts  # scikit-learn is slow to import.

    target, gamma = estimand.target, estimand.gamma
    values = values_of(starts)
    if log is None or len(log) < LEAST_ROWS:
        reason = (
            "the model holds too few rows, and a loaded one has none. Give it the log with learn_from(log, 0), which "
            "leaves the weights as they are."
        )
        return _without_interval(values, reason)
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
