"""Mixtures of experts, in each of the ways that checkpoints store them."""

from collections.abc import Iterator

import numpy as np

from everlite import Error
from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops import ActivationKind, Experts, Node, Routing
from everlite_export._ops.activation import GATES
from everlite_export._vocabulary.builder import Builder

_MOST_VALUES = 2**31 - 1  # in one tensor of LiteRT
_MOST_CHANNELS = 1 << 16  # whose integer products add up within 32 bits

# The names of [experts, 2 * size, width], with each gate above its up, and of [experts, width, size].
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


def _from_stack(stack: Matrix, name: str, columns: int, rows: range) -> Matrix:
    """Each row of `stack` is a whole expert, of whose own rows this takes some."""

    def bands() -> Iterator[Array]:
        for band in stack.bands():
            for expert in band:
                yield expert.reshape(-1, columns)[rows.start : rows.stop]

    return Matrix(name, (stack.shape[0] * len(rows), columns), bands)


def _from_parts(m: Builder, name: str, part: str, count: int, rows: int, columns: int) -> Matrix:
    parts = [m.matrix(f"{name}.experts.{expert}.{part}.weight", rows, columns) for expert in range(count)]
    return Matrix(f"{name}.experts.{part}", (count * rows, columns), lambda: (matrix.whole() for matrix in parts))


def _matrices(m: Builder, name: str, count: int, size: int, width: int) -> tuple[Matrix, Matrix, Matrix]:
    for first, second in _STACKS:
        if m.has(f"{name}.{first}"):
            gate_up = m.matrix(f"{name}.{first}", count, 2 * size, width)
            down = m.matrix(f"{name}.{second}", count, width, size)
            return (
                _from_stack(gate_up, f"{gate_up.name}.gate", width, range(size)),
                _from_stack(gate_up, f"{gate_up.name}.up", width, range(size, 2 * size)),
                _from_stack(down, down.name, size, range(width)),
            )
    parts = "gate_proj", "up_proj", "down_proj"
    if m.has(f"{name}.experts.0.w1.weight"):
        parts = "w1", "w3", "w2"
    return (
        _from_parts(m, name, parts[0], count, size, width),
        _from_parts(m, name, parts[1], count, size, width),
        _from_parts(m, name, parts[2], count, width, size),
    )


def experts(
    m: Builder,
    x: Node,
    logits: Node,
    name: str,
    size: int,
    activation: ActivationKind,
    routing: Routing,
    scales: float | Array = 1,
) -> Node:
    """Sends each row of `x` through the gated MLPs, of `size` channels, that `logits` choose, and sums the results.

    `logits` is the router's `m.linear`, with one channel for each expert. It stays float32, since its least error may
    choose another expert. `scales` multiply the experts' results: one number for all, or one for each.

    Under `name`, the checkpoint may have any of these:

        experts.N.gate_proj, up_proj and down_proj       experts.gate_up_proj and experts.down_proj
        experts.N.w1, w3 and w2                          input_linear and output_linear
    """
    count = logits.width
    if not 1 <= routing.top_k <= count:
        raise Error(f"a token cannot choose {routing.top_k} of {count} experts; check config.json")
    if activation not in GATES:
        raise Error(f"the activation of experts cannot be {activation!r:.40}; supported: {', '.join(GATES)}")
    if count * size * x.width > _MOST_VALUES or max(size, x.width) > _MOST_CHANNELS:
        raise Error(f"{count} experts of {size} by {x.width} are too large for one tensor of LiteRT")
    gate, up, down = _matrices(m, name, count, size, x.width)
    factors = np.broadcast_to(np.asarray(scales, np.float32), count)

    def scaled_bands() -> Iterator[Array]:
        for band, factor in zip(down.bands(), factors, strict=True):
            yield band * factor

    scaled_down = Matrix(down.name, down.shape, scaled_bands)
    return Experts([x, m.exact(logits)], x.width, gate, up, scaled_down, activation, routing)
