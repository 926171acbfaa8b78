"""Lets live speech go first across all the models in a process, since they share its cores."""

import time
from typing import Any

from everlite._engine.task import Task

LONGEST_WAIT_SECONDS = 1.0  # a machine that cannot keep up with its speech still writes a little text
_POLL_SECONDS = 0.001


class Arbiter:
    """A task's claim ends with the task, so there is nothing to give back, and no interrupt can leak one."""

    def __init__(self) -> None:
        self._live: set[Task[Any, Any]] = set()

    def note(self, task: Task[Any, Any]) -> None:
        if task.live:
            self._forget_ended()
            self._live.add(task)

    def give_way(self) -> None:
        if not self._live:
            return
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while self._any_due() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _forget_ended(self) -> None:
        self._live.difference_update([task for task in list(self._live) if task.ended])

    def _any_due(self) -> bool:
        self._forget_ended()
        return bool(self._live)


ARBITER = Arbiter()
