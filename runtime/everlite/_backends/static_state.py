"""The state of a graph that has a fixed number of slots and writes them itself. Token i of those held is in slot i."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from everlite._backends.static_recurrent import COPIES, Checkpoints, Copies
from everlite._native.litert import zeros
from everlite._state.eviction import Rule
from everlite._state.state import REWIND_ROWS, State, fill
from everlite.common.arrays import Array
from everlite.format.rotary import Angles
from everlite.format.states import Progress
from everlite.format.static import StaticGraph


def session_bytes(graph: StaticGraph) -> int:
    return graph.nbytes + COPIES * sum(port.nbytes for port in graph.recurrent or [])


class Elsewhere(Protocol):
    """A copy of some caches on another device."""

    def download(self, stacks: dict[str, Array]) -> None: ...


class Slots:
    """The graph's caches."""

    def __init__(self, graph: StaticGraph) -> None:
        self.stacks = {port.name: zeros(1, port.shape, port.dtype) for port in graph.unrolled}
        self.axes = {port.name: graph.key_axis for port in graph.keys}
        self.axes |= {port.name: graph.value_axis for port in graph.values}
        self._rows = {name: np.moveaxis(stack[0], self.axes[name], 0) for name, stack in self.stacks.items()}
        self.elsewhere: Elsewhere | None = None
        self._is_behind = False  # that copy

    def written_elsewhere(self, copy: Elsewhere) -> None:
        self._is_behind = True
        self.elsewhere = copy

    @property
    def rows(self) -> dict[str, Array]:
        """Views with the tokens on the first axis, and the channels on the last."""
        if self.elsewhere and self._is_behind:
            self.elsewhere.download(self.stacks)
            self._is_behind = False
        return self._rows

    def first(self, count: int) -> dict[str, Array]:
        """Views in the graph's own layout."""
        return {name: np.moveaxis(rows[:count], 0, self.axes[name]) for name, rows in self.rows.items()}


@dataclass(frozen=True)
class _Contents:
    """Replaced whole."""

    progress: Progress
    slots: Slots | None = None
    filled: int = 0  # slots that are up to date; held tokens beyond them must be read again
    removed: tuple[dict[str, Array], ...] = ()  # the rows that each of the latest evictions shifted out
    checkpoints: Checkpoints = Checkpoints()  # of any recurrent state, which has read the filled slots  # noqa: RUF009


