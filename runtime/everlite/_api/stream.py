"""Hands out an answer's chunks, to a thread or to an asyncio task."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Self

from everlite._engine.scheduler import Scheduler
from everlite._engine.waking import wake_event
from everlite._tasks.generate import Generation
from everlite._tasks.results import Chunk
from everlite._tasks.text import TextTask


class Handle:
    """Exists before the tasks that it stands for, so whoever gives up can cancel them wherever starting has got to."""

    def __init__(self) -> None:
        self.tasks: list[Generation] = []
        self.cancelled = False

    def add(self, task: Generation) -> None:
        self.tasks.append(task)
        if self.cancelled:
            task.cancelled = True

    def cancel(self) -> None:
        self.cancelled = True
        for task in self.tasks:
            task.cancelled = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Stream(Iterator[Chunk], AsyncIterator[Chunk]):
    """The chunks of one answer, for `for` or `async for`.

    Closing it, from any thread, or dropping it stops the answer within a step. The session keeps what was taken.
    """

    _task: Generation | None = None  # an interrupt may leave `__del__` a stream that was never set up

    def __init__(self, scheduler: Scheduler[TextTask], task: Generation) -> None:
        self._task = task
        self._scheduler = scheduler
        self.prompt_tokens = task.prompt_tokens  # as in the stats
        self.cached_tokens = task.cached_tokens

    def __next__(self) -> Chunk:
        task = self._task
        assert task
        self._scheduler.wait_until(lambda: _is_ready(task))
        chunk = _take(task)
        if not chunk:
            raise StopIteration
        return chunk

    async def __anext__(self) -> Chunk:
        task = self._task
        assert task
        changed = wake_event(task)
        while not _is_ready(task):
            self._scheduler.drive_in_background()
            await changed.wait()
            changed.clear()
        chunk = _take(task)
        if not chunk:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        if self._task:
            self._task.cancelled = True  # no lock: the garbage collector may call this in the middle of a step

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_ready(task: Generation) -> bool:
    return task.answer.backlog > 0 or task.ended


def _take(task: Generation) -> Chunk | None:
    """Once the task is ready: its next chunk, or None at the end. Raises what it failed with."""
    if task.cancelled:
        return None
    chunk = task.answer.take()
    if not chunk and task.error and not task.finished:
        raise task.error
    return chunk


Start = Callable[[Handle], None]  # submits one task


def in_foreground(scheduler: Scheduler[TextTask], start: Start) -> Stream:
    handle = Handle()
    try:
        start(handle)
        return Stream(scheduler, handle.tasks[0])
    except BaseException:
        handle.cancel()
        raise


async def in_background(scheduler: Scheduler[TextTask], start: Start) -> AsyncIterator[Chunk]:
    """Starting tokenises the prompt and waits for the end of a step, so a thread does it."""
    import asyncio

    with Handle() as handle:
        await asyncio.to_thread(start, handle)
        async for chunk in Stream(scheduler, handle.tasks[0]):
            yield chunk
