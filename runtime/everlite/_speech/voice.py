"""The state of one stream, or of one speaker in it."""

from collections import deque

import numpy as np

from everlite._speech.chunks import Chunk
from everlite._speech.transducer import Prediction
from everlite.common.arrays import Array
from everlite.format.layout import MASK_VALUE
from everlite.format.manifest import SpeechManifest


class Voice:
    """Only the holder of the scheduler's turn changes its caches. Its owner adds to `waiting` and takes `heard`."""

    def __init__(self, manifest: SpeechManifest, prompt: int) -> None:
        m, self.prompt = manifest, prompt
        self.seen = 0  # frames; for a speaker, only those that it ran on
        # The last `left_context` keys of all layers, then their values; frame f is in slot f mod left_context.
        self._rows = np.zeros((2 * m.layers, m.heads, m.left_context, m.width // m.heads), np.float32)
        self.convolution = np.zeros((m.layers, m.kernel - 1, m.width), np.float32)  # the last gated rows
        self.prediction: Prediction | None = None
        self.waiting: deque[tuple[float, Chunk]] = deque()  # each with its deadline
        self.heard: deque[tuple[int, int]] = deque()  # token and frame
        self.error: Exception | None = None

    def fill(self, rows: Array, mask: Array, frames: int, chunk: int) -> None:
        """Puts the cached rows in order. mask: [size, left + size], for a step of `frames` in chunks of `chunk`."""
        left = self._rows.shape[2]
        oldest = self.seen % left
        rows[:, :, : left - oldest], rows[:, :, left - oldest :] = self._rows[:, :, oldest:], self._rows[:, :, :oldest]
        keys = np.arange(-left, len(mask))
        back = np.arange(len(mask))[:, None] // chunk - keys // chunk
        mask[...] = np.where(
            (back >= 0) & (back <= left // chunk) & (keys >= -self.seen) & (keys < frames), 0, MASK_VALUE
        )

    def commit(self, rows: Array, gated: Array) -> None:
        """rows: [frames, keys then values, heads, head size]. gated: [frames, layers, width]."""
        left, count = self._rows.shape[2], len(rows)
        slots = np.arange(self.seen, self.seen + count)[-left:] % left
        self._rows[:, :, slots] = rows[-left:].transpose(1, 2, 0, 3)
        self.convolution = np.concatenate([self.convolution, gated.transpose(1, 0, 2)], axis=1)[:, count:]
        self.seen += count
