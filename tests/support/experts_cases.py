"""The kernel for experts against NumPy, on odd shapes. No array has a spare byte."""

import struct
from dataclasses import dataclass

import numpy as np

from everlite._native import kernels
from support.linear_cases import GATES, hadamard, packed
from support.operators import run_operator, settings


@dataclass(frozen=True)
class Shape:
    rows: int = 1
    width: int = 64
    size: int = 48
    experts: int = 5
    top_k: int = 2
    sigmoid: bool = False  # with a bias
    normalises: bool = True
    gate: str = "silu"
    block: int = 1


SHAPES = {
    "one row": Shape(),
    "many rows": Shape(37, block=16, gate="gelu"),
    "sigmoids": Shape(6, sigmoid=True),
    "weights as they are": Shape(3, normalises=False),
    "every expert": Shape(2, top_k=5),
    "one expert": Shape(7, experts=1, top_k=1),
    "odd sizes": Shape(4, 134, 6, 17, 3),
    "several panels": Shape(3, 520, 130, 3),
}


class Case:
    def __init__(self, shape, bits):
        self.shape = shape
        self.bits = bits
        random = np.random.default_rng(0)
        self.x = random.standard_normal((shape.rows, shape.width), np.float32)
        self.logits = random.standard_normal((shape.rows, shape.experts), np.float32)
        self.logits[-1] = 0  # ties
        self.bias = random.standard_normal((1, shape.experts), np.float32) / 4
        self.matrices = []
        for outputs, channels in [(shape.size, shape.width)] * 2 + [(shape.width, shape.size)]:
            values = random.integers(-8, 8, (shape.experts * outputs, channels), np.int8)
            scales = random.random((1, len(values)), np.float32) / np.float32(2 * channels**0.5)
            self.matrices.append((values, scales))

    def inputs(self):
        shape = self.shape
        integers = *[self.bits] * 3, shape.top_k, shape.sigmoid, shape.sigmoid, shape.normalises, shape.block
        inputs = [self.x, self.logits, settings(struct.pack("<8i3f", *integers, 0, *GATES[shape.gate][0])), self.bias]
        for values, scales in self.matrices:
            inputs += packed(values, self.bits), scales
        return inputs

    def run(self, library, instruction_set, threads=3, inputs=None):
        table = kernels.StepTable([], instruction_set)
        return run_operator(library, table, threads, "everlite.experts", inputs or self.inputs(), self.x.shape)

    def chosen(self, row):
        """Experts, and their weights."""
        scores = np.exp(self.logits[row]) / np.exp(self.logits[row]).sum()
        merits = scores
        if self.shape.sigmoid:
            scores = 1 / (1 + np.exp(-self.logits[row]))
            merits = scores + self.bias[0]
        experts = np.argsort(-merits, kind="stable")[: self.shape.top_k]
        return experts, scores[experts] / (scores[experts].sum() if self.shape.normalises else 1)

    def expected(self):
        gate, up, down = (np.split(values * scales.T, self.shape.experts) for values, scales in self.matrices)
        output = np.zeros(self.x.shape)
        for row, x in enumerate(self.x.astype(np.float64)):
            for expert, weight in zip(*self.chosen(row), strict=True):
                units = GATES[self.shape.gate][1](gate[expert] @ x) * (up[expert] @ x)
                output[row] += weight * down[expert] @ hadamard(units, self.shape.block)
        return output

    def check(self, library, instruction_set):
        status, output = self.run(library, instruction_set)
        assert status == 0
        expected = self.expected()
        np.testing.assert_allclose(output, expected, atol=2e-4 * np.abs(expected).max())


def check_all(library, instruction_set):
    for shape in SHAPES.values():
        for bits in (32, 8, 4):
            Case(shape, bits).check(library, instruction_set)
