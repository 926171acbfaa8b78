"""Work for the scheduler: a session with unread tokens, and something to do with their logits."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from everlite._engine.cache import Cache
from everlite.common.arrays import Array

if TYPE_CHECKING:
    from everlite._speculative.planner import Drafting

T = TypeVar("T")


class Job(Generic[T]):
    """The holder of the scheduler's turn calls its methods. Its owner takes from `outbox`, and may set `cancelled`."""

    def __init__(self, cache: Cache, outputs_from: int, final_length: int | None, priority: int = 0) -> None:
        self.cache, self.priority = cache, priority
        self.outputs_from = outputs_from  # index of the first token whose logits `accept` wants
        self.final_length = final_length  # the most tokens that the session can reach, if there is a limit
        self.outbox: deque[T] = deque()
        self.runs_ahead = False  # whether it goes on however full its outbox is
        self.paused = self.done = self.cancelled = False
        self.error: Exception | None = None
        self.served_at = 0
        self.drafting: Drafting | None = None
        self._handing_over = threading.Lock()
        self.wake: Callable[[], None] | None = None  # set by an owner that waits without taking turns

    @property
    def rows_ready(self) -> int:
        """How many rows could go into its next step."""
        return self.cache.unread

    @property
    def settled_length(self) -> int:
        """How many tokens the session keeps if the job ends now: none that the owner has not received."""
        raise NotImplementedError

    def take(self) -> T | None:
        """For the owner, once the job has something or has ended: the next item, or None, or what it failed with."""
        with self._handing_over:
            if self.outbox and not self.cancelled:
                self.received(self.outbox[0])
                return self.outbox.popleft()
        if self.error and not self.cancelled:
            raise self.error
        return None

    def received(self, item: T) -> None:
        """The owner has this item now."""

    def stop(self) -> int:
        """Cancels it, and returns `settled_length`, which then cannot change."""
        with self._handing_over:
            self.cancelled = True
            return self.settled_length

    def accept(self, logits: Array) -> None:
        """Follows each committed step. Unless the job is then done, it must have unread tokens."""
        raise NotImplementedError


AnyJob = Job[Any]


class Reading(Job[None]):
    """Reads the tokens from `start` on, and copies the logits of the last `len(out)` of them into `out`."""

    def __init__(self, cache: Cache, start: int, out: Array) -> None:
        super().__init__(cache, len(cache.tokens) - len(out), len(cache.tokens))
        self._start, self._out = start, out
        self.done = self.complete = not cache.unread

    @property
    def settled_length(self) -> int:
        return len(self.cache.tokens) if self.complete else self._start

    def accept(self, logits: Array) -> None:
        self._out[: len(logits)], self._out = logits, self._out[len(logits) :]
        self.done = self.complete = not self.cache.unread
