"""
Arithmetic on a *row*: one float32 for each of 32 samples, in vector registers.

A *tile* is an array with such a row for each unit of a layer, so whatever is done to one sample is done to 32. Rows are
LLVM's own vectors, which it splits to fit any processor. Numbers mix with rows as they do in NumPy.
"""

import math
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
from tdac_envs.compiler.jit import inlined

TILE = 32
_FLOATS, _INTEGERS = (ir.VectorType(element, TILE) for element in (ir.FloatType(), ir.IntType(32)))
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


class Row(types.Type):
    pass


ROW = Row("Row")
register_model(Row)(lambda manager, kind: PrimitiveModel(manager, kind, _FLOATS))


def _repeat(builder: Any, number: Any) -> Any:
    vector = builder.insert_element(_FLOATS(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, _INTEGERS(None))


def _rows(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    return [
        value if kind == ROW else _repeat(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _llvm(builder: Any, name: str, *arguments: Any, **flags: Any) -> Any:
    """Call an intrinsic whose result is like its first argument."""
    kind = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{TILE}f32")
    return builder.call(function, arguments, **flags)


def _define(operation: Callable[..., Any], instruction: str) -> None:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_rows(context, builder, signature, values), flags=("contract",))

    type_callable(operation)(lambda _: lambda left, right: ROW if ROW in (left, right) else None)
    for kinds in (Row, Row), (Row, types.Number), (types.Number, Row):
        lower_builtin(operation, *kinds)(emit)


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


def _elementwise(emit: Callable[[Any, Any], Any], result: Any = ROW) -> Any:
    """A function of one row or number, from the code that it emits."""
    return intrinsic(lambda _, x: (result(x), lambda *call: emit(call[1], *_rows(*call))))


def _total(builder: Any, row: Any) -> Any:
    return _llvm(builder, "vector.reduce.fadd", ir.FloatType()(-0.0), row, fastmath=("reassoc",))


def _power_of_two(builder: Any, whole: Any) -> Any:
    biased = builder.add(builder.fptosi(whole, _INTEGERS), _INTEGERS(_EXPONENT_BIAS))
    return builder.bitcast(builder.shl(biased, _INTEGERS(_MANTISSA_BITS)), _FLOATS)


def _binary_exponent(builder: Any, positive: Any) -> Any:
    biased = builder.lshr(builder.bitcast(positive, _INTEGERS), _INTEGERS(_MANTISSA_BITS))
    return builder.sitofp(builder.sub(biased, _INTEGERS(_EXPONENT_BIAS)), _FLOATS)


full = _elementwise(lambda _, x: x)
sqrt = _elementwise(lambda builder, x: _llvm(builder, "sqrt", x))
rint = _elementwise(lambda builder, x: _llvm(builder, "rint", x))
absolute = _elementwise(lambda builder, x: _llvm(builder, "fabs", x))
total = _elementwise(_total, types.float32)
power_of_two = _elementwise(_power_of_two)
binary_exponent = _elementwise(_binary_exponent)


@intrinsic
def if_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = _rows(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered(">", *rows[:2]), *rows[2:])

    return ROW(left, right, then, otherwise), emit


@inlined
def clip(x: Any, low: Any, high: Any) -> Any:
    """A NaN stays one."""
    return if_greater(x, high, high, if_greater(low, x, low, x))


@inlined
def exp(x: Any) -> Any:
    """``2^n exp(r)`` with ``|r| <= log(2) / 2``. It stops at ``exp(+-40)``, since subnormal numbers are slow."""
    x = clip(x, -40.0, 40.0)
    n = rint(x * (1 / math.log(2)))
    r = x - n * math.log(2)
    return power_of_two(n) * (1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720)))))))


@inlined
def log(x: Any) -> Any:
    """``n log(2) + 2 atanh(t)``, where ``x = 2^n (1 + t) / (1 - t)`` and ``|t| < 0.18``."""
    n = binary_exponent(x * math.sqrt(2))
    t = (x - power_of_two(n)) / (x + power_of_two(n))
    square = t * t
    return n * math.log(2) + t * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))


def _data(context: Any, builder: Any, kind: types.Array, array: Any) -> Any:
    assert kind.dtype == types.float32
    assert kind.layout == "C"
    return context.make_array(kind)(context, builder, array).data


def _address(builder: Any, data: Any, index: Any, stride: Any = TILE) -> Any:
    """Of the row that starts ``index * stride`` numbers after ``data``."""
    stride = index.type(stride) if isinstance(stride, int) else stride
    return builder.bitcast(builder.gep(data, [builder.mul(index, stride)]), _FLOATS.as_pointer())


@intrinsic
def get(_: Any, tile: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(builder, _data(context, builder, tile, values[0]), values[1]), align=4)

    return ROW(tile, types.intp), emit


@intrinsic
def put(_: Any, tile: Any, index: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[2], _address(builder, _data(context, builder, tile, values[0]), values[1]), align=4)
        return context.get_dummy_value()

    return types.none(tile, types.intp, ROW), emit


@intrinsic
def interleave(_: Any, left: Any, right: Any) -> Any:
    """``left[0], right[0], left[1], ...``, as two rows."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        order = [place + side for place in range(TILE) for side in (0, TILE)]
        halves = [builder.shuffle_vector(*values, _INTEGERS(half)) for half in (order[:TILE], order[TILE:])]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(ROW, 2)(ROW, ROW), emit


@intrinsic
def add_product(_: Any, out: Any, stride: Any, matrix: Any, strides: Any, shape: Any, tile: Any) -> Any:
    """
    Add the product of a matrix and a tile to the rows of ``out``, which start ``stride`` numbers apart.

    The matrix has any ``shape`` and ``strides``, so this is all three products of backpropagation. It works on as many
    rows at a time as the processor has registers for their sums.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target, weights, source = (_data(context, builder, signature.args[i], values[i]) for i in (0, 2, 5))
        down, across = cgutils.unpack_tuple(builder, values[3])
        n_rows, depth = cgutils.unpack_tuple(builder, values[4])

        def add_rows(first: Any, count: int) -> None:
            rows = [builder.add(first, first.type(i)) for i in range(count)]
            starts = [builder.gep(weights, [builder.mul(row, down)]) for row in rows]
            sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in rows]
            with cgutils.for_range(builder, depth) as loop:
                x = builder.load(_address(builder, source, loop.index), align=4)
                for start, so_far in zip(starts, sums, strict=True):
                    weight = _repeat(builder, builder.load(builder.gep(start, [builder.mul(loop.index, across)])))
                    builder.store(_llvm(builder, "fmuladd", weight, x, builder.load(so_far)), so_far)
            for row, so_far in zip(rows, sums, strict=True):
                place = _address(builder, target, row, values[1])
                builder.store(builder.fadd(builder.load(place, align=4), builder.load(so_far)), place, align=4)

        block = 8 if "+avx512f" in context.codegen().magic_tuple()[2] else 2
        whole = builder.and_(n_rows, n_rows.type(-block))
        for start, stop, count in (n_rows.type(0), whole, block), (whole, n_rows, 1):
            with cgutils.for_range_slice(builder, start, stop, n_rows.type(count)) as (first, _):
                add_rows(first, count)
        return context.get_dummy_value()

    pair = types.UniTuple(types.intp, 2)
    return types.none(out, types.intp, matrix, pair, pair, tile), emit
