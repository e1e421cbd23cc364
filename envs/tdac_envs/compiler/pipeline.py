"""Numba's pipeline for a user's function, with our passes in it."""

import operator
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from tdac_envs.compiler import fallback
from tdac_envs.compiler.guards import RESULT, Guard, guards_of
from tdac_envs.compiler.internals import (
    CompilerBase,
    DefaultPassBuilder,
    FunctionPass,
    inline_closurecall,
    ir_utils,
    is_jitted,
    register_pass,
    statements,
    typed_passes,
    types,
    untyped_passes,
)
from tdac_envs.compiler.preparation import drop_inner_functions, prepare, require
from tdac_envs.compiler.refusals import place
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
