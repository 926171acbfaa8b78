"""One vector from a text's hidden states, as sentence-transformers pools them."""

from collections.abc import Callable

import numpy as np

from everlite.common.arrays import Array
from everlite.format.embedding import Pooling, PoolingMode

_LEAST_NORM = 1e-12

# Each takes the pooled tokens' states [tokens, width], and the index of the first of them in its text.
POOLS: dict[PoolingMode, Callable[[Array, int], Array]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.sum(axis=0) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states, first: np.average(states, axis=0, weights=first + 1 + np.arange(len(states))),
    "lasttoken": lambda states, _: states[-1],
}


def pool(pooling: Pooling, states: Array, first: int) -> Array:
    return np.concatenate([POOLS[mode](states[first:], first) for mode in pooling.modes])


def normalised(vectors: Array) -> Array:
    norms: Array = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.maximum(norms, _LEAST_NORM)


def finished(pooling: Pooling, vectors: Array, dimensions: int | None) -> Array:
    """A checkpoint's own width cuts unit vectors, as in sentence-transformers. `dimensions` keeps them unit vectors."""
    if dimensions:
        vectors = vectors[:, :dimensions]
    if pooling.normalise:
        vectors = normalised(vectors)
    return np.ascontiguousarray(vectors[:, : pooling.width])
