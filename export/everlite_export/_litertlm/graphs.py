"""Lowers a network in LiteRT-LM's contract: static shapes, angles computed in the graph, and caches written by it.

Attention reads the cache as it was, and the new rows beside it. All the writes then come last, and XNNPACK, which has
no such operator, gets the whole network in one piece.
"""

import functools

import numpy as np

from everlite.format.layout import CacheLayout, Signature
from everlite.format.rotary import Angles
from everlite_export._decoder import nodes as n
from everlite_export._decoder.attention import StepInputs
from everlite_export._decoder.lower import Lowering, Storage, shared_weights
from everlite_export._tflite.graph import Graph, Tensor

PREFILLS = (16, 128)
_STEEP = 1e9  # turns a distance of half a slot into a score that hides


class _StaticInputs(StepInputs):
    def __init__(self, g: Graph, layout: CacheLayout, rows: int, length: int) -> None:
        super().__init__(g, layout, Signature(1, rows))
        self._length, self._positions = length, g.input("input_pos", (rows,), "int32")
        self._given_mask = g.input("mask", (1, 1, rows, length))
        self._floats = g.apply("CAST", [self._positions], (rows,), dtype="float32")
        self._caches: list[tuple[Tensor, Tensor, int]] = []  # each with its new rows and its token axis

    def tokens(self) -> Tensor:
        return self.g.input("tokens", (1, self.rows), "int32").reshape(self.rows)

    def _new_angles(self, index: int) -> tuple[Tensor, Tensor]:
        angles = Angles(self.layout.rotaries[index], self._length)
        turns = self._floats.reshape(self.rows, 1) * angles.frequencies
        return self.g.unary("COS", turns) * angles.factor, self.g.unary("SIN", turns) * angles.factor

    def _new_mask(self, window: int | None) -> Tensor:
        """[1, 1, rows, slots + rows]."""
        g, slots, rows = self.g, np.arange(self._length), np.arange(self.rows)
        ahead = (g.slice(self._floats, 0, 0, 1) - slots).reshape(
            1, self._length
        )  # the first row's distance from each slot
        mask = self._given_mask - g.unary("RELU", (ahead - 0.5) * -_STEEP)
        if window:
            mask -= g.unary("RELU", (ahead + (rows[:, None] + 0.5 - window)) * _STEEP)
        back = rows[:, None] - rows
        own = np.where((back >= 0) & (back < (window or self.rows)), 0, -_STEEP).astype(np.float32)
        return g.concat([mask, g.constant(own[None, None])], 3)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        g, heads, size, rows, length = self.g, self.layout.heads, self.layout.head_size, self.rows, self._length
        index, layer = next(self._layers)
        width, group = q.shape[1], q.shape[1] // (heads * size)
        keys, values = (
            g.input(f"kv_cache_k_{index}", (1, heads, length, size)),
            g.input(f"kv_cache_v_{index}", (1, heads, size, length)),
        )
        k, v = self._by_head(k, heads), self._by_head(v, heads).transpose(0, 1, 3, 2)
        self._caches += [(keys, k, 2), (values, v, 3)]
        q = self._by_head(q, heads * group).reshape(1, heads, group * rows, size)
        mask = self._stacked_mask(layer.window, group)
        if group * rows > size:  # joining is a copy, so it falls on the smaller: here the cache, and else the scores
            weights = g.softmax(g.matmul(q, g.concat([keys, k], 2), transpose_y=True) + mask)
            result = g.matmul(weights, g.concat([values, v], 3), transpose_y=True)
        else:
            weights = g.softmax(g.concat([g.matmul(q, side, transpose_y=True) for side in (keys, k)], 3) + mask)
            old, new = g.slice(weights, 3, 0, length), g.slice(weights, 3, length)
            result = g.matmul(old, values, transpose_y=True) + g.matmul(new, v, transpose_y=True)
        return result.reshape(1, heads * group, rows, size).transpose(0, 2, 1, 3).reshape(-1, width)

    def finish(self) -> None:
        g = self.g
        corner = functools.cache(lambda axis: g.slice(self._positions, 0, 0, 1) * (np.arange(4) == axis))
        for cache, new, axis in self._caches:
            g.output(cache.name, g.apply("DYNAMIC_UPDATE_SLICE", [cache, new, corner(axis)], cache.shape))


def lower(network: n.Network, storage: Storage, layout: CacheLayout, length: int) -> list[Graph]:
    graphs, weights = [], shared_weights(storage)
    network.nodes()
    for rows in (*(rows for rows in PREFILLS if rows <= length), 1):
        graphs.append(graph := Graph("decode" if rows == 1 else f"prefill_{rows}"))
        step = _StaticInputs(graph, layout, rows, length)
        logits = Lowering(graph, network, weights, step).run(network.logits)
        if rows == 1:  # a prefill has none, so its last layer is pruned down to its keys and values
            graph.output("logits", logits.reshape(1, 1, network.logits.width))
        step.finish()
    return graphs
