"""Keeps LiteRT's messages off the terminal, and leaves the program's own there.

Options silence its logger and its interpreter. Only XNNPACK's greeting obeys none, and the library exports no sink.
The greeting comes once in a process, so an empty graph is compiled first to draw it out.
"""

import ctypes
import functools
import logging
import operator
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

log = logging.getLogger("everlite.litert")

_STDERR = 2
_GREETING = re.compile(rb"INFO: Created TensorFlow Lite XNNPACK delegate for CPU\.\r?\n")


def is_wanted() -> bool:
    """LiteRT's log can go only to standard error, so a root logger at DEBUG, perhaps to a file, does not ask for it."""
    level = log.level or logging.getLogger("everlite").level
    return logging.NOTSET < level <= logging.DEBUG


def without_greeting(native_call: Callable[[], object]) -> None:
    """`native_call` must keep the GIL, and be brief."""
    with ExitStack() as stack:
        try:
            stderr = stack.enter_context(os.fdopen(os.dup(_STDERR), "wb"))
            sink = stack.enter_context(tempfile.TemporaryFile())
        except OSError:  # no standard error to protect, or nowhere to write
            return
        dup2 = ctypes.PyDLL("ucrtbase")["_dup2"] if sys.platform == "win32" else ctypes.PyDLL(None)["dup2"]
        divert = functools.partial(dup2, sink.fileno(), _STDERR)
        restore = functools.partial(dup2, stderr.fileno(), _STDERR)
        # No Python code runs between the three, so neither does another Python thread, nor a signal handler.
        list(map(operator.methodcaller("__call__"), [divert, native_call, restore]))
        sink.seek(0)
        stderr.write(_GREETING.sub(b"", sink.read()))  # what a thread that did not need the GIL wrote meanwhile
