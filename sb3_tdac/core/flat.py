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
        self.storage = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        self.vector = self.storage[: sum(parameter.numel() for parameter in self.parameters)]
        for tensor, view in zip(tensors, self.storage.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.data = view.view(tensor.shape)
        self._slots: list[tuple[dict, str]] = [
            (owner._parameters, name) for owner in module.modules() for name, _ in owner.named_parameters(recurse=False)
        ]
        self._bound_addresses = self._addresses()
        self._trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        self.trainable = self._join({p: torch.ones_like(p) for p in self._trained})

    def is_bound(self) -> bool:
        """``vector_to_parameters``, ``share_memory`` and the like give parameters new storage without a word."""
        return self._addresses() == self._bound_addresses

    def _addresses(self) -> list[int]:
        return [slots[name].data_ptr() for slots, name in self._slots]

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
