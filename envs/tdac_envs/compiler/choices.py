"""The draws that NumPy makes from simpler ones. These use the generator just as NumPy does, draw for draw."""

# Numba compares the parameters of a method with those of its implementation, annotations included.
# mypy: disable-error-code="no-untyped-def"

import numpy as np

from tdac_envs.compiler.draws import Draws, address, is_absent, numpy_code, scratch
from tdac_envs.compiler.internals import overload, overload_method, register_jitable, types

_LARGEST_FLOYD = 10_000  # NumPy may sample a larger population in another way.


def _is_vector(kind) -> bool:
    if isinstance(kind, types.Array):
        return kind.ndim == 1
    return isinstance(kind, types.List | types.UniTuple) and isinstance(kind.dtype, types.Number | types.Boolean)


def _size(population): ...
def _member(population, index): ...
def _members(population, indices): ...
def _pick(rng, n, p): ...
def _pick_distinct(rng, n, p, out): ...


@overload(_size)
def _(population):
    return (lambda population: len(population)) if _is_vector(population) else lambda population: population


@overload(_member)
def _(population, index):
    return (lambda population, index: population[index]) if _is_vector(population) else lambda population, index: index


@overload(_members)
def _(population, indices):
    if not _is_vector(population):
        return lambda population, indices: indices
    dtype = population.dtype

    def members(population, indices):
        out = np.empty(indices.shape, dtype)
        for i in range(out.size):
            out.flat[i] = population[indices.flat[i]]
        return out

    return members


@register_jitable
def _total(p, n):
    total = 0.0
    for chance in p:
        if not chance >= 0:
            raise ValueError
        total += chance
    if len(p) != n or not abs(total - 1) < 1e-8:
        raise ValueError
    return total


@register_jitable
def _inverse(p, total, draw):
    running = 0.0
    for i in range(len(p)):
        running += p[i]
        if draw < running / total:
            return i
    raise ValueError


@overload(_pick)
def _(rng, n, p):
    if is_absent(p):
        return lambda rng, n, p: rng.between(0, n - 1)
    return lambda rng, n, p: _inverse(p, _total(p, n), rng.random())


@overload(_pick_distinct)
def _(rng, n, p, out):
    return _floyd if is_absent(p) else _redraw_repeats


def _floyd(rng, n, p, out):
    if n > _LARGEST_FLOYD:
        raise ValueError
    for i in range(len(out)):
        last = n - len(out) + i
        out[i] = rng.between(0, last)
        for j in range(i):
            if out[j] == out[i]:
                out[i] = last
    for i in range(len(out) - 1, 0, -1):
        j = rng.between(0, i)
        out[i], out[j] = out[j], out[i]


def _redraw_repeats(rng, n, p, out):
    _total(p, n)
    left, found = np.empty(n), 0
    for i in range(n):
        left[i] = p[i]
    while found < len(out):
        total, before = left.sum(), found
        for _ in range(len(out) - before):
            out[found] = _inverse(left, total, rng.random())
            is_new = True
            for j in range(before, found):
                is_new &= out[j] != out[found]
            found += is_new
        for j in range(before, found):
            left[out[j]] = 0


@overload_method(Draws, "choice")
def _(rng, a, size=None, replace=True, p=None):
    if not (_is_vector(a) or isinstance(a, types.Integer)) or not (is_absent(p) or _is_vector(p)):
        return None

    def one(rng, a, size=None, replace=True, p=None):
        return _member(a, _pick(rng, _size(a), p))

    def many(rng, a, size=None, replace=True, p=None):
        indices = np.empty(size, np.int64)
        for i in range(indices.size):
            indices.flat[i] = _pick(rng, _size(a), p)
        return _members(a, indices)

    def maybe_distinct(rng, a, size=None, replace=True, p=None):
        if replace:
            return rng.choice(a, size, p=p)
        indices = np.empty(size, np.int64)
        if indices.size > _size(a):
            raise ValueError
        _pick_distinct(rng, _size(a), p, indices.ravel())
        return _members(a, indices)

    # One draw is the same with and without replacement.
    return one if is_absent(size) else maybe_distinct if isinstance(replace, types.Boolean | types.Integer) else many


@overload_method(Draws, "shuffle")
def _(rng, x):
    up_to = numpy_code("interval", "ii")

    def shuffle(rng, x):
        for i in range(len(x) - 1, 0, -1):
            j = up_to(address(rng), i)
            x[i], x[j] = x[j], x[i]

    return shuffle if _is_vector(x) else None


@overload_method(Draws, "permutation")
def _(rng, x):
    def permutation(rng, x):
        order = np.arange(_size(x))
        rng.shuffle(order)
        return _members(x, order)

    return permutation if _is_vector(x) or isinstance(x, types.Integer) else None


@overload_method(Draws, "multinomial")
def _(rng, n, pvals):
    fill = numpy_code("multinomial", "vippip")

    def multinomial(rng, n, pvals):
        chances, counts, total = np.empty(len(pvals)), np.zeros(len(pvals), np.int64), 0.0
        for i in range(len(pvals)):
            chances[i] = pvals[i]
            if not 0 <= chances[i] <= 1 or total > 1 + 1e-13:
                raise ValueError
            total += chances[i]
        if not (0 <= n < 1e18 and len(pvals)):
            raise ValueError
        fill(address(rng), int(n), counts.ctypes, chances.ctypes, len(chances), scratch())
        return counts

    return multinomial if _is_vector(pvals) else None


@overload_method(Draws, "dirichlet")
def _(rng, alpha):
    def dirichlet(rng, alpha):
        shares, total, largest = np.empty(len(alpha)), 0.0, 0.0
        for i in range(len(alpha)):
            shares[i] = rng.standard_gamma(alpha[i])
            total, largest = total + shares[i], max(largest, alpha[i])
        if largest < 0.1:  # NumPy then draws in another way.
            raise ValueError
        for i in range(len(alpha)):
            shares[i] *= 1 / total
        return shares

    return dirichlet if _is_vector(alpha) else None
