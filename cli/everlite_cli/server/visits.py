"""Follows each request to its end: keeps its models loaded, and then logs one line."""

import json
import re
import sys
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from http import HTTPMethod

from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from everlite_cli.server.errors import CLIENT_LEFT

_KEY = "everlite.visit"
_UNKNOWN = "-"
_PLAIN = re.compile(r"[\w./:+-]+", re.ASCII)
_SOCKET_STATUSES = {"websocket.accept": 101, "websocket.close": 403}  # whichever is sent first


@dataclass
class Visit:
    model: str | None = None  # as the server names it
    status: int | None = None  # if it is not the one that was sent, as when a stream fails
    counts: dict[str, float] = field(default_factory=dict)
    models: dict[str, object] = field(default_factory=dict)  # that it has taken, by name
    held: AsyncExitStack = field(default_factory=AsyncExitStack)  # until the reply has gone, or the socket has closed

    @staticmethod
    def of(scope: Scope) -> "Visit":
        visit: Visit = scope[_KEY]
        return visit


class _Exchange:
    """Watches a request's messages for its status."""

    def __init__(self, visit: Visit, receive: Receive, send: Send) -> None:
        self._visit = visit
        self._receive = receive
        self._send = send
        self._sent_status: int | None = None
        self._finished = False

    @property
    def status(self) -> int:
        return self._visit.status or self._sent_status or CLIENT_LEFT

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._finished:
            self._visit.status = CLIENT_LEFT
        return message

    async def send(self, message: Message) -> None:
        if self._sent_status is None:
            self._sent_status = _SOCKET_STATUSES.get(message["type"]) or message["status"]
        if message["type"] == "http.response.body":
            self._finished = not message.get("more_body")
        await self._send(message)


def _word(value: str | float) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    if isinstance(value, str) and not _PLAIN.fullmatch(value):
        return json.dumps(value)
    return str(value)


def log(text: str) -> None:
    """In one write, so that the lines of two threads never mix."""
    sys.stderr.write(f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {text}\n")


class Visits:
    """Every word of a line is the server's own, so a client can neither forge one nor leave its text there."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route | WebSocketRoute], logs: bool) -> None:
        self._app = app
        self._routes = routes
        self._logs = logs

    def _request_line(self, scope: Scope) -> str:
        method = scope.get("method", "GET")  # a WebSocket has none
        if method not in HTTPMethod.__members__:
            method = _UNKNOWN
        patterns = (route.path_format for route in self._routes if route.path_regex.match(scope["path"]))
        return f"{method} {next(patterns, _UNKNOWN)}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit()
        scope[_KEY] = visit
        exchange = _Exchange(visit, receive, send)
        start = time.monotonic()
        try:
            async with visit.held:
                await self._app(scope, exchange.receive, exchange.send)
        except Exception:
            visit.status = 500
            raise
        finally:
            if self._logs:
                fields: dict[str, str | float] = {"model": visit.model or _UNKNOWN, "seconds": time.monotonic() - start}
                words = " ".join(f"{name}={_word(value)}" for name, value in (fields | visit.counts).items())
                log(f"{self._request_line(scope)} {exchange.status} {words}")
