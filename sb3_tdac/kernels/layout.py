"""Describes a torch network as data that the kernels can run."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_tdac.core.networks import Network, ScaledLinear, Shift, Spiral
from sb3_tdac.core.weights import FlatWeights, has_hooks

IDENTITY, LEAKY_RELU, TANH, SIGMOID, ELU, SILU, GELU = range(7)
SPIRAL = -1  # in place of an activation: the layer is a whole spiral network

# One record a layer: `activation(norm(gain * W x + b) + shift)`. In the flat weights `W` starts at `offset`, and `b`
# follows. A `norm_epsilon` of 0 means no LayerNorm.
LAYER = np.dtype(
    [
        *((name, np.int64) for name in ("n_in", "n_out", "offset", "has_bias", "is_trained", "activation")),
        *((name, np.float64) for name in ("gain", "slope", "norm_epsilon", "shift")),
    ]
)

# Rows of a workspace `[layer + 1, row, unit]`. `work[0, OUTPUT]` is the input, and `work[-1, ADJOINT]` says which
# combination of the outputs to differentiate.
OUTPUT, NORMED, SLOPE, CURVATURE, ADJOINT, BEFORE, TANGENT, TANGENT_BEFORE, TANGENT_ADJOINT, SHRINK = range(10)

_ACTIVATIONS = {
    nn.Identity: IDENTITY,
    nn.ReLU: LEAKY_RELU,
    nn.LeakyReLU: LEAKY_RELU,
    nn.Tanh: TANH,
    nn.Sigmoid: SIGMOID,
    nn.ELU: ELU,
    nn.SiLU: SILU,
    nn.GELU: GELU,
}


@dataclass
class Unsupported(Exception):
    """Why the kernels cannot run a model. An ``obvious`` reason is one that the user chose, and earns no warning."""

    reason: str
    obvious: bool = False


def describe(network: nn.Module) -> np.ndarray:
    """The layer records of a network. Types must match exactly, since a subclass may compute anything."""
    if type(network) is not Network:
        raise Unsupported(f"{type(network).__name__} is a user's own network", obvious=True)
    _check_extractor(network.features_extractor)
    _check_weights(network)
    for module in network.modules():
        if has_hooks(module) or "forward" in vars(module):
            raise Unsupported(f"a {type(module).__name__} in the network has hooks")
    records: list[np.void] = []
    offset = 0
    for module in network.layers:
        if type(module) in (nn.Linear, ScaledLinear, Spiral):
            records.append(_record(module, offset))
            offset += sum(tensor.numel() for tensor in module.state_dict().values())
        elif not (records and _extend(records[-1], module)):
            raise Unsupported(f"the kernels have no {module!r}")
    if not records or any(below["n_out"] != above["n_in"] for below, above in pairwise(records)):
        raise ValueError("The sizes of the network's layers do not follow on from each other. Make them match.")
    if offset != sum(tensor.numel() for tensor in (*network.parameters(), *network.buffers())):
        raise Unsupported("some layers share their weights, or the network has weights outside its layers")
    return np.array(records, dtype=LAYER)


def _check_extractor(extractor: nn.Module) -> None:
    parts = extractor.extractors.values() if type(extractor) is CombinedExtractor else [extractor]
    if not all(type(part) in (FlattenExtractor, nn.Flatten) for part in parts):
        raise Unsupported(f"{type(extractor).__name__} does more than flatten the observation", obvious=True)


def _check_weights(network: nn.Module) -> None:
    for name, parameter in network.named_parameters():
        if parameter.device.type != "cpu":
            raise Unsupported(f"the model is on {parameter.device}, not the CPU", obvious=True)
        if parameter.dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"{name} is of type {parameter.dtype}")
        if not parameter.requires_grad:
            raise Unsupported(f"{name} is frozen")


def _record(module: nn.Module, offset: int) -> np.void:
    record = np.zeros(1, LAYER)[0]
    record["offset"], record["gain"] = offset, getattr(module, "gain", 1)
    if isinstance(module, Spiral):
        record["n_in"], record["n_out"], record["activation"] = len(module.constants) // 2 - 1, 1, SPIRAL
    else:
        assert isinstance(module.weight, torch.Tensor)
        record["n_out"], record["n_in"] = module.weight.shape
        record["has_bias"] = getattr(module, "bias", None) is not None
        record["is_trained"] = isinstance(module.weight, nn.Parameter)
    return record


def _extend(record: np.void, module: nn.Module) -> bool:
    """Fold a LayerNorm, a shift or an activation into the layer before it, if the kernels have it."""
    if record["activation"] != IDENTITY:
        return False
    if type(module) is Shift:
        record["shift"] += module.amount
        return True
    if type(module) is nn.LayerNorm and module.weight is None and module.eps > 0 and not record["norm_epsilon"]:
        record["shift"] = 0  # which LayerNorm cancels
        record["norm_epsilon"] = module.eps
        return True
    if type(module) not in _ACTIVATIONS or getattr(module, "approximate", "none") != "none":
        return False
    record["activation"] = _ACTIVATIONS[type(module)]
    record["slope"] = getattr(module, "negative_slope", getattr(module, "alpha", 0))
    return True


class CompiledNetwork:
    """
    The arrays that the kernels need for one network.

    :param n_workspaces: How many inputs' activations must be kept at once.
    :param sizes: The numbers of inputs and outputs that the kernels will assume.
    """

    def __init__(self, network: nn.Module, n_workspaces: int, sizes: tuple[int, int] | None = None) -> None:
        self.layers = describe(network)
        if sizes not in (None, found := (int(self.layers[0]["n_in"]), int(self.layers[-1]["n_out"]))):
            raise ValueError(f"The network has {found} inputs and outputs, but the spaces need {sizes}. Resize it.")
        self.flat = FlatWeights(network, fixed=tuple(network.buffers()))
        self.weights = self.flat.storage.numpy()
        width = -(-max(self.layers["n_in"].max(), self.layers["n_out"].max()) // 16) * 16
        shape = (n_workspaces, len(self.layers) + 1, SHRINK + 1, width)
        self.work = torch.zeros(shape, dtype=self.flat.storage.dtype).numpy()  # torch aligns it to a cache line


class TracedNetwork(NamedTuple):
    """
    A network that learns along eligibility traces, with a workspace and a trace for each stream.

    :param scratch: Room for a gradient, and for a few lanes more.
    :param norms: That of each stream's trace.
    """

    layers: np.ndarray
    weights: np.ndarray
    work: np.ndarray
    traces: np.ndarray
    squares: np.ndarray
    scratch: np.ndarray
    norms: np.ndarray
