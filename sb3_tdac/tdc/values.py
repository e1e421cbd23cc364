"""A network's values of observations. Under action values, a state's is the mean over the target's actions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sb3_tdac.core.actions.laws import Point
from sb3_tdac.core.jacobian import row_gradients
from sb3_tdac.core.spaces import Batch, batch_size, take
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.tdc.block import target_inputs
from sb3_tdac.tdc.parts import Parts

ACTION_DRAWS = 64  # that stand for a stochastic target's action, where the actions cannot be listed
SMALL_NETWORK = 256  # parameters; release 0.1.0 linearised such a network whole, and any other in its last layer


class Values(NamedTuple):
    """
    Values are in the environment's units, and observations are as the network sees them.

    :param as_raw: Turns those into the observations that the target takes.
    :param block_rows: The most states to work on at once.
    """

    parts: Parts
    target: BoundPolicy
    as_raw: Callable[[Batch], Batch]
    block_rows: int

    def of_states(self, observations: Batch) -> np.ndarray:
        blocks = self._state_inputs(observations)
        return np.concatenate([np.mean([self._values(*draw) for draw in draws], axis=0) for draws in blocks])

    def of_actions(self, observations: Batch, actions: np.ndarray) -> np.ndarray:
        return self._values(self.parts.encoder(observations), *self.parts.action_inputs(actions))

    def mean_gradient(self, observations: Batch) -> np.ndarray:
        """That of the mean state value, in the weights that a summary saved by release 0.1.0 refers to."""
        network, total = self.parts.network, np.zeros(())
        for draws in self._state_inputs(observations):
            for draw in draws:
                rows = row_gradients(network, _linearised_names(network), self.parts.values, *self._tensors(draw))
                total = total + rows.double().cpu().numpy().sum(axis=0) / len(draws)
        return total / batch_size(observations)

    def _state_inputs(self, observations: Batch) -> Iterator[list[tuple[np.ndarray, ...]]]:
        """For each block of observations, the sets of network inputs whose mean value is V(s)."""
        parts, target = self.parts, self.target
        for first in range(0, batch_size(observations), self.block_rows):
            block = take(observations, slice(first, first + self.block_rows))
            encoded = parts.encoder(block)
            if not parts.action_values:
                yield [(encoded, *parts.action_inputs(encoded))]
                continue
            law = target(self.as_raw(block))
            n_draws = 1 if parts.has_heads or isinstance(law, Point) else ACTION_DRAWS
            # Fixed, evenly spread draws make the result repeatable and leave the model's generators alone.
            ranks = target.uniform(n_draws, np.random.default_rng(0)).argsort(axis=0)
            draws = [np.tile((rank + 0.5) / n_draws, (len(encoded), 1)) for rank in ranks]
            yield [(encoded, *target_inputs(parts, target, law, draw.copy)) for draw in draws]

    @torch.no_grad()
    def _values(self, *inputs: np.ndarray) -> np.ndarray:
        values = self.parts.values(self.parts.network, *self._tensors(inputs))
        return (values.double() * self.parts.normalizer.scale).cpu().numpy()

    def _tensors(self, inputs: tuple[np.ndarray, ...]) -> list[Tensor]:
        device = next(self.parts.network.parameters()).device
        return [torch.as_tensor(array, device=device) for array in inputs]


def _linearised_names(network: nn.Module) -> list[str]:
    trained = {name: weights for name, weights in network.named_parameters() if weights.requires_grad}
    if sum(weights.numel() for weights in trained.values()) <= SMALL_NETWORK:
        return list(trained)
    names: list[str] = []
    for name in reversed(trained):
        names.append(name)
        if trained[name].ndim > 1:
            break
    return names
