"""Turns transitions into the numbers that an update needs, and checks that they can tell the target's value."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.record import CONTINUED, TRUNCATED, Steps
from sb3_tdac.core.spaces import Batch, bounds, map_batch, take
from sb3_tdac.policies.distributions import Distribution
from sb3_tdac.policies.policy import BoundPolicy, as_rows
from sb3_tdac.policies.state_table import StateTable
from sb3_tdac.tdc.policies import ValuePolicy


class Rows(NamedTuple):
    """
    :param steps: Raw transitions, as the fixed policies take them.
    :param seen: Their observations after ``VecNormalize``, if there is one, as the network takes them.
    :param behavior_log_probs: A log's own. A behaviour policy takes their place.
    """

    steps: Steps
    seen: Batch
    next_seen: Batch
    behavior_log_probs: np.ndarray | None = None


class Block(NamedTuple):
    """
    Arrays in C order, with one row for each update. ``ValuePolicy.action_inputs`` explains ``extras`` and ``heads``.

    :param spans: How much of the level a step's reward holds: see ``centering.py``.
    :param carries: The factor by which the stream's traces go on into this step.
    :param decays: Lambda, or 0 if they will not go on into the next.
    """

    observations: np.ndarray
    extras: np.ndarray
    heads: np.ndarray
    next_observations: np.ndarray
    next_extras: np.ndarray
    next_heads: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    ratios: np.ndarray
    spans: np.ndarray
    carries: np.ndarray
    decays: np.ndarray
    streams: np.ndarray


class Estimand(NamedTuple):
    """
    What a value is the value of.

    :param behavior: ``None`` if the target acts, and a log brings its own probabilities.
    :param gamma: 1 under ``per_step``.
    """

    target: BoundPolicy
    behavior: BoundPolicy | None
    gamma: float
    per_step: bool
    trace_decay: float


def restarted(steps: Steps, restarts: Batch) -> Steps:
    """The steps as reward per step counts them: a termination leads to the next episode's first observation."""
    ends = steps.terminations
    following = where_rows(ends, restarts, steps.next_observations)
    return steps._replace(next_observations=following, endings=np.where(ends, TRUNCATED, steps.endings))


def where_rows(flags: np.ndarray, chosen: Batch, others: Batch) -> Batch:
    return map_batch(lambda one, other: np.where(flags, one.T, other.T).T, chosen, others)


