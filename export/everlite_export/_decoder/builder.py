"""The words that a family's file is written in. Names are the checkpoint's own, without `.weight`."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from everlite import Error
from everlite.format.layout import Rotary
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._decoder.nodes import (
    Activation,
    Attend,
    AttendContext,
    Embed,
    Linear,
    Network,
    Node,
    Norm,
    Output,
    PositionScale,
    Rope,
    scaled,
)
from everlite_export._notices import warn
from everlite_export._tflite.graph import Array
from everlite_export._weights.matrix import Matrix


class Decoder:
    def __init__(self, open_files: Callable[[], TensorFiles]) -> None:
        self._open_files = open_files
        self.table: Matrix | None = None
        self.head_matrix: Matrix | None = None

    @functools.cached_property
    def _files(self) -> TensorFiles:
        """Opened at first use, so that a config is refused before its weights are downloaded."""
        return self._open_files()

    def has(self, name: str) -> bool:
        return name in self._files

    def rows(self, name: str) -> int:
        return next(iter(self._files.shape(name)), 0)

    def tensor(self, name: str, *shape: int, integers: bool = False) -> Array:
        """By its whole name."""
        self._files.claim(name, shape, integers)
        return self._files.read(name)

    def leave_out(self, pattern: str) -> None:
        self._files.unclaimed -= set(fnmatch.filter(self._files.unclaimed, pattern))

    def matrix(self, name: str, shape: tuple[int, int], rows: range | None = None) -> Matrix:
        self._files.claim(f"{name}.weight", shape)
        return Matrix.stored(self._files, f"{name}.weight", rows or range(shape[0]))

    def embed(self, name: str, vocabulary: int, width: int) -> Node:
        self.table = self.matrix(name, (self._files.rows(f"{name}.weight", vocabulary), width))
        return Embed([], width, self.table)

    def norm(self, x: Node, name: str, epsilon: float, size: int | None = None, offset: float = 0) -> Node:
        """RMSNorm with gain `offset + weight`, over the whole row or over each head of `size`."""
        size = size or x.width
        return scaled(Norm([x], x.width, size, epsilon), offset + self.tensor(f"{name}.weight", size))

    def linear(self, x: Node, name: str, width: int, bias: bool = False) -> Node:
        return self.fused_linear(x, name, [width], bias)[0]

    def fused_linear(self, x: Node, name: str, widths: Sequence[int], bias: bool = False) -> list[Node]:
        """The parts of one matrix that holds several projections, one above the other."""
        total, starts = sum(widths), np.cumsum([0, *widths]).tolist()
        biases = self._files.bias(name, total, bias)
        return [
            Linear([x], len(rows), self.matrix(name, (total, x.width), rows), None if biases is None else biases[rows])
            for rows in map(range, starts, starts[1:])
        ]

    def scale(self, x: Node, factor: float) -> Node:
        return scaled(x, factor)

    def scale_by_position(self, x: Node, beta: float, period: int) -> Node:
        """Multiplies by 1 + beta * ln(1 + floor(position / period)). For models that have layers with no window."""
        return PositionScale([x], x.width, beta, period)

    def activate(self, x: Node, kind: Literal["silu", "gelu_tanh", "tanh", "softplus"]) -> Node:
        return Activation([x], x.width, kind)

    def rope(self, x: Node, rotary: Rotary, head_size: int) -> Node:
        return Rope([x], x.width, rotary, head_size)

    def attend(
        self, q: Node, k: Node, v: Node, head_size: int, scale: float | None = None, window: int | None = None
    ) -> Node:
        """Causal, grouped-query attention over the cache and the new rows."""
        if q.width % k.width:
            raise Error("num_attention_heads in config.json must be a multiple of num_key_value_heads")
        return Attend([scaled(q, scale or head_size**-0.5), k, v], q.width, head_size, window)

    def attend_context(self, qkv: list[Node], context: list[Node], head_size: int, window: int | None) -> Node:
        """A drafter's attention, over its block and the keys and values of its context."""
        plain, outputs = self.attend(qkv[0], qkv[1], qkv[2], head_size), [Output([x], x.width) for x in context]
        return AttendContext(plain.inputs, plain.width, head_size, window, list(outputs))

    def capped(self, x: Node, cap: float | None) -> Node:
        return self.scale(self.activate(self.scale(x, 1 / cap), "tanh"), cap) if cap else x

    def head(self, x: Node, name: str, tied: bool) -> Node:
        table = self.table
        assert table
        if tied and self._files.tie(f"{name}.weight", table.name):
            self.head_matrix = table
        else:
            self.head_matrix = self.matrix(name, table.shape)
        vocabulary = table.shape[0]
        return Linear([x], vocabulary, self.head_matrix, self._files.bias(name, vocabulary, stored=False))

    def finish(self, hidden: Node, logits: Node, max_context: int) -> Network:
        """`hidden` is the last layer's output, before the final norm."""
        self.require_all_read()
        if self._files.skipped:
            warn(f"only the text model is exported; {len(self._files.skipped)} tensors for images or sound are skipped")
        return Network(hidden, logits, max_context)

    def require_all_read(self) -> None:
        self._files.require_all_claimed()
