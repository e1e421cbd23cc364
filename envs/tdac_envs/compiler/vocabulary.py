"""
What a user's compiled function may name, and how we read its statements: as a Python function applied to variables.
Numba compiles more, but not always to what Python does.

``scripts/tools/check_compiler.py`` compares these calls with Python's. Add a name there when you add one here.
"""

# Numba compares the parameters of a function with those of its implementation, annotations included.
# mypy: disable-error-code="no-untyped-def"

import enum
import inspect
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from tdac_envs.compiler.draws import Draws, is_absent
from tdac_envs.compiler.internals import (
    intrinsic,
    ir_utils,
    is_jitted,
    overload,
    prange,
    register_jitable,
    statements,
    types,
)

_MATH = """
acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh degrees erf erfc exp expm1 fabs floor gamma gcd hypot
isfinite isinf isnan lgamma log log10 log1p log2 pow radians sin sinh sqrt tan tanh trunc"""
_NUMPY = """
abs add arccos arcsin arctan arctan2 cbrt ceil copysign cos cosh deg2rad degrees divide equal exp exp2 expm1 fabs floor
floor_divide fmax fmin greater greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p log2
logaddexp logical_and logical_not logical_or logical_xor maximum minimum mod multiply negative not_equal power rad2deg
radians rint sign sin sinh sqrt square subtract tan tanh trunc
arange array asarray ascontiguousarray copy diag empty empty_like eye full full_like identity linspace ones ones_like
zeros zeros_like append column_stack concatenate flip hstack outer ravel repeat reshape roll stack transpose vstack
all allclose amax amin any argmax argmin argsort around array_equal bincount clip convolve count_nonzero cumprod cumsum
diff digitize dot flatnonzero interp isclose max mean median min nonzero prod round searchsorted sort std sum trace
unique var where
bool_ float32 float64 int8 int16 int32 int64 uint8 uint16 uint32"""
FUNCTIONS = {
    *(abs, all, any, bool, divmod, enumerate, float, int, len, list, max, min, pow, range, reversed, round, slice),
    *(sorted, sum, zip, prange, np.linalg.norm, np.linalg.solve),
    *(getattr(math, name) for name in _MATH.split()),
    *(getattr(np, name) for name in _NUMPY.split()),
}
_ATTRIBUTES = {
    "array": "T dtype ndim shape size all any argmax argmin argsort astype clip copy cumprod cumsum dot fill flatten "
    "item max mean min nonzero prod ravel repeat reshape sort std sum transpose var",
    "list": "append clear copy count extend index insert pop remove reverse sort",
    "dict": "get items keys values",
}
ATTRIBUTES = {kind: names.split() for kind, names in _ATTRIBUTES.items()}
NO_OUT = "a call fills an array that it is given. Assign its result, as in x[:] = ..."


def objection(name: str, value: Any) -> str | None:
    """Why compiled code cannot use a value from outside the function, and the fix."""
    if is_jitted(value) or inspect.ismodule(value) or _is_data(value):
        return None
    if isinstance(value, type) and issubclass(value, tuple | enum.IntEnum) and value is not tuple:
        return None
    if callable(value):
        known = any(value is function for function in FUNCTIONS)
        return None if known else f"{name} is not among the calls that compile. Write it with loops and arithmetic"
    if isinstance(value, np.random.Generator):
        return f"{name} is a generator from outside the function. Draw from rng"
    fix = "Make it an array, or a tuple or named tuple of numbers"
    return f"{name} is a {type(value).__name__} from outside the function. {fix}"


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_data, value))
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in (bool, int, float, str, type(None)) or isinstance(value, np.dtype)


def _conversion(target: Any) -> Any:
    """Numba's own ``float`` and ``int`` leave a number of 32 bits as it is."""

    def convert(_, x):
        is_number = isinstance(x, types.Float | types.Integer | types.Boolean)
        if is_number:
            return target(x), lambda context, builder, _, values: context.cast(builder, values[0], x, target)
        if isinstance(x, types.StringLiteral) and target == types.float64:  # as in float("inf")
            return target(x), lambda context, *_: context.get_constant(target, float(x.literal_value))

    return intrinsic(prefer_literal=True)(convert)


to_float, to_int = _conversion(types.float64), _conversion(types.int64)


def _clip(a, a_min, a_max): ...
def _reversed(sequence): ...


@overload(_clip)
def _(a, a_min, a_max):
    if is_absent(a_min):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if is_absent(a_max):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


@overload(_reversed)
def _(sequence):
    def backwards(sequence):
        last = sequence.start + (len(sequence) - 1) * sequence.step
        return range(last, sequence.start - sequence.step, -sequence.step)

    if isinstance(sequence, types.Array):
        return lambda sequence: sequence[::-1]
    return backwards if isinstance(sequence, types.RangeType) else None


@register_jitable
def _any(values):
    found = False
    for value in values:
        found |= bool(value)
    return found


@register_jitable
def _all(values):
    found = True
    for value in values:
        found &= bool(value)
    return found


# What is called in place of a function, and what stands for a type where it is a dtype
REPLACEMENTS = {float: to_float, int: to_int, np.clip: _clip, reversed: _reversed, any: _any, all: _all}
ORIGINALS = {ours: original for original, ours in REPLACEMENTS.items()}
DTYPES = {float: np.float64, int: np.int64, bool: np.bool_}
ONLY_OURS = {reversed, any, all}  # Numba has no type even for their names.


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


def plain_type(kind: Any) -> Any:
    """A Numba type, without its constant value or its chance of being None."""
    return types.unliteral(kind.type if isinstance(kind, types.Optional) else kind)


_FAMILIES = {
    "array": types.Array,
    "list": types.List,
    "dict": (types.DictType, types.LiteralStrKeyDict),
    "tuple": types.BaseTuple,
    "float": types.Float,
    "int": types.Integer,
    "bool": types.Boolean,
    "rng": Draws,
    "slice": types.SliceType,
    "module": types.Module,
}


def family(kind: Any) -> str:
    """A word for a Numba type."""
    return next((name for name, classes in _FAMILIES.items() if isinstance(plain_type(kind), classes)), "other")
