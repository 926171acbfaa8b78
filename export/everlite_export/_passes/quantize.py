"""Chooses each matrix's type, and rounds weights to the nearest integer, with one scale for each output channel."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops import Embed, Experts, Linear, Node, Stateful, ordered
from everlite_export._ops.network import Network
from everlite_export._tflite.graph import DType, Stored

LIMITS = {"int8": (-127, 127), "int4": (-8, 7)}
_CLIPS = np.linspace(1, 0.5, 11, dtype=np.float32)  # shares of a row's largest weight that int4 tries as its range


def _matrices(node: Node) -> Sequence[Matrix]:
    if isinstance(node, Embed | Linear):
        return [node.matrix]
    if isinstance(node, Experts):
        return node.matrices
    return []


def _types(network: Network, weights: DType, robust: Collection[Node]) -> dict[Matrix, DType]:
    """In an int4 model, only the products among `robust` are int4, and the other matrices stay int8."""
    types: dict[Matrix, DType] = {}
    for node in network.nodes():
        for matrix in _matrices(node):
            packs_in_pairs = matrix.shape[1] % 2 == 0
            fits_int4 = not isinstance(node, Embed) and node in robust and packs_in_pairs
            types[matrix] = weights
            if weights == "int4" and not fits_int4:
                types[matrix] = "int8"
            if isinstance(node, Embed | Linear) and node.exact:
                types[matrix] = "float32"
    return types


def text_types(network: Network, weights: DType) -> dict[Matrix, DType]:
    """int4 ends at the attention of the first layer among the last tenth. The head and a drafter come after it.

    On SmolLM2 a weight there costs several times the divergence of one elsewhere, since nothing follows to mend it.
    """
    layers = network.layer_outputs
    order = ordered(layers[-math.ceil(len(layers) / 10)])
    last_stateful = max(index for index, node in enumerate(order) if isinstance(node, Stateful))
    return _types(network, weights, set(order[:last_stateful]))


def speech_types(network: Network, weights: DType) -> dict[Matrix, DType]:
    """int4 is for the encoder's layers, which are nearly all of the model."""
    return _types(network, weights, set(ordered(network.hidden, known=network.boundaries[:1])))


def row_scales(values: Array, dtype: DType) -> Array:
    """int4 has so few steps that it pays to clip: each row takes the range with the least squared error."""
    low, high = LIMITS[dtype]
    widest: Array = np.maximum(np.maximum(values.max(1) / high, values.min(1) / low), 1e-20)
    if dtype == "int8":
        return widest
    errors = []
    for share in _CLIPS:
        steps = values / (widest * share)[:, None]
        steps -= np.rint(steps).clip(low, high)
        errors.append(np.einsum("ij,ij->i", steps, steps) * share**2)
    return np.asarray(widest * _CLIPS[np.argmin(errors, axis=0)])


def packed(integers: Array, dtype: DType) -> Array:
    """int8 values as the file holds them: for int4, two to a byte, the first in the low half."""
    if dtype == "int8":
        return integers
    return (integers[:, ::2] & 15) | (integers[:, 1::2] << 4)


def restored(weight: Stored) -> Iterator[Array]:
    """Its bands in float32."""
    for values, scales in weight.bands():
        if weight.dtype == "int4":
            halves = values.view(np.int8) << 4, values.view(np.int8)
            values = (np.stack(halves, axis=-1) >> 4).reshape(len(values), -1)
        yield values if scales is None else values * scales[:, None]


def to_nearest(matrix: Matrix, dtype: DType) -> Stored:
    def bands() -> Iterator[tuple[Array, Array | None]]:
        for band in matrix.bands():
            if dtype == "float32":
                yield band, None
                continue
            scales = row_scales(band, dtype)
            steps = band / scales[:, None]
            np.rint(steps, out=steps)
            steps.clip(*LIMITS[dtype], out=steps)
            yield packed(steps.astype(np.int8), dtype), scales

    return Stored(matrix.name, matrix.shape, dtype, bands)


def round_all(types: Mapping[Matrix, DType]) -> dict[Matrix, Stored]:
    return {matrix: to_nearest(matrix, dtype) for matrix, dtype in types.items()}
