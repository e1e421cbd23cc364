"""
Numba's pipeline for a user's function, with our passes in it. The function is then a graph of blocks of statements.
One pass prepares it before its variables have types, and another adds the guards after that.
"""

import enum
import operator
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from tdac_envs.compiler import fallback, vocabulary
from tdac_envs.compiler.guards import RESULT, Guard, guards_of
from tdac_envs.compiler.internals import (
    CompilerBase,
    DefaultPassBuilder,
    FunctionPass,
    inline_closurecall,
    ir_utils,
    is_jitted,
    register_jitable,
    register_pass,
    statements,
    typed_passes,
    types,
    untyped_passes,
)
from tdac_envs.compiler.refusals import NotCompilable, place
from tdac_envs.compiler.vocabulary import Operation, family, operation_of


class Typed(NamedTuple):
    """A function's statements, each with its operation if it has one, and the Numba type of each variable."""

    statements: list[tuple[Any, Operation | None]]
    types: dict[str, Any]


def typed(compiled: Any) -> Typed:
    return compiled.metadata[Typed]


class Pipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.add_pass_after(_registered(_Prepare), untyped_passes.InlineClosureLikes)
        manager.add_pass_after(_registered(_AddGuards), typed_passes.NopythonTypeInference)
        manager.add_pass_after(_registered(_Merge), typed_passes.NopythonRewrites)
        dropped = untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites
        manager.passes = [entry for entry in manager.passes if entry[0] not in dropped]
        manager.finalize()
        return [manager]


@cache
def _registered(kind: type) -> type:
    """On first use, so that a Numba that refuses our passes cannot stop the import."""
    return register_pass(mutates_CFG=True, analysis_only=False)(kind)


class _Pass(FunctionPass):
    def __init__(self) -> None:
        FunctionPass.__init__(self)


class _Prepare(_Pass):
    _name = "tdac_prepare"

    def run_pass(self, state: Any) -> bool:
        # Numba's short cut for np.array([...]) would write entries unseen by our checks.
        changes: dict[str, Any] = {"enable_inline_arraycall": False, "dead_code_elimination": lambda _: None}
        with mock.patch.multiple(inline_closurecall, **changes):
            untyped_passes.InlineClosureLikes().run_pass(state)
        drop_inner_functions(state.func_ir)
        prepare(state.func_ir)
        return True


class _AddGuards(_Pass):
    _name = "tdac_guards"

    def run_pass(self, state: Any) -> bool:
        function, record = state.func_ir, []
        function._definitions = ir_utils.build_definitions(function.blocks)
        for block in function.blocks.values():
            old, writer = block.body, _Writer(state, block)
            for statement in old:
                operation = operation_of(statement, state)
                if operation is None or operation.function not in (fallback.mark, fallback.heed_signals, require):
                    record.append((statement, operation))
                writer.add(statement, operation)
            block.body = writer.body
        function._definitions = ir_utils.build_definitions(function.blocks)
        state.metadata[Typed] = Typed(record, dict(state.typemap))
        return True


class _Merge(_Pass):
    """Numba's merging of operations on arrays into one loop, where that cannot change the result."""

    _name = "tdac_merge"

    def run_pass(self, state: Any) -> bool:
        record = state.metadata[Typed]
        operations = [operation for _, operation in record.statements if operation]
        is_safe = all(_may_merge(one, [record.types[name] for name in one.arguments]) for one in operations)
        return is_safe and typed_passes.NopythonRewrites().run_pass(state)


def _may_merge(operation: Operation, kinds: list[Any]) -> bool:
    """In the loop two booleans would add up to 2, and an array would be read only after a call had changed it."""
    if is_jitted(operation.function) or operation.function in ("fill", "sort", "shuffle"):
        return all(family(kind) in ("float", "int", "bool", "rng") for kind in kinds)
    arrays = [kind for kind in kinds if isinstance(kind, types.Array)]
    is_elementwise = (
        isinstance(operation.function, np.ufunc) or getattr(operation.function, "__module__", "") == "_operator"
    )
    if not (arrays and is_elementwise) or operation.function in (operator.getitem, operator.setitem):
        return True
    has_guards = operation.name in ("floordiv", "floor_divide")  # They read what merging would remove.
    return not has_guards and any(kind.dtype == types.float64 for kind in arrays)


