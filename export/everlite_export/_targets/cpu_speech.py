"""A bundle's speech signatures: an encoder step for each size of chunk, the predictor, and the joint."""

from collections.abc import Iterator, Mapping

import numpy as np

from everlite.common.arrays import Array
from everlite.format.manifest import JOINT, JOINT_ROWS, MEL_CONTEXT, PREDICT, SUBSAMPLING
from everlite_export import _ops as ops
from everlite_export._ops.network import TransducerNetwork
from everlite_export._targets.attention import Rows, attention
from everlite_export._targets.lowering import Lowering, State, Weights
from everlite_export._tflite.graph import FREE_AXIS, Graph, Stored, Tensor


class EncoderState(State):
    """Any number of streams, with a chunk of `frames` each. States come in, and their new rows go out."""

    def __init__(self, graph: Graph, frames: int, left_context: int) -> None:
        self._graph = graph
        self._frames = frames
        self._left_context = left_context
        self._mask = self._per_stream("mask", 1, frames, left_context + frames)
        self._new_keys: list[Tensor] = []
        self._new_values: list[Tensor] = []
        self._new_convolution_inputs: list[Tensor] = []
        self._head_shape = 0, 0  # heads and head_dim

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        inputs = [values[source] for source in node.inputs]
        match node:
            case ops.Input():
                return self._input(node)
            case ops.AttendRelative():
                return self._attend(node, *inputs)
            case ops.CausalConvolution():
                return self._convolve(node, *inputs)
        return super().lower(node, values)

    def _per_stream(self, name: str, *shape: int) -> Tensor:
        return self._graph.input(name, (FREE_AXIS, *shape), resizable=[0])

    def _input(self, node: ops.Input) -> Tensor:
        mel_frames = SUBSAMPLING * self._frames + MEL_CONTEXT
        halved = ops.SubsampleStage.frames_after(mel_frames)
        lengths = {"mels": mel_frames, "mask_2": halved, "mask_3": ops.SubsampleStage.frames_after(halved)}
        if node.name in lengths:
            return self._per_stream(node.name, lengths[node.name], node.width, 1)
        return self._graph.input(node.name, (FREE_AXIS * self._frames, node.width), resizable=[0])

    def _attend(self, node: ops.AttendRelative, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        g = self._graph
        layer_index = len(self._new_keys)
        self._new_keys.append(k)
        self._new_values.append(v)
        self._head_shape = node.heads, node.head_dim
        q, k, v = (x.reshape(-1, self._frames, *self._head_shape).transpose(0, 2, 1, 3) for x in (q, k, v))
        cache_shape = node.heads, self._left_context, node.head_dim
        keys = g.concat([self._per_stream(f"k_{layer_index}", *cache_shape), k], 2)
        values = g.concat([self._per_stream(f"v_{layer_index}", *cache_shape), v], 2)
        bias = self._position_scores(node, q)
        result = attention(q, Rows([keys]), Rows([values]), lambda: self._mask, bias=bias)
        return result.transpose(0, 2, 1, 3).reshape(-1, node.width)

    def _position_scores(self, node: ops.AttendRelative, q: Tensor) -> Tensor:
        """[streams, heads, frames, left_context + frames]."""
        g = self._graph
        frames = self._frames
        distances = np.arange(self._left_context + frames - 1, -frames, -1)

        def bands() -> Iterator[tuple[Array, None]]:
            yield node.positions(distances), None

        shape = 1, node.heads, len(distances), node.head_dim
        positions = g.constant(Stored(f"{node.projection.name}.{frames}", shape, "float32", bands))
        by_distance = g.matmul(q + node.position_bias[:, None], positions, transpose_y=True)
        if frames == 1:
            return by_distance
        # Read with rows one shorter, each row starts one distance further on.
        shorter = len(distances) - 1
        flat = by_distance.reshape(-1, node.heads, frames * len(distances))
        flat = g.slice(flat, 2, frames - 1, frames - 1 + frames * shorter)
        return g.slice(flat.reshape(-1, node.heads, frames, shorter), 3, 0, self._left_context + frames)

    def _convolve(self, node: ops.CausalConvolution, x: Tensor) -> Tensor:
        g = self._graph
        earlier = self._per_stream(f"conv_{len(self._new_convolution_inputs)}", node.kernel.shape[1] - 1, node.width)
        self._new_convolution_inputs.append(x)
        rows = g.concat([earlier, x.reshape(-1, self._frames, node.width)], 1)
        image = rows.reshape(-1, 1, rows.shape[1], node.width)
        return g.convolve(image, node.kernel[:, None], node.bias).reshape(-1, node.width)

    def finish(self) -> None:
        g = self._graph
        new_kv = self._new_keys + self._new_values
        g.output("new_kv", g.concat(new_kv, 1).reshape(-1, len(new_kv), *self._head_shape), resizable=[0])
        new_conv = self._new_convolution_inputs
        g.output("new_conv", g.concat(new_conv, 1).reshape(-1, len(new_conv), new_conv[0].shape[1]), resizable=[0])


class _FixedInputs(State):
    """The predictor's and the joint's, which have one size."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        match node:
            case ops.Input(name="token"):
                return self._graph.input(node.name, (1,), "int32")
            case ops.Input(name="frames"):
                return self._graph.input(node.name, (JOINT_ROWS, node.width))
            case ops.Input():
                return self._graph.input(node.name, (1, node.width))
        return super().lower(node, values)


def _run_as_written(lowering: Lowering, outputs: Mapping[str, ops.Node], state: State, resizable: list[int]) -> None:
    for node in sorted(ops.ordered(*outputs.values()), key=lambda node: node.serial):
        lowering.run(node, state)
    for name, node in outputs.items():
        lowering.graph.output(name, lowering.values[node], resizable)


def lower_encoder(network: TransducerNetwork, weights: Weights, frames: int, kind: type[Lowering] = Lowering) -> Graph:
    lowering = kind(f"encode_{frames}", network, weights)
    state = EncoderState(lowering.graph, frames, network.settings["left_context"])
    _run_as_written(lowering, network.encoder, state, resizable=[0])
    state.finish()
    return lowering.graph


def lower(network: TransducerNetwork, weights: Weights, kind: type[Lowering] = Lowering) -> list[Graph]:
    chunks = {network.settings["wide"], *(lookahead + 1 for lookahead in network.settings["lookaheads"])}
    graphs = [lower_encoder(network, weights, frames, kind) for frames in sorted(chunks)]
    for name, outputs in {PREDICT: network.predictor, JOINT: network.joint}.items():
        lowering = kind(name, network, weights)
        _run_as_written(lowering, outputs, _FixedInputs(lowering.graph), resizable=[])
        graphs.append(lowering.graph)
    return graphs
