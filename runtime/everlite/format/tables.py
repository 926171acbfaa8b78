"""A bundle's `.npy` tables. They are mapped, since a step reads only a few rows."""

import io
import math
from typing import Literal

import numpy as np

from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.common.pinned import PinnedFile

_LONGEST_HEADER_BYTES = 1 << 14


class Table:
    def __init__(self, file: PinnedFile, shape: tuple[int, ...], kind: str) -> None:
        """`kind` is NumPy's letter for the elements."""
        mapping = file.map()
        header = io.BytesIO(file.unchanged(lambda: mapping[:_LONGEST_HEADER_BYTES]))
        misfit = Error(f"{file.path} does not fit its manifest; export the model again")
        try:
            np.lib.format.read_magic(header)
            found, by_columns, dtype = np.lib.format.read_array_header_1_0(header)
            values = np.frombuffer(mapping, dtype, math.prod(shape), header.tell())
        except ValueError:
            raise misfit from None
        if found != shape or dtype.kind != kind:
            raise misfit
        order: Literal["C", "F"] = "F" if by_columns else "C"
        self._open = [(file, values.reshape(shape, order=order))]  # a read holds a reference of its own

    def __getitem__(self, rows: int | slice | Array) -> Array:
        """A copy."""
        try:
            file, values = self._open[0]
        except IndexError:
            raise Error("the model is closed; load it again") from None
        return file.unchanged(lambda: np.array(values[rows]))

    def close(self) -> None:
        self._open.clear()
