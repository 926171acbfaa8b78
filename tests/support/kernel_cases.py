"""The attention kernel against NumPy, on odd shapes. No array has a spare byte."""

import ctypes
from dataclasses import dataclass

import numpy as np

from everlite._native import kernels
from everlite._state.ring import Ring, RowTree
from everlite.format.layout import MASK_VALUE
from everlite.format.states import KVSpec

LAYERS = 2
LAYER = 1
COLUMNS = (3, 1, 2)  # before q, k and v in their inputs


class Matrix(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("rows", ctypes.c_int64), ("columns", ctypes.c_int64))


class Attention(ctypes.Structure):
    _fields_ = (
        ("state", ctypes.c_int32),
        ("layer", ctypes.c_int32),
        ("columns", ctypes.c_int32 * 3),
        ("epsilons", ctypes.c_float * 2),
        ("matrices", Matrix * 8),  # q, k, v, two gains, cos, sin and the output
    )


@dataclass(frozen=True)
class Shape:
    head_size: int = 64
    heads: int = 2
    group: int = 3
    sequences: tuple = ((200, 1),)  # each: tokens read, and its rows, or their parents
    context: int = 1000
    keep: int = 4
    window: int | None = None
    frequencies: int = 0
    epsilon: float = -1
    causal: bool = True
    gap: int = 0  # unused rows after each sequence
    spread: float = 1  # of the scores


SHAPES = {
    "one row": Shape(frequencies=32),
    "an empty cache": Shape(sequences=((0, 1), (0, 5)), frequencies=32),
    "fewer tokens than sinks": Shape(sequences=((2, 3),)),
    "a long cache that has wrapped": Shape(sequences=((9000, 1),), context=4500, heads=1),
    "no sinks": Shape(sequences=((777, 2),), keep=0, context=300),
    "a draft tree": Shape(sequences=((333, (0, 0, 1, 3, 2, 0)),), frequencies=32, epsilon=1e-6),
    "unequal lengths": Shape(sequences=((1, 1), (900, (0, 1, 1)), (129, 2), (1500, 1)), gap=2),
    "a prefill chunk": Shape(sequences=((150, 128),), heads=1, frequencies=32),
    "more rows than a tile": Shape(sequences=((7, 161),), heads=1, group=1, head_size=32),
    "a window": Shape(sequences=((700, 1), (140, 45), (20, (0, 1, 0))), window=137, group=2),
    "a window within the step": Shape(sequences=((50, 40),), window=5, head_size=16),
    "a window of one": Shape(sequences=((50, 3),), window=1),
    "a block that sees ahead": Shape(sequences=((90, 16), (10, 16)), causal=False, window=9),
    "a group wider than a block": Shape(sequences=((40, 2),), heads=1, group=101, head_size=8),
    "sharp scores": Shape(sequences=((600, 2),), spread=12),
    **{
        f"heads of {size} in groups of {group}": Shape(
            size, 2, group, ((300, 1), (45, 3)), frequencies=size // 3, epsilon=1e-5
        )
        for size, group in [(1, 2), (6, 1), (17, 5), (48, 7), (80, 1), (96, 4), (128, 2), (256, 8), (600, 1)]
    },
}


def rounded(rows):
    scales = np.abs(rows).max(axis=-1) + np.float32(1e-30)
    return np.rint(rows * (127 / scales)[..., None]).astype(np.int8), scales


