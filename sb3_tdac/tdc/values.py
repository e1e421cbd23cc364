"""
Reading what a model has learnt: its values, and how far to trust them.

An interval does not trust the network. It comes from a fit of its own to the rows that the network learnt from, and is
then stretched to hold the network's value. So it is as right for a network that failed as for one that converged.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, as_batch, batch_size, take
from sb3_tdac.evaluation.intervals.sample import LEAST_ROWS, ArrangedRows
from sb3_tdac.logs.columns import MOST_ACTIONS, check_column
from sb3_tdac.logs.history import actions_in, thinned
from sb3_tdac.logs.transitions import Transitions, columns_of
from sb3_tdac.policies.distributions import Point
from sb3_tdac.tdc.block import Block, Estimand, Recipe, masks_matter, target_inputs
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.reference import Rule
from sb3_tdac.tdc.sources import View, block_rows

MOST_ROWS = 200_000  # that an interval rests on
MOST_BYTES = 2**25
MOST_CHANCES = 2**26  # rows times Discrete actions
SAVED_BYTES = 2**23
MOST_OUTSIDE = 0.1  # of the starts
TOLERANCE = 0.03  # of the value's size
ACTION_DRAWS = 64  # that stand for a stochastic target's action, where the actions cannot be listed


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


def checked(name: str, values: Batch, space: spaces.Space) -> Batch:
    return check_column(name, as_batch(values, space, name), space)


def columns_to_save(log: Transitions, action_space: spaces.Space) -> dict[str, Any]:
    rows = thinned(log, MOST_ROWS, SAVED_BYTES)
    # A table's labels are not saved, so its codes would lose their meaning.
    return columns_of(rows) | {"autoreset": rows.autoreset, "infos": None, "actions": actions_in(rows, action_space)}


class Values(NamedTuple):
    """Values are in the environment's units, and observations are as the network sees them."""

    policy: ValuePolicy
    estimand: Estimand
    view: View

    def of_states(self, observations: Batch) -> np.ndarray:
        size = block_rows(self.policy)
        firsts = range(0, batch_size(observations), size)
        return np.concatenate([self._of_block(take(observations, slice(first, first + size))) for first in firsts])

    def _of_block(self, observations: Batch) -> np.ndarray:
        policy, target = self.policy, self.estimand.target
        encoded = policy.encoder(observations)
        if not policy.action_values:
            return policy.values_of(encoded, *policy.action_inputs(encoded))
        distribution = target(self.view.as_raw(observations))
        n_draws = 1 if policy.has_heads or isinstance(distribution, Point) else ACTION_DRAWS
        # Fixed, evenly spread draws make the result repeatable and leave the model's generators alone.
        ranks = target.uniform(n_draws, np.random.default_rng(0)).argsort(axis=0)
        total = np.zeros(len(encoded))
        for rank in ranks:
            draw = np.tile((rank + 0.5) / n_draws, (len(encoded), 1))
            total += policy.values_of(encoded, *target_inputs(policy, target, distribution, draw.copy))
        return total / n_draws

    def of_actions(self, observations: Batch, actions: np.ndarray) -> np.ndarray:
        policy = self.policy
        if not policy.action_values:
            raise ValueError("This model learns state values, so it takes no actions. Use action_values=True.")
        actions = checked("actions", actions, policy.action_space)
        if len(actions) != batch_size(observations):
            raise ValueError(f"There are {batch_size(observations)} observations but {len(actions)} actions.")
        return policy.values_of(policy.encoder(observations), *policy.action_inputs(actions))

    def doubts(self, steps: Steps, logged: np.ndarray | None, average_reward: float, n_updates: int) -> dict[str, str]:
        """See :func:`doubts_of`. ``logged`` is a log's own probabilities of these raw steps."""
        estimand = self.estimand._replace(trace_decay=0.0)
        block = Recipe(self.policy, estimand, np.random.default_rng(0)).block(self.view.rows(steps, logged))
        values = self.policy.values_of(*block[:3]), self.policy.values_of(*block[3:6])
        return doubts_of(block, *values, average_reward if estimand.per_step else None, n_updates)

    def estimate(self, log: Transitions | None, starts: Batch) -> Estimate:
        """:param starts: As the network sees them."""
        from sb3_tdac.evaluation.intervals.assess import assess_from_starts  # scikit-learn is slow to import.

        target, space = self.estimand.target, self.policy.observation_space
        values = self.of_states(starts)
        value = float(values.mean())
        try:
            rows = self._arranged(log, space)
        except _NoInterval as reason:
            return Estimate(value, (-np.inf, np.inf), [Doubt(f"There is no interval: {reason}", "no_interval")])
        starts = self.view.as_raw(starts)
        found = assess_from_starts(
            rows, target, self.estimand.gamma, starts, lambda raw: self.of_states(self.view.as_seen(raw))
        )
        low, high = found.interval()
        warnings = _outside(self.policy.encoder(starts), self.policy.encoder(rows.observations)) + found.warnings
        size = max(abs(found.value), abs(values).mean())
        if not low <= value <= high and abs(value - found.value) > TOLERANCE * size:
            text = (
                f"Training has not converged, or the network cannot represent the values: it gives {value:.4g}, but "
                f"the data give {low:.4g} to {high:.4g}. Train longer, or use evaluate_policies, which needs no "
                "training."
            )
            warnings.append(Doubt(text, "not_converged"))
        return Estimate(value, (min(low, value), max(high, value)), warnings)

    def _arranged(self, log: Transitions | None, space: spaces.Space) -> ArrangedRows:
        """The rows that an interval can rest on."""
        target = self.estimand.target
        if log is None or len(log) < LEAST_ROWS:
            raise _NoInterval(
                "the model holds too few rows, and a loaded one has none. Give it the log with learn_from(log, 0), "
                "which leaves the weights as they are."
            )
        n_actions = int(target.space.n) if isinstance(target.space, spaces.Discrete) else 1
        if n_actions > MOST_ACTIONS:
            raise _NoInterval(
                f"there are {n_actions:,} actions, and the limit is {MOST_ACTIONS:,}. Describe them by numbers in a "
                "Box."
            )
        if self.estimand.gamma == 1 and not log.terminations.any():
            raise _NoInterval("gamma is 1 and no episode terminates, so returns are endless. Lower gamma.")
        most_rows = min(MOST_ROWS, MOST_CHANCES // n_actions, MOST_BYTES // 2 // spaces.flatdim(space))
        rows = ArrangedRows(thinned(log, most_rows, 4 * MOST_BYTES), space, target.space)
        steps = rows.history.steps
        if steps.masks is not None and masks_matter(target, steps.observations, steps.masks):
            raise _NoInterval(
                "the target depends on action masks, and those of the starts are not known. Use evaluate_policies."
            )
        return rows


class _NoInterval(Exception):
    """Its text is the reason."""


def _outside(starts: np.ndarray, logged: np.ndarray) -> list[Doubt]:
    margin = 0.1 * np.ptp(logged, axis=0)
    share = ((starts < logged.min(axis=0) - margin) | (starts > logged.max(axis=0) + margin)).any(axis=1).mean()
    warning = f"{share:.0%} of the start observations lie outside the data. Log episodes that start there."
    return [Doubt(warning, "beyond_log")] if share > MOST_OUTSIDE else []


VALUES, AVERAGE_REWARD = "values", "reward per step"
N_KNOTS = 32
LEAST_UPDATES = 1000  # Fewer give no standard error to rely on.
CONVERGED = 0.05  # the largest error, as a share of a quantity's size
LARGEST_DISCOUNT = 1 - 1e-9  # Endless returns then have a huge error, where they would have none that is defined.


def doubts_of(
    block: Block, values: np.ndarray, next_values: np.ndarray, average_reward: float | None, n_updates: int
) -> dict[str, str]:
    """
    For each quantity that has not converged, the evidence.

    What a short run lacks is mostly a constant, a scale or a bend of the values that it has. So their error is fitted
    as a piecewise linear function of themselves, by least-squares TD (Bradtke and Barto, 1996) on the TD errors.

    :param average_reward: Given under ``per="step"``.
    """
    if n_updates < LEAST_UPDATES:
        reason = f"After only {n_updates:,} updates the values have most likely not converged. Learn for longer."
        return dict.fromkeys((VALUES, AVERAGE_REWARD), reason)
    td_errors = block.rewards - (average_reward or 0) + block.discounts * next_values - values
    knots = np.unique(np.quantile(values, np.linspace(0, 1, N_KNOTS), method="nearest"))
    features = _hats(values, knots)
    changes = features - np.minimum(block.discounts, LARGEST_DISCOUNT)[:, None] * _hats(next_values, knots)
    # For each quantity: a map from the fit's weights to its errors, and its size.
    readings = {VALUES: (features, _root_mean_square(values))}
    if average_reward is not None:
        changes += 1  # Differential values have no constant, so the weights' sum stands for the reward's error.
        reward_size = _root_mean_square(block.rewards)
        readings = {
            VALUES: (features - features.mean(axis=0), values.std() + reward_size),
            AVERAGE_REWARD: (np.ones((1, len(knots))), reward_size),
        }
    weighted = features.T * block.ratios
    influence = np.linalg.pinv(weighted @ changes) @ weighted
    fit = influence @ td_errors
    noise = influence * (td_errors - changes @ fit)
    doubts = {}
    for name, (reading, size) in readings.items():
        standard_error = np.sqrt(np.sum(reading @ (noise @ noise.T) * reading) / len(reading))
        bias = _root_mean_square(reading @ fit) - 2 * standard_error
        error = max(bias, 2 * standard_error * np.sqrt(len(values) / n_updates))
        if not error <= CONVERGED * size:
            doubts[name] = (
                f"After {n_updates:,} updates the model has not converged, or its network cannot represent the values: "
                f"the TD errors show that its {name} may be off by {error:.3g}, at a size of {size:.3g}. Learn for "
                "longer, best in one call, or with a trace_decay."
            )
    return doubts


def _hats(points: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The weights by which linear interpolation mixes the knots."""
    return np.column_stack([np.interp(points, knots, heights) for heights in np.eye(len(knots))])


def _root_mean_square(numbers: np.ndarray) -> float:
    return np.sqrt(np.mean(numbers**2))


class Snapshot(NamedTuple):
    """
    :param policy: The model's own, as is ``aux``: copy them before any change.
    :param rule_name: ``None`` for a user's own rule.
    :param spare_rule: Gives the rule with a copy of its present memory, so that calling it leaves the run alone.
    :param log: What it is learning from, if that is no environment.
    :param means: Those of ``centering.py``, which count if the model ``has_level``.
    """

    policy: ValuePolicy
    aux: nn.Module
    estimand: Estimand
    rule_name: str | None
    spare_rule: Callable[[], Rule]
    has_learnt: bool
    log: Transitions | None
    has_level: bool
    means: np.ndarray


def spare_copy(model: Any, shared: Collection[str]) -> Any:
    """A copy with its own attributes, and its own copies of its class's containers, except for the ``shared`` ones."""
    spare, kinds = copy.copy(model), (dict, list, set, deque, np.ndarray, Tensor)
    inherited = {name: value for kind in reversed(type(model).__mro__) for name, value in vars(kind).items()}
    own = {name: value for name, value in inherited.items() if isinstance(value, kinds) and name[:2] != "__"}
    memo = {id(model): spare} | {id(value): value for name, value in vars(model).items() if name in shared}
    for name, value in (own | vars(spare)).items():
        with suppress(TypeError, RuntimeError):  # An open file, say, cannot be copied.
            vars(spare)[name] = copy.deepcopy(value, memo)
    return spare
