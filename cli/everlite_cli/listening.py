"""Live sources of 16-bit mono samples."""

import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

import everlite

Blocks = Iterator[NDArray[np.int16]]

_BLOCK_MILLISECONDS = 80
_MAX_WAITING_BLOCKS = 7500  # ten minutes
_SILENCE_SECONDS = 5  # how long a microphone may give nothing


def piped() -> Blocks:
    rest = b""
    while data := sys.stdin.buffer.read1(1 << 16):  # type: ignore[union-attr]
        data = rest + data
        yield np.frombuffer(data, "<i2", len(data) // 2)
        rest = data[len(data) // 2 * 2 :]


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
                yield waiting.get(timeout=_SILENCE_SECONDS)
            except queue.Empty:
                raise everlite.Error("the microphone has stopped; check that it is connected") from None
        raise everlite.Error("this machine cannot keep up with the microphone; raise --lookahead")

    try:
        rate = round(sounddevice.query_devices(kind="input")["default_samplerate"])
        size = rate * _BLOCK_MILLISECONDS // 1000
        with sounddevice.InputStream(samplerate=rate, blocksize=size, channels=1, dtype="int16", callback=hear):
            yield rate, blocks()
    except sounddevice.PortAudioError as error:
        raise everlite.Error(f"there is no microphone that can be opened ({error})") from None
