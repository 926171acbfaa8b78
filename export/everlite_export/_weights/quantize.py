"""Chooses each matrix's type, and rounds weights to the nearest integer, with one scale for each output channel."""

import math
from collections.abc import Iterator

import numpy as np

from everlite_export._decoder.nodes import Attend, Embed, Linear, Network
from everlite_export._tflite.graph import Array, DType, Stored
from everlite_export._weights.matrix import Matrix

LIMITS = {"int8": (-127, 127), "int4": (-8, 7)}
_CLIPS = np.linspace(1, 0.5, 11, dtype=np.float32)  # shares of a row's largest weight that int4 tries as its range


def choose_types(network: Network, weights: DType) -> dict[Matrix, DType]:
    """In an int4 model, the embedding, the head, the last tenth of the layers and a drafter stay int8.

    On SmolLM2 a weight there costs several times the divergence of one elsewhere, since nothing follows to mend it.
    """
    order = network.nodes()
    attends = [index for index, node in enumerate(order) if isinstance(node, Attend)]
    sensitive_from = attends[-math.ceil(len(attends) / 10)]
    types: dict[Matrix, DType] = {}
    for index, node in enumerate(order):
        if isinstance(node, Embed | Linear):
            matrix = node.matrix
            spared = isinstance(node, Embed) or index > sensitive_from or matrix.shape[1] % 2  # int4 packs in pairs
            types[matrix] = "int8" if weights == "int4" and spared else weights
    return types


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
    return integers if dtype == "int8" else (integers[:, ::2] & 15) | (integers[:, 1::2] << 4)


def to_nearest(matrix: Matrix, dtype: DType) -> Stored:
    def bands() -> Iterator[tuple[Array, Array | None]]:
        for band in matrix.bands():
            if dtype == "float32":
                yield band, None
                continue
            scales = row_scales(band, dtype)
            steps = band / scales[:, None]
            yield packed(np.rint(steps, out=steps).clip(*LIMITS[dtype], out=steps).astype(np.int8), dtype), scales

    return Stored(matrix.name, matrix.shape, dtype, bands)
