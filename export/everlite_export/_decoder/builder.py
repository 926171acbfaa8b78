"""The words that a family's file is written in. Names are the checkpoint's own, without `.weight`."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from everlite import Error
from everlite._store.manifest import Rotary
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._decoder.nodes import Activation, Attend, Embed, Linear, Network, Node, Norm, Rope, scaled
from everlite_export._tflite.graph import Array
from everlite_export._weights.matrix import Matrix


class Decoder:
    def __init__(self, open_files: Callable[[], TensorFiles]) -> None:
        self._open_files = open_files
        self._table: Matrix | None = None

    @functools.cached_property
    def _files(self) -> TensorFiles:
        """Opened at first use, so that a config is refused before its weights are downloaded."""
        return self._open_files()

    def _vector(self, name: str, size: int) -> Array:
        self._files.claim(name, (size,))
        return self._files.read(name)

    def _matrix(self, name: str, shape: tuple[int, int], rows: range | None = None) -> Matrix:
        self._files.claim(f"{name}.weight", shape)
        return Matrix.stored(self._files, f"{name}.weight", rows or range(shape[0]))

    def embed(self, name: str, vocabulary: int, width: int) -> Node:
        self._table = self._matrix(name, (vocabulary, width))
        return Embed([], width, self._table)

    def norm(self, x: Node, name: str, epsilon: float, size: int | None = None, offset: float = 0) -> Node:
        """RMSNorm with gain `offset + weight`, over the whole row or over each head of `size`."""
        size = size or x.width
        return scaled(Norm([x], x.width, size, epsilon), offset + self._vector(f"{name}.weight", size))

    def linear(self, x: Node, name: str, width: int, bias: bool = False) -> Node:
        return self.fused_linear(x, name, [width], bias)[0]

    def fused_linear(self, x: Node, name: str, widths: Sequence[int], bias: bool = False) -> list[Node]:
        """The parts of one matrix that holds several projections, one above the other."""
        total, starts = sum(widths), np.cumsum([0, *widths]).tolist()
        biases = self._vector(f"{name}.bias", total) if bias else None
        return [
            Linear([x], len(rows), self._matrix(name, (total, x.width), rows), None if biases is None else biases[rows])
            for rows in map(range, starts, starts[1:])
        ]

    def scale(self, x: Node, factor: float) -> Node:
        return scaled(x, factor)

    def activate(self, x: Node, kind: Literal["silu", "gelu_tanh", "tanh"]) -> Node:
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

    def head(self, x: Node, name: str, tied: bool) -> Node:
        """As in transformers, a stored head that differs from the embedding wins over `tied`."""
        table = self._table
        assert table
        if tied and self._files.adapted(table.name) and f"{name}.weight" not in self._files:
            raise Error(
                f"the adapter changes {table.name}, which this model ties to its head; merge it with PEFT first"
            )
        if not tied or f"{name}.weight" in self._files:
            own = self._matrix(name, table.shape)
            if not tied or not all(map(np.array_equal, own.bands(), table.bands())):
                table = own
        return Linear([x], table.shape[0], table)

    def finish(self, hidden: Node, logits: Node, max_context: int) -> Network:
        """`hidden` is the last layer's output, before the final norm."""
        if unused := sorted(name for name in self._files.unclaimed if not name.endswith("rotary_emb.inv_freq")):
            raise Error(f"the checkpoint has the tensor {unused[0]}, for which its config.json has no place")
        return Network(hidden, logits, max_context)
