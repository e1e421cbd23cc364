"""
Follows what each variable would hold in Python through a typed function and its helpers, and refuses the function
where Numba's types would give another answer. All branches count, however rarely they are taken.
"""

import operator
from collections import defaultdict
from typing import Any

import numpy as np

from tdac_envs import stdlib
from tdac_envs.compiler import draws, vocabulary
from tdac_envs.compiler.guards import IN_PLACE
from tdac_envs.compiler.internals import as_dtype, is_jitted, statements, types
from tdac_envs.compiler.pipeline import typed
from tdac_envs.compiler.refusals import Disagreement, at
from tdac_envs.compiler.samples import (
    OPAQUE,
    Array,
    Fixed,
    Items,
    Sort,
    combinations,
    dtype_of,
    items_of,
    leaves,
    listed,
    outcome,
    sample,
    sort_of,
    sorts_of_type,
    sources_of,
)
from tdac_envs.compiler.vocabulary import Operation, family, plain_type

_RETURNED = "the returned value"
_LARGEST_CONSTANT = 8  # A larger one, as a size or a power, could make a sample slow.


def check_agreement(compiled: Any) -> set[int]:
    """Raises ``NotCompilable``, or returns the places of the arguments whose entries the function may change."""
    program = _Analysis(frozenset(range(len(compiled.signature.args))))
    entry = program.frame(compiled)
    for index, kind in enumerate(compiled.signature.args):
        entry.add(index, sorts_of_type(kind, frozenset([index])))
    while program.sweep() or any(frame.guess() for frame in list(program.frames.values())):
        pass
    return {index for index in program.written if isinstance(compiled.signature.args[index], types.Array)}


class _Analysis:
    """:ivar stored: For each type of list, the sorts that are put into any list of that type, whatever its name."""

    def __init__(self, arguments: frozenset[int]) -> None:
        self.arguments, self.has_grown = arguments, False
        self.frames: dict[int, _Frame] = {}
        self.written: set[int] = set()
        self.stored: dict[Any, set[Sort]] = defaultdict(set)

    def frame(self, compiled: Any) -> "_Frame":
        if id(compiled) not in self.frames:
            self.frames[id(compiled)], self.has_grown = _Frame(self, compiled), True
        return self.frames[id(compiled)]

    def grow(self, sorts: set[Sort], new: set[Sort]) -> None:
        self.has_grown |= not new <= sorts
        sorts |= new

    def sweep(self) -> bool:
        self.has_grown = False
        for frame in list(self.frames.values()):
            frame.sweep()
        return self.has_grown


