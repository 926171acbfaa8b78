"""Pipes on the standard streams, which Windows treats in its own way."""

import errno
import io
import select
import sys
import time

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _POLL_SECONDS = 0.01

    def _would_block() -> bool:
        """The call fails for a file and for a pipe that has ended, and a read of either returns at once."""
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(sys.stdin.fileno()))
        waiting = wintypes.DWORD()
        is_open_pipe = ctypes.windll.kernel32.PeekNamedPipe(handle, None, 0, None, ctypes.byref(waiting), None)
        return bool(is_open_pipe) and waiting.value == 0

    def _stays_silent(seconds: float) -> bool:
        """Polls, since `select` takes only sockets here."""
        deadline = time.monotonic() + seconds
        while _would_block():
            if time.monotonic() > deadline:
                return True
            time.sleep(_POLL_SECONDS)
        return False

else:

    def _stays_silent(seconds: float) -> bool:
        readable, _, _ = select.select([sys.stdin], [], [], seconds)
        return not readable


def stdin_is_silent(seconds: float) -> bool:
    """Whether standard input stays open and empty for that long. Nothing is taken from it."""
    try:
        return _stays_silent(seconds)
    except io.UnsupportedOperation:  # it was closed, and an empty stream in memory stands in for it
        return False


def reader_left(error: OSError) -> bool:
    """Whether a write failed because the other end of its pipe was closed. Windows calls that an invalid argument."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)
