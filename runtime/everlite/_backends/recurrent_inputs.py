"""What the signatures of built-in operators take for recurrent layers. docs/bundles.md describes each tensor."""

import numpy as np

from everlite._native.litert import Tensors, arrays_of
from everlite._state.recurrent import RecurrentLog
from everlite._state.ring import RowTree
from everlite.common.arrays import Array
from everlite.format.recurrence import Recurrence, halvings


def _halves(rows: int) -> Array:
    """[1 + halvings, rows, rows]. First the diagonal; then, for blocks of 2, 4, 8..., each one's lower left quarter."""
    row = np.arange(rows)[:, None]
    column = np.arange(rows)
    quarters = [((row ^ column) >> level == 1) & (row > column) for level in range(halvings(None))]
    return np.array([row == column, *quarters], np.float32)


class RecurrentInputs:
    def __init__(self, recurrence: Recurrence, batch_size: int, rows: int, rows_are_free: bool) -> None:
        self._recurrence = recurrence
        self._tensors: dict[str, Tensors] = {}
        convolutions = recurrence.convolutions
        if convolutions:
            lead = convolutions.taps - 1
            self._add("earlier", convolutions.layers, (batch_size, lead, convolutions.width), [0])
            self._add("back", lead, (batch_size, rows, lead + rows), [1, 2] if rows_are_free else [0])
        scans = recurrence.scans
        if scans:
            square_axes = [2, 3] if rows_are_free else [0]
            self._add("matrix", scans.layers, (batch_size, *scans.shape[1:]), [0])
            self._add("sees", 1, (batch_size, 1, rows, rows), square_axes)
            self._add("halves", 1 + halvings(None), (1, 1, rows, rows), square_axes)
            self._tensors["halves"].stack[:, 0, 0] = _halves(rows)
        self.tensors = list(self._tensors.values())
        self.arrays = arrays_of(self.tensors)

    def _add(self, name: str, count: int, shape: tuple[int, ...], free: list[int]) -> None:
        self._tensors[name] = Tensors.zeros([f"{name}_{index}" for index in range(count)], shape, free=free)

    def fill(self, batch_index: int, log: RecurrentLog, length: int, tree: RowTree) -> None:
        """For a sequence that has read `length` tokens."""
        self.fill_rows(batch_index, log, length, tree)
        if self._recurrence.scans:
            log.matrices_at(length, self._tensors["matrix"].stack[:, batch_index])

    def fill_rows(self, batch_index: int, log: RecurrentLog, length: int, tree: RowTree) -> None:
        """All but the matrices. Rows past the tree's see nothing."""
        own = {name: tensors.stack[:, batch_index] for name, tensors in self._tensors.items() if name != "halves"}
        logged = length - log.start
        count = len(tree.depths)
        if self._recurrence.convolutions:
            lead = self._recurrence.convolutions.taps - 1
            own["earlier"][...] = log.logs["inputs"][:, 0, logged : logged + lead]
            own["back"][...] = 0
            # Among the earlier rows and then the step's own, the one that each follows.
            before = np.concatenate([np.arange(lead) - 1, lead + tree.parents])
            sources = lead + np.arange(count)
            for picks in own["back"]:
                sources = before[sources]
                picks[np.arange(count), sources] = 1
        if self._recurrence.scans:
            own["sees"][...] = 0
            own["sees"][0, 0, :count, :count] = tree.sees
