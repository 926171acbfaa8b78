"""Operations that mix neighbouring rows."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from everlite.common.arrays import Array
from everlite_export._ops.node import Stateful, Stateless
from everlite_export._tflite.graph import Tensor

_TAPS = 3  # of a subsampling kernel, along each side
_STRIDE = 2
_FREQUENCY_PADDING = (2, 1)  # bins before and after


@dataclass(eq=False)
class Delay(Stateful):
    """The row that stands `rows` earlier in a drafter's block, or zeros."""

    rows: int

    def evaluate(self, x: Array) -> Array:
        return np.pad(x, [(0, 0), (self.rows, 0), (0, 0)])[:, : x.shape[1]]


@dataclass(eq=False)
class CausalConvolution(Stateful):
    """A depthwise convolution over a row and those before it. Its state is its last inputs."""

    kernel: Array  # [width, taps]
    bias: Array  # [width]

    def evaluate(self, x: Array) -> Array:
        taps = self.kernel.shape[1]
        windows = sliding_window_view(np.pad(x, [(0, 0), (taps - 1, 0), (0, 0)]), taps, axis=1)
        result: Array = np.einsum("plct,ct->plc", windows, self.kernel) + self.bias
        return result


@dataclass(frozen=True, eq=False)
class SubsampleStage:
    """A strided convolution of each channel, perhaps a pointwise one, and ReLU."""

    kernel: Array  # [channels, time, frequency]
    bias: Array
    pointwise: tuple[Array, Array] | None = None  # [channels, channels], and its bias

    @staticmethod
    def frames_after(frames: int) -> int:
        return (frames - _TAPS) // _STRIDE + 1

    @staticmethod
    def bins_after(bins: int) -> int:
        return SubsampleStage.frames_after(bins + sum(_FREQUENCY_PADDING))

    def lower(self, x: Tensor) -> Tensor:
        g = x.graph
        x = g.convolve(g.pad(x, 2, *_FREQUENCY_PADDING), self.kernel, self.bias, _STRIDE)
        if self.pointwise:
            x = g.linear(x, *self.pointwise)
        return g.unary("RELU", x)

    def evaluate(self, x: Array) -> Array:
        padded = np.pad(x, [(0, 0), (0, 0), _FREQUENCY_PADDING, (0, 0)])
        windows = sliding_window_view(padded, (_TAPS, _TAPS), axis=(1, 2))[:, ::_STRIDE, ::_STRIDE]
        x = (windows * self.kernel).sum(axis=(-2, -1)) + self.bias
        if self.pointwise:
            weight, bias = self.pointwise
            x = x @ weight.T + bias
        result: Array = np.maximum(x, 0)
        return result


@dataclass(eq=False)
class Subsample(Stateless):
    """Turns a spectrogram [streams, time, frequency, 1] into fewer rows. The caller pads it in time.

    Each stage after the first has one more input: a mask [streams, time, 1, 1], which zeroes that padding again.
    """

    stages: list[SubsampleStage]

    def lower(self, x: Tensor, *masks: Tensor) -> Tensor:
        x = self.stages[0].lower(x)
        for stage, mask in zip(self.stages[1:], masks, strict=True):
            x = stage.lower(x * mask)
        return x.transpose(0, 1, 3, 2).reshape(-1, self.width)

    def evaluate(self, x: Array, *masks: Array) -> Array:
        x = self.stages[0].evaluate(x)
        for stage, mask in zip(self.stages[1:], masks, strict=True):
            x = stage.evaluate(x * mask)
        return x.transpose(0, 1, 3, 2).reshape(len(x), -1, self.width)
