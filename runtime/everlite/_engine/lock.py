"""The lock that lets one thread at a time run a step or change a sequence."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from everlite.common.errors import Error

T = TypeVar("T")

_HOLDER = "holder"
_RECHECK_SECONDS = 0.1  # a sleeper looks again this often, in case its waker was interrupted


class StepLock:
    """Calls between steps go before the next step. With a plain lock, the thread that just ran one would always win.

    An interrupt can fall between a plain lock's `acquire` and the note that it was acquired. Here they are one
    operation on a dictionary, so leaving is right wherever it starts from, and can be repeated.
    """

    def __init__(self) -> None:
        self._holder: dict[str, int] = {}
        self._urgent: set[int] = set()  # threads
        self._sleepers: dict[int, queue.SimpleQueue[None]] = {}  # by thread

    @property
    def held(self) -> bool:
        """By this thread. That is so in a signal handler that runs in the middle of a step."""
        return self._holder.get(_HOLDER) == threading.get_ident()

    def run(self, work: Callable[[], T]) -> T:
        """As soon as the current step ends."""

        def urgently(thread: int) -> T:
            self._urgent.add(thread)
            self._sleep_until(thread, lambda: self._acquire(thread))
            return work()

        return self._leaving_after(urgently)

    def run_if_free(self, work: Callable[[], None]) -> None:
        """For the holder of another model's lock, who must not wait."""

        def if_free(thread: int) -> None:
            if self._acquire(thread):
                work()

        if self.held:  # a model that drafts for itself
            work()
        else:
            self._leaving_after(if_free)

    def step_until(self, ready: Callable[[], bool], step: Callable[[], None]) -> None:
        """Runs steps when the lock is free, and sleeps while another thread runs them."""

        def one_step(thread: int) -> None:
            self._sleep_until(thread, lambda: ready() or (not self._urgent - {thread} and self._acquire(thread)))
            if self.held and not ready():
                step()

        while not ready():
            self._leaving_after(one_step)

    def forget_other_threads(self) -> None:
        """For a child process, which has only the thread that forked."""
        if not self.held:
            self._holder.clear()
        self._urgent.clear()
        self._sleepers.clear()

    def _acquire(self, thread: int) -> bool:
        return self._holder.setdefault(_HOLDER, thread) == thread

    def _sleep_until(self, thread: int, condition: Callable[[], bool]) -> None:
        while not condition():
            alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._sleepers[thread] = alarm
            if condition():  # it may have come true before the alarm was set
                return
            with suppress(queue.Empty):
                alarm.get(timeout=_RECHECK_SECONDS)

    def _leaving_after(self, work: Callable[[int], T]) -> T:
        if self.held:
            raise Error("the model is in the middle of a step on this thread, as in a signal handler; call it later")
        thread = threading.get_ident()
        try:
            try:
                return work(thread)
            finally:
                self._leave(thread)
        except BaseException:
            self._leave(thread)  # again, since the interrupt may have come while leaving
            raise

    def _leave(self, thread: int) -> None:
        changed = thread in self._urgent or self.held
        self._sleepers.pop(thread, None)
        self._urgent.discard(thread)
        if self.held:
            self._holder.clear()
        if changed:
            for alarm in list(self._sleepers.values()):
                alarm.put(None)
