"""Changes the basis of each product's inputs, so that rounding costs less. In float32 it changes nothing.

XNNPACK gives a whole row of inputs one scale, and we give a whole row of weights one, so a few large channels cost
all the others their precision. Two things even the channels out: a factor for each, which shares the imbalance
between inputs and weights, and then a Hadamard transform on each block of channels, which spreads what is left.
The residual stream keeps the checkpoint's own basis.
"""

import math
from collections.abc import Collection

import numpy as np

from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Change, Matrix
from everlite_export._ops import Activation, Attend, AttendContext, Embed, Experts, Linear, Mix, Multiply, Node, scaled
from everlite_export._ops.experts import sylvester
from everlite_export._ops.network import Network

_FOLDED_BLOCK = 128  # channels, for transforms that are folded into weights, or run once in a step
_SMALLEST_BLOCK = 32  # channels, for a transform that runs before each product
_WIDEST_FACTOR = 32


def hadamard(width: int, most: int) -> Array:
    """An orthogonal matrix whose entries are all equally large: the biggest up to `most` whose size divides `width`."""
    size = math.gcd(width, most)
    # Fixed, irregular signs: without them, an offset shared by all channels would pile up in the first.
    signs = np.where(np.arange(size) ** 3 % 251 % 2, -1, 1)
    return np.asarray(signs[:, None] * sylvester(size) / math.sqrt(size), np.float32)


def blockwise(matrix: Array) -> Change:
    return lambda x: (x.reshape(-1, len(matrix)) @ matrix).reshape(x.shape)


def _norms(matrices: list[Matrix]) -> tuple[Array, list[Array]]:
    """Of the columns, with every row made equally long, as its own scale will make it; and of each matrix's rows."""
    columns = np.zeros(matrices[0].shape[1])
    rows = []
    for matrix in matrices:
        parts = []
        for band in matrix.bands():
            squares = np.square(band)
            parts.append(squares.sum(axis=1))
            columns += (1 / (parts[-1] + 1e-20)) @ squares
        rows.append(np.sqrt(np.concatenate(parts)))
    return np.sqrt(columns), rows


def _tamed(factors: Array) -> Array:
    """Centred on 1 and bounded, since a dead channel would ask for a factor of zero or infinity."""
    centre = np.median(factors) or 1
    return np.asarray((factors / centre).clip(1 / _WIDEST_FACTOR, _WIDEST_FACTOR), np.float32)


def _mix_inputs(source: Node, readers: list[Linear], block: int) -> None:
    """Puts a Hadamard transform of `source` before the readers, and its inverse into their weights."""
    mix = hadamard(source.width, block)
    if len(mix) > 1:
        source = Mix([source], source.width, mix)
    for reader in readers:
        reader.matrix = reader.matrix.on_inputs(blockwise(mix))
        reader.inputs = [source]


class _Pass:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.row_norms: dict[Node, Array] = {}  # how large each output of a product tends to be
        # The transform's share of a step shrinks as the model widens, so wider models get larger blocks.
        self.block = min(max(_SMALLEST_BLOCK, 1 << (network.hidden.width // 32).bit_length()), _FOLDED_BLOCK)

    def values(self, attend: Attend, readers: list[Linear], values: Linear) -> None:
        """Attention is linear in its values, so their transform folds into the weights on both sides."""
        change = blockwise(hadamard(attend.head_dim, _FOLDED_BLOCK))
        values.change_outputs(change)
        for reader in readers:
            reader.matrix = reader.matrix.on_inputs(change)

    def shared(self, matrix: Matrix, readers: list[Embed | Linear]) -> None:
        """One table serves both ends, so each look-up is transformed back."""
        width = matrix.shape[1]
        mix = hadamard(width, _FOLDED_BLOCK)
        matrix = matrix.on_inputs(blockwise(mix))
        for reader in readers:
            reader.matrix = matrix
            if isinstance(reader, Linear):
                reader.inputs = [Mix(reader.inputs, width, mix)]
            else:
                self.network.replace(reader, Mix([reader], width, mix.T))

    def inputs(self, source: Node, readers: list[Linear]) -> None:
        columns, rows = _norms([reader.matrix for reader in readers])
        self.row_norms.update(zip(readers, rows, strict=True))
        unit = self.gated_unit(source)
        if unit:  # its size can be told from its weights, and its factor costs nothing at run time
            gate, up = unit
            factors = _tamed(np.sqrt(columns / (self.row_norms[gate] * self.row_norms[up] + 1e-20)))
            up.scale_outputs(factors)
        else:
            factors = _tamed(columns**0.75)
            source = scaled(source, factors)
        for reader in readers:
            reader.matrix = reader.matrix.scaled_columns(1 / factors)
        _mix_inputs(source, readers, self.block)

    def experts(self, node: Experts) -> None:
        """Their kernel rounds activations to 16 bits, so only the weights need evening out."""
        mix = hadamard(node.width, _FOLDED_BLOCK)
        node.inputs[0] = Mix(node.inputs[:1], node.width, mix)
        node.change_inputs(blockwise(mix))
        node.block = math.gcd(node.size, _FOLDED_BLOCK)
        node.down = node.down.on_inputs(blockwise(sylvester(node.block) / node.block))

    def gated_unit(self, node: Node) -> tuple[Linear, Linear] | None:
        """The two projections of `activation(gate) * up`, if `up` may be scaled."""
        match node:
            case Multiply(inputs=[Activation(inputs=[Linear() as gate]), Linear() as up]):
                measured = gate in self.row_norms and up in self.row_norms
                if measured and gate.width == up.width and self.alone(node, up):
                    return gate, up
        return None

    def own_values(self, node: Node) -> Linear | None:
        """The projection that gives an attention all its values, if that may be changed."""
        if not isinstance(node, Attend) or isinstance(node, AttendContext):
            return None
        values = node.inputs[2]
        if isinstance(values, Linear) and self.alone(node, values):
            return values
        return None

    def alone(self, *nodes: Node) -> bool:
        """Whether each has one user, so that it can be changed for that user's sake."""
        return all(len(self.network.users[node]) == 1 for node in nodes)


def _products_by_input(network: Network, without: Collection[Matrix] = ()) -> dict[Node, list[Linear]]:
    groups = {}
    for source in network.nodes():
        readers = [user for user in network.users[source] if isinstance(user, Linear) and user.matrix not in without]
        readers = [reader for reader in readers if not reader.exact]
        if readers:
            groups[source] = readers
    return groups


def change_basis(network: Network, with_factors: bool = True) -> None:
    """Expects the norms' gains to be folded into the weights."""
    nodes = network.nodes()
    shared = network.shared()
    groups = _products_by_input(network, without=shared)
    change = _Pass(network)
    for matrix, sharers in shared.items():
        change.shared(matrix, sharers)
    for source, readers in groups.items():
        values = change.own_values(source)
        if values:
            assert isinstance(source, Attend)
            change.values(source, readers, values)
        elif with_factors:
            change.inputs(readers[0].inputs[0], readers)  # not `source`, if that was a shared table's look-up
        else:
            _mix_inputs(readers[0].inputs[0], readers, _SMALLEST_BLOCK)
    for node in nodes:
        if isinstance(node, Experts):
            change.experts(node)


def spread_outliers(network: Network, matrices: Collection[Matrix]) -> None:
    """The Hadamard transform alone, before the products by those matrices."""
    for source, readers in _products_by_input(network).items():
        chosen = [reader for reader in readers if reader.matrix in matrices]
        if chosen:
            _mix_inputs(source, chosen, _SMALLEST_BLOCK)
