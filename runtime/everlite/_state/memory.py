"""Keeps the states within a budget."""

import itertools
import weakref
from collections.abc import Iterable

from everlite._state.prefix_cache import PrefixCache
from everlite._state.sequence import Sequence
from everlite._state.swap import SwapFolder


class Memory:
    """Only the holder of the scheduler's lock may use it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget  # bytes
        self.prefixes = PrefixCache()
        self.swapped_out = 0  # how often a sequence was
        self._last_used: weakref.WeakKeyDictionary[Sequence, int] = weakref.WeakKeyDictionary()
        self._clock = itertools.count()
        self._swap = SwapFolder()

    @property
    def used(self) -> int:
        return sum(sequence.nbytes for sequence in self._last_used)

    def touch(self, sequence: Sequence) -> None:
        self._last_used[sequence] = next(self._clock)

    def admit(self, wanted: Iterable[tuple[Sequence, int | None]]) -> int:
        """How many of the first sequences can grow to their final lengths; always one. Others make room for them."""
        admitted: list[Sequence] = []
        reserved = 0
        for spare in self.prefixes.spares:
            self._last_used.setdefault(spare, next(self._clock))
        for sequence, final_length in wanted:
            need = sequence.bytes_for(final_length)
            if admitted and reserved + need > self.budget:
                break
            admitted.append(sequence)
            reserved += need
            self.touch(sequence)
        idle = [sequence for sequence in self._last_used if sequence.nbytes and sequence not in admitted]
        self._shrink(idle, self.budget - reserved)
        return len(admitted)

    def _shrink(self, idle: list[Sequence], room: int) -> None:
        """Kept prefixes go first, and then the longest idle."""
        spares = self.prefixes.spares
        excess = sum(sequence.nbytes for sequence in idle) - room
        for sequence in sorted(idle, key=lambda sequence: (sequence not in spares, self._last_used[sequence])):
            if excess <= 0:
                sequence.compact()
                continue
            excess -= sequence.nbytes
            if sequence in spares:
                self.prefixes.discard(sequence)
            else:
                self.swapped_out += 1
                sequence.swap_out(self._swap)

    def close(self) -> None:
        self.prefixes.spares.clear()
        self._swap.close()
