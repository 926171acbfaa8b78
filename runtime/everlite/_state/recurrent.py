"""What recurrent layers remember: matrices as they stood at a checkpoint, and a log of the rows read since.

A step only reads this, and a commit only appends to the log. So drafts and interrupts need no undoing, and a rewind
within the log is free. When the log is full, its older rows are folded into new matrices.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from everlite._native import kernels
from everlite._native.litert import zeros
from everlite._state.state import fill
from everlite.common.arrays import Array
from everlite.format.recurrence import Recurrence

KEPT_ROWS = 32  # stay in the log at a fold, so a rewind can always go back that far
LOG_ROWS = 2 * KEPT_ROWS  # the log is folded when it has so many
_MOST_ROWS = 1024  # in a saved log; none is longer than a prefill chunk and LOG_ROWS
_PREFIX = "recurrent_"  # begins the names of its arrays
_MATRICES = _PREFIX + "matrices"
_START = _PREFIX + "start"


def bytes_of(recurrence: Recurrence, capacity: int = LOG_ROWS) -> int:
    floats = sum(log.layers * log.heads * (log.lead + capacity) * log.size for log in recurrence.logs)
    if recurrence.scans:
        floats += math.prod(recurrence.scans.shape)
    return 4 * floats


def fold(out: Array, matrices: Array, logs: Mapping[str, Array], count: int) -> None:
    """out: the matrices after the first `count` rows of the logs. All have the layers on their first axis."""
    decays = logs["decays"][:, :, :count]
    # What is left of the checkpoint and of each row's term, at the end.
    left = np.ones((*decays.shape[:2], count + 1, 1), np.float32)
    left[:, :, :count] = np.cumprod(decays[:, :, ::-1], axis=2)[:, :, ::-1]
    group = matrices.shape[1] // logs["keys"].shape[1]
    for layer, result in enumerate(out):
        keys = logs["keys"][layer, :, :count].repeat(group, axis=0)
        np.matmul(keys.swapaxes(1, 2), logs["deltas"][layer, :, :count] * left[layer, :, 1:], out=result)
        result += matrices[layer] * left[layer, :, :1]


class RecurrentLog:
    """Only its rows ever change. Its owner knows how many of them count."""

    def __init__(self, recurrence: Recurrence, start: int = 0, capacity: int = LOG_ROWS) -> None:
        self.recurrence = recurrence
        self.start = start  # tokens before the checkpoint
        self.capacity = capacity  # rows
        self.nbytes = bytes_of(recurrence, capacity)
        self.matrices = zeros(1, recurrence.scans.shape)[0] if recurrence.scans else None
        # [layers, heads, lead + capacity, size]
        self.logs = {
            log.name: zeros(1, (log.layers, log.heads, log.lead + capacity, log.size))[0] for log in recurrence.logs
        }

    @functools.cached_property
    def for_kernels(self) -> kernels.Log:
        return kernels.Log(self.recurrence, self.capacity, self.matrices, self.logs)

    def write(self, length: int, rows: Sequence[Array]) -> None:
        """rows: for each log, [layers, heads, count, size], of the tokens after the first `length`."""
        for log, new in zip(self.recurrence.logs, rows, strict=True):
            first = log.lead + length - self.start
            self.logs[log.name][:, :, first : first + new.shape[2]] = new

    def folded(self, start: int, length: int, capacity: int, table: kernels.StepTable | None) -> "RecurrentLog":
        """The same `length` tokens, with the checkpoint at `start`. With a table, our kernels do the work."""
        new = RecurrentLog(self.recurrence, start, capacity)
        count = start - self.start
        for name, rows in self._rows(length).items():
            new.logs[name][:, :, : rows.shape[2] - count] = rows[:, :, count:]
        if new.matrices is None or self.matrices is None:
            return new
        if table:
            table.fold(new.matrices, self.for_kernels, count)
        else:
            fold(new.matrices, self.matrices, self.logs, count)
        return new

    def matrices_at(self, length: int, out: Array | None = None) -> Array:
        """The scans' matrices after that many tokens."""
        assert self.matrices is not None
        if out is None:
            out = np.empty_like(self.matrices)
        fold(out, self.matrices, self.logs, length - self.start)
        return out

    def _rows(self, length: int) -> dict[str, Array]:
        return {log.name: self.logs[log.name][:, :, : log.lead + length - self.start] for log in self.recurrence.logs}

    def export(self, length: int) -> dict[str, Array]:
        arrays = {_PREFIX + name: rows for name, rows in self._rows(length).items()}
        arrays[_START] = np.array([self.start], np.int64)
        if self.matrices is not None:
            arrays[_MATRICES] = self.matrices
        return arrays

    @classmethod
    def loaded(cls, recurrence: Recurrence, length: int, arrays: Mapping[str, Array]) -> "RecurrentLog":
        """Raises ValueError if the arrays do not fit."""
        start = np.zeros(1, np.int64)
        fill({_START: start}, arrays)
        rows = length - int(start[0])
        if not 0 <= rows <= min(length, _MOST_ROWS):
            raise ValueError(f"{_START} is out of range")
        log = cls(recurrence, int(start[0]), max(LOG_ROWS, rows))
        fill(log.export(length), arrays)
        return log
