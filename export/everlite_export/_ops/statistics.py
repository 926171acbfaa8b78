"""A row's mean, and square roots: enough to write any other statistic of a row."""

from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite_export._ops.node import Stateless
from everlite_export._tflite.graph import Tensor


class Mean(Stateless):
    def lower(self, x: Tensor) -> Tensor:
        return x.graph.reduce("MEAN", x)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.mean(axis=-1, keepdims=True))


@dataclass(eq=False)
class Root(Stateless):
    """The square root of max(x, least), or one over it."""

    least: float
    inverse: bool

    def lower(self, x: Tensor) -> Tensor:
        g = x.graph
        return g.unary("RSQRT" if self.inverse else "SQRT", g.binary("MAXIMUM", x, self.least))

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.maximum(x, self.least) ** (-0.5 if self.inverse else 0.5))
