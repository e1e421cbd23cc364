"""A network's forward pass and gradient for a tile of samples, and Adam. ``layout.py`` describes the layers."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from sb3_tdac.core.normalization import BINARY, FLOOR, MEAN, MODE, OBSERVATION_CLIP, UNTOUCHED, VARIANCE
from sb3_tdac.kernels.layout import IDENTITY, LEAKY_RELU, TANH, Unsupported
from sb3_tdac.kernels.tiles import (
    TILE,
    absolute,
    add_product,
    clip,
    exp,
    full,
    get,
    if_greater,
    interleave,
    put,
    sqrt,
    total,
)
from tdac_envs.compiler.jit import helper, inlined

# The tiles that a layer keeps: its sums after LayerNorm, its outputs, the derivatives by its outputs and then by its
# sums, and in one row what LayerNorm multiplied by.
NORMED, OUTPUT, ADJOINT, SHRINK = range(4)
BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's


def tiles(*shape: int) -> ndarray:
    """Zeroed rows. Torch aligns them to a cache line."""
    return torch.zeros(*shape, TILE, dtype=torch.float32).numpy()


class TileNetwork(NamedTuple):
    """
    Room for running networks of one shape. Their weights are passed apart.

    :param work: ``[layer, NORMED to SHRINK]`` is a tile.
    :param square: Two square tiles, for transposing.
    :param outputs: The last layer's, and ``adjoint`` where :func:`backward` expects the loss's derivatives by them.
    """

    layers: ndarray
    work: ndarray
    square: ndarray
    outputs: ndarray
    adjoint: ndarray

    @classmethod
    def of(cls, layers: ndarray) -> "TileNetwork":
        is_plain = (layers["gain"] == 1) & (layers["shift"] == 0) & (layers["has_bias"] == 1)
        if not (is_plain.all() and np.isin(layers["activation"], (IDENTITY, LEAKY_RELU, TANH)).all()):
            raise Unsupported("the minibatch kernels have only Linear, LayerNorm, ReLU, LeakyReLU and Tanh")
        layers["slope"][layers["activation"] == IDENTITY] = 1
        work = tiles(len(layers), SHRINK + 1, layers["n_out"].max())
        last = work[-1, :, : layers[-1]["n_out"]]
        return cls(layers, work, tiles(2, TILE), last[OUTPUT], last[ADJOINT])


@inlined
def tanh(x: Any) -> Any:
    return 2 / (1 + exp(-2 * x)) - 1


@helper
def gather(table: ndarray, places: ndarray, tile: ndarray) -> None:
    """Make a tile of a table's rows."""
    for j in range(table.shape[1]):
        for sample in range(TILE):
            tile[j, sample] = table[np.uint64(places[sample]), j]  # Unsigned, it needs no check of its sign.


@helper
def standardize(stats: ndarray, tile: ndarray) -> None:
    """``core.normalization.normalize``, in place, once the statistics have begun."""
    for j in range(stats.shape[1]):
        x, variance, mode = get(tile, j), stats[VARIANCE, j], np.rint(stats[MODE, j])
        factor = 1 / math.sqrt(max(variance, FLOOR)) if variance > 0 else 0.0
        standard = clip((x - stats[MEAN, j]) * factor, -OBSERVATION_CLIP, OBSERVATION_CLIP)
        if mode == BINARY:
            standard = if_greater(absolute(x * (x - 1)), 0.0, standard, x)
        if mode != UNTOUCHED:
            put(tile, j, standard)


@helper
def forward(network: TileNetwork, weights: ndarray, inputs: ndarray) -> None:
    for index in range(len(network.layers)):
        layer, work = network.layers[index], network.work[index]
        n_in, n_out, sums = layer.n_in, layer.n_out, work[NORMED]
        for i in range(n_out):
            put(sums, i, full(weights[layer.offset + n_in * n_out + i]))
        add_product(sums, TILE, weights[layer.offset :], (n_in, 1), (n_out, n_in), inputs)
        _activate(layer, work)
        inputs = work[OUTPUT]


@helper
def backward(network: TileNetwork, weights: ndarray, inputs: ndarray, gradient: ndarray) -> None:
    """Add to ``gradient``, which has a row's room after its end. Call :func:`forward` first."""
    for index in range(len(network.layers) - 1, -1, -1):
        layer, work = network.layers[index], network.work[index]
        _pull_back(layer, work)
        if index == 0:
            _add_gradient(layer, work[ADJOINT], inputs, network.square, gradient[layer.offset :])
            return
        below, n_in = network.work[index - 1], layer.n_in
        _add_gradient(layer, work[ADJOINT], below[OUTPUT], network.square, gradient[layer.offset :])
        clear(below[ADJOINT], n_in)
        add_product(below[ADJOINT], TILE, weights[layer.offset :], (1, n_in), (n_in, layer.n_out), work[ADJOINT])


