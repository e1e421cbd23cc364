"""The target and behaviour policies as a model keeps them: copied when they are given, and never changed."""

from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_tdac.core.spaces import channels_first, check_spaces
from sb3_tdac.logs.columns import action_space_of, observation_space_of
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.policy import TABLES, BoundPolicy, FixedPolicy, as_fixed, own_spaces
from sb3_tdac.sb3.migrations import FunctionOfBatch

_SAME = "target_policy"  # what a file holds for a behaviour policy that is the target


class Given(NamedTuple):
    """:param shown: What the model's attribute returns. A table is a read-only copy, so no edit of it is lost."""

    shown: Any = None
    fixed: FixedPolicy | None = None

    @classmethod
    def of(cls, policy: Any, other: Self | None = None) -> Self:
        """:param other: Is returned if it is the same policy, which a model that may have learnt since is not."""
        if other is not None and policy is other.shown and not isinstance(policy, BaseAlgorithm):
            return other
        if isinstance(policy, FunctionOfBatch):
            policy = FixedPolicy(policy.function)
        if policy is None or isinstance(policy, FixedPolicy):
            return cls(policy, policy)
        fixed = as_fixed(policy)
        if isinstance(policy, TABLES):
            policy = np.array(np.asarray(policy), np.float64)
            policy.flags.writeable = False
        return cls(policy, fixed)

    @property
    def saved(self) -> Any:
        """A model is saved as its frozen copy, and never with its environment."""
        return self.fixed if isinstance(self.shown, BaseAlgorithm) else self.shown


class PolicyPair(NamedTuple):
    target: Given = Given()
    behavior: Given = Given()

    @classmethod
    def of(cls, target: Any, behavior: Any) -> Self:
        """From the constructor's arguments, or from a file's."""
        first = Given.of(target)
        return cls(first, first if behavior is target or is_saved_as_target(behavior) else Given.of(behavior))

    def saved(self) -> dict[str, Any]:
        is_same = self.behavior is self.target and self.target.fixed
        return {"target_policy": self.target.saved, "behavior_policy": _SAME if is_same else self.behavior.saved}

    def bind(self, *context: Any) -> tuple[BoundPolicy, BoundPolicy | None]:
        """
        The target, which is by default the behaviour, and the behaviour if one was given.

        :param context: The other arguments of ``BoundPolicy``.
        """
        target, behavior = self.target.fixed, self.behavior.fixed
        bound = BoundPolicy(target or behavior, *context)
        if behavior is None:
            return bound, None
        return bound, bound if target in (None, behavior) else BoundPolicy(behavior, *context)

    def spaces_of(self, log: Transitions) -> tuple[spaces.Space, spaces.Space]:
        """The log's own observation and action spaces, else those that the policies imply, else what the data show."""
        observed, acted = self._implied_spaces(isinstance(log.observations, np.ndarray) and log.observations.ndim == 1)
        observation_space = log.observation_space or observed or observation_space_of(log.observations)
        action_space = log.action_space or acted or action_space_of(log.actions)
        check_spaces(observation_space, action_space)
        return channels_first(observation_space), action_space

    def _implied_spaces(self, has_numbered_states: bool) -> tuple[spaces.Space | None, spaces.Space | None]:
        """By a trained model or a table."""
        sources = [given.fixed._source for given in self if given.fixed]
        tables = [source for source in sources if isinstance(source, np.ndarray) and source.ndim == 2]
        if tables and has_numbered_states:
            return spaces.Discrete(tables[0].shape[0]), spaces.Discrete(tables[0].shape[1])
        known = [own_spaces(given.fixed) for given in self if given.fixed]
        return next((pair for pair in known if pair[0] is not None), (None, None))


def is_saved_as_target(behavior: Any) -> bool:
    return isinstance(behavior, str) and behavior == _SAME
