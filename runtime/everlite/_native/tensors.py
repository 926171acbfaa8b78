"""Memory that NumPy and LiteRT share."""

import ctypes
import math
import mmap
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_int32, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from everlite._native import api
from everlite.common.arrays import Array

_ALIGNMENT_BYTES = 64  # LiteRT refuses host memory on any lesser boundary
_OVERREAD_BYTES = 128  # XNNPACK's kernels may read this far past the end of a tensor
_MAPPED_FROM_BYTES = 1 << 19
_ELEMENT_TYPES = {"float32": 1, "int32": 2, "bool": 6, "int16": 7, "int8": 9, "float16": 10}
_DTYPES = {element: np.dtype(name) for name, element in _ELEMENT_TYPES.items()}
_RANK_BITS = 0x7F  # the next bit says whether there are strides
_ANY_SIZE = -1


class _RankedTensorType(ctypes.Structure):
    _fields_ = (("element", c_int), ("rank", c_uint32), ("dimensions", c_int32 * 8), ("strides", c_uint32 * 8))


class TensorType(NamedTuple):
    element: int
    shape: tuple[int, ...]  # of a buffer, -1 is an axis that the graph lets vary

    @classmethod
    def of(cls, library: api.Library, tensor: c_void_p) -> "TensorType":
        ranked = _RankedTensorType()
        library.call("GetRankedTensorType", tensor, byref(ranked))
        return cls(ranked.element, tuple(ranked.dimensions[: ranked.rank & _RANK_BITS]))

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return _DTYPES[self.element]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def ranked(self) -> object:
        """As LiteRT takes it."""
        return byref(_RankedTensorType(self.element, len(self.shape), (c_int32 * 8)(*self.shape)))

    def fits(self, declared: "TensorType") -> bool:
        if self.element != declared.element or len(self.shape) != len(declared.shape):
            return False
        return all(size in (wanted, _ANY_SIZE) for size, wanted in zip(self.shape, declared.shape, strict=True))


def _allocate(size: int) -> Array:
    """Large buffers are mapped. A cache grows by replacement, and the heap would keep each old size."""
    if size < _MAPPED_FROM_BYTES or sys.platform != "linux":
        return np.zeros(size, np.uint8)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError from None
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def zeros(count: int, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """[count, *shape], padded so that LiteRT can use each item in place while NumPy writes all of them at once."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    stride = size + -size % _ALIGNMENT_BYTES
    memory = _allocate(count * stride + _ALIGNMENT_BYTES + _OVERREAD_BYTES)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    padded = memory[start : start + count * stride].reshape(count, stride)
    return padded[:, :size].view(dtype).reshape(count, *shape)


class Tensors:
    """LiteRT's views of the items of a stack from `zeros`. They share its memory, and keep it alive."""

    def __init__(self, names: Sequence[str], stack: Array, free: Sequence[int] = ()) -> None:
        """`free` are the axes of an item that may differ from the graph's."""
        assert len(names) == len(stack) and stack[0].flags.c_contiguous
        self.stack = stack
        shape = stack.shape[1:]
        element = _ELEMENT_TYPES[stack.dtype.name]
        self.type = TensorType(element, tuple(_ANY_SIZE if axis in free else n for axis, n in enumerate(shape)))
        owned: api.Handles = []
        weakref.finalize(self, api.destroy, owned).atexit = False
        library = api.library()
        ranked = TensorType(element, shape).ranked()
        start = stack.ctypes.data
        size = c_size_t(stack[0].nbytes)
        self.handles: dict[str, c_void_p] = {}
        for index, name in enumerate(names):
            address = c_void_p(start + index * stack.strides[0])
            self.handles[name] = library.create("CreateTensorBufferFromHostMemory", ranked, address, size, None)
            owned.append((library.destroyer("TensorBuffer"), self.handles[name]))

    @classmethod
    def zeros(
        cls, names: Sequence[str], shape: Sequence[int], dtype: DTypeLike = np.float32, free: Sequence[int] = ()
    ) -> "Tensors":
        return cls(names, zeros(len(names), shape, dtype), free)


def arrays_of(groups: Sequence[Tensors]) -> dict[str, Array]:
    """By the name of each tensor."""
    return {name: array for group in groups for name, array in zip(group.handles, group.stack, strict=True)}
