"""Normalisation. A norm's gain and bias are operations of their own, so that passes can move them."""

from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite_export._ops.node import Node, Stateless
from everlite_export._tflite.graph import LEAST_HALF, Operand, Tensor


@dataclass(eq=False)
class RMSNorm(Stateless):
    """Divides each run of `size` channels by its root mean square."""

    size: int
    eps: float

    def lower(self, x: Tensor, scaled: bool = False) -> Tensor:
        """If `scaled`, each run is first brought to at most 1, so that its squares and `eps` fit float16."""
        g = x.graph
        x = x.reshape(-1, self.size)
        eps: Operand = self.eps
        if scaled:
            peak = g.reduce("REDUCE_MAX", g.unary("ABS", x)) + max(self.eps**0.5, LEAST_HALF)
            x /= peak
            eps = g.unary("SQUARE", (peak * 0 + self.eps**0.5) / peak)
        x *= g.unary("RSQRT", g.reduce("MEAN", g.unary("SQUARE", x)) + eps)
        return x.reshape(-1, self.width)

    def evaluate(self, x: Array) -> Array:
        runs = x.reshape(-1, self.size)
        mean_squares = np.einsum("ij,ij->i", runs, runs) / self.size
        normalised: Array = runs / np.sqrt(mean_squares + self.eps)[:, None]
        return normalised.reshape(x.shape)


class LayerNorm(RMSNorm):
    """Subtracts each run's mean first."""

    def lower(self, x: Tensor, scaled: bool = False) -> Tensor:
        x = x.reshape(-1, self.size)
        return super().lower(x - x.graph.reduce("MEAN", x), scaled)

    def evaluate(self, x: Array) -> Array:
        runs = x.reshape(-1, self.size)
        return super().evaluate(runs - runs.mean(axis=1, keepdims=True)).reshape(x.shape)


@dataclass(eq=False)
class Scale(Stateless):
    factors: Array  # [width]

    def lower(self, x: Tensor) -> Tensor:
        return x * self.factors

    def evaluate(self, x: Array) -> Array:
        return x * self.factors


@dataclass(eq=False)
class Shift(Stateless):
    offsets: Array  # [width]

    def lower(self, x: Tensor) -> Tensor:
        return x + self.offsets

    def evaluate(self, x: Array) -> Array:
        return x + self.offsets


def scaled(x: Node, factors: float | Array) -> Node:
    """`factors` are repeated to fill the width."""
    return Scale([x], x.width, np.resize(np.asarray(factors, np.float32), x.width))
