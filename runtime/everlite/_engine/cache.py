"""One session's tokens, and the keys and values of those that have been read."""

import copy
import dataclasses
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from everlite._engine.buffers import Block, SetAside, bytes_of
from everlite._engine.eviction import Rule
from everlite._engine.ring import Ring
from everlite.common.arrays import Array
from everlite.format.layout import BankLayout
from everlite.format.rotary import Angles


@dataclass(frozen=True)
class Step:
    """Rows that a session is about to read. Planning and running one changes nothing; committing it does."""

    cache: "Cache"
    tokens: Sequence[int]
    dropped: int  # the session's total, with the eviction that this step needs
    outputs: int  # how many of the last rows get logits
    parents: tuple[int, ...] = ()  # a draft: for each row after the first, the row that it would follow
    padded: int = 0  # rows to run, if that is more than it has

    @property
    def room(self) -> int:
        """How many more tokens could follow the first row before the next eviction."""
        return self.cache.rule.context + self.dropped - self.cache.progress.length - 1


@dataclass(frozen=True)
class Progress:
    """How far a session has read. It is replaced whole, so an interrupt cannot leave half of it."""

    length: int = 0  # tokens read
    dropped: int = 0
    evictions: int = 0
    evicted_at: int = 0  # `length` at the last eviction
    written: int = 0  # the greatest `length` that these slots have seen

    @property
    def held(self) -> int:
        return self.length - self.dropped


