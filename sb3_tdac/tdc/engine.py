"""What the two backends of policy evaluation share. An engine owns the weights and statistics, and knows no SB3."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch
from sb3_tdac.core.state import LearnerState
from sb3_tdac.tdc.parts import Parts


class Rows(NamedTuple):
    """
    :param steps: Raw transitions, as the fixed policies take them.
    :param seen: Their observations after ``VecNormalize``, if there is one, as the network takes them.
    :param behavior_log_probs: A log's own, if they are to be used.
    """

    steps: Steps
    seen: Batch
    next_seen: Batch
    behavior_log_probs: np.ndarray | None = None


class Block(NamedTuple):
    """Float64 arrays in C order, with one row for each update. :class:`Parts` explains ``extras`` and ``heads``."""

    observations: np.ndarray
    extras: np.ndarray
    heads: np.ndarray
    next_observations: np.ndarray
    next_extras: np.ndarray
    next_heads: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    ratios: np.ndarray


class Settings(NamedTuple):
    """
    :param first: The row of the block to start from.
    :param rates: A step size for each row to apply, as has ``aux_rates``.
    :param n_updates: Those made before these.
    """

    first: int
    rates: np.ndarray
    aux_rates: np.ndarray
    step_rule: int
    radius: float
    aux_regularization: float
    n_updates: int


class AuxVector(nn.Module):
    """The auxiliary weights of the rules that have no second network."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.omega = nn.Parameter(torch.zeros(size))


def new_state(network: nn.Module, aux: nn.Module) -> LearnerState:
    """What has been learnt, besides the policy."""
    theta, omega = (parameters_to_vector(module.parameters()).detach() for module in (network, aux))
    state = LearnerState(squares=torch.zeros_like(theta), aux_squares=torch.zeros_like(omega))
    state.aux = aux.eval()
    return state


class Engine(ABC):
    """:param sums: The number of updates and their ``train/`` quantities are added to it."""

    backend: str

    def __init__(self, parts: Parts, state: LearnerState, sums: np.ndarray) -> None:
        self.parts, self.aux, self.sums = parts, state.get_submodule("aux"), sums
        self.squares = state.get_buffer("squares"), state.get_buffer("aux_squares")
        sizes = [sum(weights.numel() for weights in module.parameters()) for module in (parts.network, self.aux)]
        if sizes != list(map(len, self.squares)):
            raise ValueError(
                "The network has changed size, so its auxiliary weights and step sizes no longer fit. Build a new "
                "model, with net_arch or value_net_class in policy_kwargs."
            )

    @abstractmethod
    def update(self, block: Block, steps: Steps, settings: Settings) -> int:
        """
        Apply rows in order, and return how many were applied before one would have diverged.

        :param steps: The transitions that the block was made from.
        """
