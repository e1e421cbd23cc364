"""Target and behaviour policies, in whatever form the user has them."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac.core.actions.laws import Law, Mixture, allowed_only, certain_law, split_masks, uniform_law
from sb3_tdac.core.actions.reading import as_law
from sb3_tdac.core.errors import check_flag, check_range
from sb3_tdac.core.spaces import Batch, as_tensors, batch_size, choices
from sb3_tdac.policies.frozen_model import FrozenModel, freeze
from sb3_tdac.policies.state_table import StateTable


class FixedPolicy:
    """
    A policy that no longer learns. A model is copied at once, so training it further changes nothing here.

    :param model: A trained SB3, sb3-contrib or STAC model; an ``[n_states, n_actions]`` table; or a function from a
        batch of observations, as tensors, to a ``torch.distributions.Distribution`` or to a batch of actions.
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
        elif isinstance(model, np.ndarray | list | tuple | torch.Tensor):
            self._source = np.array(np.asarray(model), dtype=np.float64)
        elif isinstance(model, BasePolicy) or not (callable(model) or model is None):
            raise TypeError(
                f"A {type(model).__name__} cannot be used as a policy here. Pass a trained model (not its .policy or "
                "its file name), a table of probabilities, or a function."
            )


class BoundPolicy:
    """A :class:`FixedPolicy` together with the spaces that it acts in. ``None`` stands for the uniform policy."""

    def __init__(
        self,
        policy: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        states: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        self.fixed = policy if isinstance(policy, FixedPolicy) else FixedPolicy(policy)
        self.space = action_space
        self._shape = action_space.shape or ()
        self.source = self.fixed._source
        if isinstance(self.source, dict):
            self.source = FrozenModel(self.source)
            self.source.check_spaces(observation_space, action_space)
        elif isinstance(self.source, np.ndarray):
            self.source = StateTable(self.source, observation_space, action_space, states)

    def __call__(self, observations: Batch, masks: np.ndarray | None = None) -> Law:
        """
        :param masks: sb3-contrib's flat mask for each row. The policy's probabilities, and those of its random actions,
            are each restricted to the allowed actions and renormalised; a deterministic one takes its best of them.
        """
        n_rows, deterministic, epsilon = batch_size(observations), self.fixed.deterministic, self.fixed.epsilon
        masks = None if masks is None else _checked_masks(masks, self.space, n_rows)
        if isinstance(self.source, FrozenModel):
            law = self.source(observations, deterministic, masks)
        else:
            law = allowed_only(self._plain_law(observations, n_rows), masks)
            law = certain_law(self.space, law.mode()) if deterministic else law
        return Mixture(law, uniform_law(self.space, n_rows, masks), epsilon) if epsilon else law

    def _plain_law(self, observations: Batch, n_rows: int) -> Law:
        if self.source is None:
            return uniform_law(self.space, n_rows)
        if isinstance(self.source, StateTable):
            return self.source(observations)
        with torch.no_grad():
            return as_law(self.source(as_tensors(observations)), self.space, n_rows)

    def uniform(self, n_rows: int, generator: np.random.Generator) -> np.ndarray:
        """The draws that :meth:`Law.sample` takes."""
        return generator.random((n_rows, math.prod(self._shape) + 1))

    def as_actions(self, rows: np.ndarray) -> np.ndarray:
        """Rows of components in the shape and dtype of the action space."""
        return rows.reshape(-1, *self._shape).astype(self.space.dtype)

    def act(self, observations: Batch, generator: np.random.Generator, masks: np.ndarray | None = None) -> np.ndarray:
        return self.as_actions(self(observations, masks).sample(self.uniform(batch_size(observations), generator)))


def _checked_masks(masks: np.ndarray, space: spaces.Space, n_rows: int) -> np.ndarray:
    if isinstance(space, spaces.Box):
        raise ValueError(f"Actions in {space} cannot be masked. Use Discrete, MultiDiscrete or MultiBinary actions.")
    masks, sizes = np.asarray(masks, dtype=bool), choices(space)[0]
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
