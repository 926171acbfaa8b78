"""A node of a model's graph: one operation, and the value that it gives.

A value is [rows, width], with the heads of an attention side by side. `evaluate` computes it in NumPy, as
[pieces, length, width], for pieces of a sequence that each start from an empty state.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from everlite import Error
from everlite.common.arrays import Array
from everlite_export._tflite.graph import Tensor

_serials = itertools.count()


@dataclass(eq=False)
class Node:
    inputs: list["Node"] = field(repr=False)
    width: int
    serial: int = field(default_factory=lambda: next(_serials), init=False)  # rises in the order of writing

    def __add__(self, other: "Node") -> "Node":
        if other.width not in (self.width, 1):
            raise Error(f"cannot add values of widths {self.width} and {other.width}; check the family's sizes")
        return Add([self, other], self.width)

    def __mul__(self, other: "Node") -> "Node":
        if self.width % other.width:
            raise Error(f"cannot multiply values of widths {self.width} and {other.width}; check the family's sizes")
        return Multiply([self, other], self.width)

    def evaluate(self, *inputs: Any, **named: Any) -> Array:
        raise NotImplementedError(type(self).__name__)


class Stateless(Node):
    """Its result depends on its inputs alone, so it has one lowering for every target."""

    def lower(self, *inputs: Any, **named: Any) -> Tensor:
        raise NotImplementedError(type(self).__name__)


class Stateful(Node):
    """It reads earlier rows, a position, or what the runtime supplies. Each target lowers it in its own way."""


@dataclass(eq=False)
class Input(Stateful):
    """What the runtime supplies under a name. Token ids and positions have the width 1, and no axis for it."""

    name: str


class Add(Stateless):
    """The second input may have one channel, for all of the first's."""

    def lower(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def evaluate(self, x: Array, y: Array) -> Array:
        return x + y


class Multiply(Stateless):
    """If the second input is narrower, each of its channels multiplies a run of the first's."""

    def lower(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape == y.shape:
            return x * y
        runs = x.reshape(-1, self.width // y.shape[1])
        return (runs * y.reshape(-1, 1)).reshape(-1, self.width)

    def evaluate(self, x: Array, y: Array) -> Array:
        runs = x.reshape(*y.shape, -1)
        return (runs * y[..., None]).reshape(x.shape)


def ordered(*roots: Node, known: Iterable[Node] = ()) -> list[Node]:
    """All that the roots depend on, each after its inputs, going back no further than `known`."""
    order: list[Node] = []
    seen = set(known)
    top = Node(list(roots), 0)
    stack = [(top, iter(top.inputs))]
    while stack:  # not recursive: a deep model would pass Python's limit
        node, children = stack[-1]
        child = next(children, None)
        if child is None:
            stack.pop()
            order.append(node)
        elif child not in seen:
            seen.add(child)
            stack.append((child, iter(child.inputs)))
    return order[:-1]
