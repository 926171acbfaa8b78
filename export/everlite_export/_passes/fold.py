"""Moves constant factors into the weights next to them, so that they cost nothing at run time."""

from collections.abc import Collection

import numpy as np

from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops import Add, Experts, Linear, Node, PositionScale, Rope, Scale, Shift
from everlite_export._ops.network import Network


def _absorb(network: Network, node: Node, scale: Scale) -> bool:
    """Makes `node` give its output times the factors, if that takes no new operation."""
    if len(network.users[node]) != 1:
        return False
    if isinstance(node, Linear | Experts):
        node.scale_outputs(scale.factors)
        return True
    if isinstance(node, Scale):
        node.factors = node.factors * scale.factors
        return True
    commutes = isinstance(node, Rope | PositionScale) and np.ptp(scale.factors) == 0
    return bool(commutes) and _absorb(network, node.inputs[0], scale)


def _can_take_in(user: Node, scale: Scale, shared: Collection[Matrix]) -> bool:
    if isinstance(user, Experts):
        return user.inputs[1] is not scale
    return isinstance(user, Linear) and user.matrix not in shared


def _take_in(reader: Node, factors: Array) -> None:
    if isinstance(reader, Experts):
        reader.change_inputs(lambda band: band * factors)
    elif isinstance(reader, Linear):
        reader.matrix = reader.matrix.scaled_columns(factors)


def fold_scales(network: Network) -> None:
    shared = network.shared()  # a head that shares its matrix must keep its weights as they are
    for node in network.nodes():
        if not isinstance(node, Scale):
            continue
        source = node.inputs[0]
        users = network.users[node]
        readers = [user for user in users if _can_take_in(user, node, shared)]
        follows_shared_head = isinstance(source, Linear) and source.matrix in shared
        if users and readers == users:
            for reader in readers:
                _take_in(reader, node.factors)
            network.replace(node, source)
        elif not follows_shared_head and _absorb(network, source, node):
            network.replace(node, source)


def _other_term(network: Network, user: Node, term: Node) -> Linear | None:
    """The projection that `user` adds to `term`, if nothing else reads that."""
    if not isinstance(user, Add):
        return None
    others = [node for node in user.inputs if node is not term and len(network.users[node]) == 1]
    return next((node for node in others if isinstance(node, Linear) and node.width == term.width), None)


def fold_post_norms(network: Network) -> None:
    """For a LayerNorm that feeds both a sublayer and the residual stream, as in BERT. Only the stream keeps a gain."""
    for shift in network.nodes():
        if not isinstance(shift, Shift) or not isinstance(shift.inputs[0], Scale):
            continue
        scale = shift.inputs[0]
        for user in network.users[shift]:
            branch = _other_term(network, user, shift)
            if isinstance(user, Linear):
                user.shift_inputs(shift.offsets)
                _take_in(user, scale.factors)
                user.inputs = list(scale.inputs)
            elif branch:
                branch.bias = branch.bias_or_zeros() + shift.offsets
                user.inputs = [scale, branch]
