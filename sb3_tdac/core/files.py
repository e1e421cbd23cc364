"""Writing files so that a crash leaves the earlier version."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedWriter
from pathlib import Path


@contextmanager
def atomic_write(path: str | os.PathLike) -> Iterator[BufferedWriter]:
    """A binary file that takes the place of ``path`` only once it is complete and on the disk."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(path: object, version: int, supported: int) -> None:
    if version > supported:
        raise ValueError(
            f"{path} has format version {version}, from a newer sb3-tdac; this one reads up to version {supported}. "
            "Upgrade sb3-tdac to open it."
        )
