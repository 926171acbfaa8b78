"""A standard error that never blocks or fails, whatever becomes of its reader."""

import atexit
import io
import os
import queue
import sys
import threading
from contextlib import suppress
from typing import Any

MAX_WAITING_LINES = 1000
_LAST_LINES_SECONDS = 1  # at exit


class _Lossy(io.RawIOBase):
    """A thread does the writing. Lines that it cannot keep up with are dropped, and counted."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None ends them
        self._dropped = 0
        self._writer = threading.Thread(target=self._write_all, name="everlite-log", daemon=True)
        self._writer.start()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
        else:
            self._tell_dropped()
            self._lines.put(bytes(data))
        return len(data)

    def finish(self) -> None:
        self._tell_dropped()
        self._lines.put(None)
        self._writer.join(_LAST_LINES_SECONDS)

    def _tell_dropped(self) -> None:
        if self._dropped:
            self._lines.put(f"everlite: warning: nobody read the log, and {self._dropped} lines were lost\n".encode())
            self._dropped = 0

    def _write_all(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):  # the pipe is closed, or the disk is full
                while line:
                    line = line[os.write(self._descriptor, line) :]


def never_block() -> None:
    """For the rest of the process, since uvicorn, warnings and `main` would hang on a full pipe too."""
    if sys.stderr is None:  # it was closed
        sys.stderr = io.TextIOWrapper(io.FileIO(os.devnull, "w"))
        return
    raw = _Lossy(sys.stderr.fileno())
    atexit.register(raw.finish)
    sys.stderr = io.TextIOWrapper(raw, sys.stderr.encoding, "replace", line_buffering=True)
