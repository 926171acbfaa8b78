"""Convolutions and scans in a bundle's text signatures. Their state comes in, and the rows for its log go out."""

import functools
import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from everlite import Error
from everlite.format import gpu
from everlite.format.layout import Signature
from everlite.format.manifest import CONVOLUTION, SCAN
from everlite.format.recurrence import Convolutions, Recurrence, Scans, halvings
from everlite_export import _ops as ops
from everlite_export._targets.rows import StepRows
from everlite_export._tflite.graph import Graph, Tensor


def recurrence_of(nodes: Sequence[ops.Node]) -> Recurrence | None:
    """The recurrent layers among `nodes`."""
    kernels = [node.kernel.shape for node in nodes if isinstance(node, ops.CausalConvolution)]
    scans = [(n.heads, n.key_heads, n.key_size, n.value_size) for n in nodes if isinstance(n, ops.Scan)]
    if not kernels and not scans:
        return None
    if len(set(kernels)) > 1 or len(set(scans)) > 1:
        raise Error("all of a model's convolutions must have one shape, and so must all its scans")
    try:
        convolutions = Convolutions(len(kernels), *kernels[0]) if kernels else None
        return Recurrence(convolutions, Scans(len(scans), *scans[0]) if scans else None)
    except ValueError as error:
        raise Error(f"{error}; check config.json") from None


