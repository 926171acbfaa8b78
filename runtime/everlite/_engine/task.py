"""What the scheduler runs, and what it needs from each kind of model."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

Work = TypeVar("Work")
Output = TypeVar("Output")


class Task(ABC, Generic[Work, Output]):
    """Plans some work for each step, and accepts its output. The holder of the scheduler's lock calls the methods.

    Any line of a step can be interrupted, and nothing tidies up afterwards. So `accept` publishes its result by one
    assignment, and until then leaves the task as it was: the next step simply does the same work again.
    """

    def __init__(self, priority: int = 0, live: bool = False) -> None:
        self.priority = priority
        self.live = live  # whether a listener is waiting, so that other models' steps give way
        self.thread = threading.get_ident()
        self.cancelled = False  # any thread may set it, with no lock
        self.error: Exception | None = None
        self.paused = False
        self.wake: Callable[[], None] | None = None  # set by an owner that waits without running steps

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether all its work is accepted."""

    @property
    def ended(self) -> bool:
        return self.cancelled or self.error is not None or self.finished

    @property
    def backlog(self) -> int:
        """Results that its owner has not taken. The task pauses when there are many."""
        return 0

    def make_room(self) -> int:
        """Readies its state for a step. If that took the place of the step, returns the rows that it ran."""
        return 0

    @abstractmethod
    def plan(self, most_rows: int) -> Work:
        """Changes nothing."""

    @abstractmethod
    def accept(self, output: Output) -> int:
        """Commits the step, and returns the rows that ran for it."""


AnyTask = TypeVar("AnyTask", bound=Task[Any, Any])


class Runner(Protocol[AnyTask]):
    """A kind of model's side of the scheduler. After an interrupt any call may be repeated."""

    def admit(self, tasks: Sequence[AnyTask]) -> list[AnyTask]:
        """As many of the first tasks as there is memory for, and at least one."""

    def choose(self, active: Sequence[AnyTask]) -> tuple[Sequence[AnyTask], int]:
        """The tasks of the next step, and the most rows that each may bring."""

    def run(self, tasks: Sequence[AnyTask], work: Sequence[Any]) -> Sequence[Any]:
        """An output for each task. Commits nothing."""

    def release(self, task: AnyTask) -> None:
        """The task has ended."""

    def close(self) -> None: ...
