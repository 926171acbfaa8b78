"""The memory that holds keys and values. LiteRT reads it in place."""

import functools
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from everlite._native.litert import Tensors, zeros
from everlite.common.arrays import Array
from everlite.format.layout import SMALLEST_SCALE, BankLayout


def bytes_of(layouts: Sequence[BankLayout], slots: Sequence[int]) -> int:
    """Of one session, with that many slots in each bank."""
    return sum(layout.slot_bytes * count for layout, count in zip(layouts, slots, strict=True))


class Bank:
    """The layers that share a window, for one or more sessions side by side. Every slot holds finite values."""

    def __init__(self, layout: BankLayout, lanes: int, slots: int) -> None:
        self.layout, cache = layout, layout.cache
        count, shape = 2 * len(layout.layers), (lanes, cache.heads)  # the keys of all layers, then their values
        self.values = zeros(count, (*shape, slots, cache.head_size), cache.dtype)
        self.scales = zeros(count, (*shape, 1, slots)) if cache.dtype == "int8" else None

    @functools.cached_property
    def tensors(self) -> list[Tensors]:
        stacks = {"{}_{}": (self.values, 2), "{}_scale_{}": (self.scales, 3)}  # with the axis of the slots
        kinds = [self.layout.prefix + kind for kind in "kv"]
        return [
            Tensors([name.format(kind, layer) for kind in kinds for layer in self.layout.layers], stack, (0, slots))
            for name, (stack, slots) in stacks.items()
            if stack is not None
        ]

    def write(self, lane: int, slot: int, rows: Array) -> None:
        """rows: float32 [keys, or keys then values; heads; rows; head size]."""
        count, slots = len(rows), slice(slot, slot + rows.shape[2])
        if self.scales is not None:
            # Non-negative floats order as their bits do, and NumPy's integer maximum is much the faster.
            scales = (rows.view(np.int32) & 0x7FFFFFFF).max(axis=-1).view(np.float32) + SMALLEST_SCALE
            self.scales[:count, lane, :, 0, slots] = scales
            rows = rows * (127 / scales)[..., None]
            np.rint(rows, out=rows)
        self.values[:count, lane, :, slots] = rows

    def copy(self, lane: int, source: "Bank", source_lane: int, slots: int) -> None:
        self.values[:, lane, :, :slots] = source.values[:, source_lane, :, :slots]
        if self.scales is not None and source.scales is not None:
            self.scales[:, lane, ..., :slots] = source.scales[:, source_lane, ..., :slots]


class Block:
    """All the cache inputs of one step. Each session in it owns one lane: one index on the leading axis."""

    def __init__(self, layouts: list[BankLayout], lanes: int, slots: tuple[int, ...]) -> None:
        self.lanes = lanes
        self.slots: tuple[int, ...] = slots
        self.banks = [Bank(layout, lanes, n) for layout, n in zip(layouts, slots, strict=True)]
        self.nbytes = lanes * bytes_of(layouts, slots)


def _discard(path: Path) -> None:
    with suppress(OSError):  # on Windows a virus scanner may have it open; it then goes with its folder
        path.unlink()


class SetAside:
    """Arrays in a file that lasts as long as this object."""

    def __init__(self, path: Path, arrays: dict[str, Array]) -> None:
        self._path, self._names = path, list(arrays)
        weakref.finalize(self, _discard, path)
        with path.open("wb") as file:
            for array in arrays.values():
                np.save(file, np.ascontiguousarray(array))

    def load(self) -> dict[str, Array]:
        with self._path.open("rb") as file:
            return {name: np.load(file) for name in self._names}
