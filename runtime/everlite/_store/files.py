"""Whole files: read within a limit, and written so that a crash or a full disk leaves the old one or the new."""

import ctypes
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from everlite._errors import Error, file_errors

MOST_BYTES = 128 << 20  # of a file that is read whole, such as a tokenizer
_PREFIX = ".everlite-partial-"
_GRACE_SECONDS = 5  # a folder this young may not have been locked yet
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _lock(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock until it is closed or the process dies; None if another has it."""
    if sys.platform == "win32":
        return None
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            begun = any(folder.iterdir()) or time.time() - folder.stat().st_mtime > _GRACE_SECONDS
            if begun and (lock := _lock(folder)) is not None:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(lock)


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A scratch folder in `parent`, to rename finished work out of. Sweeps up after writers that were killed."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    lock = _lock(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if lock is not None:
            os.close(lock)


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block succeeds."""
    with staging(path.parent) as folder:
        yield folder / path.name
        sync(folder / path.name)
        (folder / path.name).replace(path)


def read_whole(path: Path, most: int = MOST_BYTES) -> bytes:
    with file_errors(f"read {path}"), path.open("rb") as file:
        if path.stat().st_size > most or len(data := file.read(most + 1)) > most:  # a device or a pipe has no size
            raise Error(f"{path} is over the limit of {most >> 20} MB for such a file")
    return data


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def exchange(a: Path, b: Path) -> bool:
    """Swaps two folders in one step, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(swap and swap(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE) == 0)
