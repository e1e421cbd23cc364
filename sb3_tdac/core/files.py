"""Writing files so that a crash leaves the earlier version."""

import os
import platform
import re
import stat
import sys
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import IO, Any

_HOST = f"{zlib.crc32(platform.node().encode()):08x}-"
_PARTIAL = re.compile(r"\.([0-9a-f]{8}-)?[0-9a-f]{32}\.partial")
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def atomic_write(path: str | os.PathLike) -> Iterator[BufferedWriter]:
    """A binary file that takes the place of ``path`` only once it is complete and on the disk."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent)
    partial, file = _new_partial(path.parent)
    try:
        with file:
            _copy_access(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # It cannot rename an open file. Elsewhere, closing would give up the lock.
                file.close()
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    """Whoever could not read the earlier file must not read the new one, not even while it is written."""
    if not old.exists():
        return
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if sys.platform != "win32":
        with suppress(OSError):  # Only root may give a file away.
            os.chown(new, status.st_uid, -1)
        try:
            os.chown(new, -1, status.st_gid)
        except OSError:  # The group's rights would go to another group.
            mode &= ~stat.S_IRWXG
    with suppress(OSError):  # Some file systems have no modes.
        new.chmod(mode | stat.S_IWUSR)


def remove_abandoned(folder: Path) -> None:
    """
    Remove what killed writers left in ``folder``. A live writer holds a lock on its file, but another machine may not
    see that lock, and Windows has none; there a file is removed once it is a day old.
    """
    for partial in folder.glob(".*.partial"):
        if name := _PARTIAL.fullmatch(partial.name):
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()
                elif name[1] in (None, _HOST):
                    with partial.open("r+b") as file:
                        _lock(file, wait=False)
                        partial.unlink()


def _new_partial(folder: Path) -> tuple[Path, BufferedWriter]:
    while True:
        partial = folder / f".{_HOST}{uuid.uuid4().hex}.partial"
        file = partial.open("xb")
        with suppress(OSError):  # Where nobody can lock it, nobody takes it for abandoned.
            _lock(file, wait=True)
        if partial.exists():  # Another writer may have removed it just before it was locked.
            return partial, file
        file.close()


def _lock(file: IO[bytes], wait: bool) -> None:
    """Until the file is closed, or its process dies."""
    if sys.platform == "win32":
        raise OSError("Windows has no flock.")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def check_writable(folder: Path) -> None:
    """Make the folder, and try a file in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise type(error)(
            f"Nothing can be written in {folder} ({error.strerror}), so the results would be lost. "
            "Choose a folder that you can write to."
        ) from error


def check_format(path: object, version: int, supported: int) -> None:
    if version > supported:
        raise ValueError(
            f"{path} has format version {version}, from a newer sb3-tdac; this one reads up to version {supported}. "
            "Upgrade sb3-tdac to open it."
        )


def save_figure(figure: Any, path: str | os.PathLike) -> None:
    """The suffix gives the format: PNG if there is none."""
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=110)
