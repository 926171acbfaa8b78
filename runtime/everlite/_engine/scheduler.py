"""The one loop: make room, plan, run, accept.

Whoever waits for a task takes the lock, runs one step for whichever tasks are due, and gives the lock up. A thread of
our own does that only for owners that cannot block, such as asyncio tasks.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from everlite._engine.arbiter import ARBITER
from everlite._engine.lock import StepLock
from everlite._engine.task import AnyTask, Runner
from everlite.common.errors import Error, QueueFullError

T = TypeVar("T")

# A task pauses when its owner is this many results behind. The gap to resuming keeps a batch from changing each step.
PAUSE_AT = 64
_RESUME_AT = 8
_DRIVER = "driver"


class Scheduler(Generic[AnyTask]):
    """One for each model, of any kind."""

    def __init__(self, runner: Runner[AnyTask], max_active: int, max_waiting: int | None = None) -> None:
        self._runner = runner
        self._max_active = max_active
        self._max_waiting = max_waiting
        self._lock = StepLock()
        self.closed = False
        # These belong to the holder of the lock.
        self._tasks: list[AnyTask] = []  # in order of arrival
        self._stale = False  # whether `active` is out of date
        self.active: list[AnyTask] = []  # those that have room in memory and are not paused
        self.waiting = 0
        self.steps = 0
        self.rows = 0
        self._driver: dict[str, int] = {}  # the background thread, if one is running steps
        self._more_to_drive = False
        _SCHEDULERS.add(self)

    def between_steps(self, work: Callable[[], T]) -> T:
        """Runs `work` with the lock, as soon as the current step ends. Ended tasks are gone before and after it."""

        def reviewed() -> T:
            self._review()
            result = work()
            self._review()
            return result

        return self._lock.run(reviewed)

    def inspect(self, work: Callable[[], T]) -> T:
        """The same for work that changes nothing, which a signal handler may do even in the middle of a step."""
        return work() if self._lock.held else self.between_steps(work)

    def require_room(self) -> None:
        """Call it between steps."""
        self._review()
        if self._max_waiting is not None and self.waiting >= self._max_waiting:
            raise QueueFullError(f"{self.waiting} requests are waiting already; try again when some have finished")

    def submit(self, *tasks: AnyTask) -> None:
        """Call it between steps. With no task, it only has the runner admit them all again."""
        self._stale = True
        self._tasks += tasks
        for task in tasks:
            ARBITER.note(task)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Runs steps, for any task, until then. `ready` must come true when some submitted task ends."""
        self._lock.step_until(ready, self._step)

    def complete(self, tasks: Sequence[AnyTask], start: Callable[[], None] | None = None) -> None:
        """Submits the tasks, or has `start` do that between steps, and returns when they end. Raises what they met."""
        try:
            self.between_steps(start or (lambda: self.submit(*tasks)))
            self.wait_until(lambda: all(task.ended for task in tasks))
        finally:
            for task in tasks:
                task.cancelled = True
        for task in tasks:
            if task.error:
                raise task.error

    def complete_if_free(self, start: Callable[[], AnyTask], most_rows: int) -> None:
        """Runs a task that `start` makes, at once and alone, unless another thread is in a step of this model."""

        def run() -> None:
            task = start()
            while not task.ended:
                self._advance([task], most_rows)
            if task.error:
                raise task.error

        self._lock.run_if_free(run)

    def drive_in_background(self) -> None:
        """Has a thread run steps for as long as a task with `wake` set can advance. Never blocks."""
        self._more_to_drive = True
        if not self._driver:
            threading.Thread(target=self._drive, name="everlite-steps", daemon=True).start()

    def close(self) -> None:
        """From a signal handler in the middle of a step, it takes effect when that step ends."""
        self.closed = True
        if not self._lock.held:
            self._lock.run(self._review)

    def forget_other_threads(self) -> None:
        """For a child process. To it, their steps were interrupted, and nobody waits for their tasks."""
        self._lock.forget_other_threads()
        self._driver.clear()
        for task in self._tasks:
            if task.thread != threading.get_ident():
                task.error = Error("this request was started by another thread before os.fork(); start it again")

    def _review(self) -> None:
        """Acts on what has changed: tasks that arrived or ended, or whose owners fell behind or caught up."""
        for task in self._tasks:
            if self.closed and not task.ended:
                task.error = Error("the model is closed; load it again")
            paused = task.backlog >= (_RESUME_AT if task.paused else PAUSE_AT)
            if task.ended or paused != task.paused:
                self._stale = True
            task.paused = paused
        if self._stale:
            self._readmit()
            self._stale = False
        if self.closed:
            self._runner.close()

    def _readmit(self) -> None:
        ended = [task for task in self._tasks if task.ended]
        for task in ended:
            self._runner.release(task)
            if task.wake:
                task.wake()
        self._tasks = [task for task in self._tasks if task not in ended]
        runnable = [task for task in self._tasks if not task.paused]
        runnable.sort(key=lambda task: -task.priority)
        self.active = self._runner.admit(runnable[: self._max_active])
        self.waiting = len(runnable) - len(self.active)

    def _step(self) -> None:
        try:
            self._review()
            if not any(task.live for task in self.active):
                ARBITER.give_way()
            if self.active:
                self._advance(*self._runner.choose(self.active))
            self._review()
        except Exception as error:  # whatever goes wrong, no owner is left waiting
            _fail(self._tasks, error)

    def _advance(self, tasks: Sequence[AnyTask], most_rows: int) -> None:
        """A failure goes to the tasks that it concerns, since this thread may be running another's step."""
        planned: dict[AnyTask, Any] = {}
        for task in tasks:
            try:
                rows = task.make_room()
                self.rows += rows
                if not rows:
                    planned[task] = task.plan(most_rows)
            except Exception as error:
                _fail([task], error)
        self.steps += 1
        if not planned:
            return
        try:
            outputs = self._runner.run(list(planned), list(planned.values()))
        except Exception as error:
            _fail(list(planned), error)
            return
        for task, output in zip(planned, outputs, strict=True):
            try:
                self.rows += task.accept(output)
            except Exception as error:
                _fail([task], error)
            if task.wake:
                task.wake()

    def _drive(self) -> None:
        def idle() -> bool:
            listening = [task for task in self._tasks if task.wake]
            return all(task.paused and task.backlog and not task.ended for task in listening)

        thread = threading.get_ident()
        while self._more_to_drive and self._driver.setdefault(_DRIVER, thread) == thread:
            try:
                self._more_to_drive = False
                self.wait_until(idle)
            finally:
                self._driver.clear()


def _fail(tasks: Sequence[AnyTask], error: Exception) -> None:
    if isinstance(error, MemoryError):
        error = Error("out of memory; lower the context, or the memory allowed for caches")
    for task in tasks:
        task.error = error
        if task.wake:
            task.wake()


def _after_fork() -> None:
    for scheduler in _SCHEDULERS:
        scheduler.forget_other_threads()


_SCHEDULERS: "weakref.WeakSet[Scheduler[Any]]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
