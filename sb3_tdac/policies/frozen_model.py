"""A frozen copy of a trained SB3 model, which knows the distribution of its own ``predict``."""

import copy
from numbers import Real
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

from sb3_tdac.core.actions.amounts import AmountActions
from sb3_tdac.core.errors import warn
from sb3_tdac.core.spaces import Batch, as_batch, as_tensors, batch_size, bounds, choices
from sb3_tdac.core.state import torch_seed
from sb3_tdac.policies.distributions import Distribution, Mixture, allowed_only, certain, is_integer_box, uniform_over
from sb3_tdac.policies.from_torch import Gaussian, as_distribution
from sb3_tdac.policies.statistics import copy_statistics, normalise
from sb3_tdac.sb3.boundary import parameters_of
from sb3_tdac.sb3.policy import ActingPolicy

_DETERMINISTIC = (TD3Policy, ARSPolicy, DQNPolicy, QRDQNPolicy)
_MASKABLE = (MaskableActorCriticPolicy, ActingPolicy)


def memory_of(model: BaseAlgorithm) -> str | None:
    """What makes a model's actions depend on earlier steps; ``None`` if nothing does."""
    if isinstance(model.policy, RecurrentActorCriticPolicy):
        return "a recurrent network"
    for name, plain in ("history", 0), ("action_repeat", 1):
        if isinstance(value := getattr(model, name, plain), Real) and value != plain:
            return f"{name}={value!r}"
    return None


def normalizer_of(model: BaseAlgorithm) -> VecNormalize | None:
    """
    The wrapper that a model still has, with a warning if it may have lost one in being saved.

    SB3 keeps a raw observation beside the last one if there was a ``VecNormalize``, and off-policy always.
    """
    has_acted_here = model._last_obs is not None and model.get_env() is not None
    if model.get_vec_normalize_env() is None and model._last_original_obs is not None and not has_acted_here:
        warn(
            f"This {type(model).__name__} model was loaded without a VecNormalize, so it is given raw observations. If "
            "it was trained on normalised ones, it acts differently: pass FixedPolicy(model, vec_normalize="
            "VecNormalize.load(path, venv)). If not, say so with vec_normalize=VecNormalize(venv, norm_obs=False).",
            "normalization",
        )
    return model.get_vec_normalize_env()


def freeze(model: BaseAlgorithm, vec_normalize: VecNormalize | None) -> dict[str, Any]:
    """The class, arguments, weights and observation statistics of a model's policy. This is what gets saved."""
    policy = model.policy
    _check_supported(model)
    aliases: dict[type, str] = {policy_class: alias for alias, policy_class in ActingPolicy.saved_names.items()}
    return {
        "class": aliases.get(type(policy), type(policy)),
        "arguments": _arguments(model),
        "weights": {name: tensor.cpu().numpy().copy() for name, tensor in policy.state_dict().items()},
        "exploration_rate": float(getattr(model, "exploration_rate", 0)),
        "statistics": copy_statistics(vec_normalize or normalizer_of(model)),
        "masks": bool(getattr(model, "_inputs", {}).get("masks")),
    }


def _arguments(model: BaseAlgorithm) -> dict[str, Any]:
    """SB3 records the arguments of a policy's base class, which a subclass such as linear ARS's may not take."""
    policy = model.policy
    arguments = policy._get_constructor_parameters()
    if not isinstance(policy, ActingPolicy):
        taken = {*parameters_of(type(policy)), "observation_space", "action_space"}
        if model.use_sde:
            taken.add("use_sde")
        arguments = {name: value for name, value in arguments.items() if name in taken}
    return {name: value for name, value in (arguments | model.policy_kwargs).items() if name != "lr_schedule"}


def _check_supported(model: BaseAlgorithm) -> None:
    name = type(model).__name__
    policy = model.policy
    way_out = "Wrap in FixedPolicy a function from a batch of observations to a torch distribution instead."
    if memory := memory_of(model):
        raise ValueError(
            f"This {name} model has {memory}, so its actions depend on earlier steps, which a transition does not "
            "hold. Score it on a simulator with simulate_policies, or evaluate a model without a memory."
        )
    squashes = hasattr(getattr(policy, "actor", None), "get_action_dist_params")
    if not (squashes or isinstance(policy, (ActorCriticPolicy, *_MASKABLE, *_DETERMINISTIC))):
        raise ValueError(f"The action probabilities of {name} are unknown, so it cannot be used directly. {way_out}")
    discrete = not isinstance(model.action_space, spaces.Box)
    if discrete and choices(model.action_space)[1].any() and not isinstance(policy, ActingPolicy):
        raise ValueError(f"{name} ignores the start of {model.action_space}, so its actions lie outside it. {way_out}")
    if is_integer_box(model.action_space) and not isinstance(policy, ActingPolicy):
        raise ValueError(f"{name} does not round its actions, so they lie outside {model.action_space}. {way_out}")


