"""The stateful operations of a text model, as far as its targets agree on them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from everlite import Error
from everlite.format.layout import CacheLayout, Form, Layer, Rotary, Signature
from everlite_export import _ops as ops
from everlite_export._targets.lowering import State
from everlite_export._targets.rows import StepRows
from everlite_export._tflite.graph import Graph, Tensor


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


def _cache_of(node: ops.Attend) -> object:
    """Attention layers that are given the same keys and values share a layer of the cache."""
    return *node.inputs[1:], node.window


def cache_owners(nodes: Sequence[ops.Node]) -> list[ops.Attend]:
    """The first attention to use each layer of the cache."""
    owners: dict[object, ops.Attend] = {}
    for node in nodes:
        if isinstance(node, ops.Attend):
            owners.setdefault(_cache_of(node), node)
    return list(owners.values())


def cache_layout(nodes: Sequence[ops.Node], dtype: Literal["float32", "int8"]) -> CacheLayout:
    """The KV cache of the attention among `nodes`."""
    attends = cache_owners(nodes)
    if not attends:
        raise Error("a model must have at least one layer of attention")
    usual_heads = attends[0].kv_heads, attends[0].head_dim
    rotaries: list[Rotary] = []
    layers = []
    for node in attends:
        keys = node.inputs[1]
        index = None
        if isinstance(keys, ops.Rope):
            if keys.rotary not in rotaries:
                rotaries.append(keys.rotary)
            index = rotaries.index(keys.rotary)
        if (node.kv_heads, node.head_dim) == usual_heads:
            layers.append(Layer(index, node.window))
        else:
            layers.append(Layer(index, node.window, node.kv_heads, node.head_dim))
    _require_movable_keys(nodes, attends, rotaries)
    return CacheLayout(dtype, *usual_heads, layers, rotaries)


def position_scale(positions: Tensor, beta: float, period: int) -> Tensor:
    g = positions.graph
    periods = g.unary("FLOOR", (positions + 0.5) * (1 / period))
    return g.unary("LOG", periods + 1) * beta + 1


class DecoderState(State, StepRows, ABC):
    """One KV cache in one signature. A target says where ids, angles and masks come from, and where the cache is."""

    def __init__(self, graph: Graph, layout: CacheLayout, signature: Signature) -> None:
        super().__init__(graph, signature)
        self.layout = layout
        self.forms = layout.forms
        self._layer_indices: dict[object, int] = {}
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
    def new_mask(self, form: Form) -> Tensor:
        """[sessions, 1, rows, slots + rows]."""

    @abstractmethod
    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Over the layer's cache and the new rows. All four are [sessions * rows, width].

        It is called again with the same k and v for each attention that shares the layer.
        """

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
                layer_index = self._layer_indices.setdefault(_cache_of(node), len(self._layer_indices))
                return self.lower_attend(layer_index, node, values)
        return super().lower(node, values)

    def lower_attend(self, layer_index: int, node: ops.Attend, values: Mapping[ops.Node, Tensor]) -> Tensor:
        return self.attend(layer_index, *(values[source] for source in node.inputs))

    def cache_positions(self) -> Tensor:
        """[sessions * rows, 1]. A row's position in the cache is the number of other tokens that its mask shows."""
        g = self.graph
        form = next((form for form in self.forms if not form.window), None)
        if not form:
            raise Error("scale_by_position needs a layer of attention with no window")
        return g.reduce("SUM", g.unary("RELU", self.mask(form) + 1)).reshape(-1, 1) - 1

    def group_size(self, q: Tensor, form: Form) -> int:
        """How many query heads share a key-value head."""
        return q.shape[1] // (form.heads * form.head_size)

    def _new_stacked_mask(self, form: Form, group: int) -> Tensor:
        """For the queries of a group of heads, one after the other."""
        if self.rows == 1:
            return self.mask(form)
        return self.graph.concat([self.mask(form)] * group, 2)

    def _new_position_scale(self, beta: float, period: int) -> Tensor:
        """[sessions * rows, 1]."""
        return position_scale(self.cache_positions(), beta, period)

    def _new_rope_factors(self, rotary_index: int, heads: int, head_dim: int) -> list[Tensor]:
        """What multiplies each channel itself, the one half a rotation later, and the one half a rotation earlier."""
        g = self.graph
        cos, sin = self.angles(rotary_index)
        zero = sin * 0
        factors = [[cos, cos], [g.unary("NEG", sin), zero], [zero, sin]]
        unrotated = head_dim - 2 * sin.shape[1]  # channels
        if unrotated:
            column = g.slice(zero, 1, 0, 1)
            for parts, constant in zip(factors, (1, 0, 0), strict=True):
                parts.append(column + np.full(unrotated, constant))
        return [g.concat([g.concat(parts, 1)] * heads, 1) for parts in factors]

    def _rope(self, node: ops.Rope, x: Tensor) -> Tensor:
        """Shifts whole rows rather than splitting heads: XNNPACK would wake its threads for each strided operator."""
        g = self.graph
        half = len(node.rotary.frequencies)
        rotary_index = self.layout.rotaries.index(node.rotary)
        own, later, earlier = self._rope_factors(rotary_index, node.width // node.head_dim, node.head_dim)
        edge = g.slice(x, 1, 0, half)
        padded = g.concat([edge, x, edge], 1)  # the padding is multiplied by zero
        return x * own + g.slice(padded, 1, 2 * half) * later + g.slice(padded, 1, 0, node.width) * earlier

    def _delay(self, node: ops.Delay, x: Tensor) -> Tensor:
        g = self.graph
        blocks = x.reshape(-1, self.rows * node.width)
        gap = node.rows * node.width
        edge = g.slice(blocks, 1, 0, gap)
        zeros = edge * 0
        return g.concat([zeros, g.slice(blocks, 1, 0, blocks.shape[1] - gap)], 1).reshape(-1, node.width)
