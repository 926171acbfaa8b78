"""Silero's voice detector: a spectrogram of each frame, four convolutions within it, and an LSTM across frames."""

from dataclasses import dataclass

import numpy as np

from everlite.format.detector import CONTEXT, FRAME, STATE_WIDTH
from everlite_export import _ops as ops
from everlite_export import nn
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._ops import Node
from everlite_export._ops.network import Network

_FFT = 256
_HOP = 128
_BINS = _FFT // 2 + 1
_REFLECTED = 64  # samples that pad a frame's end
_TAPS = 3
_CONVOLUTIONS = {"conv1": (128, 1), "conv2": (64, 2), "conv3": (64, 2), "conv4": (128, 1)}  # channels and stride
HIDDEN_SIZE = STATE_WIDTH // 2


@dataclass(kw_only=True, repr=False)
class DetectorNetwork(Network):
    """A row is a frame. Only the LSTM's cell must run once for each: the parts around it take all rows at once."""

    gates: Node  # the frame's share of the LSTM's gates; reads `samples`
    new_hidden: Node  # these two read `gates`, `hidden` and `cell`
    new_cell: Node
    probability: Node  # reads `hidden`

    def roots(self) -> list[Node]:
        return [self.gates, self.new_hidden, self.new_cell, self.probability]


def _spectrogram(m: nn.Builder, samples: Node) -> list[Node]:
    """The magnitudes of each window. The last one reads the padding, which its own basis takes in."""
    basis = m.tensor("stft_conv.weight", 2 * _BINS, 1, _FFT)[:, 0]
    inside = _FFT - _REFLECTED
    last_basis = basis[:, :inside].copy()
    last_basis[:, inside - 1 - _REFLECTED : inside - 1] += basis[:, inside:][:, ::-1]
    matrices = {_FFT: Matrix.of("stft", basis), inside: Matrix.of("stft.last", last_basis)}
    columns: list[Node] = []
    for start in range(0, samples.width - inside + 1, _HOP):
        window = ops.Slice.of(samples, start, min(start + _FFT, samples.width))
        parts = ops.Linear([window], 2 * _BINS, matrices[window.width])
        squares = parts * parts
        power = ops.Slice.of(squares, 0, _BINS) + ops.Slice.of(squares, _BINS)
        columns.append(ops.Root([power], _BINS, least=0, inverse=False))
    return columns


def _convolution(m: nn.Builder, columns: list[Node], name: str, channels: int, stride: int) -> list[Node]:
    """Over so few columns, each result is one product, which leaves out the taps that fall on padding."""
    kernel = m.tensor(f"{name}.weight", channels, columns[0].width, _TAPS).transpose(0, 2, 1)
    bias = m.tensor(f"{name}.bias", channels)
    results = []
    for centre in range(0, len(columns), stride):
        first = max(centre - 1, 0)
        neighbours = columns[first : centre + 2]
        taps = kernel[:, first - centre + 1 :][:, : len(neighbours)]
        matrix = Matrix.of(f"{name}.{centre}", np.ascontiguousarray(taps).reshape(channels, -1))
        results.append(m.activate(ops.Linear([ops.Join.of(neighbours)], channels, matrix, bias), "relu"))
    return results


def _lstm_projection(m: nn.Builder, x: Node, suffix: str) -> Node:
    width = 4 * HIDDEN_SIZE
    matrix = m.matrix(f"lstm_cell.weight_{suffix}", width, x.width)
    return ops.Linear([x], width, matrix, m.tensor(f"lstm_cell.bias_{suffix}", width))


def _quarter(gates: Node, index: int) -> Node:
    return ops.Slice.of(gates, index * HIDDEN_SIZE, (index + 1) * HIDDEN_SIZE)


def _lstm_cell(m: nn.Builder) -> tuple[Node, Node]:
    """The new hidden state and the new cell."""
    gates = ops.Input([], 4 * HIDDEN_SIZE, "gates") + _lstm_projection(m, ops.Input([], HIDDEN_SIZE, "hidden"), "hh")
    opened = m.activate(gates, "sigmoid")  # one operator for the three gates costs less than one for each
    input_gate = _quarter(opened, 0)
    forget_gate = _quarter(opened, 1)
    candidate = m.activate(_quarter(gates, 2), "tanh")
    output_gate = _quarter(opened, 3)
    cell = forget_gate * ops.Input([], HIDDEN_SIZE, "cell") + input_gate * candidate
    return output_gate * m.activate(cell, "tanh"), cell


def build(files: TensorFiles) -> DetectorNetwork:
    m = nn.Builder(lambda: files)
    columns = _spectrogram(m, ops.Input([], CONTEXT + FRAME, "samples"))
    for name, (channels, stride) in _CONVOLUTIONS.items():
        columns = _convolution(m, columns, name, channels, stride)
    (features,) = columns
    gates = _lstm_projection(m, features, "ih")
    new_hidden, new_cell = _lstm_cell(m)
    h = m.activate(ops.Input([], HIDDEN_SIZE, "hidden"), "relu")
    logit = ops.Linear([h], 1, m.matrix("final_conv.weight", 1, HIDDEN_SIZE, 1), m.tensor("final_conv.bias", 1))
    files.require_all_claimed()
    probability = m.activate(logit, "sigmoid")
    return DetectorNetwork(
        boundaries=[features], gates=gates, new_hidden=new_hidden, new_cell=new_cell, probability=probability
    )