class Cache:
    """`tokens` is the truth. The slots follow it: whatever has not been read yet is read by later steps."""

    def __init__(self, layouts: list[BankLayout], angles: dict[str, list[Angles]], rule: Rule) -> None:
        self.layouts, self.angles = layouts, angles
        self.tokens = array("i")
        self.origin = 0  # the rotary position of the first token
        self.anonymous = False  # whether it serves one request and no session, so that others may build on it
        self.prompt_length = 0  # of the latest request
        self.on_commit: Callable[[Array, Array], None] | None = None  # hears the rows' captures and hidden states
        self.rule = rule
        self.bookmark: int | None = None
        self.unread_all()

    def unread_all(self) -> None:
        """Frees the slots, and keeps the tokens."""
        rule, self.progress = self.rule, Progress()
        self.rings = [Ring.fitting(rule.context, rule.keep, layout.window) for layout in self.layouts]
        self.block: Block | None = None
        self._aside: SetAside | None = None
        self.lane = 0
        # Per bank, the kept keys as the graph returned them: float32 [layers, heads, keep, head size].
        self.kept_keys = [
            np.zeros((len(b.layers), b.cache.heads, rule.keep, b.cache.head_size), np.float32) for b in self.layouts
        ]
        self.kept_shift: int | None = 0  # how far the kept keys in the slots are rotated beyond that
        self.snapshot: Cache | None = None  # taken when the bookmark's slots were about to be overwritten

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.progress.length

    @property
    def slots_used(self) -> int:
        return min(self.progress.length, self.rule.context)

    def bytes_for(self, length: int | None) -> int:
        """The memory that it can need on its way to `length` tokens; None is for ever."""
        length = length or self.rule.context + 1
        size = bytes_of(self.layouts, self.capacities(length))
        may_snapshot = self.bookmark is not None and any(ring.used(length) < length for ring in self.rings)
        return size * (1 + may_snapshot)

    @property
    def nbytes(self) -> int:
        return (self.block.nbytes // self.block.lanes if self.block else 0) + (
            self.snapshot.nbytes if self.snapshot else 0
        )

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
            keys, layout = originals.copy(), bank.layout
            for index, angles in enumerate(self.angles[layout.prefix]):
                chosen = [layout.cache.layers[layer].rotary == index for layer in layout.layers]
                keys[chosen] = angles.advance(originals[chosen], dropped)
            bank.write(self.lane, 0, keys)
        self.kept_shift = dropped

    def commit(self, step: Step, rows: Sequence[Array]) -> None:
        """rows: per bank, float32 [keys then values, heads, rows, head size]."""
        start, stop = self.progress.length, self.progress.length + rows[0].shape[2]
        writing = self._prepare_to_write(step.dropped, stop)
        if not self.block or any(
            needed > held for needed, held in zip(self.capacities(stop), self.block.slots, strict=True)
        ):
            self.move_to(self._new_block(stop), 0)
        assert self.block
        self.progress = writing
        for ring, bank, kept, new in zip(self.rings, self.block.banks, self.kept_keys, rows, strict=True):
            if start < ring.keep:
                kept[:, :, start:stop] = new[: len(kept), :, : ring.keep - start]
            for first, slot, count in ring.runs(start, stop):
                bank.write(self.lane, slot, new[:, :, first - start : first - start + count])
        self.progress = Progress(stop, writing.dropped, writing.evictions, writing.evicted_at, writing.written)

    def _prepare_to_write(self, dropped: int, stop: int) -> Progress:
        """The state under which slots are overwritten, as they count as free already. Takes a snapshot if due."""
        before = self.progress
        evicts = dropped != before.dropped
        evictions, evicted_at = (
            (before.evictions + 1, before.length) if evicts else (before.evictions, before.evicted_at)
        )
        writing = Progress(before.length, dropped, evictions, evicted_at, max(before.written, stop))
        if self.bookmark is not None and self.snapshot is None and not self._can_return(writing, self.bookmark):
            self.snapshot = self.fork(self.bookmark)
        return writing

    def _new_block(self, length: int) -> Block:
        return Block(self.layouts, 1, self.capacities(length))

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
        if length < self.progress.length:
            self.bring_back()
        length = min(length, self.progress.length)
        if self._can_return(self.progress, length):
            self.progress = dataclasses.replace(self.progress, length=length)
        elif (saved := self.snapshot) and saved.reusable(length):
            saved.bring_back()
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

    def set_rule(self, rule: Rule) -> None:
        """Another rule means other slots and other evictions, so the tokens are read again."""
        if rule != self.rule:
            self.rule = rule
            self.unread_all()

    def fork(self, length: int) -> "Cache":
        """A copy of the first `length` tokens that shares no slots. It copies only the slots that it needs."""
        read = min(length, self.progress.length)
        self.bring_back()
        source = self if self._can_return(self.progress, read) or not self.snapshot else self.snapshot
        source.bring_back()
        twin = copy.copy(source)
        twin.tokens, twin.kept_keys = self.tokens[:length], [keys.copy() for keys in source.kept_keys]
        twin.snapshot = twin.bookmark = None
        twin.unread_from(read)
        if twin.block:
            twin.move_to(self._new_block(twin.progress.length), 0)
        return twin

    def leave_batch(self) -> None:
        """An idle session must not keep a whole batch's buffers alive."""
        if self.block and self.block.lanes > 1:
            self.move_to(self._new_block(self.progress.length), 0)

    def arrays(self) -> dict[str, Array]:
        """Views of all that it has read, by name. With the rule and `progress`, they are its whole state."""
        result = {}
        for index, (ring, bank) in enumerate(zip(self.rings, self.block.banks if self.block else [], strict=False)):
            used = ring.used(self.progress.length)
            result[f"kept_keys_{index}"] = self.kept_keys[index]
            result[f"values_{index}"] = bank.values[:, self.lane, :, :used]
            if bank.scales is not None:
                result[f"scales_{index}"] = bank.scales[:, self.lane, :, 0, :used]
        return result

    def adopt(self, progress: Progress, arrays: Mapping[str, Array]) -> None:
        """Takes on a state that `arrays` gave. Raises ValueError if it does not fit."""
        self.unread_all()
        if not progress.length:
            return
        self.block, self.progress = self._new_block(progress.length), progress
        self.kept_shift = None
        for name, target in self.arrays().items():
            if name not in arrays or (arrays[name].shape, arrays[name].dtype) != (target.shape, target.dtype):
                self.unread_all()
                raise ValueError(f"{name} is missing or misshapen")
            target[...] = arrays[name]

    def set_aside(self, path: Path) -> None:
        """Moves the slots to a file, and the snapshot's too, until `bring_back`."""
        if self.snapshot and self.snapshot.block:
            self.snapshot.set_aside(path.with_suffix(".snapshot"))
        self._aside, self.block = SetAside(path, self.arrays()), None

    def bring_back(self) -> None:
        if aside := self._aside:
            snapshot = self.snapshot
            try:
                self.adopt(self.progress, aside.load())
                self.snapshot = snapshot
            except (OSError, ValueError, EOFError):  # someone has cleaned the folder; the tokens are read again
                self.unread_all()
