"""One view of Numba's many kinds of typed statement: a Python function, applied to variables."""

import operator
from typing import Any, NamedTuple

from tdac_envs.compiler.draws import Draws
from tdac_envs.compiler.internals import ir_utils, statements, types
from tdac_envs.compiler.vocabulary import ORIGINALS


class Operation(NamedTuple):
    """
    :param function: What Python would call. A method is its name, and its object is the first argument.
    :param arguments: Names of variables. The last of them belong to the ``keywords``.
    :param signature: The types that Numba casts the call's own arguments to, if it is known.
    """

    function: Any
    arguments: tuple[str, ...]
    keywords: tuple[str, ...] = ()
    signature: Any = None

    @property
    def name(self) -> str:
        return self.function if isinstance(self.function, str) else getattr(self.function, "__name__", "")


def operation_of(statement: Any, state: Any) -> Operation | None:
    """None if the statement only moves values about. ``state`` is that of Numba's pipeline."""
    if isinstance(statement, statements.SetItem | statements.StaticSetItem):
        index = getattr(statement, "index_var", statement.index)
        names = statement.target.name, index.name, statement.value.name
        return Operation(operator.setitem, names, (), state.calltypes.get(statement))
    value: Any = statement.value if isinstance(statement, statements.Assign) else None
    match getattr(value, "op", None):
        case "binop" | "inplace_binop":
            function, variables = value.fn, [value.lhs, value.rhs]
        case "unary":
            function, variables = value.fn, [value.value]
        case "getitem":
            function, variables = operator.getitem, [value.value, value.index]
        case "static_getitem" if value.index_var is not None:
            function, variables = operator.getitem, [value.value, value.index_var]
        case "call":
            return _call(value, state)
        case _:
            return None
    return Operation(function, tuple(variable.name for variable in variables), (), state.calltypes.get(value))


def _call(call: Any, state: Any) -> Operation:
    kind, names = state.typemap[call.func.name], [variable.name for variable in (*call.args, *dict(call.kws).values())]
    source = ir_utils.guard(ir_utils.get_definition, state.func_ir, call.func)
    function: Any = None
    if isinstance(kind, types.Dispatcher):
        function = kind.dispatcher
    elif isinstance(source, statements.Global | statements.FreeVar):
        function = ORIGINALS.get(source.value, source.value)
    elif getattr(source, "op", None) == "getattr":
        owner = state.typemap[source.value.name]
        if isinstance(owner, types.Module):
            function = getattr(owner.pymod, source.attr)
        else:
            function, names = source.attr, [source.value.name, *names]
    is_plain = call.vararg is None and getattr(call, "varkwarg", None) is None
    return Operation(function if is_plain else None, tuple(names), tuple(dict(call.kws)), state.calltypes.get(call))


def family(kind: Any) -> str:
    """A word for a Numba type."""
    kind = types.unliteral(kind.type if isinstance(kind, types.Optional) else kind)
    families = {"array": types.Array, "list": types.List, "dict": (types.DictType, types.LiteralStrKeyDict)}
    families |= {"tuple": types.BaseTuple, "float": types.Float, "int": types.Integer, "bool": types.Boolean}
    families |= {"rng": Draws, "slice": types.SliceType, "module": types.Module}
    return next((name for name, classes in families.items() if isinstance(kind, classes)), "other")
