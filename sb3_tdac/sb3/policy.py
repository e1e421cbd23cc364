"""What the policies of both learners share."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac.core.actions.distributions import ActionDistribution
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.files import atomic_write
from sb3_tdac.core.networks import Network
from sb3_tdac.core.normalization import Normalizer
from sb3_tdac.core.spaces import Batch, map_batch
from sb3_tdac.core.watch import has_hooks


class EncodingPolicy(BasePolicy):
    """A policy that takes raw observations, and encodes and normalises them itself."""

    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        normalize_observations: bool = False,
        reward_unit: float = 0.0,
        dtype: torch.dtype = torch.float32,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype is {dtype!r}, which is not supported. Use torch.float32 or torch.float64.")
        parts = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
        if any(isinstance(part, spaces.MultiDiscrete) and part.nvec.ndim > 1 for part in parts):
            raise ValueError(
                f"{observation_space} has a MultiDiscrete with more than one axis, which SB3's networks cannot read. "
                "Wrap the environment in gymnasium.wrappers.FlattenObservation."
            )
        if optimizer_kwargs and optimizer_class is None:
            raise ValueError("optimizer_kwargs would be ignored, since step_rule is used. Give optimizer_class too.")
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self.default_extractor,
            dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        self._arguments = arguments
        self.encoder = Encoder(observation_space, normalize_images)
        self.normalizer = Normalizer(self.encoder.is_pixel, normalize_observations, reward_unit)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property  # type: ignore[override]
    def features_extractor(self) -> torch.nn.Module | None:
        """That of the first network: the actor's, or the value network's."""
        return next((child.features_extractor for child in self.children() if isinstance(child, Network)), None)

    @features_extractor.setter
    def features_extractor(self, extractor: Any) -> None:
        """SB3's constructor assigns ``None``."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith("features_extractor") and value is not None:
            raise ValueError(
                f"Each network holds its own extractor, so setting policy.{name} would have no effect. "
                "Set that of a network, such as policy.actor.features_extractor."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 had another name for the encoder."""
        super().__setstate__({"encoder": state.get("_encoder"), **state})

    def extract_features(self, obs: PyTorchObs, features_extractor: Any = None) -> torch.Tensor:  # type: ignore[override]
        """The features of raw observations, after the policy's own normalisation."""
        return (features_extractor or self.features_extractor)(self._inputs(self._encode(obs)))  # type: ignore[misc]

    def save(self, path: str) -> None:
        with atomic_write(path) as file:
            torch.save({"state_dict": self.state_dict(), "data": self._get_constructor_parameters()}, file)

    def load_from_vector(self, vector: np.ndarray) -> None:
        """SB3's would round float64 weights to float32, and share memory with ``vector``."""
        sizes = [parameter.numel() for parameter in self.parameters()]
        if np.shape(vector) != (sum(sizes),):
            raise ValueError(f"The vector has shape {np.shape(vector)}. Give one number a parameter: ({sum(sizes)},).")
        for parameter, part in zip(self.parameters(), torch.as_tensor(np.array(vector)).split(sizes), strict=True):
            parameter.data.copy_(part.view_as(parameter))

    def _check_not_overridden(self, base: type, *methods: str) -> None:
        """The updates work on the networks directly, so they would ignore a subclass's version of these methods."""
        for name in methods:
            if getattr(type(self), name) is not getattr(base, name):
                raise ValueError(
                    f"{type(self).__name__} overrides {name}, which the update does not call, so it would have no "
                    "effect on learning. Put the change in a features extractor or in the networks."
                )

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**self._arguments, "dtype": self.dtype}

    def _encode(self, observations: Batch) -> torch.Tensor:
        return self.encoder.tensor(map_batch(lambda part: torch.as_tensor(part, device=self.device), observations))

    def _inputs(self, encoded: torch.Tensor) -> Batch:
        """What a network takes. Normalising comes before the cast, so a large offset costs no precision."""
        return self.encoder.split(self.normalizer(encoded).to(self.dtype))


class ActingPolicy(EncodingPolicy):
    """A policy of this package that chooses actions. It has A2C's ``get_distribution``."""

    # The built-in classes, by the names under which files store them. The module that defines them fills this in.
    saved_names: ClassVar[dict[str, type["ActingPolicy"]]] = {}

    def get_distribution(self, obs: PyTorchObs, action_masks: Any = None) -> ActionDistribution:
        raise NotImplementedError


def pitfalls(policy: torch.nn.Module, wrapper: VecNormalize | None) -> Iterator[tuple[str, str]]:
    """A warning, and its kind, for each thing in a user's set-up that will not do what they expect."""
    names = {kind.__name__ for module in policy.modules() for kind in type(module).__mro__}
    if found := [layer for layer in ("BatchNorm", "Dropout") if any(layer in name for name in names)]:
        yield (
            f"The policy has {' and '.join(found)}, but it learns in evaluation mode, where Dropout drops nothing and "
            "BatchNorm keeps its statistics. Use LayerNorm instead.",
            "training_mode",
        )
    if has_hooks(policy) and not has_hooks(torch.nn.Module()):
        yield (
            "Learning calls the policy's networks, not the policy, so a hook on the policy does not run. "
            "Put it on one of the networks, such as policy.actor.",
            "hook",
        )
    if wrapper is not None and wrapper.norm_reward and wrapper.training and wrapper.gamma >= 1:
        yield (
            "VecNormalize has gamma=1, so it divides rewards by the size of their undiscounted sum, and they "
            "shrink to nothing as episodes grow. Give it norm_reward=False; the model can scale rewards itself.",
            "vanishing_rewards",
        )
