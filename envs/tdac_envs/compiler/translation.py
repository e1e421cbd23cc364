"""Compiles a user's functions, with the functions that they call and the constants that they read."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any
from unittest import mock

from tdac_envs.compiler.internals import arrayobj, global_compiler_lock, njit, types
from tdac_envs.compiler.jit import helper
from tdac_envs.compiler.pointers import Pointer, code
from tdac_envs.compiler.reading import Version, instructions, is_users, lookups, outside_names, own_function
from tdac_envs.compiler.simulator import OPTIONS, SIGNATURES

_compile: Any = njit(**OPTIONS | {"no_cfunc_wrapper": True, "no_cpython_wrapper": True})


class NotCompilable(Exception):
    """Says which line Numba cannot compile, and why."""


def translate(role: str, version: Version, n_info: int) -> Any:
    """The code of a function in one of the ``SIGNATURES``' roles."""
    result = _translate(role, version, n_info)
    if isinstance(result, str):
        raise NotCompilable(result)
    return result


@lru_cache(maxsize=256)
def _translate(role: str, version: Version, n_info: int) -> Any:
    try:
        with _short_shape_errors():
            inner = _with_helpers(version.function, {})
            pointer = code(_with_info(inner, n_info) if n_info else _in_role(role, inner))
    except NotCompilable as error:
        return str(error)
    except Exception as error:  # Numba raises many kinds, also from inside its passes.
        return _explain(error, version.function)
    # It keeps the version alive, because the code reads large arrays where they lie.
    return Pointer.to(pointer, SIGNATURES[role], pointer, version)


@contextmanager
def _short_shape_errors() -> Iterator[None]:
    """For ``x[:] = array``, Numba takes seconds to compile the text of an error that quotes both shapes."""
    with global_compiler_lock, mock.patch.object(arrayobj, "raise_with_shape_context", _refuse_shapes, create=True):
        yield


@helper
def _refuse_shapes(source: tuple, target: tuple) -> None:
    raise ValueError("cannot assign to a slice from an array of another shape")


def _in_role(role: str, inner: Any) -> Any:
    """Numba would cast any two numbers to a reward and an ending, so first see what the function returns unasked."""
    signature = SIGNATURES[role]
    inner.get_call_template(signature.args, {})
    (compiled,) = inner.overloads.values()
    found = compiled.signature.return_type
    exact = _parts(found) == _parts(signature.return_type) if role == "step" else found == types.none
    if exact and compiled.signature.args == signature.args:
        return compiled
    if not (exact or (role == "step" and _is_castable(_parts(found)))):
        wanted = "a number and a bool" if role == "step" else "nothing"
        raise NotCompilable(f"{_place(inner.py_func.__code__)}: {role} returns {found}, where it must return {wanted}")
    outer = _compile((lambda a, b, c, d: inner(a, b, c, d)) if role == "step" else (lambda a, b, c: inner(a, b, c)))
    outer.compile(signature)
    return outer.overloads[signature.args]


def _with_info(inner: Any, n_info: int) -> Any:
    inner.get_call_template(SIGNATURES["step"].args, {})
    (found,) = (signature.return_type for signature in inner.nopython_signatures)
    parts = _parts(found)
    is_tuple = len(parts) == 3 and isinstance(parts[2], types.BaseTuple)
    numbers = _parts(parts[2]) if is_tuple else parts[2:3]
    fits = len(numbers) == n_info and all(isinstance(n, types.Float | types.Integer | types.Boolean) for n in numbers)
    if not (len(parts) == 3 and _is_castable(parts[:2]) and fits):
        wanted = f"a number, a bool and a tuple of {n_info} numbers"
        raise NotCompilable(f"{_place(inner.py_func.__code__)}: step returns {found}, where it must return {wanted}")
    places = "".join(f"info[{i}], " for i in range(n_info)) if is_tuple else "info[0]"
    scope = {"inner": inner}
    exec(f"def outer(s, a, p, rng, info):\n r, t, ({places}) = inner(s, a, p, rng)\n return r, t", scope)
    outer, signature = _compile(scope["outer"]), SIGNATURES["step_with_info"]
    outer.compile(signature)
    return outer.overloads[signature.args]


def _parts(result: Any) -> list[Any]:
    return [types.unliteral(part) for part in getattr(result, "types", ())]


def _is_castable(parts: list[Any]) -> bool:
    match parts:
        case [types.Float() | types.Integer(), types.Boolean() | types.Integer()] | [types.Boolean(), types.Boolean()]:
            return True
    return False


def _with_helpers(function: FunctionType, done: dict[FunctionType, Any]) -> Any:
    """
    A copy for Numba, whose own Python helpers are such copies too.

    :param done: The copy of each function so far; None while it is being made.
    """
    if function in done:
        if done[function] is None:
            raise NotCompilable(f"{_place(function.__code__)}: {function.__name__} calls itself")
        return done[function]
    _refuse_traps(function)
    body, scope, done[function] = function.__code__, dict(function.__globals__), None
    free = {name: cell.cell_contents for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True)}
    for name, *attributes in outside_names(body):
        if name in (place := free if name in free else scope):
            place[name] = _substitute(place[name], attributes, done)
    copy = FunctionType(body, scope, function.__name__, function.__defaults__, tuple(map(CellType, free.values())))
    copy.__kwdefaults__ = function.__kwdefaults__
    done[function] = done[copy] = _compile(copy)
    return done[function]


def _substitute(value: Any, attributes: list[str], done: dict[FunctionType, Any]) -> Any:
    """A helper's copy; or for ``module.helper``, a stand-in for the module that holds the copy."""
    if inspect.ismodule(value) and is_users(value.__name__) and attributes and hasattr(value, attributes[0]):
        module, (name, *rest) = ModuleType(value.__name__), attributes
        vars(module).update(vars(value), **{name: _substitute(getattr(value, name), rest, done)})
        return module
    function = own_function(value)
    return value if function is None else _with_helpers(function, done)


def _refuse_traps(function: FunctionType) -> None:
    """What Numba would compile, but not to what Python does."""
    body = function.__code__
    for line, fetch in lookups(function):
        if _is_global_generator(fetch()):
            raise NotCompilable(f"{_place(body, line)}: it draws from a global generator, not from rng")
    for line, kind, name in instructions(body):
        if kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in body.co_freevars):
            raise NotCompilable(f"{_place(body, line)}: it changes {name}, which is outside it. Keep that in state")
        if kind == "LOAD_ATTR" and name == "flat":
            raise NotCompilable(f"{_place(body, line)}: an index into flat would go unchecked. Use ravel()")


def _is_global_generator(value: Any) -> bool:
    if inspect.ismodule(value):
        return value.__name__ in ("random", "numpy.random")
    return inspect.isroutine(value) and type(getattr(value, "__self__", None)).__name__ in ("RandomState", "Random")


def _place(body: CodeType, line: int | None = None) -> str:
    return f"{body.co_filename}, line {line or body.co_firstlineno}"


def _explain(error: Exception, function: FunctionType) -> str:
    text = re.sub(r"\x1b\[\d*m", "", str(error))
    places = re.findall(r'File "(.*)", line (\d+)', text)
    own = [f"{file}, line {line}" for file, line in places if not re.search(r"[/\\]numba[/\\]", file)]
    reason = next((line for line in text.splitlines() if line.strip() and not line.startswith("Failed in")), "")
    return f"{own[0] if own else _place(function.__code__)}: {reason.strip() or type(error).__name__}"
