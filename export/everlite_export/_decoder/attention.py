"""The part of a step that meets the executor: angles, masks and caches come in, and new cache rows go out."""

import functools
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from everlite import Error
from everlite.format.layout import SMALLEST_SCALE, CacheLayout, Layer, Rotary, Signature
from everlite_export._decoder import nodes as n
from everlite_export._tflite.graph import DType, Graph, Shape, Tensor

# Sizes at load. Above 1, so that XNNPACK cannot mistake a resizable axis for one that broadcasts.
_SLOTS, _FREE_AXIS = 16, 2


def cache_layout(nodes: Sequence[n.Node], dtype: Literal["float32", "int8"]) -> CacheLayout:
    attends = [node for node in nodes if isinstance(node, n.Attend | n.AttendContext)]
    shapes = {(node.inputs[1].width // node.head_size, node.head_size) for node in attends}
    if len(shapes) != 1:
        raise Error("every attention layer must have the same number and size of key-value heads")
    rotaries: list[Rotary] = []
    layers = []
    for node in attends:
        keys = node.inputs[1]  # rotation must be the last thing done to them, or kept keys could not be moved
        rotary = keys.rotary if isinstance(keys, n.Rope) else None
        if rotary and rotary not in rotaries:
            rotaries.append(rotary)
        layers.append(Layer(rotaries.index(rotary) if rotary else None, node.window))
    return CacheLayout(dtype, *shapes.pop(), layers, rotaries)


class StepInputs:
    """Declares a signature's inputs for one cache, and builds rotation and attention over them.

    A reshape can leave only one axis free, so a signature has either one session or a fixed number of rows.
    """

    def __init__(self, g: Graph, layout: CacheLayout, signature: Signature, prefix: str = "") -> None:
        self.g, self.layout, self.signature, self.prefix = g, layout, signature, prefix
        self.sessions, self.rows = signature.sessions or _FREE_AXIS, signature.rows or _FREE_AXIS
        self._new_rows: dict[tuple[str, int], Tensor] = {}
        self._layers: Iterator[tuple[int, Layer]] = enumerate(layout.layers)
        # Built at first use, so that the embedding look-up is the first operator. Any before it would make LiteRT
        # split the graph, and expand the whole cache to float32 ahead of the first layer.
        self._angles, self._factors = functools.cache(self._new_angles), functools.cache(self._new_factors)
        self._mask, self._stacked_mask = functools.cache(self._new_mask), functools.cache(self._new_stacked_mask)
        self.position_scale = functools.cache(self._new_position_scale)

    def tokens(self) -> Tensor:
        return self.g.input("tokens", (self.sessions * self.rows,), "int32", resizable=[0])

    def _input(self, name: str, shape: Shape, resizable: Sequence[int], dtype: DType = "float32") -> Tensor:
        return self.g.input(self.prefix + name, shape, dtype, resizable)

    def _new_mask(self, window: int | None) -> Tensor:
        index, free = list(self.layout.banks).index(window), 0 if self.signature.rows else 2
        return self._input(f"mask_{index}", (self.sessions, 1, self.rows, _SLOTS + self.rows), [free, 3])

    def _new_stacked_mask(self, window: int | None, group: int) -> Tensor:
        return self.g.concat([self._mask(window)] * group, 2) if self.rows > 1 else self._mask(window)

    def _new_position_scale(self, beta: float, period: int) -> Tensor:
        """[sessions * rows, 1]. A row's position in the cache is the number of other tokens that its mask shows."""
        g = self.g
        seen = g.reduce("SUM", g.unary("RELU", self._mask(None) + 1)).reshape(-1, 1)
        spans = g.unary("FLOOR", (seen - 0.5) * (1 / period))
        return g.unary("LOG", spans + 1) * beta + 1

    def _new_angles(self, index: int) -> tuple[Tensor, Tensor]:
        shape = self.sessions * self.rows, len(self.layout.rotaries[index].frequencies)
        return self._input(f"cos_{index}", shape, [0]), self._input(f"sin_{index}", shape, [0])

    def _by_head(self, x: Tensor, heads: int) -> Tensor:
        """[sessions, heads, rows, size]."""
        if self.signature.rows == 1:
            return x.reshape(-1, heads, 1, self.layout.head_size)
        leading = (-1, self.rows) if self.signature.rows else (1, -1)
        return x.reshape(*leading, heads, self.layout.head_size).transpose(0, 2, 1, 3)

    def _new_factors(self, index: int, heads: int) -> list[Tensor]:
        """What multiplies each channel itself, the one half a rotation later, and the one half a rotation earlier."""
        g, (cos, sin) = self.g, self._angles(index)
        zero, rest = sin - sin, self.layout.head_size - 2 * sin.shape[1]
        pairs = [[cos, cos], [g.unary("NEG", sin), zero], [zero, sin]]
        if rest:  # channels that do not rotate
            column = g.slice(zero, 1, 0, 1)
            pairs = [[*pair, column + np.full(rest, own)] for pair, own in zip(pairs, (1, 0, 0), strict=True)]
        return [g.concat([g.concat(pair, 1)] * heads, 1) for pair in pairs]

    def rope(self, x: Tensor, rotary: Rotary, head_size: int) -> Tensor:
        """Shifts whole rows rather than splitting heads: XNNPACK would wake its threads for each strided operator."""
        g, width, half = self.g, x.shape[1], len(rotary.frequencies)
        own, later, earlier = self._factors(self.layout.rotaries.index(rotary), width // head_size)
        padded = g.concat([edge := g.slice(x, 1, 0, half), x, edge], 1)  # the padding is multiplied by zero
        return x * own + g.slice(padded, 1, 2 * half) * later + g.slice(padded, 1, 0, width) * earlier

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        g, heads, size = self.g, self.layout.heads, self.layout.head_size
        index, layer = next(self._layers)
        width, rows = q.shape[1], self.rows
        group = width // (heads * size)
        keys, key_scales = self._joined("k", index, k)
        values, value_scales = self._joined("v", index, v)
        if self.signature.rows:
            # The cache dwarfs the scores, so it goes straight into the products, which XNNPACK then reads as int8.
            q = self._by_head(q, heads * group).reshape(-1, heads, group * rows, size)
            scores = g.matmul(q, keys, transpose_y=True)  # [sessions, heads, group * rows, slots + rows]
            mask = self._stacked_mask(layer.window, group)
            weights = g.softmax((scores * key_scales if key_scales else scores) + mask)
            result = g.matmul(weights * value_scales if value_scales else weights, values)
            if rows > 1:
                result = result.reshape(-1, heads * group, rows, size).transpose(0, 2, 1, 3)
            return result.reshape(-1, width)

        q, mask = q.reshape(-1, heads, group, size), self._mask(layer.window)

        def scaled(x: Tensor, scales: Tensor | None) -> Tensor:  # here the scores dwarf the cache
            return (x * scales.reshape(1, heads, -1, 1) if scales else x).reshape(heads, 1, -1, size)

        scores = g.matmul(q.transpose(1, 2, 0, 3), scaled(keys, key_scales), transpose_y=True)
        weights = g.softmax(scores + mask)  # [heads, group, rows, slots + rows]
        return g.matmul(weights, scaled(values, value_scales)).transpose(2, 0, 1, 3).reshape(-1, width)

    def _joined(self, kind: str, index: int, new: Tensor) -> tuple[Tensor, Tensor | None]:
        """The cache with the new rows after it, [sessions, heads, slots + rows, size], and for int8 its scales.

        New rows are rounded as cached ones are, so a token looks the same from its own step as from later ones.
        Joining them before the conversion to float also keeps XNNPACK from converting all layers ahead of the first.
        """
        g, heads, size = self.g, self.layout.heads, self.layout.head_size
        shape, free = (self.sessions, heads), [] if self.signature.sessions else [0]
        self._new_rows[kind, index] = new
        cached = self._input(f"{kind}_{index}", (*shape, _SLOTS, size), [*free, 2], self.layout.dtype)
        new = self._by_head(new, heads)
        if self.layout.dtype == "float32":
            return g.concat([cached, new], 2), None
        scales = self._input(f"{kind}_scale_{index}", (*shape, 1, _SLOTS), [*free, 3])
        peaks = g.reduce("REDUCE_MAX", g.unary("ABS", new)) + SMALLEST_SCALE
        values = g.to_float(g.concat([cached, g.to_int8(new / peaks)], 2))
        if self.rows > 1:
            peaks = peaks.reshape(self.signature.sessions or -1, heads, 1, self.signature.rows or -1)
        return values, g.concat([scales, peaks], 3)

    def append(self, k: Tensor, v: Tensor) -> None:
        """The next layer's new rows, for a cache that this signature does not read."""
        index, _ = next(self._layers)
        self._new_rows |= {("k", index): k, ("v", index): v}

    def finish(self) -> None:
        """One output for each bank, [rows, keys then values, heads, size]: LiteRT takes time for every tensor."""
        for bank, layers in enumerate(self.layout.banks.values()):
            rows = self.g.concat([self._new_rows[kind, layer] for kind in "kv" for layer in layers], 1)
            shape = -1, 2 * len(layers), self.layout.heads, self.layout.head_size
            self.g.output(f"new_{self.prefix}kv_{bank}", rows.reshape(*shape), resizable=[0])
