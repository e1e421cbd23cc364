"""What a user's function reads from outside itself. Numba freezes all of that into the machine code."""

import dis
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from tdac_envs.compiler.internals import is_jitted

_LIBRARIES = {"numpy", "numba", "scipy", *sys.stdlib_module_names}
_LARGEST_FROZEN = 10**6  # Numba reads an array of more bytes, or one with gaps, where it lies.


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def plain(function: Any) -> Any:
    """The Python function behind one that the user has given to Numba."""
    return function.py_func if is_jitted(function) is True else function


def own_function(value: Any) -> types.FunctionType | None:
    """The Python function behind a user's helper. One that they compiled is compiled again, with bounds checks."""
    value = plain(value)
    return value if inspect.isfunction(value) and is_users(value.__module__) else None


def instructions(body: types.CodeType) -> Iterator[tuple[int | None, str, Any]]:
    """The line, the operation and its argument, also of inner functions."""
    for instruction in dis.get_instructions(body):
        if instruction.opname != "EXTENDED_ARG":
            yield instruction.positions and instruction.positions.lineno, instruction.opname, instruction.argval
    for constant in filter(inspect.iscode, body.co_consts):
        yield from instructions(constant)


@lru_cache(maxsize=1024)
def outside_names(body: types.CodeType) -> dict[tuple[str, ...], int | None]:
    """Each outside name that the code reads, with the attributes that follow it, and its first line."""
    found: list[tuple[int | None, list[str]]] = []
    path: list[str] = []
    for line, kind, name in instructions(body):
        if kind == "LOAD_GLOBAL" or (kind == "LOAD_DEREF" and name in body.co_freevars):
            found.append((line, path := [name]))
        elif kind in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(name)
        else:
            path = []
    return {tuple(path): line for line, path in reversed(found)}


def lookups(function: types.FunctionType) -> Iterator[tuple[int | None, Callable[[], Any]]]:
    """The line of each outside value, and a call that fetches it. Attributes of modules count too."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for (name, *attributes), line in outside_names(function.__code__).items():
        fetch = partial(_contents, cells[name]) if name in cells else partial(function.__globals__.get, name)
        yield line, fetch
        for attribute in attributes:
            if inspect.ismodule(module := fetch()):
                yield line, (fetch := partial(getattr, module, attribute, None))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


class Version:
    """A function as it is now. Two are equal if their code, and all that it reads, are."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function = function
        self._fetches: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._functions: list[types.FunctionType] = []
        self.key = self._describe_function(function)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and self.key == other.key

    def is_current(self) -> bool:
        """Whether every name still has the same object. This takes far less time than making a new version."""
        same = all(map(operator.is_, map(operator.call, self._fetches), self._values))
        return same and all(array.tobytes() == contents for array, contents in self._arrays)

    def array_ids(self) -> tuple[int, ...]:
        return tuple(id(array) for array, _ in self._arrays)

    def _describe_function(self, function: types.FunctionType) -> Any:
        if function in self._functions:
            return self._functions.index(function)
        self._functions.append(function)
        fetches = [partial(getattr, function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
        fetches += [fetch for _, fetch in lookups(function)]  # type: ignore[misc]
        body, defaults, named, *read = values = [fetch() for fetch in fetches]
        self._fetches += fetches
        self._values += values
        return body, self._describe((defaults, tuple((named or {}).items()), *read))

    def _describe(self, value: Any) -> Any:
        if (function := own_function(value)) is not None:
            return self._describe_function(function)
        if isinstance(value, np.ndarray) and value.flags.forc and value.nbytes <= _LARGEST_FROZEN:
            self._arrays.append((value, contents := value.tobytes()))
            return value.shape, value.dtype, contents
        if isinstance(value, tuple):
            return getattr(value, "_fields", None), *map(self._describe, value)
        return repr(value) if isinstance(value, int | float | complex | str | np.generic) else id(value)


def only_rebinds(function: types.FunctionType, argument: int) -> bool:
    """Whether it gives the argument's name to another array, and writes into none: the caller would see no change."""
    code, name = list(dis.get_instructions(function)), function.__code__.co_varnames[argument : argument + 1]
    stores = [before for before, this in pairwise(code) if this.opname == "STORE_FAST" and this.argval in name]
    in_place = any(before.opname == "BINARY_OP" and before.argrepr.endswith("=") for before in stores)
    return bool(stores) and not in_place and not any(this.opname in ("STORE_SUBSCR", "STORE_SLICE") for this in code)
