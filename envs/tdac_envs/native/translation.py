"""Compiles a user's functions, with the functions that they call and the constants that they read."""

import dis
import inspect
import re
import types
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from tdac_envs.native.pointers import code
from tdac_envs.native.simulator import OPTIONS, SIGNATURES, built_in

_LIBRARIES = ("numpy", "numba", "scipy", "math", "random")


class NotCompilable(Exception):
    """Says which line Numba cannot compile, and why."""


def translate(role: str, function: Callable[..., Any]) -> Any:
    """The function's code. It is compiled again if a global that it reads has changed, since Numba freezes those."""
    function = getattr(function, "py_func", function)
    if not inspect.isfunction(function):
        raise NotCompilable(f"{role} is a {type(function).__name__}, not a plain function")
    if function.__module__.startswith("tdac_envs."):
        return built_in(role, function)
    result = _translate(role, _Version(function))
    if isinstance(result, NotCompilable):
        raise result.with_traceback(None)
    return result


class _Version:
    """A function as it is now. Two are equal if their code, and all that it reads, are."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function, self.key = function, _snapshot(function, ())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Version) and self.key == other.key


@lru_cache(maxsize=256)
def _translate(role: str, version: _Version) -> Any:
    function, signature = version.function, SIGNATURES[role]
    try:
        inner = _with_helpers(function, ())
        dispatcher: Any = numba.njit(no_cfunc_wrapper=True, **OPTIONS)(inner)
        dispatcher.compile(signature)
    except NotCompilable as error:
        return error
    except Exception as error:  # Numba raises many kinds, also from inside its passes.
        return NotCompilable(_explain(error, function))
    return code(dispatcher.overloads[signature.args])


def _with_helpers(function: types.FunctionType, callers: tuple) -> types.FunctionType:
    """A copy whose own Python helpers are compiled too."""
    if function in callers:
        raise NotCompilable(f"{_place(function.__code__)}: {function.__name__} calls itself")
    for line, value in _reads(function):
        if getattr(value, "__name__", None) in ("random", "numpy.random") or _is_global_draw(value):
            raise NotCompilable(f"{_place(function.__code__, line)}: it draws from a global generator, not from rng")

    def compiled(value: Any) -> Any:
        own = _own_function(value)
        return value if own is None else register_jitable(**OPTIONS)(_with_helpers(own, (*callers, function)))

    names = {name for body in _bodies(function.__code__) for name in body.co_names}
    scope = {name: compiled(value) if name in names else value for name, value in function.__globals__.items()}
    cells = tuple(types.CellType(compiled(cell.cell_contents)) for cell in function.__closure__ or ())
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)


def _is_global_draw(value: Any) -> bool:
    return type(getattr(value, "__self__", None)).__name__ in ("RandomState", "Random")


def _own_function(value: Any) -> types.FunctionType | None:
    """The Python function behind a user's helper. One that they compiled is compiled again, with bounds checks."""
    value = value.py_func if isinstance(value, numba.core.dispatcher.Dispatcher) else value
    return value if inspect.isfunction(value) and (value.__module__ or "").split(".")[0] not in _LIBRARIES else None


def _bodies(body: types.CodeType) -> Iterator[types.CodeType]:
    yield body
    for constant in body.co_consts:
        if inspect.iscode(constant):
            yield from _bodies(constant)


@lru_cache(maxsize=1024)
def _names(outer: types.CodeType) -> list[tuple[int | None, list[str]]]:
    """Each outside name that the code reads, with the attributes that follow it, and its line."""
    found: list[tuple[int | None, list[str]]] = []
    for body in _bodies(outer):
        path = None
        for instruction in dis.get_instructions(body):
            kind, name = instruction.opname, instruction.argval
            if kind == "LOAD_GLOBAL" or (kind == "LOAD_DEREF" and name in outer.co_freevars):
                found.append((instruction.positions and instruction.positions.lineno, path := [name]))
            elif path and kind in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(name)
            else:
                path = None
    return found


def _reads(function: types.FunctionType) -> Iterator[tuple[int | None, Any]]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for line, (name, *attributes) in _names(function.__code__):
        yield line, (value := cells[name].cell_contents if name in cells else function.__globals__.get(name))
        for attribute in attributes:
            if inspect.ismodule(value):
                yield line, (value := getattr(value, attribute, None))


def _snapshot(value: Any, callers: tuple) -> Any:
    if (function := _own_function(value)) is not None:
        if function in callers:
            return None
        used = [*(read for _, read in _reads(function)), function.__defaults__]
        return function.__code__, tuple(_snapshot(part, (*callers, function)) for part in used)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, hash(value.tobytes())
    if isinstance(value, tuple):
        return tuple(_snapshot(part, callers) for part in value)
    return repr(value) if isinstance(value, int | float | complex | str | np.generic) else id(value)


def _place(body: types.CodeType, line: int | None = None) -> str:
    return f"{body.co_filename}, line {line or body.co_firstlineno}"


def _explain(error: Exception, function: types.FunctionType) -> str:
    text = re.sub(r"\x1b\[\d*m", "", str(error))
    places = re.findall(r'File "(.*)", line (\d+)', text)
    own = [f"{file}, line {line}" for file, line in places if not re.search(r"[/\\]numba[/\\]", file)]
    reason = next((line for line in text.splitlines() if line.strip() and not line.startswith("Failed in")), "")
    return f"{own[0] if own else _place(function.__code__)}: {reason.strip() or type(error).__name__}"
