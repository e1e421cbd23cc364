"""The value networks of policy evaluation. They are SB3 policies only in form: none of them chooses actions."""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import warn
from sb3_tdac.core.networks import Network, Spiral, hidden_sizes, mlp
from sb3_tdac.core.spaces import Batch, centre_and_radius, map_batch
from sb3_tdac.sb3.policy import EncodingPolicy

AUX_WIDTHS = (64, 64)
INPUT_GAIN = 0.3  # under LayerNorm: a faster first layer finds the sharp edges of a value function


class ValuePolicy(EncodingPolicy):
    """
    A network of state values or of action values.

    :param has_level: Whether a value is the network's plus ``level``, a constant that centring learns.
    :param value_net_class: Any smooth module, built as ``cls(observation_space, **value_net_kwargs)``.
    """

    network: nn.Module
    level: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        *,
        action_values: bool = False,
        has_level: bool = False,
        value_net_class: type[nn.Module] | None = None,
        value_net_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        self._check_not_overridden(ValuePolicy, "predict_values")
        if value_net_kwargs and value_net_class is None:
            raise ValueError("value_net_kwargs would be ignored without a module to build. Give value_net_class too.")
        if value_net_class and (kwargs.get("features_extractor_class") or kwargs.get("features_extractor_kwargs")):
            raise ValueError("value_net_class replaces the features extractor. Put the extractor inside your module.")
        self._arguments.update(
            action_values=action_values, value_net_class=value_net_class, value_net_kwargs=value_net_kwargs
        )
        self._arguments["has_level"] = self.has_level = has_level
        self.action_values = action_values
        self.has_heads = action_values and isinstance(action_space, spaces.Discrete)
        self._n_heads = spaces.flatdim(action_space) if self.has_heads else 1
        self._action_encoder = Encoder(action_space)
        self._n_extras = self._action_encoder.size if action_values and not self.has_heads else 0
        self.network = (
            value_net_class(observation_space, **value_net_kwargs or {}) if value_net_class else self._build()
        )
        self.to(self._arguments["dtype"])
        self.register_buffer("level", torch.zeros((), dtype=torch.float64), persistent=has_level)
        if not list(self.parameters()):
            raise ValueError("The value network has no parameters, so it cannot learn. Give it an nn.Parameter.")

    @property
    def value_net(self) -> nn.Module:
        """Maps a batch of observations to values in the environment's units, and holds theta and nothing else."""
        normalises = self._arguments["normalize_observations"] or self._arguments["reward_unit"] or self.has_level
        return self.network if self._arguments["value_net_class"] and not normalises else _ValueNet(self)

    @property
    def sizes(self) -> tuple[int, int]:
        """
        The numbers of the network's inputs, extras included, and of its outputs.

        :meta private:
        """
        return self.encoder.size + self._n_extras, self._n_heads

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value_net":
            raise ValueError(
                "policy.value_net only shows the network, so setting it would have no effect. Pass your module's "
                "class as value_net_class in policy_kwargs."
            )
        super().__setattr__(name, value)

    def forward(self, obs: PyTorchObs, *extras: Tensor) -> Tensor:
        """Values of shape ``(n,)``, or ``(n, n_actions)`` for the values of Discrete actions."""
        outputs = self._outputs(self.network, self._encode(obs), *extras) * self.normalizer.scale + self.level
        return outputs if self.has_heads else outputs[:, 0]

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        """State values of shape ``(n, 1)``, as in A2C."""
        if self.action_values:
            raise ValueError("State values from action values need the target policy. Use model.predict_values.")
        return self(obs)[:, None]

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        raise ValueError("A value network chooses no actions. Use model.predict for the target policy's.")

    def _build(self) -> nn.Module:
        raise NotImplementedError

    def _build_aux(self) -> nn.Module:
        """TDRC's second network. Without LayerNorm its weight decay would flatten it to a constant."""
        flat_class = CombinedExtractor if isinstance(self.observation_space, spaces.Dict) else FlattenExtractor
        return self._mlp(flat_class(self.observation_space), AUX_WIDTHS, nn.LeakyReLU, True, 0.0)  # type: ignore[arg-type]

    def _mlp(self, extractor: Any, widths: Sequence[int], activation_fn: Any, layer_norm: bool, gain: float) -> Network:
        sizes = [extractor.features_dim + self._n_extras, *widths, self._n_heads]
        return Network(extractor, mlp(sizes, activation_fn, layer_norm, gain, INPUT_GAIN))

    def _outputs(self, network: Callable[..., Tensor], encoded: Tensor, extras: Tensor | None = None) -> Tensor:
        more = [extras.to(self.dtype)] if self._n_extras and extras is not None else []
        outputs = network(self._inputs(encoded), *more)
        if outputs.numel() != len(encoded) * self._n_heads:
            raise ValueError(
                f"The value network returned shape {tuple(outputs.shape)} for {len(encoded)} observations. "
                f"Make it return {self._n_heads} value(s) for each."
            )
        return outputs.reshape(len(encoded), self._n_heads)

    def row_values(self, network: Callable[..., Tensor], encoded: Tensor, extras: Tensor, heads: Tensor) -> Tensor:
        """
        ``heads . network(encoded, extras)`` for a network of this layout, in its own units.

        :meta private:
        """
        return (self._outputs(network, encoded, extras) * heads.to(self.dtype)).sum(1)

    @torch.no_grad()
    def values_of(self, *inputs: np.ndarray) -> np.ndarray:
        """
        The values of encoded observations, extras and heads, in the environment's units.

        :meta private:
        """
        values = self.row_values(self.network, *(torch.as_tensor(array, device=self.device) for array in inputs))
        return (values.double() * self.normalizer.scale + self.level).cpu().numpy()

    def action_inputs(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """
        The extras and heads of a batch of actions. State values have one output and no extras. Action values have an
        output for each Discrete action, and ``heads`` is the action one-hot; any other action is an extra input.

        :meta private:
        """
        none, one = np.zeros((len(actions), 0)), np.ones((len(actions), 1))
        if not self.action_values:
            return none, one
        encoded = self._encode_actions(actions)
        return (none, encoded) if self.has_heads else (encoded, one)

    def _encode_actions(self, actions: np.ndarray) -> np.ndarray:
        """One-hot, or scaled to [-1, 1]."""
        centre, radius = centre_and_radius(self.action_space) if isinstance(self.action_space, spaces.Box) else (0, 1)
        return (self._action_encoder(actions) - centre) / radius


class _ValueNet(nn.Module):
    """The network as users see it: raw observations in, the environment's units out."""

    def __init__(self, policy: ValuePolicy) -> None:
        super().__init__()
        self.network = policy.network
        self._policy = [policy]  # in a list, so that it does not become a child

    def forward(self, observations: Batch, *extras: Tensor) -> Tensor:
        policy, weights = self._policy[0], next(self.network.parameters())
        encoded = policy.encoder.tensor(map_batch(partial(torch.as_tensor, device=weights.device), observations))
        inputs = policy.encoder.split(policy.normalizer(encoded).to(weights.dtype))
        outputs = self.network(inputs, *extras) * policy.normalizer.scale + policy.level
        return outputs if policy.has_heads else outputs.reshape(-1)

    def _register(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        warn(
            "Learning calls policy.network, not policy.value_net, so this hook runs only in your own calls of this "
            "object. Put it on policy.network.",
            "hook",
        )
        return method(self, *arguments, **options)

    register_forward_hook = partialmethod(_register, nn.Module.register_forward_hook)  # type: ignore[assignment]
    register_forward_pre_hook = partialmethod(_register, nn.Module.register_forward_pre_hook)  # type: ignore[assignment]
    register_full_backward_hook = partialmethod(_register, nn.Module.register_full_backward_hook)  # type: ignore[assignment]


class LinearPolicy(ValuePolicy):
    """``V(s) = theta . s``, with no bias, from theta = 0. It takes the arguments of :class:`MlpPolicy`'s ``kwargs``."""

    def _build(self) -> nn.Module:
        if isinstance(self.observation_space, spaces.Dict) and not self._arguments["features_extractor_class"]:
            self.features_extractor_class = CombinedExtractor
        extractor = self.make_features_extractor()
        layer = nn.Linear(extractor.features_dim + self._n_extras, self._n_heads, bias=False)
        nn.init.zeros_(layer.weight)
        return Network(extractor, nn.Sequential(layer))

    def _build_aux(self) -> nn.Module:
        return super()._build_aux() if self._arguments["value_net_class"] else self._build()


class MlpPolicy(ValuePolicy):
    """
    A multi-layer perceptron.

    :param net_arch: Hidden widths, as a list or ``dict(vf=[...])``; 64 and 64 by default.
    :param activation_fn: The hidden layers' activation; a leaky ReLU among the tuned defaults, and otherwise tanh.
    :param layer_norm: Whether LayerNorm, without parameters, comes before each activation; on among the tuned defaults.
    :param output_activation_fn: An activation after the last layer.
    :param kwargs: ``dtype``, ``value_net_class``, ``value_net_kwargs``, and SB3's ``features_extractor_class``,
        ``features_extractor_kwargs``, ``normalize_images``, ``optimizer_class`` and ``optimizer_kwargs``.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | None = None,
        *,
        layer_norm: bool | None = None,
        output_activation_fn: type[nn.Module] | None = None,
        **kwargs: Any,
    ) -> None:
        shape = {
            "net_arch": net_arch,
            "activation_fn": activation_fn,
            "layer_norm": layer_norm,
            "output_activation_fn": output_activation_fn,
        }
        for name in shape:
            if kwargs.get("value_net_class") and shape[name] is not None:
                raise ValueError(f"{name} would be ignored, since value_net_class is the network. Remove one of them.")
        self._shape: dict[str, Any] = shape
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self._arguments.update(shape)

    def _widths(self) -> list[int]:
        net_arch = self._shape["net_arch"]
        if net_arch is None:
            return [] if self.features_extractor_class is NatureCNN else [64, 64]
        return hidden_sizes(net_arch, "vf")

    def _build(self) -> nn.Module:
        activation_fn, layer_norm = self._shape["activation_fn"] or nn.Tanh, bool(self._shape["layer_norm"])
        # With normalised rewards a random first output would be large beside the values.
        gain = 0.1 if self._arguments["reward_unit"] else 1.0
        network = self._mlp(self.make_features_extractor(), self._widths(), activation_fn, layer_norm, gain)
        if self._shape["output_activation_fn"]:
            network.layers.append(self._shape["output_activation_fn"]())
        return network

    def _build_aux(self) -> nn.Module:
        if self._arguments["value_net_class"]:
            return super()._build_aux()
        return self._mlp(self.make_features_extractor(), self._widths(), nn.LeakyReLU, True, 0.0)


class CnnPolicy(MlpPolicy):
    """:class:`MlpPolicy` on images, through SB3's ``NatureCNN``."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """:class:`MlpPolicy` on Dict observations, through SB3's ``CombinedExtractor``."""

    default_extractor = CombinedExtractor


class SpiralPolicy(ValuePolicy):
    """
    ``V(s) = (a[s] cos(k theta) + b[s] sin(k theta)) exp(epsilon theta)`` on one-hot states, from theta = 0.
    The defaults are the paper's first example.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        *,
        a: Sequence[float] = (0.94, -0.43, 0.18),
        b: Sequence[float] = (0.21, -0.52, 0.76),
        k: float = 0.866,
        epsilon: float = 0.1,
        **kwargs: Any,
    ) -> None:
        self._shape: dict[str, Any] = {"a": a, "b": b, "k": k, "epsilon": epsilon}
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self._arguments.update(self._shape)

    def _build(self) -> nn.Module:
        extractor = self.make_features_extractor()
        if not len(self._shape["a"]) == len(self._shape["b"]) == extractor.features_dim:
            raise ValueError(f"a and b need an entry for each of the {extractor.features_dim} one-hot components.")
        if self.action_values:
            raise ValueError("A spiral has one value for each state. Use action_values=False.")
        return Network(extractor, nn.Sequential(Spiral(**self._shape, dtype=self._arguments["dtype"])))
