"""
``rng`` as users' compiled functions see it.

Each draw is made by NumPy's own machine code, which it exports for that purpose, so it is the number that Python would
get. Arguments that NumPy might refuse raise an error here, and the replay then asks NumPy.
"""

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
    overload_method,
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
    """The body that makes an array of draws, if one is asked for. The replay broadcasts any unequal shapes."""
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
