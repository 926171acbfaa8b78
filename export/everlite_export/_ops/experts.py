"""A mixture of experts: each row goes through a few of many gated MLPs."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Change, Matrix
from everlite_export._ops.activation import FUNCTIONS, ActivationKind
from everlite_export._ops.node import Node

SIGMOID_EPSILON = 1e-6  # added to a sum of sigmoids, which may be zero


@functools.cache
def sylvester(size: int) -> Array:
    """The symmetric Hadamard matrix of ones and minus ones. `size` is a power of two."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


@dataclass(frozen=True, eq=False)
class Routing:
    """How a router's logits choose `top_k` experts, and weigh them. Of equal scores, the first expert's wins."""

    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # the chosen scores are divided by their sum, as by a softmax after the choice
    bias: Array | None = None  # [experts], added to the scores for the choice alone

    @property
    def epsilon(self) -> float:
        return SIGMOID_EPSILON if self.score == "sigmoid" else 0

    def weights(self, logits: Array) -> Array:
        """[rows, experts], with zeros for the experts that a row does not choose."""
        if self.score == "sigmoid":
            scores = np.exp(-np.logaddexp(-logits, 0))
        else:
            scores = np.exp(logits - logits.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        merits = logits if self.bias is None else scores + self.bias
        unchosen = np.argsort(-merits, axis=1, kind="stable")[:, self.top_k :]
        np.put_along_axis(scores, unchosen, 0, axis=1)
        if self.normalise:
            scores /= scores.sum(axis=1, keepdims=True) + self.epsilon
        return np.asarray(scores)


@dataclass(eq=False)
class Experts(Node):
    """The weighted sum of down(activation(gate(x)) * up(x)) over a row's experts. The inputs are x and the logits.

    Each matrix has all the experts, one above the other, and each of its bands is one expert.
    """

    gate: Matrix  # [experts * size, width of x]
    up: Matrix  # likewise
    down: Matrix  # [experts * width, size]
    activation: ActivationKind
    routing: Routing
    block: int = 1  # each run of this many channels is multiplied by `sylvester` before `down`

    @property
    def count(self) -> int:
        return self.inputs[1].width

    @property
    def size(self) -> int:
        return self.down.shape[1]

    @property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        return self.gate, self.up, self.down

    def change_inputs(self, change: Change) -> None:
        self.gate = self.gate.on_inputs(change)
        self.up = self.up.on_inputs(change)

    def scale_outputs(self, factors: Array) -> None:
        down = self.down
        self.down = Matrix(down.name, down.shape, lambda: (band * factors[:, None] for band in down.bands()))

    def each_expert(self) -> Iterator[tuple[Array, Array, Array]]:
        return zip(self.gate.bands(), self.up.bands(), self.down.bands(), strict=True)

    def hidden(self, x: Array, gate: Array, up: Array) -> Array:
        """What one expert's `down` reads."""
        units = FUNCTIONS[self.activation].evaluate(x @ gate.T) * (x @ up.T)
        mixed: Array = units.reshape(-1, self.block) @ sylvester(self.block)
        return mixed.reshape(units.shape)

    def evaluate(self, x: Array, logits: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        weights = self.routing.weights(logits.reshape(-1, self.count))
        result = np.zeros((len(rows), self.width), np.float32)
        for expert, (gate, up, down) in enumerate(self.each_expert()):
            own = np.flatnonzero(weights[:, expert])
            result[own] += weights[own, expert, None] * (self.hidden(rows[own], gate, up) @ down.T)
        return result.reshape(*x.shape[:-1], self.width)
