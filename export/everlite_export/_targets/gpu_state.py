"""A KV cache that stays on the GPU. A signature writes its new rows into whichever slots the runtime names."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from everlite.format import gpu
from everlite.format.layout import CacheLayout, Form, Signature
from everlite.format.states import KVSpec, kv_states
from everlite_export import _ops as ops
from everlite_export._targets.attention import Rows, attention
from everlite_export._targets.decoder import DecoderState
from everlite_export._targets.recurrent import ResidentRecurrentLayers
from everlite_export._tflite.graph import Graph, Tensor

POSITION_SCALE = "position_scale"


class Caches:
    """One state's, in one signature. Keys are [1, heads, slots, head_dim], and values [1, heads, head_dim, slots]."""

    def __init__(self, graph: Graph, spec: KVSpec, slots: int, rows: int) -> None:
        self._graph = graph
        self._spec = spec
        self._slots = slots
        self._rows = rows
        self._corner = functools.cache(lambda kind: graph.input(f"{kind}_corner_{spec.name}", (4,), "int32"))

    def input(self, kind: str, layer: int) -> Tensor:
        sides = self._slots, self._spec.head_size
        shape = 1, self._spec.heads, *(sides if kind == "k" else sides[::-1])
        return self._graph.input(gpu.cache_name(self._spec.prefix, kind, layer), shape)

    @functools.cached_property
    def _places(self) -> Tensor:
        """[1, 1, slots, rows]: a one for each row, at its slot."""
        return self._graph.input(f"places_{self._spec.name}", (1, 1, self._slots, self._rows))

    @functools.cached_property
    def _places_by_head(self) -> Tensor:
        return self._graph.concat([self._places] * self._spec.heads, 1)

    @functools.cached_property
    def _picks_by_head(self) -> Tensor:
        return self._places_by_head.transpose(0, 1, 3, 2)

    @functools.cached_property
    def _untouched(self) -> dict[str, Tensor]:
        """A one for each slot that gets no row."""
        untouched = self._graph.reduce("SUM", self._places) * -1 + 1
        return {"k": untouched, "v": untouched.transpose(0, 1, 3, 2)}

    def written(self, kind: str, layer: int, new: Tensor) -> Tensor:
        """The cache with the rows `new`, [1, heads, rows, head_dim], in their slots. It is also an output.

        The accelerator has no scatter. A product with ones and zeros is as exact, and needs no run of free slots.
        """
        g = self._graph
        cache = self.input(kind, layer)
        if self._rows == 1:
            if kind == "v":
                new = new.transpose(0, 1, 3, 2)
            result = g.apply("DYNAMIC_UPDATE_SLICE", [cache, new, self._corner(kind)], cache.shape)
        else:
            factors = [self._places_by_head, new.transpose(0, 1, 3, 2)]
            if kind == "v":
                factors.reverse()
            result = g.matmul(factors[0], factors[1], transpose_y=True) + cache * self._untouched[kind]
        g.output(cache.name, result)
        return result

    def read(self, kind: str, layer: int) -> Tensor:
        """The rows in the named slots: [1, heads, rows, head_dim]."""
        return self._graph.matmul(self._picks_by_head, self.input(kind, layer), transpose_y=kind == "v")


class GpuState(DecoderState):
    """Attention follows the write, so a row finds the step's other rows in the cache too."""

    def __init__(
        self, graph: Graph, layout: CacheLayout, rows: int, slots: Mapping[str, int], prefix: str = ""
    ) -> None:
        super().__init__(graph, layout, Signature(1, rows))
        self._prefix = prefix
        self._slots = slots
        self._specs = dict(zip(layout.layers_by_form, kv_states(layout, prefix), strict=True))
        self._caches = {form: Caches(graph, spec, slots[spec.name], rows) for form, spec in self._specs.items()}
        self._recurrent = ResidentRecurrentLayers(graph, self.signature)
        self._rotated: dict[Tensor, Tensor] = {}  # what `rope` gave, by head
        self._head_angles = functools.cache(self._new_head_angles)
        self._given_scale = functools.cache(lambda: graph.input(POSITION_SCALE, (rows, 1)))
        self.append = functools.cache(self._append)

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        inputs = [values[source] for source in node.inputs]
        match node:
            case ops.Rope():
                return self._rotate(node, *inputs)
            case ops.PositionScale():
                return inputs[0] * self._given_scale()
            case ops.CausalConvolution():
                return self._recurrent.convolve(node, *inputs)
            case ops.Scan():
                return self._recurrent.scan(node, *inputs)
        return super().lower(node, values)

    def new_ids(self, name: str) -> Tensor:
        raise NotImplementedError("ids are looked up on the CPU")

    def new_angles(self, rotary_index: int) -> tuple[Tensor, Tensor]:
        shape = 1, 1, self.rows, len(self.layout.rotaries[rotary_index].frequencies)
        cos = self.graph.input(f"{self._prefix}cos_{rotary_index}", shape)
        sin = self.graph.input(f"{self._prefix}sin_{rotary_index}", shape)
        return cos, sin

    def new_mask(self, form: Form) -> Tensor:
        """[1, 1, rows, slots]."""
        name = self._specs[form].name
        return self.graph.input(f"mask_{name}", (1, 1, self.rows, self._slots[name]))

    def _new_head_angles(self, rotary_index: int, head_dim: int) -> Sequence[Tensor]:
        """For every channel of a head. One that does not turn has the angle zero."""
        g = self.graph
        cos, sin = self.angles(rotary_index)
        unrotated = head_dim - 2 * sin.shape[3]
        rest = np.arange(head_dim) >= head_dim - unrotated
        cos = g.concat([cos, cos], 3)
        sin = g.concat([sin, sin], 3)
        if not unrotated:
            return cos, sin
        return g.pad(cos, 3, 0, unrotated) + rest, g.pad(sin, 3, 0, unrotated)

    def _rotate(self, node: ops.Rope, x: Tensor) -> Tensor:
        """One small product swaps the halves, where slices would take three kernels."""
        half = len(node.rotary.frequencies)
        cos, sin = self._head_angles(self.layout.rotaries.index(node.rotary), node.head_dim)
        quarter_turn = np.zeros((node.head_dim, node.head_dim), np.float32)
        quarter_turn[:half, half : 2 * half] = -np.eye(half)
        quarter_turn[half : 2 * half, :half] = np.eye(half)
        heads = self.by_head(x, node.head_dim)
        rotated = self.graph.linear(heads, quarter_turn) * sin + heads * cos
        result = self.by_row(rotated)
        self._rotated[result] = rotated
        return result

    def by_head(self, x: Tensor, head_dim: int) -> Tensor:
        return self._rotated.get(x) or super().by_head(x, head_dim)

    def _append(self, layer_index: int, k: Tensor, v: Tensor) -> tuple[Rows, Rows]:
        form = self.forms[layer_index]
        keys = self._caches[form].written("k", layer_index, self.by_head(k, form.head_size))
        values = self._caches[form].written("v", layer_index, self.by_head(v, form.head_size))
        return Rows([keys]), Rows([values], transposed=True)

    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        form = self.forms[layer_index]
        group = self.group_size(q, form)
        keys, values = self.append(layer_index, k, v)
        queries = self.by_head(q, form.head_size).reshape(1, form.heads, group * self.rows, form.head_size)
        result = attention(queries, keys, values, lambda: self.stacked_mask(form, group))
        return self.by_row(result.reshape(1, form.heads * group, self.rows, form.head_size))

    def finish(self) -> None:
        self._recurrent.finish()
