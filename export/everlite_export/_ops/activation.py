"""Activation functions, each as TFLite's operators and in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from everlite.common.arrays import Array
from everlite_export._ops.node import Stateless
from everlite_export._tflite.graph import Tensor

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "softplus"]


# For our kernels: each of these is x * sigmoid(x * (a + b * x^2)), with its own a and b.
GATES = {"silu": (1.0, 0.0), "gelu_tanh": ((8 / np.pi) ** 0.5, (8 / np.pi) ** 0.5 * 0.044715)}


class _Function(NamedTuple):
    lower: Callable[[Tensor], Tensor]
    evaluate: Callable[[Array], Array]


def _gated(x: Array, gate: Array) -> Array:
    """x (1 + tanh(gate)) / 2, which SiLU and GELU both are. It overwrites `gate`."""
    np.tanh(gate, out=gate)
    gate += 1
    gate *= x
    gate /= 2
    return gate


def _lower_softplus(x: Tensor) -> Tensor:
    """max(x, 0) + ln(1 + exp(-|x|)), which cannot overflow."""
    g = x.graph
    positive = g.unary("RELU", x)
    decay = g.unary("EXP", g.unary("NEG", g.unary("ABS", x)))
    return positive + g.unary("LOG", decay + 1)


FUNCTIONS: dict[ActivationKind, _Function] = {
    "silu": _Function(
        lower=lambda x: x * x.graph.unary("LOGISTIC", x),
        evaluate=lambda x: _gated(x, x / 2),
    ),
    "gelu": _Function(
        lower=lambda x: x.graph.apply("GELU", [x], x.shape, ("GeluOptions", {"approximate": False})),
        evaluate=lambda x: x * (1 + np.vectorize(math.erf, [x.dtype])(x / 2**0.5)) / 2,
    ),
    "gelu_tanh": _Function(
        lower=lambda x: x.graph.gelu_tanh(x),
        evaluate=lambda x: _gated(x, (2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x)),
    ),
    "relu": _Function(
        lower=lambda x: x.graph.unary("RELU", x),
        evaluate=lambda x: np.maximum(x, 0),
    ),
    "sigmoid": _Function(
        lower=lambda x: x.graph.unary("LOGISTIC", x),
        evaluate=lambda x: (1 + np.tanh(x / 2)) / 2,
    ),
    "tanh": _Function(
        lower=lambda x: x.graph.unary("TANH", x),
        evaluate=np.tanh,
    ),
    "softplus": _Function(
        lower=_lower_softplus,
        evaluate=lambda x: np.logaddexp(x, 0),
    ),
}


@dataclass(eq=False)
class Activation(Stateless):
    kind: ActivationKind

    def lower(self, x: Tensor) -> Tensor:
        return FUNCTIONS[self.kind].lower(x)

    def evaluate(self, x: Array) -> Array:
        return FUNCTIONS[self.kind].evaluate(x)
