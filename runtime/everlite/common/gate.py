"""Keeps other threads out of native code while the process exits or forks.

Python kills a daemon thread that returns to it during the exit, which aborts the process if C++ is on the stack. A
fork copies the locks that native code holds, but not the threads that would release them.

A thread is inside the gate when `call` is on its stack. There is no count or lock for an interrupt to leave wrong.
"""

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE_SECONDS = 10  # for calls to return; one may be reading from a file that never answers
_POLL_SECONDS = 0.002

_closed_until: dict[int, float] = {}  # by the thread that closed the gate, which may itself still pass


def call(function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Calls native code that may release the GIL."""
    while _closed_until and _must_wait():
        _pause()
    return function(*arguments, **keywords)


def _must_wait() -> bool:
    closers = _closed_until.copy()
    return threading.get_ident() not in closers and any(time.monotonic() < end for end in closers.values())


def _pause() -> None:
    time.sleep(_POLL_SECONDS)


def _is_inside(frame: FrameType | None) -> bool:
    while frame and frame.f_code is not _pause.__code__:
        if frame.f_code is call.__code__:
            return True
        frame = frame.f_back
    return False


def _close(seconds: float) -> None:
    """Stops other threads at the gate for that long, and waits for those that are inside."""
    own = threading.get_ident()
    start = time.monotonic()
    _closed_until[own] = start + seconds
    while time.monotonic() < start + _PATIENCE_SECONDS:
        if not any(_is_inside(frame) for thread, frame in sys._current_frames().items() if thread != own):
            return
        _pause()


def _close_for_fork() -> None:
    _close(_PATIENCE_SECONDS + 1)  # it opens by itself if an interrupt skips `_open_after_fork`


def _open_after_fork() -> None:
    _closed_until.pop(threading.get_ident(), None)


class _LastAtExit:
    """`atexit` drops its handlers once all have run. Until then one may use a model, or join a thread that does."""

    exiting = False

    def __call__(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if self.exiting:
            _close(math.inf)


atexit.register(_LastAtExit())
if sys.platform != "win32":
    os.register_at_fork(before=_close_for_fork, after_in_parent=_open_after_fork, after_in_child=_closed_until.clear)
