"""Checks that the data can tell the target's value: the behaviour policy must take the target's actions."""

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.actions.laws import Law
from sb3_tdac.core.errors import warn
from sb3_tdac.core.spaces import Batch, bounds, take
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.policies.state_table import StateTable

LEAST_RATIOS = 200


def check_density(law: Law, role: str) -> None:
    if not law.has_density:
        raise ValueError(
            f"The {role} policy is deterministic or has a gate, and its actions are continuous, so it has no density "
            "and importance ratios do not exist. Use action_values=True, which needs none."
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
                f"{name_state(target, observations, row)} with probability {wanted[row, column]:.3g}, but the "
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


def warn_of_mean_ratio(count: float, total: float, total_sq: float, n_rows: int) -> None:
    """Ratios have mean 1 if the logger's probabilities are right, and it takes every action that the target does."""
    if min(count, n_rows) < LEAST_RATIOS:
        return
    mean = total / count
    error = (max(total_sq / count - mean * mean, 0) * (1 / count + 1 / n_rows)) ** 0.5
    if abs(mean - 1) > 0.05 + 4 * error:
        warn(
            f"The importance ratios have mean {mean:.3g} and not 1, so the values are biased. Either the target takes "
            "actions that the log lacks, such as masked ones, or the behaviour's probabilities are wrong. Keep the "
            "target to the actions that the logger could take, and check behavior_log_probs or behavior_policy.",
            "coverage",
        )
