"""Keeps the sequences of requests that had no session, for the prefixes that they have read."""

import sys
from array import array
from collections.abc import Iterable

from everlite._state.eviction import Rule
from everlite._state.sequence import Sequence
from everlite.common.arrays import common_prefix

_MOST_SPARES = 8
_NEVER_TAKEN = sys.maxsize  # as the length of a spare's prompt
_LEAST_GAIN = 64  # tokens, for which a prefix is worth a sequence of its own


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
        if self.spares.get(best) == _NEVER_TAKEN:
            self.spares[best] = self.spares.pop(best)  # it is the newest again
        return best.fork(shared[best])

    def missed(self, ids: "array[int]", sequence: Sequence, running: Iterable[Sequence]) -> "SharedPrefix | None":
        """A prefix of `ids` that another request has, and that its state could not go back to for `sequence`.

        That is the lot of a system prompt, in a model with recurrent layers or short windows.
        """
        sources = [source for source in [*running, *self.spares] if source.rule == sequence.rule]
        shared = [min(common_prefix(source.tokens, ids[:-1]), source.progress.length) for source in sources]
        length = max(shared, default=0)
        if length < sequence.progress.length + _LEAST_GAIN:
            return None
        return SharedPrefix(self, length)


class SharedPrefix:
    """Keeps a copy of a sequence as it passes a length, so that later requests can start from there."""

    def __init__(self, cache: PrefixCache, length: int) -> None:
        self._cache: PrefixCache | None = cache
        self._length = length

    def offer(self, sequence: Sequence) -> None:
        cache = self._cache
        if cache and sequence.progress.length >= self._length:
            self._cache = None
            cache.keep(sequence.fork(self._length), _NEVER_TAKEN)
