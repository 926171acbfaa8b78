"""Weight matrices that are read and changed only when they are written, so that an export needs little memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite_export._checkpoint.tensors import TensorFiles

BAND_VALUES = 1 << 21  # in memory at once

Change = Callable[[Array], Array]  # a linear map along the last axis


def _band_ranges(rows: range, columns: int) -> Iterator[tuple[int, int]]:
    step = max(1, BAND_VALUES // columns)
    for start in rows[::step]:
        yield start, min(start + step, rows.stop)


@dataclass(frozen=True, eq=False)
class Matrix:
    """[outputs, inputs], float32. `bands` yields the rows in order, some at a time."""

    name: str
    shape: tuple[int, int]
    bands: Callable[[], Iterator[Array]]

    @classmethod
    def claimed(cls, files: TensorFiles, name: str, shape: tuple[int, ...]) -> "Matrix":
        """A whole tensor, which must have that shape. Its axes after the first are the inputs."""
        files.claim(name, shape)
        return cls.stored(files, name, range(shape[0]))

    @classmethod
    def stored(cls, files: TensorFiles, name: str, rows: range) -> "Matrix":
        columns = math.prod(files.shape(name)[1:])

        def bands() -> Iterator[Array]:
            for start, stop in _band_ranges(rows, columns):
                yield files.read(name, start, stop).reshape(-1, columns)

        return cls(name, (len(rows), columns), bands)

    @classmethod
    def stored_transposed(cls, files: TensorFiles, name: str, rows: range) -> "Matrix":
        """For a tensor [inputs, outputs]. Each band is gathered from all of the tensor's rows."""
        columns = files.shape(name)[0]
        tensor = cls.stored(files, name, range(columns))

        def bands() -> Iterator[Array]:
            for start, stop in _band_ranges(rows, columns):
                yield np.ascontiguousarray(tensor.some_columns(start, stop).whole().T)

        return cls(name, (len(rows), columns), bands)

    @classmethod
    def of(cls, name: str, values: Array) -> "Matrix":
        return cls(name, values.shape, lambda: iter([values]))

    def placed_bands(self) -> Iterator[tuple[int, Array]]:
        """Each band, after the index of its first row."""
        start = 0
        for band in self.bands():
            yield start, band
            start += len(band)

    def whole(self) -> Array:
        values = np.empty(self.shape, np.float32)
        for start, band in self.placed_bands():
            values[start : start + len(band)] = band
        return values

    def some_rows(self, rows: Array) -> "Matrix":
        """`rows` rise."""

        def bands() -> Iterator[Array]:
            for start, band in self.placed_bands():
                here = rows[(rows >= start) & (rows < start + len(band))]
                if len(here):
                    yield band[here - start]

        return Matrix(f"{self.name}.some", (len(rows), self.shape[1]), bands)

    def extended(self, rows: int) -> "Matrix":
        """To at least so many rows, with copies of its first."""
        missing = rows - self.shape[0]
        if missing <= 0:
            return self

        def bands() -> Iterator[Array]:
            yield from self.bands()
            first = next(self.bands())[:1]
            for start, stop in _band_ranges(range(missing), self.shape[1]):
                yield first.repeat(stop - start, axis=0)

        return Matrix(self.name, (rows, self.shape[1]), bands)

    def some_columns(self, start: int, stop: int) -> "Matrix":
        return Matrix(self.name, (self.shape[0], stop - start), lambda: (band[:, start:stop] for band in self.bands()))

    def on_inputs(self, change: Change) -> "Matrix":
        """Applies `change` to each row."""
        return Matrix(self.name, self.shape, lambda: map(change, self.bands()))

    def scaled_columns(self, factors: Array) -> "Matrix":
        return self.on_inputs(lambda band: band * factors)

    def scaled_rows(self, factors: Array) -> "Matrix":
        def bands() -> Iterator[Array]:
            for start, band in self.placed_bands():
                yield band * factors[start : start + len(band), None]

        return Matrix(self.name, self.shape, bands)

    def on_outputs(self, change: Change) -> "Matrix":
        """Applies `change` to each column, for which the whole matrix must be in memory."""
        rows, columns = self.shape

        def bands() -> Iterator[Array]:
            values = self.whole()
            for start, stop in _band_ranges(range(columns), rows):
                values[:, start:stop] = change(values[:, start:stop].T).T
            for start, stop in _band_ranges(range(rows), columns):
                yield values[start:stop]

        return Matrix(self.name, self.shape, bands)
