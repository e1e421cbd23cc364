"""
Whenever a user's compiled function fails, the call is undone and Python makes it again.

So a fault has Python's own traceback, and compiled code may give up wherever it cannot be sure of Python's answer.
The caller, even a compiled loop, sees only that answer or that exception.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tdac_envs.compiler.draws import take_generator
from tdac_envs.compiler.internals import BIT_GENERATOR, as_dtype, cgutils, intrinsic, ir, njit, types
from tdac_envs.compiler.pointers import call_code, code
from tdac_envs.compiler.refusals import warn

_ROUNDS_BETWEEN_LOOKS = 1024
_texts: list[str] = [""]
_latest = np.zeros(1, np.int64)


@cache
def site(text: str) -> int:
    """A number for :func:`mark`, which stands for a line and the advice to give if that line often fails."""
    _texts.append(text)
    return len(_texts) - 1


def latest_site() -> str:
    """The text of the last mark since the last call."""
    text, _latest[0] = _texts[_latest[0]], 0
    return text


def word_at(builder: Any, address: int) -> Any:
    return builder.inttoptr(cgutils.intp_t(address), ir.IntType(64).as_pointer())


@intrinsic
def mark(_: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[0], word_at(builder, _latest.ctypes.data))
        return context.get_dummy_value()

    return types.none(types.int64), emit


@intrinsic
def heed_signals(_: Any) -> Any:
    """For the top of a loop. Now and then it runs Python's signal handlers, and passes on what they raise."""

    def emit(context: Any, builder: Any, _: Any, __: Any) -> Any:
        with builder.goto_entry_block():
            counter = builder.alloca(cgutils.intp_t)
            builder.store(cgutils.intp_t(0), counter)
        builder.store(rounds := builder.add(builder.load(counter), cgutils.intp_t(1)), counter)
        with cgutils.if_unlikely(
            builder, cgutils.is_null(builder, builder.urem(rounds, rounds.type(_ROUNDS_BETWEEN_LOOKS)))
        ):
            python = context.get_python_api(builder)
            check = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(ir.IntType(32), []), "PyErr_CheckSignals"
            )
            lock = python.gil_ensure()
            has_raised = cgutils.is_not_null(builder, builder.call(check, []))
            python.gil_release(lock)
            with builder.if_then(has_raised):
                context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), emit


# Numba does not free a failed call's arrays. So after this many failures among this many calls, it is not tried for
# a while.
_FAILURES, _AMONG, _PAUSE = 100, 1000, 100_000


def can_rewind(rng: np.random.Generator) -> bool:
    """NumPy's bit generators hold all their state in the object itself, after the fields that they share."""
    return type(rng) is np.random.Generator and type(rng.bit_generator).__module__.startswith("numpy.random.")


class Fallback:
    """
    :param python: Takes the function's own arguments, and returns its result as a flat sequence of numbers.
    :param signature: Of vectors and generators. If it has one more vector than the function takes, that receives the
        numbers that its return type has no room for.
    :param written: The places of the arguments that the compiled code may change.
    """

    def __init__(self, python: Callable[..., Sequence[float]], signature: Any, n_own: int, written: set[int]) -> None:
        self.python, self.signature, self.n_own, self.written = python, signature, n_own, written
        self.returned = list(getattr(signature.return_type, "types", ()))
        self.counts = np.zeros(2, np.int64)
        self._failures: deque[int] = deque(maxlen=_FAILURES)
        self._cause = "a call that fails only when it is compiled"

    def around(self, inner: Any) -> Any:
        """Numba's record of code with the signature. It is valid for as long as this object and ``inner`` live."""

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            arguments = cgutils.unpack_tuple(builder, values[0])
            return Attempt(self, context, builder, arguments).run(inner)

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
            for value, copy in zip(arguments, copies, strict=True):
                if copy is not value:
                    value[:] = copy

    def _count(self, cause: str) -> None:
        calls, resume = self.counts.tolist()
        if calls >= resume:
            self._failures.append(calls)
            self._cause = cause or self._cause
            if len(self._failures) == _FAILURES and calls - self._failures[0] < _AMONG:
                self.counts[RESUME] = calls + _PAUSE
                warn("often replayed", f"This function now runs as Python, which is slower, because of {self._cause}")


def _view(address: int, dtype: np.dtype, length: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * (length * dtype.itemsize)).from_address(address)), dtype)


def _argument(kind: Any, row: list[int]) -> Any:
    if isinstance(kind, types.Array):
        return _view(row[0], as_dtype(kind.dtype), row[2])
    return ctypes.cast(row[2], ctypes.py_object).value


CALLS, RESUME = range(2)  # entries of a fallback's counts: the calls so far, and the first that is to be tried compiled
_STACK_BYTES = 2048
_WORD = np.dtype(np.intp).itemsize


class Attempt:
    """:param fallback: The ``Fallback`` that the code calls, and whose signature it has."""

    def __init__(self, fallback: Any, context: Any, builder: Any, arguments: list[Any]) -> None:
        self.fallback, self.context, self.builder = fallback, context, builder
        self.arguments = list(zip(fallback.signature.args, arguments, strict=True))
        self.rows = [self._row(index, *argument) for index, argument in enumerate(self.arguments)]
        self.results = cgutils.alloca_once(builder, context.get_value_type(types.float64), len(fallback.returned) + 1)

    def run(self, inner: Any) -> Any:
        builder, fallback = self.builder, self.fallback
        backup, heap = self._back_up()
        outcome = cgutils.alloca_once_value(builder, cgutils.intp_t(1))  # 0: done; 1: fallback; -1: Python has raised
        counts = [word_at(builder, fallback.counts.ctypes.data + 8 * index) for index in (CALLS, RESUME)]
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
            n_bytes = builder.mul(fields.nitems, fields.itemsize) if index in self.fallback.written else word(0)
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
        own = self.arguments[: self.fallback.n_own]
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
        context, builder, n_returned = self.context, self.builder, len(self.fallback.returned)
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
            builder.inttoptr(cgutils.intp_t(id(self.fallback)), python.pyobj), addresses
        )
        for value in (*addresses, answer):
            python.decref(value)
        python.gil_release(lock)
        return cgutils.is_null(builder, answer)

    def _result(self) -> Any:
        context, builder, parts = self.context, self.builder, self.fallback.returned
        numbers = [builder.load(builder.gep(self.results, [cgutils.intp_t(index)])) for index in range(len(parts))]
        values = [context.cast(builder, x, types.float64, kind) for x, kind in zip(numbers, parts, strict=True)]
        return (
            context.make_tuple(builder, self.fallback.signature.return_type, values)
            if parts
            else context.get_dummy_value()
        )


def _fill(out: np.ndarray, values: Any) -> bool:
    for i in range(min(len(out), len(values))):
        out[i] = values[i]
    return len(out) == len(values)
