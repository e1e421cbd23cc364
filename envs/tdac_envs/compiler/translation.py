"""
Compiles a user's function, with its helpers and the constants that it reads, to what it means in Python.

``pipeline`` and ``guards`` make the code fail wherever it might go wrong, ``agreement`` refuses it where the types
alone would, and ``fallback`` hands each failed call to Python.
"""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from numbers import Real
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any
from unittest import mock

import numpy as np

from tdac_envs.compiler.agreement import check_agreement
from tdac_envs.compiler.draws import DRAWS
from tdac_envs.compiler.fallback import Fallback
from tdac_envs.compiler.guards import IN_PLACE
from tdac_envs.compiler.internals import arrayobj, config, global_compiler_lock, njit, types
from tdac_envs.compiler.jit import helper, unavailable
from tdac_envs.compiler.pipeline import Pipeline
from tdac_envs.compiler.pointers import Pointer, code
from tdac_envs.compiler.reading import Version, instructions, is_users, lookups, outside_names, own_function
from tdac_envs.compiler.refusals import NotCompilable, place
from tdac_envs.compiler.simulator import OPTIONS, SIGNATURES
from tdac_envs.compiler.vocabulary import family, objection
from tdac_envs.stdlib import ignoring_warnings

PARAMETERS = {
    "reset": ("state", "params", "rng"),
    "step": ("state", "action", "params", "rng"),
    "observe": ("state", "params", "out"),
    "action_mask": ("state", "params", "out"),
}


@dataclass(frozen=True, eq=False)
class Role:
    """
    :param signature: Of the machine code. It takes vectors and generators, one for each of the ``parameters``, and
        returns nothing or a tuple of numbers. One more float64 vector receives any further numbers of the result.
    :param wanted: What the function must return, in words.
    :param accepts: Whether a Numba type is that.
    :param numbers: Flattens what the function returned in Python, and raises if it is not that.
    """

    name: str
    parameters: tuple[str, ...]
    signature: Any
    wanted: str
    accepts: Callable[[Any], bool]
    numbers: Callable[[Any], Sequence[float]]

    def run(self, function: Callable[..., Any], *arguments: Any) -> Sequence[float]:
        """As Python. An error says what the function was given."""
        named = zip(self.parameters, arguments, strict=True)
        given = [(name, value.copy()) for name, value in named if name not in ("params", "rng", "out")]
        try:
            return self.numbers(function(*arguments))
        except Exception as error:
            texts = [f"{name}={np.array2string(value, separator=', ', floatmode='unique')}" for name, value in given]
            error.add_note(f"{self.name} was called with {' and '.join(texts)}.")
            raise


@cache
def simulator_role(name: str, n_info: int = 0) -> Role:
    """One of ``PARAMETERS``. With ``n_info``, a step also returns that many numbers."""
    if name != "step":
        return Role(name, PARAMETERS[name], SIGNATURES[name], "nothing", _is_none, partial(_nothing, name))
    wanted = f"a number, a bool and a tuple of {n_info} numbers" if n_info else "a number and a bool"
    signature = SIGNATURES["step_with_info" if n_info else "step"]
    return Role(name, PARAMETERS[name], signature, wanted, partial(_is_outcome, n_info), partial(_outcome, n_info))


def _is_none(kind: Any) -> bool:
    return kind == types.none


def _is_number(kind: Any) -> bool:
    return family(kind) in ("float", "int", "bool") and not isinstance(kind, types.Optional)


def holds_numbers(kind: Any, count: int) -> bool:
    """Whether a Numba type can be so many numbers. The length of a vector or list is checked at run time."""
    if isinstance(kind, types.Array | types.List):
        return getattr(kind, "ndim", 1) == 1 and _is_number(kind.dtype)
    parts = list(kind) if isinstance(kind, types.BaseTuple) else [kind]
    return len(parts) == count and all(map(_is_number, parts))


def _is_outcome(n_info: int, kind: Any) -> bool:
    if not (
        isinstance(kind, types.BaseTuple) and len(kind) == 2 + bool(n_info) and all(map(_is_number, kind.types[:2]))
    ):
        return False
    return _are_in_order(family(kind[0])[0] + family(kind[1])[0]) and (not n_info or holds_numbers(kind[2], n_info))


