"""How a direction becomes a change of weights. ``kernels/step_rules.py`` is the same in Numba."""

import math

import torch

from sb3_tdac.core.errors import check_choice, check_range
from sb3_tdac.core.flat import FlatWeights
from tdac_envs.compiler.jit import helper

STEP_RULES = ("sgd", "rms", "adagrad")
SGD, RMS, ADAGRAD = range(3)

RMS_MEMORY = 20_000  # updates
FLOOR = 1e-24  # of a mean square: avoids 0 / 0 and subnormal numbers
LARGEST_STEP = 1e15  # a direction or step of greater norm counts as divergence, long before float32 overflows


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
