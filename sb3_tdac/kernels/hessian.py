"""The Hessian-vector product of a network. ``layout.py`` describes the arrays."""

from numpy import ndarray

from sb3_tdac.kernels.layout import (
    ADJOINT,
    BEFORE,
    CURVATURE,
    OUTPUT,
    SLOPE,
    SPIRAL,
    TANGENT,
    TANGENT_ADJOINT,
    TANGENT_BEFORE,
)
from tdac_envs.compiler.jit import reordered


@reordered
def hessian_product(layers: ndarray, weights: ndarray, work: ndarray, vector: ndarray, out: ndarray, by: float) -> None:
    """
    ``out += by * Hessian @ vector``, as the derivative of ``gradient`` along ``vector``. Call that first.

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
