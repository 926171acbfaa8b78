"""A state in NumPy arrays. Eviction moves no memory: it frees slots, and the attention sinks are rotated again."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from everlite._backends.ring_state import RingState
from everlite._native import kernels
from everlite._state.eviction import Rule
from everlite._state.kv import BatchKVCache, KVCache, KVGroup, bytes_of
from everlite._state.ring import SPARE_SLOTS, Ring
from everlite._state.state import REWIND_ROWS, fill
from everlite.common.arrays import Array
from everlite.format.rotary import Angles
from everlite.format.states import KVSpec, Progress

_UNDO_RING = Ring(0, REWIND_ROWS, None)  # the row that token p overwrote is kept in slot p mod REWIND_ROWS

Rotations = list[tuple[Angles, list[int]]]  # of one state: each set of angles, with the layers that use it


def rotations_of(spec: KVSpec, context: int) -> Rotations:
    distinct = [rotary for index, rotary in enumerate(spec.rotaries) if rotary and rotary not in spec.rotaries[:index]]
    return [
        (Angles(rotary, context), [index for index, own in enumerate(spec.rotaries) if own == rotary])
        for rotary in distinct
    ]


def rotate_keys(rows: Array, rotations: Rotations, distance: int) -> None:
    """rows: [keys, or keys then values; heads; tokens; head size]."""
    for angles, layers in rotations:
        rows[layers] = angles.advance(rows[layers], distance)


class HostState(RingState):
    """Before it writes a slot, it publishes a progress under which that slot holds nothing that is needed."""

    def __init__(
        self, specs: Sequence[KVSpec], rotations: Sequence[Rotations], rule: Rule, table: kernels.StepTable | None
    ) -> None:
        """With a table, our kernels read it, so spare slots cost no time, and they round its rows."""
        super().__init__(specs, rule)
        self.cache: KVCache | None = None
        self._table = table
        self._fused = bool(table)
        self._rotations = rotations
        self._undo: list[KVGroup] = []  # made when a ring first wraps
        # The sinks' keys as the graph returned them: float32 [layers, heads, keep, head size].
        self._sinks = [np.zeros((len(s.layers), s.heads, rule.keep, s.head_size), np.float32) for s in specs]
        self._sink_shift: int | None = 0  # how far the sinks in the slots are rotated beyond that

    @property
    def nbytes(self) -> int:
        return self.cache.batch.bytes_each if self.cache else 0

    def capacities(self, length: int) -> tuple[int, ...]:
        return tuple([ring.capacity(length, roomy=self._fused) for ring in self.rings])

    def bytes_for(self, length: int) -> int:
        return bytes_of(self._specs, self.capacities(length))

    def move_to(self, cache: KVCache) -> None:
        if self.cache:
            for ring, target, source in zip(self.rings, cache.groups, self.cache.groups, strict=True):
                target.copy(0, source, 0, ring.used(self._progress.length))
        self.cache = cache

    def _alone(self, length: int) -> KVCache:
        return BatchKVCache(self._specs, 1, self.capacities(length)).member(0)

    def allocated(self) -> KVCache:
        self.cache = self.cache or self._alone(0)
        return self.cache

    def compact(self) -> None:
        if self.cache and self.cache.batch.batch_size > 1:
            self.move_to(self._alone(self._progress.length))

    def settle(self) -> None:
        progress = self._progress
        if progress.restorable and progress.written > progress.length:
            self._restore_overwritten()
        if self._sink_shift != progress.dropped:
            self._rotate_sinks(progress.dropped)

    def _undo_runs(self, ring: Ring, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """What tokens start..stop first overwrite, as (slot, slot in the undo ring, count)."""
        start = max(start, ring.slots)
        for first, slot, count in ring.runs(start, min(stop, start + ring.size)):
            for token, undo_slot, length in _UNDO_RING.runs(first, first + count):
                yield slot + token - first, undo_slot, length

    def _restore_overwritten(self) -> None:
        progress = self._progress
        oldest = progress.written - progress.restorable
        target = max(progress.length, oldest)
        groups = self.cache.groups if self.cache else []
        for ring, group, undo in zip(self.rings, groups, self._undo, strict=False):
            used = ring.used(progress.length)
            for slot, undo_slot, count in self._undo_runs(ring, target, progress.written):
                group.copy(slot, undo, undo_slot, max(0, min(count, used - slot)))
        self._progress = dataclasses.replace(progress, written=target, restorable=target - oldest)

    def _rotate_sinks(self, dropped: int) -> None:
        """Puts them just before the oldest survivor. Starting from the originals, errors never add up."""
        self._sink_shift = None
        if self.cache and self.rule.keep and self._progress.length:
            held = min(self.rule.keep, self._progress.length)
            for group, originals, rotations in zip(self.cache.groups, self._sinks, self._rotations, strict=True):
                keys = originals[:, :, :held].copy()
                rotate_keys(keys, rotations, dropped)
                group.write(0, keys)
        self._sink_shift = dropped

    def commit(self, count: int, rows: Sequence[Array]) -> None:
        """rows: for each state, float32 [keys then values, heads, count, head size]."""
        stop = self._progress.length + count
        cache = self.cache
        if not cache or any(ring.used(stop) > slots for ring, slots in zip(self.rings, cache.batch.slots, strict=True)):
            cache = self._alone(stop)
            self.move_to(cache)
        if stop <= self._wraps_after or count <= SPARE_SLOTS:
            self._write(cache, rows)
            return
        for at in range(0, count, SPARE_SLOTS):  # more at once would overwrite a sliding window
            self._write(cache, [new[:, :, at : at + SPARE_SLOTS] for new in rows])

    def _write(self, cache: KVCache, rows: Sequence[Array]) -> None:
        start = self._progress.length
        stop = start + rows[0].shape[2]
        if stop > max(self._wraps_after, self._progress.written):
            self._keep_overwritten(cache, stop)
        for ring, group, sinks, new in zip(self.rings, cache.groups, self._sinks, rows, strict=True):
            if start < ring.keep:
                sinks[:, :, start:stop] = new[: len(sinks), :, : ring.keep - start]
            for first, slot, count in ring.runs(start, stop):
                group.write(slot, new[:, :, first - start : first - start + count], self._fused)
        self._progress = self._progress.advanced(stop)

    def _keep_overwritten(self, cache: KVCache, stop: int) -> None:
        """Copies what tokens up to `stop` will overwrite into the undo ring, and counts them as written."""
        progress = self._progress
        new = stop - progress.written
        kept = min(progress.restorable, REWIND_ROWS - new)
        self._progress = dataclasses.replace(progress, restorable=kept)
        self._undo = self._undo or self._new_undo()
        for ring, group, undo in zip(self.rings, cache.groups, self._undo, strict=True):
            for slot, undo_slot, count in self._undo_runs(ring, progress.written, stop):
                undo.copy(undo_slot, group, slot, count)
        self._progress = dataclasses.replace(progress, written=stop, restorable=kept + new)

    def _new_undo(self) -> list[KVGroup]:
        return BatchKVCache(self._specs, 1, (REWIND_ROWS,) * len(self._specs)).member(0).groups

    def _empty(self) -> "HostState":
        return HostState(self._specs, self._rotations, self.rule, self._table)

    def fork(self, length: int) -> "HostState":
        progress = self._progress.rewound(length)
        assert progress
        twin = self._empty()
        twin.load(progress, self._arrays(progress))
        twin.settle()
        return twin

    def _arrays(self, progress: Progress) -> dict[str, Array]:
        return self._slots(progress)

    def _slots(self, progress: Progress) -> dict[str, Array]:
        if not self.cache or not progress.length:
            return {}
        arrays = {}
        for index, (ring, group) in enumerate(zip(self.rings, self.cache.groups, strict=True)):
            arrays[f"kept_keys_{index}"] = self._sinks[index]
            arrays |= {f"{name}_{index}": view for name, view in group.first(ring.used(progress.length)).items()}
        for index, group in enumerate(self._undo if progress.restorable else []):
            arrays |= {f"undo_{name}_{index}": view for name, view in group.first(REWIND_ROWS).items()}
        return arrays

    def export(self) -> dict[str, Array]:
        return self._arrays(self._progress)

    def load(self, progress: Progress, arrays: Mapping[str, Array]) -> None:
        if not progress.length:
            return
        self._allocate(progress)
        fill(self._slots(progress), arrays)
        self._progress = progress

    def _allocate(self, progress: Progress) -> None:
        self.cache = self._alone(progress.length)
        if progress.restorable:
            self._undo = self._new_undo()
        self._sink_shift = None

    def _places(self, index: int) -> Iterator[tuple[int, KVGroup, int, int]]:
        """Where a state's tokens after the sinks lie, oldest first, as (first token, group, first slot, count)."""
        assert self.cache
        progress = self._progress
        ring = self.rings[index]
        oldest = ring.oldest_kept(progress)
        in_ring = max(oldest, progress.written - ring.size)
        for first, slot, count in _UNDO_RING.runs(oldest + ring.size, min(in_ring, progress.length) + ring.size):
            yield first - ring.size, self._undo[index], slot, count
        for first, slot, count in ring.runs(in_ring, progress.length):
            yield first, self.cache.groups[index], slot, count

    def kept_rows(self, index: int) -> tuple[Array, Array]:
        """Every token that a state still has, and their rows in float32. The sinks come first, as they first were."""
        assert self.cache
        held = min(self.rule.keep, self._progress.length)
        sinks = self.cache.groups[index].read(0, held)
        sinks[: len(self._sinks[index])] = self._sinks[index][:, :, :held]
        tokens = [np.arange(held)]
        rows = [sinks]
        for first, group, slot, count in self._places(index):
            tokens.append(np.arange(first, first + count))
            rows.append(group.read(slot, count))
        return np.concatenate(tokens), np.concatenate(rows, axis=2)

    def fill_from(self, progress: Progress, sinks: Sequence[Array], read: Callable[[int, int, int], Array]) -> None:
        """Fills an empty state. `read` takes a state's index and a range of tokens, and gives their rows."""
        self._allocate(progress)
        self._progress = progress
        for index, group in enumerate(self.allocated().groups):
            held = min(self.rule.keep, progress.length)
            group.write(0, sinks[index][:, :, :held])
            self._sinks[index][:, :, :held] = sinks[index][: len(self._sinks[index]), :, :held]
            for first, target, slot, count in self._places(index):
                target.write(slot, read(index, first, first + count))

    def check(self) -> None:
        super().check()
        assert self.cache or not self._progress.length
        assert self._undo or not self._progress.restorable
        for ring, group in zip(self.rings, self.cache.groups if self.cache else [], strict=False):
            assert group.values.shape[2] >= ring.used(self._progress.length)
            assert all(np.isfinite(view).all() for view in group.first(ring.slots).values())