class FrozenModel:
    """Rebuilds a policy on the CPU from :func:`freeze`."""

    def __init__(self, frozen: dict[str, Any]) -> None:
        policy_class = ActingPolicy.saved_names.get(frozen["class"], frozen["class"])
        arguments = copy.deepcopy(frozen["arguments"])
        # By position, as SB3 passes them: a subclass may give them other names.
        leading = [arguments.pop("observation_space"), arguments.pop("action_space")]
        if not issubclass(policy_class, ARSPolicy):
            leading.append(ConstantSchedule(0))
        with torch_seed(0):
            self.policy: BasePolicy = policy_class(*leading, **arguments)
        self.policy.load_state_dict({name: torch.as_tensor(array) for name, array in frozen["weights"].items()})
        self.policy.set_training_mode(False)
        self.statistics = frozen["statistics"]
        self.exploration_rate = frozen["exploration_rate"]
        self.learnt_under_masks = frozen.get("masks", False)

    def check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        own = self.policy.action_space
        same_kind = type(own) is type(action_space) and own.shape == action_space.shape
        same_kind &= is_integer_box(own) == is_integer_box(action_space)
        if not (same_kind and np.allclose(bounds(own), bounds(action_space))):
            raise ValueError(f"The policy acts in {own}, but the data's actions are in {action_space}. Use the same.")
        if spaces.flatdim(self.policy.observation_space) != spaces.flatdim(observation_space):
            raise ValueError(
                f"The policy observes {self.policy.observation_space}, but the data's observations are in "
                f"{observation_space}. Apply the wrappers that it was trained with."
            )

    @torch.no_grad()
    def __call__(self, observations: Batch, deterministic: bool, masks: np.ndarray | None = None) -> Distribution:
        policy = self.policy
        observed = self.policy.observation_space
        space = self.policy.action_space
        if masks is None and isinstance(policy, MaskableActorCriticPolicy):
            raise ValueError(
                "MaskablePPO acts through action masks, and there are none here, so it would take forbidden actions. "
                "Run it in an environment that has action_masks(), or wrap in FixedPolicy a function that finds the "
                "masks and returns model.policy.get_distribution(observations, masks).distribution."
            )
        observations = normalise(as_batch(observations, observed), self.statistics, observed)
        if not (deterministic or isinstance(policy, _DETERMINISTIC)):
            return self._stochastic(observations, masks)
        distribution = certain(space, self._best_actions(observations, masks))
        if deterministic or not self.exploration_rate:
            return distribution
        return Mixture(distribution, uniform_over(space, batch_size(observations), masks), self.exploration_rate)

    def _best_actions(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        if masks is None:
            return self.policy.predict(observations, deterministic=True)[0].reshape(batch_size(observations), -1)
        if isinstance(self.policy, _DETERMINISTIC):
            return np.where(masks, self._scores(as_tensors(observations)).numpy(), -np.inf).argmax(axis=1)[:, None]
        return self._stochastic(observations, masks).mode()

    def _scores(self, observations: Batch) -> torch.Tensor:
        """The numbers, one for each Discrete action, of which a greedy policy takes the largest."""
        policy: Any = self.policy
        if isinstance(policy, ARSPolicy):
            return policy.action_net(policy.extract_features(observations, policy.features_extractor))  # type: ignore[arg-type]
        if isinstance(policy, DQNPolicy):
            return policy.q_net(observations)
        return policy.quantile_net(observations).mean(1)

    def _stochastic(self, observations: Batch, masks: np.ndarray | None) -> Distribution:
        space = self.policy.action_space
        distribution = self._from_torch(as_tensors(observations), masks)
        if self.policy.squash_output:
            return Gaussian(space, distribution, squashed=True)
        return allowed_only(as_distribution(distribution, space, batch_size(observations)), masks)

    def _from_torch(self, observations: Batch, masks: np.ndarray | None) -> Any:
        """The torch distribution before any squashing, or a list with one for each component."""
        policy: Any = self.policy
        if isinstance(policy, _MASKABLE):
            own: Any = policy.get_distribution(observations, action_masks=masks)
            if isinstance(own, AmountActions):  # Its torch distribution is that of a draw before it becomes an amount.
                return own
            return getattr(own, "distributions", None) or own.distribution
        if isinstance(policy, ActorCriticPolicy):
            return policy.get_distribution(observations).distribution
        mean, log_std, more = policy.actor.get_action_dist_params(observations)
        return policy.actor.action_dist.proba_distribution(mean, log_std, **more).distribution
