"""A mixture of experts, as our kernel and in built-in operators. Both read only the chosen experts."""

import struct
from collections.abc import Sequence

import numpy as np

from everlite.format.manifest import EXPERTS
from everlite_export import _ops as ops
from everlite_export._ops.activation import FUNCTIONS, GATES
from everlite_export._ops.experts import sylvester
from everlite_export._tflite.graph import Stored, Tensor

_EXPANDED_BYTES = 256 << 20  # of float32 copies of experts, in one step of built-in operators
_TAKEN = 1e30


def portable_rows(nodes: Sequence[ops.Node]) -> int | None:
    """The most rows that a step of built-in operators should have. Each row expands its own experts to float32."""
    sizes = [12 * node.routing.top_k * node.size * node.width for node in nodes if isinstance(node, ops.Experts)]
    if not sizes:
        return None
    return max(1, _EXPANDED_BYTES // max(sizes))


def lower_fused(node: ops.Experts, x: Tensor, logits: Tensor, matrices: Sequence[Stored]) -> Tensor:
    g = x.graph
    routing = node.routing
    bias = np.zeros(node.count) if routing.bias is None else routing.bias
    switches = routing.score == "sigmoid", routing.bias is not None, routing.normalise
    integers = *(matrix.bits for matrix in matrices), routing.top_k, *switches, node.block
    settings = struct.pack("<8i3f", *integers, routing.epsilon, *GATES[node.activation])
    inputs = [x, logits, g.settings(settings), g.constant(bias.astype(np.float32)[None])]
    for matrix in matrices:
        inputs += g.bytes_of(matrix), g.scales_of(matrix)
    return g.apply(EXPERTS, inputs, x.shape)


def _route(routing: ops.Routing, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts, as floats, and their weights: both [rows, top_k]."""
    g = logits.graph
    scores = g.unary("LOGISTIC", logits) if routing.score == "sigmoid" else g.softmax(logits)
    merits = logits if routing.bias is None else scores + routing.bias
    experts = []
    weights = []
    for _ in range(routing.top_k):
        best = g.cast(g.argmax(merits), "float32").reshape(-1, 1)
        one_hot = g.unary("RELU", g.unary("ABS", best - np.arange(logits.shape[1])) * -1 + 1)
        experts.append(best)
        weights.append(g.reduce("SUM", scores * one_hot))
        merits -= one_hot * _TAKEN
    chosen = g.concat(weights, 1)
    if routing.normalise:
        chosen /= g.reduce("SUM", chosen) + routing.epsilon
    return g.concat(experts, 1), chosen


def lower_portable(node: ops.Experts, x: Tensor, logits: Tensor, matrices: Sequence[Stored]) -> Tensor:
    g = x.graph
    top_k = node.routing.top_k
    experts, weights = _route(node.routing, logits)
    indices = g.cast(experts, "int32").reshape(-1, 1)

    def gathered(matrix: Stored) -> Tensor:
        """[rows * top_k * an expert's rows, columns]."""
        rows = matrix.shape[0] // node.count
        return g.lookup((indices * rows + np.arange(rows)).reshape(-1), matrix)

    def project(matrix: Stored) -> Tensor:
        stacked = gathered(matrix).reshape(-1, top_k * node.size, node.width)
        return g.matmul(x.reshape(-1, 1, node.width), stacked, transpose_y=True)

    gate, up, down = matrices
    units = FUNCTIONS[node.activation].lower(project(gate)) * project(up)
    if node.block > 1:
        units = g.linear(units.reshape(-1, node.block), sylvester(node.block))
    stacked = gathered(down).reshape(-1, node.width, node.size)
    results = g.matmul(units.reshape(-1, 1, node.size), stacked, transpose_y=True)
    return g.matmul(weights.reshape(-1, 1, top_k), results.reshape(-1, top_k, node.width)).reshape(-1, node.width)
