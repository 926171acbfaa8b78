"""Reads audio files a block at a time, as mono samples at 16 kHz."""

import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from everlite._speech.containers import Part
from everlite._speech.decoding import Decoder
from everlite.common import checks, gate
from everlite.common.arrays import Array
from everlite.common.errors import Error, extra, file_errors
from everlite.format.bundle import PathLike
from everlite.format.manifest import RATE

_LOUDEST = 64  # far over full scale, and far under the integers that a caller may have forgotten to scale
_LOWEST_RATE = 1000
_HIGHEST_RATE = 768_000
_BLOCK_VALUES = 1 << 16  # of all channels together
_CANCELLED = 0.25  # channels cancel if their sum has less than this share of their energy; unrelated ones keep it all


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
        rate = checks.integer("the audio's rate", rate, _LOWEST_RATE, _HIGHEST_RATE)
        self._stream = None
        if rate != RATE:
            self._stream = gate.call(extra("soxr", "speech").ResampleStream, rate, RATE, 1)

    def __call__(self, samples: Array, last: bool = False) -> Array:
        if self._stream is None:
            return samples
        return np.asarray(gate.call(self._stream.resample_chunk, np.ascontiguousarray(samples), last))


def _mix_down(block: Array) -> Array:
    """[samples, channels] to their mean. If they cancel, as with a miswired cable, the opposed ones are inverted."""
    channels = block.shape[1]
    if channels == 1:
        return block[:, 0]
    centred = block - block.mean(axis=0)
    covariance = np.einsum("si,sj->ij", centred, centred)  # a matrix product would wake BLAS's threads
    if covariance.sum() < _CANCELLED * covariance.trace():
        opposed = covariance[covariance.diagonal().argmax()] < 0
        block = np.where(opposed == opposed[0], block, -block)  # the first keeps its sign, so that blocks join up
    return np.asarray(block.mean(axis=1))


def _form(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _blocks(frames: Iterable[Any]) -> Iterator[Array]:
    """PyAV's frames, all of one form, as float32 [samples, channels]."""
    to_float = extra("av", "speech").AudioResampler("flt")
    held = []
    values = 0
    for frame in frames:
        for converted in to_float.resample(frame):
            held.append(converted.to_ndarray().reshape(converted.samples, -1))
            values += held[-1].size
        if values >= _BLOCK_VALUES:
            yield np.concatenate(held)
            held = []
            values = 0
    if values:
        yield np.concatenate(held)


class Audio:
    """An open audio file. Iterating gives float32 blocks. Get one from `open_audio`."""

    def __init__(self, file: PathLike | BinaryIO) -> None:
        self._stack = ExitStack()
        name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        self._name = name if isinstance(name, str) else "the audio"
        try:
            with file_errors(f"read {self._name}"):
                opened = self._seekable(file)
                opened.seek(0, os.SEEK_END)
                whole = Part(opened, self._name, 0, opened.tell())
                if not whole.size:
                    raise Error(f"{self._name} is empty")
                self._decoder = gate.call(Decoder, whole)
        except BaseException:
            self._stack.close()
            raise
        self._closed = False
        self._lock = threading.RLock()  # FFmpeg would crash if the file were closed under it
        self._samples = self._read()
        self.seconds: float | None = self._decoder.expected_seconds  # as the file declares it

    def _seekable(self, file: PathLike | BinaryIO) -> Any:
        opened = self._stack.enter_context(Path(file).open("rb")) if isinstance(file, str | os.PathLike) else file  # noqa: SIM115
        if opened.seekable():
            return opened
        copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(opened, copy)
        return copy

    def _frames(self) -> Iterator[Any]:
        seconds = 0.0
        while True:
            yield from self._decoder.frames()
            seconds += self._decoder.seconds
            if not self._decoder.next_part:
                break
            self._decoder.close()
            self._decoder = Decoder(self._decoder.next_part, seconds)
        if not seconds:
            raise Error(f"{self._name} holds no samples")

    def _read(self) -> Iterator[Array]:
        for (rate, _, _), frames in itertools.groupby(self._frames(), _form):
            with self._named():
                resample = Resampler(rate)
            for block in _blocks(frames):
                with self._named():
                    checked_samples(block.ravel())
                yield resample(_mix_down(block))
            yield resample(np.zeros(0, np.float32), last=True)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"{self._name}: {error}") from None

    def _next_block(self) -> Array | None:
        with self._lock, file_errors(f"read {self._name}"):
            if self._closed:
                raise Error(f"{self._name} is closed; open it again")
            try:
                return gate.call(lambda: next(self._samples, None))
            except extra("av", "speech").FFmpegError as error:
                raise Error(f"{self._name} has samples that FFmpeg cannot convert ({error.strerror})") from None

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        while (block := self._next_block()) is not None:
            yield block

    def close(self) -> None:
        with self._lock:
            self._closed = True
            gate.call(self._decoder.close)
            self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_audio(file: PathLike | BinaryIO) -> Audio:
    """Any recording that FFmpeg reads, at any rate and with any channels. Needs the `speech` extra."""
    return Audio(file)
