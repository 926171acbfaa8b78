"""A queue of a WebSocket's messages that overflows to disk."""

import asyncio
import os
import tempfile
from collections import deque

MAX_BACKLOG_BYTES = 1 << 30
_MOST_MESSAGES = 1 << 18
_IN_MEMORY_BYTES = 1 << 20


class Spool:
    """Pings and pongs share the socket with the audio, so it must be read however far behind the model is."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (`close` closes it)
        self._places: deque[tuple[int, int]] = deque()  # of each message, its start and its length
        self._has_messages = asyncio.Event()
        self._has_room = asyncio.Event()

    @property
    def empty(self) -> bool:
        return not self._places

    async def put(self, data: bytes) -> None:
        """Past the limit it waits for the queue to empty, and the sender waits with it."""
        if self._file.seek(0, os.SEEK_END) > MAX_BACKLOG_BYTES or len(self._places) > _MOST_MESSAGES:
            self._has_room.clear()
            await self._has_room.wait()
        self._places.append((self._file.seek(0, os.SEEK_END), len(data)))
        self._file.write(data)
        self._has_messages.set()

    async def get(self) -> bytes:
        await self._has_messages.wait()
        start, length = self._places.popleft()
        self._file.seek(start)
        data = self._file.read(length)
        if not self._places:
            self._file.truncate(0)
            self._has_messages.clear()
            self._has_room.set()
        return data

    def close(self) -> None:
        self._file.close()
