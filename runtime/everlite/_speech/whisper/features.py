"""Whisper's log-mel spectrogram of one window."""

import numpy as np

from everlite._speech.mel import mel_power
from everlite.common.arrays import Array
from everlite.format.manifest import HOP, MelSettings

_LEAST_POWER = 1e-10
_RANGE = 8  # powers of ten below the window's peak


def log_mel(samples: Array, settings: MelSettings, frames: int) -> Array:
    """float32 [frames, bins], of the samples with silence after them."""
    half = settings.window // 2
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), half, "reflect")
    heard = min(frames, (len(samples) + half) // HOP + 1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, settings.window)[::HOP][:heard]
    hann = np.hanning(settings.window + 1)[:-1].astype(np.float32)
    power = np.zeros((frames, settings.bins), np.float32)
    power[:heard] = mel_power(windows * hann, settings)
    levels = np.log10(np.maximum(power, _LEAST_POWER))
    return np.asarray((np.maximum(levels, levels.max() - _RANGE) + 4) / 4)
