"""Gradients of a network's value, one row of inputs at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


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