class Recipe(NamedTuple):
    """:param generator: Draws the target's next action, where action values cannot average over it."""

    policy: ValuePolicy
    estimand: Estimand
    generator: np.random.Generator

    def block(self, rows: Rows) -> Block:
        policy, steps, estimand = self.policy, rows.steps, self.estimand
        inputs = next_inputs = policy.action_inputs(steps.actions)
        ratios = ones = np.ones(len(steps.rewards))
        if policy.action_values:
            next_inputs = self._next_inputs(steps)
        else:
            ratios = self._ratios(rows)
        discounts = np.where(steps.terminations, 0.0, estimand.gamma)
        spans = ones if estimand.per_step else 1 - discounts
        carries = decays = np.zeros(len(ones))
        if estimand.trace_decay:
            trace_ratios = self._trace_ratios(rows) if policy.action_values else ratios
            carries = np.where(steps.starts, 0.0, estimand.gamma * estimand.trace_decay * trace_ratios)
            decays = np.where(steps.endings == CONTINUED, estimand.trace_decay, 0.0)
        columns = (
            *(policy.encoder(rows.seen), *inputs, policy.encoder(rows.next_seen), *next_inputs),
            *(steps.rewards, discounts, ratios, spans, carries, decays),
        )
        numbers = [np.ascontiguousarray(column, np.float64) for column in columns]
        return Block._make([*numbers, np.array(steps.streams, np.int64)])

    def draw(self, n_rows: int) -> np.ndarray:
        """All that :meth:`block` takes from the generator for this many rows."""
        needs_draws = self.policy.action_values and not self.policy.has_heads
        return self.estimand.target.uniform(n_rows, self.generator) if needs_draws else np.zeros((n_rows, 0))

    def _next_inputs(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        target = self.estimand.target
        if steps.masks is not None and masks_matter(target, steps.observations, steps.masks):
            raise ValueError(
                "The target policy depends on the environment's action masks, but action values need its actions in "
                "states whose masks are not known. Use action_values=False, or a target that avoids the forbidden "
                "actions by itself."
            )
        # A terminal observation may be one that the policy cannot read, and its value is not used.
        distribution = target(where_rows(steps.terminations, steps.observations, steps.next_observations))
        return target_inputs(self.policy, target, distribution, lambda: self.draw(len(steps.rewards)))

    def _trace_ratios(self, rows: Rows) -> np.ndarray:
        try:
            return self._ratios(rows)
        except ValueError as error:
            raise ValueError(
                "A trace of action values follows the target's actions by importance ratios, which this data does not "
                f"give. Use trace_decay=0. The cause: {str(error).partition('. ')[0]}."
            ) from error

    def _ratios(self, rows: Rows) -> np.ndarray:
        target, behavior = self.estimand.target, self.estimand.behavior
        steps = rows.steps
        logged = None if behavior else rows.behavior_log_probs
        if logged is None and behavior in (None, target):
            return np.ones(len(steps.rewards))
        actions = as_rows(steps.actions)
        distribution = target(steps.observations, steps.masks)
        check_density(distribution, "target")
        if logged is None:
            assert behavior is not None
            behavior_distribution = behavior(steps.observations, steps.masks)
            check_support(distribution, behavior_distribution, target, steps.observations)
            logged = behavior_distribution.log_prob(actions)
            if (impossible := logged == -np.inf).any():
                row = impossible.argmax()
                raise ValueError(
                    f"The action {steps.actions[row]} was taken in {name_state(target, steps.observations, row)}, "
                    "where behavior_policy never takes it, so that is not the policy behind this data. Pass the one "
                    "that was."
                )
        return np.exp(distribution.log_prob(actions) - logged)


def target_inputs(
    policy: ValuePolicy, target: BoundPolicy, distribution: Distribution, uniform: Callable[[], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The extras and heads of the target's action: averaged over Discrete actions, else sampled."""
    if policy.has_heads:
        table = np.ascontiguousarray(distribution.table())
        return np.zeros((len(table), 0)), table
    return policy.action_inputs(target.as_actions(distribution.sample(uniform())))


def check_density(distribution: Distribution, role: str) -> None:
    if not distribution.has_density:
        raise ValueError(
            f"The {role} policy is deterministic or has a gate, and its actions are continuous, so it has no density "
            "and importance ratios do not exist. Use action_values=True, which needs none."
        )


def check_support(
    target_distribution: Distribution, behavior_distribution: Distribution, target: BoundPolicy, observations: Batch
) -> None:
    """Refuse a target that takes actions which the behaviour policy never does."""
    check_density(target_distribution, "target")
    check_density(behavior_distribution, "behavior")
    if isinstance(target.space, spaces.Discrete):
        wanted = target_distribution.table()
        missing = (wanted > 1e-12) & (behavior_distribution.table() == 0)
        for row, column in np.argwhere(missing) if missing.any() else ():
            raise ValueError(
                f"The target policy takes action {column + target.space.start} in "
                f"{name_state(target, observations, row)} with probability {wanted[row, column]:.3g}, but the "
                "behavior policy never does, so its value cannot be learned from this data. Give that action a "
                "positive probability, for example with FixedPolicy(..., epsilon=0.1)."
            )
        return
    # Other spaces cannot be listed, so try the target's usual action and its extremes.
    usual = target_distribution.mode()
    for share in (0.02, 0.5, 0.98):
        actions = target_distribution.sample(np.full((len(usual), usual.shape[1] + 1), share))
        missing = behavior_distribution.log_prob(actions) == -np.inf
        if isinstance(target.space, spaces.Box):
            on_bound = (actions == np.array(bounds(target.space))[:, None]).any(axis=(0, 2))
            missing |= on_bound & (not behavior_distribution.reaches_bounds) & target_distribution.reaches_bounds
        for row in np.flatnonzero(missing):
            raise ValueError(
                f"The target policy takes action {actions[row]} in {name_state(target, observations, row)}, but the "
                "behavior policy never does (clipping puts probability on a bound itself), so ratios cannot correct "
                "for it. Use action_values=True, or a behavior policy that takes such actions."
            )


def name_state(policy: BoundPolicy, observations: Batch, row: int | np.integer) -> str:
    if isinstance(policy.source, StateTable):
        return f"state {policy.source.states(observations[row : row + 1])[0]}"
    return f"the state observed as {take(observations, row)}"


def masks_matter(policy: BoundPolicy, observations: Batch, masks: np.ndarray) -> bool:
    """Whether the policy would act otherwise without these masks."""
    masked = policy(observations, masks)
    try:
        free = policy(observations)
    except ValueError:  # It cannot act without them.
        return True
    return not np.allclose(masked.log_prob(masked.mode()), free.log_prob(masked.mode()), atol=1e-6)
