"""Standard calls whose usual forms fail on users' programs: under Python 3.14's lazy annotations, or in threads."""

import inspect
import io
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle


def signature(function: Callable, follow_wrapped: bool = True) -> inspect.Signature:
    """``inspect.signature``, which from Python 3.14 would evaluate annotations that only a type checker can."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.STRING)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        try:
            return super().reducer_override(value)
        except NameError:  # The annotations become text, as under `from __future__ import annotations`.
            from annotationlib import Format, get_annotations

            value.__annotations__ = get_annotations(value, format=Format.STRING)
            return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """``cloudpickle.dumps``, which evaluates the annotations of the functions that it stores by value."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """
    Ignore a category of warnings in this thread alone. ``warnings.catch_warnings`` swaps the filters of the whole
    process, so two threads that overlap in it can leave all warnings off for good.
    """
    threads = {threading.get_ident()}

    class InThisThread(type):
        def __subclasscheck__(cls, issued: type) -> bool:
            return threading.get_ident() in threads and issubclass(issued, category)

    ignored: Any = InThisThread("Ignored", (Warning,), {})
    warnings.simplefilter("ignore", ignored)
    try:
        yield
    finally:
        threads.clear()  # Another thread may have copied the filters meanwhile.
        with suppress(ValueError):
            warnings.filters.remove(("ignore", None, ignored, None, 0))  # type: ignore[attr-defined]
