"""
What a variable may hold when Python runs the function, and values that stand for it.

Numba has one type where Python has several: ``float64`` may be an ``int``, a ``float`` or NumPy's. A *sort* is one of
those. To learn the sort of a result, we let Python and NumPy do the operation on samples.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdac_envs.compiler.internals import as_dtype, types
from tdac_envs.compiler.vocabulary import plain_type
from tdac_envs.stdlib import ignoring_warnings

Sort = Any  # a number's class, or one of the three below
_MOST_COMBINATIONS = 64


@dataclass(frozen=True)
class Array:
    """:param sources: The places of the entry's arguments whose memory it may share."""

    dtype: np.dtype
    ndim: int
    sources: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Items:
    """A tuple's items in their order, or the sorts among those of a list or of anything else to iterate over."""

    container: type
    sorts: tuple[Sort, ...]


@dataclass(frozen=True)
class Fixed:
    """Anything else, which stands for itself."""

    value: Any


OPAQUE = Fixed(NotImplemented)  # We have no sample of it.
_SLICE, _RNG = Fixed("a slice"), Fixed(np.random.Generator)


def listed(sorts: Iterable[Sort]) -> Items:
    return Items(list, tuple(sorted(set(sorts), key=repr)))


def sort_of(value: Any, sources: frozenset[int] = frozenset()) -> Sort:
    if type(value) in (bool, int, float) or isinstance(value, np.number | np.bool_):
        return type(value)
    if isinstance(value, np.ndarray):
        return Array(value.dtype, value.ndim, frozenset() if value.flags.owndata else sources)
    if isinstance(value, tuple):
        return Items(type(value), tuple(sort_of(item, sources) for item in value))
    if isinstance(value, list | range | Iterator):
        return listed([int] if isinstance(value, range) else (sort_of(item, sources) for item in value))
    return _SLICE if isinstance(value, slice) else Fixed(value)


def sorts_of_type(kind: Any, sources: frozenset[int]) -> set[Sort]:
    """For when we know only Numba's type."""
    if isinstance(kind, types.StringLiteral | types.Omitted):
        return {sort_of(kind.value if isinstance(kind, types.Omitted) else kind.literal_value)}
    kind = plain_type(kind)
    if isinstance(kind, types.Float | types.Integer | types.Boolean):
        own = {types.float64: float, types.int64: int, types.boolean: bool}
        return {as_dtype(kind).type, own.get(kind, as_dtype(kind).type)}
    if isinstance(kind, types.Array):
        return {Array(as_dtype(kind.dtype), kind.ndim, sources)}
    if isinstance(kind, types.BaseTuple):
        parts = [sorts_of_type(part, sources) for part in kind]
        return {Items(getattr(kind, "instance_class", tuple), sorts) for sorts in combinations(parts)}
    if isinstance(kind, types.IterableType) and not isinstance(kind, types.DictType | types.UnicodeType):
        return {listed([sort]) for sort in sorts_of_type(kind.iterator_type.yield_type, sources)}
    if isinstance(kind, types.SliceType):
        return {_SLICE}
    return {_RNG if kind.name == "Generator" else Fixed(None) if kind == types.none else OPAQUE}


def combinations(choices: list[set[Sort]]) -> list[tuple[Sort, ...]]:
    """All of them, or if they are too many, enough for each sort to appear."""
    ordered = [sorted(sorts, key=repr) for sorts in choices]
    if math.prod(map(len, ordered)) <= _MOST_COMBINATIONS:
        return list(itertools.product(*ordered))
    return [tuple(sorts[min(i, len(sorts) - 1)] for sorts in ordered) for i in range(max(map(len, ordered)))]


def leaves(sort: Sort) -> list[Sort]:
    return [leaf for item in sort.sorts for leaf in leaves(item)] if isinstance(sort, Items) else [sort]


def sources_of(sorts: Iterable[Sort]) -> frozenset[int]:
    return frozenset(source for sort in sorts for leaf in leaves(sort) for source in getattr(leaf, "sources", ()))


def dtype_of(sort: Sort) -> np.dtype | None:
    return sort.dtype if isinstance(sort, Array) else np.dtype(sort) if isinstance(sort, type) else None


def items_of(sort: Sort) -> set[Sort]:
    if isinstance(sort, Array) and sort.ndim:
        return {Array(sort.dtype, sort.ndim - 1, sort.sources) if sort.ndim > 1 else sort.dtype.type}
    return set(sort.sorts) if isinstance(sort, Items) else set()


def sample(sort: Sort, number: int = 1, length: int = 2) -> Any:
    if isinstance(sort, Array):
        return np.full((length,) * sort.ndim, number, sort.dtype)[...]  # a view, so that its aliases are views too
    if isinstance(sort, Items):
        items = [sample(item, number, length) for item in sort.sorts]
        if sort.container is list:
            return (items * length)[: max(length, len(items))]
        return tuple(items) if sort.container is tuple else sort.container(*items)
    if isinstance(sort, Fixed):
        return slice(None) if sort == _SLICE else np.random.default_rng(0) if sort == _RNG else sort.value
    return sort(number)


def outcome(function: Callable[..., Any], sorts: tuple[Sort, ...], constants: dict[int, int]) -> Sort | None:
    """
    The sort of the result, or None if no samples suit the function. Raises if Python refuses these sorts outright.

    :param constants: The value of each argument that is a whole number in the source, such as an axis.
    """
    for known, number, length in itertools.product((constants, {}), (1, 0), (2, 1)):
        values = [known.get(i) if i in known else sample(sort, number, length) for i, sort in enumerate(sorts)]
        try:
            with ignoring_warnings(), np.errstate(all="ignore"):
                return sort_of(function(*values), sources_of(sorts))
        except (ValueError, LookupError, ArithmeticError):
            continue
    return None
