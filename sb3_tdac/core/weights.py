"""A network's weights: as one vector, their gradients row by row, and noticing that a user has changed them."""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor, nn

_CONTENTS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
_flags = attrgetter("requires_grad", "_backward_hooks")


class FlatWeights:
    """
    Makes the parameters of a module views of one vector, so that a write to either is seen in both.

    :param fixed: Constants that the kernels read. They follow the parameters in ``storage``.
    """

    def __init__(self, module: nn.Module, fixed: tuple[torch.Tensor, ...] = ()) -> None:
        self.parameters = list(module.parameters())
        tensors = [*self.parameters, *fixed]
        self.storage = _shared_storage(tensors)
        self.vector = self.storage[: sum(parameter.numel() for parameter in self.parameters)]
        self._trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        self.trainable = self._join({p: torch.ones_like(p) for p in self._trained})

    def gradient(self, output: torch.Tensor, create_graph: bool = False) -> torch.Tensor:
        """The gradient of a scalar; 0 for weights that are frozen or play no part."""
        if not (output.requires_grad and self._trained):
            return torch.zeros_like(self.vector)
        parts = torch.autograd.grad(
            output, self._trained, create_graph=create_graph, retain_graph=True, materialize_grads=True
        )
        return self._join(dict(zip(self._trained, parts, strict=True)))

    def set_gradient(self, gradient: torch.Tensor) -> None:
        """Hand a gradient to a torch optimizer."""
        for parameter, part in zip(self.parameters, gradient.split([p.numel() for p in self.parameters]), strict=True):
            parameter.grad = part.view_as(parameter) if parameter.requires_grad else None

    def _join(self, parts: dict[nn.Parameter, torch.Tensor]) -> torch.Tensor:
        return torch.cat([(parts[p] if p in parts else torch.zeros_like(p)).reshape(-1) for p in self.parameters])


def _shared_storage(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One vector of which all are views. If there is one already it stays, since others may hold it."""
    sizes, first = [tensor.numel() for tensor in tensors], tensors[0].detach()
    if first.untyped_storage().nbytes() == sum(sizes) * first.element_size():
        storage = first.as_strided((sum(sizes),), (1,), 0)
        pairs = zip(tensors, storage.split(sizes), strict=True)
        if all(tensor.data_ptr() == view.data_ptr() and tensor.is_contiguous() for tensor, view in pairs):
            return storage
    with torch.inference_mode(False):  # Weights made in that mode could never be trained.
        storage = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        for tensor, view in zip(tensors, storage.split(sizes), strict=True):
            tensor.data = view.view(tensor.shape)
    return storage


def row_gradients(network: nn.Module, names: list[str], value: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """
    A matrix with one gradient for each row, with respect to the named parameters.

    :param value: Takes a function that stands for the network, then a batch of each of ``rows``; returns values.
    """

    def one_value(parameters: dict[str, Tensor], *row: Tensor) -> Tensor:
        def stand_in(*inputs: object) -> Tensor:
            return torch.func.functional_call(network, parameters, inputs)

        return value(stand_in, *(part[None] for part in row)).sum()

    chosen = {name: network.get_parameter(name).detach() for name in names}
    gradient = torch.func.grad(one_value)
    with torch.no_grad():
        try:
            parts = torch.func.vmap(gradient, in_dims=(None, *[0] * len(rows)))(chosen, *rows)
        except RuntimeError:  # The network branches on its data, which vmap cannot follow.
            each = [gradient(chosen, *row) for row in zip(*rows, strict=True)]
            parts = {name: torch.stack([one[name] for one in each]) for name in names}
    return torch.cat([parts[name].reshape(len(rows[0]), -1) for name in names], dim=1)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module, or differentiating by its own weights, runs a user's hook."""
    own = [getattr(module, name) for name in _HOOKS]
    return any([*own, *_GLOBAL_HOOKS, *(_flags(weights)[1] for weights in module.parameters(recurse=False))])


class Watch:
    """
    Kernels work on the memory of a network as it was when they were bound. Freezing a weight, adding a hook, replacing
    a layer, and calls such as ``vector_to_parameters`` that give weights new memory, all change that without a word.
    """

    def __init__(self, *roots: nn.Module) -> None:
        modules = [module for root in roots for module in root.modules()]
        self._tables = [table.values() for module in modules for name in _CONTENTS if (table := getattr(module, name))]
        self._hooks = [*_GLOBAL_HOOKS, *(getattr(module, name) for module in modules for name in _HOOKS)]
        self._parameters = [weights for root in roots for weights in root.parameters()]
        self._tensors = [*self._parameters, *(buffer for root in roots for buffer in root.buffers())]
        self._modules = modules  # Keeps them alive, so that no new one takes the same id.
        self._seen = self._look()

    def has_changed(self) -> bool:
        return self._look() != self._seen

    def _look(self) -> tuple:
        return (
            any(self._hooks),
            list(map(id, chain.from_iterable(self._tables))),
            list(map(torch.Tensor.data_ptr, self._tensors)),
            list(map(_flags, self._parameters)),
        )