class _Writer:
    """Builds a block's new body. The types are settled by now, so each new variable must be given its own."""

    def __init__(self, state: Any, block: Any) -> None:
        self.state, self.scope, self.location = state, block.scope, block.loc
        self.body: list[Any] = []

    def add(self, statement: Any, operation: Operation | None) -> None:
        kinds, self.location = self.state.typemap, statement.loc
        target = statement.target if isinstance(statement, statements.Assign) else None
        guards = []
        if operation is not None and not is_jitted(operation.function):
            given = [kinds[name] for name in operation.arguments]
            guards = list(guards_of(operation, given, kinds[target.name] if target else None))
        for guard in (guard for guard in guards if RESULT not in guard.arguments):
            result = self._run(guard, statement, target)
            if guard.replaces:
                self._replace(statement.value, result)
        self.body.append(statement)
        for guard in (guard for guard in guards if RESULT in guard.arguments):
            self._run(guard, statement, target)

    def _run(self, guard: Guard, statement: Any, target: Any) -> Any:
        if guard.advice:
            self._call(fallback.mark, [self._value(fallback.site(f"{place(statement.loc)}: {guard.advice}"))])
        arguments = [target if argument == RESULT else self._value(argument) for argument in guard.arguments]
        return self._call(guard.check, arguments) if guard.check else None

    def _replace(self, expression: Any, right: Any) -> None:
        kinds, context = self.state.typemap, self.state.typingctx
        expression.rhs = right
        del self.state.calltypes[expression]
        arguments = kinds[expression.lhs.name], kinds[right.name]
        self.state.calltypes[expression] = context.resolve_function_type(expression.fn, arguments, {})

    def _value(self, value: str | float) -> Any:
        if isinstance(value, str):
            return statements.Var(self.scope, value, self.location)
        kind = types.int64 if isinstance(value, int) else types.float64
        return self._assign(statements.Const(value, self.location), kind)

    def _assign(self, value: Any, kind: Any) -> Any:
        variable = self.scope.redefine(f"$guard{len(self.state.typemap)}", self.location)
        self.state.typemap[variable.name] = kind
        self.body.append(statements.Assign(value, variable, self.location))
        return variable

    def _call(self, function: Any, arguments: list[Any]) -> Any:
        context = self.state.typingctx
        kind = context.resolve_value_type(function)
        callee = self._assign(statements.Global("guard", function, self.location), kind)
        call = statements.Expr.call(callee, arguments, (), self.location)
        given = tuple(types.unliteral(self.state.typemap[argument.name]) for argument in arguments)
        self.state.calltypes[call] = signature = context.resolve_function_type(kind, given, {})
        return self._assign(call, signature.return_type)


_UNKNOWN = object()


def prepare(function: Any) -> None:
    _leave_to_python(function)
    _translate_names(function)
    _check_unset_variables(function)
    for header in ir_utils.compute_cfg_from_blocks(function.blocks).loops():
        block = function.blocks[header]
        block.body[:0] = _call(block, block.loc, fallback.heed_signals)
    function._definitions = ir_utils.build_definitions(function.blocks)


def drop_inner_functions(function: Any) -> None:
    """Once their calls are inlined. Numba would drop all that looks unused, even a store through an array's row."""
    inner: set[str] = set()
    for statement in [*_assignments(function)] * 2:
        value = statement.value
        if getattr(value, "op", None) == "make_function" or (isinstance(value, statements.Var) and value.name in inner):
            inner.add(statement.target.name)
            closure = getattr(value, "closure", None)
            inner.update([closure.name] if isinstance(closure, statements.Var) else [])
    for block in function.blocks.values():
        block.body = [s for s in block.body if not (isinstance(s, statements.Assign) and s.target.name in inner)]
        for statement in block.body:
            if inner.intersection(variable.name for variable in _read_by(statement)):
                raise NotCompilable(f"{place(statement.loc)}: {_PASSED_ON}")


_PASSED_ON = "it passes on a function that it has just made. Call that function directly, in a loop"


def _assignments(function: Any) -> Iterator[Any]:
    for block in function.blocks.values():
        yield from block.find_insts(statements.Assign)


def _read_by(statement: Any) -> list[Any]:
    if isinstance(statement, statements.Assign):
        value = statement.value
        return [value] if isinstance(value, statements.Var) else value.list_vars() if hasattr(value, "op") else []
    return statement.list_vars()


def _assign(block: Any, location: Any, value: Any) -> Any:
    return statements.Assign(value, block.scope.redefine("$ours", location), location)


def _call(block: Any, location: Any, function: Any, *arguments: Any) -> list[Any]:
    callee = _assign(block, location, statements.Global("ours", function, location))
    return [callee, _assign(block, location, statements.Expr.call(callee.target, list(arguments), (), location))]


def _mark(block: Any, location: Any, advice: str) -> list[Any]:
    number = _assign(block, location, statements.Const(fallback.site(f"{place(location)}: {advice}"), location))
    return [number, *_call(block, location, fallback.mark, number.target)]


def _leave_to_python(function: Any) -> None:
    """A block that raises or prints just fails, and so Python runs it. Its text need not be compiled."""
    prints = []
    for block in function.blocks.values():
        own = [s.loc for s in block.find_insts(statements.Assign) if _outside_value(function, s.value) is print]
        if own or isinstance(block.terminator, statements.Raise):
            arguments = [s for s in block.find_insts(statements.Assign) if isinstance(s.value, statements.Arg)]
            marks = _mark(block, own[0], _PRINTS) if own else []
            block.body = [*arguments, *marks, statements.StaticRaise(ValueError, (), block.terminator.loc)]
            prints += own
    for label in ir_utils.compute_cfg_from_blocks(function.blocks).dead_nodes():
        del function.blocks[label]
    if prints and not any(isinstance(block.terminator, statements.Return) for block in function.blocks.values()):
        raise NotCompilable(f"{place(prints[0])}: {_PRINTS}")
    function._definitions = ir_utils.build_definitions(function.blocks)


