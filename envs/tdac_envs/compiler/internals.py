"""
All that we take from Numba and llvmlite, public or not. No other file imports them.

If a name is gone, or Numba will not load, ``MISSING`` says so and every name is an inert stand-in. The package then
still imports, and nothing is compiled.
"""

# ruff: noqa: F401

from typing import Any

PUBLIC = "config ir njit typeof types NativeValue intrinsic is_jitted lower_builtin lower_getattr_generic"
PUBLIC += " register_jitable register_model type_callable typeof_impl unbox infer_getattr overload overload_method"
PUBLIC += " CompilerBase DefaultPassBuilder FunctionPass register_pass as_dtype prange OpaqueModel PrimitiveModel"
PRIVATE = "AttributeTemplate arrayobj cgutils global_compiler_lock dumps GENERATOR BIT_GENERATOR"
PRIVATE += " CompileResultCacheImpl FunctionCache UserProvidedCacheLocator UserWideCacheLocator"
PRIVATE += " inline_closurecall ir_utils statements typed_passes untyped_passes Compiler JITCodeLibrary"


class _Inert(type):
    """A class that can be called, indexed, subclassed and asked for any attribute, to no effect."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Inert(name, (), {})

    def __call__(cls, *_: Any, **__: Any) -> Any:
        return cls

    __getitem__ = __call__


MISSING: str | None = None
try:
    from llvmlite import ir
    from numba import config, njit, prange, typeof, types
    from numba.core import cgutils, inline_closurecall, ir_utils, typed_passes, untyped_passes
    from numba.core import ir as statements
    from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator, UserWideCacheLocator
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Compiler, CompilerBase, DefaultPassBuilder
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.compiler_machinery import FunctionPass, register_pass
    from numba.core.datamodel.models import OpaqueModel, PrimitiveModel
    from numba.core.serialize import dumps
    from numba.core.types import npy_bitgen as BIT_GENERATOR
    from numba.core.types import npy_rng as GENERATOR
    from numba.core.typing.templates import AttributeTemplate
    from numba.extending import (
        NativeValue,
        infer_getattr,
        intrinsic,
        is_jitted,
        lower_builtin,
        lower_getattr_generic,
        overload,
        overload_method,
        register_jitable,
        register_model,
        type_callable,
        typeof_impl,
        unbox,
    )
    from numba.np import arrayobj
    from numba.np.numpy_support import as_dtype
except Exception as error:  # A library that does not fit its NumPy raises many kinds.
    MISSING = f"Numba did not load as expected ({type(error).__name__}: {error})"
    globals().update({name: _Inert(name, (), {}) for name in f"{PUBLIC} {PRIVATE}".split()})
