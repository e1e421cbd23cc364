"""Noticing, in a few microseconds, that a user has changed a network."""

from itertools import chain
from operator import attrgetter

import torch
from torch import nn

_CONTENTS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
_flags = attrgetter("requires_grad", "_backward_hooks")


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
