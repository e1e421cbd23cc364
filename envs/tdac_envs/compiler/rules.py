"""When Numba's types give another answer than Python's, and what the user should write instead."""

import operator
from typing import Any

import numpy as np

from tdac_envs.compiler import draws, vocabulary
from tdac_envs.compiler.internals import as_dtype, types
from tdac_envs.compiler.operations import Operation, family
from tdac_envs.compiler.refusals import Disagreement
from tdac_envs.compiler.samples import Array, Fixed, Items, Sort, dtype_of, leaves, outcome

UNKNOWN = "this is not among the things that compile. Write it with numbers, arrays, loops and plain calls"
_NUMBERS = "float", "int", "bool"
# On booleans these give the same number, whether or not the result is a boolean again.
_SAME_FOR_BOOLEANS = {"mul", "imul", "and_", "iand", "or_", "ior", "xor", "ixor", "abs", "pos", "multiply"}
_SELECTING = operator.getitem, min, max, sorted, list, zip, enumerate, "pop"
# The most arguments before `out`, which Numba would fill without checks.
_MOST_ARGUMENTS = {"dot": 2, "round": 2, "around": 2, "clip": 3}


def _plain(kind: Any) -> Any:
    return types.unliteral(kind.type if isinstance(kind, types.Optional) else kind)


def item_type(kind: Any) -> Any:
    return _plain(kind).dtype


def _pairs(sort: Sort, kind: Any) -> list[tuple[np.dtype, np.dtype]]:
    """Python's dtype and Numba's, for each number or array in a value."""
    kind = _plain(kind)
    if isinstance(sort, Items) and family(kind) == "list":
        return [pair for item in sort.sorts for pair in _pairs(item, kind.dtype)]
    if (
        isinstance(sort, Items)
        and sort.container is not list
        and family(kind) == "tuple"
        and len(kind) == len(sort.sorts)
    ):
        return [pair for item, part in zip(sort.sorts, kind, strict=True) for pair in _pairs(item, part)]
    element = kind.dtype if family(kind) == "array" else kind
    if (dtype := dtype_of(sort)) is None or family(element) not in _NUMBERS:
        return []
    return [(dtype, as_dtype(element))]


def check_held(sort: Sort, kind: Any) -> None:
    """That a variable or a container of this type keeps such a value as it is."""
    for ours, numbas in _pairs(sort, kind):
        if not np.can_cast(ours, numbas):
            is_cut = ours.kind == "f" and numbas.kind != "f"
            fix = "Start it with floats, as in [0.0] * n" if is_cut else "Convert it with float() or int()"
            raise Disagreement(f"a value of type {ours} would be cut to the {numbas} that its place holds. {fix}")


def check_entry(dictionary: Any, keys: set[Sort], values: set[Sort]) -> None:
    if isinstance(dictionary, types.DictType):
        for sorts, kind in (keys, dictionary.key_type), (values, dictionary.value_type):
            for sort in sorts:
                check_held(sort, kind)


def check_writable(kind: Any, sorts: set[Sort]) -> None:
    if not _plain(kind).mutable:
        raise Disagreement("it changes an array that is outside the function. Keep that in state, or copy it")
    if any(ours != numbas for sort in sorts for ours, numbas in _pairs(sort, kind)):
        raise Disagreement("this array may have been made of whole numbers, and cut what it stores. Give it a dtype")


def check_attribute(owner: Any, name: str) -> None:
    kind = family(owner)
    if kind == "module":
        if objection := vocabulary.objection(name, getattr(owner.pymod, name)):
            raise Disagreement(objection)
    else:
        known = (
            draws.METHODS if kind == "rng" else vocabulary.ATTRIBUTES.get(kind, getattr(_plain(owner), "fields", ()))
        )
        if name not in known:
            fix = "Use ravel()" if name == "flat" else "Write it with loops and arithmetic"
            raise Disagreement(f"{name} is not among the attributes that compile. {fix}")


