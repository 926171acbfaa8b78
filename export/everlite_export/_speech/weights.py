"""A speech checkpoint's tensors as parts of a graph. Each is stored once, however many signatures use it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._tflite.graph import Array, DType, Stored, Tensor, stack
from everlite_export._weights import basis, quantize
from everlite_export._weights.matrix import Matrix

_EPSILON, _INT4_BLOCK = 1e-5, 32


class Weights:
    def __init__(self, files: TensorFiles, dtype: DType) -> None:
        self.files, self._dtype = files, dtype
        self._stored: dict[str, Stored] = {}
        self.tensor = functools.cache(self._read)

    def _read(self, name: str, *shape: int) -> Array:
        self.files.claim(name, shape)
        return self.files.read(name)

    def matrix(self, name: str, *shape: int) -> Matrix:
        self.files.claim(name, shape)
        return Matrix.stored(self.files, name, range(shape[0]))

    def once(self, name: str, build: Callable[[], Stored]) -> Stored:
        if name not in self._stored:
            self._stored[name] = build()
        return self._stored[name]

    def table(self, matrix: Matrix) -> Stored:
        return self.once(
            matrix.name, lambda: quantize.to_nearest(matrix, "int8" if self._dtype == "int4" else self._dtype)
        )

    def product(self, x: Tensor, matrices: Sequence[Matrix], bias: Array | None, bulk: bool = False) -> Tensor:
        """By the matrices, one above the other. Only the `bulk` of them, in the encoder's layers, can be int4."""
        width = x.shape[1]
        dtype: DType = "int8" if self._dtype == "int4" and (not bulk or width % 2) else self._dtype
        if dtype == "int4":  # so few steps need the outliers spread
            mix = basis.hadamard(width, _INT4_BLOCK)
            x = x.graph.linear(x.reshape(-1, len(mix)), mix.T).reshape(-1, width)
            matrices = [matrix.on_inputs(basis.blockwise(mix)) for matrix in matrices]
        stored = self.once(matrices[0].name, lambda: stack([quantize.to_nearest(m, dtype) for m in matrices]))
        return x.graph.linear(x, stored, bias)

    def linear(
        self, x: Tensor, name: str, width: int, bias: bool = True, *, factor: float = 1, kernel: Sequence[int] = ()
    ) -> Tensor:
        """`kernel` is the trailing ones in the shape of a pointwise convolution."""
        matrix = self.matrix(f"{name}.weight", width, x.shape[1], *kernel)
        if factor != 1:
            matrix = matrix.scaled_rows(np.full(width, factor, np.float32))
        offsets = self.tensor(f"{name}.bias", width) * factor if bias else None
        return self.product(x, [matrix], offsets, bulk=name.startswith("encoder.layers"))

    def layer_norm(self, x: Tensor, name: str) -> Tensor:
        g, width = x.graph, x.shape[1]
        x -= g.reduce("MEAN", x)
        x *= g.unary("RSQRT", g.reduce("MEAN", g.unary("SQUARE", x)) + _EPSILON)
        return x * self.tensor(f"{name}.weight", width) + self.tensor(f"{name}.bias", width)
