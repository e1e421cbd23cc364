"""The Hessian-vector product of a network, by Pearlmutter's (1994) method. ``layout.py`` describes the arrays."""

from numpy import ndarray

from sb3_tdac.kernels.lanes import WIDTH, load, multiply_add, repeat, store, total
from sb3_tdac.kernels.layout import (
    ADJOINT,
    BEFORE,
    CURVATURE,
    NORMED,
    OUTPUT,
    SHRINK,
    SLOPE,
    SPIRAL,
    TANGENT,
    TANGENT_ADJOINT,
    TANGENT_BEFORE,
)
from tdac_envs.compiler.jit import helper, inlined

GROWTH = WIDTH  # In a layer's SHRINK row, after the lanes: the tangent of the log of its standard deviation.


@helper
def hessian_product(layers: ndarray, weights: ndarray, work: ndarray, vector: ndarray, out: ndarray, by: float) -> None:
    """
    ``out += by * Hessian @ vector``, as the derivative of ``gradient`` along ``vector``. Call that first.

    It covers the layers of value networks: gain 1, and all trained.
    """
    scale = weights.dtype.type(by)
    if layers[0].activation == SPIRAL:
        out[0] += scale * work[1, ADJOINT, 0] * work[1, CURVATURE, 0] * vector[0]
        return
    for index in range(len(layers)):
        layer, below, here = layers[index], work[index], work[index + 1]
        for i in range(layer.n_out):
            here[TANGENT_BEFORE, i] = _tangent_of_sum(weights, vector, layer.offset + i * layer.n_in, layer.n_in, below)
            if layer.has_bias:
                here[TANGENT_BEFORE, i] += vector[layer.offset + layer.n_in * layer.n_out + i]
            here[TANGENT_ADJOINT, i] = 0
        if layer.norm_epsilon > 0:
            _push_through_norm(layer.n_out, here)
        for i in range(layer.n_out):
            here[TANGENT, i] = here[SLOPE, i] * here[TANGENT_BEFORE, i]
    for index in range(len(layers) - 1, -1, -1):
        layer, below, here = layers[index], work[index], work[index + 1]
        moved = here[TANGENT_ADJOINT]
        for i in range(layer.n_out):
            moved[i] = moved[i] * here[SLOPE, i] + here[ADJOINT, i] * here[CURVATURE, i] * here[TANGENT_BEFORE, i]
        if layer.norm_epsilon > 0:
            _pull_through_norm(layer.n_out, here)
        for i in range(layer.n_out):
            start = layer.offset + i * layer.n_in
            _add_row(out, start, layer.n_in, below, scale * moved[i], scale * here[BEFORE, i])
            if index > 0:
                _pull_row(weights, vector, start, layer.n_in, below[TANGENT_ADJOINT], moved[i], here[BEFORE, i])
            if layer.has_bias:
                out[layer.offset + layer.n_in * layer.n_out + i] += scale * moved[i]


@inlined
def _tangent_of_sum(weights: ndarray, vector: ndarray, start: int, n: int, below: ndarray) -> float:
    sums = repeat(weights, 0)
    for j in range(0, n, WIDTH):
        sums = multiply_add(load(vector, start + j, n - j), load(below[OUTPUT], j, WIDTH), sums)
        sums = multiply_add(load(weights, start + j, n - j), load(below[TANGENT], j, WIDTH), sums)
    return total(sums)


@inlined
def _add_row(out: ndarray, start: int, n: int, below: ndarray, of_output: float, of_tangent: float) -> None:
    """Add these multiples of the layer's inputs and of their tangents."""
    whole = n & -WIDTH
    for j in range(0, whole, WIDTH):
        sums = multiply_add(repeat(out, of_output), load(below[OUTPUT], j, WIDTH), load(out, start + j, WIDTH))
        store(out, start + j, WIDTH, multiply_add(repeat(out, of_tangent), load(below[TANGENT], j, WIDTH), sums))
    for j in range(whole, n):
        out[start + j] += of_output * below[OUTPUT, j] + of_tangent * below[TANGENT, j]


@inlined
def _pull_row(weights: ndarray, vector: ndarray, start: int, n: int, out: ndarray, moved: float, before: float) -> None:
    for j in range(0, n, WIDTH):
        sums = multiply_add(repeat(out, moved), load(weights, start + j, n - j), load(out, j, WIDTH))
        store(out, j, WIDTH, multiply_add(repeat(out, before), load(vector, start + j, n - j), sums))


@helper
def _push_through_norm(n: int, work: ndarray) -> None:
    """From the tangent of a layer's sums to that of their standard scores."""
    tangent, normed, shrink = work[TANGENT_BEFORE], work[NORMED], work[SHRINK, 0]
    mean = alignment = 0.0
    for i in range(n):
        mean += tangent[i]
        alignment += tangent[i] * normed[i]
    mean /= n
    alignment /= n
    work[SHRINK, GROWTH] = shrink * alignment
    for i in range(n):
        tangent[i] = shrink * (tangent[i] - mean - alignment * normed[i])


@helper
def _pull_through_norm(n: int, work: ndarray) -> None:
    """The tangent of ``shrink * (g - mean(g) - normed * mean(g * normed))``, where g is the scores' adjoint."""
    moved, tangent, normed = work[TANGENT_ADJOINT], work[TANGENT_BEFORE], work[NORMED]
    mean = alignment = moved_alignment = 0.0
    for i in range(n):
        adjoint = work[ADJOINT, i] * work[SLOPE, i]
        mean += moved[i]
        alignment += adjoint * normed[i]
        moved_alignment += moved[i] * normed[i] + adjoint * tangent[i]
    share = 1 / n
    for i in range(n):
        removed = share * (mean + alignment * tangent[i] + moved_alignment * normed[i])
        moved[i] = work[SHRINK, 0] * (moved[i] - removed) - work[SHRINK, GROWTH] * work[BEFORE, i]
