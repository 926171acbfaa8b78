"""What a state that keeps its tokens in rings can undo. It is the same on every device, as are its saved arrays."""

from collections.abc import Sequence

from everlite._state.eviction import Rule
from everlite._state.ring import Ring
from everlite._state.state import REWIND_ROWS, State
from everlite.format.states import KVSpec, Progress


class RingState(State):
    """Besides its sinks, a ring holds the tokens from `progress.written - progress.restorable - ring.size` on."""

    def __init__(self, specs: Sequence[KVSpec], rule: Rule) -> None:
        self.rule = rule
        self.rings = [Ring.fitting(rule.context, rule.keep, spec.window) for spec in specs]
        self._specs = specs
        self._progress = Progress()
        self._wraps_after = min(ring.slots for ring in self.rings)  # tokens

    @property
    def progress(self) -> Progress:
        return self._progress

    def overwrites(self, length: int) -> bool:
        return length > self._wraps_after

    def evict(self, dropped: int) -> None:
        self._progress = self._progress.evicted(dropped)

    def settle(self) -> None:
        """Brings the slots up to date with the progress, after an eviction, a rewind or an interrupted commit."""

    def _holds(self, progress: Progress | None, written: int, restorable: int) -> bool:
        """Whether slots that have seen `written` tokens can give all that the row after `progress` needs."""
        if progress is None:
            return False
        written = max(progress.length, written - restorable)
        return all(ring.oldest_needed(progress.length, progress.dropped) >= written - ring.size for ring in self.rings)

    def can_truncate(self, length: int) -> bool:
        progress = self._progress
        return self._holds(progress.rewound(length), progress.written, progress.restorable)

    def survives(self, length: int, dropped: int, rows: int) -> bool:
        progress = self._progress
        written = max(progress.written, progress.length + rows)
        if written <= self._wraps_after:
            return True
        restorable = min(REWIND_ROWS, progress.restorable + written - progress.written)
        return self._holds(progress.evicted(dropped).rewound(length), written, restorable)

    def truncate(self, length: int) -> None:
        """The overwritten rows come back when it is next settled."""
        progress = self._progress.rewound(length)
        assert progress
        self._progress = progress
