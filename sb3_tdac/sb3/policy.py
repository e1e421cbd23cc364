"""What the SB3 policies of our learners share."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_tdac.core.actions.distributions import ActionDistribution
from sb3_tdac.core.actions.heads import Head
from sb3_tdac.core.checks import MaskCheck, Misfit, ObservationCheck
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import DivergenceError, warn
from sb3_tdac.core.files import atomic_write
from sb3_tdac.core.networks import Network
from sb3_tdac.core.normalization import MODE, OBSERVATIONS, UNTOUCHED, Normalizer
from sb3_tdac.core.spaces import ActionRows, Batch, as_batch, batch_size, by_key, map_batch
from sb3_tdac.core.weights import has_hooks
from sb3_tdac.core.window import Window
from sb3_tdac.kernels.predictor import Predictor

MOST_STATELESS = 2  # calls of `predict` in a row, beyond which the caller is taken to be dropping its state
_STATELESS = (
    "This model has a history, but predict keeps getting no state, so it acts as if every step began an episode. Pass "
    "the state back: action, state = model.predict(observation, state). Where an episode does begin, say so with "
    "episode_start=True."
)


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
        parts = by_key(observation_space).values()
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


class Parts(NamedTuple):
    """
    What an engine needs of a policy.

    :param encoder: That of what the networks see, which with a history is the ``window``.
    """

    actor: nn.Module
    critic: nn.Module
    normalizer: Normalizer
    encoder: Encoder
    head: Head
    action_space: spaces.Space
    window: Window | None

    @property
    def reader(self) -> Encoder:
        """The encoder of the environment's observations."""
        return self.window.encoder if self.window else self.encoder


