"""A typed graph of TFLite's built-in operators.

Every tensor has a concrete shape: the one it takes when the file is loaded. Inputs name the axes that the runtime
may resize, and `reshape` takes one -1, so the same operators serve every size.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from everlite.common.arrays import Array

DType = Literal["float32", "int32", "int8", "int4", "uint8"]
Shape = tuple[int, ...]

INT8_STEP = 1 / 127  # an int8 tensor that is not a weight stands for values from -1 to 1
LEAST_HALF = 2**-14  # the least normal float16
FREE_AXIS = 2  # the size of a resizable axis at load; above 1, so that XNNPACK cannot take it for one that broadcasts
_VALID = 1  # in the schema's Padding
_INT32 = 2  # in its TensorType
_MOST_PARTS = 5  # XNNPACK takes no wider concatenation


@dataclass(frozen=True, eq=False)
class Stored:
    """A large constant that is computed only as the file is written, and that all signatures share.

    `bands` yields its rows in order, some at a time: their bytes, and for an integer type one scale per row.
    """

    name: str
    shape: Shape
    dtype: DType
    bands: Callable[[], Iterable[tuple[Array, Array | None]]]

    @property
    def bits(self) -> int:
        return 4 if self.dtype == "int4" else 8 * np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


@dataclass(frozen=True)
class Scales:
    """Those of a weight's rows, or one factor of them. A GPU raises any that is too small for float16."""

    weight: Stored
    factor: Literal["whole", "raised", "rest"] = "whole"

    def values(self, scales: Array) -> Array:
        raised = np.maximum(scales, LEAST_HALF)
        return np.asarray({"whole": scales, "raised": raised, "rest": scales / raised}[self.factor], "<f4")


def stack(parts: Sequence[Stored]) -> Stored:
    """One above the other."""
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    name = "+".join(part.name for part in parts)
    return Stored(name, shape, parts[0].dtype, lambda: (band for part in parts for band in part.bands()))


