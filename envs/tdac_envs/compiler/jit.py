"""How kernels are compiled, and cached on disk. Whatever goes wrong with the cache, a kernel is compiled again."""

import contextlib
import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from tdac_envs.compiler.internals import (
    MISSING,
    Compiler,
    CompileResultCacheImpl,
    FunctionCache,
    JITCodeLibrary,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
    config,
    dumps,
    global_compiler_lock,
    njit,
    register_jitable,
    typeof,
)
from tdac_envs.compiler.refusals import warn


def _sources(module: str, found: dict[str, bytes]) -> dict[str, bytes]:
    """The text of a module, and of all of ours that it takes names from, directly or not."""
    found[module] = text = Path(str(sys.modules[module].__file__)).read_bytes()
    for name in map(bytes.decode, re.findall(rb"^from ((?:sb3_tdac|tdac_envs)\.[\w.]+) import", text, re.MULTILINE)):
        if name not in found:
            _sources(name, found)
    return found


class _Stamped:
    """Numba checks only a kernel's own file for changes, but it bakes in helpers and constants from others."""

    def __init__(self, py_func: Any, py_file: str) -> None:
        super().__init__(py_func, py_file)  # type: ignore[call-arg]
        self.stamp = hashlib.sha256(b"".join(_sources(py_func.__module__, {}).values())).hexdigest()

    def get_source_stamp(self) -> str:
        return self.stamp

    def get_disambiguator(self) -> str:
        return "checked" if os.environ.get("NUMBA_BOUNDSCHECK") == "1" else "plain"


class _Chosen(_Stamped, UserProvidedCacheLocator):
    pass


class _UserWide(_Stamped, UserWideCacheLocator):
    pass


class _Entries(CompileResultCacheImpl):
    """
    Each carries a digest of its code and sources. Damaged code would crash the process. And Numba writes the index
    first, so after a failed write the index points at the entry of an earlier release.
    """

    # Never the package's own folder: pip would leave the files there, where they hide a later install.
    _locator_classes: ClassVar = [_Chosen, _UserWide]  # type: ignore[misc]

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        payload = dumps(super().reduce(compiled))
        return self._digest(payload), payload

    def rebuild(self, target_context: Any, entry: tuple[bytes, bytes]) -> Any:
        digest, payload = entry
        return super().rebuild(target_context, pickle.loads(payload)) if digest == self._digest(payload) else None

    def _digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(self.locator.get_source_stamp().encode() + payload).digest()


class Cache(FunctionCache):
    _impl_class = _Entries
    announced: ClassVar[bool] = False

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with contextlib.suppress(Exception):  # Unpickling a damaged file can raise anything.
            found = super().load_overload(sig, target_context)
            # Two processes that write at once can give one file's name to two entries.
            if found is not None and found.signature.args == tuple(getattr(sig, "args", sig)):
                return found
        if not Cache.announced:
            Cache.announced = True
            with contextlib.suppress(OSError):  # It may lead to the same full disk.
                print("sb3-tdac: compiling kernels, which takes some seconds the first time...", file=sys.stderr)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:  # The index may be unreadable, so start a new one.
            with contextlib.suppress(Exception):
                self.flush()
                super().save_overload(sig, data)


_SKIPPED = ("_optimize_final_module", "_finalize_final_module", "get_pointer_to_function", "codegen")


class _NoEngine:
    """A fragment has no address at which to keep its Python environment, and never needs one."""

    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, *_: Any) -> None:
        pass


class _Fragment(JITCodeLibrary):
    """
    A helper's code, which is left unoptimised until a kernel takes it in. Numba would optimise each function with all
    that it calls, and so a helper five calls deep six times.
    """

    @property
    def codegen(self) -> Any:
        return _NoEngine(self._codegen)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, _: str) -> int:
        self._ensure_finalized()
        return 0


class FragmentCompiler(Compiler):
    """Where Numba lacks a step that a fragment skips, helpers are compiled whole."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if all(hasattr(JITCodeLibrary, name) for name in _SKIPPED):
            self.state.library = _Fragment(self.state.targetctx.codegen(), "fragment")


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
                with global_compiler_lock:  # Otherwise two threads could each make a dispatcher.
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
