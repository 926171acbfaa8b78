"""Runs a request's choices and sends the reply. If the client leaves, the work stops at once."""

import asyncio
import json
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import everlite
from everlite_cli.server.bodies import Json
from everlite_cli.server.choices import Event
from everlite_cli.server.errors import ApiError
from everlite_cli.server.replies import Reply

KEEP_ALIVE_SECONDS = 2.0
CLIENT_LEFT = 499  # only ever counted, never sent
_SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Answering(Response):
    def __init__(self, reply: Reply, streaming: bool, on_end: Callable[[int], None]) -> None:
        """`on_end` hears the request's status, even when it comes too late for the response's own."""
        self._reply = reply
        self._streaming = streaming
        self._on_end = on_end
        self._events: list[list[Event]] = [[] for _ in reply.choices]
        self._prompt_read = asyncio.Event()
        self._status = CLIENT_LEFT
        self._quiet = True  # nothing was written since the last look
        self._headers_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send

        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.create_task(self._answer(scope, receive))
        watch = asyncio.create_task(client_leaves())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            watch.cancel()
            for choice in self._reply.choices:
                choice.close()
            self._on_end(self._status)

    async def _write(self, text: str, more: bool = True) -> None:
        self._quiet = False
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    async def _data(self, value: Json | None) -> None:
        if value:
            await self._write(f"data: {json.dumps(value)}\n\n")

    async def _keep_alive(self) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._quiet:
                await self._write(": keep-alive\n\n")

    async def _run(self, index: int) -> None:
        choice = self._reply.choices[index]
        if index and choice.prompt == self._reply.choices[0].prompt:
            await self._prompt_read.wait()  # it then copies the first choice's cache
            await asyncio.to_thread(choice.start)
        async for event in choice.events():
            if not index:
                self._prompt_read.set()
            if self._streaming:
                await self._data(self._reply.chunk(index, event))
            else:
                self._events[index].append(event)

    async def _run_all(self) -> None:
        choices = self._reply.choices
        tasks = []
        try:
            for index, choice in enumerate(choices):
                if not index or choice.prompt != choices[0].prompt:
                    await asyncio.to_thread(choice.start)
            if self._streaming:
                self._headers_sent = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                tasks.append(asyncio.create_task(self._keep_alive()))
            runs = [asyncio.create_task(self._run(index)) for index in range(len(choices))]
            tasks += runs
            await asyncio.gather(*runs)
        finally:
            for task in tasks:
                task.cancel()

    async def _end_stream(self, last: Json | None) -> None:
        await self._data(last)
        await self._write("data: [DONE]\n\n", more=False)

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        try:
            await self._run_all()
        except (everlite.Error, ApiError) as error:
            failure = ApiError.of(error)
            self._status = failure.status
            if self._headers_sent:
                await self._end_stream(failure.body())
            else:
                await failure.response()(scope, receive, self._send)
            return
        self._status = 200
        if self._streaming:
            await self._end_stream(self._reply.last_chunk())
        else:
            body = json.dumps(self._reply.whole(self._events))
            await Response(body, media_type="application/json")(scope, receive, self._send)
