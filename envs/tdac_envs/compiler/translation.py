"""
Compiles a user's function, with its helpers and the constants that it reads, to what it means in Python.

``preparation`` and ``guards`` make the code fail wherever it might go wrong, ``agreement`` refuses it where the types
alone would, and ``replay`` hands each failed call to Python.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any
from unittest import mock

from tdac_envs.compiler import choices  # noqa: F401  (It adds methods to `rng`.)
from tdac_envs.compiler.agreement import check_agreement
from tdac_envs.compiler.draws import DRAWS
from tdac_envs.compiler.explanation import explain
from tdac_envs.compiler.internals import arrayobj, config, global_compiler_lock, njit, types
from tdac_envs.compiler.jit import helper, unavailable
from tdac_envs.compiler.pipeline import Pipeline
from tdac_envs.compiler.pointers import Pointer, code
from tdac_envs.compiler.reading import Version, instructions, is_users, lookups, outside_names, own_function
from tdac_envs.compiler.refusals import NotCompilable
from tdac_envs.compiler.replay import Replay
from tdac_envs.compiler.roles import Role
from tdac_envs.compiler.simulator import OPTIONS
from tdac_envs.compiler.vocabulary import objection

_compile: Any = njit(pipeline_class=Pipeline, **OPTIONS | {"no_cfunc_wrapper": True, "no_cpython_wrapper": True})
_REFUSED = {
    **dict.fromkeys(("CHECK_EXC_MATCH", "POP_EXCEPT"), "try and with do not compile. Test with if instead"),
    "DELETE_FAST": "del does not compile. Leave it out",
    "DELETE_SUBSCR": "del does not compile. Use pop",
    "YIELD_VALUE": "generators do not compile. Make a list, as in sum([... for ...])",
    "IMPORT_NAME": "import does not compile. Move it to the top of the file",
    "BUILD_SET": "sets do not compile. Use a tuple",
}


def translate(role: Role, version: Version) -> Any:
    """A pointer to code with the role's signature, for ``call``. Raises ``NotCompilable``."""
    if reason := unavailable():
        raise NotCompilable(f"anything: {reason}")
    try:
        return _with_replay(role, version, version.array_ids())
    except NotCompilable:
        raise
    except Exception as error:
        raise NotCompilable(explain(error, _place(version.function.__code__))) from None


@lru_cache(maxsize=256)
def _with_replay(role: Role, version: Version, _: tuple[int, ...]) -> Any:
    """Equal versions share machine code, but Python reads each one's own arrays, which may later change apart."""
    if isinstance(found := _translate(role, version), str):
        raise NotCompilable(found)
    inner, written, _ = found
    # In this copy a helper that the user gave to Numba is Python too, and so checks its indices.
    python = partial(role.run, _with_helpers(version.function, {}, lambda function: function))
    replay = Replay(python, role.signature, len(role.parameters), written)
    pointer = code(replay.around(inner))
    return Pointer.to(pointer, role.signature, pointer, found, replay, version)


@lru_cache(maxsize=256)
def _translate(role: Role, version: Version) -> Any:
    """Why it is refused; or the code, the arguments that it may change, and the version whose arrays it reads."""
    try:
        with _numba_settings():
            inner = _in_role(role, _with_helpers(version.function, {}, _checked_and_compiled))
        return inner, check_agreement(inner), version
    except NotCompilable as error:
        return str(error)
    except Exception as error:  # Numba raises many kinds, also from inside its passes.
        return explain(error, _place(version.function.__code__))


@contextmanager
def _numba_settings() -> Iterator[None]:
    with (
        global_compiler_lock,
        warnings.catch_warnings(action="ignore"),  # They are about Numba's ways, which the user did not choose.
        mock.patch.object(config, "BOUNDSCHECK", config.BOUNDSCHECK or None),  # 0 would overrule our option.
        # For `x[:] = array`, Numba takes seconds to compile the text of an error that quotes both shapes.
        mock.patch.object(arrayobj, "raise_with_shape_context", _refuse_shapes, create=True),
    ):
        yield


@helper
def _refuse_shapes(source: tuple, target: tuple) -> None:
    raise ValueError


def _in_role(role: Role, inner: Any) -> Any:
    own = role.signature.args[: len(role.parameters)]
    inner.get_call_template(tuple(kind if isinstance(kind, types.Array) else DRAWS for kind in own), {})
    (compiled,) = inner.overloads.values()
    if not role.accepts(found := compiled.signature.return_type):
        where = _place(inner.py_func.__code__)
        raise NotCompilable(f"{where}: {role.name} returns {found}, where it must return {role.wanted} on every path")
    return compiled


def _with_helpers(function: FunctionType, done: dict[FunctionType, Any], finish: Callable[..., Any]) -> Any:
    """
    A copy, whose own Python helpers are such copies too.

    :param done: The copy of each function so far; None while it is being made.
    :param finish: Is applied to each copy.
    """
    if function in done:
        if done[function] is None:
            raise NotCompilable(f"{_place(function.__code__)}: {function.__name__} calls itself. Write a loop")
        return done[function]
    body, scope, done[function] = function.__code__, dict(function.__globals__), None
    free = {name: cell.cell_contents for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True)}
    for name, *attributes in outside_names(body):
        if name in (place := free if name in free else scope):
            place[name] = _substitute(place[name], attributes, done, finish)
    copy = FunctionType(body, scope, function.__name__, function.__defaults__, tuple(map(CellType, free.values())))
    copy.__kwdefaults__ = function.__kwdefaults__
    done[function] = done[copy] = finish(copy)
    return done[function]


def _substitute(value: Any, attributes: list[str], done: dict[FunctionType, Any], finish: Callable[..., Any]) -> Any:
    """A helper's copy; or for ``module.helper``, a stand-in for the module that holds the copy."""
    if inspect.ismodule(value) and is_users(value.__name__) and attributes and hasattr(value, attributes[0]):
        module, (name, *rest) = ModuleType(value.__name__), attributes
        vars(module).update(vars(value), **{name: _substitute(getattr(value, name), rest, done, finish)})
        return module
    function = own_function(value)
    return value if function is None else _with_helpers(function, done, finish)


def _checked_and_compiled(function: FunctionType) -> Any:
    body = function.__code__
    for line, fetch in lookups(function):
        if _is_global_generator(fetch()):
            raise NotCompilable(f"{_place(body, line)}: it draws from a global generator. Draw from rng")
    for line, kind, name in instructions(body):
        if kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in body.co_freevars):
            raise NotCompilable(f"{_place(body, line)}: it changes {name}, which is outside it. Keep that in state")
        if kind in _REFUSED:
            raise NotCompilable(f"{_place(body, line)}: {_REFUSED[kind]}")
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        if reason := objection("a default", default):
            raise NotCompilable(f"{_place(body)}: {reason}")
    return _compile(function)


def _is_global_generator(value: Any) -> bool:
    if inspect.ismodule(value):
        return value.__name__ in ("random", "numpy.random")
    return inspect.isroutine(value) and type(getattr(value, "__self__", None)).__name__ in ("RandomState", "Random")


def _place(body: CodeType, line: int | None = None) -> str:
    return f"{body.co_filename}, line {line or body.co_firstlineno}"
