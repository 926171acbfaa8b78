"""Transcribing one chunk of one voice, as a task for the scheduler."""

import math
import time
from dataclasses import dataclass

from everlite._engine.task import Task
from everlite._speech.chunks import Chunk
from everlite._speech.transducer import Decoded
from everlite._speech.voice import Encoded, Voice
from everlite.format.manifest import FRAME_SECONDS

Work = tuple[Voice, Chunk]
Output = tuple[Encoded, Decoded]


@dataclass(frozen=True)
class Heard:
    voice: Voice  # after the chunk
    tokens: list[tuple[int, int]]  # each with its frame, in wall time


class TransducerTask(Task[Work, Output]):
    """It changes no stream. Its owner commits `result`, or drops it and has the chunk run again."""

    def __init__(self, voice: Voice, chunk: Chunk, live: bool) -> None:
        super().__init__(live=live)
        self._voice = voice
        self.chunk = chunk
        self.deadline = math.inf
        if live:  # when the next chunk will be complete
            self.deadline = time.monotonic() + chunk.size * FRAME_SECONDS
        self.result: Heard | None = None

    @property
    def finished(self) -> bool:
        return self.result is not None

    def plan(self, most_rows: int) -> Work:
        return self._voice, self.chunk

    def accept(self, output: Output) -> int:
        encoded, decoded = output
        tokens = [(token, self.chunk.first + frame) for token, frame in decoded.tokens]
        self.result = Heard(self._voice.after(encoded, decoded.prediction), tokens)
        return self.chunk.frames
