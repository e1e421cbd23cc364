"""What follows a layer's sums: LayerNorm and the activation, each with its derivatives. ``work`` is one layer's."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from sb3_tdac.kernels.lanes import (
    WIDTH,
    first,
    load,
    multiply_add,
    over_root,
    repeat,
    repeat_total,
    store,
    where_greater,
)
from sb3_tdac.kernels.layout import (
    ADJOINT,
    BEFORE,
    CURVATURE,
    ELU,
    IDENTITY,
    LEAKY_RELU,
    NORMED,
    OUTPUT,
    SHRINK,
    SIGMOID,
    SILU,
    SLOPE,
    TANH,
)
from tdac_envs.compiler.jit import helper, inlined


@inlined
def activate(layer: np.record, work: ndarray) -> None:
    """From the sums in ``work[NORMED]``, fill in the output and its slope. Rows are padded to whole lanes with 0."""
    n, sums = layer.n_out, work[NORMED]
    if layer.norm_epsilon > 0:
        store(work[SHRINK], 0, WIDTH, _layer_norm(sums, n, layer.norm_epsilon))
    if layer.activation != IDENTITY and layer.activation != LEAKY_RELU:
        real = work.dtype.type
        _smooth(layer.activation, real(layer.slope), real(layer.shift), n, work)
        return
    zero, one, shift = repeat(sums, 0), repeat(sums, 1), repeat(sums, layer.shift)
    below = repeat(sums, 1.0 if layer.activation == IDENTITY else layer.slope)
    for i in range(0, n, WIDTH):
        x = first(load(sums, i, WIDTH) + shift, n - i)
        slope = where_greater(x, zero, one, below)
        store(work[SLOPE], i, WIDTH, slope)
        store(work[OUTPUT], i, WIDTH, slope * x)


@inlined
def pull_back(layer: np.record, work: ndarray) -> None:
    """From the adjoint of a layer's output to that of its sums, ``work[BEFORE]``."""
    n, before, normed = layer.n_out, work[BEFORE], work[NORMED]
    mean = alignment = repeat(before, 0)
    for i in range(0, n, WIDTH):
        adjoint = first(load(work[ADJOINT], i, WIDTH) * load(work[SLOPE], i, WIDTH), n - i)
        store(before, i, WIDTH, adjoint)
        mean, alignment = mean + adjoint, multiply_add(adjoint, load(normed, i, WIDTH), alignment)
    if layer.norm_epsilon > 0:
        share, shrink = repeat(before, 1 / n), load(work[SHRINK], 0, WIDTH)
        mean, alignment = share * repeat_total(mean), share * repeat_total(alignment)
        for i in range(0, n, WIDTH):
            adjoint = load(before, i, WIDTH) - mean - alignment * load(normed, i, WIDTH)
            store(before, i, WIDTH, first(adjoint * shrink, n - i))


@inlined
def _layer_norm(values: ndarray, n: int, epsilon: float) -> Any:
    """Standardise in place, and return one over the standard deviation in every lane."""
    share = repeat(values, 1 / n)
    mean = variance = repeat(values, 0)
    for i in range(0, n, WIDTH):
        mean = mean + load(values, i, WIDTH)
    mean = share * repeat_total(mean)
    for i in range(0, n, WIDTH):
        deviation = first(load(values, i, WIDTH) - mean, n - i)
        variance = multiply_add(deviation, deviation, variance)
    shrink = over_root(repeat(values, 1), multiply_add(share, repeat_total(variance), repeat(values, epsilon)))
    for i in range(0, n, WIDTH):
        store(values, i, WIDTH, first((load(values, i, WIDTH) - mean) * shrink, n - i))
    return shrink


@helper
def _smooth(activation: int, leak: float, shift: float, n: int, work: ndarray) -> None:
    """Fill in the value, slope and curvature. ``leak`` is ELU's alpha."""
    real = work.dtype.type
    one, two = real(1), real(2)
    inputs, value, slope, curvature = work[NORMED], work[OUTPUT], work[SLOPE], work[CURVATURE]
    for i in range(n):
        x = inputs[i] + shift
        if activation == TANH:
            y = math.tanh(x)
            value[i], slope[i], curvature[i] = y, one - y * y, -two * y * (one - y * y)
        elif activation == ELU:
            y = leak * math.exp(x) if x <= 0 else real(0)
            value[i], slope[i], curvature[i] = (y - leak, y, y) if x <= 0 else (x, one, y)
        elif activation in (SIGMOID, SILU):
            y = one / (one + math.exp(-x))
            dy = y * (one - y)
            ddy = dy * (one - two * y)
            silu = (x * y, y + x * dy, two * dy + x * ddy)
            value[i], slope[i], curvature[i] = (y, dy, ddy) if activation == SIGMOID else silu
        else:
            mass, density = math.erfc(-x / math.sqrt(2)) / 2, math.exp(-x * x / 2) / math.sqrt(2 * math.pi)
            value[i], slope[i], curvature[i] = x * mass, mass + x * density, (2 - x * x) * density


@helper
def spiral(n: int, weights: ndarray, work: ndarray) -> None:
    """The value is the real part of ``(a - ib) exp((epsilon + ik) theta)``; each derivative is one more factor."""
    theta, k, epsilon = weights[0], weights[1], weights[2]
    a = b = 0.0
    for j in range(n):
        a += weights[3 + j] * work[0, OUTPUT, j]
        b += weights[3 + n + j] * work[0, OUTPUT, j]
    factor = complex(epsilon, k)
    value = complex(a, -b) * complex(math.cos(k * theta), math.sin(k * theta)) * math.exp(epsilon * theta)
    work[1, OUTPUT, 0] = value.real
    work[1, SLOPE, 0] = (value * factor).real
    work[1, CURVATURE, 0] = (value * factor * factor).real
