"""An encoder-decoder's signatures. docs/whisper.md lists their tensors."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from everlite.format import seq2seq
from everlite.format.layout import CacheLayout
from everlite.format.manifest import ATTENTION, FUSED_STEP, HEAD
from everlite_export import _ops as ops
from everlite_export._ops.network import POSITIONS, Seq2SeqNetwork
from everlite_export._targets.attention import Rows, attention
from everlite_export._targets.cpu import HostState
from everlite_export._targets.direct import NO_NORM, DirectLowering
from everlite_export._targets.encoder import FusedEncoderState, PortableEncoderState
from everlite_export._targets.fused import ANY_ROWS, FusedState
from everlite_export._targets.lowering import Lowering, State, Weights
from everlite_export._targets.tiled import TiledLowering
from everlite_export._tflite.graph import FREE_AXIS, Graph, Tensor

_NO_COLUMN = -1  # tells the attention kernel that there are no new keys and values


class _Rows(State):
    """Gives each named input `rows` rows at load, and leaves the rest to another state."""

    def __init__(self, graph: Graph, rows: Mapping[str, int], other: State) -> None:
        self._graph = graph
        self._rows = rows
        self._other = other

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        if not isinstance(node, ops.Input):
            return self._other.lower(node, values)
        rows = self._rows.get(node.name, FREE_AXIS)
        if node.name == POSITIONS:
            return self._graph.input(node.name, (rows,), "int32", resizable=[0])
        return self._graph.input(node.name, (rows, node.width), resizable=[0])


class PortableDecoderState(HostState):
    """One window's rows. Its cross state comes in as the KV cache does, and needs no mask."""

    def __init__(self, graph: Graph, layout: CacheLayout, frames: int) -> None:
        super().__init__(graph, layout, ANY_ROWS)
        self._frames = frames

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        if not isinstance(node, ops.AttendCross):
            return super().lower(node, values)
        queries = self.by_head(values[node.inputs[0]], node.head_dim)
        return self.by_row(attention(queries, self._cross("k", node), self._cross("v", node), None))

    def _cross(self, kind: str, node: ops.AttendCross) -> Rows:
        g = self.graph
        name = seq2seq.CROSS_PREFIX + kind
        heads = node.width // node.head_dim
        cached = g.input(f"{name}_{node.layer}", (1, heads, self._frames, node.head_dim), self.layout.dtype)
        if self.layout.dtype == "float32":
            return Rows([cached])
        return Rows([g.to_float(cached)], g.input(f"{name}_scale_{node.layer}", (1, heads, 1, self._frames)))


class _FusedDecoderState(FusedState):
    """Any rows of any windows."""

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        if not isinstance(node, ops.AttendCross):
            return super().lower(node, values)
        g = self.graph
        q = values[node.inputs[0]]
        integers = seq2seq.CROSS_STATE, node.layer, 0, _NO_COLUMN, _NO_COLUMN
        settings = g.settings(struct.pack("<5i2f", *integers, NO_NORM, NO_NORM))
        gains = g.constant(np.ones((1, node.width), np.float32))
        return g.apply(ATTENTION, [q, q, q, settings, gains, gains], q.shape)


def _run(lowering: Lowering, outputs: Mapping[str, ops.Node], state: State) -> Graph:
    for name, node in outputs.items():
        lowering.graph.output(name, lowering.run(node, state), resizable=[0])
    return lowering.graph


@dataclass(frozen=True)
class Seq2SeqTarget:
    network: Seq2SeqNetwork
    weights: Weights
    frames: int
    encoder: CacheLayout
    cache: CacheLayout

    def portable(self) -> list[Graph]:
        encode = Lowering(seq2seq.ENCODE, self.network, self.weights)
        self._encode(encode, PortableEncoderState(encode.graph, self.encoder, masked=False))
        decode = Lowering(seq2seq.DECODE, self.network, self.weights)
        state = PortableDecoderState(decode.graph, self.cache, self.frames)
        _run(decode, self.network.decoder, state)
        state.finish()
        return [encode.graph, decode.graph]

    def fused(self, kind: type[Lowering] = Lowering) -> list[Graph]:
        step = kind(FUSED_STEP, self.network, self.weights, fused=True)
        _run(step, self.network.decoder, _FusedDecoderState(step.graph, self.cache, ANY_ROWS, "", seq2seq.SELF_STATE))
        return [self._fused_encode(kind, seq2seq.FUSED_ENCODE), step.graph]

    def without_attention(self, kind: type[Lowering] = Lowering) -> list[Graph]:
        """These serve the portable and the fused signatures alike."""
        graphs = []
        for name, outputs in {seq2seq.CROSS: self.network.cross, HEAD: self.network.head}.items():
            lowering = kind(name, self.network, self.weights)
            graphs.append(_run(lowering, outputs, _Rows(lowering.graph, {}, State())))
        return [*graphs, self._align(kind(seq2seq.ALIGN, self.network, self.weights).graph)]

    def direct(self) -> list[Graph]:
        return self.fused(DirectLowering) + self.without_attention(DirectLowering)

    def tiled(self) -> list[Graph]:
        """Twins for AMX of those with many rows. The other direct signatures serve beside them."""
        cross = TiledLowering(seq2seq.TILED_CROSS, self.network, self.weights)
        _run(cross, self.network.cross, _Rows(cross.graph, {}, State()))
        return [self._fused_encode(TiledLowering, seq2seq.TILED_ENCODE), cross.graph]

    def _fused_encode(self, kind: type[Lowering], name: str) -> Graph:
        lowering = kind(name, self.network, self.weights, fused=True)
        self._encode(lowering, FusedEncoderState(lowering.graph, self.encoder, seq2seq.ENCODER_STATE))
        return lowering.graph

    def _encode(self, lowering: Lowering, state: State) -> None:
        rows = {"mels": seq2seq.STRIDE * FREE_AXIS}
        _run(lowering, self.network.encoder, _Rows(lowering.graph, rows, state))

    def _align(self, g: Graph) -> Graph:
        """One head's attention weights, for word times."""
        shape = 1, FREE_AXIS, self.cache.head_size
        queries = g.input("queries", shape, resizable=[1])
        keys = g.input("keys", shape, resizable=[1])
        g.output("weights", g.softmax(g.matmul(queries, keys, transpose_y=True)), resizable=[1, 2])
        return g
