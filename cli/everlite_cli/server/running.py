"""Runs the application until a signal stops it."""

import asyncio
import signal
import socket
import sys

import uvicorn
from starlette.applications import Starlette

from everlite_cli.server.deadlines import Stopping
from everlite_cli.server.realtime import MAX_MESSAGE_BYTES

_LAST_WORDS_SECONDS = 0.1  # for WebSockets to send their error events, before uvicorn closes them
_GRACE_SECONDS = 2  # for clients to read theirs


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stopping: Stopping) -> None:
        super().__init__(config)
        self._stopping = stopping

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        await super().shutdown(sockets)


def run(
    application: Starlette,
    listener: socket.socket,
    stopping: Stopping,
) -> None:
    config = uvicorn.Config(
        application,
        log_level="warning",  # its lines about requests would show their query strings
        ws_max_size=MAX_MESSAGE_BYTES,
        lifespan="off",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    # uvicorn raises the signal again once it has stopped, and the default action would skip every clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _Server(config, stopping).run([listener])
