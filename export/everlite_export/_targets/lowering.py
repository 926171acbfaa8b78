"""What every target shares: the walk over a network, the stateless operations, and the weights."""

import functools
from collections.abc import Mapping

import numpy as np

from everlite.common.arrays import Array
from everlite_export import _ops as ops
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops.network import Network
from everlite_export._targets import experts
from everlite_export._tflite.graph import Graph, Stored, Tensor, stack


class Weights:
    """A network's matrices as the file holds them. Signatures that are lowered with one `Weights` share them."""

    def __init__(self, storage: Mapping[Matrix, Stored]) -> None:
        self._storage = storage
        self._stacks: dict[tuple[Matrix, ...], Stored] = {}
        self.side_by_side = functools.cache(experts.side_by_side)

    def of(self, *matrices: Matrix) -> Stored:
        """One above the other, as the same object each time."""
        if matrices not in self._stacks:
            self._stacks[matrices] = stack([self._storage[matrix] for matrix in matrices])
        return self._stacks[matrices]


class State:
    """How one signature of a target meets the runtime. It declares the inputs, and lowers the stateful operations.

    Operators that no output needs are pruned. So a target may fuse an operation with those before it, by reading
    their inputs from `values`.
    """

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} cannot lower {type(node).__name__}")


class Lowering:
    """Builds one signature."""

    def __init__(self, name: str, network: Network, weights: Weights, fused: bool = False) -> None:
        """If `fused`, the signature may use everlite's own operators."""
        self._fused = fused
        self.graph = Graph(name)
        self.values: dict[ops.Node, Tensor] = {}
        self._weights = weights
        network.nodes()
        self._users = network.users

    def run(self, root: ops.Node, state: State) -> Tensor:
        """Adds what `root` needs and the signature does not have yet."""
        for node in ops.ordered(root, known=self.values):
            if node not in self.values:
                self.values[node] = self._lower(node, state)
        return self.values[root]

    def _lower(self, node: ops.Node, state: State) -> Tensor:
        inputs = [self.values[source] for source in node.inputs]
        match node:
            case ops.Stateful():
                return state.lower(node, self.values)
            case ops.Embed():
                return node.lower(inputs[0], self._weights.of(node.matrix))
            case ops.Linear():
                return self._lower_with_siblings(node)
            case ops.Experts():
                lower = experts.lower_fused if self._fused else experts.lower_portable
                return lower(node, inputs[0], inputs[1], [self._weights.of(matrix) for matrix in node.matrices])
        assert isinstance(node, ops.Stateless)
        return node.lower(*inputs)

    def _lower_with_siblings(self, node: ops.Linear) -> Tensor:
        """Projections of one input become one product: the input is quantised once, and the threads meet once."""
        source = node.inputs[0]
        dtype = self._weights.of(node.matrix).dtype
        readers = [user for user in self._users[source] if isinstance(user, ops.Linear)]
        siblings = [reader for reader in readers if self._weights.of(reader.matrix).dtype == dtype]
        bias = None
        if any(sibling.bias is not None for sibling in siblings):
            bias = np.concatenate([sibling.bias_or_zeros() for sibling in siblings])
        product = self._multiply(source, self._weights.of(*(sibling.matrix for sibling in siblings)), bias)
        if len(siblings) == 1:
            return product
        start = 0
        for sibling in siblings:
            self.values[sibling] = self.graph.slice(product, 1, start, start + sibling.width)
            start += sibling.width
        return self.values[node]

    def _multiply(self, source: ops.Node, weight: Stored, bias: Array | None) -> Tensor:
        return self.graph.linear(self.values[source], weight, bias)


class GpuLowering(Lowering):
    """For a signature that a GPU may run in float16."""

    def _lower(self, node: ops.Node, state: State) -> Tensor:
        if isinstance(node, ops.RMSNorm):
            return node.lower(self.values[node.inputs[0]], scaled=True)
        if isinstance(node, ops.Experts):
            x, logits = (self.values[source] for source in node.inputs)
            gate, up, down = map(self._weights.of, node.matrices)
            return experts.lower_dense(node, x, logits, gate, up, self._weights.side_by_side(down, node.count))
        return super()._lower(node, state)

    def _multiply(self, source: ops.Node, weight: Stored, bias: Array | None) -> Tensor:
        return self.graph.linear_for_gpu(self.values[source], weight, bias)