def check_operation(operation: Operation, kinds: list[Any], given: list[set[Sort]]) -> None:
    """What the types alone show."""
    function, name, families = operation.function, operation.name, list(map(family, kinds))
    if function is None:
        raise Disagreement("the call depends on * or on a variable. Name the function and each argument")
    if len(kinds) > getattr(function, "nin", _MOST_ARGUMENTS.get(name, len(kinds))):
        raise Disagreement(vocabulary.NO_OUT)
    if function in (operator.is_, operator.is_not) and types.none not in kinds:
        raise Disagreement("`is` compares objects, and compiled code has none. Use ==")
    if name == "ravel" and getattr(kinds[0], "layout", "C") != "C":
        raise Disagreement("ravel might give a view in Python and a copy here. Use flatten()")
    if function in (operator.getitem, operator.setitem) and families[0] == "array":
        _check_index(_plain(kinds[1]), given[1])
    elif families[:1] == ["dict"] and len(kinds) > 1:
        check_entry(_plain(kinds[0]), given[1], given[2] if function is operator.setitem else set())
    elif families[:1] == ["list"] and name in ("contains", "count", "index", "remove"):
        for sort in given[1]:
            check_held(sort, item_type(kinds[0]))
    repeated = [kind for kind in kinds if family(kind) == "list" and name in ("mul", "imul")]
    if any(family(item_type(kind)) not in _NUMBERS for kind in repeated):
        raise Disagreement("it repeats a list of lists or arrays. Use a comprehension, or an array")


def _check_index(index: Any, sorts: set[Sort]) -> None:
    parts = list(index) if family(index) == "tuple" else [index]
    is_basic = all(family(part) in ("int", "slice") or part in (types.none, types.ellipsis) for part in parts)
    is_basic &= not any(leaf in (bool, np.bool_) for sort in sorts for leaf in leaves(sort))  # NumPy makes it a mask.
    if not is_basic and not (family(index) == "array" and index.ndim == 1):
        raise Disagreement("this index is not whole numbers and slices, or one vector. Use int(), or a loop")


def checked_outcome(operation: Operation, sorts: tuple[Sort, ...], constants: dict[int, int], kind: Any) -> Sort | None:
    """The sort that Python gives, after a check that Numba computes with that sort too."""
    try:
        result = outcome(lambda *values: _apply(operation, values), sorts, constants)
    except (TypeError, AttributeError) as error:
        if Fixed(None) in sorts:  # The function has surely tested for that, and otherwise the replay raises.
            return None
        raise Disagreement(
            f'Python can raise "{type(error).__name__}: {error}". Convert with int() or float()'
        ) from None
    found = [leaf for sort in sorts for leaf in leaves(sort)]
    is_single = any(dtype_of(leaf) == np.float32 for leaf in found if dtype_of(leaf) is not None)
    if is_single and float in found and operation.function not in (operator.setitem, operator.getitem, "append"):
        raise Disagreement("NumPy would round this to float32. Convert with float() or astype(float)")
    if result is not None and operation.function not in _SELECTING and family(kind) != "list":
        _check_computed(operation, result, kind)
    if result is not None:
        _check_shape(result, kind)
    return result


def _apply(operation: Operation, values: tuple[Any, ...]) -> Any:
    function, n_placed = operation.function, len(values) - len(operation.keywords)
    placed, named = values[:n_placed], dict(zip(operation.keywords, values[n_placed:], strict=True))
    return (
        getattr(placed[0], function)(*placed[1:], **named) if isinstance(function, str) else function(*placed, **named)
    )


def _check_shape(result: Sort, kind: Any) -> None:
    is_same = getattr(result, "ndim", 0) == getattr(_plain(kind), "ndim", 0) if isinstance(result, Array) else True
    if isinstance(result, type):
        is_same = family(kind) not in ("list", "tuple") and not getattr(_plain(kind), "ndim", 0)
    elif isinstance(result, Items):
        is_same = family(kind) not in _NUMBERS
    if not is_same:
        raise Disagreement("the result would have another shape than in Python. Write it as a loop")


def _check_computed(operation: Operation, result: Sort, kind: Any) -> None:
    for ours, numbas in _pairs(result, kind):
        if ours == numbas or (ours, numbas) == (np.int64, np.float64):
            continue
        if ours.kind == "b" and operation.name in _SAME_FOR_BOOLEANS:
            continue
        if "b" in (ours.kind, numbas.kind):
            raise Disagreement(
                "booleans do not count as numbers here: NumPy's True + True is True, and Python's ~True is -2. "
                "Write int(a) + int(b), `a or b` or `not a`"
            )
        fix = "Make the base a float, as in 2.0 ** -1" if "pow" in operation.name else "Convert with float() or int()"
        raise Disagreement(f"Python computes this as {ours}, and Numba as {numbas}. {fix}")
