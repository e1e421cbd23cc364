"""How we say that a user's function runs as Python."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class NotCompilable(Exception):
    """Says which line cannot be compiled to what it means in Python, why, and what to write instead."""


class Disagreement(Exception):
    """The same without the line, which :func:`at` adds."""


@contextmanager
def at(location: Any) -> Iterator[None]:
    try:
        yield
    except Disagreement as error:
        raise NotCompilable(f"{place(location)}: {error}") from None


class SimulatorWarning(UserWarning):
    """:ivar kind: ``"not compiled"``, ``"often replayed"``, ``"often compiled"`` or ``"lost result"``."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


def warn(kind: str, message: str) -> None:
    warnings.warn(SimulatorWarning(message, kind), stacklevel=4)


def place(location: Any) -> str:
    """Of a statement of Numba's."""
    return f"{location.filename}, line {location.line}"
