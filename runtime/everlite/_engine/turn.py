"""The lock that lets one thread at a time run a step or change a cache."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Turn:
    """With a plain lock, the thread that just ran a step would win it again for ever."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: int | None = None
        self._urgent = 0  # threads in `between_steps`, who go before the next step

    def _release(self) -> None:
        with self._changed:
            if self._holder == threading.get_ident():
                self._holder = None
            self._changed.notify_all()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Holds the turn as soon as the current step ends. May be nested."""
        if self._holder == threading.get_ident():
            yield
            return
        try:
            with self._changed:
                self._urgent += 1
                try:
                    self._changed.wait_for(lambda: self._holder is None)
                    self._holder = threading.get_ident()
                finally:
                    self._urgent -= 1
            yield
        finally:
            self._release()

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """Yields whether it holds the turn. For the holder of another model's turn, who must not wait."""
        if self._holder == threading.get_ident():
            yield True
            return
        try:
            with self._changed:
                if free := self._holder is None:
                    self._holder = threading.get_ident()
            yield free
        finally:
            self._release()

    def step_until(self, ready: Callable[[], bool], step: Callable[[], None]) -> None:
        """Runs steps when the turn is free, and sleeps while another thread runs them."""
        while not ready():
            try:
                with self._changed:
                    self._changed.wait_for(lambda: ready() or (self._holder is None and not self._urgent))
                    if ready():
                        return
                    self._holder = threading.get_ident()
                step()
            finally:
                if self._holder == threading.get_ident():
                    self._release()
