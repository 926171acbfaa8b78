"""One session's tokens, and the keys and values of those that have been read."""

import copy
import dataclasses
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from everlite._engine.buffers import Block
from everlite._engine.eviction import Rule
from everlite._engine.ring import Ring
from everlite._engine.rotary import Angles
from everlite._native.litert import Array
from everlite._store.manifest import CacheLayout


@dataclass(frozen=True)
class Step:
    """Rows that a session is about to read. Planning and running one changes nothing; committing it does."""

    cache: "Cache"
    tokens: Sequence[int]
    dropped: int  # the session's total, with the eviction that this step needs
    outputs: int  # how many of the last rows get logits


@dataclass(frozen=True)
class Progress:
    """How far a session has read. It is replaced whole, so an interrupt cannot leave half of it."""

    length: int = 0  # tokens read
    dropped: int = 0
    evictions: int = 0
    evicted_at: int = 0  # `length` at the last eviction
    written: int = 0  # the greatest `length` that these slots have seen


class Cache:
    """`tokens` is the truth. The slots follow it: whatever has not been read yet is read by later steps."""

    def __init__(self, layout: CacheLayout, angles: list[Angles], rule: Rule) -> None:
        self.layout, self.angles = layout, angles
        self.bank_layers = list(layout.banks.values())
        self.tokens = array("i")
        self.origin = 0  # the rotary position of the first token
        self.rule = rule
        self.bookmark: int | None = None
        self.unread_all()

    def unread_all(self) -> None:
        """Frees the slots, and keeps the tokens."""
        rule, self.progress = self.rule, Progress()
        self.rings = [Ring.fitting(rule.context, rule.keep, window) for window in self.layout.banks]
        self.block: Block | None = None
        self.lane = 0
        # Per bank, the kept keys as the graph returned them: float32 [layers, heads, keep, head size].
        shape = self.layout.heads, rule.keep, self.layout.head_size
        self.kept_keys = [np.zeros((len(layers), *shape), np.float32) for layers in self.bank_layers]
        self.kept_shift: int | None = 0  # how far the kept keys in the slots are rotated beyond that
        self.snapshot: Cache | None = None  # taken when the bookmark's slots were about to be overwritten

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.progress.length

    def capacities(self, length: int) -> tuple[int, ...]:
        return tuple(ring.capacity(length) for ring in self.rings)

    def plan(self, most_rows: int, outputs_from: int) -> Step:
        """The next rows, which never cross an eviction. Tokens from index `outputs_from` on get logits."""
        length = self.progress.length
        dropped = self.rule.dropped_to_admit(self.tokens, length, self.progress.dropped)
        stop = min(len(self.tokens), length + most_rows, self.rule.context + dropped)
        return Step(self, self.tokens[length:stop], dropped, max(0, stop - max(length, outputs_from)))

    def move_to(self, block: Block, lane: int) -> None:
        if self.block:
            for ring, bank, source in zip(self.rings, block.banks, self.block.banks, strict=True):
                bank.copy(lane, source, self.lane, ring.used(self.progress.length))
        self.block, self.lane = block, lane

    def rotate_kept(self, dropped: int) -> None:
        """Puts the kept keys just before the oldest survivor. Starting from the originals, errors never add up."""
        if dropped == self.kept_shift or not self.rule.keep:
            return
        assert self.block
        self.kept_shift = None
        for bank, originals in zip(self.block.banks, self.kept_keys, strict=True):
            keys = originals.copy()
            for index, angles in enumerate(self.angles):
                chosen = [self.layout.layers[layer].rotary == index for layer in bank.layers]
                keys[chosen] = angles.advance(originals[chosen], dropped)
            bank.write(self.lane, 0, keys)
        self.kept_shift = dropped

    def commit(self, step: Step, rows: Sequence[Array]) -> None:
        """rows: per bank, float32 [keys then values, heads, rows, head size]."""
        before = self.progress
        start, stop = before.length, before.length + rows[0].shape[2]
        evicts = step.dropped != before.dropped
        # Slots are overwritten under this state, in which they already count as free.
        evictions, evicted_at = (before.evictions + 1, start) if evicts else (before.evictions, before.evicted_at)
        writing = Progress(start, step.dropped, evictions, evicted_at, max(before.written, stop))
        if self.bookmark is not None and self.snapshot is None and not self._can_return(writing, self.bookmark):
            self._take_snapshot(self.bookmark)
        slots = self.capacities(stop)
        if not self.block or any(needed > held for needed, held in zip(slots, self.block.slots, strict=True)):
            self.move_to(Block(self.layout, 1, slots), 0)
        assert self.block
        self.progress = writing
        for ring, bank, kept, new in zip(self.rings, self.block.banks, self.kept_keys, rows, strict=True):
            if start < ring.keep:
                kept[:, :, start:stop] = new[: len(kept), :, : ring.keep - start]
            for first, slot, count in ring.runs(start, stop):
                bank.write(self.lane, slot, new[:, :, first - start : first - start + count])
        self.progress = Progress(stop, step.dropped, evictions, evicted_at, writing.written)

    def _can_return(self, progress: Progress, length: int) -> bool:
        """Whether the slots still hold all that a cold run would hold after `length` tokens."""
        return length >= progress.evicted_at and all(
            ring.oldest_needed(length, progress.dropped) >= progress.written - ring.size for ring in self.rings
        )

    def reusable(self, length: int) -> int:
        """How many tokens would still count as read after `unread_from(length)`."""
        length = min(length, self.progress.length)
        if self._can_return(self.progress, length):
            return length
        return self.snapshot.reusable(length) if self.snapshot else 0

    def unread_from(self, length: int) -> None:
        """Goes back to `length` tokens read: in place if the slots allow, else by the snapshot, else to the start."""
        length = min(length, self.progress.length)
        if self._can_return(self.progress, length):
            self.progress = dataclasses.replace(self.progress, length=length)
        elif (saved := self.snapshot) and saved.reusable(length):
            saved.unread_from(length)
            self.block, self.lane, self.progress, self.snapshot = saved.block, saved.lane, saved.progress, None
            self.kept_keys, self.kept_shift = saved.kept_keys, saved.kept_shift
        else:
            self.unread_all()

    def truncate(self, length: int) -> None:
        self.unread_from(length)
        if self.bookmark is not None and length < self.bookmark:
            self.set_bookmark(None)
        del self.tokens[length:]

    def set_bookmark(self, length: int | None) -> None:
        """`truncate` can then return to this length without reading the tokens before it again."""
        if length != self.bookmark:
            self.snapshot, self.bookmark = None, length

    def _take_snapshot(self, length: int) -> None:
        snapshot = self.fork()
        snapshot.unread_from(length)
        del snapshot.tokens[:]  # it only lends its slots
        self.snapshot = snapshot

    def set_rule(self, rule: Rule) -> None:
        """Another rule means other slots and other evictions, so the tokens are read again."""
        if rule != self.rule:
            self.rule = rule
            self.unread_all()

    def fork(self) -> "Cache":
        """A copy that shares no slots."""
        twin = copy.copy(self)
        twin.tokens, twin.kept_keys = self.tokens[:], [keys.copy() for keys in self.kept_keys]
        twin.snapshot = twin.bookmark = None
        if self.block:
            twin.move_to(Block(self.layout, 1, self.capacities(self.progress.length)), 0)
        return twin
