"""
Eight numbers at a time, in one vector register.

Left to itself the compiler vectorises a loop behind checks that cost as much as a row of 64 weights. With lanes the
order of every sum is also written down, so a result does not depend on what the compiler inlines.
"""

import operator
from collections.abc import Callable
from typing import Any

from tdac_envs.compiler.internals import (
    PrimitiveModel,
    cgutils,
    intrinsic,
    ir,
    lower_builtin,
    register_model,
    type_callable,
    types,
)

WIDTH = 8
_INDEX = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes[{dtype}]")


@register_model(Lanes)
class _Model(PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH))


def _define(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: left if isinstance(left, Lanes) and left == right else None)
    lower_builtin(operation, Lanes, Lanes)(lambda _, builder, __, values: getattr(builder, instruction)(*values))


for _operation, _instruction in (operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"):
    _define(_operation, _instruction)


def _shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INDEX, WIDTH), order))


def _repeat(builder: Any, number: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(number.type, WIDTH)(ir.Undefined), number, _INDEX(0))
    return _shuffle(builder, vector, vector, [0] * WIDTH)


def _llvm(builder: Any, name: str, vector: Any, result: Any, *arguments: Any, suffix: str = "", **flags: Any) -> Any:
    name = f"llvm.{name}.v{WIDTH}{vector.element.intrinsic_name}{suffix}"
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **flags)


def _access(context: Any, builder: Any, kind: types.Array, array: Any, start: Any, count: Any) -> tuple[Any, Any, Any]:
    """The type of the vector, its address, and which of its lanes are among the first ``count``."""
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        with builder.if_then(builder.icmp_signed(">", count, count.type(0))):
            used = builder.select(builder.icmp_signed("<", count, count.type(WIDTH)), count, count.type(WIDTH))
            for index in start, builder.sub(builder.add(start, used), used.type(1)):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
    vector = ir.VectorType(context.get_value_type(kind.dtype), WIDTH)
    places = ir.Constant(ir.VectorType(_INDEX, WIDTH), list(range(WIDTH)))
    mask = builder.icmp_signed("<", places, _repeat(builder, builder.trunc(count, _INDEX)))
    return vector, builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer()), mask


@intrinsic
def load(_: Any, array: Any, start: Any, count: Any) -> Any:
    """``array[start : start + count]``, cut off or padded with zeros. A ``count`` of ``WIDTH`` costs nothing."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector, address, mask = _access(context, builder, array, *values)
        return _llvm(builder, "masked.load", vector, vector, address, _INDEX(4), mask, vector(None), suffix=".p0")

    return Lanes(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, start: Any, count: Any, lanes: Any) -> Any:
    """Write the first ``count`` lanes. Some processors are slow at that unless ``count`` is ``WIDTH``."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector, address, mask = _access(context, builder, array, *values[:3])
        _llvm(builder, "masked.store", vector, ir.VoidType(), values[3], address, _INDEX(4), mask, suffix=".p0")
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp, Lanes(array.dtype)), emit


@intrinsic
def repeat(_: Any, like: Any, number: Any) -> Any:
    """A number in every lane, with the dtype of an array or of other lanes."""
    return Lanes(like.dtype)(like, like.dtype), lambda _, builder, __, values: _repeat(builder, values[1])


@intrinsic
def first(_: Any, lanes: Any, count: Any) -> Any:
    """The first ``count`` lanes, and zeros."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        places = ir.Constant(ir.VectorType(_INDEX, WIDTH), list(range(WIDTH)))
        mask = builder.icmp_signed("<", places, _repeat(builder, builder.trunc(values[1], _INDEX)))
        return builder.select(mask, values[0], values[0].type(None))

    return lanes(lanes, types.intp), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, in one instruction where there is one."""
    return a(a, a, a), lambda _, builder, __, values: _llvm(builder, "fmuladd", values[0].type, values[0].type, *values)


@intrinsic
def where_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])

    return left(left, left, left, left), emit


@intrinsic
def magnitude(_: Any, lanes: Any) -> Any:
    return lanes(lanes), lambda _, builder, __, values: _llvm(builder, "fabs", values[0].type, values[0].type, *values)


@intrinsic
def over_root(_: Any, numerator: Any, square: Any) -> Any:
    """``numerator / sqrt(square)`` for a finite, positive ``square``. It may be off in the last bits."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        root = _llvm(builder, "sqrt", values[1].type, values[1].type, values[1], fastmath=("fast",))
        return builder.fdiv(values[0], root, flags=("fast",))

    return square(square, square), emit


def _add_pairs(builder: Any, left: Any, right: Any) -> Any:
    even = [0, 2, 8, 10, 4, 6, 12, 14]
    return builder.fadd(*(_shuffle(builder, left, right, [place + odd for place in even]) for odd in (0, 1)))


@intrinsic
def totals(_: Any, eight: Any) -> Any:
    """The sum of each of eight vectors, as one vector."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        parts = cgutils.unpack_tuple(builder, values[0])
        while len(parts) > 2:
            parts = [_add_pairs(builder, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
        return builder.fadd(*(_shuffle(builder, parts[0], parts[1], order) for order in halves))

    return eight.dtype(eight), emit


def _everywhere(builder: Any, vector: Any) -> Any:
    for distance in 4, 2, 1:
        vector = builder.fadd(vector, _shuffle(builder, vector, vector, [i ^ distance for i in range(WIDTH)]))
    return vector


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.extract_element(_everywhere(builder, values[0]), _INDEX(0))

    return lanes.dtype(lanes), emit


@intrinsic
def repeat_total(_: Any, lanes: Any) -> Any:
    """The sum, in every lane."""
    return lanes(lanes), lambda _, builder, __, values: _everywhere(builder, values[0])


@intrinsic
def allow_rough_roots(_: Any) -> Any:
    """In the function that calls this, :func:`over_root` may be right to only three digits in float32."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        set.add(builder.function.attributes, '"reciprocal-estimates"="vec-sqrtf:0"')  # llvmlite does not list this one.
        builder.function.attributes.add("noinline")
        return context.get_dummy_value()

    return types.none(), emit
