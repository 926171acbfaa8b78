"""Serialises graphs as a `.tflite` file.

The flatbuffer comes first and the weights follow it, which lets a file pass 2 GB and keeps only one band of one
tensor in memory. Scales and file offsets belong inside the flatbuffer but are known later, so it is built with
blanks for them and written last.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from everlite.common.arrays import Array
from everlite_export._tflite.graph import INT8_STEP, Graph, Operator, Scales, Stored, Tensor

_ALIGNMENT = 64
_GREATER_CODES = 127  # stands in the old one-byte field for the codes that do not fit it


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


class _Flatbuffer:
    """Methods return the builder's offsets, which count from the buffer's end. Equal parts are written once."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder(1 << 20)
        self.shared: dict[object, int] = {}
        self.codes: dict[str, int] = {}
        self.buffers = [self.table("Buffer")]  # buffer 0 means "no data"
        self.offset_blanks: dict[Stored, int] = {}
        self.scale_blanks: dict[Stored, list[tuple[int, Scales]]] = defaultdict(list)

    def once(self, key: object, build: Callable[[], int]) -> int:
        if key not in self.shared:
            self.shared[key] = build()
        return self.shared[key]

    def table(self, kind: str, **fields: Any) -> int:
        getattr(schema, f"{kind}Start")(self.builder)
        for name, value in fields.items():
            getattr(schema, f"{kind}Add{name[0].upper()}{name[1:]}")(self.builder, value)
        return int(getattr(schema, f"{kind}End")(self.builder))

    def vector(self, values: Sequence[float] | Array, dtype: str = "<i4") -> int:
        array = np.array(values, dtype)
        return self.once((dtype, array.tobytes()), lambda: self.builder.CreateNumpyVector(array))

    def string(self, text: str) -> int:
        return self.once(text, lambda: self.builder.CreateString(text))

    def tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def buffer(self, data: Array | Stored | Scales) -> int:
        """Returns an index into the model's buffers."""
        if isinstance(data, Stored):
            schema.BufferStart(self.builder)
            schema.BufferAddSize(self.builder, data.nbytes)
            schema.BufferAddOffset(self.builder, 1)
            self.offset_blanks[data] = self.builder.Offset()
            self.buffers.append(schema.BufferEnd(self.builder))
        else:
            content = bytes(4 * data.weight.shape[0]) if isinstance(data, Scales) else data.tobytes()
            self.builder.Prep(_ALIGNMENT, len(content))  # LiteRT hands a custom operator no memory on a lesser boundary
            vector = self.builder.CreateByteVector(content)
            if isinstance(data, Scales):
                self.scale_blanks[data.weight].append((vector - 4, data))
            self.buffers.append(self.table("Buffer", data=vector))
        return len(self.buffers) - 1

    def quantization(self, of: Scales | None) -> int:
        """One scale for each row of a weight; for an activation, one in all."""
        count = of.weight.shape[0] if of else 1
        scales = self.builder.CreateNumpyVector(np.full(count, INT8_STEP, "<f4"))
        if of:
            self.scale_blanks[of.weight].append((scales - 4, of))  # past the vector's length
        return self.table("QuantizationParameters", scale=scales, zeroPoint=self.vector(np.zeros(count), "<i8"))

    def tensor(self, tensor: Tensor, index: int) -> int:
        data = tensor.data
        fields = {"shape": self.vector(tensor.shape), "type": getattr(schema.TensorType, tensor.dtype.upper())}
        fields["name"] = self.string(tensor.name or f"t{index}")
        if tensor.resizable:
            signature = [-1 if axis in tensor.resizable else n for axis, n in enumerate(tensor.shape)]
            fields["shapeSignature"] = self.vector(signature)
        if data is not None:
            key = data if isinstance(data, Stored | Scales) else data.tobytes()
            fields["buffer"] = self.once(("buffer", key), lambda: self.buffer(data))
        if tensor.dtype in ("int8", "int4"):
            fields["quantization"] = self.once(("scales", tensor.scales), lambda: self.quantization(tensor.scales))
        return self.table("Tensor", **fields)

    def operator(self, operator: Operator, indices: Mapping[Tensor, int]) -> int:
        fields = {
            "opcodeIndex": self.codes.setdefault(operator.code, len(self.codes)),
            "inputs": self.vector([-1 if tensor is None else indices[tensor] for tensor in operator.inputs]),
            "outputs": self.vector([indices[operator.output]]),
        }
        if operator.options:
            kind, options = operator.options
            fields["builtinOptionsType"] = getattr(schema.BuiltinOptions, kind)
            fields["builtinOptions"] = self.once((kind, *options.items()), lambda: self.table(kind, **options))
        return self.table("Operator", **fields)

    def subgraph(self, graph: Graph, index: int) -> tuple[int, int]:
        """The subgraph and its signature."""
        operators, tensors = graph.pruned()
        indices = {tensor: at for at, tensor in enumerate(tensors)}
        name = self.string(graph.name)
        subgraph = self.table(
            "SubGraph",
            name=name,
            tensors=self.tables([self.tensor(tensor, at) for tensor, at in indices.items()]),
            operators=self.tables([self.operator(operator, indices) for operator in operators]),
            inputs=self.vector([indices[tensor] for tensor in graph.inputs]),
            outputs=self.vector([indices[tensor] for tensor in graph.outputs]),
        )
        inputs, outputs = (
            self.tables([self.table("TensorMap", name=self.string(t.name), tensorIndex=indices[t]) for t in side])
            for side in (graph.inputs, graph.outputs)
        )
        return subgraph, self.table(
            "SignatureDef", inputs=inputs, outputs=outputs, signatureKey=name, subgraphIndex=index
        )

    def code(self, name: str) -> int:
        if "." in name:
            custom = schema.BuiltinOperator.CUSTOM
            text = self.string(name)
            return self.table("OperatorCode", builtinCode=custom, deprecatedBuiltinCode=custom, customCode=text)
        code = getattr(schema.BuiltinOperator, name)
        return self.table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, _GREATER_CODES))

    def model(self, graphs: Sequence[Graph]) -> bytearray:
        subgraphs, signatures = zip(*(self.subgraph(graph, index) for index, graph in enumerate(graphs)), strict=True)
        root = self.table(
            "Model",
            version=3,
            description=self.string("everlite"),
            subgraphs=self.tables(subgraphs),
            signatureDefs=self.tables(signatures),
            operatorCodes=self.tables([self.code(name) for name in self.codes]),
            buffers=self.tables(self.buffers),
        )
        self.builder.Finish(root, b"TFL3")
        return bytearray(self.builder.Output())