@helper
def adam(weights: ndarray, moments: ndarray, gradient: ndarray, rate: float, count: int) -> None:
    """Take step number ``count`` against the gradient, and clear that."""
    means, squares = moments[0], moments[1]
    step = np.float32(rate / (1 - math.pow(BETAS[0], count)))
    correction = np.float32(1 / (1 - math.pow(BETAS[1], count)))
    for i in range(len(weights)):
        slope = gradient[i] + np.float32(1e-16)  # Without it an idle weight's moments would become subnormal, and slow.
        means[i] += np.float32(1 - BETAS[0]) * (slope - means[i])
        squares[i] += np.float32(1 - BETAS[1]) * (slope * slope - squares[i])
        weights[i] -= step * means[i] / (math.sqrt(squares[i] * correction) + np.float32(EPSILON))
        gradient[i] = 0


@helper
def follow(average: ndarray, weights: ndarray, share: float) -> None:
    """Polyak averaging."""
    for i in range(len(weights)):
        average[i] += np.float32(share) * (weights[i] - average[i])


@inlined
def clear(tile: ndarray, n_rows: int) -> None:
    for i in range(n_rows):
        put(tile, i, full(0.0))


@inlined
def _activate(layer: Any, work: ndarray) -> None:
    n_out, sums, outputs = layer.n_out, work[NORMED], work[OUTPUT]
    mean, shrink, slope, is_tanh = full(0.0), full(1.0), full(layer.slope), layer.activation == TANH
    if layer.norm_epsilon > 0:
        for i in range(n_out):
            mean += get(sums, i)
        mean /= n_out
        squares = full(0.0)
        for i in range(n_out):
            squares += (get(sums, i) - mean) * (get(sums, i) - mean)
        shrink = 1 / sqrt(squares / n_out + layer.norm_epsilon)
        put(work[SHRINK], 0, shrink)
    for i in range(n_out):
        x = (get(sums, i) - mean) * shrink
        put(sums, i, x)
        put(outputs, i, tanh(x) if is_tanh else if_greater(x, 0.0, x, slope * x))


@inlined
def _pull_back(layer: Any, work: ndarray) -> None:
    """Turn the derivatives by a layer's outputs into those by its sums."""
    n_out, normed, outputs, adjoint = layer.n_out, work[NORMED], work[OUTPUT], work[ADJOINT]
    mean, along, slope, is_tanh = full(0.0), full(0.0), full(layer.slope), layer.activation == TANH
    for i in range(n_out):
        x, change = get(normed, i), get(adjoint, i)
        change *= 1 - get(outputs, i) * get(outputs, i) if is_tanh else if_greater(x, 0.0, 1.0, slope)
        put(adjoint, i, change)
        mean += change
        along += change * x
    if layer.norm_epsilon > 0:
        mean /= n_out
        along /= n_out
        shrink = get(work[SHRINK], 0)
        for i in range(n_out):
            put(adjoint, i, (get(adjoint, i) - mean - along * get(normed, i)) * shrink)


@helper
def _add_gradient(layer: Any, adjoint: ndarray, inputs: ndarray, square: ndarray, out: ndarray) -> None:
    n_in, n_out = layer.n_in, layer.n_out
    for i in range(n_out):
        out[n_in * n_out + i] += total(get(adjoint, i))
    if min(n_in, n_out) < 8:  # Then transposing would cost more than it saves.
        for i in range(n_out):
            for j in range(n_in):
                out[i * n_in + j] += total(get(adjoint, i) * get(inputs, j))
        return
    for start in range(0, n_in, TILE):
        _transpose(inputs, start, n_in, square)
        add_product(out[start:], n_in, adjoint, (TILE, 1), (n_out, TILE), square[1])


@inlined
def _transpose(tile: ndarray, start: int, stop: int, square: ndarray) -> None:
    """32 rows from ``start``, with zeros for those from ``stop``, into ``square[1]``. Five perfect shuffles do it."""
    source, target = square[0], square[1]
    for i in range(TILE):
        put(source, i, get(tile, start + i) if start + i < stop else full(0.0))
    for _ in range(5):
        for i in range(TILE // 2):
            first, second = interleave(get(source, i), get(source, i + TILE // 2))
            put(target, 2 * i, first)
            put(target, 2 * i + 1, second)
        source, target = target, source
