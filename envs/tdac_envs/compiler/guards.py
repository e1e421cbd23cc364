"""
Checks at run time, around the operations that give Python's answer only for some values.

A guard that fails raises, and Python then makes the call again. So a guard may be too careful, but never too bold.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tdac_envs.compiler.internals import as_dtype, overload, register_jitable, types
from tdac_envs.compiler.vocabulary import Operation, family

RESULT = "the result"
_LARGEST = 9.2e18  # of 64-bit integers, less a little


class Guard(NamedTuple):
    """
    :param check: Takes the ``arguments``, which are names of variables or numbers. If one is ``RESULT``, it runs after
        the operation. Without a check, the guard only supplies the advice for when the operation itself raises.
    :param replaces: The variable whose place in the operation the check's result takes.
    """

    advice: str
    check: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    replaces: str | None = None


@register_jitable
def _finite(x: float) -> None:
    if not abs(x) < math.inf:
        raise ValueError


@register_jitable
def _between(x: float, low: float, high: float) -> None:
    if not low <= x <= high:
        raise ValueError


@register_jitable
def _all_between(values: Any, low: float, high: float) -> None:
    for x in values:
        _between(x, low, high)


@register_jitable
def _entries_between(values: np.ndarray, low: float, high: float) -> None:
    for x in values.flat:
        _between(x, low, high)


def _no_nan(value: Any) -> None: ...


@overload(_no_nan, strict=False)
def _(value: Any) -> Callable[..., None]:
    def number(value: Any) -> None:
        if value != value:
            raise ValueError

    def items(value: Any) -> None:
        for item in value:
            _no_nan(item)

    def parts(value: Any) -> None:
        _no_nan(value[0])
        _no_nan(value[1:])

    if not _has_floats(value):
        return lambda value: None
    if isinstance(value, types.Array) and value.ndim == 0:
        return lambda value: _no_nan(value[()])
    return (
        items
        if isinstance(value, types.Array | types.List | types.UniTuple)
        else parts
        if family(value) == "tuple"
        else number
    )


@register_jitable
def _product(a: int, b: int) -> None:
    _between(1.0 * a * b, -_LARGEST, _LARGEST)


@register_jitable
def _power(base: int, exponent: int) -> None:
    if exponent < 0 or not abs(1.0 * base) ** exponent < _LARGEST:
        raise ValueError


@register_jitable
def _shift(x: int, bits: int) -> None:
    if not (0 <= bits < 63 and abs(1.0 * x) * (1 << bits) < _LARGEST):
        raise ValueError


@register_jitable
def _no_tie(x: float, digits: int) -> None:
    """Python rounds the exact value, and NumPy the product with a power of ten."""
    scaled = abs(x) * 10.0**digits
    if not (scaled < 1e12 and abs(scaled % 1 - 0.5) > 1e-15 * scaled and abs(digits) < 20):
        raise ValueError


@register_jitable
def _distinct(values: np.ndarray) -> None:
    ordered = np.sort(values)
    for i in range(1, len(ordered)):
        if not ordered[i - 1] < ordered[i]:
            raise ValueError


@register_jitable
def _ascending(values: Any) -> None:
    for i in range(1, len(values)):
        if not values[i - 1] <= values[i]:
            raise ValueError


@register_jitable
def _in_sequence(values: Any, index: int) -> None:
    if not -len(values) <= index < len(values):
        raise IndexError


@register_jitable
def _apart(target: list, values: list) -> None:
    if target is values:
        raise ValueError


@register_jitable
def _all_in_array(values: np.ndarray, indices: np.ndarray) -> None:
    _entries_between(indices, -len(values), len(values) - 1)


@register_jitable
def _mask_fits(values: np.ndarray, mask: np.ndarray) -> None:
    if len(mask) != len(values):
        raise IndexError


@register_jitable
def _broadcasts(target: np.ndarray, value: np.ndarray) -> None:
    for axis in range(1, value.ndim + 1):
        if value.shape[-axis] != 1 and value.shape[-axis] != target.shape[-axis]:
            raise ValueError


@register_jitable
def _copy(value: np.ndarray) -> np.ndarray:
    return value.copy()


_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
IN_PLACE = {getattr(operator, f"i{name}") for name in _BINARY}
_DIVISIONS = {"truediv", "floordiv", "mod", "itruediv", "ifloordiv", "imod", "divmod"}
_ORDERING = {"min", "max", "amin", "amax", "argmin", "argmax", "sorted", "sort", "median", "unique", "clip"}
_ORDERING |= {"searchsorted", "digitize", "interp", "argsort", "norm", "contains", "index", "count", "remove"}
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_ROUNDING = int, round, math.floor, math.ceil, math.trunc


def guards_of(operation: Operation, kinds: list[Any], result: Any) -> Iterator[Guard]:
    """:param kinds: The Numba types of the arguments, as ``result`` is of the result."""
    function, name, names, families = operation.function, operation.name, operation.arguments, list(map(family, kinds))
    if function is not operator.getitem and "array" in families[function is operator.setitem :]:
        yield Guard("compiled code fails for these arrays, perhaps because one is empty. Test for that first")
    if function in (operator.getitem, operator.setitem):
        yield from _index_guards(names, kinds, families)
    elif function in IN_PLACE and families == ["array", "array"]:
        yield Guard("the shapes differ", _broadcasts, names)
        yield Guard("", _copy, names[1:], names[1])  # NumPy reads all of it before it writes.
    elif name in _DIVISIONS:
        yield Guard("it divides by zero. Test the divisor first")
    yield from _whole_number_guards(operation, kinds, families, result)
    if family(result) == "float" and (name in ("pow", "ipow") or getattr(function, "__module__", "") == "math"):
        yield Guard("the result is not a finite number. Keep the arguments in range", _finite, (RESULT,))
    if function is round and len(names) == 2:
        yield Guard("it rounds a number that lies half-way. Use np.round", _no_tie, names)
    if name == "arange" or name == "floor_divide" or ("floordiv" in name and "array" in families):
        for argument, kind in list(zip(names, kinds, strict=True))[: len(names) - len(operation.keywords)][:3]:
            yield from _range_guard(argument, kind, -1e15, 1e15, "a number is huge or not finite. Test for that first")
    if name == "bincount":
        yield from _range_guard(names[0], kinds[0], 0, math.inf, "it counts a negative number. Add an offset")
    if name in _ORDERING or (name in _COMPARISONS and families[0] in ("list", "tuple")):
        yield from _order_guards(operation, kinds)
    if families[:1] == ["rng"]:
        yield Guard("only NumPy can draw with these arguments. Give arrays one shape, or draw in a loop")


def _range_guard(name: str, kind: Any, low: float, high: float, advice: str) -> Iterator[Guard]:
    checks = {"array": _entries_between, "list": _all_between, "tuple": _all_between}
    if isinstance(kind, types.BaseTuple) and not isinstance(kind, types.UniTuple):
        return  # It cannot be indexed or ordered in a loop, and so does not compile where it would matter.
    if family(getattr(kind, "dtype", kind)) in ("float", "int"):
        yield Guard(advice, checks.get(family(kind), _between), (name, float(low), float(high)))


def _cast_guard(name: str, kind: Any, target: Any) -> Iterator[Guard]:
    source, target = types.unliteral(getattr(kind, "dtype", kind)), getattr(target, "dtype", target)
    if isinstance(target, types.Integer) and family(source) in ("float", "int") and source != target:
        limits = np.iinfo(as_dtype(target))
        low, high = max(limits.min, -_LARGEST), min(limits.max, _LARGEST)
        yield from _range_guard(name, kind, low, high, f"the number does not fit an {target}. Keep it a float")


def _index_guards(names: tuple[str, ...], kinds: list[Any], families: list[str]) -> Iterator[Guard]:
    if families[:2] in (["list", "int"], ["list", "bool"]):
        yield Guard("the index is out of range", _in_sequence, names[:2])
    elif families == ["list", "slice", "list"] and kinds[0].dtype == kinds[2].dtype:
        yield Guard("it assigns a list to a part of itself. Copy it first", _apart, names[::2])
    elif families[:2] == ["array", "array"]:
        check = _mask_fits if family(kinds[1].dtype) == "bool" else _all_in_array
        yield Guard("the index does not fit", check, names[:2])
    if families[0] == "array" and len(names) == 3:
        yield from _cast_guard(names[2], kinds[2], kinds[0])


def _whole_number_guards(operation: Operation, kinds: list[Any], families: list[str], result: Any) -> Iterator[Guard]:
    function, name, names = operation.function, operation.name, operation.arguments
    too_large = "the whole number needs more than 64 bits. Use floats"
    if name in ("pow", "ipow", "power") and family(getattr(result, "dtype", result)) == "int":
        advice = "a power of two whole numbers must be a whole number of 64 bits. Make the base a float, as in 2.0 ** k"
        if "array" in families:
            yield from _range_guard(names[1], kinds[1], 0, math.inf, advice)
        else:
            yield Guard(advice, _power, names)
    elif family(result) == "int" and name in ("mul", "imul"):
        yield Guard(too_large, _product, names)
    elif family(result) == "int" and name in ("lshift", "ilshift"):
        yield Guard(too_large, _shift, names)
    elif name in ("lshift", "ilshift", "rshift", "irshift"):
        yield from _range_guard(names[1], kinds[1], 0, 62, too_large)
    elif function in _ROUNDING or name in ("astype", "array", "asarray") or isinstance(function, type):
        for argument, kind in list(zip(names, kinds, strict=True))[:1] if function not in (range, slice) else []:
            yield from _cast_guard(argument, kind, result)
    elif name in ("fill", "full", "full_like"):
        yield from _cast_guard(names[1], kinds[1], kinds[0] if name == "fill" else result)


def _order_guards(operation: Operation, kinds: list[Any]) -> Iterator[Guard]:
    name, names = operation.name, operation.arguments
    for argument, kind in zip(names, kinds, strict=True):
        if _has_floats(kind):
            yield Guard("it compares a NaN. Test for that first", _no_nan, (argument,))
    if name == "argsort" and len(names) == 1:
        yield Guard("NumPy puts equal entries in no fixed order. Pass kind='mergesort'", _distinct, names)
    if name in ("searchsorted", "interp", "digitize"):
        points = names[0 if name == "searchsorted" else 1]
        yield Guard("the points are not in ascending order. Sort them", _ascending, (points,))


def _has_floats(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_has_floats, kind))
    return _has_floats(kind.dtype) if isinstance(kind, types.Array | types.List) else family(kind) == "float"
