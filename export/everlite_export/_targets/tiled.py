"""Signatures whose int8 products are everlite's kernel for AMX, which also does the LayerNorm or GELU before each."""

import struct
from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite.format.manifest import DIRECT, TILED_LINEAR
from everlite_export import _ops as ops
from everlite_export._ops.activation import GATES
from everlite_export._ops.network import Network
from everlite_export._targets.direct import MOST_CHANNELS, NO_NORM, is_hadamard
from everlite_export._targets.lowering import Lowering, State, Weights
from everlite_export._tflite.graph import Stored, Tensor

TILE_CHANNELS = 64
_TILE_OUTPUTS = 32
_LEAST_BLOCK = 16
_GATES = GATES | {"gelu": GATES["gelu_tanh"]}  # within 5e-4 of each other, far less than a step of int8


@dataclass(frozen=True)
class _Normed:
    """A value, as what the kernel is given, its LayerNorm, and the gains after that."""

    source: ops.Node
    epsilon: float
    gains: Array


def _peeled(node: ops.Node) -> _Normed:
    gains = np.ones(node.width, np.float32)
    while isinstance(node, ops.Scale):
        gains = gains * node.factors
        node = node.inputs[0]
    if isinstance(node, ops.LayerNorm) and node.size == node.width:
        return _Normed(node.inputs[0], node.eps, gains)
    return _Normed(node, NO_NORM, gains)


class TiledLowering(Lowering):
    """The products that do not fit the kernel stay XNNPACK's."""

    def __init__(self, name: str, network: Network, weights: Weights, fused: bool = True) -> None:
        super().__init__(DIRECT + name, network, weights, fused)
        self._operands: dict[Tensor, tuple[ops.Node, Stored, Array | None]] = {}  # of each product

    def _lower(self, node: ops.Node, state: State) -> Tensor:
        if isinstance(node, ops.Add) and node.inputs[1].width == node.width:
            residual, branch = node.inputs
            if self.values[branch] in self._operands and len(self._users[branch]) == 1:
                return self._apply(*self._operands[self.values[branch]], _peeled(residual))
        return super()._lower(node, state)

    def _multiply(self, source: ops.Node, weight: Stored, bias: Array | None) -> Tensor:
        outputs, channels = weight.shape
        if weight.dtype != "int8" or outputs % _TILE_OUTPUTS or channels % TILE_CHANNELS or channels > MOST_CHANNELS:
            return super()._multiply(source, weight, bias)
        product = self._apply(source, weight, bias)
        self._operands[product] = source, weight, bias
        return product

    def _row(self, values: Array) -> Tensor:
        return self.graph.constant(values.astype(np.float32)[None])

    def _apply(self, node: ops.Node, weight: Stored, bias: Array | None, residual: _Normed | None = None) -> Tensor:
        g = self.graph
        signs = np.ones(1)
        if isinstance(node, ops.Mix) and is_hadamard(node.matrix) and len(node.matrix) >= _LEAST_BLOCK:
            signs = node.matrix[:, 0]
            node = node.inputs[0]
        rows = _peeled(node)
        source = rows.source
        gate = 0.0, 0.0
        if isinstance(source, ops.Activation) and source.kind in _GATES:
            gate = _GATES[source.kind]
            source = source.inputs[0]
        x = self.values[source]
        settings = struct.pack("<3fif", *gate, rows.epsilon, len(signs), residual.epsilon if residual else NO_NORM)
        inputs = [x, g.settings(settings), g.bytes_of(weight), g.scales_of(weight)]
        inputs.append(self._row(rows.gains * np.resize(signs, node.width)))
        inputs.append(self._row(np.zeros(weight.shape[0]) if bias is None else bias))
        if residual:
            inputs += self.values[residual.source], self._row(residual.gains)
        return g.apply(TILED_LINEAR, inputs, (x.shape[0], weight.shape[0]))
