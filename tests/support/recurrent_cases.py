"""The convolution and the scan against their recurrences in NumPy, on odd shapes. No array has a spare byte."""

import struct
from dataclasses import dataclass

import numpy as np

from everlite._native import kernels
from everlite.format.recurrence import Convolutions, Recurrence, Scans
from support.operators import run_operator, settings

LAYERS = 2
LAYER = 1
COLUMN = 3  # before each input, in its matrix


@dataclass(frozen=True)
class Shape:
    sequences: tuple = ((9, 1),)  # each: rows in its log, and its own rows, or their parents
    heads: int = 4
    key_heads: int = 2
    key_size: int = 16
    value_size: int = 32
    taps: int = 4
    corrects: bool = True  # the delta rule, as against Mamba-2
    forgetting: float = 0.1  # the mean of -g
    gap: int = 0  # unused rows after each sequence


SHAPES = {
    "one row": Shape(),
    "an empty log": Shape(((0, 1), (0, 5))),
    "a prefill chunk": Shape(((63, 75),), heads=2),
    "a draft tree": Shape(((2, (0, 0, 1, 3, 2, 0, 4, 7, 7, 2)),), taps=7),
    "unequal lengths": Shape(((1, 1), (40, (0, 1, 1)), (17, 9)), gap=2, taps=2),
    "no correction": Shape(((20, 11), (3, (0, 0, 2))), key_heads=1, corrects=False),
    "quick forgetting": Shape(((30, 30),), forgetting=40),
    **{
        f"matrices of {key_size} by {value_size}": Shape(((5, 1), (6, 7)), 3, 3, key_size, value_size)
        for key_size, value_size in [(1, 1), (7, 19), (40, 72), (128, 144)]
    },
}


