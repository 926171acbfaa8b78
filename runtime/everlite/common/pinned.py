"""A file that is opened once, so that the content which was checked is the content that is used.

A rename over its path leaves the open file as it was. A write in place, as `cp` makes, shows in its stamp.
"""

import hashlib
import mmap
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, ParamSpec, TypeVar

from everlite.common.errors import Error, file_errors
from everlite.common.files import MOST_BYTES

if sys.platform == "linux":
    import fcntl

P = ParamSpec("P")
T = TypeVar("T")

_WRITER_SECONDS = 1  # for a program that has opened the file for writing to begin; one that does not is ignored
_POLL_SECONDS = 0.002
_BLOCK_BYTES = 1 << 20


class FileChangedError(Error):
    def __str__(self) -> str:
        return f"{self.args[0]} changed while it was in use; load the model again once the new copy is whole"


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # no program can set it, but a link, an unlink or a chmod moves it too
    links: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_nlink)

    def written_since(self, earlier: "Stamp") -> bool:
        return self.size != earlier.size or self.modified_ns != earlier.modified_ns


class PinnedFile:
    """It stays open until the last reference goes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with file_errors(f"read {path}"):
            self._file = path.open("rb", buffering=0)
        self._spare: list[tuple[int, BinaryIO]] = []  # other opens of it, each with its process; opening is slow
        weakref.finalize(self, _close, self._file, self._spare).atexit = False
        self.stamp = Stamp.of(self.stat())
        self.known_sha256: str | None = None  # of the content at `stamp`
        self.rewrites = 0  # times that the same content may have been written again, which spoils a mapping
        self._refused: Stamp | None = None
        self._had_lease = False

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def sha256(self) -> str:
        if self.known_sha256 is None:
            self.known_sha256 = self.unchanged(self._hash)
        return self.known_sha256

    def read(self) -> bytes:
        if self.stamp.size > MOST_BYTES:
            raise Error(f"{self.path} is over the limit of {MOST_BYTES >> 20} MB for such a file")
        return self.unchanged(lambda: b"".join(self._blocks()))

    def map(self, writable: bool = False) -> mmap.mmap:
        """Read it only inside `unchanged`. What is written to it stays in this process."""
        if not self.stamp.size:
            raise Error(f"{self.path} is empty; copy or export the model again")
        access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        try:
            with file_errors(f"read {self.path}"):
                return mmap.mmap(self._file.fileno(), self.stamp.size, access=access)
        except ValueError:  # it is shorter now
            raise FileChangedError(self.path) from None

    def unchanged(self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        """Calls a function that reads the file, and raises if the content is another before the call or after it.

        Reading a mapping past the end of its file ends the process. So on Linux a lease makes a writer wait in its
        `open` until the call is over. Windows itself refuses to shorten a mapped file.
        """
        lease = self._reopen()
        try:
            if lease:
                self._hold_writers(lease)
            self._require_same_content()
            before = self.stamp
            result = function(*arguments, **keywords)
            if Stamp.of(self.stat()).written_since(before):
                raise FileChangedError(self.path)
            return result
        finally:
            if lease:
                _release(lease)
                self._spare.append((os.getpid(), lease))

    def _reopen(self) -> BinaryIO | None:
        """A lease belongs to one `open`, which threads and forked processes must not share."""
        with suppress(IndexError):
            while True:
                process, spare = self._spare.pop()
                if process == os.getpid():
                    return spare
                spare.close()
        if sys.platform == "linux":
            with suppress(OSError):
                return Path(f"/proc/self/fd/{self._file.fileno()}").open("rb", buffering=0)
        return None

    def _hold_writers(self, lease: BinaryIO) -> None:
        """Only a file's owner gets a lease, not on every disk, and not while it is open for writing."""
        deadline = time.monotonic() + _WRITER_SECONDS
        while not _acquire(lease):
            if not self._had_lease or time.monotonic() > deadline:
                self._had_lease = False
                return
            self._require_same_content()
            time.sleep(_POLL_SECONDS)
        self._had_lease = True

    def _require_same_content(self) -> None:
        now = Stamp.of(self.stat())
        if now == self.stamp:
            return
        if now == self._refused:
            raise FileChangedError(self.path)
        only_relinked = now.links != self.stamp.links and not now.written_since(self.stamp)
        if self._refused or not only_relinked:
            if not self._has_known_content(now):
                self._refused = now
                raise FileChangedError(self.path)
            self.rewrites += 1
        self._refused = None
        self.stamp = now

    def _has_known_content(self, now: Stamp) -> bool:
        if self.known_sha256 is None:
            return not now.written_since(self.stamp)
        return now.size == self.stamp.size and self._hash() == self.known_sha256

    def _hash(self) -> str:
        digest = hashlib.sha256()
        for block in self._blocks():
            digest.update(block)
        return digest.hexdigest()

    def _blocks(self) -> Iterator[bytes]:
        with file_errors(f"read {self.path}"):
            for offset in range(0, self.stamp.size, _BLOCK_BYTES):
                if sys.platform == "win32":
                    self._file.seek(offset)
                    yield self._file.read(_BLOCK_BYTES)
                else:
                    yield os.pread(self._file.fileno(), _BLOCK_BYTES, offset)  # a forked child shares the position


def _close(file: BinaryIO, spares: list[tuple[int, BinaryIO]]) -> None:
    file.close()
    for _, spare in spares:
        spare.close()


def _acquire(lease: BinaryIO) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGURG)  # announces a writer; the default, SIGIO, would be fatal
            fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return True
    return False


def _release(lease: BinaryIO) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
