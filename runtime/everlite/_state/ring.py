"""Which slot holds which token, and which slots a row may see. All of it is arithmetic: there is no table."""

import functools
from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite.format.layout import MASK_VALUE
from everlite.format.states import Progress

SPARE_SLOTS = 32  # beyond a sliding window, so that this many rows can be written without touching it
_BUCKET_SLOTS = 64


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Ring:
    """The `keep` attention sinks own the first slots, and the rest take turns in a ring of `size` slots after them.

    A sequence never holds more than `keep + size` tokens that a layer can see, so a new token always finds its slot
    free. Until the ring wraps, token p is in slot p, and the buffers need only reach that far.
    """

    keep: int
    size: int
    window: int | None

    @classmethod
    def fitting(cls, context: int, keep: int, window: int | None) -> "Ring":
        return cls(keep, min(context - keep, (window or context) + SPARE_SLOTS), window)

    @property
    def slots(self) -> int:
        return self.keep + self.size

    def used(self, length: int) -> int:
        return min(length, self.keep + self.size)

    def capacity(self, length: int, roomy: bool = False) -> int:
        """Slots to allocate. Growing costs a copy, so it adds a bucket at a time, or if `roomy` up to a quarter."""
        used = self.used(max(length, 1))
        bucket = _BUCKET_SLOTS
        if roomy and 2 * used > self.slots:  # the old and the new then never take more than one and a half rings
            used = self.slots
        elif roomy:
            bucket = max(bucket, (1 << used.bit_length()) // 8)
        return min(_round_up(used, bucket), _round_up(self.slots, _BUCKET_SLOTS))

    def runs(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """Tokens start..stop as (first token, first slot, count). A later run may overwrite an earlier one."""
        runs = []
        while start < stop:
            slot = start if start < self.keep else self.keep + (start - self.keep) % self.size
            count = min(stop - start, self.keep + self.size - slot)
            runs.append((start, slot, count))
            start += count
        return runs

    def oldest_needed(self, length: int, dropped: int) -> int:
        """The oldest token in the ring that the next row can see."""
        if self.window:
            return max(self.keep + dropped, length + 1 - self.window)
        return self.keep + dropped

    def oldest_kept(self, progress: Progress) -> int:
        """The oldest token after the sinks that a rewind can bring back."""
        return max(self.keep, progress.written - progress.restorable - self.size)

    def visible(self, length: int, dropped: int) -> list[tuple[int, int, int]]:
        """What the next rows can see, but for their windows, as runs. Sinks stand just before the oldest survivor."""
        sinks = dropped, 0, min(self.keep, length)
        return [sinks, *self.runs(self.oldest_needed(length, dropped), length)]

    def fill_mask(self, mask: Array, length: int, dropped: int, positions: Array) -> None:
        """mask: [rows, slots], for rows at `positions` after `length` tokens."""
        mask[...] = MASK_VALUE
        for first, slot, count in self.visible(length, dropped):
            if self.window and positions.max() - first >= self.window:
                seen = positions[:, None] - np.arange(first, first + count) < self.window
                mask[:, slot : slot + count][seen] = 0
            else:
                mask[:, slot : slot + count] = 0

    def fill_own(self, mask: Array, tree: "RowTree") -> None:
        """mask: [rows, rows], between the rows of one step."""
        sees = tree.sees
        if self.window:
            sees = sees & (np.abs(np.subtract.outer(tree.depths, tree.depths)) < self.window)
        mask[...] = np.where(sees, 0, MASK_VALUE)


@dataclass(frozen=True, eq=False)
class RowTree:
    """How the rows of a step follow one another."""

    depths: Array  # [rows], positions after the first row's
    sees: Array  # bool [rows, rows]

    @functools.cached_property
    def parents(self) -> Array:
        """[rows]: the row that each follows, or -1 for the first."""
        ancestors = np.where(np.tril(self.sees, -1), np.arange(len(self.sees)), -1)
        return np.asarray(ancestors.max(axis=1))

    @staticmethod
    @functools.lru_cache(16)
    def chain(rows: int, causal: bool = True) -> "RowTree":
        return RowTree(np.arange(rows), np.tri(rows, k=0 if causal else rows, dtype=bool))

    @staticmethod
    @functools.lru_cache(64)
    def of(parents: tuple[int, ...]) -> "RowTree":
        """Each row sees itself and its ancestors. `parents` is for the rows after the first."""
        sees = np.eye(len(parents) + 1, dtype=bool)
        for row, parent in enumerate(parents, 1):
            sees[row] |= sees[parent]
        return RowTree(sees.sum(axis=1) - 1, sees)
