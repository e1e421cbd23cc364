"""
``rng`` as users' compiled functions see it.

Each draw is made by NumPy's own machine code, which it exports for that purpose, so it is the number that Python would
get. Arguments that NumPy might refuse raise an error here, and the fallback to Python then asks NumPy.
"""

# Numba compares the parameters of a method with those of its implementation, annotations included.
# mypy: disable-error-code="no-untyped-def"

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tdac_envs.compiler.internals import (
    BIT_GENERATOR,
    GENERATOR,
    OpaqueModel,
    cgutils,
    intrinsic,
    overload,
    overload_method,
    register_jitable,
    register_model,
    types,
)


class Draws(types.Type):
    """A pointer to a bit generator's ``bitgen_t``."""


register_model(Draws)(OpaqueModel)
DRAWS = Draws("Generator")
_SEQUENCES = types.Array, types.List, types.BaseTuple


def take_generator(context: Any, builder: Any, rng: Any) -> Any:
    """Emits the ``DRAWS`` of one of Numba's generators."""
    fields = cgutils.create_struct_proxy(GENERATOR)(context, builder, rng)
    bits = cgutils.create_struct_proxy(BIT_GENERATOR)(context, builder, fields.bit_generator)
    members = [
        bits.state,
        bits.fnptr_next_uint64,
        bits.fnptr_next_uint32,
        bits.fnptr_next_double,
        bits.fnptr_next_uint64,
    ]
    return builder.bitcast(cgutils.alloca_once_value(builder, cgutils.pack_array(builder, members)), cgutils.voidptr_t)


@intrinsic
def address(_: Any, rng: Any) -> Any:
    return types.voidptr(rng), lambda _, __, ___, values: values[0]


@intrinsic
def scratch(_: Any) -> Any:
    """Zeros, with room for what NumPy's binomial keeps between draws."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        zeros = cgutils.pack_array(builder, [cgutils.intp_t(0)] * 32)
        return builder.bitcast(cgutils.alloca_once_value(builder, zeros), cgutils.voidptr_t)

    return types.voidptr(), emit


@cache
def numpy_code(name: str, letters: str) -> Any:
    """:param letters: The C types of the result and of the arguments that follow the generator."""
    kinds: dict[str, Any] = {
        "d": ctypes.c_double,
        "i": ctypes.c_int64,
        "p": ctypes.c_void_p,
        "b": ctypes.c_bool,
        "v": None,
    }
    function = ctypes.CDLL(np.random._generator.__file__)[f"random_{name}"]  # type: ignore[attr-defined]
    function.restype, *arguments = (kinds[letter] for letter in letters)
    function.argtypes = ctypes.c_void_p, *arguments
    return function


def _plus(name: str) -> str:
    """NumPy refuses -0.0 too."""
    return f"({name} > 0 or {name} == 0 and math.copysign(1.0, {name}) > 0)"


_SPREAD = "loc=0.0, scale=1.0", _plus("scale"), "ddd"
# For each method: its parameters, when NumPy is sure to accept them, and the C types. If the C function has another
# name or other arguments than the method, they follow.
_METHODS: dict[str, tuple[str, ...]] = {
    "random": ("", "True", "d", "standard_uniform", ""),
    "standard_normal": ("", "True", "d"),
    "standard_exponential": ("", "True", "d"),
    "standard_cauchy": ("", "True", "d"),
    "uniform": (
        "low=0.0, high=1.0",
        _plus("(high - low)") + " and high - low < math.inf",
        "ddd",
        "uniform",
        "low, high - low",
    ),
    **dict.fromkeys(("normal", "laplace", "gumbel", "logistic"), _SPREAD),
    "lognormal": ("mean=0.0, sigma=1.0", _plus("sigma"), "ddd"),
    **dict.fromkeys(("exponential", "rayleigh"), ("scale=1.0", _plus("scale"), "dd")),
    "standard_gamma": ("shape", _plus("shape"), "dd"),
    "gamma": ("shape, scale=1.0", f"{_plus('shape')} and {_plus('scale')}", "ddd"),
    "beta": ("a, b", "a > 0 and b > 0", "ddd"),
    "f": ("dfnum, dfden", "dfnum > 0 and dfden > 0", "ddd"),
    **dict.fromkeys(("chisquare", "standard_t"), ("df", "df > 0", "dd")),
    **dict.fromkeys(("pareto", "power", "weibull"), ("a", "a > 0", "dd")),
    "noncentral_chisquare": ("df, nonc", f"df > 0 and {_plus('nonc')}", "ddd"),
    "noncentral_f": ("dfnum, dfden, nonc", f"dfnum > 0 and dfden > 0 and {_plus('nonc')}", "dddd"),
    "wald": ("mean, scale", "mean > 0 and scale > 0", "ddd"),
    "vonmises": ("mu, kappa", _plus("kappa"), "ddd"),
    "triangular": ("left, mode, right", "left <= mode <= right and left < right", "dddd"),
    "poisson": ("lam=1.0", "0 <= lam < 1e18", "id"),
    "geometric": ("p", "0 < p <= 1", "id"),
    "logseries": ("p", "0 <= p < 1", "id"),
    "zipf": ("a", "a > 1", "id"),
    "negative_binomial": ("n, p", "n > 0 and 0 < p <= 1 and (n + 100) / p < 1e17", "idd"),
    "binomial": ("n, p", "0 <= n < 1e18 and 0 <= p <= 1", "idip", "binomial", "p, int(n), scratch()"),
    "hypergeometric": (
        "ngood, nbad, nsample",
        "0 <= ngood < 1e9 and 0 <= nbad < 1e9 and 0 <= nsample <= int(ngood) + int(nbad)",
        *("iiii", "hypergeometric", "int(ngood), int(nbad), int(nsample)"),
    ),
    "between": (  # Both ends count. This is no method of NumPy's, but the others are made from it.
        "low, high",
        "-4e18 < low <= high < 4e18",
        *("iiiib", "bounded_uint64", "low, high - low, 0, False"),
    ),
}
METHODS = {*_METHODS, "integers", "choice", "shuffle", "permutation", "multinomial", "dirichlet"} - {"between"}


def is_absent(kind: Any) -> bool:
    return kind is None or kind == types.none or (isinstance(kind, types.Omitted) and kind.value is None)


def _function(parameters: str, body: list[str], **scope: Any) -> Callable[..., Any]:
    """Numba matches keywords by a function's own parameters, so each method needs a function of its own."""
    scope |= {"np": np, "math": math, "address": address, "scratch": scratch, "__name__": __name__}
    exec("\n    ".join([f"def draw(rng, {parameters}):", *body]), scope)
    return scope["draw"]


