"""Signatures whose integer products are everlite's own kernel, which reads each matrix directly from the file.

The kernel also does the operations on both sides of a product, so a layer of Llama leaves XNNPACK nothing.
"""

import struct
from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite.format.manifest import DIRECT, LINEAR
from everlite_export import _ops as ops
from everlite_export._ops.activation import GATES
from everlite_export._ops.experts import sylvester
from everlite_export._ops.network import Network
from everlite_export._targets.lowering import Lowering, State, Weights
from everlite_export._tflite.graph import Stored, Tensor

NO_NORM = -1.0
MOST_CHANNELS = 1 << 16


@dataclass
class _Rows:
    """A product's input, as what the kernel is given and what it does to that."""

    source: Tensor
    column: int = 0
    up_column: int = -1
    gate: tuple[float, float] = (0, 0)
    epsilon: float = NO_NORM
    gains: Array | None = None
    block: int = 1


def is_hadamard(matrix: Array) -> bool:
    """Whether it is Sylvester's matrix, with a factor for each row."""
    size = len(matrix)
    return matrix.shape == sylvester(size).shape and np.array_equal(matrix, matrix[:, :1] * sylvester(size))


class DirectLowering(Lowering):
    def __init__(self, name: str, network: Network, weights: Weights, fused: bool = True) -> None:
        super().__init__(DIRECT + name, network, weights, fused)
        self._operands: dict[Tensor, tuple[_Rows, Stored, Array | None]] = {}  # of each product

    def _lower(self, node: ops.Node, state: State) -> Tensor:
        if isinstance(node, ops.Add) and node.inputs[1].width == node.width:
            for term, other in (node.inputs[::-1], node.inputs):
                if self.values[term] in self._operands and len(self._users[term]) == 1:
                    return self._apply(*self._operands[self.values[term]], residual=self.values[other])
        return super()._lower(node, state)

    def _multiply(self, source: ops.Node, weight: Stored, bias: Array | None) -> Tensor:
        if weight.dtype == "float32" or source.width > MOST_CHANNELS:
            return super()._multiply(source, weight, bias)
        operands = self._peeled(source), weight, bias
        product = self._apply(*operands)
        self._operands[product] = operands
        return product

    def _is_computed(self, node: ops.Node) -> bool:
        """In this signature, as against given to it."""
        return all(source in self.values for source in node.inputs)

    def _peeled(self, node: ops.Node) -> _Rows:
        """Leaves the kernel a Hadamard transform, the gains before it, and a norm and a gated unit before those."""
        rows = _Rows(self.values[node])
        if isinstance(node, ops.Mix) and is_hadamard(node.matrix) and self._is_computed(node):
            rows.block = len(node.matrix)
            rows.gains = np.resize(node.matrix[:, 0], node.width)
            node = node.inputs[0]
        while isinstance(node, ops.Scale) and self._is_computed(node):
            rows.gains = node.factors if rows.gains is None else rows.gains * node.factors
            node = node.inputs[0]
        if type(node) is ops.RMSNorm and node.size == node.width and self._is_computed(node):
            rows.epsilon = node.eps
            node = node.inputs[0]
        rows.source, rows.column = self.values[node].place
        match node:
            case ops.Multiply(inputs=[ops.Activation(kind=kind, inputs=[gate]), up]) if self._is_computed(node):
                matrix, column = self.values[gate].place
                up_matrix, up_column = self.values[up].place
                if kind in GATES and matrix is up_matrix and gate.width == up.width:
                    rows.source = matrix
                    rows.column = column
                    rows.up_column = up_column
                    rows.gate = GATES[kind]
        return rows

    def _apply(self, rows: _Rows, weight: Stored, bias: Array | None, residual: Tensor | None = None) -> Tensor:
        g = self.graph
        constants = [None if row is None else g.constant(row.astype(np.float32)[None]) for row in (rows.gains, bias)]
        optional = [*constants, residual]
        integers = weight.bits, rows.column, rows.up_column, rows.block, *map(bool, optional)
        settings = struct.pack("<7i3f", *integers, *rows.gate, rows.epsilon)
        inputs = [rows.source, g.settings(settings), g.bytes_of(weight), g.scales_of(weight), *filter(None, optional)]
        return g.apply(LINEAR, inputs, (rows.source.shape[0], weight.shape[0]))