class StaticState(State):
    """A step writes only slots beyond the filled ones. An eviction shifts into new slots, and leaves the old whole.

    With no rotary settings nothing can be shifted, so after an eviction the held tokens are read again. A recurrent
    state then starts again with them; otherwise it runs on untouched.
    """

    def __init__(self, graph: StaticGraph, rule: Rule) -> None:
        self.rule = rule
        self._graph = graph
        self._contents = _Contents(Progress())
        self._copies: Copies | None = None  # made at first use

    @property
    def progress(self) -> Progress:
        return self._contents.progress

    @property
    def filled(self) -> int:
        return self._contents.filled

    @property
    def slots(self) -> Slots:
        slots = self._contents.slots or Slots(self._graph)
        if not self._contents.slots:
            self._contents = dataclasses.replace(self._contents, slots=slots)
        return slots

    @property
    def copies(self) -> Copies:
        self._copies = self._copies or Copies(self._graph.recurrent or [])
        return self._copies

    @property
    def checkpoints(self) -> Checkpoints:
        return self._contents.checkpoints

    @property
    def nbytes(self) -> int:
        return session_bytes(self._graph) if self._contents.slots else 0

    def bytes_for(self, length: int) -> int:
        return session_bytes(self._graph)

    def overwrites(self, length: int) -> bool:
        return length > self.rule.context or bool(self._graph.recurrent)

    def _spliced(self, contents: _Contents, remove: int, insert: Mapping[str, Array]) -> Slots:
        """New slots, in which `insert` takes the place of `remove` rows after the sinks, and later rows move along."""
        assert contents.slots and self._graph.rotary
        keep = self.rule.keep
        rotaries = {port.name: rotary for port, rotary in zip(self._graph.keys, self._graph.rotary, strict=True)}
        slots = Slots(self._graph)
        for name, old in contents.slots.rows.items():
            inserted = insert.get(name, old[:0])
            moved = old[keep + remove : contents.filled]
            rotary = rotaries.get(name)
            if rotary:
                moved = Angles(rotary, self._graph.length).advance(moved, len(inserted) - remove)
            new = slots.rows[name]
            at = keep + len(inserted)
            new[:keep] = old[:keep]
            new[keep:at] = inserted
            new[at : at + len(moved)] = moved
        return slots

    def _undoable(self, progress: Progress) -> int:
        """Of the latest evictions, how many lie within reach of a rewind."""
        times = [progress.evicted_at, *(eviction.evicted_at for eviction in reversed(progress.earlier))]
        return sum(time > progress.length - REWIND_ROWS for time in times[: progress.evictions])

    def evict(self, dropped: int) -> None:
        contents = self._contents
        keep = self.rule.keep
        count = dropped - contents.progress.dropped
        progress = contents.progress.evicted(dropped)
        if not self._graph.rotary or not contents.slots or contents.filled < keep + count:
            filled = 0 if self._graph.recurrent else min(contents.filled, keep)
            self._contents = _Contents(progress, contents.slots, filled)
            return
        removed = {name: rows[keep : keep + count].copy() for name, rows in contents.slots.rows.items()}
        recent = (*contents.removed, removed)[-self._undoable(progress) :]
        checkpoints = contents.checkpoints
        if self._graph.recurrent:
            checkpoints = checkpoints.shifted(count)
        slots = self._spliced(contents, count, {})
        self._contents = _Contents(progress, slots, contents.filled - count, recent, checkpoints)

    def commit(self, count: int, rows: object = None) -> None:
        """Also counts rows that were read again."""
        contents = self._contents
        filled = contents.filled + count
        length = max(contents.progress.length, filled + contents.progress.dropped)
        progress = contents.progress.advanced(length)
        removed = contents.removed if length - progress.evicted_at < REWIND_ROWS else ()
        checkpoints = contents.checkpoints
        if self._graph.recurrent:
            checkpoints = checkpoints.advanced(progress.dropped, filled)
        self._contents = _Contents(progress, contents.slots, filled, removed, checkpoints)

    def can_truncate(self, length: int) -> bool:
        progress = self.progress
        then = progress.rewound(length)
        if then is None:
            return False
        if self._graph.rotary and progress.evictions - then.evictions > len(self._contents.removed):
            return False
        if not self._graph.recurrent or self.checkpoints.at(then).kept:
            return True
        # All the held tokens would be read again. Beyond a short rewind, the sequence's snapshot is a better way.
        starts_from_zeros = not self._graph.rotary or not then.dropped
        return starts_from_zeros and length >= progress.length - REWIND_ROWS

    def survives(self, length: int, dropped: int, rows: int) -> bool:
        """Going back across an eviction is slow even where it can be done, so it counts as a loss.

        So does any step of a recurrent state, whose checkpoints soon give way to later ones.
        """
        return not self._graph.recurrent and length >= self.progress.evicted(dropped).evicted_at

    def _truncated(self, length: int) -> _Contents:
        contents = self._contents
        then = contents.progress.rewound(length)
        assert then
        while contents.progress.evictions > then.evictions:
            contents = self._before_eviction(contents)
        checkpoints = self.checkpoints.at(then)
        filled = checkpoints.filled if self._graph.recurrent else min(contents.filled, then.held)
        return dataclasses.replace(contents, progress=then, filled=filled, checkpoints=checkpoints)

    def _before_eviction(self, contents: _Contents) -> _Contents:
        at_eviction = contents.progress.rewound(contents.progress.evicted_at)
        before = contents.progress.rewound(contents.progress.evicted_at - 1)
        assert at_eviction and before
        if not contents.removed:
            return _Contents(before, contents.slots, min(contents.filled, self.rule.keep))
        contents = dataclasses.replace(contents, filled=at_eviction.held)
        return _Contents(before, self._spliced(contents, 0, contents.removed[-1]), before.held, contents.removed[:-1])

    def truncate(self, length: int) -> None:
        self._contents = self._truncated(length)

    def fork(self, length: int) -> "StaticState":
        contents = self._truncated(length)
        twin = StaticState(self._graph, self.rule)
        twin.load(contents.progress, self._arrays(contents))
        return twin

    def export(self) -> dict[str, Array]:
        return self._arrays(self._contents)

    def load(self, progress: Progress, arrays: Mapping[str, Array]) -> None:
        if not progress.length:
            return
        slots = Slots(self._graph)
        filled = np.zeros(1, np.int32)
        fill({"filled": filled, **slots.first(progress.held)}, arrays)
        if filled[0] < 0:
            raise ValueError("filled is negative")
        removed: list[dict[str, Array]] = []
        totals = [progress.dropped, *(eviction.dropped for eviction in reversed(progress.earlier))]
        for age in range(len(progress.earlier)):
            if not self._graph.rotary or f"undo_{age}_{self._graph.keys[0].name}" not in arrays:
                break
            rows = {name: np.empty_like(like[: totals[age] - totals[age + 1]]) for name, like in slots.rows.items()}
            fill({f"undo_{age}_{name}": array for name, array in rows.items()}, arrays)
            removed.insert(0, rows)
        checkpoints = Checkpoints()
        if self._graph.recurrent:
            checkpoints = Checkpoints.loaded(self.copies, arrays)
            if checkpoints.at(progress) != checkpoints or checkpoints.filled != filled[0]:
                raise ValueError("its checkpoints do not fit its slots")
        self._contents = _Contents(progress, slots, min(int(filled[0]), progress.held), tuple(removed), checkpoints)

    def check(self) -> None:
        super().check()
        contents = self._contents
        assert 0 <= contents.filled <= contents.progress.held
        assert contents.slots or not contents.filled
        assert len(contents.removed) <= len(contents.progress.earlier)
        assert not self._graph.recurrent or contents.checkpoints.filled == contents.filled

    def _arrays(self, contents: _Contents) -> dict[str, Array]:
        if not contents.slots:
            return {}
        arrays = {"filled": np.array([contents.filled], np.int32), **contents.slots.first(contents.progress.held)}
        for age, removed in enumerate(reversed(contents.removed)):
            arrays |= {f"undo_{age}_{name}": rows for name, rows in removed.items()}
        if self._graph.recurrent:
            arrays |= contents.checkpoints.export(self.copies)
        return arrays
