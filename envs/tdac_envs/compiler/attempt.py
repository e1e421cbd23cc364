"""The machine code around a call of a user's function: it saves the arguments, calls, and asks Python if that fails."""

from typing import Any

import numpy as np

from tdac_envs.compiler.draws import take_generator
from tdac_envs.compiler.escapes import word_at
from tdac_envs.compiler.internals import BIT_GENERATOR, cgutils, types
from tdac_envs.compiler.pointers import call_code, code

CALLS, RESUME = range(2)  # entries of a replay's counts: the calls so far, and the first that is to be tried compiled
_STACK_BYTES = 2048
_WORD = np.dtype(np.intp).itemsize


class Attempt:
    """:param replay: The ``Replay`` that the code calls, and whose signature it has."""

    def __init__(self, replay: Any, context: Any, builder: Any, arguments: list[Any]) -> None:
        self.replay, self.context, self.builder = replay, context, builder
        self.arguments = list(zip(replay.signature.args, arguments, strict=True))
        self.rows = [self._row(index, *argument) for index, argument in enumerate(self.arguments)]
        self.results = cgutils.alloca_once(builder, context.get_value_type(types.float64), len(replay.returned) + 1)

    def run(self, inner: Any) -> Any:
        builder, replay = self.builder, self.replay
        backup, heap = self._back_up()
        outcome = cgutils.alloca_once_value(builder, cgutils.intp_t(1))  # 0: done; 1: replay; -1: Python has raised
        counts = [word_at(builder, replay.counts.ctypes.data + 8 * index) for index in (CALLS, RESUME)]
        builder.store(calls := builder.add(builder.load(counts[0]), cgutils.intp_t(1)), counts[0])
        with builder.if_then(builder.icmp_signed(">=", calls, builder.load(counts[1])), likely=True):
            self._try(inner, outcome)
        with cgutils.if_unlikely(builder, builder.icmp_signed(">", builder.load(outcome), cgutils.intp_t(0))):
            builder.store(builder.sext(self._python_raises(backup), cgutils.intp_t), outcome)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, heap)):
            self.context.nrt.free(builder, heap)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, builder.load(outcome))):
            self.context.call_conv.return_exc(builder)
        return self._result()

    def _row(self, index: int, kind: Any, value: Any) -> list[Any]:
        builder, word = self.builder, cgutils.intp_t
        fields = cgutils.create_struct_proxy(kind)(self.context, builder, value)
        if isinstance(kind, types.Array):
            n_bytes = builder.mul(fields.nitems, fields.itemsize) if index in self.replay.written else word(0)
            return [builder.ptrtoint(fields.data, word), n_bytes, fields.nitems]
        bits = cgutils.create_struct_proxy(BIT_GENERATOR)(self.context, builder, fields.bit_generator)
        start, shared = builder.ptrtoint(bits.parent, word), word(np.random.BitGenerator.__basicsize__)
        # An object's header ends with its type, whose own header is followed by a length, a name and the basic size.
        its_type = self._word(start, object.__basicsize__ - _WORD)
        size = self._word(its_type, object.__basicsize__ + 2 * _WORD)
        return [builder.add(start, shared), builder.sub(size, shared), builder.ptrtoint(fields.parent, word)]

    def _word(self, address: Any, offset: int) -> Any:
        address = self.builder.add(address, address.type(offset))
        return self.builder.load(self.builder.inttoptr(address, address.type.as_pointer()))

    def _back_up(self) -> tuple[Any, Any]:
        """The copy, and the memory to free afterwards, if any."""
        builder, offsets = self.builder, [cgutils.intp_t(0)]
        for _, n_bytes, _ in self.rows:
            offsets.append(builder.add(offsets[-1], n_bytes))
        slot = cgutils.alloca_once_value(builder, cgutils.voidptr_t(None))
        with cgutils.if_unlikely(builder, builder.icmp_signed(">", offsets[-1], cgutils.intp_t(_STACK_BYTES))):
            builder.store(self.context.nrt.allocate(builder, offsets[-1]), slot)
        heap, stack = builder.load(slot), cgutils.alloca_once(builder, cgutils.int8_t, _STACK_BYTES)
        backup = builder.select(cgutils.is_null(builder, heap), stack, heap)
        for (address, n_bytes, _), offset in zip(self.rows, offsets, strict=False):
            source = builder.inttoptr(address, cgutils.voidptr_t)
            cgutils.raw_memcpy(builder, builder.gep(backup, [offset]), source, n_bytes, 1)
        return backup, heap

    def _try(self, inner: Any, outcome: Any) -> None:
        context, builder, signature = self.context, self.builder, inner.signature
        own = self.arguments[: self.replay.n_own]
        values = [v if isinstance(kind, types.Array) else take_generator(context, builder, v) for kind, v in own]
        values += [context.get_constant_null(omitted) for omitted in signature.args[len(own) :]]
        address = builder.inttoptr(cgutils.intp_t(int(code(inner))), cgutils.voidptr_t)
        status, result = call_code(context, builder, address, signature, values)
        with cgutils.if_unlikely(builder, status.is_python_exc):
            builder.store(cgutils.intp_t(-1), outcome)
        with builder.if_then(status.is_ok, likely=True):
            fits = self._store(self._numbers(signature.return_type, result))
            builder.store(builder.zext(builder.not_(fits), cgutils.intp_t), outcome)
            context.nrt.decref(builder, signature.return_type, result)

    def _numbers(self, kind: Any, value: Any) -> list[tuple[Any, Any]]:
        if isinstance(kind, types.BaseTuple):
            parts = zip(kind, cgutils.unpack_tuple(self.builder, value, len(kind)), strict=True)
            return [number for part in parts for number in self._numbers(*part)]
        return [] if kind == types.none else [(kind, value)]

    def _store(self, numbers: list[tuple[Any, Any]]) -> Any:
        """Returns whether they fit. Only the last of them may be a vector or a list, and only alone fill ``out``."""
        context, builder, n_returned = self.context, self.builder, len(self.replay.returned)
        for index, (kind, value) in enumerate(numbers):
            if isinstance(kind, types.Array | types.List):
                out_kind, out = self.arguments[-1]
                return context.compile_internal(builder, _fill, types.boolean(out_kind, kind), [out, value])
            start = self.results if index < n_returned else builder.inttoptr(self.rows[-1][0], self.results.type)
            slot = builder.gep(start, [cgutils.intp_t(index if index < n_returned else index - n_returned)])
            builder.store(context.cast(builder, value, kind, types.float64), slot)
        return cgutils.true_bit

    def _python_raises(self, backup: Any) -> Any:
        builder, python = self.builder, self.context.get_python_api(self.builder)
        frame = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, [x for row in self.rows for x in row]))
        lock = python.gil_ensure()
        addresses = [
            python.long_from_ssize_t(builder.ptrtoint(x, cgutils.intp_t)) for x in (frame, backup, self.results)
        ]
        answer = python.call_function_objargs(
            builder.inttoptr(cgutils.intp_t(id(self.replay)), python.pyobj), addresses
        )
        for value in (*addresses, answer):
            python.decref(value)
        python.gil_release(lock)
        return cgutils.is_null(builder, answer)

    def _result(self) -> Any:
        context, builder, parts = self.context, self.builder, self.replay.returned
        numbers = [builder.load(builder.gep(self.results, [cgutils.intp_t(index)])) for index in range(len(parts))]
        values = [context.cast(builder, x, types.float64, kind) for x, kind in zip(numbers, parts, strict=True)]
        return (
            context.make_tuple(builder, self.replay.signature.return_type, values)
            if parts
            else context.get_dummy_value()
        )


def _fill(out: np.ndarray, values: Any) -> bool:
    for i in range(min(len(out), len(values))):
        out[i] = values[i]
    return len(out) == len(values)
