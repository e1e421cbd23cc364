"""A network's forward pass and gradient, with LayerNorm and the activations. ``layout.py`` describes the arrays."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from sb3_tdac.kernels.lanes import (
    WIDTH,
    first,
    load,
    magnitude,
    multiply_add,
    over_root,
    repeat,
    repeat_total,
    store,
    total,
    totals,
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
    SPIRAL,
    TANH,
)
from tdac_envs.compiler.jit import helper, inlined

# Decayed traces below this become 0: subnormal numbers are very slow on some processors.
NEGLIGIBLE = 1e-18


@helper
def forward(layers: ndarray, weights: ndarray, work: ndarray) -> None:
    """Compute every layer's output, and its activation's derivatives, from ``work[0, OUTPUT]``."""
    if layers[0].activation == SPIRAL:
        spiral(layers[0].n_in, weights, work)
        return
    for index in range(len(layers)):
        layer, sums = layers[index], work[index + 1, NORMED]
        n_in, n_out, gain = layer.n_in, layer.n_out, repeat(weights, layer.gain)
        for i in range(0, n_out, WIDTH):
            products = _products(weights, layer.offset + i * n_in, n_out - i, n_in, work[index, OUTPUT], sums[i:])
            bias = load(weights, layer.offset + n_in * n_out + i, (n_out - i) * layer.has_bias)
            store(sums, i, WIDTH, multiply_add(gain, products, bias))
        activate(layer, work[index + 1])


@helper
def backward(layers: ndarray, weights: ndarray, work: ndarray) -> float:
    """
    Differentiate ``work[-1, ADJOINT] . output`` by every layer's sums. Call :func:`forward` first. The gradient of a
    row of weights is then ``gain * work[layer + 1, BEFORE, row] * work[layer, OUTPUT]``.

    :return: The square of the whole gradient's norm.
    """
    norm_sq = 0.0
    for index in range(len(layers) - 1, -1, -1):
        layer, before = layers[index], work[index + 1, BEFORE]
        pull_back(layer, work[index + 1])
        inputs_sq = layer.is_trained * layer.gain * layer.gain * square(work[index, OUTPUT], layer.n_in)
        norm_sq += square(before, layer.n_out) * (inputs_sq + layer.has_bias)
        if index > 0:
            _multiply_transposed(weights, layer, before, work[index, ADJOINT])
    return norm_sq


@helper
def gradient(layers: ndarray, weights: ndarray, work: ndarray, out: ndarray, decay: float) -> None:
    """``out = decay * out + gradient`` of ``work[-1, ADJOINT] . output``. Call :func:`forward` first."""
    if layers[0].activation == SPIRAL:
        _add_span(out, 0, 1, work[1, SLOPE], work[1, ADJOINT, 0], decay)
        return
    backward(layers, weights, work)
    for index in range(len(layers)):
        layer, inputs, before = layers[index], work[index, OUTPUT], work[index + 1, BEFORE]
        n_in, n_out, offset, gain = layer.n_in, layer.n_out, layer.offset, layer.gain
        for i in range(n_out * layer.is_trained):
            _add_span(out, offset + i * n_in, n_in, inputs, gain * before[i], decay)
        _add_span(out, offset + n_in * n_out, n_out * layer.has_bias, before, 1.0, decay)


@inlined
def decayed(keep: Any, values: Any) -> Any:
    kept = keep * values
    return where_greater(magnitude(kept), repeat(kept, NEGLIGIBLE), kept, repeat(kept, 0))


@inlined
def square(vector: ndarray, n: int) -> float:
    """The sum of the first ``n`` squares."""
    sums, whole = repeat(vector, 0), n & -WIDTH
    for i in range(0, whole, WIDTH):
        sums = multiply_add(load(vector, i, WIDTH), load(vector, i, WIDTH), sums)
    rest = load(vector, whole, n - whole)
    return total(multiply_add(rest, rest, sums))


@inlined
def _add_span(out: ndarray, start: int, n: int, vector: ndarray, factor: float, decay: float) -> None:
    keep, by, whole = repeat(out, decay), repeat(out, factor), n & -WIDTH
    for j in range(0, whole, WIDTH):
        store(
            out, start + j, WIDTH, multiply_add(by, load(vector, j, WIDTH), decayed(keep, load(out, start + j, WIDTH)))
        )
    real, span = out.dtype.type, out[start:]
    for j in range(whole, n):
        kept = real(decay) * span[j]
        span[j] = real(factor) * vector[j] + (kept if abs(kept) > NEGLIGIBLE else real(0))


@inlined
def _products(matrix: ndarray, start: int, n_rows: int, n: int, vector: ndarray, spare: ndarray) -> Any:
    """The products of ``vector`` with the next eight rows, or with as many as are left."""
    zero, whole = repeat(matrix, 0), n & -WIDTH
    if n_rows >= WIDTH:
        sums = (zero, zero, zero, zero, zero, zero, zero, zero)
        for j in range(0, whole, WIDTH):
            sums = _eight_rows(sums, matrix, start + j, n, WIDTH, load(vector, j, WIDTH))
        if whole < n:
            sums = _eight_rows(sums, matrix, start + whole, n, n - whole, load(vector, whole, n - whole))
        return totals(sums)
    for i in range(n_rows):
        row = load(matrix, start + i * n + whole, n - whole) * load(vector, whole, n - whole)
        for j in range(0, whole, WIDTH):
            row = multiply_add(load(matrix, start + i * n + j, WIDTH), load(vector, j, WIDTH), row)
        spare[i] = total(row)
    return load(spare, 0, n_rows)


@inlined
def _eight_rows(sums: Any, matrix: ndarray, start: int, stride: int, count: int, x: Any) -> Any:
    return (
        multiply_add(load(matrix, start, count), x, sums[0]),
        multiply_add(load(matrix, start + stride, count), x, sums[1]),
        multiply_add(load(matrix, start + 2 * stride, count), x, sums[2]),
        multiply_add(load(matrix, start + 3 * stride, count), x, sums[3]),
        multiply_add(load(matrix, start + 4 * stride, count), x, sums[4]),
        multiply_add(load(matrix, start + 5 * stride, count), x, sums[5]),
        multiply_add(load(matrix, start + 6 * stride, count), x, sums[6]),
        multiply_add(load(matrix, start + 7 * stride, count), x, sums[7]),
    )


@inlined
def _multiply_transposed(matrix: ndarray, layer: Any, vector: ndarray, out: ndarray) -> None:
    """``out = gain * W' vector``. It takes 32 columns at a time while it can, so that four sums run side by side."""
    n_in, n_out, offset, gain, zero = layer.n_in, layer.n_out, layer.offset, repeat(out, layer.gain), repeat(out, 0)
    whole = n_in & -(4 * WIDTH)
    for j in range(0, whole, 4 * WIDTH):
        a = b = c = d = zero
        for i in range(n_out):
            at, by = offset + i * n_in + j, repeat(out, vector[i])
            a = multiply_add(load(matrix, at, WIDTH), by, a)
            b = multiply_add(load(matrix, at + WIDTH, WIDTH), by, b)
            c = multiply_add(load(matrix, at + 2 * WIDTH, WIDTH), by, c)
            d = multiply_add(load(matrix, at + 3 * WIDTH, WIDTH), by, d)
        store(out, j, WIDTH, gain * a)
        store(out, j + WIDTH, WIDTH, gain * b)
        store(out, j + 2 * WIDTH, WIDTH, gain * c)
        store(out, j + 3 * WIDTH, WIDTH, gain * d)
    for j in range(whole, n_in, WIDTH):
        column = zero
        for i in range(n_out):
            column = multiply_add(load(matrix, offset + i * n_in + j, n_in - j), repeat(out, vector[i]), column)
        store(out, j, WIDTH, gain * column)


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
