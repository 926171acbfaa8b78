"""Keeps the sequences of requests that had no session, for the prefixes that they have read."""

from array import array
from collections.abc import Iterable

from everlite._state.eviction import Rule
from everlite._state.sequence import Sequence
from everlite.common.arrays import common_prefix

_MOST_SPARES = 8


class PrefixCache:
    """Only the holder of the scheduler's lock may use it."""

    def __init__(self) -> None:
        self.spares: dict[Sequence, int] = {}  # -> the length of its last prompt; oldest first

    def keep(self, sequence: Sequence, prompt_length: int) -> None:
        if sequence.nbytes:
            self.spares[sequence] = prompt_length
        while len(self.spares) > _MOST_SPARES:
            self.discard(next(iter(self.spares)))

    def discard(self, sequence: Sequence) -> None:
        sequence.reset()
        del self.spares[sequence]

    def take(self, ids: "array[int]", rule: Rule, running: Iterable[Sequence]) -> Sequence | None:
        """A sequence of the caller's own that has read as much of `ids` as any other request has."""
        sources = [sequence for sequence in [*running, *self.spares] if sequence.rule == rule]
        shared = {sequence: common_prefix(sequence.tokens, ids[:-1]) for sequence in reversed(sources)}
        best = max(shared, key=lambda sequence: sequence.reusable(shared[sequence]), default=None)
        if not best or not best.reusable(shared[best]):
            return None
        # A request that goes on from a spare's prompt takes it over. One that branches off leaves it for its owner.
        if best in self.spares and shared[best] >= self.spares[best] - 1:
            del self.spares[best]
            best.truncate(shared[best])
            return best
        return best.fork(shared[best])
