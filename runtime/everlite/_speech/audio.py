"""Reads audio files a block at a time, as mono samples at 16 kHz."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from everlite import _checks
from everlite._errors import Error, extra, file_errors, first_line
from everlite._native.litert import Array, stderr_to_log
from everlite._store.bundle import PathLike
from everlite._store.manifest import RATE

_LOUDEST = 64  # far over full scale, and far under the integers that a caller may have forgotten to scale
_LOWEST_RATE, _HIGHEST_RATE, _BLOCK_VALUES = 1000, 768_000, 1 << 16
# FFmpeg also knows playlists, which would open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,matroska,aac,ogg,mp3,wav,flac", "protocol_whitelist": "none"}
_UNKNOWN_SIZE = 0x7F000000  # a program that writes WAV to a pipe puts 0, or more than this


def checked_samples(samples: object) -> Array:
    """float32 [samples]."""
    try:
        values = np.asarray(samples)
    except (ValueError, TypeError):
        values = np.asarray(None)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or not (values.dtype.kind == "f" or values.dtype == np.int16):
        raise Error("samples must be a flat array of floats from -1 to 1, or of int16; mix several channels down first")
    if values.dtype == np.int16:
        return np.asarray(values / np.float32(32768))
    if len(values) and not -_LOUDEST <= values.min() <= values.max() <= _LOUDEST:
        fault = "far beyond full scale; scale them to -1 to 1" if np.isfinite(values).all() else "NaN or infinite"
        raise Error(f"some of the audio's samples are {fault}")
    return values.astype(np.float32, copy=False)


class Resampler:
    def __init__(self, rate: int) -> None:
        rate = _checks.integer("the audio's rate", rate, _LOWEST_RATE, _HIGHEST_RATE)
        self._stream = None if rate == RATE else extra("soxr", "speech").ResampleStream(rate, RATE, 1)

    def __call__(self, samples: Array, last: bool = False) -> Array:
        return self._stream.resample_chunk(np.ascontiguousarray(samples), last) if self._stream else samples


class Audio:
    """An open audio file. Iterating gives float32 blocks. Get one from `open_audio`."""

    def __init__(self, file: PathLike | BinaryIO) -> None:
        self._stack = ExitStack()
        self._name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        self._name = self._name if isinstance(self._name, str) else "the audio"
        self.seconds: float | None = None  # as the file declares it
        try:
            with file_errors(f"read {self._name}"):
                self._blocks = self._open(self._seekable(file))
        except BaseException:
            self.close()
            raise

    def _seekable(self, file: PathLike | BinaryIO) -> Any:
        opened = self._stack.enter_context(Path(file).open("rb")) if isinstance(file, str | os.PathLike) else file  # noqa: SIM115
        if opened.seekable():
            return opened
        shutil.copyfileobj(opened, copy := self._stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        return copy

    def _open(self, file: Any) -> Iterator[tuple[int, Array]]:
        size, _, head, _ = file.seek(0, os.SEEK_END), file.seek(0), file.read(1 << 12), file.seek(0)
        if not size:
            raise Error(f"{self._name} is empty")
        at = head.find(b"data", 12) + 8 if head.startswith(b"RIFF") else 0
        declared = int.from_bytes(head[at - 4 : at], "little") if at > 12 else None
        if declared and size - at < declared < _UNKNOWN_SIZE:
            raise Error(f"{self._name} is truncated: it has {size:,} bytes of {at + declared:,}")
        soundfile = extra("soundfile", "speech")
        try:
            with stderr_to_log():
                sound = self._stack.enter_context(soundfile.SoundFile(file))
        except soundfile.SoundFileError:
            return self._from_av(file)
        if "lacks an end-of-stream" in sound.extra_info:
            raise Error(f"{self._name} is truncated: its last page is missing")
        if (
            sound.format == "MP3" or not 0 < sound.frames < 1 << 60
        ):  # libsndfile guesses an MP3's length, and stops there
            return self._from_av(file)
        self.seconds = sound.frames / sound.samplerate
        return _from_soundfile(sound)

    def _from_av(self, file: Any) -> Iterator[tuple[int, Array]]:
        av = extra("av", "speech")
        file.seek(0)
        try:
            container = self._stack.enter_context(
                av.open(file, "r", container_options=_CONTAINERS, metadata_errors="ignore")
            )
            stream = container.streams.audio[0]
        except (av.FFmpegError, IndexError, OSError, ValueError):
            raise Error(f"{self._name} is damaged, or is not WAV, FLAC, OGG, MP3, M4A or WebM with sound") from None
        kind = container.format.name
        # Only an MP3 whose first frame counts the others has a start time; the length of any other is a guess.
        if kind not in ("aac", "wav") and (kind != "mp3" or stream.start_time):
            if stream.duration:
                self.seconds = float(stream.duration * stream.time_base)
            elif container.duration and len(container.streams) == 1:
                self.seconds = container.duration / av.time_base

        def blocks() -> Iterator[tuple[int, Array]]:
            to_float = av.AudioResampler("fltp")
            for frame in container.decode(stream):
                for converted in to_float.resample(frame):
                    yield converted.sample_rate, converted.to_ndarray().mean(axis=0)

        return blocks()

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        resample, seconds = None, 0.0
        try:
            for rate, block in self._blocks:
                resample, seconds = resample or Resampler(rate), seconds + len(block) / rate
                yield resample(checked_samples(block))
        except Error as error:
            raise Error(f"{self._name}: {error}") from None
        except Exception as error:  # each decoder has its own
            raise Error(f"{self._name} is truncated or damaged after {seconds:.1f} s ({first_line(error)})") from None
        if not resample:
            raise Error(f"{self._name} holds no samples")
        if self.seconds and seconds < self.seconds * 0.99 - 0.25:
            raise Error(f"{self._name} is truncated: it has {seconds:.1f} s of {self.seconds:.1f}")
        yield resample(np.zeros(0, np.float32), last=True)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _from_soundfile(sound: Any) -> Iterator[tuple[int, Array]]:
    while len(block := sound.read(_BLOCK_VALUES // sound.channels + 1, "float32", always_2d=True)):
        yield sound.samplerate, block.mean(axis=1)


def open_audio(file: PathLike | BinaryIO) -> Audio:
    """WAV, FLAC, OGG, MP3, M4A or WebM, at any rate and with any channels. Needs the `speech` extra."""
    return Audio(file)
