"""Runs a request's choices and sends the reply. If the client leaves, the work stops at once."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import everlite
from everlite_cli.server.bodies import Json
from everlite_cli.server.choices import Choice
from everlite_cli.server.errors import CLIENT_LEFT, ApiError
from everlite_cli.server.replies import Reply

KEEP_ALIVE_SECONDS = 2.0
MAX_HELD_BYTES = 128 << 20
_SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


async def while_wanted(work: "asyncio.Task[Any]", receive: Receive) -> bool:
    """Waits for the work. False if the client left, which cancels it."""

    async def client_leaves() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    watch = asyncio.create_task(client_leaves())
    try:
        done, _ = await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)  # raises what they failed with
        return work in done
    finally:
        work.cancel()
        watch.cancel()


class Held:
    """The memory of all the answers that are kept until they are whole."""

    def __init__(self, most: int = MAX_HELD_BYTES) -> None:
        self.bytes = 0
        self._most = most
        self._counted: dict[Reply, int] = {}

    def count(self, reply: Reply) -> None:
        """Only the largest is refused, so that a greedy request cannot fail the others."""
        self.bytes += reply.held - self._counted.get(reply, 0)
        self._counted[reply] = reply.held
        limit = f"the limit of {self._most >> 20} MB"
        if reply.held > self._most:
            raise ApiError(400, f"the whole answer is over {limit}; stream it, or ask for fewer tokens or logprobs")
        if self.bytes > self._most and reply.held == max(self._counted.values()):
            raise ApiError(429, f"whole answers have reached {limit}; stream this one, or try again", code="queue_full")

    def release(self, reply: Reply) -> None:
        self.bytes -= self._counted.pop(reply, 0)


class Answering(Response):
    def __init__(self, reply: Reply, held: Held, on_end: Callable[[int], None]) -> None:
        """`on_end` hears the request's status, even when it comes too late for the response's own."""
        self._reply = reply
        self._held = held
        self._on_end = on_end
        self._prompt_read = asyncio.Event()
        self._started: set[Choice] = set()  # and not yet ended
        self._one_ended = asyncio.Event()
        self._status = CLIENT_LEFT
        self._quiet = True  # nothing was written since the last look
        self._headers_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            if await self._run_while_wanted(receive):
                self._status = 200
                await self._finish(scope, receive)
        except (everlite.Error, ApiError) as error:
            failure = ApiError.of(error)
            self._status = failure.status
            if self._headers_sent:
                await self._write(self._frames(self._reply.failure(failure)) + self._reply.END, more=False)
            else:
                await failure.response(scope["path"])(scope, receive, send)
        finally:
            self._held.release(self._reply)
            self._on_end(self._status)

    async def _run_while_wanted(self, receive: Receive) -> bool:
        try:
            return await while_wanted(asyncio.create_task(self._run_all()), receive)
        finally:
            for choice in self._reply.choices:
                choice.close()

    async def _finish(self, scope: Scope, receive: Receive) -> None:
        reply = self._reply
        if reply.streaming:
            await self._write(self._frames(reply.closing()) + reply.END, more=False)
        else:
            await Response(reply.encoded(), media_type="application/json")(scope, receive, self._send)

    def _frames(self, events: list[Json]) -> bytes:
        return b"".join(map(self._reply.frame, events))

    async def _write(self, data: bytes, more: bool = True) -> None:
        if data or not more:
            self._quiet = False
            await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _keep_alive(self) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._quiet:
                await self._write(b": keep-alive\n\n")

    async def _start(self, choice: Choice) -> None:
        """If the request's own choices may be what fills the queue, it waits for one of them to end."""
        while True:
            had_company = bool(self._started)
            self._one_ended.clear()
            try:
                await asyncio.to_thread(choice.start)
                break
            except everlite.QueueFullError:
                if not had_company and not self._started:
                    raise
            if self._started:
                await self._one_ended.wait()
        self._started.add(choice)

    async def _run(self, index: int) -> None:
        choices = self._reply.choices
        choice = choices[index]
        if index and choice.prompt == choices[0].prompt:
            await self._prompt_read.wait()  # it then copies the first choice's cache
        if index:
            await self._start(choice)
        async for chunk in choice.chunks():
            if not index:
                self._prompt_read.set()
            events = self._reply.push(index, chunk)
            self._held.count(self._reply)
            await self._write(self._frames(events))
        self._started.remove(choice)
        self._one_ended.set()

    async def _run_all(self) -> None:
        reply = self._reply
        tasks = []
        try:
            first, *others = reply.choices
            for choice in others:  # a bad prompt among them is refused before any of the response is sent
                if choice.prompt != first.prompt:
                    await asyncio.to_thread(choice.encoded)
            await self._start(first)
            if reply.streaming:
                self._headers_sent = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                await self._write(self._frames(reply.opening()))
                tasks.append(asyncio.create_task(self._keep_alive()))
            runs = [asyncio.create_task(self._run(index)) for index in range(len(reply.choices))]
            tasks += runs
            await asyncio.gather(*runs)
        finally:
            for task in tasks:
                task.cancel()
