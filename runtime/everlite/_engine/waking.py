"""Lets a coroutine wait for a task that another thread drives."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from everlite._engine.task import Task

if TYPE_CHECKING:
    import asyncio


def wake_event(task: Task[Any, Any]) -> "asyncio.Event":
    """An event of the running loop, which is set each time that the task wakes its reader."""
    import asyncio  # slow to import, and loaded already if we are here

    loop = asyncio.get_running_loop()
    changed = asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(changed.set)

    task.wake = wake
    return changed
