"""A decoder as a list of operations on rows, with no word of caches, batches or TFLite.

A family's file builds it, the passes in `_weights` rewrite it, and `lower` turns it into graphs. Every value is
[rows, width], with the heads of an attention side by side.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from everlite.format.layout import Rotary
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
    """If the second input is narrower, each of its channels multiplies a run of the first's."""


class Join(Node):
    """Its inputs side by side."""


@dataclass(eq=False)
class Delay(Node):
    """The row that stands `rows` earlier in a drafter's block, or zeros."""

    rows: int


@dataclass(eq=False)
class Embed(Node):
    matrix: Matrix


@dataclass(eq=False)
class Norm(Node):
    """Divides each run of `size` channels by its root mean square."""

    size: int
    epsilon: float


@dataclass(eq=False)
class Scale(Node):
    factors: Array  # [width]


@dataclass(eq=False)
class PositionScale(Node):
    """Multiplies a row by 1 + beta * ln(1 + floor(position / period)), where the position is that in the cache."""

    beta: float
    period: int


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
    kind: Literal["silu", "gelu_tanh", "tanh", "softplus"]


@dataclass(eq=False)
class Rope(Node):
    rotary: Rotary
    head_size: int


@dataclass(eq=False)
class Attend(Node):
    """Causal attention of inputs q, k and v. The scale of the scores is already in q."""

    head_size: int
    window: int | None


@dataclass(eq=False)
class AttendContext(Node):
    """A drafter's attention. Its cache holds `context`: keys and values made from the model's own rows."""

    head_size: int
    window: int | None
    context: list[Node]


def scaled(x: Node, factors: float | Array) -> Node:
    return Scale([x], x.width, np.resize(np.asarray(factors, np.float32), x.width))


def ordered(*roots: Node, known: Iterable[Node] = ()) -> list[Node]:
    """All that the roots depend on, each after its inputs, going back no further than `known`."""
    order: list[Node] = []
    seen = set(known)
    stack = [(top := Node(list(roots), 0), iter(top.inputs))]
    while stack:  # not recursive: a deep model would pass Python's limit
        if (child := next(stack[-1][1], None)) is None:
            order.append(stack.pop()[0])
        elif child not in seen:
            seen.add(child)
            stack.append((child, iter(child.inputs)))
    return order[:-1]


class Output(Node):
    """Marks its input as read from outside, so that no pass changes it for another reader's sake."""


@dataclass
class Network:
    """`hidden` is the last layer's output. What lies between it and `logits` runs only for rows that need logits."""

    hidden: Node
    logits: Node
    max_context: int
    captures: Node | None = None
    draft: dict[str, Node] = field(default_factory=dict)  # the outputs of a drafter's block
    users: dict[Node, list[Node]] = field(default_factory=dict)

    def nodes(self) -> list[Node]:
        """The model's, then the drafter's. Also brings `users` up to date."""
        contexts = [
            x for node in ordered(*self.draft.values()) if isinstance(node, AttendContext) for x in node.context
        ]
        order = ordered(self.logits, *filter(None, [self.captures]), *contexts, *self.draft.values())
        self.users = defaultdict(list)
        for node in order:
            for child in node.inputs:
                self.users[child].append(node)
        return order

    def layer_outputs(self) -> list[Node]:
        """The residual stream as it leaves each layer, which adds to it twice."""
        sums, node = [], self.hidden
        while isinstance(node, Add):
            sums.append(node)
            node = node.inputs[0]
        return list(reversed(sums[::2]))

    def shared(self) -> dict[Matrix, list["Embed | Linear"]]:
        """The matrices that a head shares, with the embedding or a drafter's head, and their readers."""
        readers: dict[Matrix, list[Embed | Linear]] = defaultdict(list)
        for node in self.nodes():
            if isinstance(node, Embed | Linear):
                readers[node.matrix].append(node)
        return {m: r for m, r in readers.items() if len(r) > 1 and any(isinstance(node, Linear) for node in r)}

    def replace(self, old: Node, new: Node) -> None:
        """Whatever read `old` at the last call of `nodes` now reads `new`."""
        users = self.users.pop(old, [])
        for user in users:
            user.inputs = [new if node is old else node for node in user.inputs]
        self.users[new] = [*(user for user in self.users.get(new, []) if user is not old), *users]
        self.hidden, self.logits = (new if node is old else node for node in (self.hidden, self.logits))
