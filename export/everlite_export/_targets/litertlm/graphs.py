"""Lowers a network in LiteRT-LM's contract: static shapes, angles computed in the graph, and caches written by it.

Attention reads the cache as it was, and the new rows beside it. All the writes then come last, and XNNPACK, which has
no such operator, gets the whole network in one piece.
"""

import functools
import itertools

import numpy as np

from everlite.format.layout import CacheLayout, Form, Signature
from everlite.format.rotary import Angles
from everlite_export import _ops as ops
from everlite_export._ops.network import POSITIONS, TextNetwork
from everlite_export._targets.attention import Rows, attention
from everlite_export._targets.decoder import DecoderState
from everlite_export._targets.lowering import Lowering, State, Weights
from everlite_export._tflite.graph import Graph, Tensor

PREFILLS = (16, 128)  # rows
_STEEP = 1e9  # turns a distance of half a slot into a score that hides


class StaticState(DecoderState):
    """A cache of `length` slots, which the graph writes."""

    def __init__(self, graph: Graph, layout: CacheLayout, rows: int, length: int) -> None:
        super().__init__(graph, layout, Signature(1, rows))
        self.length = length
        self.positions = graph.input("input_pos", (rows,), "int32")
        self.given_mask = graph.input("mask", (1, 1, rows, length))
        self._float_positions = graph.cast(self.positions, "float32")
        self._writes: dict[int, list[Rows]] = {}  # by layer: each cache and its new rows

    def new_ids(self, name: str) -> Tensor:
        if name == POSITIONS:
            return self.positions
        return self.graph.input(name, (1, self.rows), "int32").reshape(self.rows)

    def new_angles(self, rotary_index: int) -> tuple[Tensor, Tensor]:
        angles = Angles(self.layout.rotaries[rotary_index], self.length)
        radians = self._float_positions.reshape(self.rows, 1) * angles.frequencies
        cos = self.graph.unary("COS", radians) * angles.factor
        sin = self.graph.unary("SIN", radians) * angles.factor
        return cos, sin

    def new_mask(self, form: Form) -> Tensor:
        window = form.window
        g = self.graph
        rows = np.arange(self.rows)
        # Of rank 4 throughout: the GPU broadcasts lower ranks along other axes than the CPU does.
        first_position = g.slice(self._float_positions, 0, 0, 1).reshape(1, 1, 1, 1)
        ahead = first_position - np.arange(self.length).reshape(1, 1, 1, -1)  # of each slot
        cached = self.given_mask - g.unary("RELU", (ahead - 0.5) * -_STEEP)
        if window:
            cached -= g.unary("RELU", (ahead + (rows.reshape(1, 1, -1, 1) + 0.5 - window)) * _STEEP)
        distances = rows[:, None] - rows
        visible = (distances >= 0) & (distances < (window or self.rows))
        own = np.where(visible, 0, -_STEEP).astype(np.float32)
        return g.concat([cached, first_position * 0 + own[None, None]], 3)  # the GPU can lose a constant part

    def _with_cache(self, layer_index: int, k: Tensor, v: Tensor) -> list[Rows]:
        _, kv_heads, head_dim = self.forms[layer_index]
        key_cache = self.graph.input(f"kv_cache_k_{layer_index}", (1, kv_heads, self.length, head_dim))
        value_cache = self.graph.input(f"kv_cache_v_{layer_index}", (1, kv_heads, head_dim, self.length))
        keys = Rows([key_cache, self.by_head(k, head_dim)])
        return [keys, Rows([value_cache, self.by_head(v, head_dim).transpose(0, 1, 3, 2)], transposed=True)]

    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        form = self.forms[layer_index]
        _, kv_heads, head_dim = form
        group = self.group_size(q, form)
        if layer_index not in self._writes:
            self._writes[layer_index] = self._with_cache(layer_index, k, v)
        keys, values = self._writes[layer_index]
        queries = self.by_head(q, head_dim).reshape(1, kv_heads, group * self.rows, head_dim)
        mask = self.stacked_mask(form, group)
        result = attention(queries, keys, values, lambda: mask, merge=group * self.rows > head_dim)
        return result.reshape(1, kv_heads * group, self.rows, head_dim).transpose(0, 2, 1, 3).reshape(-1, q.shape[1])

    def finish(self) -> None:
        g = self.graph
        corner = functools.cache(lambda axis: g.slice(self.positions, 0, 0, 1) * (np.arange(4) == axis))
        for rows in itertools.chain(*self._writes.values()):
            cache, new = rows.parts
            g.output(cache.name, g.apply("DYNAMIC_UPDATE_SLICE", [cache, new, corner(rows.token_axis)], cache.shape))


class _Lowering(Lowering):
    def _lower(self, node: ops.Node, state: State) -> Tensor:
        """LiteRT-LM's GPU backend aborts on a look-up in a float32 table."""
        if isinstance(node, ops.Embed) and self._weights.of(node.matrix).dtype == "float32":
            return self.graph.gather(self.values[node.inputs[0]], self._weights.of(node.matrix))
        return super()._lower(node, state)


def lower(network: TextNetwork, weights: Weights, layout: CacheLayout, length: int) -> list[Graph]:
    signatures = {f"prefill_{rows}": rows for rows in PREFILLS if rows <= length}
    signatures["decode"] = 1
    graphs = []
    for name, rows in signatures.items():
        lowering = _Lowering(name, network, weights)
        state = StaticState(lowering.graph, layout, rows, length)
        logits = lowering.run(network.logits, state)
        if name == "decode":  # a prefill has no logits, so its last layer is pruned down to its keys and values
            lowering.graph.output("logits", logits.reshape(1, 1, network.logits.width))
        state.finish()
        graphs.append(lowering.graph)
    return graphs
