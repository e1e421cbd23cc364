"""Step sizes, and how a direction becomes a change of weights. ``kernels/step_rules.py`` has the rules in Numba."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from sb3_tdac.core.errors import check_choice, check_range
from sb3_tdac.core.weights import FlatWeights
from tdac_envs.compiler.jit import helper

STEP_RULES = ("sgd", "rms", "adagrad")
SGD, RMS, ADAGRAD = range(3)

RMS_MEMORY = 20_000  # updates
FLOOR = 1e-24  # of a mean square: avoids 0 / 0 and subnormal numbers
LARGEST_STEP = 1e15  # a direction or step of greater norm counts as divergence, long before float32 overflows

Rate = float | Callable[[float], float]


def checked_step(step_rule: str, projection_radius: float | None) -> tuple[int, float]:
    """These two arguments of a learner, as an engine takes them."""
    check_choice("step_rule", step_rule, STEP_RULES)
    if projection_radius in (None, math.inf):
        return STEP_RULES.index(step_rule), math.inf
    return STEP_RULES.index(step_rule), check_range("projection_radius", projection_radius)


@helper
def square_weight(rule: int, n_updates: int) -> float:
    """
    The weight of the newest square in the running mean of a direction's squares.

    Adagrad's sum of squares is kept as a mean too, because a float32 sum stops growing after a few million terms.
    """
    return 1 / (min(n_updates + 1, RMS_MEMORY) if rule == RMS else n_updates + 1)


@helper
def is_safe(norm: float, rate: float) -> bool:
    """False for NaN too."""
    return norm < LARGEST_STEP and norm * rate < LARGEST_STEP and rate < LARGEST_STEP


def apply_step(
    rule: int, weights: torch.Tensor, squares: torch.Tensor, direction: torch.Tensor, rate: float, n_updates: int
) -> None:
    """
    ``weights += rate * direction``, divided weight by weight by the root of the direction's mean square (``RMS``) or
    of its sum of squares (``ADAGRAD``).
    """
    if rule != SGD:
        newest, weight = direction * direction, square_weight(rule, n_updates)
        squares.lerp_(newest, weight).clamp_(min=weight * newest + FLOOR)
        direction = direction / (squares * (n_updates + 1 if rule == ADAGRAD else 1)).sqrt()
    weights += rate * direction


def apply_optimizer(optimizer: torch.optim.Optimizer, *steps: tuple[FlatWeights, torch.Tensor, float]) -> bool:
    """
    Ascend with a user's optimizer, given the weights, direction and rate of each of its parameter groups.

    :return: False if the weights overflowed, in which case they are put back.
    """
    before = [flat.vector.clone() for flat, _, _ in steps]
    for group, (flat, direction, rate) in zip(optimizer.param_groups, steps, strict=True):
        group["lr"] = float(rate)
        flat.set_gradient(-direction)
    optimizer.step()
    optimizer.zero_grad()
    if all(flat.vector.isfinite().all() for flat, _, _ in steps):
        return True
    for (flat, _, _), weights in zip(steps, before, strict=True):
        flat.vector.copy_(weights)
    return False


def project(flat: FlatWeights, centre: torch.Tensor | float, radius: float) -> None:
    """Move the trainable weights to the nearest point of a ball."""
    offset = (flat.vector - centre) * flat.trainable
    distance = float(offset.double().norm())
    if distance > radius:
        flat.vector.copy_(torch.where(flat.trainable > 0, centre + offset * (radius / distance), flat.vector))


@dataclass(frozen=True)
class ByUpdate:
    """
    A step size that depends on the number of updates so far, which is saved with the model and never reset.

    :param fn: Maps that number, 0 at the first update, to the step size.
    """

    fn: Callable[[int], float]

    def __call__(self, n_updates: float) -> float:
        return self.fn(int(n_updates))


def rate_at(name: str, rate: Rate, progress_remaining: float, n_updates: int) -> float:
    """The checked value of a number, an SB3 schedule or a :class:`ByUpdate`."""
    if callable(rate):
        rate = float(rate(n_updates if isinstance(rate, ByUpdate) else progress_remaining))
        if 0 <= rate < math.inf:
            return rate
    return check_range(name, rate)


def rates_at(name: str, rate: Rate, progress_remaining: np.ndarray, n_updates: int) -> np.ndarray:
    """:func:`rate_at` for consecutive updates."""
    if not callable(rate):
        return np.full(len(progress_remaining), check_range(name, rate))
    return np.array([rate_at(name, rate, *at) for at in zip(progress_remaining.tolist(), count(n_updates))])
