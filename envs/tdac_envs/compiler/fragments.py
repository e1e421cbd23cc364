"""
Compiling a kernel's helpers only as far as a kernel needs them.

Numba optimises every function, with all that it calls, and makes machine code of it. A helper five calls deep is thus
optimised six times. Nothing calls a helper's own machine code, so here it stays a fragment until a kernel takes it in.
"""

from typing import Any

from tdac_envs.compiler.internals import Compiler, JITCodeLibrary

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