class RecurrentLayers(StepRows):
    """In built-in operators."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        super().__init__(graph, signature)
        self._new_rows: dict[str, list[Tensor]] = defaultdict(list)  # for each log, of each layer
        self._new_shapes: dict[str, tuple[int, int]] = {}  # heads and size
        self._back = functools.cache(self._new_back)
        self._square = functools.cache(self._new_square)

    def _per_session(self, name: str, *shape: int) -> Tensor:
        return self.graph.input(name, (self.sessions, *shape), resizable=[] if self.signature.sessions else [0])

    def _new_back(self, index: int, lead: int) -> Tensor:
        """[sessions, rows, lead + rows]. It picks the row that stands `index + 1` before each."""
        free = [0] if self.signature.rows else [1, 2]
        return self.graph.input(f"back_{index}", (self.sessions, self.rows, lead + self.rows), resizable=free)

    def _new_square(self, name: str, per_session: bool) -> Tensor:
        """[sessions or 1, 1, rows, rows]."""
        free = [0] * per_session if self.signature.rows else [2, 3]
        return self.graph.input(name, (self.sessions if per_session else 1, 1, self.rows, self.rows), resizable=free)

    def _log(self, name: str, rows: Tensor, heads: int) -> None:
        self._new_rows[name].append(rows)
        self._new_shapes[name] = heads, rows.shape[1] // heads

    def convolve(self, node: ops.CausalConvolution, x: Tensor) -> Tensor:
        g = self.graph
        lead = node.kernel.shape[1] - 1
        earlier = self._per_session(f"earlier_{len(self._new_rows['inputs'])}", lead, node.width)
        self._log("inputs", x, 1)
        own = x.reshape(-1, self.rows, node.width) if self.signature.rows else x.reshape(1, -1, node.width)
        rows = g.concat([earlier, own], 1)
        result = x * node.kernel[:, lead] + node.bias
        for index in range(lead):
            result += g.matmul(self._back(index, lead), rows).reshape(-1, node.width) * node.kernel[:, lead - 1 - index]
        return result

    def scan(self, node: ops.Scan, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None) -> Tensor:
        """All the rows at once, as in Yang et al., Gated Delta Networks (2025), with a tree for the causal mask."""
        graph = self.graph
        name = self._matrix_name(len(self._new_rows["keys"]))
        matrix = self._per_session(name, node.heads, node.key_size, node.value_size)
        queries = self._for_each_head(node, q)
        keys = self._for_each_head(node, k)
        sees = self._square("sees_0", True)
        totals = self._totals(sees, g)
        differences = totals.transpose(0, 1, 3, 2) - totals
        between = graph.unary("EXP", graph.unary("NEG", graph.unary("RELU", differences))) * sees
        since_start = graph.unary("EXP", totals)

        deltas = self.by_head(v, node.value_size)
        if beta:
            strengths = self.by_head(beta, 1)
            deltas = (deltas - graph.matmul(keys, matrix) * since_start) * strengths
            deltas = self._solve(graph.matmul(keys * strengths, keys, transpose_y=True) * between, deltas)
        weights = graph.matmul(queries, keys, transpose_y=True) * between
        result = graph.matmul(queries, matrix) * since_start + graph.matmul(weights, deltas)
        self._advance(matrix, keys, deltas, totals)
        self._log("keys", k, node.key_heads)
        self._log("deltas", self.by_row(deltas) if beta else v, node.heads)
        self._log("decays", graph.unary("EXP", g), node.heads)
        return self.by_row(result)

    def _totals(self, sees: Tensor, g: Tensor) -> Tensor:
        """Of g, from the first row to each: [sessions, heads, rows, 1]."""
        return self.graph.matmul(sees, self.by_head(g, 1))

    def _matrix_name(self, layer: int) -> str:
        return f"matrix_{layer}"

    def _advance(self, matrix: Tensor, keys: Tensor, deltas: Tensor, totals: Tensor) -> None:
        """The runtime does it, from the log."""

    def _for_each_head(self, node: ops.Scan, x: Tensor) -> Tensor:
        """[sessions, heads, rows, key_size]."""
        group = node.heads // node.key_heads
        if group > 1:
            x = (x.reshape(-1, 1, node.key_size) * np.ones((group, 1))).reshape(-1, node.heads * node.key_size)
        return self.by_head(x, node.key_size)

    def _solve(self, lower: Tensor, right: Tensor) -> Tensor:
        """inverse(I + what lies below the diagonal of `lower`) @ right.

        The inverses of blocks on the diagonal give those of blocks twice as large. A power series would take as many
        products, but cancels badly when keys repeat.
        """
        if self.signature.rows == 1:
            return right
        g = self.graph
        inverse = (lower * self._square("halves_1", False)) * -1 + self._square("halves_0", False)
        for level in range(2, 1 + halvings(self.signature.rows)):
            corners = lower * self._square(f"halves_{level}", False)
            inverse -= g.matmul(g.matmul(inverse, corners), inverse)
        return g.matmul(inverse, right)

    def finish(self) -> None:
        for name, layers in self._new_rows.items():
            rows = self.graph.concat(layers, 1).reshape(-1, len(layers), *self._new_shapes[name])
            self.graph.output(f"new_{name}", rows, resizable=[0])


class ResidentRecurrentLayers(RecurrentLayers):
    """For the GPU. A scan also gives its matrix after a chain of rows, so that the next step needs no upload."""

    def _matrix_name(self, layer: int) -> str:
        return gpu.matrix_name(layer)

    def _totals(self, sees: Tensor, g: Tensor) -> Tensor:
        """The accelerator's products do not broadcast."""
        return self.graph.matmul(sees, g.reshape(1, 1, self.rows, -1)).transpose(0, 3, 2, 1)

    @functools.cached_property
    def _last_and_real(self) -> list[Tensor]:
        """Each [1, 1, rows, 1]: a one for the chain's last row, and for each row that is not padding."""
        return [self.graph.input(name, (1, 1, self.rows, 1)) for name in ("last", "real")]

    def _advance(self, matrix: Tensor, keys: Tensor, deltas: Tensor, totals: Tensor) -> None:
        g = self.graph
        last, real = self._last_and_real
        total = g.reduce("SUM", (totals * last).transpose(0, 1, 3, 2))
        left = g.unary("EXP", g.unary("NEG", g.unary("RELU", totals - total))) * real  # of each row's term, at the end
        terms = g.matmul(keys.transpose(0, 1, 3, 2), deltas * left)
        g.output(matrix.name, matrix * g.unary("EXP", total) + terms)


class FusedRecurrentLayers(RecurrentLayers):
    """In our kernels, which read the state and hand over the new rows themselves."""

    def _next_layer(self, operator_code: str) -> int:
        return sum(operator.code == operator_code for operator in self.graph.operators)

    def convolve(self, node: ops.CausalConvolution, x: Tensor) -> Tensor:
        g = self.graph
        source, column = x.place
        settings = g.settings(struct.pack("<2i", self._next_layer(CONVOLUTION), column))
        constants = [g.constant(np.ascontiguousarray(rows, np.float32)) for rows in (node.kernel.T, node.bias[None])]
        return g.apply(CONVOLUTION, [source, settings, *constants], x.shape)

    def scan(self, node: ops.Scan, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None) -> Tensor:
        graph = self.graph
        places = [x.place for x in (q, k, v, g)]
        sources = [source for source, _ in places]
        columns = [column for _, column in places]
        settings = graph.settings(struct.pack("<5i", self._next_layer(SCAN), *columns))
        width = graph.constant(np.zeros((1, node.width), np.float32))
        inputs = [*sources, settings, width]
        if beta is not None:
            inputs.append(beta)
        return graph.apply(SCAN, inputs, v.shape)
