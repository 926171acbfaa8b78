"""The words that a family's file is written in. Names are the checkpoint's own, without `.weight`."""

import fnmatch
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from everlite import Error
from everlite.common.arrays import Array
from everlite.format.embedding import Positions
from everlite.format.layout import Rotary
from everlite_export import _ops as ops
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._notices import warn
from everlite_export._ops import Node
from everlite_export._ops.activation import FUNCTIONS
from everlite_export._ops.network import POSITIONS, TOKENS, EncoderNetwork, TextNetwork

_MOST_TABLE_VALUES = 1 << 30  # in one tensor, since LiteRT finds a row with 32-bit arithmetic


class Builder:
    """Checks each tensor that a family names, and makes the graph's nodes. It reads no matrix."""

    def __init__(self, open_files: Callable[[], TensorFiles]) -> None:
        self._open_files = open_files
        self._embedding: Matrix | None = None
        self._head: Matrix | None = None
        self._boundaries: list[Node] = []
        self._position_limits: list[int] = []  # the lengths of the tables of learnt positions

    @functools.cached_property
    def _files(self) -> TensorFiles:
        """Opened at first use, so that a config is refused before its weights are downloaded."""
        return self._open_files()

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a tensor, by its whole name."""
        return name in self._files

    def rows(self, name: str) -> int:
        """The length of a tensor's first axis, by its whole name."""
        return next(iter(self._files.shape(name)), 0)

    def tensor(self, name: str, *shape: int, integers: bool = False) -> Array:
        """Reads a small tensor as float32, by its whole name."""
        self._files.claim(name, shape, integers)
        return self._files.read(name)

    def leave_out(self, pattern: str) -> None:
        """Lets the tensors that match a shell pattern go unused."""
        self._files.unclaimed -= set(fnmatch.filter(self._files.unclaimed, pattern))

    def matrix(self, name: str, *shape: int) -> Matrix:
        """A large tensor, by its whole name, to be read later. Its axes after the first become the columns."""
        return Matrix.claimed(self._files, name, shape)

    def _matrix(self, name: str, *shape: int) -> Matrix:
        return Matrix.claimed(self._files, f"{name}.weight", shape)

    def embed(self, name: str, vocab_size: int, hidden_size: int) -> Node:
        """The embedding of each token."""
        self._embedding = self._matrix(name, self._files.rows(f"{name}.weight", vocab_size), hidden_size)
        x = ops.Embed.of(TOKENS, self._embedding)
        self._boundaries = [x]
        return x

    def embed_positions(self, name: str, max_position: int, hidden_size: int) -> Node:
        """The learnt embedding of each position. Such a model cannot evict, so it stops when its context is full."""
        self._position_limits.append(max_position)
        return ops.Embed.of(POSITIONS, self._matrix(name, max_position, hidden_size))

    def look_up(self, name: str, rows: int, width: int) -> Node:
        """Each token's row of a further table, which stays on disk. Tokens past its end get its first row."""
        if self._embedding is None:
            raise Error("a family must call embed before look_up")
        table = self._matrix(name, self._files.rows(f"{name}.weight", rows), width).extended(self._embedding.shape[0])
        step = math.ceil(width / math.ceil(math.prod(table.shape) / _MOST_TABLE_VALUES))
        parts = [table.some_columns(start, min(start + step, width)) for start in range(0, width, step)]
        return ops.Join.of([ops.Embed.of(TOKENS, part) for part in parts])

    def normalise(self, x: Node, eps: float, size: int | None = None) -> Node:
        """An RMS norm with no gain, over the whole row or over each head of `size`."""
        size = size or x.width
        if x.width % size:
            raise Error(f"cannot normalise heads of {size} in a value of width {x.width}; check config.json")
        return ops.RMSNorm([x], x.width, size, eps)

    def rms_norm(self, x: Node, name: str, eps: float, size: int | None = None, offset: float = 0) -> Node:
        """With the gain `offset + weight`, over the whole row or over each head of `size`."""
        gain = offset + self.tensor(f"{name}.weight", size or x.width)
        return ops.scaled(self.normalise(x, eps, size), gain)

    def layer_norm(self, x: Node, name: str, eps: float, bias: bool = True) -> Node:
        x = ops.LayerNorm([x], x.width, x.width, eps)
        x = ops.scaled(x, self.tensor(f"{name}.weight", x.width))
        if not bias:
            return x
        return ops.Shift([x], x.width, self.tensor(f"{name}.bias", x.width))

    def linear(self, x: Node, name: str, width: int, bias: bool = False, *, transposed: bool = False) -> Node:
        """The weight is [width, x.width], or if `transposed` the other way round."""
        return self.fused_linear(x, name, [width], bias, transposed=transposed)[0]

    def fused_linear(
        self,
        x: Node,
        name: str,
        widths: Sequence[int],
        bias: bool = False,
        *,
        transposed: bool = False,
        heads: int = 1,
    ) -> list[Node]:
        """The parts of one matrix that holds several projections, one after the other, or so for each of `heads`."""
        total = sum(widths)
        biases = self._files.bias(name, total, bias)
        if transposed:
            self._files.claim(f"{name}.weight", (x.width, total))
            read_rows = Matrix.stored_transposed
        else:
            self._files.claim(f"{name}.weight", (total, x.width))
            read_rows = Matrix.stored
        parts: list[Node] = []
        by_head = np.arange(total).reshape(heads, -1)
        for own in np.split(by_head, np.cumsum(widths[:-1], dtype=int) // heads, axis=1):
            rows = own.ravel()
            matrix = read_rows(self._files, f"{name}.weight", range(rows[0], rows[-1] + 1))
            if heads > 1:
                matrix = matrix.some_rows(rows - rows[0])
            parts.append(ops.Linear([x], len(rows), matrix, None if biases is None else biases[rows]))
        return parts

    def exact(self, x: Node) -> Node:
        """Keeps a small projection or table in float32, where its errors would build up or be magnified."""
        if isinstance(x, ops.Embed | ops.Linear):
            x.exact = True
        return x

    def split(self, x: Node, widths: Sequence[int]) -> list[Node]:
        if sum(widths) != x.width:
            raise Error(f"cannot split a value of width {x.width} into {sum(widths)} channels")
        stops = itertools.accumulate(widths)
        return [ops.Slice.of(x, stop - width, stop) for width, stop in zip(widths, stops, strict=True)]

    def scale(self, x: Node, factor: float | Array) -> Node:
        """An array is repeated to fill the row."""
        return ops.scaled(x, factor)

    def shift(self, x: Node, offset: float | Array) -> Node:
        """Likewise."""
        return ops.Shift([x], x.width, np.resize(np.asarray(offset, np.float32), x.width))

    def mean(self, x: Node) -> Node:
        """One channel."""
        return ops.Mean([x], 1)

    def root(self, x: Node, least: float = 0, inverse: bool = False) -> Node:
        """The square root of max(x, least), or one over it."""
        return ops.Root([x], x.width, least, inverse)

    def scale_by_position(self, x: Node, beta: float, period: int) -> Node:
        """Multiplies by 1 + beta * ln(1 + floor(position / period)). For models that have layers with no window."""
        return ops.PositionScale([x], x.width, beta, period)

    def activate(self, x: Node, kind: ops.ActivationKind) -> Node:
        if kind not in FUNCTIONS:
            raise Error(f"an activation cannot be {kind!r:.40}; supported: {', '.join(FUNCTIONS)}")
        return ops.Activation([x], x.width, kind)

    def softcap(self, x: Node, cap: float | None) -> Node:
        """cap * tanh(x / cap), or x if there is no cap."""
        if not cap:
            return x
        return self.scale(self.activate(self.scale(x, 1 / cap), "tanh"), cap)

    def rope(self, x: Node, rotary: Rotary, head_dim: int) -> Node:
        if x.width % head_dim or 2 * len(rotary.frequencies) > head_dim:
            raise Error(f"cannot rotate {2 * len(rotary.frequencies)} channels of heads of {head_dim} in {x.width}")
        return ops.Rope([x], x.width, rotary, head_dim)

    def attend(
        self, q: Node, k: Node, v: Node, head_dim: int, scale: float | None = None, window: int | None = None
    ) -> Node:
        """Causal, grouped-query attention over the KV cache and the new rows.

        Layers that are given the very same `k` and `v`, with the same window, share one cache.
        """
        if q.width % k.width:
            raise Error("num_attention_heads in config.json must be a multiple of num_key_value_heads")
        if k.width != v.width or k.width % head_dim:
            raise Error(f"keys of width {k.width} and values of {v.width} are not equally many heads of {head_dim}")
        queries = ops.scaled(q, scale or head_dim**-0.5)
        return ops.Attend([queries, k, v], q.width, head_dim, window)

    def attend_all(
        self, q: Node, k: Node, v: Node, head_dim: int, scale: float | None = None, window: int | None = None
    ) -> Node:
        """An encoder's attention, in both directions and with no cache. A row sees those nearer than `window`."""
        causal = self.attend(q, k, v, head_dim, scale, window)
        return ops.AttendAll(causal.inputs, causal.width, head_dim, window)

    def convolve(self, x: Node, name: str, taps: int, bias: bool = False) -> Node:
        """A causal depthwise convolution over each row and the `taps - 1` before it. The weight is [width, 1, taps]."""
        kernel = self.tensor(f"{name}.weight", x.width, 1, taps)[:, 0]
        offsets = self._files.bias(name, x.width, bias)
        if offsets is None:
            offsets = np.zeros(x.width, np.float32)
        return ops.CausalConvolution([x], x.width, kernel, offsets)

    def scan(self, q: Node, k: Node, v: Node, g: Node, key_size: int, beta: Node | None = None) -> Node:
        """Linear attention. Each head keeps a matrix S, and each token makes it exp(g) S + k d'. The result is S'q.

        With `beta` it is the gated delta rule, in which d = beta (v - exp(g) S'k). Without, it is Mamba-2, and d = v.
        `g` is at most 0. It and `beta` have a channel for each head. Consecutive heads share a head of `q` and `k`.
        """
        key_heads, rest = divmod(k.width, key_size)
        if rest or q.width != k.width or g.width % key_heads or v.width % g.width or (beta or g).width != g.width:
            raise Error(f"keys of width {k.width} and values of {v.width} do not make a scan of {g.width} heads")
        return ops.Scan([q, k, v, g, *filter(None, [beta])], v.width, key_size)

    def end_layer(self, x: Node) -> None:
        """Declares `x` to be a layer's output. A drafter reads these, and int4 spares the last layers."""
        self._boundaries.append(x)

    def head(self, x: Node, name: str, tied: bool) -> Node:
        """The logits. If `tied`, the checkpoint need not have the tensor."""
        embedding = self._embedding
        if embedding is None:
            raise Error("a family must call embed before head")
        vocab_size, hidden_size = embedding.shape
        if x.width != hidden_size:
            raise Error(f"the head reads a width of {x.width}, and the embedding has {hidden_size}")
        if tied and self._files.tie(f"{name}.weight", embedding.name):
            self._head = embedding
        else:
            self._head = self._matrix(name, vocab_size, hidden_size)
        return ops.Linear([x], vocab_size, self._head, self._files.bias(name, vocab_size, stored=False))

    def finish(self, logits: Node, max_position: int) -> TextNetwork:
        """Refuses a checkpoint that has tensors left over."""
        if self._embedding is None or self._head is None:
            raise Error("a family must call embed and head before finish")
        if len(self._boundaries) < 2:
            raise Error("a family must call end_layer with the output of each layer")
        if any(isinstance(node, ops.Stateful) for node in ops.ordered(logits, known=self._boundaries[-1:])):
            raise Error("the logits must follow from the last layer's output alone; call end_layer after each layer")
        if any(isinstance(node, ops.AttendAll) for node in ops.ordered(logits)):
            raise Error("a model that generates cannot see later tokens; use attend, and not attend_all")
        self._files.require_all_claimed()
        if self._files.skipped:
            warn(f"only the text model is exported; {len(self._files.skipped)} tensors of other parts are skipped")
        return TextNetwork(
            boundaries=self._boundaries,
            logits=logits,
            max_position=min([max_position, *self._position_limits]),
            embedding=self._embedding,
            head=self._head,
        )

    def finish_encoder(self, states: Node, max_position: int, padding_token: int | None = None) -> EncoderNetwork:
        """The same, for an embedding model. With `padding_token`, learnt positions are counted as in RoBERTa."""
        assert self._embedding
        self._files.require_all_claimed()
        positions = None
        if self._position_limits:
            positions = Positions(min(self._position_limits), padding_token)
            max_position = min(max_position, positions.rows - positions.first)
        return EncoderNetwork(
            boundaries=self._boundaries,
            states=ops.Output.of(states),
            vocabulary=self._embedding.shape[0],
            max_position=max_position,
            positions=positions,
        )
