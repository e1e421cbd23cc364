"""STAC's actor and critic."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_tdac.core.actions.amounts import AmountHead, squashed
from sb3_tdac.core.actions.heads import ActionHead, GatedHead, MixedHead
from sb3_tdac.core.errors import check_choice, check_flag, check_range
from sb3_tdac.core.networks import Network, equation_5, hidden_sizes, mlp
from sb3_tdac.core.spaces import COMPOSITE
from sb3_tdac.sb3.policy import ActingPolicy
from sb3_tdac.stac.tuning import ACTOR, CRITIC, FIRST_AMOUNT, FIRST_SPREAD, is_wide
from tdac_envs.vectors import parts_of


class MlpPolicy(ActingPolicy):
    """
    An actor and a critic that share no weights. Observations are raw; actions and values are in the environment's
    units.

    :param net_arch: Hidden widths, as a list or ``dict(pi=[...], vf=[...])``. By default there are two layers of
        64, or of 32 if STAC is given an observation of at most 8 numbers.
    :param activation_fn: The hidden layers' activation.
    :param layer_norm: Whether LayerNorm, without parameters, comes before each activation of an ordinary network.
    :param network: ``"mlp"``, or ``"equation_5"`` for the paper's network with its fixed output layer.
    :param log_std_init: Log of the Gaussian's first spread, as a share of half the action range. If it is given, a
        wide range stays on a linear scale.
    :param learn_std: False keeps the spread at that value.
    :param gate: Whether the actor first decides whether to do anything at all, as a fixed charge calls for. Nothing
        is 0 in every component, or the first of discrete values. STAC has one by default for amounts, and for
        discrete components with over 1,000 combinations.
    :param ortho_init: Whether to draw orthogonal weights, with A2C's gains.
    :param share_features_extractor: Only False is possible.
    :param kwargs: ``dtype``, and SB3's ``features_extractor_class``, ``features_extractor_kwargs``,
        ``normalize_images``, ``optimizer_class`` and ``optimizer_kwargs``.
    """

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
        _log_scale: bool = False,
        _history: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, _history, **kwargs)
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
        self._arguments.update(gate=gate, _first_radius=_first_radius, _log_scale=_log_scale)
        std = math.exp(check_range("log_std_init", log_std_init, -20, 5))
        heads = [
            AmountHead(part, FIRST_SPREAD, is_gated=True)
            if _log_scale and isinstance(part, spaces.Box) and is_wide(part)
            else ActionHead(part, std, learn_std, _first_radius)
            for part in parts_of(action_space)
        ]
        head = MixedHead(heads) if isinstance(action_space, COMPOSITE) else heads[0]
        self._head = GatedHead(head, action_space) if check_flag("gate", gate) else head
        if _log_scale:  # Weights for a linear scale have the same shapes, and must not load in silence.
            self.register_buffer("log_scale", torch.ones(()))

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
        if _log_scale:
            self._start_small(self.actor.layers[-1].get_parameter("bias").data)
        self.to(self._arguments["dtype"])

    def _start_small(self, biases: Tensor) -> None:
        """Large amounts could flood the user's system, so an untrained policy seldom takes them."""
        table = self._head.components(self.action_space)
        table = table[table["unit"] > 0]
        least, greatest = (
            np.arctanh(squashed(table, np.full(len(table), end))) for end in (-FIRST_AMOUNT, FIRST_AMOUNT)
        )
        biases[table["at"].tolist()] = torch.as_tensor(np.clip(0, least, greatest)).to(biases)

    @property
    def pi_features_extractor(self) -> nn.Module:
        return self.actor.features_extractor

    @property
    def vf_features_extractor(self) -> nn.Module:
        return self.critic.get_submodule("features_extractor")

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


class CnnPolicy(MlpPolicy):
    """:class:`MlpPolicy` on images, through SB3's ``NatureCNN``."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """:class:`MlpPolicy` on Dict observations, through SB3's ``CombinedExtractor``."""

    default_extractor = CombinedExtractor


ActingPolicy.saved_names.update(MlpPolicy=MlpPolicy, CnnPolicy=CnnPolicy, MultiInputPolicy=MultiInputPolicy)
