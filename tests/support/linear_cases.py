"""The product kernel against NumPy, on odd shapes. No array has a spare byte."""

import struct
from dataclasses import dataclass

import numpy as np

from everlite._native import kernels
from support.operators import run_operator, settings

COLUMN = 3  # before x in its input
GATES = {
    None: ((0, 0), None),
    "silu": ((1, 0), lambda x: x / (1 + np.exp(-x))),
    "gelu": ((1.5957691, 0.0713548), lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
}


@dataclass(frozen=True)
class Shape:
    rows: int = 1
    channels: int = 192
    outputs: int = 35
    gate: str | None = None
    epsilon: float = -1
    block: int = 1
    extras: bool = False  # gains, a bias and a residual
    extreme: bool = False  # every product is as large as it can be


SHAPES = {
    **{f"{rows} rows": Shape(rows) for rows in (1, 2, 3, 4, 5, 7, 23)},
    **{f"{channels} channels": Shape(3, channels, gate="silu", epsilon=1e-6) for channels in (2, 30, 130, 286)},
    **{f"blocks of {block}": Shape(2, 256, block=block, extras=True) for block in (2, 8, 32, 128)},
    "one output": Shape(6, outputs=1),
    "many panels": Shape(6, 1024, 151, gate="gelu", epsilon=1e-5, block=32, extras=True),
    "many rows": Shape(27, 1072, 112, gate="silu", block=16, extras=True),
    "many rows of odd sizes": Shape(24, 40, 18),
    "many rows of the widest sums": Shape(24, 1024, 16, extreme=True),
    "the widest sums": Shape(2, 1 << 16, 2, extreme=True),
}


def packed(integers, bits):
    """As uint8."""
    if bits == 32:
        return integers.astype(np.float32).view(np.uint8)
    values = integers.view(np.uint8)
    return values if bits == 8 else values[:, ::2] & 15 | values[:, 1::2] << 4


def hadamard(x, block):
    signs = [[(-1) ** (row & column).bit_count() for column in range(block)] for row in range(block)]
    return (x.reshape(-1, block) @ signs).reshape(x.shape)


class Case:
    def __init__(self, shape, bits):
        self.shape = shape
        self.bits = bits
        random = np.random.default_rng(0)
        limit = 1 << bits - 1
        self.integers = random.integers(-limit, limit, (shape.outputs, shape.channels), np.int8)
        self.x = 3 * random.standard_normal((shape.rows, COLUMN + shape.channels * (1 + bool(shape.gate))), np.float32)
        if shape.extreme:
            self.integers[...] = -limit
            self.x[...] = 1
        self.scales = random.random((1, shape.outputs), np.float32) / limit
        sizes = [(1, shape.channels), (1, shape.outputs), (shape.rows, shape.outputs)] * shape.extras
        self.extras = [random.standard_normal(size, np.float32) for size in sizes]

    def inputs(self):
        shape = self.shape
        up_column = COLUMN + shape.channels if shape.gate else -1
        integers = self.bits, COLUMN, up_column, shape.block, *[shape.extras] * 3
        words = struct.pack("<7i3f", *integers, *GATES[shape.gate][0], shape.epsilon)
        return [self.x, settings(words), packed(self.integers, self.bits), self.scales, *self.extras]

    def run(self, library, instruction_set, threads, inputs=None):
        table = kernels.StepTable([], instruction_set)
        shape = len(self.x), self.shape.outputs
        return run_operator(library, table, threads, "everlite.linear", inputs or self.inputs(), shape)

    def expected(self):
        shape = self.shape
        gains, bias, residual = self.extras or (1, 0, 0)
        x = self.x[:, COLUMN:].astype(np.float64)
        if shape.gate:
            x = GATES[shape.gate][1](x[:, : shape.channels]) * x[:, shape.channels :]
        if shape.epsilon >= 0:
            x /= np.sqrt((x * x).mean(axis=1, keepdims=True) + shape.epsilon)
        return hadamard(x * gains, shape.block) @ self.integers.T * self.scales + bias + residual

    def check(self, library, instruction_set):
        status, output = self.run(library, instruction_set, threads=3)
        assert status == 0
        expected = self.expected()
        np.testing.assert_allclose(output, expected, atol=2e-4 * np.abs(expected).max())


def check_all(library, instruction_set):
    for shape in SHAPES.values():
        for bits in (8, 4):
            Case(shape, bits).check(library, instruction_set)
