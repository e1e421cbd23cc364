"""STAC's actor and critic."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_tdac.core.actions.distributions import ActionDistribution
from sb3_tdac.core.actions.heads import make_head
from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.checks import MaskCheck, Misfit, ObservationCheck
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import DivergenceError, check_choice, check_flag, check_range, warn
from sb3_tdac.core.networks import Network, equation_5, hidden_sizes, mlp
from sb3_tdac.core.normalization import MODE, OBSERVATIONS, UNTOUCHED, Normalizer
from sb3_tdac.core.spaces import Batch, as_batch, batch_size, map_batch
from sb3_tdac.core.window import Window
from sb3_tdac.sb3.policy import ActingPolicy
from sb3_tdac.stac.engine import Parts
from sb3_tdac.stac.holding import recall
from sb3_tdac.stac.predictor import Predictor

# The actor starts near uniform. Lowering its normalised units leaves about 30% of them active, so that an update in
# one state disturbs the actions in others less.
ACTOR = {"output_gain": 0.1, "input_gain": 0.6, "shift": -0.5}
CRITIC = {"output_gain": 1.0}
MOST_STATELESS = 2  # calls of `predict` in a row, beyond which the caller is taken to be dropping its state
_STATELESS = (
    "This model has a history, but predict keeps getting no state, so it acts as if every step began an episode. Pass "
    "the state back: action, state = model.predict(observation, state). Where an episode does begin, say so with "
    "episode_start=True."
)


class MlpPolicy(ActingPolicy):
    """
    An actor and a critic that share no weights. Observations are raw; actions and values are in the environment's
    units.

    :param net_arch: Hidden widths, as a list or ``dict(pi=[...], vf=[...])``. By default there are two layers of
        64, or of 32 if STAC is given an observation of at most 8 numbers.
    :param activation_fn: The hidden layers' activation.
    :param layer_norm: Whether LayerNorm, without parameters, comes before each activation of an ordinary network.
    :param network: ``"mlp"``, or ``"equation_5"`` for the paper's network with its fixed output layer.
    :param log_std_init: Log of the Gaussian's first spread, as a share of half the action range. If it is not given,
        STAC first looks for the part of a wide range that matters.
    :param learn_std: False keeps the spread at that value.
    :param gate: Whether the actor first decides whether to do anything at all, as a fixed charge calls for. Nothing
        is 0 in every component, or the first of discrete values. STAC's default networks have a gate for whole
        amounts from 0, and for discrete components with over 1,000 combinations.
    :param ortho_init: Whether to draw orthogonal weights, with A2C's gains.
    :param share_features_extractor: Only False is possible.
    :param kwargs: ``dtype``, and SB3's ``features_extractor_class``, ``features_extractor_kwargs``,
        ``normalize_images``, ``optimizer_class`` and ``optimizer_kwargs``.
    """

    uses_kernels = True  # in `predict`, where the actor allows it
    _traced_at: float | None = None  # the sum of the actor's weights when their gradient was first asked for
    _predictor: Predictor | None = None
    _window: Window | None = None
    _n_stateless = 0

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.LeakyReLU,
        *,
        layer_norm: bool = True,
        network: str = "mlp",
        log_std_init: float = -0.2,
        learn_std: bool = True,
        gate: bool = False,
        ortho_init: bool = False,
        share_features_extractor: bool = False,
        _first_radius: float = math.inf,
        _history: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        self._check_not_overridden(MlpPolicy, "get_distribution", "predict_values", "evaluate_actions")
        check_choice("network", network, ("mlp", "equation_5"))
        if share_features_extractor:
            raise ValueError("STAC's actor and critic share no weights. Use share_features_extractor=False.")
        if ortho_init and network == "equation_5":
            raise ValueError("The network of equation 5 has standard normal weights. Use ortho_init=False.")
        if net_arch is None:
            net_arch = [] if self.features_extractor_class is NatureCNN else [64, 64]
        self.net_arch, self.activation_fn = net_arch, activation_fn
        self._arguments.update(net_arch=net_arch, activation_fn=activation_fn, layer_norm=layer_norm, network=network)
        self._arguments.update(log_std_init=log_std_init, learn_std=learn_std, ortho_init=ortho_init)
        self._arguments.update({"_first_radius": _first_radius} if _first_radius < math.inf else {})
        self._arguments.update({"gate": True} if gate else {})
        if _history:
            self._look_back(_history)
        std = math.exp(check_range("log_std_init", log_std_init, -20, 5))
        self._head = make_head(action_space, std, learn_std, _first_radius, check_flag("gate", gate))
        self.generator = np.random.default_rng()

        def build(key: str, n_outputs: int, ortho_gain: float, shape: dict[str, float]) -> Network:
            extractor = self.make_features_extractor()
            sizes = [extractor.features_dim, *hidden_sizes(net_arch, key), n_outputs]
            if network == "equation_5":
                return Network(extractor, equation_5(sizes, activation_fn))
            built = Network(extractor, mlp(sizes, activation_fn, layer_norm, **shape))
            if ortho_init:
                built.apply(lambda module: self.init_weights(module, math.sqrt(2)))
                self.init_weights(built.layers[-1], ortho_gain)
            return built

        self.actor = build("pi", self._head.n_outputs, 0.01, ACTOR)
        self.critic = build("vf", 1, 1.0, CRITIC)
        self.to(self._arguments["dtype"])

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """As in SB3. With a history, an extractor gets it all as one vector."""
        if self._window is None:
            return super().make_features_extractor()
        if self.features_extractor_class is CombinedExtractor:
            return FlattenExtractor(self._window.space)
        return self.features_extractor_class(self._window.space, **self.features_extractor_kwargs)

    @property
    def pi_features_extractor(self) -> nn.Module:
        return self.actor.features_extractor

    @property
    def vf_features_extractor(self) -> nn.Module:
        return self.critic.features_extractor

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

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        """The critic's values, of shape ``(n, 1)``. With ``gamma=1`` only their differences mean anything."""
        return self.critic(self._inputs(self._encode(obs))) * self.normalizer.scale

    def evaluate_actions(
        self, obs: PyTorchObs, actions: Tensor, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The values, the log-probabilities of ``actions``, and the entropies."""
        distribution = self.get_distribution(obs, action_masks)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    def forward(
        self, obs: PyTorchObs, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Actions, values and the actions' log-probabilities, as in A2C."""
        distribution = self.get_distribution(obs, action_masks)
        actions = self._choose(distribution, deterministic)
        log_prob = distribution.log_prob(actions)
        return actions.to(self.dtype) if actions.is_floating_point() else actions, self.predict_values(obs), log_prob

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
            encoded = recall(window, window.encoder(batch), state, episode_start)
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

    def _overrides_predict(self) -> bool:
        return type(self)._predict is not MlpPolicy._predict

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
        if self.uses_kernels:
            predictor = self._predictor
            if predictor is None or not predictor.serves(self.actor, self.normalizer):
                predictor = self._predictor = Predictor(self.parts())
            if len(encoded) <= predictor.most_rows:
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


class CnnPolicy(MlpPolicy):
    """:class:`MlpPolicy` on images, through SB3's ``NatureCNN``."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """:class:`MlpPolicy` on Dict observations, through SB3's ``CombinedExtractor``."""

    default_extractor = CombinedExtractor


ActingPolicy.saved_names.update(MlpPolicy=MlpPolicy, CnnPolicy=CnnPolicy, MultiInputPolicy=MultiInputPolicy)
