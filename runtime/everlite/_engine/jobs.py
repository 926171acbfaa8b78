"""Work for the scheduler: a session with unread tokens, and something to do with their logits."""

from collections import deque
from typing import Any, Generic, TypeVar

from everlite._engine.cache import Cache
from everlite._native.litert import Array

T = TypeVar("T")


class Job(Generic[T]):
    """Only the thread that holds the scheduler's turn calls these methods. The owner takes from `outbox`."""

    def __init__(self, cache: Cache, outputs_from: int) -> None:
        self.cache = cache
        self.outputs_from = outputs_from  # index of the first token whose logits `accept` wants
        self.outbox: deque[T] = deque()
        self.done = False
        self.cancelled = False  # a message from any thread; the scheduler acts on it before its next step
        self.error: BaseException | None = None

    def accept(self, logits: Array) -> None:
        """Follows each committed step. The job goes on while it is not done, and must then have unread tokens."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Follows a failure or a cancellation: takes back from the session what the owner never received."""
        raise NotImplementedError


AnyJob = Job[Any]


class Reading(Job[None]):
    """Reads the tokens from `start` on, and copies the logits of the last `len(out)` of them into `out`."""

    def __init__(self, cache: Cache, start: int, out: Array) -> None:
        super().__init__(cache, len(cache.tokens) - len(out))
        self._start, self._out = start, out
        self.done = not cache.unread

    def accept(self, logits: Array) -> None:
        self._out[: len(logits)], self._out = logits, self._out[len(logits) :]
        self.done = not self.cache.unread

    def abandon(self) -> None:
        self.cache.truncate(self._start)
