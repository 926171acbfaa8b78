"""The speech encoder's step in ONNX Runtime, translated operator by operator from the graph that we export.

It has the same int8 weights, and ONNX Runtime's own fused kernels for their products and for the layer norms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from everlite.common.arrays import Array
from everlite_export import _ops as ops
from everlite_export._checkpoint.config import read_config
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._families import nemotron
from everlite_export._families.nemotron_config import read_settings
from everlite_export._passes.speech import run_speech_passes
from everlite_export._targets.cpu_speech import lower_encoder
from everlite_export._targets.lowering import Weights
from everlite_export._tflite.graph import Graph, Operator, Stored, Tensor

_SAME = {"ADD": "Add", "MUL": "Mul", "LOGISTIC": "Sigmoid", "RELU": "Relu", "SOFTMAX": "Softmax"}
_SAME |= {"LAYER_NORM": "LayerNormalization"}


@dataclass(eq=False)
class _FusedLayerNorm(ops.Stateless):
    gain: Array
    bias: Array

    def lower(self, x: Tensor) -> Tensor:
        return x.graph.apply("LAYER_NORM", [x, x.graph.constant(self.gain), x.graph.constant(self.bias)], x.shape)


def _encoder(source: Source, size: int) -> Graph:
    network = nemotron.build(TensorFiles.of(source), read_settings(source, read_config(source)))
    weights = Weights(run_speech_passes(network, "int8"))
    for node in network.nodes():
        match node:
            case ops.Shift(inputs=[ops.Scale(inputs=[ops.LayerNorm() as norm]) as gain]):
                network.replace(node, _FusedLayerNorm(norm.inputs, node.width, gain.factors, node.offsets))
    return lower_encoder(network, weights, size)


def _values(tensor: Tensor) -> tuple[Array, Array | None]:
    """A constant, and the scale of each row if it is quantised."""
    if not isinstance(tensor.data, Stored):
        return np.asarray(tensor.data), None
    rows, scales = zip(*tensor.data.bands(), strict=True)
    values = np.concatenate(rows).reshape(tensor.shape)
    if scales[0] is None:
        return values, None
    return values, np.concatenate(scales)


class _Translation:
    def __init__(self, inputs: list[Tensor]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.names = {tensor: tensor.name for tensor in inputs}

    def name(self, value: Tensor | Array | str | None) -> str:
        if isinstance(value, Tensor):
            return self.names.get(value) or self.names.setdefault(value, self.name(_values(value)[0]))
        if isinstance(value, np.ndarray):
            self.constants.append(onnx.numpy_helper.from_array(value, f"constant_{len(self.constants)}"))
            return str(self.constants[-1].name)
        return value or ""

    def node(self, kind: str, *inputs: Tensor | Array | str | None, **attributes: Any) -> str:
        output = f"node_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, [self.name(x) for x in inputs], [output], **attributes))
        return output

    def translate(self, operator: Operator) -> str:
        node = self.node
        options = operator.options[1] if operator.options else {}
        inputs: list[Any] = list(operator.inputs)
        x, *rest = inputs
        match operator.code:
            case "RESHAPE":
                return node("Reshape", x, rest[0].data.astype(np.int64))
            case "TRANSPOSE":
                return node("Transpose", x, perm=rest[0].data.tolist())
            case "PAD":
                return node("Pad", x, rest[0].data.T.ravel().astype(np.int64))
            case "CONCATENATION":
                return node("Concat", *inputs, axis=options["axis"])
            case "STRIDED_SLICE":
                axis = next(a for a in range(len(x.shape)) if not options["beginMask"] >> a & 1)
                start = int(rest[0].data[axis])
                return node("Slice", x, *np.array([[start], [start + operator.output.shape[axis]], [axis]]))
            case "BATCH_MATMUL":
                if options["adjY"]:
                    return node("MatMul", x, node("Transpose", rest[0], perm=[0, 1, 3, 2]))
                return node("MatMul", x, rest[0])
            case "FULLY_CONNECTED":
                weight, scales = _values(rest[0])
                if scales is not None:
                    return node("DynamicQuantizeMatMul", x, weight.T, scales, None, rest[1], domain="com.microsoft")
                product = node("MatMul", x, weight.T)
                if rest[1]:
                    return node("Add", product, rest[1])
                return product
            case "CONV_2D" | "DEPTHWISE_CONV_2D":
                kernel = rest[0].data.transpose((0, 3, 1, 2) if operator.code == "CONV_2D" else (3, 0, 1, 2))
                planes = node("Transpose", x, perm=[0, 3, 1, 2])
                strides = [options["strideH"]] * 2
                planes = node("Conv", planes, kernel, rest[1], group=x.shape[3], strides=strides)
                return node("Transpose", planes, perm=[0, 2, 3, 1])
        return node(_SAME[operator.code], *inputs)


def onnx_step(checkpoint: Path, inputs: dict[str, Array], size: int, threads: int) -> Callable[[], list[Array]]:
    """Runs a step of `size` frames on `inputs`. The first result is the frames."""
    graph = _encoder(Source.find(checkpoint), size)
    translation = _Translation(graph.inputs)
    describe = onnx.helper.make_tensor_value_info
    for operator in graph.pruned()[0]:
        translation.names[operator.output] = translation.translate(operator)
    feed = {tensor.name: inputs[tensor.name] for tensor in graph.inputs}
    ends = (
        [describe(name, onnx.TensorProto.FLOAT, values.shape) for name, values in feed.items()],
        [describe(translation.names[tensor], onnx.TensorProto.FLOAT, None) for tensor in graph.outputs],
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph(translation.nodes, "encoder", *ends, translation.constants),
        opset_imports=[onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)],
        ir_version=9,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow the others
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: list(session.run(None, feed))
