"""Tokens, and the state that has read some of them."""

from array import array

from everlite._state.eviction import Rule
from everlite._state.state import NewState, State
from everlite._state.swap import SwapFolder, Swappable
from everlite.common.arrays import common_prefix
from everlite.format.states import Progress


class Sequence:
    """`tokens` is the truth. The state follows it: whatever has not been read yet is read by later steps.

    Each method moves the state back before it changes a token, so at every line the state has read a prefix of them.
    """

    def __init__(self, new_state: NewState, rule: Rule) -> None:
        self.tokens = array("i")
        self.bookmark: int | None = None  # a length to which it can always go back without a replay
        self._new_state = new_state
        self._current = Swappable(new_state(rule), new_state)
        self._snapshot: Swappable | None = None  # at the bookmark, once the state cannot return there; never changed

    @property
    def rule(self) -> Rule:
        return self._current.rule

    @property
    def progress(self) -> Progress:
        return self._current.progress

    @property
    def state(self) -> State:
        return self._current.swap_in()

    @property
    def snapshot(self) -> State | None:
        return self._snapshot.swap_in() if self._snapshot else None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._current, self._snapshot) if part)

    def bytes_for(self, length: int | None) -> int:
        """The memory that it can need on its way to `length` tokens; None is for ever."""
        length = length or self.rule.context + 1
        state = self._current.resident or self._new_state(self.rule)
        if self.bookmark is not None and state.overwrites(length):
            return 2 * state.bytes_for(length)
        return state.bytes_for(length)

    def adopt(self, state: State, snapshot: State | None = None) -> None:
        """They must have read a prefix of the tokens."""
        self._snapshot = None
        self._current = Swappable(state, self._new_state)
        if snapshot:
            self._snapshot = Swappable(snapshot, self._new_state)

    def reset(self, rule: Rule | None = None) -> None:
        """Frees the state, and keeps the tokens."""
        self.adopt(self._new_state(rule or self.rule))

    def evict(self, rows: int) -> None:
        """Applies the eviction rule before a step of up to `rows`. Takes the snapshot first, if it is due."""
        state = self.state
        progress = state.progress
        dropped = self.rule.dropped_to_admit(self.tokens, progress.length, progress.dropped)
        bookmark = self.bookmark
        if bookmark is not None and bookmark <= progress.length and not self._snapshot:
            rows = min(rows, self.rule.context + dropped - progress.length)
            if not state.survives(bookmark, dropped, rows) and state.can_truncate(bookmark):
                self._snapshot = Swappable(state.fork(bookmark), self._new_state)
        if dropped != progress.dropped:
            state.evict(dropped)

    def _way_back(self, length: int) -> tuple[State | None, int]:
        """The state that can keep the most of the first `length` tokens as read, and how many."""
        for part in (self._current, self._snapshot):
            if part:
                state = part.swap_in()
                reachable = min(length, state.progress.length)
                if state.can_truncate(reachable):
                    return state, reachable
        return None, 0

    def reusable(self, length: int) -> int:
        """How many tokens would still count as read after `unread_from(length)`."""
        return self._way_back(length)[1]

    def unread_from(self, length: int) -> None:
        """Goes back to at most `length` tokens read: in place if it can, else by the snapshot, else to the start."""
        if length >= self.progress.length:
            return
        state, reachable = self._way_back(length)
        if not state:
            self.reset()
        elif state is self._current.resident:
            state.truncate(reachable)
        else:
            self.adopt(state.fork(reachable))

    def set_bookmark(self, length: int | None) -> None:
        if length != self.bookmark:
            self._snapshot = None
            self.bookmark = length

    def follow(self, tokens: "array[int]", length: int, rule: Rule) -> None:
        """Takes the first `length` of `tokens` as its own, cuts that array there, and keeps as much read as it can.

        Its old array is left as it is. It may be called again after an interrupt, with these tokens or the old ones.
        """
        if rule != self.rule:  # other slots and other evictions
            self.reset(rule)
        shared = length
        if tokens is not self.tokens:
            shared = min(length, common_prefix(self.tokens, tokens))
        self.unread_from(shared)
        if self.bookmark is not None and shared < self.bookmark:
            self.set_bookmark(None)
        self.tokens = tokens
        del tokens[length:]

    def truncate(self, length: int) -> None:
        self.follow(self.tokens, length, self.rule)

    def fork(self, length: int) -> "Sequence":
        """A copy of the first `length` tokens, with its own state. It leaves this sequence untouched."""
        twin = Sequence(self._new_state, self.rule)
        twin.tokens = self.tokens[:length]
        state, reachable = self._way_back(length)
        if state:
            twin.adopt(state.fork(reachable))
        return twin

    def swap_out(self, folder: SwapFolder) -> None:
        if self._snapshot:
            self._snapshot.swap_out(folder)
        self._current.swap_out(folder)

    def compact(self) -> None:
        state = self._current.resident
        if state:
            state.compact()

    def check(self) -> None:
        """Asserts its invariants, and its state's."""
        self.state.check()
        assert self.progress.length <= len(self.tokens)
        snapshot = self.snapshot
        if snapshot:
            snapshot.check()
            assert snapshot.rule == self.rule
            assert self.bookmark is not None and snapshot.progress.length <= self.bookmark <= len(self.tokens)
