"""``common.step_rules`` on arrays."""

import math

import numpy as np
from numpy import ndarray

from sb3_tdac.core import step_rules as reference
from sb3_tdac.core.step_rules import ADAGRAD, FLOOR, SGD
from sb3_tdac.kernels.jit import helper

is_safe = helper(reference.is_safe)
_square_weight = helper(reference.square_weight)


@helper
def dot(left: ndarray, right: ndarray) -> float:
    total = left.dtype.type(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@helper
def apply_step(
    rule: int, weights: ndarray, squares: ndarray, vector: ndarray, factor: float, rate: float, n_updates: int
) -> None:
    """The direction is ``factor * vector``, which saves a pass over the weights."""
    real = weights.dtype.type
    if rule == SGD:
        step = real(rate * factor)
        for i in range(len(vector)):
            weights[i] += step * vector[i]
        return
    step = real(rate / math.sqrt(n_updates + 1) if rule == ADAGRAD else rate)
    scale, newest, floor = real(factor), real(_square_weight(rule, n_updates)), real(FLOOR)
    for i in range(len(vector)):
        direction = scale * vector[i]
        square = squares[i] + newest * (direction * direction - squares[i])
        square = square if square > floor else floor
        squares[i] = square
        weights[i] += step * direction / np.sqrt(square)


@helper
def project(weights: ndarray, centre: ndarray, radius: float) -> None:
    if radius == math.inf:
        return
    total = 0.0
    for i in range(len(centre)):
        total += np.float64(weights[i] - centre[i]) ** 2
    if total > radius * radius:
        shrink = weights.dtype.type(radius / math.sqrt(total))
        for i in range(len(centre)):
            weights[i] = centre[i] + (weights[i] - centre[i]) * shrink
