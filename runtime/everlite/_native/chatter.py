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
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

log = logging.getLogger("everlite.litert")

_STDOUT = 1
_STDERR = 2
_GREETING = re.compile(rb"INFO: Created TensorFlow Lite XNNPACK delegate for CPU\.\r?\n")
# The lines of LiteRT's GPU accelerator, and of Dawn, which no option silences.
_GPU_LINE = re.compile(
    rb"^(?:(?:INFO|WARNING|ERROR): (?:\[\w+\.(?:cc|h):\d+\]|Failed to load OpenCL|Logging before|Created TensorFlow)"
    rb"|[IWE]0000 |Warning: max\w+ artificially).*\n",
    re.MULTILINE,
)
_REFUSED_OPERATORS = re.compile(r"not supported by GPU delegate:\n(.+)")
_ERROR = re.compile(r"^(?:[EF]0000 .*?\] |ERROR: (?:\[.*?\] ?)?)(\w.+)", re.MULTILINE)

TOO_LITTLE_MEMORY = "the GPU has too little memory (a lower context or a smaller model needs less)"

_diverting = threading.RLock()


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


@contextmanager
def overheard() -> Iterator[Callable[[], str]]:
    """Gives what has gone to standard error since. All but the GPU's lines are passed on at the end."""
    if is_wanted():  # it then goes out at once, so a crash loses none of it
        yield str
        return
    with _diverting, _diverted(_STDOUT), _diverted(_STDERR) as read:
        yield lambda: read().decode(errors="replace")


@contextmanager
def _diverted(descriptor: int) -> Iterator[Callable[[], bytes]]:
    with tempfile.TemporaryFile("a+b") as sink, ExitStack() as stack:

        def read() -> bytes:
            sink.seek(0)
            return sink.read()

        with suppress(OSError):  # the process may not have that stream
            stream = stack.enter_context(os.fdopen(os.dup(descriptor), "wb"))
            stack.callback(lambda: stream.write(_GPU_LINE.sub(b"", read())))
            stack.callback(os.dup2, stream.fileno(), descriptor)
            os.dup2(sink.fileno(), descriptor)
        yield read


def has_errors(log: str) -> bool:
    return any(line.startswith(("E0000 ", "F0000 ")) for line in log.splitlines()) or bool(
        _REFUSED_OPERATORS.search(log)
    )


def gpu_fault(log: str) -> str:
    """Why the accelerator failed."""
    refused = _REFUSED_OPERATORS.search(log)
    if refused:
        return f"the GPU accelerator lacks one of its operators ({refused[1]:.200})"
    if "RESOURCE_EXHAUSTED" in log:
        return TOO_LITTLE_MEMORY
    error = _ERROR.search(log)
    return f"the GPU accelerator failed on it ({error[1] if error else 'it gave no reason':.200})"
