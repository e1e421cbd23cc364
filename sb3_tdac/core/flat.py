"""A network's parameters as one vector."""

import torch
from torch import nn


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
