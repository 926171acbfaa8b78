"""Fills in what a static graph takes besides its states: tokens or embeddings, positions and masks."""

from collections.abc import Mapping, Sequence

import numpy as np

from everlite._native.litert import CompiledModel, Tensors
from everlite.common.arrays import Array
from everlite.format.static import Port, Rings, StaticGraph, StaticSignature

_MASK_VALUES = {"float32": -0.7 * float(np.finfo(np.float32).max), "float16": -45824.0}  # as LiteRT-LM has them


def port_tensor(port: Port) -> Tensors:
    return Tensors.zeros([port.name], port.shape, port.dtype)


class Embedder:
    """A graph of its own that looks up one token at a time."""

    def __init__(self, model: CompiledModel, signatures: dict[str, list[Port]]) -> None:
        self.model = model
        name, (token, embedding) = next(iter(signatures.items()))
        self._token = port_tensor(token)
        self._embedding = port_tensor(embedding)
        self._call = model.bind(name, [self._token, self._embedding])

    def __call__(self, token: int) -> Array:
        self._token.stack[...] = token
        self._call()
        return self._embedding.stack.reshape(-1)


def _ring_positions(rings: Rings, width: int, slot: int) -> Array:
    """The position that each column of a local mask stands for, in a step from `slot`. A negative one is empty.

    A chunk sees the ring as it was, and then its own rows. A mask with no columns for those sees it once written.
    """
    own_rows = width - rings.size
    newest = slot - 1 if own_rows else slot
    in_ring = newest - (newest - np.arange(rings.size)) % rings.size
    return np.concatenate([in_ring, slot + np.arange(own_rows)])


class Buffers:
    """One signature's inputs and outputs, other than the states. All sessions share them."""

    def __init__(self, graph: StaticGraph, signature: StaticSignature, embedders: Mapping[str, Embedder]) -> None:
        ports = signature.inputs | {port.name: port for port in signature.outputs}
        self.tensors = [port_tensor(port) for port in ports.values()]
        self.arrays = {role: tensors.stack[0] for role, tensors in zip(ports, self.tensors, strict=True)}
        self._rows = signature.rows
        self._rings = graph.rings
        self._pad_token = graph.pad_token or 0
        self._embedders = embedders

    def fill(self, tokens: Sequence[int], slot: int, first_seen: int) -> None:
        """The tokens go into the slots from `slot`, and see those from `first_seen`."""
        arrays = self.arrays
        stop = slot + len(tokens)
        padding = self._rows - len(tokens)
        arrays["positions"].reshape(-1)[:] = [*range(slot, stop), *[0] * padding]
        if "tokens" in arrays:
            arrays["tokens"].reshape(-1)[:] = [*tokens, *[self._pad_token] * padding]
        for role, embedder in self._embedders.items():
            embeddings = arrays[role].reshape(self._rows, -1)
            for row, token in enumerate(tokens):
                embeddings[row] = embedder(token)
        if "parameters" in arrays:
            arrays["parameters"].reshape(-1)[:3] = [slot, stop, stop]
        if "mask" in arrays:
            mask = self._hidden("mask")
            for row in range(len(tokens)):
                mask[row, first_seen : slot + row + 1] = mask.dtype == bool
        if self._rings:
            mask = self._hidden("local_mask")
            columns = _ring_positions(self._rings, mask.shape[1], slot)
            distances = np.arange(slot, stop)[:, None] - columns
            visible = (columns >= first_seen) & (distances >= 0) & (distances < self._rings.window)
            mask[: len(tokens)][visible] = mask.dtype == bool

    def _hidden(self, role: str) -> Array:
        """A mask [rows, columns] that hides everything. True or zero would show a column."""
        mask: Array = self.arrays[role][0, 0]
        mask[...] = _MASK_VALUES.get(mask.dtype.name, False)
        return mask
