"""Quantises a network one matrix at a time, running text through the float model and the quantised one side by side."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from everlite import Error
from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops import Embed, Input, Linear, Node, ordered
from everlite_export._ops.network import POSITIONS, TOKENS, TextNetwork
from everlite_export._passes.quantize import packed
from everlite_export._passes.rounding import Rounder
from everlite_export._progress import progress
from everlite_export._tflite.graph import DType, Stored


def _load(paths: list[Path]) -> Iterator[tuple[Array, Array]]:
    for path in paths:
        with np.load(path) as band:
            yield band["values"], band["scales"]


def _round(matrix: Matrix, dtype: DType, rounder: Rounder, prefix: Path, keep: bool) -> tuple[Stored, list[Array]]:
    """The result waits on disk until the graph is written. With `keep`, also returns the exact and rounded weights."""
    paths: list[Path] = []
    exact = []
    rough = []
    for band in matrix.bands():
        integers, scales = rounder.round(band, dtype)
        paths.append(prefix.with_name(f"{prefix.name}-{len(paths)}.npz"))
        np.savez(paths[-1], values=packed(integers, dtype), scales=scales)
        if keep:
            exact.append(band)
            rough.append(integers * scales[:, None])
    stored = Stored(matrix.name, matrix.shape, dtype, functools.partial(_load, paths))
    if not keep:
        return stored, []
    return stored, [np.concatenate(exact), np.concatenate(rough)]


def calibrate(network: TextNetwork, types: Mapping[Matrix, DType], ids: Array, scratch: Path) -> dict[Matrix, Stored]:
    """ids: [pieces, length]. Returns the matrices of the model's own products, whose files are in `scratch`."""
    order = ordered(network.logits)
    products = [node for node in order if isinstance(node, Linear)]
    order = order[: order.index(products[-1]) + 1]
    uses_left = Counter(source for node in order for source in node.inputs)
    values: dict[Node, list[Array]] = {}  # each in the float model, and in the quantised one
    storage: dict[Matrix, Stored] = {}
    given = {TOKENS: ids, POSITIONS: np.broadcast_to(np.arange(ids.shape[1]), ids.shape)}

    @functools.lru_cache(2)  # products of one input are near each other in the order
    def rounder(source: Node) -> Rounder:
        # The first token of a piece draws all idle attention, and its huge values would drown the other rows.
        exact, rough = (x[:, 1:].reshape(-1, source.width) for x in values[source])
        if not np.isfinite(rough).all():
            raise Error("the model's values overflow on the calibration text; check the checkpoint")
        return Rounder(exact, rough)

    with (
        progress("Calibrating", len(products), " matrices") as bar,
        np.errstate(all="ignore"),
    ):
        for node in order:
            inputs = [values[source] for source in node.inputs]
            if isinstance(node, Input):
                values[node] = [given[node.name]] * 2
            elif isinstance(node, Embed):
                values[node] = [node.evaluate(inputs[0][0])] * 2
            elif isinstance(node, Linear):
                matrix = node.matrix
                prefix = scratch / str(len(storage))
                needed = uses_left[node] > 0
                storage[matrix], weights = _round(matrix, types[matrix], rounder(node.inputs[0]), prefix, needed)
                values[node] = [node.evaluate(x, w) for w, x in zip(weights, inputs[0], strict=False)]
                bar.update()
            else:
                values[node] = [node.evaluate(*side) for side in zip(*inputs, strict=True)]
            uses_left.subtract(node.inputs)
            for source in node.inputs:
                if not uses_left[source]:
                    values.pop(source, None)
    return storage