class ActingPolicy(EncodingPolicy):
    """
    A policy that chooses actions. A subclass builds ``_head``, ``actor`` and ``critic``.

    :param history: The number of earlier steps that the networks see too.
    """

    # The built-in classes, by the names under which files store them. The modules that define them fill this in.
    saved_names: ClassVar[dict[str, type["ActingPolicy"]]] = {}
    actor: Network
    critic: torch.nn.Module
    _head: Head
    uses_kernels = True  # in `predict`, where the actor allows it
    _traced_at: float | None = None  # the sum of the actor's weights when their gradient was first asked for
    _predictor: Predictor | None = None
    _window: Window | None = None
    _n_stateless = 0

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, history: int, **kwargs: Any
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        self.generator = np.random.default_rng()
        if history:
            self._look_back(history)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """As in SB3. With a history, an extractor gets it all as one vector."""
        if self._window is None:
            return super().make_features_extractor()
        if self.features_extractor_class is CombinedExtractor:
            return FlattenExtractor(self._window.space)
        return self.features_extractor_class(self._window.space, **self.features_extractor_kwargs)

    def get_distribution(self, obs: PyTorchObs, action_masks: Any = None) -> ActionDistribution:
        """
        The distribution of actions for a batch of observations.

        :param action_masks: Which actions are allowed, by sb3-contrib's convention: one mask, or one for each row.
        """
        outputs = self.actor(self._inputs(self._encode(obs)))
        if outputs.requires_grad and self._traced_at is None:
            self._traced_at = self._checksum()
        if action_masks is None:
            return self._head(outputs)
        masks = action_masks.cpu().numpy() if isinstance(action_masks, Tensor) else action_masks
        return self._head(outputs, torch.as_tensor(self._checked_masks(masks, len(outputs)), device=outputs.device))

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """As in SB3, with actions of the space's dtype. ``action_masks`` is as in :meth:`get_distribution`."""
        if self._overrides_predict() and action_masks is None:
            actions, state = super().predict(observation, state, episode_start, deterministic)
            return np.asarray(actions, dtype=self.action_space.dtype), state
        if self.training:
            self.set_training_mode(False)
        batch, is_batch = self._checked_observations(observation)
        window, head = self._window, self._head
        if window is None:
            encoded = self.encoder(batch)
        else:
            self._watch_state(state, episode_start)
            encoded = window.recall(window.encoder(batch), state, episode_start)
        masks = None if action_masks is None else self._checked_masks(action_masks, len(encoded))
        uniform = None if deterministic else self.generator.random((len(encoded), head.n_components))
        rows, space = self._choose_rows(encoded, masks, uniform), self.action_space
        if window is not None:
            state = window.rows.actions(rows), encoded
        if space.dtype is None:
            actions = self._rows.actions(rows)
            return actions if is_batch else actions[0], state
        shape = space.shape or ()
        return rows.astype(space.dtype).reshape((-1, *shape) if is_batch else shape), state

    def parts(self) -> Parts:
        """
        What an engine works on.

        :meta private:
        """
        return Parts(
            self.actor, self.critic, self.normalizer, self.encoder, self._head, self.action_space, self._window
        )

    def keep_inputs_if_cloned(self) -> bool:
        """
        An actor that was trained by hand before there were any statistics knows only raw observations, so leave them
        raw for good. Returns whether that was so.

        :meta private:
        """
        normalizer = self.normalizer
        is_fresh = self._traced_at is not None and normalizer.observations and normalizer.counts[OBSERVATIONS] == 0
        if is_cloned := bool(is_fresh and self._traced_at != self._checksum()):
            normalizer.observation_stats[MODE] = UNTOUCHED
        return is_cloned

    def compiled_actor(self) -> Predictor | None:
        """
        The actor as a kernel, if that does just what ``predict`` does.

        :meta private:
        """
        is_plain = type(self).predict is ActingPolicy.predict and "predict" not in vars(self)
        if not (is_plain and self.uses_kernels) or self._overrides_predict():
            return None
        predictor = Predictor(self.parts())
        return predictor if predictor.most_rows else None

    def _current_predictor(self) -> Predictor:
        predictor = self._predictor
        if predictor is None or not predictor.serves(self.actor, self.normalizer):
            predictor = self._predictor = Predictor(self.parts())
        return predictor

    def _overrides_predict(self) -> bool:
        return type(self)._predict is not ActingPolicy._predict

    def _look_back(self, length: int) -> None:
        """From now on the networks see windows."""
        if self._overrides_predict():
            raise ValueError(
                f"{type(self).__name__} overrides _predict, which gets one observation and no history, so it would "
                "have no effect. Override predict instead."
            )
        if isinstance(self.observation_space, spaces.Dict) and self.features_extractor_class is not CombinedExtractor:
            raise ValueError(
                f"With a history the networks get one vector, so {self.features_extractor_class.__name__} would not "
                "find the keys of the Dict. Use MultiInputPolicy without features_extractor_class."
            )
        self._arguments["_history"] = length
        self._window = Window(self.observation_space, self.action_space, length)
        self.encoder = Encoder(self._window.space)
        self.normalizer = Normalizer(
            self.encoder.is_pixel, self._arguments["normalize_observations"], self._arguments["reward_unit"]
        )

    def _watch_state(self, state: Any, episode_start: Any) -> None:
        """A loop's first call has no state either, so only several such calls in a row show a mistake."""
        is_stateless = state is None and (episode_start is None or not np.all(episode_start))
        count = vars(self)["_n_stateless"] = self._n_stateless + 1 if is_stateless else 0
        if count > MOST_STATELESS:
            warn(_STATELESS, "state")

    def _encode(self, observations: Batch) -> Tensor:
        if self._window is not None and np.shape(observations)[-1:] != (self._window.size,):
            raise ValueError(
                "This policy has a history, so observations alone do not decide its actions or its values. Pass "
                "state[1], the histories in the state that predict returns, in their place."
            )
        return super()._encode(observations)

    def _checksum(self) -> float:
        return sum(weights.detach().double().sum().item() for weights in self.actor.parameters())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_predictor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 had another name for the generator."""
        super().__setstate__({"generator": state.get("_generator"), **state})

    @cached_property
    def _rows(self) -> ActionRows:
        return ActionRows(self.action_space)

    @cached_property
    def _checks(self) -> tuple[ObservationCheck, MaskCheck]:
        return ObservationCheck(self.observation_space), MaskCheck(self.action_space)

    def _checked_observations(self, observation: Any) -> tuple[Batch, bool]:
        """As a batch, and whether it was one."""
        space, check = self.observation_space, self._checks[0]
        try:
            if type(observation) is np.ndarray and (observation.shape, observation.dtype) == (space.shape, space.dtype):
                return check.one(observation), False
            if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
                raise ValueError("predict got both results of reset. Pass the observation alone.")
            batch = as_batch(observation, space)
            is_batch = self.is_vectorized_observation(map_batch(np.asarray, observation))
            return check.batch(batch, batch_size(batch)), is_batch
        except Misfit as misfit:
            raise ValueError(f"The policy got {misfit.fact}, so it cannot choose an action.") from None

    def _checked_masks(self, masks: Any, n_rows: int) -> np.ndarray:
        try:
            return self._checks[1](masks, n_rows, shared=True)
        except Misfit as misfit:
            raise ValueError(f"The policy got {misfit.fact}, so it cannot choose an action. {misfit.fix}") from None

    def _choose_rows(self, encoded: np.ndarray, masks: np.ndarray | None, uniform: np.ndarray | None) -> np.ndarray:
        if self.uses_kernels and len(encoded) <= (predictor := self._current_predictor()).most_rows:
            if (actions := predictor(encoded, masks, uniform)) is None:
                raise DivergenceError("The actor's outputs are not finite. Load an earlier checkpoint.")
            return actions
        with torch.no_grad():
            rows, flags, draws = (
                x if x is None else torch.as_tensor(x, device=self.device) for x in (encoded, masks, uniform)
            )
            distribution = self._head(self.actor(self._inputs(rows)), flags)  # type: ignore[arg-type]
            return (distribution.mode() if draws is None else distribution.quantile(draws)).cpu().numpy()

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._choose(self.get_distribution(observation), deterministic)

    def _choose(self, distribution: ActionDistribution, deterministic: bool) -> Tensor:
        mode = distribution.mode()
        if deterministic:
            return mode
        uniform = self.generator.random((len(mode), self._head.n_components))
        return distribution.quantile(torch.as_tensor(uniform, device=mode.device))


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
