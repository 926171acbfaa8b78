"""Attention of the inputs q, k and v. The scale of the scores is already in q."""

from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite.format.layout import MASK_VALUE
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops.node import Node, Stateful

_QUERY_ROWS = 128  # scored at once, which skips most of the masked half


def _by_head(x: Array, kv_heads: int, head_dim: int) -> Array:
    """A view [pieces, kv_heads, group, length, head_dim]."""
    return x.reshape(*x.shape[:2], kv_heads, -1, head_dim).transpose(0, 2, 3, 1, 4)


def _weighted_sum(scores: Array, values: Array) -> Array:
    """softmax(scores) @ values. It overwrites `scores`."""
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    result: Array = scores @ values / scores.sum(axis=-1, keepdims=True)
    return result


@dataclass(eq=False)
class Attend(Stateful):
    """Causal, grouped-query attention over the KV cache and the new rows."""

    head_dim: int
    window: int | None

    @property
    def kv_heads(self) -> int:
        return self.inputs[1].width // self.head_dim

    def evaluate(self, q: Array, k: Array, v: Array) -> Array:
        pieces, length, _ = q.shape
        distances = np.arange(length)[:, None] - np.arange(length)
        visible = (distances >= 0) & (distances < (self.window or length))
        mask = np.where(visible, 0, MASK_VALUE).astype(np.float32)
        result = np.empty(q.shape, q.dtype)
        queries, keys, values, out = (_by_head(x, self.kv_heads, self.head_dim) for x in (q, k, v, result))
        for piece in range(pieces):
            for start in range(0, length, _QUERY_ROWS):
                rows = slice(start, start + _QUERY_ROWS)
                seen = slice(start + _QUERY_ROWS)
                scores = queries[piece, :, :, rows] @ keys[piece, :, :, seen].swapaxes(-1, -2)
                scores += mask[rows, seen]
                out[piece, :, :, rows] = _weighted_sum(scores, values[piece, :, :, seen])
        return result


class AttendAll(Attend):
    """An encoder's attention. A row sees those on both sides that are nearer than the window, and there is no cache."""

    def evaluate(self, q: Array, k: Array, v: Array) -> Array:
        length = q.shape[1]
        distances = np.abs(np.arange(length)[:, None] - np.arange(length))
        mask = np.where(distances < (self.window or length), 0, MASK_VALUE).astype(np.float32)
        queries, keys, values = (_by_head(x, self.kv_heads, self.head_dim) for x in (q, k, v))
        result = _weighted_sum(queries @ keys.swapaxes(-1, -2) + mask, values)
        return result.transpose(0, 3, 1, 2, 4).reshape(q.shape)


@dataclass(eq=False)
class AttendCross(Stateful):
    """Attention of the one input, q, over a layer of the cross state: an encoder's keys and values, written once."""

    head_dim: int
    layer: int

    def evaluate(self, q: Array, k: Array, v: Array) -> Array:
        """`k` and `v` are that layer."""
        queries, keys, values = (_by_head(x, self.width // self.head_dim, self.head_dim) for x in (q, k, v))
        return _weighted_sum(queries @ keys.swapaxes(-1, -2), values).transpose(0, 3, 1, 2, 4).reshape(q.shape)


@dataclass(eq=False)
class AttendContext(Attend):
    """A drafter's attention. Its KV cache holds `context`: keys and values made from the model's own rows."""

    context: list[Node]


@dataclass(eq=False)
class AttendRelative(Stateful):
    """Attention with Transformer-XL's relative positions. A chunk's rows see each other, and the KV cache."""

    head_dim: int
    projection: Matrix  # of the sinusoidal signal of a distance
    position_bias: Array  # [heads, head_dim], added to the queries where they meet the positions

    @property
    def heads(self) -> int:
        return self.width // self.head_dim

    def positions(self, distances: Array) -> Array:
        """The projected signal of each distance from a query back to a key: [heads, distances, head_dim]."""
        angles = distances[:, None] * 1e4 ** (-np.arange(0, self.width, 2) / self.width)
        signal = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, self.width).astype(np.float32)
        projected: Array = signal @ self.projection.whole().T
        return projected.reshape(-1, self.heads, self.head_dim).transpose(1, 0, 2)

    def evaluate(self, q: Array, k: Array, v: Array) -> Array:
        """Each piece is one chunk."""
        length = q.shape[1]
        queries, keys, values = (_by_head(x, self.heads, self.head_dim)[:, :, 0] for x in (q, k, v))
        distances = np.arange(length)[:, None] - np.arange(length)
        positions = self.positions(distances.ravel()).reshape(self.heads, length, length, self.head_dim)
        scores = queries @ keys.swapaxes(-1, -2)
        scores += np.einsum("phqd,hqkd->phqk", queries + self.position_bias[:, None], positions)
        return _weighted_sum(scores, values).transpose(0, 2, 1, 3).reshape(q.shape)
