"""Operations that move channels and compute nothing."""

from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite_export._ops.node import Node, Stateless
from everlite_export._tflite.graph import Tensor


class Join(Stateless):
    """Its inputs side by side."""

    @classmethod
    def of(cls, parts: list[Node]) -> "Join":
        return cls(parts, sum(part.width for part in parts))

    def lower(self, *parts: Tensor) -> Tensor:
        return parts[0].graph.concat(parts, 1)

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, axis=-1)


@dataclass(eq=False)
class Slice(Stateless):
    """The channels `start:stop`."""

    start: int
    stop: int | None

    @classmethod
    def of(cls, x: Node, start: int, stop: int | None = None) -> "Slice":
        return cls([x], len(range(x.width)[start:stop]), start, stop)

    def lower(self, x: Tensor) -> Tensor:
        return x.graph.slice(x, 1, self.start, self.stop)

    def evaluate(self, x: Array) -> Array:
        return x[..., self.start : self.stop]


@dataclass(eq=False)
class Unfold(Stateless):
    """Every `stride`th row of one sequence, with its neighbours on both sides. Projecting that is a convolution."""

    stride: int  # 1 or 2, and it divides the rows

    @classmethod
    def of(cls, x: Node, stride: int) -> "Unfold":
        return cls([x], 3 * x.width, stride)

    def lower(self, x: Tensor) -> Tensor:
        g = x.graph
        padded = g.pad(x, 0, 1, 1)
        if self.stride == 1:
            return g.concat([g.slice(padded, 0, 0, -2), x, g.slice(padded, 0, 2)], 1)
        pairs = padded.reshape(-1, 2 * x.shape[1])
        following = g.slice(g.slice(pairs, 0, 1), 1, 0, x.shape[1])
        return g.concat([g.slice(pairs, 0, 0, -1), following], 1)

    def evaluate(self, x: Array) -> Array:
        padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
        return np.concatenate([padded[:, :-2], x, padded[:, 2:]], axis=-1)[:, :: self.stride]


class Output(Stateless):
    """Marks its input as read from outside, so that no pass changes it for another reader's sake."""

    @classmethod
    def of(cls, x: Node) -> "Output":
        return cls([x], x.width)

    def lower(self, x: Tensor) -> Tensor:
        return x

    def evaluate(self, x: Array) -> Array:
        return x
