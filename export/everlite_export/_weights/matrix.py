"""Weight matrices that are read and changed only when they are written."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._tflite.graph import Array

_BAND_VALUES = 1 << 21

Change = Callable[[Array], Array]  # a linear map along the last axis


def _band_rows(columns: int) -> int:
    return max(1, _BAND_VALUES // columns)


@dataclass(frozen=True, eq=False)
class Matrix:
    """[outputs, inputs], float32. `bands` yields the rows in order, some at a time."""

    name: str
    shape: tuple[int, int]
    bands: Callable[[], Iterator[Array]]

    @classmethod
    def stored(cls, files: TensorFiles, name: str, rows: range) -> "Matrix":
        columns = math.prod(files.shape(name)[1:])
        step = _band_rows(columns)

        def bands() -> Iterator[Array]:
            return (files.read(name, at, min(at + step, rows.stop)).reshape(-1, columns) for at in rows[::step])

        return cls(name, (len(rows), columns), bands)

    @classmethod
    def of(cls, name: str, values: Array) -> "Matrix":
        return cls(name, values.shape, lambda: iter([values]))

    def whole(self) -> Array:
        values, at = np.empty(self.shape, np.float32), 0
        for band in self.bands():
            values[at : at + len(band)] = band
            at += len(band)
        return values

    def some_rows(self, rows: Array) -> "Matrix":
        """`rows` rise."""

        def bands() -> Iterator[Array]:
            at = 0
            for band in self.bands():
                if len(here := rows[(rows >= at) & (rows < at + len(band))]):
                    yield band[here - at]
                at += len(band)

        return Matrix(f"{self.name}.some", (len(rows), self.shape[1]), bands)

    def some_columns(self, start: int, stop: int) -> "Matrix":
        return Matrix(self.name, (self.shape[0], stop - start), lambda: (band[:, start:stop] for band in self.bands()))

    def on_inputs(self, change: Change) -> "Matrix":
        """Applies `change` to each row."""
        return Matrix(self.name, self.shape, lambda: map(change, self.bands()))

    def scaled_columns(self, factors: Array) -> "Matrix":
        return self.on_inputs(lambda band: band * factors)

    def scaled_rows(self, factors: Array) -> "Matrix":
        def bands() -> Iterator[Array]:
            at = 0
            for band in self.bands():
                yield band * factors[at : at + len(band), None]
                at += len(band)

        return Matrix(self.name, self.shape, bands)

    def on_outputs(self, change: Change) -> "Matrix":
        """Applies `change` to each column, for which the whole matrix must be in memory."""

        def bands() -> Iterator[Array]:
            values, (rows, columns) = self.whole(), self.shape
            for at in range(0, columns, step := _band_rows(rows)):
                values[:, at : at + step] = change(values[:, at : at + step].T).T
            for at in range(0, rows, step := _band_rows(columns)):
                yield values[at : at + step]

        return Matrix(self.name, self.shape, bands)
