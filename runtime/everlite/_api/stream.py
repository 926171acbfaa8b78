"""Hands out an answer's chunks, to a thread or to an asyncio task."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Self

from everlite._api.generation import Generation
from everlite._api.results import Chunk
from everlite._engine.old_scheduler import Scheduler


class Stream(Iterator[Chunk], AsyncIterator[Chunk]):
    """The chunks of one answer, for `for` or `async for`.

    Closing it, from any thread, or dropping it stops the answer within a step. The session keeps what was taken.
    """

    def __init__(self, scheduler: Scheduler, job: Generation, on_chunk: Callable[[Chunk], None] | None = None) -> None:
        self._scheduler, self._job, self._on_chunk = scheduler, job, on_chunk
        self.prompt_tokens, self.cached_tokens = job.prompt_tokens, job.cached_tokens  # as in the stats

    def _take(self) -> Chunk | None:
        chunk = self._job.take()
        if chunk and self._on_chunk:
            self._on_chunk(chunk)
        return chunk

    def __next__(self) -> Chunk:
        if not self._job.cancelled:
            self._scheduler.wait(self._job)
        if chunk := self._take():
            return chunk
        raise StopIteration

    async def __anext__(self) -> Chunk:
        import asyncio  # slow to import, and loaded already if we are here

        job, loop, changed = self._job, asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)

        job.wake = wake
        while not (job.outbox or job.done or job.cancelled):
            self._scheduler.drive_in_background()
            await changed.wait()
            changed.clear()
        if chunk := self._take():
            return chunk
        raise StopAsyncIteration

    def close(self) -> None:
        self._job.cancelled = True  # no lock: the garbage collector may call this in the middle of a step

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def in_background(start: Callable[[], Stream]) -> AsyncIterator[Chunk]:
    """Starting a stream tokenises the prompt and waits for the end of a step, so a thread does it."""
    import asyncio

    with await asyncio.to_thread(start) as stream:
        async for chunk in stream:
            yield chunk
