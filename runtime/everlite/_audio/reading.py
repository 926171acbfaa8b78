"""Reads audio files a block at a time, as mono samples at 16 kHz."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from everlite._audio.containers import Part
from everlite._audio.decoding import Decoder
from everlite._audio.resampling import Resampler
from everlite._audio.samples import checked_samples
from everlite._engine.lock import StepLock
from everlite.common import checks, gate
from everlite.common.arrays import Array
from everlite.common.errors import Error, extra, file_errors
from everlite.format.bundle import PathLike

_BLOCK_VALUES = 1 << 16  # of all channels together
_CANCELLED = 0.25  # channels cancel if their sum has less than this share of their energy; unrelated ones keep it all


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


def _is_binary_file(file: Any) -> bool:
    try:
        return isinstance(file.read(0), bytes)
    except (AttributeError, TypeError, ValueError):  # the last is for one that is closed, or only for writing
        return False


def _name_of(file: object) -> str:
    if isinstance(file, Path):
        return str(file)
    name = getattr(file, "name", None)
    if isinstance(name, str):
        return name
    return "the audio"


class Audio:
    """An open audio file. Iterating gives float32 blocks. Get one from `open_audio`.

    FFmpeg cannot go back, so after a read that fails or is interrupted the next one raises Error, and skips nothing.
    """

    def __init__(self, file: PathLike | BinaryIO) -> None:
        if isinstance(file, str | os.PathLike):
            file = checks.path("audio", file)
        self._name = _name_of(file)
        self._stack = ExitStack()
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
        self._broken = False
        self._process = os.getpid()  # a child would share the file's position with its parent
        self._lock = StepLock()  # FFmpeg would crash if the file were closed under it
        self._samples = self._read()
        self.seconds: float | None = self._decoder.expected_seconds  # as the file declares it

    def _seekable(self, file: Any) -> Any:
        if isinstance(file, Path):
            file = self._stack.enter_context(file.open("rb"))
        if not _is_binary_file(file):
            raise Error(f"audio must be a path, or a file that is open for reading bytes, not {file!r:.60}")
        if hasattr(file, "seekable") and file.seekable():
            return file
        copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, copy)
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

    def _next_block(self) -> Array:
        if self._closed:
            raise Error(f"{self._name} is closed; open it again")
        if self._broken:
            raise Error(f"an earlier read of {self._name} failed or was interrupted; open it again")
        try:
            with file_errors(f"read {self._name}"):
                block = gate.call(lambda: next(self._samples, None))
        except extra("av", "speech").FFmpegError as error:
            raise Error(f"{self._name} has samples that FFmpeg cannot convert ({error.strerror})") from None
        finally:
            if self._closed:  # by a signal handler, during the read
                self._free()
        if block is None:
            raise StopIteration
        return block

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        return self

    def __next__(self) -> NDArray[np.float32]:
        if os.getpid() != self._process:
            raise Error(f"{self._name} was opened before os.fork(); open it again in this process")
        try:
            return self._lock.run(self._next_block)
        except StopIteration:
            raise
        except BaseException:
            self._broken = True
            raise

    def close(self) -> None:
        """From a signal handler in the middle of a read, it takes effect when that read ends."""
        self._closed = True
        if os.getpid() == self._process and not self._lock.held:
            self._lock.run(self._free)

    def _free(self) -> None:
        gate.call(self._decoder.close)
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_audio(file: PathLike | BinaryIO) -> Audio:
    """Any recording that FFmpeg reads, at any rate and with any channels. Needs the `speech` extra."""
    return Audio(file)
