"""Live sources of 16-bit mono samples.

A block is all the audio that waits, up to about 30 s, so a model that runs once for each block catches up.
"""

import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

import everlite
from everlite_cli import pipes

Blocks = Iterator[NDArray[np.int16]]

_BLOCK_MILLISECONDS = 80
_MAX_WAITING_BLOCKS = 7500  # ten minutes
_MOST_JOINED_BLOCKS = 375
_MOST_JOINED_BYTES = 1 << 20
_SILENCE_SECONDS = 5  # how long a microphone may give nothing


def piped() -> Blocks:
    data = b""
    while more := sys.stdin.buffer.read1(1 << 16):  # type: ignore[union-attr]
        data += more
        if len(data) >= _MOST_JOINED_BYTES or pipes.stdin_is_silent(0):
            yield np.frombuffer(data, "<i2", len(data) // 2)
            data = data[len(data) // 2 * 2 :]
    yield np.frombuffer(data, "<i2", len(data) // 2)


@contextmanager
def microphone() -> Iterator[tuple[int, Blocks]]:
    """Its rate and its blocks. They queue up, so that a slow step loses nothing."""
    try:
        import sounddevice
    except ImportError:
        raise everlite.Error("--mic needs sounddevice; in everlite's folder, run: pip install '.[speech]'") from None
    except OSError:
        raise everlite.Error("there is no microphone without PortAudio; install it (Debian: libportaudio2)") from None
    waiting: queue.Queue[Any] = queue.Queue()

    def hear(samples: NDArray[np.int16], *_: object) -> None:
        waiting.put(samples[:, 0].copy())

    def blocks() -> Blocks:
        while waiting.qsize() < _MAX_WAITING_BLOCKS:
            try:
                first = waiting.get(timeout=_SILENCE_SECONDS)
            except queue.Empty:
                raise everlite.Error("the microphone has stopped; check that it is connected") from None
            others = [waiting.get() for _ in range(min(waiting.qsize(), _MOST_JOINED_BLOCKS - 1))]
            yield np.concatenate([first, *others])
        raise everlite.Error("this machine cannot keep up with the microphone; try --lookahead or a smaller model")

    try:
        rate = round(sounddevice.query_devices(kind="input")["default_samplerate"])
        size = rate * _BLOCK_MILLISECONDS // 1000
        with sounddevice.InputStream(samplerate=rate, blocksize=size, channels=1, dtype="int16", callback=hear):
            yield rate, blocks()
    except sounddevice.PortAudioError as error:
        raise everlite.Error(f"there is no microphone that can be opened ({error})") from None
