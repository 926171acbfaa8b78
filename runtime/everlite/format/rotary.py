"""Rotary angles. They are computed in float64, so a position in the billions is as exact as a small one."""

import numpy as np

from everlite.common.arrays import Array
from everlite.format.layout import Rotary


class Angles:
    def __init__(self, rotary: Rotary, context: int) -> None:
        # The choice is made once: keys rotated with one set of frequencies cannot meet queries with another.
        long = rotary.long_after is not None and context > rotary.long_after
        self.frequencies = np.array(rotary.long_frequencies if long else rotary.frequencies)
        self.factor = rotary.factor

    def fill(self, out: Array, positions: Array) -> None:
        """out: [cosine | sine, rows, frequencies]."""
        angles = positions[:, None] * self.frequencies
        np.cos(angles, out=out[0], casting="same_kind")
        np.sin(angles, out=out[1], casting="same_kind")
        if self.factor != 1:
            out *= self.factor

    def advance(self, keys: Array, distance: int) -> Array:
        """Rotated keys [..., head size], as if they stood `distance` positions later. They have their factor."""
        half = len(self.frequencies)
        angles = distance * self.frequencies
        cos = np.cos(angles).astype(np.float32)
        sin = np.sin(angles).astype(np.float32)
        x1 = keys[..., :half]
        x2 = keys[..., half : 2 * half]
        unrotated = keys[..., 2 * half :]
        return np.concatenate([x1 * cos - x2 * sin, x2 * cos + x1 * sin, unrotated], axis=-1)
