"""Resamples a stream to 16 kHz, with soxr."""

import math
from dataclasses import dataclass

import numpy as np

from everlite.common import checks, gate
from everlite.common.arrays import Array
from everlite.common.errors import extra
from everlite.format.manifest import RATE

_LOWEST_RATE = 1000  # Hz
_HIGHEST_RATE = 768_000  # Hz
_FILTER_REACH = 512  # samples at the lower of the two rates; well beyond that of soxr's filter


class Resampler:
    def __init__(self, rate: int) -> None:
        self.rate = checks.integer("the audio's rate", rate, _LOWEST_RATE, _HIGHEST_RATE)
        self._stream = None
        if self.rate != RATE:
            self._stream = gate.call(extra("soxr", "speech").ResampleStream, self.rate, RATE, 1)

    def __call__(self, samples: Array, last: bool = False) -> Array:
        if self._stream is None:
            return samples
        return np.asarray(gate.call(self._stream.resample_chunk, np.ascontiguousarray(samples), last))


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that is needed to go on resampling from a point in a stream."""

    produced: int  # samples of output so far
    start: int  # of `recent` in the input; a sample of the output falls exactly on it
    recent: Array  # the input from a little before the next output on


START = Checkpoint(0, 0, np.zeros(0, np.float32))


class ResumableResampler:
    """Goes on from any checkpoint, so a result that its caller never committed does no harm.

    soxr's state cannot be copied, so it serves only as a cache of the latest checkpoint. From any other, a new one
    reads the recent input again, and gives the same samples but for rounding.
    """

    def __init__(self, rate: int) -> None:
        self._resampler = Resampler(rate)
        self.rate = self._resampler.rate
        self._produced = 0  # where soxr's next sample falls in the whole output
        self._cached: Checkpoint | None = START

    def __call__(self, checkpoint: Checkpoint, samples: Array, last: bool = False) -> tuple[Array, Checkpoint]:
        if self.rate == RATE:
            return samples, checkpoint
        recent = np.concatenate([checkpoint.recent, samples])
        is_cached = self._cached is checkpoint
        self._cached = None
        if not is_cached:
            self._resampler = Resampler(self.rate)
            self._produced = checkpoint.start * RATE // self.rate
            samples = recent
        repeated = checkpoint.produced - self._produced
        output = self._resampler(samples, last)
        self._produced += len(output)
        output = output[repeated:]
        produced = checkpoint.produced + len(output)
        start = self._start_for(produced)
        self._cached = Checkpoint(produced, start, recent[start - checkpoint.start :])
        return output, self._cached

    def _start_for(self, produced: int) -> int:
        reach = _FILTER_REACH * max(self.rate, RATE) // RATE
        needed = max(0, produced * self.rate // RATE - reach)
        period = self.rate // math.gcd(self.rate, RATE)  # input samples between those on which an output falls
        return needed - needed % period
