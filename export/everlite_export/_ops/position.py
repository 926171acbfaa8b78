"""Operations that depend on a row's position."""

from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite.format.layout import Rotary
from everlite.format.rotary import Angles
from everlite_export._ops.node import Stateful


@dataclass(eq=False)
class Rope(Stateful):
    """Rotary position embedding."""

    rotary: Rotary
    head_dim: int

    def evaluate(self, x: Array) -> Array:
        pieces, length, _ = x.shape
        angles = Angles(self.rotary, length)
        half = len(angles.frequencies)
        table = np.empty((2, length, half), np.float32)
        angles.fill(table, np.arange(length))
        cos, sin = table[:, :, None]
        a, b, rest = np.split(x.reshape(pieces, length, -1, self.head_dim), [half, 2 * half], axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).reshape(x.shape)


@dataclass(eq=False)
class PositionScale(Stateful):
    """Multiplies a row by 1 + beta * ln(1 + floor(position / period)), where the position is that in the KV cache."""

    beta: float
    period: int

    def evaluate(self, x: Array) -> Array:
        periods = np.arange(x.shape[1], dtype=np.float32) // self.period
        factors: Array = 1 + self.beta * np.log1p(periods)
        return x * factors[:, None]
