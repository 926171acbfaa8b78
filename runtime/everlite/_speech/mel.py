"""Log-mel frames, as samples arrive. Each frame is computed alone, so the way the audio was cut changes no bit."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from everlite.common.arrays import Array
from everlite.format.manifest import HOP, RATE, MelSettings

FLOOR = 2.0**-24  # added to the power before its logarithm
_NYQUIST_HERTZ = RATE // 2
# Slaney's scale is linear up to a knee, and then logarithmic.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_MELS_PER_E = 27 / np.log(6.4)


@functools.cache
def _filters(settings: MelSettings) -> tuple[Array, Array, Array]:
    """Triangles of equal area, as runs of bins and weights, and where each run starts.

    A dense product would wake BLAS's threads, which then compete with LiteRT's.
    """
    mels = np.linspace(0, _KNEE_MELS + _MELS_PER_E * np.log(_NYQUIST_HERTZ / _KNEE_HERTZ), settings.bins + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_E))
    low = edges[:-2, None]
    peak = edges[1:-1, None]
    high = edges[2:, None]
    hertz = np.linspace(0, _NYQUIST_HERTZ, settings.fft // 2 + 1)
    dense = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0) * 2 / (high - low)
    rows, bins = np.nonzero((dense > 0) | (hertz == 0))  # bin 0 has no weight, and keeps every run from being empty
    return bins, dense[rows, bins], np.searchsorted(rows, np.arange(settings.bins))


@functools.cache
def _hann_window(size: int) -> Array:
    return np.hanning(size)


def mel_power(frames: Array, settings: MelSettings) -> Array:
    """[frames, bins], of windowed frames, in their precision."""
    spectra = np.fft.rfft(frames, settings.fft)
    power = spectra.real**2 + spectra.imag**2
    bins, weights, runs = _filters(settings)
    return np.asarray(np.add.reduceat(power[:, bins] * weights.astype(power.dtype), runs, axis=1))


def _log_mel(samples: Array, settings: MelSettings) -> Array:
    """[frames, bins], for each window that fits."""
    frames = np.lib.stride_tricks.sliding_window_view(samples, settings.window)[::HOP]
    return np.asarray(np.log(mel_power(frames * _hann_window(settings.window), settings) + FLOOR))


@dataclass(frozen=True)
class LogMel:
    """Frame t is centred on sample HOP * t, with zeros beyond both ends of the audio."""

    settings: MelSettings
    held: Array  # pre-emphasised samples
    start: int  # of `held` in the audio
    last: np.float32  # the last sample, as it came
    samples: int = 0  # so far
    ended: bool = False

    @classmethod
    def empty(cls, settings: MelSettings) -> "LogMel":
        half = settings.window // 2
        return cls(settings, np.zeros(half, np.float32), -half, np.float32(0))

    def extended(self, samples: Array) -> "LogMel":
        if not len(samples):
            return self
        before = np.concatenate([[self.last], samples[:-1]])
        emphasised = samples - np.float32(self.settings.preemphasis) * before
        held = np.concatenate([self.held, emphasised])
        return LogMel(self.settings, held, self.start, samples[-1], self.samples + len(samples))

    def since(self, frame: int) -> "LogMel":
        """Without the samples that only earlier frames need."""
        start = self._window_start(max(frame, 0))
        return replace(self, held=self.held[start - self.start :], start=start)

    @property
    def frames(self) -> int:
        """How many are final."""
        if self.ended:
            return self.samples // HOP
        whole_windows = (self.samples - self.settings.window // 2) // HOP + 1
        return min(self.samples // HOP, max(0, whole_windows))

    def read(self, first: int, count: int) -> Array:
        """float32 [count, bins], with zeros for frames outside the audio."""
        result = np.zeros((count, self.settings.bins), np.float32)
        start = max(first, 0)
        stop = min(first + count, self.frames)
        if start < stop:
            padded = np.zeros((stop - start - 1) * HOP + self.settings.window)
            held = self.held[self._window_start(start) - self.start :][: len(padded)]
            padded[: len(held)] = held
            result[start - first : stop - first] = _log_mel(padded, self.settings)
        return result

    def _window_start(self, frame: int) -> int:
        return frame * HOP - self.settings.window // 2
