"""Two calls of the standard library whose usual forms fail on users' programs."""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


def signature(function: Callable, follow_wrapped: bool = True) -> inspect.Signature:
    """``inspect.signature``, which from Python 3.14 would evaluate annotations that only a type checker can."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.STRING)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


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
