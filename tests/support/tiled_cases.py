"""The tiled product kernel against NumPy. No array has a spare byte."""

import struct
from dataclasses import dataclass

import numpy as np

from everlite._native import kernels
from support.linear_cases import GATES, hadamard
from support.operators import run_operator, settings


@dataclass(frozen=True)
class Shape:
    rows: int = 1
    channels: int = 192
    outputs: int = 96
    gate: str | None = None
    epsilon: float = -1
    block: int = 1
    residual_epsilon: float | None = None  # None for no residual


SHAPES = {
    **{f"{rows} rows": Shape(rows, residual_epsilon=-1) for rows in (1, 15, 17, 32, 33, 100)},
    **{f"blocks of {block}": Shape(5, 256, block=block, epsilon=1e-12) for block in (16, 32, 128)},
    "one tile": Shape(3, 64, 32, gate="silu"),
    "many tasks": Shape(800, 128, 64, gate="gelu", epsilon=1e-5, block=32, residual_epsilon=0.5),
}


def layer_norm(x, epsilon):
    if epsilon < 0:
        return x
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + epsilon)


class Case:
    def __init__(self, shape):
        self.shape = shape
        random = np.random.default_rng(0)
        self.integers = random.integers(-128, 128, (shape.outputs, shape.channels), np.int8)
        self.x = 3 * random.standard_normal((shape.rows, shape.channels), np.float32) + 1
        self.scales = random.random((1, shape.outputs), np.float32) / 1000
        sizes = [(1, shape.channels), (1, shape.outputs)]
        if shape.residual_epsilon is not None:
            sizes += (shape.rows, shape.outputs), (1, shape.outputs)
        self.extras = [random.standard_normal(size, np.float32) + 0.5 for size in sizes]

    def inputs(self):
        shape = self.shape
        words = struct.pack("<3fif", *GATES[shape.gate][0], shape.epsilon, shape.block, shape.residual_epsilon or -1)
        return [self.x, settings(words), self.integers.view(np.uint8), self.scales, *self.extras]

    def run(self, library, instruction_set, threads, inputs=None):
        table = kernels.StepTable([], instruction_set)
        shape = len(self.x), self.shape.outputs
        return run_operator(library, table, threads, "everlite.tiled_linear", inputs or self.inputs(), shape)

    def check(self, library, instruction_set):
        """A rounding near a tie may go either way, so a result may be off by one step of each such channel."""
        shape = self.shape
        gains, bias, *residual = self.extras
        x = self.x.astype(np.float64)
        if shape.gate:
            x = GATES[shape.gate][1](x)
        x = hadamard(layer_norm(x, shape.epsilon) * gains, shape.block)
        steps = np.abs(x).max(axis=1, keepdims=True) / 127
        weights = self.integers.T * self.scales
        expected = np.rint(x / steps) * steps @ weights + bias
        if residual:
            expected += layer_norm(residual[0], shape.residual_epsilon) * residual[1]
        near_ties = np.abs(x / steps % 1 - 0.5) < 0.02
        allowed = near_ties * steps @ np.abs(weights) + 2e-4 * np.abs(expected).max()
        status, output = self.run(library, instruction_set, threads=3)
        assert status == 0
        assert (np.abs(output - expected) <= allowed).all()


def check_all(library, instruction_set):
    for shape in SHAPES.values():
        Case(shape).check(library, instruction_set)
