"""One view of STAC's, PPO's and A2C's networks: a float64 copy, whose gradients leave the model alone."""

import copy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

from sb3_tdac.core.spaces import Batch, as_tensors, map_batch
from sb3_tdac.stac import STAC


class ActorCritic(nn.Module):
    """
    :ivar gamma: The discount that the critic learns under.
    :ivar reset_delay: Idle steps that the objective charges for a termination.
    :ivar eta: STAC's estimate of the reward per step; ``None`` for the others, whose values end at a termination.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        policy, is_stac = model.policy, isinstance(model, STAC)
        if not is_stac and getattr(type(policy), "get_distribution", None) is not ActorCriticPolicy.get_distribution:
            raise ValueError(
                f"{type(model).__name__} has no plain actor and state-value critic, so these diagnostics are undefined "
                "for it. Use them with STAC, PPO, A2C, TRPO or the TDC family."
            )
        self.gamma, self.reset_delay = model.gamma, model.reset_delay if is_stac else 0
        self.eta = model.average_reward if is_stac else None
        skipped = {id(getattr(policy, "optimizer", None)): None}
        if not is_stac:  # SB3 keeps its last distribution, whose tensors belong to a graph and cannot be copied.
            skipped[id(policy.action_dist)] = copy.copy(policy.action_dist)
        self.policy: Any = copy.deepcopy(policy, skipped).to("cpu", torch.float64)
        self.policy.set_training_mode(False)

    def forward(self, observations: Batch) -> Any:
        """The distribution of actions."""
        if self.eta is not None:
            return self.policy.get_distribution(observations)
        features = self.policy.pi_features_extractor(self._preprocessed(observations))
        return self.policy._get_action_dist_from_latent(self.policy.mlp_extractor.forward_actor(features))

    @torch.no_grad()
    def values(self, observations: Batch) -> np.ndarray:
        policy, tensors = self.policy, as_tensors(observations)
        if self.eta is not None:
            return policy.predict_values(tensors).numpy().ravel()
        features = policy.vf_features_extractor(self._preprocessed(tensors))
        return policy.value_net(policy.mlp_extractor.forward_critic(features)).numpy().ravel()

    def gradient(self, objective: Tensor) -> Tensor:
        """With respect to the weights that the objective depends on, which are the actor's."""
        trained = [weights for weights in self.parameters() if weights.requires_grad]
        parts = (
            torch.autograd.grad(objective, trained, allow_unused=True, retain_graph=True)
            if objective.requires_grad
            else []
        )
        return torch.cat([torch.zeros(0, dtype=torch.float64), *(part.ravel() for part in parts if part is not None)])

    def reset_terms(self) -> tuple[float, float]:
        """A termination's discounted duration, and the discount of the state after it."""
        discount = self.gamma ** (1 + self.reset_delay)
        return (1 - discount) / (1 - self.gamma) if self.gamma < 1 else 1 + self.reset_delay, discount

    def _preprocessed(self, observations: Batch) -> Batch:
        policy = self.policy
        return map_batch(Tensor.double, preprocess_obs(observations, policy.observation_space, policy.normalize_images))
