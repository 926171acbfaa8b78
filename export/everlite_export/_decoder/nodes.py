"""A decoder as a list of operations on rows, with no word of caches, batches or TFLite.

A family's file builds it, the passes in `_weights` rewrite it, and `lower` turns it into graphs. Every value is
[rows, width], with the heads of an attention side by side.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from everlite._store.manifest import Rotary
from everlite_export._tflite.graph import Array
from everlite_export._weights.matrix import Change, Matrix


@dataclass(eq=False)
class Node:
    inputs: list["Node"]
    width: int

    def __add__(self, other: "Node") -> "Node":
        return Add([self, other], self.width)

    def __mul__(self, other: "Node") -> "Node":
        return Multiply([self, other], self.width)


class Add(Node):
    pass


class Multiply(Node):
    pass


@dataclass(eq=False)
class Embed(Node):
    table: Matrix


@dataclass(eq=False)
class Norm(Node):
    """Divides each run of `size` channels by its root mean square."""

    size: int
    epsilon: float


@dataclass(eq=False)
class Scale(Node):
    factors: Array  # [width]


@dataclass(eq=False)
class Linear(Node):
    matrix: Matrix
    bias: Array | None = None

    def change_outputs(self, change: Change) -> None:
        self.matrix = self.matrix.on_outputs(change)
        self.bias = None if self.bias is None else change(self.bias)

    def scale_outputs(self, factors: Array) -> None:
        self.matrix = self.matrix.scaled_rows(factors)
        self.bias = None if self.bias is None else self.bias * factors


@dataclass(eq=False)
class Mix(Node):
    """Multiplies each run of `len(matrix)` channels by a small matrix that always stays float32."""

    matrix: Array  # [inputs, outputs]


@dataclass(eq=False)
class Activation(Node):
    kind: Literal["silu", "gelu_tanh", "tanh"]


@dataclass(eq=False)
class Rope(Node):
    rotary: Rotary
    head_size: int


@dataclass(eq=False)
class Attend(Node):
    """Causal attention of inputs q, k and v. The scale of the scores is already in q."""

    head_size: int
    window: int | None


def scaled(x: Node, factors: float | Array) -> Node:
    return Scale([x], x.width, np.resize(np.asarray(factors, np.float32), x.width))


@dataclass
class Network:
    """`hidden` is the last layer's output. What lies between it and `logits` runs only for rows that need logits."""

    hidden: Node
    logits: Node
    max_context: int
    users: dict[Node, list[Node]] = field(default_factory=dict)

    def nodes(self) -> list[Node]:
        """Each after its inputs. Also brings `users` up to date."""
        order: list[Node] = []
        self.users = defaultdict(list)
        seen, stack = {self.logits}, [(self.logits, iter(self.logits.inputs))]
        while stack:  # not recursive: a deep model would pass Python's limit
            node, inputs = stack[-1]
            if (child := next(inputs, None)) is None:
                order.append(stack.pop()[0])
            elif child not in seen:
                seen.add(child)
                stack.append((child, iter(child.inputs)))
        for node in order:
            for child in node.inputs:
                self.users[child].append(node)
        return order

    def replace(self, old: Node, new: Node) -> None:
        """Whatever read `old` at the last call of `nodes` now reads `new`."""
        users = self.users.pop(old, [])
        for user in users:
            user.inputs = [new if node is old else node for node in user.inputs]
        self.users[new] = [*(user for user in self.users.get(new, []) if user is not old), *users]
        self.hidden, self.logits = (new if node is old else node for node in (self.hidden, self.logits))
