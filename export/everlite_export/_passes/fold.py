"""Moves constant factors into the weights next to them, so that they cost nothing at run time."""

import numpy as np

from everlite_export._ops import Linear, Node, PositionScale, Rope, Scale
from everlite_export._ops.network import Network


def _absorb(network: Network, node: Node, scale: Scale) -> bool:
    """Makes `node` give its output times the factors, if that takes no new operation."""
    if len(network.users[node]) != 1:
        return False
    if isinstance(node, Linear):
        node.scale_outputs(scale.factors)
        return True
    if isinstance(node, Scale):
        node.factors = node.factors * scale.factors
        return True
    commutes = isinstance(node, Rope | PositionScale) and np.ptp(scale.factors) == 0
    return bool(commutes) and _absorb(network, node.inputs[0], scale)


def fold_scales(network: Network) -> None:
    shared = network.shared()  # a head that shares its matrix must keep its weights as they are
    for node in network.nodes():
        if not isinstance(node, Scale):
            continue
        source = node.inputs[0]
        users = network.users[node]
        readers = [user for user in users if isinstance(user, Linear) and user.matrix not in shared]
        follows_shared_head = isinstance(source, Linear) and source.matrix in shared
        if users and readers == users:
            for reader in readers:
                reader.matrix = reader.matrix.scaled_columns(node.factors)
            network.replace(node, source)
        elif not follows_shared_head and _absorb(network, source, node):
            network.replace(node, source)
