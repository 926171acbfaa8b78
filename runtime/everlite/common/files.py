"""Whole files: read within a limit, and written so that a crash or a full disk leaves the old one or the new."""

import ctypes
import errno
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from everlite.common.errors import Error, file_errors

if TYPE_CHECKING:
    from filelock import BaseFileLock

MOST_BYTES = 128 << 20  # of a file that is read whole, such as a tokenizer
_PREFIX = ".everlite-partial-"
_LOCK = "lock"
_WORK = "work"
GRACE_SECONDS = 5  # a folder this young may not have been locked yet
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_IN_USE = (5, 32)  # Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
_RENAME_TRIES = 20
_RENAME_PAUSE_SECONDS = 0.1


def _lock(folder: Path) -> "BaseFileLock | None":
    """Held until any thread releases it or the process dies; None if another has it, or the disk has no locks."""
    import filelock  # slow to import

    lock = filelock.FileLock(folder / _LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except (OSError, NotImplementedError):
        return None
    return lock


def _remove(folder: Path, lock: "BaseFileLock | None") -> None:
    try:
        if lock is not None:
            lock.release()  # first, since Windows cannot delete an open file
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def staged(parent: Path) -> list[Path]:
    """The scratch folders there, whether or not their writers live."""
    return list(parent.glob(f"{_PREFIX}*"))


def _claim(folder: Path) -> "BaseFileLock | None":
    """The lock of a scratch folder whose writer is gone."""
    with suppress(OSError):
        if (folder / _WORK).exists() or time.time() - folder.stat().st_mtime > GRACE_SECONDS:
            return _lock(folder)
    return None


def is_abandoned(folder: Path) -> bool:
    lock = _claim(folder)
    if lock is not None:
        lock.release()
    return lock is not None


def remove_abandoned(parent: Path) -> None:
    for folder in staged(parent):
        lock = _claim(folder)
        if lock is not None:
            with suppress(OSError):
                _remove(folder, lock)


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A scratch folder in `parent`, to rename finished work out of. Sweeps up after writers that were killed.

    It belongs to this process. A forked child that leaves the block leaves the folder, and must make its own.
    """
    owner = os.getpid()
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    lock = None
    try:
        lock = _lock(folder)
        (folder / _WORK).mkdir()
        yield folder / _WORK
    finally:
        if os.getpid() == owner:
            _remove(folder, lock)


def rename(source: Path, target: Path) -> None:
    """Replaces a file at `target`, but not a folder that holds anything.

    Windows refuses while a program has either open. Virus scanners open each new file for a moment, so that is
    waited out.
    """
    move = os.rename if source.is_dir() else os.replace  # so that a folder in the way is EEXIST on Windows too
    for _ in range(_RENAME_TRIES):
        try:
            return move(source, target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
        time.sleep(_RENAME_PAUSE_SECONDS)
    raise PermissionError(errno.EACCES, "it is in use or read-only; close any program that has it open")


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block succeeds."""
    with staging(path.parent) as folder:
        yield folder / path.name
        sync(folder / path.name)
        rename(folder / path.name, path)


def read_whole(path: Path, most: int = MOST_BYTES) -> bytes:
    with file_errors(f"read {path}"), path.open("rb") as file:
        if path.stat().st_size <= most:
            data = file.read(most + 1)
            if len(data) <= most:  # a device or a pipe has no size
                return data
    raise Error(f"{path} is over the limit of {most >> 20} MB for such a file")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def exchange(a: Path, b: Path) -> bool:
    """Swaps two folders in one step, where the system can."""
    if sys.platform != "linux":
        return False
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(swap and swap(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE) == 0)
