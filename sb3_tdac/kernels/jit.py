"""How kernels are compiled and cached."""

import hashlib
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These flags let loops vectorise and keep the NaN checks, which `fastmath=True` would delete. Kernels allocate
# nothing, so they need no reference counts, whose atomic operations would cost more than a small layer.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

# The kernels, and the modules that they take constants or functions from.
_SOURCES = (
    *("kernels/*.py", "core/normalization.py", "core/step_rules.py", "stac/kernel.py", "tdc/kernel.py"),
    *("stac/settings.py", "core/actions/truncated_normal.py", "core/actions/heads.py"),
)


def _fingerprint() -> str:
    """Numba checks only a kernel's own file for changes, but it bakes in helpers and constants from others."""
    package = Path(__file__).parents[1]
    sources = [path.read_bytes() for pattern in _SOURCES for path in sorted(package.glob(pattern))]
    return hashlib.sha256(b"".join(sources) + os.environ.get("NUMBA_BOUNDSCHECK", "").encode()).hexdigest()[:10]


_FINGERPRINT = _fingerprint()


def helper(function: _Function) -> _Function:
    """
    Compile a function that only other kernels call. Unless it is inlined, the process that compiles it calls one copy
    and the cache holds another, which sums in another order: one seed would give two runs.
    """
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)  # type: ignore[call-overload]


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, and cache it on disk if any folder is writable."""
    assert isinstance(function, types.FunctionType)
    function.__qualname__ += f"_{_FINGERPRINT}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def entry_point(function: Any, *arguments: Any) -> Callable[..., Any]:
    """A kernel without its dispatch, which costs a microsecond. Later arguments must have exactly these types."""
    return function.compile(tuple(map(numba.typeof, arguments)))


class _Announcer(event.Listener):
    """Explains the pause when a kernel is not in the cache."""

    announced = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.announced and compilation.data["dispatcher"].py_func.__module__.startswith("sb3_tdac."):
            self.announced = True
            print("sb3-tdac: compiling kernels, which takes some seconds the first time...", file=sys.stderr)

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _Announcer())
