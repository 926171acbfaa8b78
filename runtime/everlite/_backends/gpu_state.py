"""A state whose keys and values stay on the GPU. A table says which token each slot holds, so no row ever moves."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from everlite._backends.gpu_caches import GpuCaches
from everlite._backends.host_state import HostState, Rotations, rotate_keys
from everlite._backends.hybrid_state import LoggedState
from everlite._backends.ring_state import RingState
from everlite._native.gpu import Lease
from everlite._state.eviction import Rule
from everlite._state.ring import Ring
from everlite._state.state import REWIND_ROWS
from everlite.common.arrays import Array
from everlite.format.gpu import MASK_VALUE
from everlite.format.recurrence import Recurrence
from everlite.format.states import Progress

_EMPTY = np.iinfo(np.int64).max  # in a table; it lies beyond any length


@dataclass
class Group:
    """One sequence's slots for one declared state."""

    cache: Lease
    tokens: Array  # [slots]: the index of each one's token. One at or beyond the length read does not count


class GpuState(RingState):
    """A step writes only slots that hold nothing needed, and a commit enters them in the table."""

    def __init__(self, caches: Sequence[GpuCaches], rotations: Sequence[Rotations], rule: Rule) -> None:
        super().__init__([each.spec for each in caches], rule)
        self._caches = caches
        self._rotations = rotations
        self._groups: list[Group] = []  # made at first use
        self._sinks: list[Array] | None = None  # their rows as the graph wrote them, once they have to be rotated
        self._sink_shift: int | None = 0  # how far the sinks in the slots are rotated beyond that

    @property
    def groups(self) -> list[Group]:
        if not self._groups:
            self._groups = [Group(each.pool.take(), np.full(each.slots, _EMPTY)) for each in self._caches]
        return self._groups

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._caches) if self._groups else 0

    def bytes_for(self, length: int) -> int:
        return sum(each.nbytes for each in self._caches)

    def _is_kept(self, ring: Ring, tokens: Array) -> Array:
        progress = self._progress
        return (tokens < progress.length) & ((tokens < ring.keep) | (tokens >= ring.oldest_kept(progress)))

    def claim(self, index: int, count: int) -> Array:
        """Slots of a state for a step's rows."""
        tokens = self.groups[index].tokens
        tokens[~self._is_kept(self.rings[index], tokens)] = _EMPTY
        slots = np.flatnonzero(tokens == _EMPTY)[:count]
        assert len(slots) == count
        return slots

    def fill_mask(self, index: int, mask: Array, positions: Array) -> None:
        """mask: [rows, slots], for rows at `positions`. Sinks stand just before the oldest survivor."""
        ring = self.rings[index]
        progress = self._progress
        tokens = self.groups[index].tokens
        is_sink = tokens < ring.keep
        seen = (tokens < progress.length) & (is_sink | (tokens >= ring.keep + progress.dropped))
        if ring.window:
            seen = seen & (positions[:, None] - (tokens + is_sink * progress.dropped) < ring.window)
        mask[...] = np.where(seen, 0, MASK_VALUE)

    def commit(self, count: int, rows: Sequence[Array]) -> None:
        """rows: for each state, [1, 1, count], the slots that the step wrote."""
        progress = self._progress
        stop = progress.length + count
        if progress.length < self.rule.keep:
            self._sinks = None
        for group, slots in zip(self.groups, rows, strict=True):
            group.tokens[group.tokens >= progress.length] = _EMPTY
            group.tokens[slots[0, 0]] = np.arange(progress.length, stop)
        if stop > max(self._wraps_after, progress.written):
            restorable = min(REWIND_ROWS, progress.restorable + stop - progress.written)
            progress = dataclasses.replace(progress, restorable=restorable)
        self._progress = progress.advanced(stop)

    def settle(self) -> None:
        progress = self._progress
        if self._sink_shift == progress.dropped:
            return
        sinks = self._original_sinks()
        self._sink_shift = None
        for index, (group, originals) in enumerate(zip(self.groups, sinks, strict=True)):
            slots = self._slots_of(index, 0, min(self.rule.keep, progress.length))
            rows = originals[:, :, : len(slots)].copy()
            rotate_keys(rows, self._rotations[index], progress.dropped)
            group.cache = self._caches[index].written(group.cache, slots, rows)
        self._sink_shift = progress.dropped

    def _slots_of(self, index: int, start: int, stop: int) -> Array:
        tokens = self.groups[index].tokens
        slots = np.flatnonzero((tokens >= start) & (tokens < stop))
        assert len(slots) == stop - start
        return slots[tokens[slots].argsort()]

    def _read(self, index: int, start: int, stop: int) -> Array:
        return self._caches[index].read(self.groups[index].cache, self._slots_of(index, start, stop))

    def _original_sinks(self) -> list[Array]:
        if self._sinks is None:
            count = min(self.rule.keep, self._progress.length)
            self._sinks = [self._read(index, 0, count) for index in range(len(self._caches))]
        return self._sinks

    def _empty(self) -> "GpuState":
        return GpuState(self._caches, self._rotations, self.rule)

    def fork(self, length: int) -> "GpuState":
        progress = self._progress.rewound(length)
        assert progress
        twin = self._empty()
        if length:
            pairs = zip(self._caches, self._groups, strict=True)
            twin.assume(progress, [Group(each.copy(own.cache), own.tokens.copy()) for each, own in pairs])
            twin.assume_sinks(self._sinks, self._sink_shift)
        return twin

    def assume(self, progress: Progress, groups: list[Group]) -> None:
        self._groups = groups
        self._progress = progress

    def assume_sinks(self, originals: list[Array] | None, shift: int | None) -> None:
        self._sinks = originals
        self._sink_shift = shift

    def _on_host(self) -> HostState:
        return HostState(self._specs, self._rotations, self.rule, None)

    def export(self) -> dict[str, Array]:
        """Copies, in the CPU's layout and type, so that either device can load them."""
        if not self._progress.length:
            return {}
        host = self._on_host()
        host.fill_from(self._progress, self._original_sinks(), self._read)
        return host.export()

    def load(self, progress: Progress, arrays: Mapping[str, Array]) -> None:
        if not progress.length:
            return
        host = self._on_host()
        host.load(progress, arrays)
        groups = []
        sinks = []
        for index, each in enumerate(self._caches):
            tokens, rows = host.kept_rows(index)
            table = np.full(each.slots, _EMPTY)
            table[: len(tokens)] = tokens
            groups.append(Group(each.written(each.pool.take(), np.arange(len(tokens)), rows), table))
            sinks.append(rows[:, :, : min(self.rule.keep, progress.length)].copy())
        self.assume_sinks(sinks, 0)
        self.assume(progress, groups)

    def check(self) -> None:
        super().check()
        progress = self._progress
        assert self._groups or not progress.length
        for index, ring in enumerate(self.rings if self._groups else []):
            self._slots_of(index, 0, min(ring.keep, progress.length))
            self._slots_of(index, min(ring.oldest_kept(progress), progress.length), progress.length)


class GpuHybridState(LoggedState, GpuState):
    """The log of its recurrent layers is on the host, as for the CPU. The GPU keeps the scans' latest matrices."""

    def __init__(
        self, caches: Sequence[GpuCaches], rotations: Sequence[Rotations], rule: Rule, recurrence: Recurrence
    ) -> None:
        GpuState.__init__(self, caches, rotations, rule)
        self._begin_log(recurrence, None)
        self.matrices: tuple[int, Lease] | None = None  # good if its last step is committed, and it has that length

    def _empty(self) -> "GpuHybridState":
        return GpuHybridState(self._caches, self._rotations, self.rule, self._recurrence)

    def fork(self, length: int) -> GpuState:
        twin = super().fork(length)
        assert isinstance(twin, GpuHybridState)
        twin.load_log(length, self.log.export(length))
        return twin

    def export(self) -> dict[str, Array]:
        return super().export() | self._log_arrays(self._progress)
