"""The kernels' cache on disk. Whatever goes wrong with it, the kernel is compiled again."""

import contextlib
import hashlib
import os
import pickle
import re
import sys
from pathlib import Path
from typing import Any, ClassVar

from tdac_envs.compiler.internals import (
    CompileResultCacheImpl,
    FunctionCache,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
    dumps,
)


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