class Case:
    def __init__(self, shape, dtype):
        self.shape = shape
        self.is_int8 = dtype == "int8"
        self.spec = KVSpec("", 0, dtype, shape.heads, shape.head_size, shape.window, [0] * LAYERS, [None] * LAYERS)
        self.random = np.random.default_rng(0)
        self.parts = []
        self.caches = []
        self.trees = []
        self.rows = 0
        for length, rows in shape.sequences:
            self.add_sequence(length, rows)
        kv_width = shape.heads * shape.head_size
        self.widths = shape.group * kv_width, kv_width, kv_width
        self.inputs = [self.normal(self.rows, first + width) for first, width in zip(COLUMNS, self.widths, strict=True)]
        self.gains = [self.normal(1, width) for width in self.widths[:2]]
        self.gains[0] *= np.float32(shape.spread * shape.head_size**-0.5)
        angles = self.normal(self.rows, shape.frequencies)
        self.cos = np.cos(angles)
        self.sin = np.sin(angles)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def add_sequence(self, length, rows):
        shape = self.shape
        tree = RowTree.chain(rows, shape.causal) if isinstance(rows, int) else RowTree.of(rows)
        ring = Ring.fitting(shape.context, shape.keep, shape.window)
        values = self.normal(2 * LAYERS, shape.heads, max(1, ring.used(length)), shape.head_size)
        values *= np.exp(self.normal(*values.shape[:3], 1) / 3)
        scales = None
        if self.is_int8:
            values, scales = rounded(values)
        sees = tree.sees & (np.abs(tree.depths[:, None] - tree.depths) < (shape.window or 1e9))
        own = kernels.OwnRows(tree.depths, np.where(sees, 0, MASK_VALUE).astype(np.float32))
        runs = ring.visible(length, max(0, length - shape.context + 1))
        self.parts.append(kernels.Part(kernels.Cache(values, scales), self.rows, length, own, runs))
        self.caches.append(values if scales is None else values * (scales[..., None] / 127.0))
        self.trees.append((tree.depths, sees))
        self.rows += own.count + shape.gap

    def run(self, library, instruction_set, threads, change=lambda attention: None):
        """The status, the output, and the layer's new keys and values."""
        shape = self.shape
        output = np.full((self.rows, self.widths[0]), np.nan, np.float32)
        new_rows = np.zeros((self.rows, 2 * LAYERS, shape.heads, shape.head_size), np.float32)
        table = kernels.StepTable([self.spec], instruction_set)
        table.resize(self.rows, len(self.parts), [new_rows])
        for index, part in enumerate(self.parts):
            table.describe(0, index, part)
        arrays = [*self.inputs, *self.gains, self.cos, self.sin, output]
        matrices = tuple(Matrix(array.ctypes.data, *array.shape) for array in arrays)
        attention = Attention(0, LAYER, COLUMNS, (shape.epsilon, shape.epsilon), matrices)
        change(attention)
        context = kernels.create_context(library, table, threads)
        status = library.everlite_attend(context, ctypes.byref(attention))
        library.everlite_destroy(context)
        assert not new_rows[:, 1 - LAYER :: LAYERS].any()
        return status, output, new_rows[:, LAYER::LAYERS]

    def heads(self, index):
        """q, k or v as attention sees them: float64 [rows, heads, head size]."""
        shape = self.shape
        x = self.inputs[index][:, COLUMNS[index] :].reshape(self.rows, -1, shape.head_size).astype(np.float64)
        if index == 2:
            return x
        if shape.epsilon >= 0:
            x /= np.sqrt((x * x).mean(axis=-1, keepdims=True) + shape.epsilon)
        x *= self.gains[index].reshape(-1, shape.head_size)
        a, b, rest = np.split(x, [shape.frequencies, 2 * shape.frequencies], axis=-1)
        cos = self.cos[:, None]
        sin = self.sin[:, None]
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    def expected(self, new_rows):
        """From the kernel's own new rows, so that no last digit tips their rounding."""
        shape = self.shape
        if self.is_int8:
            integers, scales = rounded(new_rows)
            new_rows = integers * (scales[..., None] / 127.0)
        queries = self.heads(0).reshape(self.rows, shape.heads, shape.group, shape.head_size)
        output = np.zeros(queries.shape)
        for part, cache, (depths, sees) in zip(self.parts, self.caches, self.trees, strict=True):
            own = slice(part.first_row, part.first_row + len(depths))
            slots = [slot + at for _, slot, count in part.runs for at in range(count)]
            positions = np.array([first + at for first, _, count in part.runs for at in range(count)])
            keys, values = np.concatenate([cache[LAYER::LAYERS, :, slots], new_rows[own].transpose(1, 2, 0, 3)], 2)
            in_window = (part.position + depths)[:, None] - positions < (shape.window or 1e9)
            scores = np.einsum("rhgd,hsd->hgrs", queries[own], keys)
            scores[..., ~np.concatenate([in_window, sees], 1)] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            output[own] = np.einsum("hgrs,hsd->rhgd", weights / weights.sum(axis=-1, keepdims=True), values)
        return output.reshape(self.rows, -1)

    def check(self, library, instruction_set):
        status, output, new_rows = self.run(library, instruction_set, threads=3)
        assert status == 0
        np.testing.assert_allclose(new_rows, np.stack([self.heads(1), self.heads(2)], 1), atol=1e-5)
        # The vector versions round an int8 cache's queries and weights to 16 bits: a tenth of the cache's own error.
        tolerance = 1.5e-3 if self.is_int8 and instruction_set != kernels.PLAIN else 3e-5
        np.testing.assert_allclose(output, self.expected(new_rows), atol=tolerance * self.shape.spread)
        return output


def check_all(library, instruction_set):
    for shape in SHAPES.values():
        for dtype in ("float32", "int8"):
            Case(shape, dtype).check(library, instruction_set)
