"""Log-mel frames, as samples arrive. Each frame is computed alone, so the way the audio was cut changes no bit."""

import functools

import numpy as np

from everlite.common.arrays import Array
from everlite.format.manifest import HOP, MelSettings

FLOOR = 2.0**-24
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_E = 1000, 15, 27 / np.log(6.4)  # Slaney's scale: linear, then logarithmic


@functools.cache
def _filters(settings: MelSettings) -> tuple[Array, Array, Array]:
    """Triangles of equal area up to 8 kHz, as runs of bins and weights, and where each run starts.

    A dense product would wake BLAS's threads, which then compete with LiteRT's.
    """
    mels = np.linspace(0, _KNEE_MELS + _MELS_PER_E * np.log(8000 / _KNEE_HERTZ), settings.bins + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_E))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.linspace(0, 8000, settings.fft // 2 + 1)
    dense = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0) * 2 / (high - low)
    rows, bins = np.nonzero((dense > 0) | (hertz == 0))  # bin 0 has no weight, and keeps every run from being empty
    return bins, dense[rows, bins], np.searchsorted(rows, np.arange(settings.bins))


class LogMel:
    """Frame t is centred on sample HOP * t, with zeros beyond both ends of the audio."""

    def __init__(self, settings: MelSettings) -> None:
        self._settings, self._window = settings, np.hanning(settings.window)
        self.samples = 0
        self.ended = False
        self._last = np.float32(0)
        self._start = -(settings.window // 2)  # of the emphasised samples still held
        self._held = [np.zeros(-self._start, np.float32)]

    def push(self, samples: Array) -> None:
        if len(samples):
            before = np.concatenate([[self._last], samples[:-1]])
            self._held.append(samples - np.float32(self._settings.preemphasis) * before)
            self._last, self.samples = samples[-1], self.samples + len(samples)

    @property
    def frames(self) -> int:
        """How many are final."""
        if self.ended:
            return self.samples // HOP
        return min(self.samples // HOP, max(0, (self.samples - self._settings.window // 2) // HOP + 1))

    def read(self, first: int, count: int) -> Array:
        """float32 [count, bins], with zeros for frames outside the audio. Earlier frames are forgotten."""
        settings, result = self._settings, np.zeros((count, self._settings.bins), np.float32)
        start, stop = max(first, 0), min(first + count, self.frames)
        if start < stop:
            begin = start * HOP - settings.window // 2
            held = (np.concatenate(self._held) if len(self._held) > 1 else self._held[0])[begin - self._start :]
            self._held, self._start = [held], begin
            span = (stop - start - 1) * HOP + settings.window
            padded = np.concatenate([held[:span], np.zeros(max(0, span - len(held)))])
            frames = np.lib.stride_tricks.sliding_window_view(padded, settings.window)[::HOP]
            spectra, (bins, weights, runs) = np.fft.rfft(frames * self._window, settings.fft), _filters(settings)
            power = spectra.real**2 + spectra.imag**2
            result[start - first : stop - first] = np.log(np.add.reduceat(power[:, bins] * weights, runs, 1) + FLOOR)
        return result
