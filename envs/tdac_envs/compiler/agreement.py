"""
Follows what each variable would hold in Python through a typed function and its helpers, and refuses the function
where Numba's types would give another answer. All branches count, however rarely they are taken.
"""

import inspect
import operator
from collections import defaultdict
from typing import Any

from tdac_envs.compiler import rules
from tdac_envs.compiler.guards import IN_PLACE
from tdac_envs.compiler.internals import is_jitted, statements, types
from tdac_envs.compiler.operations import Operation, family
from tdac_envs.compiler.pipeline import typed
from tdac_envs.compiler.refusals import Disagreement, at
from tdac_envs.compiler.samples import (
    OPAQUE,
    Fixed,
    Items,
    Sort,
    combinations,
    items_of,
    leaves,
    listed,
    sample,
    sort_of,
    sorts_of_type,
    sources_of,
)

_RETURNED = "the returned value"
_LARGEST_CONSTANT = 8  # A larger one, as a size or a power, could make a sample slow.


def check_agreement(compiled: Any) -> set[int]:
    """Raises ``NotCompilable``, or returns the places of the arguments whose entries the function may change."""
    program = _Program(frozenset(range(len(compiled.signature.args))))
    entry = program.frame(compiled)
    for index, kind in enumerate(compiled.signature.args):
        entry.add(index, sorts_of_type(kind, frozenset([index])))
    while program.sweep() or any(frame.guess() for frame in list(program.frames.values())):
        pass
    return {index for index in program.written if isinstance(compiled.signature.args[index], types.Array)}


class _Program:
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

    def __init__(self, program: _Program, compiled: Any) -> None:
        self.program, (self.statements, self.types) = program, typed(compiled)
        self.sorts: dict[Any, set[Sort]] = defaultdict(set)
        self._outcomes: dict[tuple, Sort | None] = {}

    def add(self, key: Any, sorts: set[Sort]) -> None:
        self.program.grow(self.sorts[key], sorts)

    def read(self, name: str) -> set[Sort]:
        sorts, kind = self.sorts[name], self.types[name]
        if family(kind) != "list":
            return sorts
        stored = self.program.stored[rules.item_type(kind)]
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
                rules.check_held(sort, kind)
            self.add(statement.target.name, sorts)
        elif operation:
            self._apply(operation, types.none)
        elif isinstance(statement, statements.Return):
            self.add(_RETURNED, self.read(statement.value.name))
        elif not isinstance(statement, statements.Jump | statements.Branch | statements.StaticRaise | statements.Del):
            raise Disagreement(rules.UNKNOWN)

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
                    rules.check_entry(kind, self.read(key.name), self.read(item.name))
                return {OPAQUE}
            case "getattr":
                return self._attribute(value.value.name, value.attr, kind)
            case "pair_second" | "undef" | "null":
                return sorts_of_type(kind, frozenset())
        raise Disagreement(rules.UNKNOWN)

    def _attribute(self, owner: str, name: str, kind: Any) -> set[Sort]:
        rules.check_attribute(self.types[owner], name)
        if isinstance(kind, types.BoundFunction):
            return {OPAQUE}
        known = [sort for sort in self.read(owner) if sort not in (OPAQUE, Fixed(None))]
        return {sort_of(getattr(sample(sort), name), sources_of([sort])) for sort in known}

    def _apply(self, operation: Operation, kind: Any) -> set[Sort]:
        given, kinds = [self.read(name) for name in operation.arguments], [self.types[n] for n in operation.arguments]
        if is_jitted(operation.function):
            return self._enter(operation, given)
        rules.check_operation(operation, kinds, given)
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
            self._outcomes[key] = rules.checked_outcome(operation, sorts, small, kind)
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
            rules.check_writable(kinds[target], given[target])
            self.program.written |= sources_of(given[target])
        elif changes and family(kinds[0]) == "list" and function not in ("sort", operator.imul):
            is_many = function in ("extend", operator.iadd) or (len(kinds) == 3 and family(kinds[1]) == "slice")
            new = {item for sort in given[-1] for item in items_of(sort)} if is_many else given[-1]
            for sort in new:
                rules.check_held(sort, rules.item_type(kinds[0]))
            self.program.grow(self.program.stored[rules.item_type(kinds[0])], new)

    def _enter(self, operation: Operation, given: list[set[Sort]]) -> set[Sort]:
        helper, n_placed = operation.function, len(given) - len(operation.keywords)
        frame = self.program.frame(helper.overloads[operation.signature.args])
        signature = inspect.signature(helper.py_func)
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
