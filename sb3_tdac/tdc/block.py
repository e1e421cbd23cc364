"""Turns transitions into the numbers that an update needs, asking the policies about many rows at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.actions.laws import Law
from sb3_tdac.core.spaces import Batch, bounds, map_batch, take
from sb3_tdac.fixed.policy import BoundPolicy, as_rows
from sb3_tdac.fixed.state_table import StateTable
from sb3_tdac.tdc.policies import ValuePolicy


class Rows(NamedTuple):
    """Raw transitions. ``seen`` and ``next_seen`` are the observations after ``VecNormalize``, if there is one."""

    observations: Batch
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Batch
    terminations: np.ndarray
    seen: Batch
    next_seen: Batch
    behavior_log_probs: np.ndarray | None = None


class Block(NamedTuple):
    """Float64 arrays with one row for each update. :class:`ValuePolicy` explains ``extras`` and ``heads``."""

    observations: np.ndarray
    extras: np.ndarray
    heads: np.ndarray
    next_observations: np.ndarray
    next_extras: np.ndarray
    next_heads: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    ratios: np.ndarray


def make_block(
    rows: Rows,
    policy: ValuePolicy,
    target: BoundPolicy,
    behavior: BoundPolicy | None,
    gamma: float,
    generator: np.random.Generator,
) -> Block:
    """:param behavior: ``None`` to use the logged probabilities."""
    extras, heads = next_extras, next_heads = policy._extras_and_heads(rows.actions)
    if policy.action_values:
        # A terminal observation may be one that the policy cannot read, and its value is not used.
        def live(following: np.ndarray, current: np.ndarray) -> np.ndarray:
            return np.where(rows.terminations.reshape(-1, *[1] * (current.ndim - 1)), current, following)

        law = target(map_batch(live, rows.next_observations, rows.observations))
        next_extras, next_heads = target_inputs(policy, target, law, lambda: target.uniform(len(heads), generator))
    ratios = np.ones(len(heads)) if policy.action_values or behavior is target else _ratios(rows, target, behavior)
    current, following = policy.encoder(rows.seen), policy.encoder(rows.next_seen)
    rewards, discounts = rows.rewards.astype(np.float64), np.where(rows.terminations, 0.0, gamma)
    return Block(current, extras, heads, following, next_extras, next_heads, rewards, discounts, ratios)


def target_inputs(
    policy: ValuePolicy, target: BoundPolicy, law: Law, uniform: Callable[[], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The extras and heads of the target's action: averaged over Discrete actions, else sampled."""
    if policy._has_heads:
        table = np.ascontiguousarray(law.table())
        return np.zeros((len(table), 0)), table
    return policy._extras_and_heads(target.as_actions(law.sample(uniform())))


def _ratios(rows: Rows, target: BoundPolicy, behavior: BoundPolicy | None) -> np.ndarray:
    actions, law = as_rows(rows.actions), target(rows.observations)
    check_density(law, "target")
    if behavior is None:
        logged = rows.behavior_log_probs
    else:
        behavior_law = behavior(rows.observations)
        check_support(law, behavior_law, target, rows.observations)
        logged = behavior_law.log_prob(actions)
        for row in np.flatnonzero(logged == -np.inf):
            raise ValueError(
                f"The action {rows.actions[row]} was taken in {_name_state(target, rows.observations, row)}, where "
                "behavior_policy never takes it, so that is not the policy behind this data. Pass the one that was."
            )
    assert logged is not None
    return np.exp(law.log_prob(actions) - logged)


def check_density(law: Law, role: str) -> None:
    if not law.has_density:
        raise ValueError(
            f"The {role} policy is deterministic and its actions are continuous, so it has no density and importance "
            "ratios do not exist. Use action_values=True, which needs none."
        )


def check_support(target_law: Law, behavior_law: Law, target: BoundPolicy, observations: Batch) -> None:
    """Refuse a target that takes actions which the behaviour policy never does."""
    check_density(target_law, "target")
    check_density(behavior_law, "behavior")
    if isinstance(target.space, spaces.Discrete):
        wanted = target_law.table()
        missing = (wanted > 1e-12) & (behavior_law.table() == 0)
        for row, column in np.argwhere(missing) if missing.any() else ():
            raise ValueError(
                f"The target policy takes action {column + target.space.start} in "
                f"{_name_state(target, observations, row)} with probability {wanted[row, column]:.3g}, but the "
                "behavior policy never does, so its value cannot be learned from this data. Give that action a "
                "positive probability, for example with FixedPolicy(..., epsilon=0.1)."
            )
        return
    # Other spaces cannot be listed, so try the target's usual action and its extremes.
    usual = target_law.mode()
    for share in (0.02, 0.5, 0.98):
        actions = target_law.sample(np.full((len(usual), usual.shape[1] + 1), share))
        missing = behavior_law.log_prob(actions) == -np.inf
        if isinstance(target.space, spaces.Box):
            on_bound = (actions == np.array(bounds(target.space))[:, None]).any(axis=(0, 2))
            missing |= on_bound & (not behavior_law.reaches_bounds) & target_law.reaches_bounds
        for row in np.flatnonzero(missing):
            raise ValueError(
                f"The target policy takes action {actions[row]} in {_name_state(target, observations, row)}, but the "
                "behavior policy never does (clipping puts probability on a bound itself), so ratios cannot correct "
                "for it. Use action_values=True, or a behavior policy that takes such actions."
            )


def _name_state(policy: BoundPolicy, observations: Batch, row: int | np.integer) -> str:
    if isinstance(policy.source, StateTable):
        return f"state {policy.source.states(observations[row : row + 1])[0]}"
    return f"the state observed as {take(observations, row)}"