def stored_bytes(graphs: Sequence[Graph]) -> int:
    weights = {tensor.data for graph in graphs for tensor in graph.pruned()[1] if isinstance(tensor.data, Stored)}
    return sum(weight.nbytes for weight in weights)


def write(path: Path, graphs: Sequence[Graph], advance: Callable[[int], object] = lambda _: None) -> dict[Stored, int]:
    """Returns where each weight starts. `advance` hears of each run of their bytes; they add up to `stored_bytes`."""
    starts = {}
    flatbuffer = _Flatbuffer()
    header = flatbuffer.model(graphs)
    with path.open("wb") as file:
        file.seek(len(header))
        for weight, blank in flatbuffer.offset_blanks.items():
            start = file.seek(_aligned(file.tell()))
            starts[weight] = start
            struct.pack_into("<Q", header, len(header) - blank, start)
            scales = bytearray()
            for values, band_scales in weight.bands():
                advance(file.write(np.ascontiguousarray(values).data))
                if band_scales is not None:
                    scales += band_scales.astype("<f4").tobytes()
            assert file.tell() - start == weight.nbytes, weight.name
            for scale_blank, wanted in flatbuffer.scale_blanks[weight]:
                assert len(scales) == 4 * weight.shape[0], weight.name
                at = len(header) - scale_blank
                header[at : at + len(scales)] = wanted.values(np.frombuffer(scales, "<f4")).tobytes()
        file.write(bytes(2 * _ALIGNMENT))  # XNNPACK reads a little past the last tensor
        file.seek(0)
        file.write(header)
    return starts
