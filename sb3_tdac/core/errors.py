"""Errors and warnings, and the checks of arguments that raise errors."""

import math
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, Self

_IS_QUIET = ContextVar("is_quiet", default=False)


class DivergenceError(ValueError):
    """An update would have made the weights overflow. It was not applied, so the model can still be saved."""


class RunWarning(UserWarning):
    """
    What sb3-tdac warns with.

    :ivar kind: A short, stable name for the cause, such as ``"limits"``.
    """

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (str(self), self.kind)


@contextmanager
def quiet() -> Iterator[None]:
    """Inside the block, and in this thread alone, :func:`warn` and :func:`tell` say nothing."""
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


def tell(message: object) -> None:
    if not _IS_QUIET.get():
        print(message)


def warn(message: str, kind: str) -> None:
    """Issue a :class:`RunWarning` that points at the user's own line."""
    if _IS_QUIET.get():
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("sb3_tdac.", "contextlib")):
        frame = frame.f_back
        level += 1
    warnings.warn(RunWarning(message, kind), stacklevel=level)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, which is unknown. Use one of {', '.join(map(repr, choices))}.")


def check_range(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """``value`` as a finite float from ``low`` to ``high``."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and low <= number <= high:
            return number
    lower = f" of at least {low:g}" if low > -math.inf else ""
    upper = f" and at most {high:g}" if high < math.inf else ""
    raise ValueError(f"{name} is {value!r}, which is outside its range. Use a finite number{lower}{upper}.")


def check_count(name: str, value: object, low: int = 1) -> int:
    """``value`` as an int. Whole floats such as ``1e5`` are accepted, since SB3 accepts them."""
    if isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer() and not value < low:
        return int(value)  # type: ignore[call-overload]
    raise ValueError(f"{name} is {value!r}, which is not a valid count. Use a whole number of at least {low}.")


def check_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} is {value!r}, which is not a switch. Use True or False.")
    return bool(value)


class Doubt(str):
    """
    A reason to distrust a result. It is its own message, and code tells one from another by ``kind``.

    :param kind: A short, stable name for the cause.
    :param error: The error that the cause could make, which widens the interval.
    :param policy: The name of the policy that it is about, or ``None`` if it is about the data.
    """

    kind: str
    error: float
    policy: str | None

    def __new__(cls, text: str, kind: str = "", error: float = 0.0, policy: str | None = None) -> Self:
        doubt = super().__new__(cls, text)
        doubt.kind, doubt.error, doubt.policy = kind, float(error), policy
        return doubt

    def about(self, policy: Any, prefix: str = "") -> Self:
        return type(self)(prefix + self, self.kind, self.error, policy)
