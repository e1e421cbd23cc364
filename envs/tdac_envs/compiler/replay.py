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

from tdac_envs.compiler.attempt import RESUME, Attempt
from tdac_envs.compiler.escapes import latest_site
from tdac_envs.compiler.internals import as_dtype, cgutils, intrinsic, njit, types
from tdac_envs.compiler.refusals import warn

# Numba does not free a failed call's arrays. So after this many failures among this many calls, it is not tried for
# a while.
_FAILURES, _AMONG, _PAUSE = 100, 1000, 100_000


def can_rewind(rng: np.random.Generator) -> bool:
    """NumPy's bit generators hold all their state in the object itself, after the fields that they share."""
    return type(rng) is np.random.Generator and type(rng.bit_generator).__module__.startswith("numpy.random.")


class Replay:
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
