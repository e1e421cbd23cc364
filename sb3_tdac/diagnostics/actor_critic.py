"""One view of STAC's, PPO's and A2C's networks: a float64 copy, whose gradients leave the model alone."""

import copy
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

from sb3_tdac.core.endings import Idling
from sb3_tdac.core.spaces import Batch, as_tensors, map_batch
from sb3_tdac.diagnostics.decisions import Objective
from sb3_tdac.stac import STAC

MAX_JACOBIAN_ENTRIES = 100_000_000
_PLAIN = (ActorCriticPolicy.get_distribution, MaskableActorCriticPolicy.get_distribution)


def check_jacobian_size(n_rows: int, network: nn.Module) -> None:
    n_parameters = sum(weights.numel() for weights in network.parameters())
    if n_rows * n_parameters > MAX_JACOBIAN_ENTRIES:
        raise ValueError(
            f"An exact diagnostic of {n_parameters:,} parameters on {n_rows:,} states is too large: the limit for "
            f"their product is {MAX_JACOBIAN_ENTRIES:,}. Use a smaller network, or pass eval_env for estimates."
        )


def reward_scale(model: Any) -> float:
    """What ``VecNormalize`` divides rewards by, which also scales what the model has learnt."""
    wrapper = model.get_vec_normalize_env()
    return float(np.sqrt(wrapper.ret_rms.var + wrapper.epsilon)) if wrapper and wrapper.norm_reward else 1.0


def objective_of(model: Any) -> Objective:
    if not isinstance(model, STAC):
        return Objective()
    (delay, *in_rewards), scale = model.idling(), reward_scale(model)
    return Objective(Idling(delay, *(scale * number for number in in_rewards)), model.action_repeat)


class Networks(nn.Module):
    """
    Values and rewards are in the environment's units.

    :ivar gamma: The discount that the critic learns under.
    :ivar eta: STAC's estimate of the reward per step; ``None`` for the others, whose values end at a termination.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        policy, is_stac = model.policy, isinstance(model, STAC)
        if not is_stac and getattr(type(policy), "get_distribution", None) not in _PLAIN:
            raise ValueError(
                f"{type(model).__name__} has no plain actor and state-value critic, so these diagnostics are undefined "
                "for it. Use them with STAC, PPO, A2C, MaskablePPO, TRPO or the TDC family."
            )
        if is_stac and model.history:
            raise ValueError(
                f"This model has history={model.history}, so its actor and critic are not functions of the state, and "
                "these diagnostics are undefined for it. Follow its reward with AverageRewardEvalCallback."
            )
        self.gamma, self.objective, self.scale = model.gamma, objective_of(model), reward_scale(model)
        self.eta = self.scale * model.average_reward if is_stac else None
        self.takes_masks = self.obeys_masks(model)
        skipped = {id(getattr(policy, "optimizer", None)): None}
        if not is_stac:  # SB3 keeps its last distribution, whose tensors belong to a graph and cannot be copied.
            skipped[id(policy.action_dist)] = copy.copy(policy.action_dist)
        self.policy: Any = copy.deepcopy(policy, skipped).to("cpu", torch.float64)
        self.policy.set_training_mode(False)

    @staticmethod
    def obeys_masks(model: Any) -> bool:
        return isinstance(model, STAC) or isinstance(model.policy, MaskableActorCriticPolicy)

    def forward(self, observations: Batch, masks: np.ndarray | None = None) -> Any:
        """The distribution of actions."""
        if self.eta is not None:
            return self.policy.get_distribution(observations, masks)
        features = self.policy.pi_features_extractor(self._preprocessed(observations))
        distribution = self.policy._get_action_dist_from_latent(self.policy.mlp_extractor.forward_actor(features))
        if masks is not None:
            distribution.apply_masking(masks)
        return distribution

    @torch.no_grad()
    def values(self, observations: Batch) -> np.ndarray:
        policy, tensors = self.policy, as_tensors(observations)
        if self.eta is not None:
            return self.scale * policy.predict_values(tensors).numpy().ravel()
        features = policy.vf_features_extractor(self._preprocessed(tensors))
        return self.scale * policy.value_net(policy.mlp_extractor.forward_critic(features)).numpy().ravel()

    def gradient(self, objective: Tensor) -> Tensor:
        """With respect to the weights that the objective depends on, which are the actor's."""
        trained = [weights for weights in self.parameters() if weights.requires_grad]
        parts = (
            torch.autograd.grad(objective, trained, allow_unused=True, retain_graph=True)
            if objective.requires_grad
            else []
        )
        return torch.cat([torch.zeros(0, dtype=torch.float64), *(part.ravel() for part in parts if part is not None)])

    def _preprocessed(self, observations: Batch) -> Batch:
        policy = self.policy
        return map_batch(Tensor.double, preprocess_obs(observations, policy.observation_space, policy.normalize_images))
