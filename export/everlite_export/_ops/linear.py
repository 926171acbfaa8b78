"""Operations that read a matrix."""

from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Change, Matrix
from everlite_export._ops.node import Input, Stateless
from everlite_export._tflite.graph import Stored, Tensor


@dataclass(eq=False)
class Embed(Stateless):
    """The rows of `matrix` that its input names."""

    matrix: Matrix
    exact: bool = False  # its rows stay float32

    @classmethod
    def of(cls, input_name: str, matrix: Matrix) -> "Embed":
        return cls([Input([], 1, input_name)], matrix.shape[1], matrix)

    def lower(self, ids: Tensor, weight: Stored) -> Tensor:
        return ids.graph.lookup(ids, weight)

    def evaluate(self, ids: Array) -> Array:
        result = np.empty((*ids.shape, self.width), np.float32)
        for start, band in self.matrix.placed_bands():
            here = (ids >= start) & (ids < start + len(band))
            result[here] = band[ids[here] - start]
        return result


@dataclass(eq=False)
class Linear(Stateless):
    matrix: Matrix
    bias: Array | None = None
    exact: bool = False  # its weights stay float32

    def change_outputs(self, change: Change) -> None:
        self.matrix = self.matrix.on_outputs(change)
        if self.bias is not None:
            self.bias = change(self.bias)

    def scale_outputs(self, factors: Array) -> None:
        self.matrix = self.matrix.scaled_rows(factors)
        if self.bias is not None:
            self.bias = self.bias * factors

    def shift_inputs(self, offsets: Array) -> None:
        """Changes the bias as if they were added to each row of the input."""
        shifts = [band @ offsets for band in self.matrix.bands()]
        self.bias = self.bias_or_zeros() + np.concatenate(shifts)

    def bias_or_zeros(self) -> Array:
        if self.bias is None:
            return np.zeros(self.width, np.float32)
        return self.bias

    def evaluate(self, x: Array, weights: Array | None = None) -> Array:
        """`weights` stand in for the matrix."""
        if weights is None:
            weights = self.matrix.whole()
        product: Array = (x.reshape(-1, x.shape[-1]) @ weights.T).reshape(*x.shape[:-1], -1)
        if self.bias is not None:
            product += self.bias
        return product


@dataclass(eq=False)
class Mix(Stateless):
    """Multiplies each run of `len(matrix)` channels by a small matrix that always stays float32."""

    matrix: Array  # [inputs, outputs]

    def lower(self, x: Tensor) -> Tensor:
        return x.graph.linear(x.reshape(-1, len(self.matrix)), self.matrix.T).reshape(-1, self.width)

    def evaluate(self, x: Array) -> Array:
        mixed: Array = x.reshape(-1, len(self.matrix)) @ self.matrix
        return mixed.reshape(*x.shape[:-1], self.width)
