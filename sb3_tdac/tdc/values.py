"""A network's state values, which for action values are means over the target policy's actions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from sb3_tdac.core.jacobian import row_gradients
from sb3_tdac.core.spaces import Batch, batch_size, take
from sb3_tdac.tdc.block import target_inputs
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.sources import as_raw

if TYPE_CHECKING:
    from sb3_tdac.tdc.evaluation import PolicyEvaluation

ACTION_DRAWS = 64  # that stand for a stochastic target's action, where the actions cannot be listed
SMALL_NETWORK = 256  # parameters; release 0.1.0 linearised such a network whole, and any other in its last layer


def state_values(model: "PolicyEvaluation", observations: Batch) -> np.ndarray:
    values = [[model._network._numpy_values(*draw) for draw in part] for part in _state_inputs(model, observations)]
    return np.concatenate([np.mean(part, axis=0) for part in values])


def _state_inputs(model: "PolicyEvaluation", observations: Batch) -> Iterator[list[tuple[np.ndarray, ...]]]:
    """For each block of observations, the sets of network inputs whose mean value is V(s)."""
    policy = model._network
    for first in range(0, batch_size(observations), model._block_rows):
        part = take(observations, slice(first, first + model._block_rows))
        encoded = policy.encoder(part)
        if not policy.action_values:
            yield [(encoded, *policy._extras_and_heads(encoded))]
            continue
        target = model._target
        law = target(as_raw(model, part))
        n_draws = 1 if policy._has_heads or not (law.has_density or target.fixed.epsilon) else ACTION_DRAWS
        # Fixed, evenly spread draws make the result repeatable and leave the model's generators alone.
        generator = np.random.default_rng(0)
        ranks = target.uniform(n_draws, generator).argsort(axis=0)
        draws = [np.tile((rank + 0.5) / n_draws, (len(encoded), 1)) for rank in ranks]
        yield [(encoded, *target_inputs(policy, target, law, draw.copy)) for draw in draws]


def _linearised_names(policy: ValuePolicy) -> list[str]:
    trained = {name: weights for name, weights in policy.network.named_parameters() if weights.requires_grad}
    if sum(weights.numel() for weights in trained.values()) <= SMALL_NETWORK:
        return list(trained)
    names: list[str] = []
    for name in reversed(trained):
        names.append(name)
        if trained[name].ndim > 1:
            break
    return names


def _gradients(policy: ValuePolicy, *inputs: np.ndarray) -> np.ndarray:
    tensors = [torch.as_tensor(array, device=policy.device) for array in inputs]
    return row_gradients(policy.network, _linearised_names(policy), policy._values, *tensors).double().cpu().numpy()


def mean_gradient(model: "PolicyEvaluation", observations: Batch) -> np.ndarray:
    """That of the mean state value, in the weights that a summary saved by release 0.1.0 refers to."""
    parts = _state_inputs(model, observations)
    total = sum(_gradients(model._network, *draw).sum(axis=0) / len(part) for part in parts for draw in part)
    return np.asarray(total) / batch_size(observations)
