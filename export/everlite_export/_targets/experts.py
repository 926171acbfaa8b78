"""A mixture of experts. Our kernel and the built-in operators read only the chosen experts; the GPU reads all."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from everlite.common.arrays import Array
from everlite.format.manifest import EXPERTS
from everlite_export import _ops as ops
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops.activation import FUNCTIONS, GATES
from everlite_export._ops.experts import sylvester
from everlite_export._passes import quantize
from everlite_export._tflite.graph import Stored, Tensor

_EXPANDED_BYTES = 256 << 20  # of float32 copies of experts, in one step of built-in operators
_TAKEN = 1e30
_TAKEN_HALF = 1e4  # for float16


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


def _scores_and_merits(routing: ops.Routing, logits: Tensor) -> tuple[Tensor, Tensor]:
    g = logits.graph
    scores = g.unary("LOGISTIC", logits) if routing.score == "sigmoid" else g.softmax(logits)
    return scores, logits if routing.bias is None else scores + routing.bias


def _route(routing: ops.Routing, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts, as floats, and their weights: both [rows, top_k]."""
    g = logits.graph
    scores, merits = _scores_and_merits(routing, logits)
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


def side_by_side(down: Stored, count: int) -> Stored:
    """[count * width, size] as [width, count * size]. A row has one scale for all experts, so int4 becomes int8."""
    width = down.shape[0] // count

    def bands() -> Iterator[Array]:
        stacked = np.concatenate(list(quantize.restored(down)))
        yield stacked.reshape(count, width, -1).transpose(1, 0, 2).reshape(width, -1)

    matrix = Matrix(f"{down.name}, side by side", (width, count * down.shape[1]), bands)
    return quantize.to_nearest(matrix, "float32" if down.dtype == "float32" else "int8")


def _route_densely(routing: ops.Routing, logits: Tensor) -> Tensor:
    """[rows, experts], with zeros for those that a row does not choose. Experts of equal merit are chosen together."""
    g = logits.graph
    scores, merits = _scores_and_merits(routing, logits)
    chosen = []
    for _ in range(routing.top_k):
        chosen.append(g.unary("SIGN", merits - g.reduce("REDUCE_MAX", merits)) + 1)
        merits -= chosen[-1] * _TAKEN_HALF
    weights = scores * sum(chosen[1:], chosen[0])
    if routing.normalise:
        weights /= g.reduce("SUM", weights) + routing.epsilon
    return weights


def lower_dense(node: ops.Experts, x: Tensor, logits: Tensor, gate: Stored, up: Stored, down: Stored) -> Tensor:
    """`down` is side by side. The accelerator can gather no rows of a quantised matrix that signatures share."""
    g = x.graph
    units = FUNCTIONS[node.activation].lower(g.linear_for_gpu(x, gate)) * g.linear_for_gpu(x, up)
    units = units.reshape(-1, node.size) * _route_densely(node.routing, logits).reshape(-1, 1)
    if node.block > 1:
        units = g.linear(units.reshape(-1, node.block), sylvester(node.block))
    return g.linear_for_gpu(units.reshape(-1, node.count * node.size), down)
