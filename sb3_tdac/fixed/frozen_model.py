"""A frozen copy of a trained SB3 model, which knows the distribution of its own ``predict``."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.ars.policies import ARSPolicy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.td3.policies import TD3Policy

from sb3_tdac.core.actions.laws import Gaussian, Law, Mixture, certain_law, uniform_law
from sb3_tdac.core.actions.reading import as_law
from sb3_tdac.core.randomness import torch_seed
from sb3_tdac.core.spaces import Batch, as_batch, as_tensors, batch_size, bounds, choices
from sb3_tdac.sb3.policy import ActingPolicy

_DETERMINISTIC = (TD3Policy, ARSPolicy, DQNPolicy, QRDQNPolicy)


def freeze(model: BaseAlgorithm, vec_normalize: VecNormalize | None) -> dict[str, Any]:
    """The class, arguments, weights and observation statistics of a model's policy. This is what gets saved."""
    policy = model.policy
    _check_supported(model)
    vec_normalize = vec_normalize or model.get_vec_normalize_env()
    if vec_normalize is None and model._last_original_obs is not None:
        raise ValueError(
            f"This {type(model).__name__} model was trained under VecNormalize, so without those statistics it would "
            "act differently. Pass FixedPolicy(model, vec_normalize=VecNormalize.load(path, venv))."
        )
    arguments = {**policy._get_constructor_parameters(), **model.policy_kwargs}
    arguments.pop("lr_schedule", None)
    aliases = {policy_class: alias for alias, policy_class in ActingPolicy.saved_names.items()}
    return {
        "class": aliases.get(type(policy), type(policy)),
        "arguments": arguments,
        "weights": {name: tensor.cpu().numpy().copy() for name, tensor in policy.state_dict().items()},
        "exploration_rate": float(getattr(model, "exploration_rate", 0)),
        "statistics": _statistics(vec_normalize) if vec_normalize and vec_normalize.norm_obs else {},
    }


def _check_supported(model: BaseAlgorithm) -> None:
    name, policy = type(model).__name__, model.policy
    way_out = "Pass a function from a batch of observations to a torch distribution instead."
    if isinstance(policy, RecurrentActorCriticPolicy):
        raise ValueError(
            f"{name} is recurrent: its actions depend on a history that a transition does not hold. "
            "Evaluate a policy without memory, for example one trained on stacked frames."
        )
    if isinstance(policy, MaskableActorCriticPolicy):
        raise ValueError(f"{name} acts through action masks, which a transition does not hold. {way_out}")
    squashes = hasattr(getattr(policy, "actor", None), "get_action_dist_params")
    if not (squashes or isinstance(policy, (ActorCriticPolicy, ActingPolicy, *_DETERMINISTIC))):
        raise ValueError(f"The action probabilities of {name} are unknown, so it cannot be used directly. {way_out}")
    discrete = not isinstance(model.action_space, spaces.Box)
    if discrete and choices(model.action_space)[1].any() and not isinstance(policy, ActingPolicy):
        raise ValueError(f"{name} ignores the start of {model.action_space}, so its actions lie outside it. {way_out}")


def _statistics(wrapper: VecNormalize) -> dict[str | None, tuple[np.ndarray, np.ndarray, float]]:
    running: Any = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
    return {
        key: (stats.mean.copy(), np.sqrt(stats.var + wrapper.epsilon), float(wrapper.clip_obs))
        for key, stats in running.items()
    }


class FrozenModel:
    """Rebuilds a policy on the CPU from :func:`freeze`."""

    def __init__(self, frozen: dict[str, Any]) -> None:
        policy_class = ActingPolicy.saved_names.get(frozen["class"], frozen["class"])
        arguments = copy.deepcopy(frozen["arguments"])
        if not issubclass(policy_class, ARSPolicy):
            arguments["lr_schedule"] = ConstantSchedule(0)
        with torch_seed(0):
            self.policy: BasePolicy = policy_class(**arguments)
        self.policy.load_state_dict({name: torch.as_tensor(array) for name, array in frozen["weights"].items()})
        self.policy.set_training_mode(False)
        self.statistics, self.exploration_rate = frozen["statistics"], frozen["exploration_rate"]

    def check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        own = self.policy.action_space
        same_kind = type(own) is type(action_space) and own.shape == action_space.shape
        if not (same_kind and np.allclose(bounds(own), bounds(action_space))):
            raise ValueError(f"The policy acts in {own}, but the data's actions are in {action_space}. Use the same.")
        if spaces.flatdim(self.policy.observation_space) != spaces.flatdim(observation_space):
            raise ValueError(
                f"The policy observes {self.policy.observation_space}, but the data's observations are in "
                f"{observation_space}. Apply the wrappers that it was trained with."
            )

    @torch.no_grad()
    def __call__(self, observations: Batch, deterministic: bool) -> Law:
        policy: Any = self.policy
        space, n_rows = policy.action_space, batch_size(observations)
        observations = self._normalised(as_batch(observations, policy.observation_space))
        if deterministic or isinstance(policy, _DETERMINISTIC):
            law = certain_law(space, policy.predict(observations, deterministic=True)[0].reshape(n_rows, -1))
            explores = self.exploration_rate and not deterministic
            return Mixture(law, uniform_law(space, n_rows), self.exploration_rate) if explores else law
        distribution: Any
        if isinstance(policy, ActorCriticPolicy | ActingPolicy):
            distribution = policy.get_distribution(as_tensors(observations)).distribution
        else:
            mean, log_std, more = policy.actor.get_action_dist_params(as_tensors(observations))
            distribution = policy.actor.action_dist.proba_distribution(mean, log_std, **more).distribution
        if policy.squash_output:
            return Gaussian(space, distribution, squashed=True)
        return as_law(distribution, space, n_rows)

    def _normalised(self, observations: Batch) -> Batch:
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key, (mean, std, clip) in self.statistics.items():
            if mean.shape != parts[key].shape[1:]:
                raise ValueError(
                    f"VecNormalize's statistics have shape {mean.shape}, but the policy's observations "
                    f"{parts[key].shape[1:]}, so they cannot be applied. Make VecNormalize the outermost wrapper."
                )
            parts[key] = ((parts[key] - mean) / std).clip(-clip, clip).astype(np.float32)
        return parts if isinstance(observations, dict) else parts[None]
