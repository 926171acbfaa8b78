"""Rounding that minds the product instead of the weights (GPTQ; Frantar et al., 2022)."""

import numpy as np

from everlite.common.arrays import Array
from everlite_export._passes.quantize import LIMITS, row_scales
from everlite_export._tflite.graph import DType

_DAMPING = 0.02  # of the inputs' mean energy; keeps the result from leaning on chance correlations in the text
_CORRECTION = 0.5  # share of the earlier layers' error that a matrix tries to undo; less than all, for the same reason
_BLOCK = 32


class Rounder:
    """Rounds a column at a time, and moves each error onto the later columns whose inputs can stand in for it."""

    def __init__(self, exact: Array, rough: Array) -> None:
        """The inputs [rows, width] in the float model, and in the model as it is quantised so far."""
        gram = (rough.T @ rough).astype(np.float64)
        gram[np.diag_indices_from(gram)] += _DAMPING * gram.diagonal().mean() + 1e-20
        inverse = np.linalg.inv(gram)
        # Least squares: the change to any row of weights that brings its outputs on `rough` nearest to the true ones.
        self._correction = _CORRECTION * ((exact - rough).T @ rough) @ inverse.astype(np.float32)
        self._order = np.argsort(-gram.diagonal(), kind="stable")  # the loudest inputs first, while most can help
        lower = np.linalg.cholesky(inverse[np.ix_(self._order, self._order)])
        self._spread = (lower / lower.diagonal()).astype(np.float32)  # [later column, column]

    def round(self, weights: Array, dtype: DType) -> tuple[Array, Array]:
        """Integers [outputs, inputs] and scales [outputs]. Rows do not depend on each other."""
        weights = weights + weights @ self._correction
        scales = row_scales(weights, dtype)
        low, high = LIMITS[dtype]
        columns = np.ascontiguousarray((weights / scales[:, None]).T[self._order])
        integers = np.empty(columns.shape, np.int8)
        for start in range(0, len(columns), _BLOCK):
            stop = min(start + _BLOCK, len(columns))
            # A column that is done holds its error.
            columns[start:stop] -= self._spread[start:stop, :start] @ columns[:start]
            for at in range(start, stop):
                wanted = columns[at] - self._spread[at, start:at] @ columns[start:at]
                nearest = np.minimum(np.maximum(np.rint(wanted), low), high)
                integers[self._order[at]] = nearest
                columns[at] = wanted - nearest
        return np.ascontiguousarray(integers.T), scales