def _are_in_order(kinds: str) -> bool:
    """From the letters of two dtypes. A number for the ending, above all after a bool, suggests a swap."""
    return kinds == "bb" or (kinds[0] in "fiu" and kinds[1] in "biu")


def _nothing(name: str, result: Any) -> tuple[()]:
    if result is not None:
        raise ValueError(f"{name} returned {result!r}, which would be ignored. Fill the array in place: x[:] = ...")
    return ()


def _outcome(n_info: int, result: Any) -> list[float]:
    info = _info(n_info, result)
    if isinstance(result, tuple | list) and len(result) == 2 + bool(n_info):
        reward, terminated = map(np.asarray, result[:2])
        if reward.size == terminated.size == 1 and _are_in_order(reward.dtype.kind + terminated.dtype.kind):
            return [float(reward.item()), bool(terminated), *info]
    raise ValueError(
        f"step returned {result!r}. Return two things: a number, the reward, and a bool, whether the episode ended."
    )


def _info(n_info: int, result: Any) -> Sequence[float]:
    has_third = isinstance(result, tuple | list) and len(result) == 3
    if not n_info:
        if has_third:
            raise ValueError(
                f"step returned {result!r}, and the third value would be lost. Return two things, or name its "
                "numbers, as in CompiledEnv(..., info=['hours'])."
            )
        return ()
    third = result[2] if has_third else ()
    numbers = third if isinstance(third, tuple | list) or np.ndim(third) > 0 else [third]
    if len(numbers) != n_info or not all(isinstance(number, Real | np.bool_) for number in numbers):
        raise ValueError(
            f"step returned {result!r}, but info has {n_info} names. Return three things: the reward, whether "
            "the episode ended, and a tuple with a number for each name."
        )
    return numbers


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
        with global_compiler_lock:
            return _with_fallback(role, version, version.array_ids())
    except NotCompilable:
        raise
    except Exception as error:
        raise NotCompilable(explain(error, _place(version.function.__code__))) from None


@lru_cache(maxsize=256)
def _with_fallback(role: Role, version: Version, _: tuple[int, ...]) -> Any:
    """Equal versions share machine code, but Python reads each one's own arrays, which may later change apart."""
    if isinstance(found := _translate(role, version), str):
        raise NotCompilable(found)
    inner, written, _ = found
    # In this copy a helper that the user gave to Numba is Python too, and so checks its indices.
    python = partial(role.run, _Copier(compiles=False).copy(version.function))
    fallback = Fallback(python, role.signature, len(role.parameters), written)
    pointer = code(fallback.around(inner))
    return Pointer.to(pointer, role.signature, pointer, found, fallback, version)


@lru_cache(maxsize=256)
def _translate(role: Role, version: Version) -> Any:
    """Why it is refused; or the code, the arguments that it may change, and the version whose arrays it reads."""
    try:
        with _numba_settings():
            inner = _in_role(role, _Copier(compiles=True).copy(version.function))
        return inner, check_agreement(inner), version
    except NotCompilable as error:
        return str(error)
    except Exception as error:  # Numba raises many kinds, also from inside its passes.
        return explain(error, _place(version.function.__code__))


