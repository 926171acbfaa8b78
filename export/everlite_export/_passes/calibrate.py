"""Quantises a network one matrix at a time, running text through the float model and the quantised one side by side."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from everlite import Error
from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops import Embed, Experts, Input, Linear, Node, ordered
from everlite_export._ops.network import POSITIONS, TOKENS, TextNetwork
from everlite_export._passes.quantize import packed
from everlite_export._passes.rounding import Rounder
from everlite_export._progress import progress
from everlite_export._tflite.graph import DType, Stored

_ROWS_PER_CHANNEL = 4  # the fewest for which an expert's inputs are more than chance


class _Rounded:
    """A matrix whose rounded bands wait on disk until the graph is written."""

    def __init__(self, matrix: Matrix, dtype: DType, prefix: Path) -> None:
        self.stored = Stored(matrix.name, matrix.shape, dtype, self._load)
        self._prefix = prefix
        self._paths: list[Path] = []

    def add(self, band: Array, rounder: Rounder) -> Array:
        """Rounds the next band, and returns what it then stands for."""
        integers, scales = rounder.round(band, self.stored.dtype)
        self._paths.append(self._prefix.with_name(f"{self._prefix.name}-{len(self._paths)}.npz"))
        np.savez(self._paths[-1], values=packed(integers, self.stored.dtype), scales=scales)
        return np.asarray(integers * scales[:, None])

    def _load(self) -> Iterator[tuple[Array, Array]]:
        for path in self._paths:
            with np.load(path) as band:
                yield band["values"], band["scales"]


def _round_linear(node: Linear, rounded: _Rounded, rounder: Rounder, x: list[Array], keep: bool) -> list[Array]:
    """With `keep`, returns the node's values in the float model and in the quantised one."""
    exact = []
    rough = []
    for band in node.matrix.bands():
        result = rounded.add(band, rounder)
        if keep:
            exact.append(band)
            rough.append(result)
    if not keep:
        return []
    return [node.evaluate(side, np.concatenate(bands)) for side, bands in zip(x, (exact, rough), strict=True)]


def _round_experts(
    node: Experts, rounded: list[_Rounded], rounder: Rounder, x: list[Array], logits: list[Array]
) -> list[Array]:
    """Each `down` minds the rows that choose it, and the nearest misses if those are too few to show its inputs."""
    rows = [side.reshape(-1, node.width) for side in x]
    merits = logits[0].reshape(-1, node.count)
    weights = [node.routing.weights(side.reshape(-1, node.count)) for side in logits]
    results = [np.zeros_like(side) for side in rows]
    for expert, (gate, up, down) in enumerate(node.each_expert()):
        sides = [(gate, up), (rounded[0].add(gate, rounder), rounded[1].add(up, rounder))]
        wanted = (weights[0][:, expert] > 0) | (weights[1][:, expert] > 0)
        wanted[np.argsort(-merits[:, expert])[: _ROWS_PER_CHANNEL * node.size]] = True
        units = [node.hidden(side[wanted], *matrices) for side, matrices in zip(rows, sides, strict=True)]
        downs = down, rounded[2].add(down, Rounder(*units))
        for result, weight, hidden, matrix in zip(results, weights, units, downs, strict=True):
            result[wanted] += weight[wanted, expert, None] * (hidden @ matrix.T)
    return [result.reshape(x[0].shape) for result in results]


def calibrate(network: TextNetwork, types: Mapping[Matrix, DType], ids: Array, scratch: Path) -> dict[Matrix, Stored]:
    """ids: [pieces, length]. Returns the matrices of the model's own products, whose files are in `scratch`."""
    order = ordered(network.logits)
    products = [node for node in order if isinstance(node, Experts) or (isinstance(node, Linear) and not node.exact)]
    order = order[: order.index(products[-1]) + 1]
    uses_left = Counter(source for node in order for source in node.inputs)
    values: dict[Node, list[Array]] = {}  # each in the float model, and in the quantised one
    storage: dict[Matrix, Stored] = {}
    given = {TOKENS: ids, POSITIONS: np.broadcast_to(np.arange(ids.shape[1]), ids.shape)}

    def new_rounded(matrix: Matrix) -> _Rounded:
        rounded = _Rounded(matrix, types[matrix], scratch / str(len(storage)))
        storage[matrix] = rounded.stored
        return rounded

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
            elif isinstance(node, Experts):
                matrices = [new_rounded(matrix) for matrix in node.matrices]
                values[node] = _round_experts(node, matrices, rounder(node.inputs[0]), *inputs)
                bar.update()
            elif isinstance(node, Linear) and not node.exact:
                needed = uses_left[node] > 0
                values[node] = _round_linear(node, new_rounded(node.matrix), rounder(node.inputs[0]), inputs[0], needed)
                bar.update()
            else:
                values[node] = [node.evaluate(*side) for side in zip(*inputs, strict=True)]
            uses_left.subtract(node.inputs)
            for source in node.inputs:
                if not uses_left[source]:
                    values.pop(source, None)
    return storage
