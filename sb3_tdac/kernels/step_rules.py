"""``core.step_rules`` on arrays."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from sb3_tdac.core.step_rules import ADAGRAD, FLOOR, SGD, square_weight
from sb3_tdac.kernels.lanes import (
    WIDTH,
    allow_rough_roots,
    load,
    multiply_add,
    over_root,
    repeat,
    store,
    total,
    where_greater,
)
from sb3_tdac.kernels.layout import BEFORE, OUTPUT
from tdac_envs.compiler.jit import helper, inlined, reordered


@reordered
def dot(left: ndarray, right: ndarray) -> float:
    result = left.dtype.type(0)
    for i in range(len(left)):
        result += left[i] * right[i]
    return result


@helper
def apply_step(
    rule: int, weights: ndarray, squares: ndarray, vector: ndarray, factor: float, rate: float, n_updates: int
) -> None:
    """The direction is ``factor * vector``, which saves a pass over the weights."""
    step, n = _step(weights, rule, factor, rate, n_updates), len(vector)
    whole = n & -WIDTH
    for i in range(0, whole, WIDTH):
        _move(step, weights, squares, i, WIDTH, load(vector, i, WIDTH))
    _move(step, weights, squares, whole, n - whole, load(vector, whole, n - whole))


@helper
def trace_and_step(
    network: Any, stream: int, decay: float, rule: int, factor: float, rate: float, n_updates: int
) -> float:
    """
    ``trace = decay * trace + gradient``, then a step along ``factor * trace``, in one walk over the weights: memory
    sets the pace here. It follows ``backward`` in the stream's workspace, and returns the trace's squared norm.

    :param network: A pinned ``TracedNetwork``.
    """
    allow_rough_roots()
    layers, work, scratch = network.layers, network.work[stream], network.scratch
    arrays = network.weights, network.squares, network.traces[stream]
    step, keep = _step(scratch, rule, factor, rate, n_updates), repeat(scratch, decay)
    one, norm_sq = repeat(scratch, 1), repeat(scratch, FLOOR)
    for index in range(len(layers)):
        layer, inputs, before = layers[index], work[index, OUTPUT], work[index + 1, BEFORE]
        n_in, n_rows, start, gain = layer.n_in, layer.n_out * layer.is_trained, layer.offset, layer.gain
        n_waiting = 0
        for i in range(n_rows):
            by = repeat(scratch, gain * before[i])
            if n_in % WIDTH == 0:
                for j in range(0, n_in, WIDTH):
                    norm_sq = _follow(step, arrays, start + j, WIDTH, keep, by, load(inputs, j, WIDTH), norm_sq)
                start += n_in
            else:  # Ragged rows are laid end to end first. Each overwrites the padding of the one before.
                for j in range(0, n_in, WIDTH):
                    store(scratch, n_waiting + j, WIDTH, by * load(inputs, j, WIDTH))
                n_waiting += n_in
        for i in range(0, layer.n_out * layer.has_bias, WIDTH):
            store(scratch, n_waiting + i, WIDTH, load(before, i, WIDTH))
        n_waiting += layer.n_out * layer.has_bias
        whole = n_waiting & -WIDTH
        for j in range(0, whole, WIDTH):
            norm_sq = _follow(step, arrays, start + j, WIDTH, keep, one, load(scratch, j, WIDTH), norm_sq)
        if whole < n_waiting:
            rest = load(scratch, whole, n_waiting - whole)
            norm_sq = _follow(step, arrays, start + whole, n_waiting - whole, keep, one, rest, norm_sq)
    return total(norm_sq)


@inlined
def _step(like: ndarray, rule: int, factor: float, rate: float, n_updates: int) -> tuple:
    """The constants of one step."""
    size = rate / math.sqrt(n_updates + 1) if rule == ADAGRAD else rate
    newest = square_weight(rule, n_updates)
    return rule == SGD, repeat(like, size * factor), repeat(like, newest * factor * factor), repeat(like, -newest)


@inlined
def _follow(step: tuple, arrays: tuple, at: int, count: int, keep: Any, by: Any, inputs: Any, norm_sq: Any) -> Any:
    weights, squares, traces = arrays
    # The floor keeps a fading trace from becoming subnormal, which is very slow on some processors.
    trace = multiply_add(keep, load(traces, at, count), multiply_add(by, inputs, repeat(by, FLOOR)))
    store(traces, at, count, trace)
    _move(step, weights, squares, at, count, trace)
    return multiply_add(trace, trace, norm_sq)


@inlined
def _move(step: tuple, weights: ndarray, squares: ndarray, at: int, count: int, vector: Any) -> None:
    is_plain, size, gain, loss = step
    factor = size
    if not is_plain:
        old, floor = load(squares, at, count), repeat(vector, FLOOR)
        kept = multiply_add(loss, old, old)
        mean_square = multiply_add(gain * vector, vector, where_greater(kept, floor, kept, floor))
        store(squares, at, count, mean_square)
        factor = over_root(size, mean_square)
    store(weights, at, count, multiply_add(factor, vector, load(weights, at, count)))


@reordered
def project(weights: ndarray, centre: ndarray, radius: float) -> None:
    if radius == math.inf:
        return
    distance_sq = 0.0
    for i in range(len(centre)):
        offset = np.float64(weights[i] - centre[i])
        distance_sq += offset * offset
    if distance_sq > radius * radius:
        shrink = weights.dtype.type(radius / math.sqrt(distance_sq))
        for i in range(len(centre)):
            weights[i] = centre[i] + (weights[i] - centre[i]) * shrink
