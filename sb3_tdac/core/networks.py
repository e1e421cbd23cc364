"""The built-in networks."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from sb3_tdac.core.errors import check_count
from sb3_tdac.core.spaces import Batch


class Network(nn.Module):
    """A features extractor followed by layers. ``extra`` inputs, such as actions, join the features."""

    def __init__(self, features_extractor: nn.Module, layers: nn.Sequential) -> None:
        super().__init__()
        self.features_extractor = features_extractor
        self.layers = layers

    def forward(self, observations: Batch, extra: torch.Tensor | None = None) -> torch.Tensor:
        features = self.features_extractor(observations)
        return self.layers(features if extra is None else torch.cat([features, extra], dim=1))


class ScaledLinear(nn.Module):
    """``gain * W x`` with standard normal weights and no bias. A fixed ``W`` is a buffer, and so is never trained."""

    weight: torch.Tensor

    def __init__(self, in_features: int, out_features: int, gain: float, fixed: bool = False) -> None:
        super().__init__()
        self.gain = gain
        weight = torch.randn(out_features, in_features)
        if fixed:
            self.register_buffer("weight", weight)
        else:
            self.weight = nn.Parameter(weight)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.gain * nn.functional.linear(inputs, self.weight)


class Shift(nn.Module):
    """Adds a constant."""

    def __init__(self, amount: float) -> None:
        super().__init__()
        self.amount = amount

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + self.amount


class Spiral(nn.Module):
    """``V(s) = (a[s] cos(k theta) + b[s] sin(k theta)) exp(epsilon theta)`` of a one-hot ``s``, from theta = 0."""

    constants: torch.Tensor

    def __init__(self, a: Sequence[float], b: Sequence[float], k: float, epsilon: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.zeros(1))
        self.register_buffer("constants", torch.tensor([k, epsilon, *a, *b], dtype=dtype))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        k, epsilon = self.constants[:2]
        a, b = self.constants[2:].reshape(2, -1)
        values = (a * torch.cos(k * self.theta) + b * torch.sin(k * self.theta)) * torch.exp(epsilon * self.theta)
        return inputs @ values[:, None]


def mlp(
    sizes: Sequence[int],
    activation_fn: type[nn.Module],
    layer_norm: bool,
    output_gain: float,
    input_gain: float = 1.0,
    shift: float = 0.0,
) -> nn.Sequential:
    """
    Linear layers of the given sizes. LayerNorm, without parameters, comes before each activation.

    :param output_gain: Scales the last layer's first weights.
    :param input_gain: With LayerNorm, scales the first layer's. Below 1, that layer learns faster.
    :param shift: With LayerNorm, is added to its output.
    """
    layers: list[nn.Module] = []
    for n_in, n_out in pairwise(sizes[:-1]):
        norm: list[nn.Module] = [nn.LayerNorm(n_out, elementwise_affine=False)] if layer_norm else []
        norm += [Shift(shift)] if layer_norm and shift else []
        layers += [nn.Linear(n_in, n_out), *norm, activation_fn()]
    for parameter in layers[0].parameters() if layers and layer_norm else ():
        parameter.data *= input_gain
    output = nn.Linear(sizes[-2], sizes[-1])
    output.weight.data *= output_gain
    output.bias.data.zero_()
    return nn.Sequential(*layers, output)


def equation_5(sizes: Sequence[int], activation_fn: type[nn.Module]) -> nn.Sequential:
    """The network that STAC's theorem is about. Each layer's factor ``1 / sqrt(width)`` is applied by the next."""
    if len(sizes) < 3:
        raise ValueError("The network of equation 5 trains only its hidden layers. Give net_arch at least one.")
    layers: list[nn.Module] = []
    gain = 1.0
    for n_in, n_out in pairwise(sizes[:-1]):
        layers += [ScaledLinear(n_in, n_out, gain), activation_fn()]
        gain = 1 / math.sqrt(n_out)
    return nn.Sequential(*layers, ScaledLinear(sizes[-2], sizes[-1], gain**2, fixed=True))


def hidden_sizes(net_arch: Any, key: str) -> list[int]:
    """The widths that any of SB3's forms of ``net_arch`` gives the actor (``"pi"``) or the critic (``"vf"``)."""
    if isinstance(net_arch, list | tuple) and len(net_arch) == 1 and isinstance(net_arch[0], dict):
        net_arch = net_arch[0]
    if isinstance(net_arch, dict):
        if set(net_arch) - {"pi", "vf"} and set(net_arch) - {"pi", "qf"}:
            raise ValueError(f"net_arch has the keys {list(net_arch)}, so some would be ignored. Use 'pi' and 'vf'.")
        net_arch = net_arch.get("qf" if key == "vf" and "qf" in net_arch else key, [])
    if not isinstance(net_arch, list | tuple):
        raise ValueError(f"net_arch is {net_arch!r}. Use a list of widths, or dict(pi=[...], vf=[...]).")
    return [check_count("A width in net_arch", width) for width in net_arch]
