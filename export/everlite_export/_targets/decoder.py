"""The stateful operations of a text model, as far as its targets agree on them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from everlite import Error
from everlite.format.layout import CacheLayout, Layer, Rotary, Signature
from everlite_export import _ops as ops
from everlite_export._targets.lowering import State
from everlite_export._tflite.graph import FREE_AXIS, Graph, Tensor


def _rotated_since_projection(node: ops.Node) -> bool:
    if isinstance(node, ops.Linear):
        return False
    return any(isinstance(source, ops.Rope) or _rotated_since_projection(source) for source in node.inputs)


def _require_movable_keys(nodes: Sequence[ops.Node], attends: Sequence[ops.Attend], rotaries: list[Rotary]) -> None:
    """Eviction turns the attention sinks further, which is right only if nothing has changed them since `rope`."""
    changed = any(_rotated_since_projection(node.inputs[1]) for node in attends)
    unmatched = any(isinstance(node, ops.Rope) and node.rotary not in rotaries for node in nodes)
    if changed or unmatched:
        raise Error("rope must be the last thing done to an attention's keys, with the settings of its queries")


def cache_layout(nodes: Sequence[ops.Node], dtype: Literal["float32", "int8"]) -> CacheLayout:
    """The KV cache of the attention among `nodes`."""
    attends = [node for node in nodes if isinstance(node, ops.Attend)]
    shapes = {(node.kv_heads, node.head_dim) for node in attends}
    if len(shapes) != 1:
        raise Error("every attention layer must have the same number and size of key-value heads")
    rotaries: list[Rotary] = []
    layers = []
    for node in attends:
        keys = node.inputs[1]
        index = None
        if isinstance(keys, ops.Rope):
            if keys.rotary not in rotaries:
                rotaries.append(keys.rotary)
            index = rotaries.index(keys.rotary)
        layers.append(Layer(index, node.window))
    _require_movable_keys(nodes, attends, rotaries)
    kv_heads, head_dim = shapes.pop()
    return CacheLayout(dtype, kv_heads, head_dim, layers, rotaries)


class DecoderState(State, ABC):
    """One KV cache in one signature. A target says where ids, angles and masks come from, and where the cache is.

    A reshape can leave only one axis free, so a signature has either one session or a fixed number of rows.
    """

    def __init__(self, graph: Graph, layout: CacheLayout, signature: Signature) -> None:
        self.graph = graph
        self.layout = layout
        self.signature = signature
        self.sessions = signature.sessions or FREE_AXIS
        self.rows = signature.rows or FREE_AXIS
        self._layer_indices = iter(range(len(layout.layers)))
        # Built at first use, so that the embedding look-up is the first operator. Any before it would make LiteRT
        # split the graph, and expand the whole cache to float32 ahead of the first layer.
        self.ids = functools.cache(self.new_ids)
        self.angles = functools.cache(self.new_angles)
        self.mask = functools.cache(self.new_mask)
        self.stacked_mask = functools.cache(self._new_stacked_mask)
        self._rope_factors = functools.cache(self._new_rope_factors)
        self._position_scale = functools.cache(self._new_position_scale)

    @abstractmethod
    def new_ids(self, name: str) -> Tensor:
        """Tokens or positions: int32 [sessions * rows]."""

    @abstractmethod
    def new_angles(self, rotary_index: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [sessions * rows, frequencies]."""

    @abstractmethod
    def new_mask(self, window: int | None) -> Tensor:
        """[sessions, 1, rows, slots + rows]."""

    @abstractmethod
    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Over the layer's cache and the new rows. All four are [sessions * rows, width]."""

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        inputs = [values[source] for source in node.inputs]
        match node:
            case ops.Input():
                return self.ids(node.name)
            case ops.Rope():
                return self._rope(node, *inputs)
            case ops.PositionScale():
                return inputs[0] * self._position_scale(node.beta, node.period)
            case ops.Delay():
                return self._delay(node, *inputs)
            case ops.Attend():
                return self.lower_attend(next(self._layer_indices), node, values)
        return super().lower(node, values)

    def lower_attend(self, layer_index: int, node: ops.Attend, values: Mapping[ops.Node, Tensor]) -> Tensor:
        return self.attend(layer_index, *(values[source] for source in node.inputs))

    def cache_positions(self) -> Tensor:
        """[sessions * rows, 1]. A row's position in the cache is the number of other tokens that its mask shows."""
        g = self.graph
        return g.reduce("SUM", g.unary("RELU", self.mask(None) + 1)).reshape(-1, 1) - 1

    def group_size(self, q: Tensor) -> int:
        """How many query heads share a key-value head."""
        return q.shape[1] // (self.layout.heads * self.layout.head_size)

    def by_head(self, x: Tensor) -> Tensor:
        """[sessions * rows, width] -> [sessions, heads, rows, head_dim]."""
        head_dim = self.layout.head_size
        heads = x.shape[1] // head_dim
        if self.signature.rows == 1:
            return x.reshape(-1, heads, 1, head_dim)
        if self.signature.rows:
            return x.reshape(-1, self.rows, heads, head_dim).transpose(0, 2, 1, 3)
        return x.reshape(1, -1, heads, head_dim).transpose(0, 2, 1, 3)

    def _new_stacked_mask(self, window: int | None, group: int) -> Tensor:
        """For the queries of a group of heads, one after the other."""
        if self.rows == 1:
            return self.mask(window)
        return self.graph.concat([self.mask(window)] * group, 2)

    def _new_position_scale(self, beta: float, period: int) -> Tensor:
        """[sessions * rows, 1]."""
        g = self.graph
        periods = g.unary("FLOOR", (self.cache_positions() + 0.5) * (1 / period))
        return g.unary("LOG", periods + 1) * beta + 1

    def _new_rope_factors(self, rotary_index: int, heads: int) -> list[Tensor]:
        """What multiplies each channel itself, the one half a rotation later, and the one half a rotation earlier."""
        g = self.graph
        cos, sin = self.angles(rotary_index)
        zero = sin - sin
        factors = [[cos, cos], [g.unary("NEG", sin), zero], [zero, sin]]
        unrotated = self.layout.head_size - 2 * sin.shape[1]  # channels
        if unrotated:
            column = g.slice(zero, 1, 0, 1)
            for parts, constant in zip(factors, (1, 0, 0), strict=True):
                parts.append(column + np.full(unrotated, constant))
        return [g.concat([g.concat(parts, 1)] * heads, 1) for parts in factors]

    def _rope(self, node: ops.Rope, x: Tensor) -> Tensor:
        """Shifts whole rows rather than splitting heads: XNNPACK would wake its threads for each strided operator."""
        g = self.graph
        half = len(node.rotary.frequencies)
        own, later, earlier = self._rope_factors(self.layout.rotaries.index(node.rotary), node.width // node.head_dim)
        edge = g.slice(x, 1, 0, half)
        padded = g.concat([edge, x, edge], 1)  # the padding is multiplied by zero
        return x * own + g.slice(padded, 1, 2 * half) * later + g.slice(padded, 1, 0, node.width) * earlier

    def _delay(self, node: ops.Delay, x: Tensor) -> Tensor:
        g = self.graph
        blocks = x.reshape(-1, self.rows * node.width)
        gap = node.rows * node.width
        edge = g.slice(blocks, 1, 0, gap)
        zeros = edge - edge
        return g.concat([zeros, g.slice(blocks, 1, 0, blocks.shape[1] - gap)], 1).reshape(-1, node.width)
