"""A network's operations in NumPy, on pieces of text that each start from an empty cache."""

import numpy as np

from everlite._engine.ring import Ring, Shape
from everlite.format.rotary import Angles
from everlite_export._decoder import nodes as n
from everlite_export._tflite.graph import Array

_QUERY_ROWS = 128  # scored at once, which skips most of the masked half


def _rope(x: Array, node: n.Rope) -> Array:
    length, angles = x.shape[1], Angles(node.rotary, x.shape[1])
    half = len(angles.frequencies)
    angles.fill(table := np.empty((2, length, half), np.float32), np.arange(length))
    cos, sin = table[:, :, None]
    heads = x.reshape(*x.shape[:2], -1, node.head_size)
    a, b = heads[..., :half], heads[..., half : 2 * half]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, heads[..., 2 * half :]], axis=-1).reshape(x.shape)


def _attend(q: Array, k: Array, v: Array, node: n.Attend) -> Array:
    pieces, length, _ = q.shape
    Ring(0, length, node.window).fill_own(mask := np.empty((length, length), np.float32), Shape.chain(length))
    result = np.empty_like(q)
    # [pieces, heads, group, rows, size]
    shape = pieces, length, k.shape[2] // node.head_size, -1, node.head_size
    queries, keys, values, out = (x.reshape(shape).transpose(0, 2, 3, 1, 4) for x in (q, k, v, result))
    for piece in range(pieces):
        for start in range(0, length, _QUERY_ROWS):
            rows, seen = slice(start, start + _QUERY_ROWS), slice(start + _QUERY_ROWS)
            scores = queries[piece, :, :, rows] @ keys[piece, :, :, seen].swapaxes(-1, -2)
            scores += mask[rows, seen]
            scores -= scores.max(axis=-1, keepdims=True)
            np.exp(scores, out=scores)
            out[piece, :, :, rows] = scores @ values[piece, :, :, seen] / scores.sum(axis=-1, keepdims=True)
    return result


def embed(node: n.Embed, ids: Array) -> Array:
    result, at = np.empty((*ids.shape, node.width), np.float32), 0
    for band in node.matrix.bands():
        here = (ids >= at) & (ids < at + len(band))
        result[here] = band[ids[here] - at]
        at += len(band)
    return result


def linear(node: n.Linear, weights: Array, x: Array) -> Array:
    product: Array = (x.reshape(-1, x.shape[2]) @ weights.T).reshape(*x.shape[:2], -1)
    return product if node.bias is None else product + node.bias


def apply(node: n.Node, *inputs: Array) -> Array:
    """Any operation that has no matrix to read. Values are float32 [pieces, length, width]."""
    result: Array
    match node, inputs:
        case n.Add(), (x, y):
            result = x + y
        case n.Multiply(), (x, y):
            result = x * y
        case n.Scale(), (x,):
            result = x * node.factors
        case n.PositionScale(), (x,):
            spans = np.arange(x.shape[1], dtype=np.float32) // node.period
            result = x * (1 + node.beta * np.log1p(spans))[:, None]
        case n.Norm(), (x,):
            rows = x.reshape(-1, node.size)
            result = rows / np.sqrt(np.einsum("ij,ij->i", rows, rows) / node.size + node.epsilon)[:, None]
        case n.Mix(), (x,):
            result = x.reshape(-1, len(node.matrix)) @ node.matrix
        case n.Activation(kind="tanh"), (x,):
            result = np.tanh(x)
        case n.Activation(), (x,):  # SiLU and GELU are both x (1 + tanh(f(x))) / 2
            result = x / 2 if node.kind == "silu" else (2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x)
            np.tanh(result, out=result)
            result += 1
            result *= x
            result /= 2
        case n.Rope(), (x,):
            result = _rope(x, node)
        case n.Attend(), (q, k, v):
            result = _attend(q, k, v, node)
        case _:
            raise NotImplementedError(node)
    return result.reshape(inputs[0].shape)
