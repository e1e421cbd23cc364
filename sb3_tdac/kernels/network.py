"""The three primitives: forward pass, gradient and Hessian-vector product. ``layout.py`` describes the arrays."""

import math

import numpy as np
from numpy import ndarray

from sb3_tdac.kernels.jit import helper
from sb3_tdac.kernels.layout import (
    ADJOINT,
    BEFORE,
    CURVATURE,
    ELU,
    IDENTITY,
    LEAKY_RELU,
    NORMED,
    OUTPUT,
    SIGMOID,
    SILU,
    SLOPE,
    SPIRAL,
    SPREAD,
    TANGENT,
    TANGENT_ADJOINT,
    TANGENT_BEFORE,
    TANH,
)

# Decayed traces below this become 0: subnormal numbers are very slow on some processors.
NEGLIGIBLE = 1e-18


@helper
def forward(layers: ndarray, weights: ndarray, work: ndarray) -> None:
    """Compute every layer's output, and its activation's derivatives, from ``work[0, OUTPUT]``."""
    real = weights.dtype.type
    if layers[0].activation == SPIRAL:
        _spiral(layers[0].n_in, weights, work)
        return
    for index in range(len(layers)):
        layer = layers[index]
        n_in, n_out, gain = layer.n_in, layer.n_out, real(layer.gain)
        inputs, sums = work[index, OUTPUT], work[index + 1, NORMED]
        _multiply(weights[layer.offset :], inputs, sums, n_in, n_out)
        bias = weights[layer.offset + n_in * n_out :]
        for i in range(n_out):
            sums[i] = gain * sums[i] + bias[i] if layer.has_bias else gain * sums[i]
        if layer.norm_epsilon > 0:
            work[index + 1, SPREAD, 0] = _layer_norm(sums, n_out, layer.norm_epsilon)
        _activate(layer.activation, real(layer.slope), real(layer.shift), n_out, work[index + 1])


@helper
def gradient(layers: ndarray, weights: ndarray, work: ndarray, out: ndarray, decay: float) -> None:
    """``out = decay * out + gradient`` of ``work[-1, ADJOINT] . output``. Call :func:`forward` first."""
    real = weights.dtype.type
    keep = real(decay)
    if layers[0].activation == SPIRAL:
        out[0] = _decayed(keep, out[0], real(NEGLIGIBLE)) + work[1, ADJOINT, 0] * work[1, SLOPE, 0]
        return
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        n_in, n_out, gain = layer.n_in, layer.n_out, real(layer.gain)
        inputs, before = work[index, OUTPUT], work[index + 1, BEFORE]
        for i in range(n_out):
            before[i] = work[index + 1, ADJOINT, i] * work[index + 1, SLOPE, i]
        if layer.norm_epsilon > 0:
            _layer_norm_adjoint(before, work[index + 1, NORMED], n_out, work[index + 1, SPREAD, 0])
        if layer.has_bias:
            bias = out[layer.offset + n_in * n_out :]
            for i in range(n_out):
                bias[i] = _decayed(keep, bias[i], real(NEGLIGIBLE)) + before[i]
        if layer.is_trained:
            for i in range(n_out):
                row, factor = out[layer.offset + i * n_in :], gain * before[i]
                for j in range(n_in):
                    row[j] = _decayed(keep, row[j], real(NEGLIGIBLE)) + factor * inputs[j]
        if index > 0:
            _multiply_transposed(weights[layer.offset :], before, gain, work[index, ADJOINT], n_in, n_out)


@helper
def hessian_product(layers: ndarray, weights: ndarray, work: ndarray, vector: ndarray, out: ndarray, by: float) -> None:
    """
    ``out += by * Hessian @ vector``, as the derivative of :func:`gradient` along ``vector``. Call that first.

    It covers the layers of value networks without LayerNorm: gain 1, and all trained.
    """
    real = weights.dtype.type
    scale, last = real(by), len(layers)
    if layers[0].activation == SPIRAL:
        out[0] += scale * work[1, ADJOINT, 0] * work[1, CURVATURE, 0] * vector[0]
        return
    for index in range(last):
        layer, below, here = layers[index], work[index], work[index + 1]
        n_in, n_out = layer.n_in, layer.n_out
        for i in range(n_out):
            row, change = weights[layer.offset + i * n_in :], vector[layer.offset + i * n_in :]
            total = vector[layer.offset + n_in * n_out + i] if layer.has_bias else real(0)
            for j in range(n_in):
                total += change[j] * below[OUTPUT, j] + row[j] * below[TANGENT, j]
            here[TANGENT_BEFORE, i] = total
            here[TANGENT, i] = here[SLOPE, i] * total
    for index in range(last - 1, -1, -1):
        layer, below, here = layers[index], work[index], work[index + 1]
        n_in, n_out = layer.n_in, layer.n_out
        for j in range(n_in):
            below[TANGENT_ADJOINT, j] = 0
        for i in range(n_out):
            start, before = layer.offset + i * n_in, here[BEFORE, i]
            row, change, result = weights[start:], vector[start:], out[start:]
            moved = here[TANGENT_ADJOINT, i] * here[SLOPE, i]
            moved += here[ADJOINT, i] * here[CURVATURE, i] * here[TANGENT_BEFORE, i]
            for j in range(n_in):
                result[j] += scale * (moved * below[OUTPUT, j] + before * below[TANGENT, j])
                below[TANGENT_ADJOINT, j] += moved * row[j] + before * change[j]
            if layer.has_bias:
                out[layer.offset + n_in * n_out + i] += scale * moved


