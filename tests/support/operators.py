"""Runs one of our custom operators on NumPy arrays, with no LiteRT."""

import ctypes

import numpy as np

from everlite._native import kernels

BAD_SHAPE = 1
ELEMENTS = {"float32": 1, "int32": 2, "uint8": 3, "int8": 9}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rows", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("element", ctypes.c_int),
    )


def tensor(array):
    assert array.flags.c_contiguous
    return Tensor(array.ctypes.data, *array.shape, ELEMENTS[array.dtype.name])


def settings(packed):
    return np.frombuffer(packed, np.int32)[None].copy()


def run_operator(library, table, threads, name, inputs, shape):
    """The status, and an output of that shape, which starts as NaN."""
    output = np.full(shape, np.nan, np.float32)
    tensors = (Tensor * len(inputs))(*map(tensor, inputs))
    context = kernels.create_context(library, table, threads)
    status = library.everlite_run(context, name.encode(), tensors, len(inputs), ctypes.byref(tensor(output)))
    library.everlite_destroy(context)
    return status, output
