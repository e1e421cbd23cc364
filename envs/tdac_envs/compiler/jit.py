"""How kernels are compiled."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tdac_envs.compiler.cache import Cache
from tdac_envs.compiler.fragments import FragmentCompiler
from tdac_envs.compiler.internals import MISSING, config, njit, register_jitable, typeof
from tdac_envs.compiler.refusals import warn

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts, whose atomic operations cost more than a small layer.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# These flags let sums vectorise and keep the NaN checks, which `fastmath=True` would delete.
_REORDERING = {"reassoc", "contract", "nsz", "arcp"}


class CompileError(RuntimeError):
    """One of our kernels cannot be had."""


def unavailable() -> str | None:
    """Why nothing can be compiled, if that is known without trying."""
    return MISSING or ("NUMBA_DISABLE_JIT is set" if config.DISABLE_JIT else None)


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """Turns any failure inside Numba, such as a private part that has changed, into a :class:`CompileError`."""
    if reason := unavailable():
        raise CompileError(reason)
    try:
        yield
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"Numba could not compile {name} ({type(error).__name__}: {error})") from error


def _jitable(function: _Function, **options: Any) -> _Function:
    register_jitable(no_cpython_wrapper=True, pipeline_class=FragmentCompiler, **_OPTIONS, **options)(function)
    return function


def helper(function: _Function) -> _Function:
    """Let kernels call a function. It stays an ordinary one for Python, so a reference and a kernel can share it."""
    return _jitable(function)


def inlined(function: _Function) -> _Function:
    """A :func:`helper` for the body of a hot loop."""
    return _jitable(function, forceinline=True)


def reordered(function: _Function) -> _Function:
    """
    A :func:`helper` that may add in any order. Unless it is inlined, the process that compiles it calls one copy and
    the cache holds another, which adds in another order: one seed would give two runs.
    """
    return _jitable(function, forceinline=True, fastmath=_REORDERING)


class Kernel:
    """
    A function that is compiled on first use, and cached on disk if any cache folder is writable.

    :param options: Numba's, in place of ours.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function, self.options = function, _OPTIONS | options
        self._dispatcher: Any = None
        self._known: dict[tuple[int, ...], tuple[Any, Any]] = {}  # It holds the types, so that their ids stay theirs.

    def __call__(self, *arguments: Any) -> Any:
        return self.entry_point(*arguments)(*arguments)

    def entry_point(self, *arguments: Any) -> Callable[..., Any]:
        """The kernel without its dispatch, which costs a microsecond. Later arguments must have exactly these types."""
        with compiling(self.function.__name__):
            return self.compiled(tuple(map(typeof, arguments))).entry_point

    def compiled(self, signature: Any) -> Any:
        """Numba's record of the machine code for these types."""
        with compiling(self.function.__name__):
            arguments = getattr(signature, "args", signature)
            # Numba keeps one object for each type, and takes milliseconds to compare long records.
            if (key := tuple(map(id, arguments))) not in self._known:
                self._known[key] = arguments, self._compile(signature)
        return self._known[key][1]

    def _compile(self, signature: Any) -> Any:
        if self._dispatcher is None:
            dispatcher: Any = njit(**self.options)(self.function)
            with contextlib.suppress(Exception):  # For example, no folder can be written.
                dispatcher._cache = Cache(self.function)
            self._dispatcher = dispatcher
        self._dispatcher.compile(signature)
        return self._dispatcher.overloads[getattr(signature, "args", signature)]


class Portable(Kernel):
    """A kernel that is plain Python too, and so can be called even where it cannot be compiled."""

    def __call__(self, *arguments: Any) -> Any:
        try:
            function = self.entry_point(*arguments)
        except CompileError as error:
            warn("not compiled", f"This runs as Python, which is much slower, because {error}.")
            function = self.function
        return function(*arguments)
