"""The part of a step that meets the executor: angles, masks and caches come in, and new cache rows go out."""

from collections.abc import Iterator
from typing import Literal

from everlite import Error
from everlite._store.manifest import CacheLayout, Layer, Rotary, Signature
from everlite_export._decoder import nodes as n
from everlite_export._tflite.graph import Graph, Tensor

# Sizes at load. Above 1, so that XNNPACK cannot mistake a resizable axis for one that broadcasts.
_SLOTS, _FREE_AXIS = 16, 2


def cache_layout(network: n.Network, dtype: Literal["float32", "int8"]) -> CacheLayout:
    attends = [node for node in network.nodes() if isinstance(node, n.Attend)]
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
    """Declares a signature's inputs, and builds rotation and attention over them.

    A reshape can leave only one axis free, so a signature has either one session or a fixed number of rows.
    """

    def __init__(self, g: Graph, layout: CacheLayout, signature: Signature) -> None:
        self.g, self.layout, self.signature = g, layout, signature
        self.sessions, self.rows = signature.sessions or _FREE_AXIS, signature.rows or _FREE_AXIS
        count = self.sessions * self.rows
        self.tokens = g.input("tokens", (count,), "int32", resizable=[0])
        self.turns = [self._turn(index, count, len(r.frequencies)) for index, r in enumerate(layout.rotaries)]
        self.masks = {
            window: self._mask(g.input(f"mask_{index}", (count, _SLOTS + self.rows), resizable=[0, 1]))
            for index, window in enumerate(layout.banks)
        }
        self._layers: Iterator[tuple[int, Layer]] = enumerate(layout.layers)

    def _turn(self, index: int, count: int, half: int) -> tuple[Tensor, Tensor]:
        """The columns of the rotation matrix, each [rows, 1, 2, half]."""
        g = self.g
        cos, sin = (g.input(f"{name}_{index}", (count, half), resizable=[0]) for name in ("cos", "sin"))
        first, second = g.concat([cos, sin], 1), g.concat([g.unary("NEG", sin), cos], 1)
        return first.reshape(-1, 1, 2, half), second.reshape(-1, 1, 2, half)

    def _mask(self, mask: Tensor) -> Tensor:
        return mask if self.signature.rows is None else self.g.expand(self.g.expand(mask, 1), 1)

    def rope(self, x: Tensor, rotary: Rotary, head_size: int) -> Tensor:
        g, width, half = self.g, x.shape[1], len(rotary.frequencies)
        first, second = self.turns[self.layout.rotaries.index(rotary)]
        x = x.reshape(-1, width // head_size, 1, head_size)
        turned = g.slice(x, 3, 0, half) * first + g.slice(x, 3, half, 2 * half) * second  # [rows, heads, 2, half]
        if 2 * half < head_size:
            turned = g.concat([turned.reshape(-1, width // head_size, 1, 2 * half), g.slice(x, 3, 2 * half)], 3)
        return turned.reshape(-1, width)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        g, heads, size = self.g, self.layout.heads, self.layout.head_size
        index, layer = next(self._layers)
        k, v = k.reshape(-1, heads, size), v.reshape(-1, heads, size)
        g.output(f"new_k_{index}", k, resizable=[0])
        g.output(f"new_v_{index}", v, resizable=[0])
        attend = self._many_rows if self.signature.rows is None else self._one_row
        grouped = q.reshape(-1, heads, q.shape[1] // (heads * size), size)  # [rows, heads, group, size]
        return attend(grouped, k, v, index, self.masks[layer.window]).reshape(-1, q.shape[1])

    def _cached(self, kind: str, index: int) -> tuple[Tensor, Tensor | None]:
        """[sessions, heads, slots, size] as float32, and for int8 its scales, [sessions, heads, 1, slots]."""
        g, layout = self.g, self.layout
        shape, free = (self.sessions, layout.heads), [] if self.signature.sessions else [0]
        values = g.input(f"{kind}_{index}", (*shape, _SLOTS, layout.head_size), layout.dtype, [*free, 2])
        if layout.dtype == "float32":
            return values, None
        return g.to_float(values), g.input(f"{kind}_scale_{index}", (*shape, 1, _SLOTS), resizable=[*free, 3])

    def _many_rows(self, q: Tensor, k: Tensor, v: Tensor, index: int, mask: Tensor) -> Tensor:
        """The scores dwarf the cache, so the cache is scaled and joined to the new rows, and the scores left alone."""
        g, (_, heads, _, size) = self.g, q.shape

        def joined(kind: str, new: Tensor) -> Tensor:  # [heads, 1, slots + rows, size]
            values, scales = self._cached(kind, index)
            values = values * scales.reshape(1, heads, -1, 1) if scales else values
            return g.concat([values, new.transpose(1, 0, 2).reshape(1, heads, -1, size)], 2).reshape(heads, 1, -1, size)

        scores = g.matmul(q.transpose(1, 2, 0, 3), joined("k", k), transpose_y=True)  # [heads, group, rows, all]
        return g.matmul(g.softmax(scores + mask), joined("v", v)).transpose(2, 0, 1, 3)

    def _one_row(self, q: Tensor, k: Tensor, v: Tensor, index: int, mask: Tensor) -> Tensor:
        """The cache dwarfs the scores, so it goes straight into the products, which XNNPACK then reads as int8."""
        g, (_, heads, _, size) = self.g, q.shape
        k, v = k.reshape(-1, heads, 1, size), v.reshape(-1, heads, 1, size)
        keys, scales = self._cached("k", index)
        scores = g.matmul(q, keys, transpose_y=True)  # [sessions, heads, group, slots]
        scores = g.concat([scores * scales if scales else scores, g.reduce("SUM", q * k)], 3)
        weights = g.softmax(scores + mask)
        past, own = g.slice(weights, 3, 0, -1), g.slice(weights, 3, -1)
        values, scales = self._cached("v", index)
        return g.matmul(past * scales if scales else past, values) + own * v
