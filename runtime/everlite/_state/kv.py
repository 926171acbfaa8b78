"""The memory that holds keys and values. LiteRT reads it in place."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from everlite._native import kernels
from everlite._native.litert import zeros
from everlite.common.arrays import Array
from everlite.format.layout import SMALLEST_SCALE
from everlite.format.states import KVSpec


def bytes_of(specs: Sequence[KVSpec], slots: Sequence[int]) -> int:
    """Of one sequence, with that many slots for each state."""
    return sum(spec.slot_bytes * count for spec, count in zip(specs, slots, strict=True))


@dataclass(frozen=True)
class KVGroup:
    """One sequence's slots for one declared state. The first axis has the keys of all layers, then their values."""

    values: Array  # [2 * layers, heads, slots, head size], always finite
    scales: Array | None  # [2 * layers, heads, slots], for int8

    @functools.cached_property
    def for_kernels(self) -> kernels.Cache:
        return kernels.Cache(self.values, self.scales)

    def write(self, slot: int, rows: Array, with_kernels: bool = False) -> None:
        """rows: float32 [keys, or keys then values; heads; rows; head size]."""
        if with_kernels and self.scales is not None:
            self.for_kernels.store(slot, rows)
            return
        count = len(rows)
        slots = slice(slot, slot + rows.shape[2])
        if self.scales is not None:
            # Non-negative floats order as their bits do, and NumPy's integer maximum is much the faster.
            scales = (rows.view(np.int32) & 0x7FFFFFFF).max(axis=-1).view(np.float32) + SMALLEST_SCALE
            self.scales[:count, :, slots] = scales
            rows = rows * (127 / scales)[..., None]
            np.rint(rows, out=rows)
        self.values[:count, :, slots] = rows

    def read(self, slot: int, count: int) -> Array:
        """A copy in float32."""
        rows = self.values[:, :, slot : slot + count].astype(np.float32)
        if self.scales is not None:
            rows *= self.scales[:, :, slot : slot + count, None] / 127
        return rows

    def copy(self, slot: int, source: "KVGroup", source_slot: int, count: int) -> None:
        targets = slice(slot, slot + count)
        sources = slice(source_slot, source_slot + count)
        self.values[:, :, targets] = source.values[:, :, sources]
        if self.scales is not None and source.scales is not None:
            self.scales[:, :, targets] = source.scales[:, :, sources]

    def first(self, count: int) -> dict[str, Array]:
        """Views of that many slots."""
        views = {"values": self.values[:, :, :count]}
        if self.scales is not None:
            views["scales"] = self.scales[:, :, :count]
        return views


class BatchKVCache:
    """The KV caches of the sequences that share a step, side by side on a batch axis."""

    def __init__(self, specs: Sequence[KVSpec], batch_size: int, slots: tuple[int, ...]) -> None:
        self.batch_size = batch_size
        self.slots = slots  # of each state
        self.bytes_each = bytes_of(specs, slots)
        self.values: list[Array] = []  # for each state: [2 * layers, batch, heads, slots, head size]
        self.scales: list[Array | None] = []  # [2 * layers, batch, heads, 1, slots]
        for spec, count in zip(specs, slots, strict=True):
            tensors = 2 * len(spec.layers)
            self.values.append(zeros(tensors, (batch_size, spec.heads, count, spec.head_size), spec.dtype))
            self.scales.append(zeros(tensors, (batch_size, spec.heads, 1, count)) if spec.dtype == "int8" else None)

    def member(self, batch_index: int) -> "KVCache":
        groups = [
            KVGroup(values[:, batch_index], None if scales is None else scales[:, batch_index, :, 0])
            for values, scales in zip(self.values, self.scales, strict=True)
        ]
        return KVCache(self, batch_index, groups)


@dataclass(frozen=True, eq=False)
class KVCache:
    """One sequence's place in a batch."""

    batch: BatchKVCache
    batch_index: int
    groups: list[KVGroup]  # for each state
