"""A frozen copy of a trained SB3 model, which knows the distribution of its own ``predict``."""

import copy
import inspect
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

from sb3_tdac.core.actions.box_laws import Gaussian
from sb3_tdac.core.actions.laws import Law, Mixture, allowed_only, certain_law, is_integer_box, uniform_law
from sb3_tdac.core.actions.reading import as_law
from sb3_tdac.core.randomness import torch_seed
from sb3_tdac.core.spaces import Batch, as_batch, as_tensors, batch_size, bounds, choices
from sb3_tdac.policies.forgotten import check_needs_no_statistics
from sb3_tdac.policies.remembering import memory_of
from sb3_tdac.policies.statistics import copy_statistics, normalise
from sb3_tdac.sb3.policy import ActingPolicy

_DETERMINISTIC = (TD3Policy, ARSPolicy, DQNPolicy, QRDQNPolicy)
_MASKABLE = (MaskableActorCriticPolicy, ActingPolicy)


def freeze(model: BaseAlgorithm, vec_normalize: VecNormalize | None) -> dict[str, Any]:
    """The class, arguments, weights and observation statistics of a model's policy. This is what gets saved."""
    policy = model.policy
    _check_supported(model)
    vec_normalize = vec_normalize or model.get_vec_normalize_env()
    if vec_normalize is None:
        check_needs_no_statistics(model)
    aliases: dict[type, str] = {policy_class: alias for alias, policy_class in ActingPolicy.saved_names.items()}
    return {
        "class": aliases.get(type(policy), type(policy)),
        "arguments": _arguments(model),
        "weights": {name: tensor.cpu().numpy().copy() for name, tensor in policy.state_dict().items()},
        "exploration_rate": float(getattr(model, "exploration_rate", 0)),
        "statistics": copy_statistics(vec_normalize),
        "masks": bool(getattr(model, "_inputs", {}).get("masks")),
    }


def _arguments(model: BaseAlgorithm) -> dict[str, Any]:
    """SB3 records the arguments of a policy's base class, which a subclass such as linear ARS's may not take."""
    policy = model.policy
    arguments = policy._get_constructor_parameters()
    if not isinstance(policy, ActingPolicy):
        taken = {*inspect.signature(type(policy)).parameters, "observation_space", "action_space"}
        taken |= {"use_sde"} if model.use_sde else set()
        arguments = {name: value for name, value in arguments.items() if name in taken}
    return {name: value for name, value in (arguments | model.policy_kwargs).items() if name != "lr_schedule"}


def _check_supported(model: BaseAlgorithm) -> None:
    name, policy = type(model).__name__, model.policy
    way_out = "Pass a function from a batch of observations to a torch distribution instead."
    if isinstance(policy, RecurrentActorCriticPolicy):
        raise ValueError(
            f"{name} is recurrent: its actions depend on a history that a transition does not hold. "
            "Evaluate a policy without memory, for example one trained on stacked frames."
        )
    if memory := memory_of(model):
        raise ValueError(
            f"This {name} model has {memory}, so its actions depend on earlier steps, which a transition does not "
            "hold. Score it on a simulator with simulate_policies, or evaluate a model trained with history=0 and "
            "action_repeat=1."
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
        leading += [] if issubclass(policy_class, ARSPolicy) else [ConstantSchedule(0)]
        with torch_seed(0):
            self.policy: BasePolicy = policy_class(*leading, **arguments)
        self.policy.load_state_dict({name: torch.as_tensor(array) for name, array in frozen["weights"].items()})
        self.policy.set_training_mode(False)
        self.statistics, self.exploration_rate = frozen["statistics"], frozen["exploration_rate"]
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
    def __call__(self, observations: Batch, deterministic: bool, masks: np.ndarray | None = None) -> Law:
        policy, observed, space = self.policy, self.policy.observation_space, self.policy.action_space
        if masks is None and isinstance(policy, MaskableActorCriticPolicy):
            raise ValueError(
                "MaskablePPO acts through action masks, and there are none here, so it would take forbidden actions. "
                "Run it in an environment that has action_masks(), or pass a function that works out the masks from "
                "the observations and returns model.policy.get_distribution(observations, masks).distribution."
            )
        observations = normalise(as_batch(observations, observed), self.statistics, observed)
        if not (deterministic or isinstance(policy, _DETERMINISTIC)):
            return self._stochastic_law(observations, masks)
        law = certain_law(space, self._best_actions(observations, masks))
        if deterministic or not self.exploration_rate:
            return law
        return Mixture(law, uniform_law(space, batch_size(observations), masks), self.exploration_rate)

    def _best_actions(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        if masks is None:
            return self.policy.predict(observations, deterministic=True)[0].reshape(batch_size(observations), -1)
        if isinstance(self.policy, _DETERMINISTIC):
            return np.where(masks, self._scores(as_tensors(observations)).numpy(), -np.inf).argmax(axis=1)[:, None]
        return self._stochastic_law(observations, masks).mode()

    def _scores(self, observations: Batch) -> torch.Tensor:
        """The numbers, one for each Discrete action, of which a greedy policy takes the largest."""
        policy: Any = self.policy
        if isinstance(policy, ARSPolicy):
            return policy.action_net(policy.extract_features(observations, policy.features_extractor))  # type: ignore[arg-type]
        return (
            policy.q_net(observations) if isinstance(policy, DQNPolicy) else policy.quantile_net(observations).mean(1)
        )

    def _stochastic_law(self, observations: Batch, masks: np.ndarray | None) -> Law:
        space, distribution = self.policy.action_space, self._distribution(as_tensors(observations), masks)
        if self.policy.squash_output:
            return Gaussian(space, distribution, squashed=True)
        return allowed_only(as_law(distribution, space, batch_size(observations)), masks)

    def _distribution(self, observations: Batch, masks: np.ndarray | None) -> Any:
        """The torch distribution before any squashing, or a list with one for each component."""
        policy: Any = self.policy
        if isinstance(policy, _MASKABLE):
            own: Any = policy.get_distribution(observations, action_masks=masks)
            return getattr(own, "distributions", None) or own.distribution
        if isinstance(policy, ActorCriticPolicy):
            return policy.get_distribution(observations).distribution
        mean, log_std, more = policy.actor.get_action_dist_params(observations)
        return policy.actor.action_dist.proba_distribution(mean, log_std, **more).distribution