class _Frame:
    """One function, for one set of types. ``sorts`` is by the name of a variable, or by the place of an argument."""

    def __init__(self, program: _Analysis, compiled: Any) -> None:
        self.program, (self.statements, self.types) = program, typed(compiled)
        self.sorts: dict[Any, set[Sort]] = defaultdict(set)
        self._outcomes: dict[tuple, Sort | None] = {}

    def add(self, key: Any, sorts: set[Sort]) -> None:
        self.program.grow(self.sorts[key], sorts)

    def read(self, name: str) -> set[Sort]:
        sorts, kind = self.sorts[name], self.types[name]
        if family(kind) != "list":
            return sorts
        stored = self.program.stored[item_type(kind)]
        lists = [sort.sorts for sort in sorts if isinstance(sort, Items)]
        return {s for s in sorts if s != listed([])} | {listed([*items, new]) for items in lists for new in stored}

    def guess(self) -> bool:
        """Gives the first variable of which nothing is known the sorts of its type, so that no check is skipped."""
        for statement, _ in self.statements:
            if isinstance(statement, statements.Assign) and not self.read(name := statement.target.name):
                self.add(name, sorts_of_type(self.types[name], self.program.arguments))
                return True
        return False

    def sweep(self) -> None:
        for statement, operation in self.statements:
            with at(statement.loc):
                self._visit(statement, operation)

    def _visit(self, statement: Any, operation: Operation | None) -> None:
        if isinstance(statement, statements.Assign):
            kind = self.types[statement.target.name]
            sorts = self._apply(operation, kind) if operation else self._move(statement.value, kind)
            for sort in sorts:
                check_held(sort, kind)
            self.add(statement.target.name, sorts)
        elif operation:
            self._apply(operation, types.none)
        elif isinstance(statement, statements.Return):
            self.add(_RETURNED, self.read(statement.value.name))
        elif not isinstance(statement, statements.Jump | statements.Branch | statements.StaticRaise | statements.Del):
            raise Disagreement(UNKNOWN)

    def _move(self, value: Any, kind: Any) -> set[Sort]:
        if isinstance(value, statements.Var):
            return self.read(value.name)
        if isinstance(value, statements.Arg):
            return self.sorts[value.index]
        if isinstance(value, statements.Const | statements.Global | statements.FreeVar):
            return {sort_of(value.value)}
        match value.op:
            case "phi":
                return {s for v in value.incoming_values if isinstance(v, statements.Var) for s in self.read(v.name)}
            case "cast" | "getiter" | "iternext" | "exhaust_iter":  # An iterator has the sorts of what it runs over.
                return self.read(value.value.name)
            case "pair_first":
                return {item for sort in self.read(value.value.name) for item in items_of(sort)}
            case "static_getitem":  # Python unpacks.
                return {item for sort in self.read(value.value.name) for item in _items_at(sort, value.index)}
            case "build_tuple" | "build_list":
                found = combinations([self.read(item.name) for item in value.items])
                return {Items(tuple, sorts) if value.op == "build_tuple" else listed(sorts) for sorts in found}
            case "build_map":
                for key, item in value.items:
                    check_entry(kind, self.read(key.name), self.read(item.name))
                return {OPAQUE}
            case "getattr":
                return self._attribute(value.value.name, value.attr, kind)
            case "pair_second" | "undef" | "null":
                return sorts_of_type(kind, frozenset())
        raise Disagreement(UNKNOWN)

    def _attribute(self, owner: str, name: str, kind: Any) -> set[Sort]:
        check_attribute(self.types[owner], name)
        if isinstance(kind, types.BoundFunction):
            return {OPAQUE}
        known = [sort for sort in self.read(owner) if sort not in (OPAQUE, Fixed(None))]
        return {sort_of(getattr(sample(sort), name), sources_of([sort])) for sort in known}

    def _apply(self, operation: Operation, kind: Any) -> set[Sort]:
        given, kinds = [self.read(name) for name in operation.arguments], [self.types[n] for n in operation.arguments]
        if is_jitted(operation.function):
            return self._enter(operation, given)
        check_operation(operation, kinds, given)
        self._note_changes(operation, kinds, given)
        constants = {i: k.literal_value for i, k in enumerate(kinds) if isinstance(k, types.IntegerLiteral)}
        found: set[Sort] = set()
        for sorts in combinations(given):
            results = self._results(operation, sorts, constants, kind)
            is_known = results and listed([]) not in results
            found |= results if is_known else sorts_of_type(kind, sources_of(sorts) or self._hidden(sorts))
        return found

    def _hidden(self, sorts: tuple[Sort, ...]) -> frozenset[int]:
        """A dictionary may hold any array."""
        return self.program.arguments if OPAQUE in sorts else frozenset()

    def _results(
        self, operation: Operation, sorts: tuple[Sort, ...], constants: dict[int, int], kind: Any
    ) -> set[Sort]:
        if any(OPAQUE in leaves(sort) for sort in sorts):
            return set()
        small = {index: value for index, value in constants.items() if abs(value) <= _LARGEST_CONSTANT}
        if (key := (id(operation), sorts)) not in self._outcomes:
            self._outcomes[key] = checked_outcome(operation, sorts, small, kind)
        function, result = operation.function, self._outcomes[key]
        # These return one of several values, and samples show only one.
        if function in (min, max):
            return set(sorts) if len(sorts) > 1 else items_of(sorts[0])
        is_item = function == "pop" or (function is operator.getitem and isinstance(sorts[1], type))
        if is_item and isinstance(sorts[0], Items):
            return _items_at(sorts[0], constants.get(1))
        return set() if result is None else {result}

    def _note_changes(self, operation: Operation, kinds: list[Any], given: list[set[Sort]]) -> None:
        function = operation.function
        changes = function is operator.setitem or function in IN_PLACE or function in _CHANGING
        target = int(function == "shuffle")
        if changes and family(kinds[target]) == "array":
            check_writable(kinds[target], given[target])
            self.program.written |= sources_of(given[target])
        elif changes and family(kinds[0]) == "list" and function not in ("sort", operator.imul):
            is_many = function in ("extend", operator.iadd) or (len(kinds) == 3 and family(kinds[1]) == "slice")
            new = {item for sort in given[-1] for item in items_of(sort)} if is_many else given[-1]
            for sort in new:
                check_held(sort, item_type(kinds[0]))
            self.program.grow(self.program.stored[item_type(kinds[0])], new)

    def _enter(self, operation: Operation, given: list[set[Sort]]) -> set[Sort]:
        helper, n_placed = operation.function, len(given) - len(operation.keywords)
        frame = self.program.frame(helper.overloads[operation.signature.args])
        signature = stdlib.signature(helper.py_func)
        bound = signature.bind(*given[:n_placed], **dict(zip(operation.keywords, given[n_placed:], strict=True)))
        for index, (name, parameter) in enumerate(signature.parameters.items()):
            sorts = bound.arguments.get(name, {sort_of(parameter.default)})
            if parameter.kind is parameter.VAR_POSITIONAL:
                sorts = {Items(tuple, items) for items in combinations(list(bound.arguments.get(name, ())))}
            frame.add(index, sorts)
        return frame.sorts[_RETURNED]


