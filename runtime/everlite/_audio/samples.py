"""Checks the samples that a caller or a file gives."""

import numpy as np

from everlite.common.arrays import Array
from everlite.common.errors import Error

_LOUDEST = 64  # far over full scale, and far under the integers that a caller may have forgotten to scale
_INT16_FULL_SCALE = np.float32(32768)


def checked_samples(samples: object) -> Array:
    """float32 [samples]. It may be the caller's own memory."""
    try:
        values = np.asarray(samples)
    except (ValueError, TypeError):
        values = np.asarray(None)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or not (values.dtype.kind == "f" or values.dtype == np.int16):
        raise Error("samples must be a flat array of floats from -1 to 1, or of int16; mix several channels down first")
    if values.dtype == np.int16:
        return np.asarray(values / _INT16_FULL_SCALE)
    if len(values):
        peak = max(values.max(), -values.min())  # NaN if any is
        if not np.isfinite(peak):
            raise Error("some of the audio's samples are NaN or infinite")
        if peak > _LOUDEST:
            raise Error("some of the audio's samples are far beyond full scale; scale them to -1 to 1")
    return values.astype(np.float32, copy=False)
