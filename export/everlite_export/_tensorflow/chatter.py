"""TensorFlow's converter prints to descriptor 2, whatever its log level."""

import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

log = logging.getLogger("everlite.tensorflow")

_STDERR = 2
_lock = threading.Lock()


@contextmanager
def stderr_to_log() -> Iterator[None]:
    with _lock, ExitStack() as stack:
        sink = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace"))
        saved = stack.enter_context(os.fdopen(os.dup(_STDERR), "wb"))
        try:
            os.dup2(sink.fileno(), _STDERR)
            yield
        finally:
            os.dup2(saved.fileno(), _STDERR)
            sink.seek(0)
            for line in sink:
                log.debug("%s", line.rstrip())
