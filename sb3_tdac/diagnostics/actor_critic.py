"""One view of any actor-critic's networks: a float64 copy, whose gradients leave the model alone."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

from sb3_tdac.core.goal import EPISODE, STEP, Idling
from sb3_tdac.core.spaces import Batch, as_tensors, map_batch
from sb3_tdac.learning.actor_critic import ActorCritic
from sb3_tdac.sb3.policy import ActingPolicy

MAX_JACOBIAN_ENTRIES = 100_000_000
_PLAIN = (ActorCriticPolicy.get_distribution, MaskableActorCriticPolicy.get_distribution)


def check_jacobian_size(n_rows: int, network: nn.Module) -> None:
    n_parameters = sum(weights.numel() for weights in network.parameters())
    if n_rows * n_parameters > MAX_JACOBIAN_ENTRIES:
        raise ValueError(
            f"An exact diagnostic of {n_parameters:,} parameters on {n_rows:,} states is too large: the limit for "
            f"their product is {MAX_JACOBIAN_ENTRIES:,}. Use a smaller network, or pass eval_env for estimates."
        )


def obeys_masks(model: Any) -> bool:
    return isinstance(model.policy, ActingPolicy | MaskableActorCriticPolicy)


def _reward_scale(model: Any) -> float:
    """What ``VecNormalize`` divides rewards by, which also scales what the model has learnt."""
    wrapper = model.get_vec_normalize_env()
    return float(np.sqrt(wrapper.ret_rms.var + wrapper.epsilon)) if wrapper and wrapper.norm_reward else 1.0


class Objective(NamedTuple):
    """
    What a model counts.

    :param idling: In the environment's units.
    :param hold: The steps for which an action is held.
    :param per_episode: Whether an episode's end lasts one unit of time, and other steps none.
    """

    idling: Idling = Idling()
    hold: int = 1
    per_episode: bool = False

    def outcomes(
        self, rewards: np.ndarray, ends: np.ndarray, gamma: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """
        Each step with its idle steps: the discounted pay, the discounted duration, and the discount of what follows.
        """
        if self.per_episode:
            return rewards, ends.astype(float), np.full(ends.shape, gamma)
        delays = ends * self.idling.delay
        idle = delays if gamma == 1 else gamma * (1 - gamma**delays) / (1 - gamma)
        return rewards + self.idling.pay * idle, 1 + idle, gamma ** (1 + delays)


class Networks(nn.Module):
    """
    Values and rewards are in the environment's units.

    :ivar is_own: Whether the model is one of this package's.
    :ivar gamma: The discount that the critic learns under.
    :ivar eta: The reward per unit that the critic's values are measured from; ``None`` if they are plain discounted
        ones, which end at a termination.
    :ivar has_action_values: Whether a state's value is that of the most likely action there.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        policy = model.policy
        self.is_own = isinstance(model, ActorCritic)
        self.gamma = model.gamma
        self.scale = _reward_scale(model)
        self.takes_masks = obeys_masks(model)
        self.has_action_values = self.is_own and isinstance(policy.critic, nn.ModuleList)
        self.objective = Objective()
        self.eta = None
        skipped: dict[int, Any] = {id(getattr(policy, "optimizer", None)): None}
        if self.is_own:
            self._read_objective(model)
        elif getattr(type(policy), "get_distribution", None) in _PLAIN:
            # SB3 keeps its last distribution, whose tensors belong to a graph and cannot be copied.
            skipped[id(policy.action_dist)] = copy.copy(policy.action_dist)
        else:
            raise ValueError(
                f"{type(model).__name__} has no plain actor and critic, so these diagnostics are undefined for it. "
                "Use them with TDAC, STAC, PPO, A2C, MaskablePPO, TRPO or the TDC family."
            )
        self.policy: Any = copy.deepcopy(policy, skipped).to("cpu", torch.float64)
        self.policy.set_training_mode(False)

    def _read_objective(self, model: Any) -> None:
        if model.history:
            raise ValueError(
                f"This model has history={model.history}, so its actor and critic are not functions of the state, and "
                "these diagnostics are undefined for it. Follow its reward with AverageRewardEvalCallback."
            )
        if model.goal.per not in (STEP, EPISODE):
            raise ValueError(
                f"This model counts its reward per {model.goal.per!r}, but these diagnostics know only steps and "
                "episodes. Follow its reward with AverageRewardEvalCallback."
            )
        idling = model.idling()
        idling = idling._replace(pay=self.scale * idling.pay)
        self.objective = Objective(idling, model.action_repeat, model.goal.per == EPISODE)
        if not self.has_action_values:
            self.eta = self.scale * model.average_reward

    def forward(self, observations: Batch, masks: np.ndarray | None = None) -> Any:
        """The distribution of actions."""
        if self.is_own:
            return self.policy.get_distribution(observations, masks)
        features = self.policy.pi_features_extractor(self._preprocessed(observations))
        distribution = self.policy._get_action_dist_from_latent(self.policy.mlp_extractor.forward_actor(features))
        if masks is not None:
            distribution.apply_masking(masks)
        return distribution

    @torch.no_grad()
    def values(self, observations: Batch, masks: np.ndarray | None = None) -> np.ndarray:
        policy, tensors = self.policy, as_tensors(observations)
        if self.has_action_values:
            values = policy.predict_values(tensors, masks)
        elif self.is_own:
            values = policy.predict_values(tensors)
        else:
            features = policy.vf_features_extractor(self._preprocessed(tensors))
            values = policy.value_net(policy.mlp_extractor.forward_critic(features))
        return self.scale * values.numpy().ravel()

    def gradient(self, objective: Tensor) -> Tensor:
        """With respect to the weights that the objective depends on, which are the actor's."""
        if not objective.requires_grad:
            return torch.zeros(0, dtype=torch.float64)
        trained = [weights for weights in self.parameters() if weights.requires_grad]
        parts = torch.autograd.grad(objective, trained, allow_unused=True, retain_graph=True)
        return torch.cat([part.ravel() for part in parts if part is not None])

    def _preprocessed(self, observations: Batch) -> Batch:
        policy = self.policy
        return map_batch(Tensor.double, preprocess_obs(observations, policy.observation_space, policy.normalize_images))