def _many(name: str, given: dict[str, Any], size: Any, dtype: str, keywords: str = "") -> list[str] | None:
    """The body that makes an array of draws, if one is asked for. The fallback broadcasts any unequal shapes."""
    arrays = {key: kind for key, kind in given.items() if isinstance(kind, _SEQUENCES)}
    shapes = [f"{key}.shape" if isinstance(kind, types.Array) else f"(len({key}),)" for key, kind in arrays.items()]
    if is_absent(size) and not arrays:
        return None
    entries = {key: f"{key}{'.flat' * (getattr(kind, 'ndim', 1) > 1)}[i]" for key, kind in arrays.items()}
    return [
        f"out = np.empty({shapes[0] if is_absent(size) else 'size'}, np.{dtype})",
        *(f"if {shape} != out.shape: raise ValueError" for shape in shapes),
        f"for i in range(out.size): out.flat[i] = rng.{name}({', '.join(entries.get(k, k) for k in given)}{keywords})",
        "return out",
    ]


def _define(name: str, parameters: str, valid: str, letters: str, symbol: str = "", arguments: str = "") -> None:
    names = [parameter.partition("=")[0] for parameter in parameters.split(", ") if parameter]
    full = ", ".join(filter(None, [parameters, "size=None"]))
    one = [f"if not ({valid}): raise ValueError", f"return code(address(rng), {arguments or ', '.join(names)})"]

    def choose(size: Any, *kinds: Any) -> Callable[..., Any]:
        body = _many(name, dict(zip(names, kinds, strict=True)), size, "int64" if letters[0] == "i" else "float64")
        return _function(full, body or one, code=numpy_code(symbol or name, letters))

    overload_method(Draws, name)(_function(full, [f"return choose(size, {', '.join(names)})"], choose=choose))


for _name, _description in _METHODS.items():
    _define(_name, *_description)


def _integers(low: Any, high: Any, size: Any, dtype: Any) -> Callable[..., Any] | None:
    given = {"low": low} if is_absent(high) else {"low": low, "high": high}
    if getattr(dtype, "dtype", types.int64) != types.int64 and dtype is not np.int64:
        return None
    if any(isinstance(getattr(kind, "dtype", None), types.Float) for kind in given.values()):
        return None
    first, last = ("0", "low") if is_absent(high) else ("low", "high")
    one = [
        f"if not (abs({first}) < 4e18 and abs({last}) < 4e18): raise ValueError",
        f"return rng.between(np.int64({first}), np.int64({last}) - (not endpoint))",
    ]
    return _function(_INTEGERS, _many("integers", given, size, "int64", ", endpoint=endpoint") or one)


_INTEGERS = "low, high=None, size=None, dtype=np.int64, endpoint=False"
overload_method(Draws, "integers")(_function(_INTEGERS, ["return choose(low, high, size, dtype)"], choose=_integers))


# The draws that NumPy makes from simpler ones. These use the generator just as NumPy does, draw for draw.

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
