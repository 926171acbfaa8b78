"""Linear attention: the gated delta rule, and Mamba-2 as its case with no correction."""

from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite_export._ops.node import Stateful


@dataclass(eq=False)
class Scan(Stateful):
    """Its state is a matrix S [key size, value size] for each head. The inputs are q, k, v, g and perhaps beta.

    For each row: S = exp(g) S; then S += k d', where d is beta (v - S'k), or with no beta just v; the result is S'q.
    g is at most 0. It and beta have one channel for each head. Consecutive heads share a head of q and k.
    """

    key_size: int

    @property
    def heads(self) -> int:
        return self.inputs[3].width

    @property
    def key_heads(self) -> int:
        return self.inputs[1].width // self.key_size

    @property
    def value_size(self) -> int:
        return self.width // self.heads

    def evaluate(self, q: Array, k: Array, v: Array, g: Array, beta: Array | None = None) -> Array:
        pieces, length, _ = v.shape
        group = self.heads // self.key_heads
        q, k = (x.reshape(pieces, length, self.key_heads, 1, -1).repeat(group, axis=2) for x in (q, k))
        v = v.reshape(pieces, length, self.heads, 1, -1)
        result = np.empty_like(v)
        for piece in range(pieces):  # one at a time, so that the state stays in the processor's cache
            state = np.zeros((self.heads, self.key_size, self.value_size), v.dtype)
            for at in range(length):
                row = piece, at
                state *= np.exp(g[row])[:, None, None]
                update = v[row]
                if beta is not None:
                    update = beta[row][:, None, None] * (update - k[row] @ state)
                state += k[row].swapaxes(1, 2) * update
                result[row] = q[row] @ state
        return result.reshape(pieces, length, -1)
