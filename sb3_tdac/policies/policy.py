"""Policies without a memory, and the distribution of their actions at any observations."""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac.core.errors import check_flag, check_range
from sb3_tdac.core.spaces import COMPOSITE, Batch, as_tensors, batch_size, choices
from sb3_tdac.policies.distributions import Distribution, Mixture, allowed_only, certain, split_masks, uniform_over
from sb3_tdac.policies.from_torch import as_distribution
from sb3_tdac.policies.frozen_model import FrozenModel, freeze
from sb3_tdac.policies.rules import UserRule
from sb3_tdac.policies.state_table import StateTable

TABLES = (np.ndarray, list, tuple, torch.Tensor)


class FixedPolicy:
    """
    A policy that no longer learns. A model is copied at once, so training it further changes nothing here.

    :param model: A trained model of this package, SB3 or sb3-contrib; an ``[n_states, n_actions]`` table; or a function
        from a batch of observations, as tensors, to a ``torch.distributions.Distribution`` or to a batch of actions.
    :param deterministic: Whether to take the action of ``predict(deterministic=True)``.
    :param epsilon: The probability of a uniformly random action instead.
    :param vec_normalize: The wrapper that a model was trained under. Its statistics are copied, never changed.
    """

    def __init__(
        self, model: Any, deterministic: bool = False, epsilon: float = 0.0, vec_normalize: VecNormalize | None = None
    ) -> None:
        self.deterministic = check_flag("deterministic", deterministic)
        self.epsilon = check_range("epsilon", epsilon, 0, 1)
        self._source: Any = model
        if isinstance(model, BaseAlgorithm):
            self._source = freeze(model, vec_normalize)
        elif vec_normalize is not None:
            raise ValueError("vec_normalize applies only to a trained model. Normalise inside your own function.")
        elif isinstance(model, TABLES):
            self._source = np.array(np.asarray(model), dtype=np.float64)
        elif model is not None:
            check_callable(model)


def check_callable(policy: Any) -> None:
    if isinstance(policy, BasePolicy | type) or not callable(policy):
        hint = " Load a saved model first." if isinstance(policy, str | os.PathLike) else ""
        raise TypeError(
            f"The policy is {policy!r:.80}, which chooses no actions. Pass a trained model (not its .policy), a table "
            f"of probabilities, or a function from one observation to one action.{hint}"
        )


class _OfOneObservation(NamedTuple):
    """Marks a function that the user gave bare."""

    function: Callable[..., Any]


def as_fixed(policy: Any) -> FixedPolicy:
    """A policy in any form. ``None`` is the uniform one, and a bare function takes one observation."""
    if isinstance(policy, FixedPolicy):
        return policy
    fixed = FixedPolicy(policy)
    if callable(policy):
        fixed._source = _OfOneObservation(policy)
    return fixed


def own_spaces(policy: FixedPolicy) -> tuple[Any, Any]:
    """The observation and action spaces of a trained model; ``None`` for any other policy."""
    source = policy._source
    known = source["arguments"] if isinstance(source, dict) else {}
    return known.get("observation_space"), known.get("action_space")


class BoundPolicy:
    """
    Whatever :func:`as_fixed` takes, together with the spaces that it acts in.

    :param states: The ``features`` and ``terminal`` flags of a finite MDP, by which a table finds its rows.
    :ivar source: A ``FrozenModel``, a ``StateTable``, a ``UserRule``, a function of a batch, or ``None``.
    """

    def __init__(
        self,
        policy: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        states: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        if isinstance(action_space, COMPOSITE):
            raise ValueError(
                f"Actions in {action_space} have several parts, whose probabilities a FixedPolicy cannot give. Pass "
                "the model itself, or a function from one observation to one action."
            )
        self.fixed = as_fixed(policy)
        self.space = action_space
        self._shape = action_space.shape or ()
        self.source = self.fixed._source
        if isinstance(self.source, dict):
            self.source = FrozenModel(self.source)
            self.source.check_spaces(observation_space, action_space)
        elif isinstance(self.source, np.ndarray):
            self.source = StateTable(self.source, observation_space, action_space, states)
        elif isinstance(self.source, _OfOneObservation):
            self.source = UserRule(self.source.function, action_space)
            if self.source.resets:
                raise ValueError(
                    "The controller has a reset() method, so it has a memory, and its actions depend on earlier steps, "
                    "which a transition does not hold. Score it on a simulator with simulate_policies, or put what it "
                    "remembers into the observation."
                )

    def __call__(self, observations: Batch, masks: np.ndarray | None = None) -> Distribution:
        """
        :param masks: sb3-contrib's flat mask for each row. The policy's probabilities, and those of its random actions,
            are each restricted to the allowed actions and renormalised; a deterministic one takes its best of them.
        """
        n_rows = batch_size(observations)
        if masks is not None:
            masks = _checked_masks(masks, self.space, n_rows)
        if isinstance(self.source, FrozenModel):
            distribution = self.source(observations, self.fixed.deterministic, masks)
        else:
            distribution = allowed_only(self._unrestricted(observations, masks), masks)
            if self.fixed.deterministic:
                distribution = certain(self.space, distribution.mode())
        if self.fixed.epsilon:
            return Mixture(distribution, uniform_over(self.space, n_rows, masks), self.fixed.epsilon)
        return distribution

    def _unrestricted(self, observations: Batch, masks: np.ndarray | None) -> Distribution:
        if self.source is None:
            return uniform_over(self.space, batch_size(observations))
        if isinstance(self.source, StateTable):
            return self.source(observations)
        with torch.no_grad():
            if isinstance(self.source, UserRule):
                return certain(self.space, as_rows(self.source(observations, masks)))
            return as_distribution(self.source(as_tensors(observations)), self.space, batch_size(observations))

    def uniform(self, n_rows: int, generator: np.random.Generator) -> np.ndarray:
        """The draws that :meth:`Distribution.sample` takes."""
        return generator.random((n_rows, math.prod(self._shape) + 1))

    def as_actions(self, rows: np.ndarray) -> np.ndarray:
        """Rows of components in the shape and dtype of the action space."""
        return rows.reshape(-1, *self._shape).astype(self.space.dtype)

    def act(self, observations: Batch, generator: np.random.Generator, masks: np.ndarray | None = None) -> np.ndarray:
        return self.as_actions(self(observations, masks).sample(self.uniform(batch_size(observations), generator)))


def _checked_masks(masks: np.ndarray, space: spaces.Space, n_rows: int) -> np.ndarray:
    if isinstance(space, spaces.Box):
        raise ValueError(f"Actions in {space} cannot be masked. Use Discrete, MultiDiscrete or MultiBinary actions.")
    masks = np.asarray(masks, dtype=bool)
    sizes = choices(space)[0]
    if masks.shape != (n_rows, sizes.sum()):
        raise ValueError(
            f"The action masks have shape {masks.shape}, which does not fit {n_rows} observations and {space}. "
            f"Give each observation {sizes.sum()} flags: one for each value of each component."
        )
    if (empty := np.any([~part.any(axis=1) for part in split_masks(masks, sizes)], axis=0)).any():
        raise ValueError(
            f"The action mask {masks[empty.argmax()].astype(int)} allows no action in {space}, so no policy can act. "
            "Allow at least one value of each component."
        )
    return masks


def as_rows(actions: np.ndarray) -> np.ndarray:
    return actions.reshape(len(actions), -1)