@helper
def _decayed(keep: float, value: float, negligible: float) -> float:
    kept = keep * value
    return kept if abs(kept) > negligible else negligible - negligible


@helper
def _multiply(matrix: ndarray, vector: ndarray, out: ndarray, n_in: int, n_out: int) -> None:
    """Four rows at a time, so that each load of the vector serves four products."""
    zero = out.dtype.type(0)
    for i in range(0, n_out - 3, 4):
        a, b, c, d = matrix[i * n_in :], matrix[(i + 1) * n_in :], matrix[(i + 2) * n_in :], matrix[(i + 3) * n_in :]
        sum_a = sum_b = sum_c = sum_d = zero
        for j in range(n_in):
            sum_a += a[j] * vector[j]
            sum_b += b[j] * vector[j]
            sum_c += c[j] * vector[j]
            sum_d += d[j] * vector[j]
        out[i], out[i + 1], out[i + 2], out[i + 3] = sum_a, sum_b, sum_c, sum_d
    for i in range(n_out - n_out % 4, n_out):
        row, total = matrix[i * n_in :], zero
        for j in range(n_in):
            total += row[j] * vector[j]
        out[i] = total


@helper
def _multiply_transposed(matrix: ndarray, vector: ndarray, gain: float, out: ndarray, n_in: int, n_out: int) -> None:
    for j in range(n_in):
        out[j] = 0
    for i in range(0, n_out - 3, 4):
        a, b, c, d = matrix[i * n_in :], matrix[(i + 1) * n_in :], matrix[(i + 2) * n_in :], matrix[(i + 3) * n_in :]
        x, y, z, w = gain * vector[i], gain * vector[i + 1], gain * vector[i + 2], gain * vector[i + 3]
        for j in range(n_in):
            out[j] += x * a[j] + y * b[j] + z * c[j] + w * d[j]
    for i in range(n_out - n_out % 4, n_out):
        row, x = matrix[i * n_in :], gain * vector[i]
        for j in range(n_in):
            out[j] += x * row[j]


@helper
def _layer_norm(values: ndarray, n: int, epsilon: float) -> float:
    """Standardise in place, and return the standard deviation."""
    real = values.dtype.type
    mean = variance = real(0)
    for i in range(n):
        mean += values[i]
    mean /= real(n)
    for i in range(n):
        values[i] -= mean
        variance += values[i] * values[i]
    spread = np.sqrt(variance / real(n) + real(epsilon))
    for i in range(n):
        values[i] /= spread
    return spread


@helper
def _layer_norm_adjoint(adjoint: ndarray, normed: ndarray, n: int, spread: float) -> None:
    real = adjoint.dtype.type
    mean = alignment = real(0)
    for i in range(n):
        mean += adjoint[i]
        alignment += adjoint[i] * normed[i]
    mean, alignment = mean / real(n), alignment / real(n)
    for i in range(n):
        adjoint[i] = (adjoint[i] - mean - alignment * normed[i]) / spread


@helper
def _activate(activation: int, leak: float, shift: float, n: int, work: ndarray) -> None:
    """Fill in the value, slope and curvature. ``leak`` is a leaky ReLU's negative slope, or ELU's alpha."""
    real = work.dtype.type
    one, two = real(1), real(2)
    inputs, value, slope, curvature = work[NORMED], work[OUTPUT], work[SLOPE], work[CURVATURE]
    if activation in (IDENTITY, LEAKY_RELU):
        below = one if activation == IDENTITY else leak
        for i in range(n):
            x = inputs[i] + shift
            slope[i] = one if x > 0 else below
            value[i] = slope[i] * x
        return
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
def _spiral(n: int, weights: ndarray, work: ndarray) -> None:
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
