"""Rounds weights to integers, with one scale for each output channel."""

from collections.abc import Iterator

import numpy as np

from everlite_export._decoder.nodes import Embed, Linear, Network
from everlite_export._tflite.graph import Array, DType, Stored
from everlite_export._weights.matrix import Matrix


def matrices(network: Network) -> list[Matrix]:
    nodes = [node for node in network.nodes() if isinstance(node, Embed | Linear)]
    return list(dict.fromkeys(node.table if isinstance(node, Embed) else node.matrix for node in nodes))


def to_nearest(matrix: Matrix, dtype: DType) -> Stored:
    def bands() -> Iterator[tuple[Array, Array | None]]:
        for band in matrix.bands():
            if dtype == "float32":
                yield band, None
                continue
            scales = np.maximum(np.maximum(band.max(1), -band.min(1)), 1e-20) / 127
            yield np.rint(band / scales[:, None]).astype(np.int8), scales

    return Stored(matrix.name, matrix.shape, dtype, bands)
