"""All that an actor-critic has learnt besides its policy, and how that is saved."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.ranges import N_EXTREMES
from sb3_tdac.core.state import LearnerState
from sb3_tdac.learning.limits import Validation
from sb3_tdac.sb3.policy import Parts

NORMALIZER = ("observation_stats", "reward_stats", "counts")


@dataclass(kw_only=True)
class Reviews:
    """
    What is kept outside tensors. A subclass adds fields: numbers, arrays, dataclasses, or arrays of one record.

    :param is_apart: Whether the learner has an actor and statistics of its own, so that the policy's may differ.
    :param n_averaged: The updates that the average has followed.
    """

    validation: Validation
    is_apart: bool = False
    n_averaged: float = 0.0


class ActorState(LearnerState):
    """
    Each field of ``reviews`` is saved as a tensor under its own name, so a later release can add and drop fields.

    Under limits, an engine adds each step's limited numbers to ``totals``. It takes ``multipliers`` times their excess
    over ``usual_costs`` off the reward.

    :param exact: The shapes of a learner's own tensors of float64. The other arguments are ``LearnerState``'s.
    """

    def __init__(
        self, parts: Parts, reviews: Reviews, exact: dict[str, Any], per_stream: tuple[str, ...] = (), **tensors: Tensor
    ) -> None:
        actor = parameters_to_vector(parts.actor.parameters()).detach()
        n_limits = len(reviews.validation.bounds)
        n_shown = len(actor) + parts.normalizer.observation_stats.numel()
        shapes = {
            **dict.fromkeys(("multipliers", "usual_costs", "totals"), n_limits),
            **{f"latest_{name}": parts.normalizer.get_buffer(name).shape for name in NORMALIZER},
            "shown": n_shown,
            "set_aside": n_shown if n_limits else 0,
            "extremes": (int(parts.reader.is_amount.sum()), 2, N_EXTREMES),
            "n_readings": 1,
            **exact,
        }
        super().__init__(
            {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()},
            per_stream,
            actor_latest=torch.zeros_like(actor),
            actor_average=torch.zeros_like(actor),
            **tensors,
        )
        self.reviews: Any = reviews

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        tensors = super().state_dict(*arguments, **keywords)
        for key, owner, name, _ in _leaves(self.reviews, "reviews"):
            tensors[key] = torch.tensor(getattr(owner, name), dtype=torch.float64)
        return tensors

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        for key, owner, name, kind in _leaves(self.reviews, "reviews"):
            if key in state_dict and kind is np.ndarray:
                torch.from_numpy(getattr(owner, name)).copy_(state_dict[key])
            elif key in state_dict:
                setattr(owner, name, kind(state_dict[key].item()))
        tensors = {key: tensor for key, tensor in state_dict.items() if not key.startswith("reviews.")}
        return super().load_state_dict(tensors, strict, assign)


def _leaves(owner: Any, prefix: str) -> Iterator[tuple[str, Any, str, Any]]:
    """The key, the owner, the name and the type of each number or plain array."""
    for field in fields(owner):
        key, value = f"{prefix}.{field.name}", getattr(owner, field.name)
        if is_dataclass(value):
            yield from _leaves(value, key)
        elif isinstance(value, np.ndarray) and value.dtype.names:
            yield from ((f"{key}.{name}", value[0], name, float) for name in value.dtype.names)
        else:
            yield key, owner, field.name, field.type
