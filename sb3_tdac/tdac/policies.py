"""TDAC's actor and critics."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_tdac.core.actions.amounts import make_amount_head, squashed
from sb3_tdac.core.errors import check_count, check_range
from sb3_tdac.core.networks import Network, hidden_sizes, mlp
from sb3_tdac.sb3.policy import ActingPolicy

WIDTHS = {4: 32, 16: 64, math.inf: 128}  # of the default layers, by the most numbers in an observation
OUTPUT_GAIN = 0.1


class MlpPolicy(ActingPolicy):
    """
    An actor, and action-value critics that share no weights with it or each other. Observations are raw; actions and
    values are in the environment's units.

    A critic takes the observation and the amounts. It has an output for each value of each discrete choice, and an
    action's value is the mean of those that it picks (Seyde et al., 2023).

    :param net_arch: Hidden widths, as a list or ``dict(pi=[...], qf=[...])``. By default there are two layers: of 32
        for an observation of at most 4 numbers, of 64 for at most 16, and otherwise of 128.
    :param activation_fn: The hidden layers' activation.
    :param layer_norm: Whether LayerNorm, without parameters, comes before each activation.
    :param n_critics: The least of their values is the target.
    :param log_std_init: Log of the Gaussian's first spread, before it is squashed.
    :param share_features_extractor: Only False is possible.
    :param kwargs: ``dtype``, and SB3's ``features_extractor_class``, ``features_extractor_kwargs`` and
        ``normalize_images``.
    """

    critic: nn.ModuleList
    level: Tensor
    sees_departures: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        *,
        layer_norm: bool = True,
        n_critics: int = 2,
        log_std_init: float = 0.0,
        share_features_extractor: bool = False,
        _history: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, _history, **kwargs)
        self._check_not_overridden(MlpPolicy, "get_distribution", "predict_values")
        if share_features_extractor:
            raise ValueError("TDAC's actor and critics share no weights. Use share_features_extractor=False.")
        if self.optimizer_class is not None:
            raise ValueError("TDAC has its own Adam, so optimizer_class would be ignored. Leave it out.")
        if net_arch is None:
            n_numbers = len(self.encoder.columns())
            net_arch = [next(width for most, width in WIDTHS.items() if n_numbers <= most)] * 2
        self.net_arch, self.activation_fn = net_arch, activation_fn
        self._arguments.update(net_arch=net_arch, activation_fn=activation_fn, layer_norm=layer_norm)
        self._arguments.update(n_critics=n_critics, log_std_init=log_std_init)
        self._head = head = make_amount_head(action_space, math.exp(check_range("log_std_init", log_std_init, -20, 5)))
        n_amounts = sum(part.n_components for part in head.parts if part.is_box)

        def build(key: str, n_extra: int, n_outputs: int) -> Network:
            extractor = self.make_features_extractor()
            sizes = [extractor.features_dim + n_extra, *hidden_sizes(net_arch, key), n_outputs]
            return Network(extractor, mlp(sizes, activation_fn, layer_norm, OUTPUT_GAIN))

        self.actor = build("pi", 0, head.n_outputs)
        n_critics = check_count("n_critics", n_critics)
        self.critic = nn.ModuleList(build("vf", n_amounts, max(head.n_flags, 1)) for _ in range(n_critics))
        self.register_buffer("level", torch.zeros(()))  # What centring has taken off every value.
        self.register_buffer("sees_departures", torch.zeros(()))  # It is 1 if critics take amounts less the actor's.
        self.to(self._arguments["dtype"])

    def predict_values(self, obs: PyTorchObs, action_masks: Any = None) -> Tensor:
        """The critics' mean discounted value of the deterministic action, of shape ``(n, 1)``."""
        inputs = self._inputs(self._encode(obs))
        actions = self.get_distribution(obs, action_masks).mode().detach().flatten(0).cpu().numpy()
        components = self._head.components(self.action_space)
        amounts, picks = critic_inputs(components, actions.reshape(-1, len(components)), self.level)
        amounts = amounts - self.sees_departures * own_amounts(components, self.actor(inputs).detach())
        values = torch.stack([(critic(inputs, amounts) * picks).sum(1, keepdim=True) for critic in self.critic])
        return values.mean(0) * self.normalizer.scale + self.level

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        """Actions, as in SAC."""
        return self._predict(obs, deterministic)


def critic_inputs(components: np.ndarray, actions: np.ndarray, like: Tensor) -> tuple[Tensor, Tensor]:
    """For rows of actions: their amounts as a critic takes them, and the weight of each of its outputs."""
    is_choice = components["n_values"] > 0
    amounts = squashed(components[~is_choice], actions[:, ~is_choice])
    picks = np.ones((len(actions), 1))
    if is_choice.any():
        picks = np.zeros((len(actions), components["n_values"].sum()))
        chosen = components["mask_at"] + actions - components["low"]
        np.put_along_axis(picks, chosen[:, is_choice].astype(int), 1 / is_choice.sum(), axis=1)
    return torch.as_tensor(amounts).to(like), torch.as_tensor(picks).to(like)


def own_amounts(components: np.ndarray, outputs: Tensor) -> Tensor:
    """The amounts at the means in an actor's outputs, on a critic's scale."""
    return outputs[:, components["at"][components["n_values"] == 0]].tanh()


class CnnPolicy(MlpPolicy):
    """:class:`MlpPolicy` on images, through SB3's ``NatureCNN``."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """:class:`MlpPolicy` on Dict observations, through SB3's ``CombinedExtractor``."""

    default_extractor = CombinedExtractor


ActingPolicy.saved_names.update({f"tdac.{kind.__name__}": kind for kind in (MlpPolicy, CnnPolicy, MultiInputPolicy)})
