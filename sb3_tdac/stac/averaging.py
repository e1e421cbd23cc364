"""
The policy that users get is a running average of the actor's weights, which keeps what was learnt and drops the jitter.

Learning needs the latest weights, and there is one actor. So the average is lent to the actor whenever someone looks at
the policy, and the latest weights are put back before the next step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from sb3_tdac.stac.health import is_automatic, pace
from sb3_tdac.stac.settings import ACTOR_RATE, Book
from tdac_envs.compiler.jit import helper

FIRST_AGE, INTERVAL = 8192, 64  # updates
# The average remembers about 1 / k of the run. It would lag behind a young policy, so k starts high and falls.
FIRST_K, LEAST_K = 24.0, 4.0


@helper
def newest_share(book: Book) -> float:
    """Call it after each update. Returns the share of the average that the latest weights take now, which may be 0."""
    health = book.health
    if health.age < FIRST_AGE or not is_automatic(book, ACTOR_RATE):
        health.n_averaged = 0.0
        return 0.0
    if book.clock[0] % INTERVAL:
        return 0.0
    health.n_averaged += 1
    return min(max(FIRST_K * pace(health), LEAST_K) / health.n_averaged, 1.0)


def lend(actor: nn.Module, average: Tensor, latest: Tensor, health: Any) -> None:
    if health.n_averaged > 0 and not health.is_lent and len(weights := _read(actor)) == len(latest):
        latest.copy_(weights)
        _write(actor, average)
        health.is_lent = 1


def take_back(actor: nn.Module, average: Tensor, latest: Tensor, health: Any, is_learning: bool) -> None:
    """If the user has set or frozen any weights, or changed to a rate of their own, the actor stays as they saw it."""
    if health.is_lent:
        weights, health.is_lent = _read(actor), 0
        is_free = is_learning and all(part.requires_grad for part in actor.parameters())
        if is_free and np.array_equal(weights, average.to(weights.dtype)):
            _write(actor, latest)
        else:
            health.n_averaged = 0


def _read(actor: nn.Module) -> Tensor:
    return parameters_to_vector(actor.parameters()).detach().cpu()


@torch.no_grad()
def _write(actor: nn.Module, vector: Tensor) -> None:
    """In place, since the kernels hold the weights."""
    parts = list(actor.parameters())
    for part, values in zip(parts, vector.split([part.numel() for part in parts]), strict=True):
        part.data.copy_(values.view_as(part))
