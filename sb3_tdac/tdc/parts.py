"""What engines and diagnostics need of a value policy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.normalization import Normalizer


class Parts(NamedTuple):
    """
    A row's value is ``heads . network(observation, extras)``.

    State values have one output and no extras. Action values have an output for each Discrete action, and ``heads``
    is the action one-hot, or a policy's probabilities; any other action is an extra input.

    :param has_heads: Whether there is an output for each action.
    :param sizes: The numbers of the network's inputs, extras included, and of its outputs.
    :param action_inputs: Maps a batch of actions to their extras and heads.
    :param values: Takes a network of this layout, then encoded observations, extras and heads. It returns values in
        the network's own units.
    """

    network: nn.Module
    normalizer: Normalizer
    encoder: Encoder
    action_values: bool
    has_heads: bool
    sizes: tuple[int, int]
    action_inputs: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    values: Callable[..., Tensor]