_PRINTS = "only Python can print. Remove the print, or make it rare"


def _outside_value(function: Any, value: Any) -> Any:
    """Of a global, a variable of an enclosing function, or an attribute of a module or an enumeration."""
    if isinstance(value, statements.Var):
        value = ir_utils.guard(ir_utils.get_definition, function, value)
    if isinstance(value, statements.Global | statements.FreeVar):
        return value.value
    owner = _outside_value(function, value.value) if getattr(value, "op", None) == "getattr" else None
    return getattr(owner, value.attr, _UNKNOWN) if isinstance(owner, ModuleType | enum.EnumType) else _UNKNOWN


def _translate_names(function: Any) -> None:
    """Refuses what is not in the vocabulary, and puts our versions in place of Numba's."""
    for block in function.blocks.values():
        body: list[Any] = []
        for statement in block.body:
            value = statement.value if isinstance(statement, statements.Assign) else None
            if getattr(value, "op", None) == "call":
                body += _replace_in_call(function, block, value)
            elif not isinstance(value, statements.Var):
                _translate_name(statement, _outside_value(function, value))
            body.append(statement)
        block.body = body


def _translate_name(statement: Any, outside: Any) -> None:
    if outside is _UNKNOWN or outside is fallback.mark:
        return
    if isinstance(outside, enum.IntEnum):
        statement.value = statements.Const(int(outside), statement.loc)
    elif objection := vocabulary.objection(getattr(statement.value, "attr", None) or statement.value.name, outside):
        raise NotCompilable(f"{place(statement.loc)}: {objection}")
    elif callable(outside) and outside in vocabulary.ONLY_OURS:
        statement.value = statements.Global("ours", vocabulary.REPLACEMENTS[outside], statement.loc)


def _replace_in_call(function: Any, block: Any, call: Any) -> list[Any]:
    if "out" in dict(call.kws) and not is_jitted(_outside_value(function, call.func)):
        raise NotCompilable(f"{place(call.loc)}: {vocabulary.NO_OUT}")
    added = []

    def replaced(variable: Any, table: dict) -> Any:
        value = _outside_value(function, variable)
        if not (callable(value) and value in table):
            return variable
        added.append(_assign(block, call.loc, statements.Global("ours", table[value], call.loc)))
        return added[-1].target

    call.func = replaced(call.func, vocabulary.REPLACEMENTS)
    call.args = [replaced(argument, vocabulary.DTYPES) for argument in call.args]
    call.kws = [(name, replaced(argument, vocabulary.DTYPES)) for name, argument in call.kws]
    return added


@register_jitable
def require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _check_unset_variables(function: Any) -> None:
    """A variable that some path leaves unset gets a flag, which is tested wherever it may be read too early."""
    doubtful = _doubtful_reads(function)
    first, body = function.blocks[min(function.blocks)], function.func_id.code
    flags: dict[str, Any] = {}
    for statement, variable in doubtful:
        if variable.unversioned_name not in body.co_varnames + body.co_cellvars:  # It would last from call to call.
            raise NotCompilable(f"{place(statement.loc)}: a variable may be unset here. Give it a value at the start")
        flags.setdefault(variable.name, first.scope.redefine("ours.is_set", first.loc))
    reads = {(id(statement), variable.name) for statement, variable in doubtful}
    for block in function.blocks.values():
        old, block.body = block.body, []
        for statement in old:
            for name in (name for name in flags if (id(statement), name) in reads):
                block.body += _call(block, statement.loc, require, flags[name])
            block.body.append(statement)
            if isinstance(statement, statements.Assign) and statement.target.name in flags:
                block.body.append(_set(flags[statement.target.name], True))
    first.body[:0] = [_set(flag, False) for flag in flags.values()]


def _set(flag: Any, value: bool) -> Any:
    return statements.Assign(statements.Const(value, flag.loc, use_literal_type=False), flag, flag.loc)


def _doubtful_reads(function: Any) -> list[tuple[Any, Any]]:
    blocks, graph = function.blocks, ir_utils.compute_cfg_from_blocks(function.blocks)
    own = {label: {s.target.name for s in block.find_insts(statements.Assign)} for label, block in blocks.items()}
    everything = {name for names in own.values() for name in names if not name.startswith("$")}
    unset: dict[int, set[str]] = {label: set() for label in blocks} | {min(blocks): everything}  # on entry, perhaps
    waiting = [min(blocks)]
    while waiting:
        label = waiting.pop()
        for successor, _ in graph.successors(label):
            if new := unset[label] - own[label] - unset[successor]:
                unset[successor] |= new
                waiting.append(successor)
    found = []
    for label, block in blocks.items():
        for statement in block.body:
            found += [(statement, variable) for variable in _read_by(statement) if variable.name in unset[label]]
            if isinstance(statement, statements.Assign):
                unset[label].discard(statement.target.name)
    return found
