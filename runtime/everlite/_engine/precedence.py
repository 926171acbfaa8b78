"""Lets live speech go ahead of text, across all the models in a process: they share its cores."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT_SECONDS = 1.0  # a machine that cannot keep up with its speech still writes a little text


class Precedence:
    def __init__(self) -> None:
        self._changed, self._claims = threading.Condition(), 0

    @contextmanager
    def claim(self) -> Iterator[None]:
        """No text step starts meanwhile. One that is running has at most a chunk of rows."""
        with self._changed:
            self._claims += 1
        try:
            yield
        finally:
            with self._changed:
                self._claims -= 1
                self._changed.notify_all()

    def give_way(self) -> None:
        if self._claims:
            with self._changed:
                self._changed.wait_for(lambda: not self._claims, _LONGEST_WAIT_SECONDS)


PRECEDENCE = Precedence()
