"""Moves constant factors into the weights next to them, so that they cost nothing at run time."""

import numpy as np

from everlite_export._decoder.nodes import Linear, Network, Node, PositionScale, Rope, Scale


def _absorb(network: Network, node: Node, scale: Scale) -> bool:
    """Makes `node` give its output times the factors, if that takes no new operation."""
    if len(network.users[node]) != 1:
        return False
    if isinstance(node, Linear):
        node.scale_outputs(scale.factors)
    elif isinstance(node, Scale):
        node.factors = node.factors * scale.factors
    else:
        commutes = isinstance(node, Rope | PositionScale) and np.ptp(scale.factors) == 0
        return bool(commutes) and _absorb(network, node.inputs[0], scale)
    return True


def fold_scales(network: Network) -> None:
    tables = network.shared()
    for node in network.nodes():
        if not isinstance(node, Scale):
            continue
        source, users = node.inputs[0], network.users[node]
        # A head that shares its matrix must keep its weights as they are.
        readers = [user for user in users if isinstance(user, Linear) and user.matrix not in tables]
        if users and readers == users:
            for reader in readers:
                reader.matrix = reader.matrix.scaled_columns(node.factors)
        elif (isinstance(source, Linear) and source.matrix in tables) or not _absorb(network, source, node):
            continue
        network.replace(node, source)