@dataclass(eq=False)
class Tensor:
    graph: "Graph"
    shape: Shape
    dtype: DType
    name: str = ""
    data: Array | Stored | Scales | None = None
    scales: Scales | None = None  # of an integer weight
    resizable: Sequence[int] = ()  # axes
    view_of: "Tensor | None" = None  # for the result of a reshape
    columns_of: "tuple[Tensor, int] | None" = None  # for a slice of a matrix's columns: that matrix, and the first

    @property
    def place(self) -> "tuple[Tensor, int]":
        """A matrix that holds it, and its first column there. A kernel that takes these needs no copy."""
        return self.columns_of or (self, 0)

    def __add__(self, other: "Operand") -> "Tensor":
        return self.graph.binary("ADD", self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return self.graph.binary("SUB", self, other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return self.graph.binary("MUL", self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return self.graph.binary("DIV", self, other)

    def reshape(self, *shape: int) -> "Tensor":
        size = math.prod(self.shape)
        result = tuple(size // -math.prod(shape) if n == -1 else n for n in shape)
        assert math.prod(result) == size, f"cannot reshape {self.shape} to {shape}"
        source = self.view_of or self  # a chain of reshapes is one reshape, or none
        if result == source.shape and shape[0] == -1 and len(shape) == 2:
            return source
        view = self.graph.apply("RESHAPE", [source, self.graph.integers(shape)], result)
        view.view_of = source
        return view

    def transpose(self, *axes: int) -> "Tensor":
        return self.graph.apply("TRANSPOSE", [self, self.graph.integers(axes)], tuple(self.shape[a] for a in axes))


Operand = Tensor | float | Array


@dataclass(frozen=True)
class Operator:
    code: str  # a name in the schema's BuiltinOperator, or that of a custom operator, which has a dot
    inputs: Sequence[Tensor | None]
    output: Tensor
    options: tuple[str, dict[str, Any]] | None = None  # the schema's table, and its fields


@dataclass(eq=False)
class Graph:
    """One signature."""

    name: str
    operators: list[Operator] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    _constants: dict[object, Tensor] = field(default_factory=dict)

    def input(self, name: str, shape: Shape, dtype: DType = "float32", resizable: Sequence[int] = ()) -> Tensor:
        self.inputs.append(Tensor(self, shape, dtype, name, resizable=resizable))
        return self.inputs[-1]

    def output(self, name: str, tensor: Tensor, resizable: Sequence[int] = ()) -> None:
        tensor.name = name
        tensor.resizable = resizable
        self.outputs.append(tensor)

    def pruned(self) -> tuple[list[Operator], list[Tensor]]:
        """The operators that the outputs depend on, and the tensors that they and the signature use."""
        needed = set(self.outputs)
        operators = []
        for operator in reversed(self.operators):
            if operator.output in needed:
                operators.append(operator)
                needed.update(tensor for tensor in operator.inputs if tensor)
        operators.reverse()
        used = [tensor for operator in operators for tensor in (*operator.inputs, operator.output) if tensor]
        return operators, list(dict.fromkeys(self.inputs + used))

    def constant(self, value: Array | Stored) -> Tensor:
        key = value if isinstance(value, Stored) else (value.shape, value.dtype, value.tobytes())
        if key not in self._constants:
            dtype: Any = str(value.dtype)
            name = value.name if isinstance(value, Stored) else ""
            scales = Scales(value) if isinstance(value, Stored) else None
            self._constants[key] = Tensor(self, value.shape, dtype, name, value, scales)
        return self._constants[key]

    def bytes_of(self, weight: Stored) -> Tensor:
        """The same memory as uint8 [rows, bytes]. LiteRT gives a custom operator neither int4 nor scales."""
        return Tensor(self, (weight.shape[0], weight.nbytes // weight.shape[0]), "uint8", weight.name, weight)

    def scales_of(self, weight: Stored) -> Tensor:
        """[1, rows]."""
        if weight.dtype == "float32":
            return self.constant(np.ones((1, weight.shape[0]), np.float32))
        return Tensor(self, (1, weight.shape[0]), "float32", data=Scales(weight))

    def settings(self, packed: bytes) -> Tensor:
        """A custom operator's, which takes them as int32 [1, words]."""
        return self.constant(np.frombuffer(packed, np.int32)[None])

    def integers(self, values: int | Sequence[int]) -> Tensor:
        return self.constant(np.array(values, np.int32))

    def apply(
        self,
        code: str,
        inputs: Sequence[Tensor | None],
        shape: Shape,
        options: tuple[str, dict[str, Any]] | None = None,
        dtype: DType | None = None,
    ) -> Tensor:
        assert inputs[0] is not None
        result = Tensor(self, shape, dtype or inputs[0].dtype)
        self.operators.append(Operator(code, inputs, result, options))
        return result

    def unary(self, code: str, x: Tensor) -> Tensor:
        return self.apply(code, [x], x.shape)

    def binary(self, code: str, x: Tensor, y: Operand) -> Tensor:
        if not isinstance(y, Tensor):
            y = self.constant(np.asarray(y, x.dtype))
        assert x.dtype == y.dtype, f"{code} of {x.dtype} and {y.dtype}"
        return self.apply(code, [x, y], np.broadcast_shapes(x.shape, y.shape))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return self.apply("CAST", [x], x.shape, dtype=dtype)

    def argmax(self, x: Tensor) -> Tensor:
        """Over the last axis, which goes. Of equal values it takes the first."""
        options = "ArgMaxOptions", {"outputType": _INT32}
        return self.apply("ARG_MAX", [x, self.integers([len(x.shape) - 1])], x.shape[:-1], options, "int32")

    def to_int8(self, x: Tensor) -> Tensor:
        return self.apply("QUANTIZE", [x], x.shape, dtype="int8")

    def to_float(self, x: Tensor) -> Tensor:
        return self.apply("DEQUANTIZE", [x], x.shape, dtype="float32")

    def reduce(self, code: str, x: Tensor) -> Tensor:
        """Over the last axis, which stays with size 1."""
        options = "ReducerOptions", {"keepDims": True}
        return self.apply(code, [x, self.integers([len(x.shape) - 1])], (*x.shape[:-1], 1), options)

    def softmax(self, x: Tensor) -> Tensor:
        return self.apply("SOFTMAX", [x], x.shape, ("SoftmaxOptions", {"beta": 1.0}))

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return self.apply("GELU", [x], x.shape, ("GeluOptions", {"approximate": True}))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        if len(parts) > _MOST_PARTS:
            step = -(-len(parts) // _MOST_PARTS)
            parts = [self.concat(parts[at : at + step], axis) for at in range(0, len(parts), step)]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.apply("CONCATENATION", parts, tuple(shape), ("ConcatenationOptions", {"axis": axis % len(shape)}))

    def slice(self, x: Tensor, axis: int, start: int, stop: int | None = None) -> Tensor:
        """Python's `x[start:stop]` along one axis. The other axes stay whole, whatever their size at run time."""
        rank = len(x.shape)
        axis %= rank
        begin = [0] * rank
        begin[axis] = start
        end = [0] * rank
        end[axis] = stop or 0
        shape = list(x.shape)
        shape[axis] = len(range(x.shape[axis])[start:stop])
        whole = sum(1 << a for a in range(rank) if a != axis)
        masks = {"beginMask": whole, "endMask": whole | (stop is None) << axis}
        inputs = [x, self.integers(begin), self.integers(end), self.integers([1] * rank)]
        result = self.apply("STRIDED_SLICE", inputs, tuple(shape), ("StridedSliceOptions", masks))
        if rank == 2 and axis == 1:
            result.columns_of = x, start
        return result

    def matmul(self, x: Tensor, y: Tensor, transpose_y: bool = False) -> Tensor:
        depth, columns = y.shape[:-3:-1] if transpose_y else y.shape[-2:]
        assert x.shape[-1] == depth, f"cannot multiply {x.shape} by {y.shape}"
        shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], columns)
        return self.apply("BATCH_MATMUL", [x, y], shape, ("BatchMatMulOptions", {"adjY": transpose_y}))

    def linear(self, x: Tensor, weight: Array | Stored, bias: Array | None = None) -> Tensor:
        """x @ weight.T + bias. With integer weights, XNNPACK quantises each row of x to 8 bits as it runs."""
        assert x.shape[-1] == weight.shape[1], f"cannot multiply {x.shape} by {weight.shape}"
        inputs = [x, self.constant(weight), None if bias is None else self.constant(bias)]
        options = {"keepNumDims": True, "asymmetricQuantizeInputs": weight.dtype in ("int8", "int4")}
        shape = (*x.shape[:-1], weight.shape[0])
        return self.apply("FULLY_CONNECTED", inputs, shape, ("FullyConnectedOptions", options))

    def linear_for_gpu(self, x: Tensor, weight: Stored, bias: Array | None = None) -> Tensor:
        """The same, with scales that float16 can hold. The rest of each multiplies the result."""
        if weight.dtype == "float32":
            return self.linear(x, weight, bias)
        self.constant(weight).scales = Scales(weight, "raised")
        result = self.linear(x, weight) * Tensor(self, (1, weight.shape[0]), "float32", data=Scales(weight, "rest"))
        return result if bias is None else result + bias

    def pad(self, x: Tensor, axis: int, before: int, after: int) -> Tensor:
        """With zeros."""
        amounts = np.zeros((len(x.shape), 2), np.int32)
        amounts[axis] = before, after
        return self.apply("PAD", [x, self.constant(amounts)], tuple((x.shape + amounts.sum(axis=1)).tolist()))

    def convolve(self, x: Tensor, kernel: Array, bias: Array, stride: int = 1) -> Tensor:
        """x: [batch, height, width, 1 or channels]. kernel: [channels, height, width]. There is no padding."""
        sides = ((side - taps) // stride + 1 for side, taps in zip(x.shape[1:3], kernel.shape[1:], strict=True))
        options = {"padding": _VALID, "strideH": stride, "strideW": stride}
        if x.shape[3] == 1:
            code = "CONV_2D"
            table = "Conv2DOptions"
            weight = kernel[..., None]
        else:
            code = "DEPTHWISE_CONV_2D"
            table = "DepthwiseConv2DOptions"
            weight = kernel.transpose(1, 2, 0)[None]
            options["depthMultiplier"] = 1
        inputs = [x, self.constant(weight), self.constant(bias)]
        return self.apply(code, inputs, (x.shape[0], *sides, len(kernel)), (table, options))

    def lookup(self, ids: Tensor, table: Stored) -> Tensor:
        """Rows of the table, as float32. It runs outside XNNPACK."""
        return self.apply(
            "EMBEDDING_LOOKUP", [ids, self.constant(table)], (*ids.shape, table.shape[1]), None, "float32"
        )

    def gather(self, ids: Tensor, table: Stored) -> Tensor:
        """The same, for a float32 table."""
        options = "GatherOptions", {"axis": 0}
        return self.apply("GATHER", [self.constant(table), ids], (*ids.shape, table.shape[1]), options)