@contextmanager
def _numba_settings() -> Iterator[None]:
    with (
        ignoring_warnings(),  # They are about Numba's ways, which the user did not choose.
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


class _Copier:
    """Copies a function, and the user's helpers that it calls, either for Numba or as plain Python."""

    def __init__(self, compiles: bool) -> None:
        self.compiles = compiles
        self.copies: dict[FunctionType, Any] = {}  # None while a copy is being made

    def copy(self, function: FunctionType) -> Any:
        body = function.__code__
        if function in self.copies:
            if self.copies[function] is None:
                raise NotCompilable(f"{_place(body)}: {function.__name__} calls itself. Write a loop")
            return self.copies[function]
        self.copies[function] = None
        scope = dict(function.__globals__)
        cells = zip(body.co_freevars, function.__closure__ or (), strict=True)
        free = {name: cell.cell_contents for name, cell in cells}
        for name, *attributes in outside_names(body):
            names = free if name in free else scope
            if name in names:
                names[name] = self._substitute(names[name], attributes)
        defaults = self._data(function.__defaults__)
        copy = FunctionType(body, scope, function.__name__, defaults, tuple(map(CellType, free.values())))
        copy.__kwdefaults__ = {name: self._data(value) for name, value in (function.__kwdefaults__ or {}).items()}
        self.copies[function] = self.copies[copy] = _checked_and_compiled(copy) if self.compiles else copy
        return self.copies[function]

    def _substitute(self, value: Any, attributes: list[str]) -> Any:
        """A helper's copy; or for ``module.name``, a stand-in for the module that holds the substitute."""
        if inspect.ismodule(value) and is_users(value.__name__) and attributes and hasattr(value, attributes[0]):
            module, (name, *rest) = ModuleType(value.__name__), attributes
            vars(module).update(vars(value), **{name: self._substitute(getattr(value, name), rest)})
            return module
        function = own_function(value)
        return self._data(value) if function is None else self.copy(function)

    def _data(self, value: Any) -> Any:
        """Numba freezes an outside array, and would lose a write to it. So it sees each as read-only, and refuses."""
        if self.compiles and isinstance(value, np.ndarray):
            value = value.view()
            value.flags.writeable = False
        elif self.compiles and isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self._data, value))
        return value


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
    for default in (*(function.__defaults__ or ()), *function.__kwdefaults__.values()):  # type: ignore[union-attr]
        if reason := objection("a default", default):
            raise NotCompilable(f"{_place(body)}: {reason}")
    return _compile(function)


def _is_global_generator(value: Any) -> bool:
    if inspect.ismodule(value):
        return value.__name__ in ("random", "numpy.random")
    return inspect.isroutine(value) and type(getattr(value, "__self__", None)).__name__ in ("RandomState", "Random")


def _place(body: CodeType, line: int | None = None) -> str:
    return f"{body.co_filename}, line {line or body.co_firstlineno}"


# By a word in Numba's error
_FIXES = {
    "OptionalType": "Start the variable at a number, such as -1, and not at None",
    "DictType": "Give a dictionary's keys one type and its values one: use int() for keys, and floats for values",
    "setitem(readonly": "An array from outside the function cannot change. Keep that in state, or copy it",
    **dict.fromkeys(("is not defined", "null()"), "Give each variable a value before the branch or loop that sets it"),
    "BLAS": "Convert both arrays with astype(float)",
    "": "Give each variable and list one type, make indices with int(), and write other calls as loops",
}
_IN_PLACE = (
    "it updates an array that cannot hold the result, or one from outside the function. "
    "Make it with dtype=float, or keep it in state"
)


def explain(error: Exception, first_line: str) -> str:
    """An error from inside Numba, as a line of the user's (or else ``first_line``), a reason and a fix."""
    text = re.sub(r"\x1b\[\d*m", "", str(error))
    quoted = re.findall(r'File "(.*)", line (\d+)', text) + re.findall(r" at (.*) \((\d+)\)", text)
    # An error that Numba did not expect quotes no line, but the part of it that was at work knows its own.
    at_work = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    at_work = [part for part in at_work if hasattr(getattr(part, "loc", None), "line")]
    places = [*(f"{file}, line {line}" for file, line in quoted), *(place(part.loc) for part in at_work)]  # type: ignore[union-attr]
    where = next((one for one in places if not re.search(r"[/\\](numba|tdac_envs)[/\\]|<string>", one)), first_line)
    if at_work and any(getattr(at_work[0], "func", None) is function for function in IN_PLACE):
        return f"{where}: {_IN_PLACE}"
    return f"{where}: {_reason(text) or type(error).__name__}. {next(_FIXES[sign] for sign in _FIXES if sign in text)}"


def _reason(text: str) -> str:
    lines = [
        line.strip(" >") for line in text.splitlines() if line.strip() and not line.startswith(("Failed in", "- "))
    ]
    reason = " ".join(lines[: 2 if lines and lines[0].endswith(":") else 1])
    return f"it has no version of {lines[1]}" if reason.startswith("No implementation") else reason.rstrip(".")
