"""Ends a wait for the client when its upload stalls, or when the server stops."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from everlite_cli.server.errors import ApiError

STALL_SECONDS = 15
SLOWEST_UPLOAD = 1000  # bytes a second, on average, after those seconds


class Stopping:
    """Once it is set, every route's `receive` raises, and so each ends in its own way."""

    def __init__(self) -> None:
        self.is_set = False
        self.waits: set[asyncio.Timeout] = set()

    def set(self) -> None:
        self.is_set = True
        for wait in self.waits:
            if not wait.expired():
                wait.reschedule(0)

    def check(self) -> None:
        if self.is_set:
            raise ApiError(503, "the server is shutting down", code="shutting_down")


class _Receiver:
    def __init__(self, receive: Receive, stopping: Stopping, is_upload: bool) -> None:
        self._receive = receive
        self._stopping = stopping
        self._is_uploading = is_upload
        self._loop = asyncio.get_running_loop()
        self._earned = self._loop.time()  # the time that its bytes so far would take at the slowest rate

    async def __call__(self) -> Message:
        self._stopping.check()
        deadline = min(self._earned, self._loop.time()) + STALL_SECONDS if self._is_uploading else None
        wait = asyncio.timeout_at(deadline)
        try:
            async with wait:
                self._stopping.waits.add(wait)
                message = await self._receive()
        except TimeoutError:
            self._stopping.check()
            raise ApiError(408, f"the upload stalled for {STALL_SECONDS} seconds, or was too slow") from None
        finally:
            self._stopping.waits.discard(wait)
        self._earned += len(message.get("body", b"")) / SLOWEST_UPLOAD
        self._is_uploading = message.get("more_body", False)
        return message


class Deadlines:
    def __init__(self, app: ASGIApp, stopping: Stopping) -> None:
        self._app = app
        self._stopping = stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, _Receiver(receive, self._stopping, scope["type"] == "http"), send)
        except asyncio.CancelledError:
            if not self._stopping.is_set:  # otherwise it is a client that does not read, and not worth a traceback
                raise
