"""
Whenever a user's compiled function fails, the call is undone and Python makes it again.

So a fault has Python's own traceback, and compiled code may give up wherever it cannot be sure of Python's answer.
The caller, even a compiled loop, sees only that answer or that exception.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tdac_envs.compiler.escapes import latest_site, word_at
from tdac_envs.compiler.internals import as_dtype, cgutils, intrinsic, njit, types
from tdac_envs.compiler.pointers import call_code, code
from tdac_envs.compiler.refusals import warn

_STACK_BYTES = 2048
# Numba does not free a failed call's arrays. So after this many failures among this many calls, it is not tried for
# a while.
_FAILURES, _AMONG, _PAUSE = 100, 1000, 100_000
_CALLS, _RESUME = range(2)
_WORD = ctypes.sizeof(ctypes.c_void_p)


def can_rewind(rng: np.random.Generator) -> bool:
    """NumPy's bit generators hold all their state in the object itself, after the fields that they share."""
    return type(rng) is np.random.Generator and type(rng.bit_generator).__module__.startswith("numpy.random.")


class Replay:
    """
    :param python: Takes the function's own arguments, and returns its result as a flat sequence of numbers.
    :param signature: Of vectors and generators. If it has one more vector than the function takes, that receives the
        numbers that its return type has no room for.
    :param written: The places of the arguments that the function may change.
    """

    def __init__(self, python: Callable[..., Sequence[float]], signature: Any, n_own: int, written: set[int]) -> None:
        self.python, self.signature, self.n_own, self.written = python, signature, n_own, written
        self.returned = list(getattr(signature.return_type, "types", ()))
        self._counts = np.zeros(2, np.int64)
        self._failures: deque[int] = deque(maxlen=_FAILURES)
        self._cause = ""

    def around(self, inner: Any, take_generator: Callable[..., Any]) -> Any:
        """
        Numba's record of code with the signature. It is valid for as long as this object and ``inner`` live.

        :param take_generator: Emits what ``inner`` takes in place of a generator.
        """

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            arguments = cgutils.unpack_tuple(builder, values[0])
            return _Emitter(self, context, builder, arguments).run(inner, take_generator)

        attempt = intrinsic(lambda _, arguments: (self.signature.return_type(arguments), emit))
        names = "".join(f"a{i}, " for i in range(len(self.signature.args)))
        function = eval(f"lambda {names}: attempt(({names}))", {"attempt": attempt, "__name__": __name__})
        outer = njit(no_cfunc_wrapper=True, no_cpython_wrapper=True)(function)
        outer.compile(self.signature)
        return outer.overloads[self.signature.args]

    def __call__(self, frame: int, backup: int, results: int) -> None:
        """For each argument the frame has an address, the bytes there that were backed up, and a length or object."""
        rows = _view(frame, np.dtype(np.intp), 3 * len(self.signature.args)).reshape(-1, 3).tolist()
        for address, n_bytes, _ in rows:
            ctypes.memmove(address, backup, n_bytes)
            backup += n_bytes
        arguments = [_argument(kind, row) for kind, row in zip(self.signature.args, rows, strict=True)]
        cause, numbers = latest_site(), self._run(arguments[: self.n_own])
        _view(results, np.dtype(float), len(self.returned))[:] = numbers[: len(self.returned)]
        for out in arguments[self.n_own :]:
            out[:] = numbers[len(self.returned) :]
        self._count(cause)

    def _run(self, arguments: list[Any]) -> Sequence[float]:
        """On copies, since a traceback can outlive the memory."""
        copies = [value.copy() if isinstance(value, np.ndarray) else value for value in arguments]
        try:
            return self.python(*copies)
        finally:
            for index in self.written:
                arguments[index][:] = copies[index]

    def _count(self, cause: str) -> None:
        calls, resume = self._counts.tolist()
        if calls >= resume:
            self._failures.append(calls)
            self._cause = cause or self._cause
            if len(self._failures) == _FAILURES and calls - self._failures[0] < _AMONG:
                self._counts[_RESUME] = calls + _PAUSE
                warn("often replayed", f"This function now runs as Python, which is slower, because of {self._cause}")


def _view(address: int, dtype: np.dtype, length: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * (length * dtype.itemsize)).from_address(address)), dtype)


def _argument(kind: Any, row: list[int]) -> Any:
    if isinstance(kind, types.Array):
        return _view(row[0], as_dtype(kind.dtype), row[2])
    return ctypes.cast(row[2], ctypes.py_object).value


class _Emitter:
    """Writes the machine code around one call."""

    def __init__(self, replay: Replay, context: Any, builder: Any, arguments: list[Any]) -> None:
        self.replay, self.context, self.builder = replay, context, builder
        self.arguments = list(zip(replay.signature.args, arguments, strict=True))
        self.rows = [self._row(index, *argument) for index, argument in enumerate(self.arguments)]
        self.results = cgutils.alloca_once(builder, context.get_value_type(types.float64), len(replay.returned) + 1)

    def run(self, inner: Any, take_generator: Callable[..., Any]) -> Any:
        builder, replay = self.builder, self.replay
        backup, heap = self._back_up()
        outcome = cgutils.alloca_once_value(builder, cgutils.intp_t(1))  # 0: done; 1: replay; -1: Python has raised
        counts = [word_at(builder, replay._counts.ctypes.data + 8 * index) for index in (_CALLS, _RESUME)]
        builder.store(calls := builder.add(builder.load(counts[0]), cgutils.intp_t(1)), counts[0])
        with builder.if_then(builder.icmp_signed(">=", calls, builder.load(counts[1])), likely=True):
            self._try(inner, take_generator, outcome)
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
        bits = cgutils.create_struct_proxy(types.npy_bitgen)(self.context, builder, fields.bit_generator)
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

    def _try(self, inner: Any, take_generator: Callable[..., Any], outcome: Any) -> None:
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
