"""The passes that every speech model goes through."""

from collections.abc import Collection

from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops import Linear, Node, Shift
from everlite_export._ops.network import Network, Seq2SeqNetwork
from everlite_export._passes import basis, fold, quantize
from everlite_export._tflite.graph import DType, Stored


def _fold_shifts(network: Network) -> None:
    """Moves a norm's bias into those of the products that read it. Its gain stays, since it tames their inputs."""
    for node in network.nodes():
        readers = [user for user in network.users[node] if isinstance(user, Linear)]
        if isinstance(node, Shift) and readers == network.users[node]:
            for reader in readers:
                reader.shift_inputs(node.offsets)
            network.replace(node, node.inputs[0])


def run_speech_passes(network: Network, weights: DType, delicate: Collection[Node] = ()) -> dict[Matrix, Stored]:
    """The outliers in the inputs of int4 products are spread, and so are those of int8 ones among `delicate`."""
    fold.fold_scales(network)
    if isinstance(network, Seq2SeqNetwork):
        _fold_shifts(network)
    types = quantize.speech_types(network, weights)
    spread = {matrix for matrix, dtype in types.items() if dtype == "int4"}
    spread |= {node.matrix for node in delicate if isinstance(node, Linear) and types[node.matrix] == "int8"}
    basis.spread_outliers(network, spread)
    return quantize.round_all(quantize.speech_types(network, weights))  # of the matrices as they are now