class Case:
    def __init__(self, shape):
        self.shape = shape
        self.width = shape.heads * shape.value_size
        scans = Scans(LAYERS, shape.heads, shape.key_heads, shape.key_size, shape.value_size)
        self.recurrence = Recurrence(Convolutions(LAYERS, self.width, shape.taps), scans)
        self.random = np.random.default_rng(0)
        self.parts = []
        self.states = []
        self.rows = 0
        for logged, rows in shape.sequences:
            self.add_sequence(logged, rows)
        self.q = self.normal(self.rows, shape.key_heads, shape.key_size) / np.float32(shape.key_size**0.5)
        self.k = self.unit(self.rows, shape.key_heads, shape.key_size)
        self.v = self.normal(self.rows, shape.heads, shape.value_size)
        self.g = self.log_decays(self.rows, shape.heads)
        self.beta = self.random.random((self.rows, shape.heads), np.float32)
        self.kernel = self.normal(shape.taps, self.width)
        self.bias = self.normal(1, self.width)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def unit(self, *shape):
        """They lean one way, as real keys do."""
        x = self.normal(*shape) + 1
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    def log_decays(self, *shape):
        return -self.random.exponential(self.shape.forgetting, shape).astype(np.float32)

    def add_sequence(self, logged, rows):
        capacity = max(logged, 1)
        shapes = {log.name: (LAYERS, log.heads, log.lead + capacity, log.size) for log in self.recurrence.logs}
        logs = {name: self.normal(*shape) for name, shape in shapes.items()}
        logs["keys"] = self.unit(*shapes["keys"])
        logs["decays"] = np.exp(self.log_decays(*shapes["decays"]))
        matrices = self.normal(*self.recurrence.scans.shape)
        parents = np.arange(rows) - 1 if isinstance(rows, int) else np.array([-1, *rows])
        log = kernels.Log(self.recurrence, capacity, matrices, logs)
        self.parts.append(kernels.LogPart(log, logged, self.rows, parents))
        self.states.append((matrices, logs))
        self.rows += len(parents) + self.shape.gap

    def placed(self, x):
        return np.pad(x.reshape(self.rows, -1), [(0, 0), (COLUMN, 0)])

    def inputs(self, name):
        if name == "convolution":
            return [self.placed(self.v), settings(struct.pack("<2i", LAYER, COLUMN)), self.kernel, self.bias]
        packed = settings(struct.pack("<5i", LAYER, *[COLUMN] * 4))
        return [
            *map(self.placed, (self.q, self.k, self.v, self.g)),
            packed,
            self.bias,
            *[self.beta] * self.shape.corrects,
        ]

    def run(self, library, instruction_set, name, threads=3, inputs=None):
        """The status, the output, and the layer's new rows for each log."""
        logs = self.recurrence.logs
        new = {log.name: np.zeros((self.rows, LAYERS, log.heads, log.size), np.float32) for log in logs}
        table = kernels.StepTable([], instruction_set, self.recurrence)
        table.resize(self.rows, len(self.parts), [], new)
        for index, part in enumerate(self.parts):
            table.describe_log(index, part)
        inputs = inputs or self.inputs(name)
        status, output = run_operator(library, table, threads, f"everlite.{name}", inputs, (self.rows, self.width))
        assert not any(rows[:, 1 - LAYER].any() for rows in new.values())
        return status, output, {name: rows[:, LAYER] for name, rows in new.items()}

    def for_each_head(self, keys):
        return keys.repeat(self.shape.heads // self.shape.key_heads, axis=-2)[..., None].astype(np.float64)

    def matrices_after_log(self, index):
        """Of all layers, a row at a time."""
        matrices, logs = self.states[index]
        for at in range(self.parts[index].logged):
            term = self.for_each_head(logs["keys"][:, :, at]) * logs["deltas"][:, :, at, None]
            matrices = matrices * logs["decays"][:, :, at, None] + term
        return matrices

    def expected(self):
        convolved = np.zeros((self.rows, self.width))
        scanned = np.zeros(self.v.shape)
        deltas = np.zeros(self.v.shape)
        for index, part in enumerate(self.parts):
            logged_inputs = self.states[index][1]["inputs"][LAYER, 0, : self.shape.taps - 1 + part.logged]
            after = {-1: (list(logged_inputs), self.matrices_after_log(index)[LAYER])}
            for own, parent in enumerate(part.parents):
                row = part.first_row + own
                history, state = after[parent]
                history = [*history, self.v[row].ravel()]
                convolved[row] = (self.kernel * history[-self.shape.taps :]).sum(axis=0) + self.bias
                key = self.for_each_head(self.k[row])
                state = state * np.exp(self.g[row])[:, None, None]
                deltas[row] = self.v[row]
                if self.shape.corrects:
                    deltas[row] = self.beta[row, :, None] * (self.v[row] - (key * state).sum(axis=1))
                state = state + key * deltas[row, :, None]
                scanned[row] = (self.for_each_head(self.q[row]) * state).sum(axis=1)
                after[own] = history, state
        return convolved, scanned.reshape(self.rows, -1), deltas

    def check(self, library, instruction_set):
        convolved, scanned, deltas = self.expected()
        used = [part.first_row + own for part in self.parts for own in range(len(part.parents))]
        status, output, new = self.run(library, instruction_set, "convolution")
        assert status == 0
        np.testing.assert_allclose(output, convolved, atol=1e-5)
        np.testing.assert_array_equal(new["inputs"][used, 0], self.v[used].reshape(len(used), -1))
        status, output, new = self.run(library, instruction_set, "scan")
        assert status == 0
        np.testing.assert_allclose(output, scanned, atol=3e-5)
        np.testing.assert_allclose(new["deltas"], deltas, atol=3e-5)
        np.testing.assert_array_equal(new["keys"][used], self.k[used])
        np.testing.assert_allclose(new["decays"][used, :, 0], np.exp(self.g[used]), atol=1e-6)

        folded = np.full(self.recurrence.scans.shape, np.nan, np.float32)
        table = kernels.StepTable([], instruction_set, self.recurrence)
        table.fold(folded, self.parts[-1].log, self.parts[-1].logged, library)
        np.testing.assert_allclose(folded, self.matrices_after_log(-1), atol=1e-5)


def check_all(library, instruction_set):
    for shape in SHAPES.values():
        Case(shape).check(library, instruction_set)