_CHANGING = "fill", "sort", "shuffle", "append", "extend", "insert"


def _items_at(sort: Sort, index: int | None) -> set[Sort]:
    is_known = (
        isinstance(sort, Items) and sort.container is not list and index in range(-len(sort.sorts), len(sort.sorts))
    )
    return {sort.sorts[index]} if is_known else items_of(sort)


# The rules: when Numba's types give another answer than Python's, and what the user should write instead.

UNKNOWN = "this is not among the things that compile. Write it with numbers, arrays, loops and plain calls"
_NUMBERS = "float", "int", "bool"
# On booleans these give the same number, whether or not the result is a boolean again.
_SAME_FOR_BOOLEANS = {"mul", "imul", "and_", "iand", "or_", "ior", "xor", "ixor", "abs", "pos", "multiply"}
_SELECTING = operator.getitem, min, max, sorted, list, zip, enumerate, "pop"
# The most arguments before `out`, which Numba would fill without checks.
_MOST_ARGUMENTS = {"dot": 2, "round": 2, "around": 2, "clip": 3}


def item_type(kind: Any) -> Any:
    return plain_type(kind).dtype


def _pairs(sort: Sort, kind: Any) -> list[tuple[np.dtype, np.dtype]]:
    """Python's dtype and Numba's, for each number or array in a value."""
    kind = plain_type(kind)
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
    if not plain_type(kind).mutable:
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
            draws.METHODS
            if kind == "rng"
            else vocabulary.ATTRIBUTES.get(kind, getattr(plain_type(owner), "fields", ()))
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
        _check_index(plain_type(kinds[1]), given[1])
    elif families[:1] == ["dict"] and len(kinds) > 1:
        check_entry(plain_type(kinds[0]), given[1], given[2] if function is operator.setitem else set())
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
        result = outcome(lambda *values: _in_python(operation, values), sorts, constants)
    except (TypeError, AttributeError) as error:
        if Fixed(None) in sorts:  # The function has surely tested for that, and otherwise Python raises.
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


def _in_python(operation: Operation, values: tuple[Any, ...]) -> Any:
    function, n_placed = operation.function, len(values) - len(operation.keywords)
    placed, named = values[:n_placed], dict(zip(operation.keywords, values[n_placed:], strict=True))
    return (
        getattr(placed[0], function)(*placed[1:], **named) if isinstance(function, str) else function(*placed, **named)
    )


def _check_shape(result: Sort, kind: Any) -> None:
    ndim = getattr(plain_type(kind), "ndim", 0)
    if isinstance(result, Array):
        is_same = result.ndim == ndim
    elif isinstance(result, type):
        is_same = family(kind) not in ("list", "tuple") and not ndim
    else:
        is_same = not isinstance(result, Items) or family(kind) not in _NUMBERS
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
