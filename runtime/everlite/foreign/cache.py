"""The cache of a graph that has a fixed number of slots and writes them itself. Token i of those held is in slot i."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from everlite import kv_utils
from everlite._engine.buffers import Block
from everlite._engine.cache import Cache, Step
from everlite._engine.eviction import Rule
from everlite._native.litert import Tensors, zeros
from everlite.common.arrays import Array
from everlite.format.manifest import Manifest
from everlite.format.static import StaticGraph

_FEW_ROWS, _MOST_ROWS = 3, 256  # so few go quicker one at a time than padded


class Slots(Block):
    def __init__(self, graph: StaticGraph) -> None:
        self.graph, self.lanes, self.slots, self.banks = graph, 1, (graph.length,), []
        self._stacks = {port.name: zeros(1, port.shape, port.dtype) for port in graph.keys + graph.values}
        self.arrays = {name: stack[0] for name, stack in self._stacks.items()}
        self.nbytes = graph.nbytes
        self.filled = np.zeros(1, np.int32)  # slots that are up to date

    @functools.cached_property
    def tensors(self) -> list[Tensors]:
        return [Tensors([name], stack) for name, stack in self._stacks.items()]

    def first(self, count: int) -> dict[str, Array]:
        sides = (self.graph.keys, self.graph.key_axis), (self.graph.values, self.graph.value_axis)
        return {
            p.name: self.arrays[p.name][(slice(None),) * axis + (slice(count),)] for side, axis in sides for p in side
        }


class StaticCache(Cache):
    """A step writes only slots that hold nothing yet, so one that fails has changed nothing that counts."""

    block: Slots | None

    def __init__(self, manifest: Manifest, graph: StaticGraph, rule: Rule) -> None:
        self.graph = graph
        super().__init__(manifest.banks, {}, rule)

    @property
    def filled(self) -> int:
        """Held tokens beyond this many must be read again."""
        return min(int(self.block.filled[0]), self.progress.held) if self.block else 0

    def capacities(self, length: int) -> tuple[int, ...]:
        return (self.graph.length,)

    def _new_block(self, length: int) -> Slots:
        return Slots(self.graph)

    def move_to(self, block: Block, lane: int) -> None:
        assert isinstance(block, Slots)
        if self.block:
            sources = self.block.first(self.filled)
            for name, target in block.first(self.filled).items():
                target[...] = sources[name]
            block.filled[0] = self.filled
        self.block = block

    def arrays(self) -> dict[str, Array]:
        return {"filled": self.block.filled, **self.block.first(self.progress.held)} if self.block else {}

    def _evict(self, dropped: int) -> None:
        assert self.block
        count, keep, filled, graph = dropped - self.progress.dropped, self.rule.keep, self.filled, self.graph
        after = self._prepare_to_write(dropped, self.progress.length)
        self.block.filled[0], self.progress = min(filled, keep), after  # all that is sure if the shift is interrupted
        if graph.rotary and filled > keep + count:
            axes = graph.key_axis, graph.value_axis
            kv_utils.delete_tokens_from_kv_cache(self.block.arrays, count, keep, rotary=graph.rotary, axes=axes)
            self.block.filled[0] = filled - count

    def plan(self, most_rows: int, outputs_from: int) -> Step:
        """Unlike other caches, it evicts here. Only `decode` gives logits, and the graph decides the number of rows."""
        self.block = self.block or Slots(self.graph)
        dropped = self.rule.dropped_to_admit(self.tokens, self.progress.length, self.progress.dropped)
        if dropped != self.progress.dropped:
            self._evict(dropped)
        slot, length, keep = self.filled, self.progress.length, self.rule.keep
        start = slot + dropped * (slot >= keep)
        stop = max(length, min(len(self.tokens), outputs_from, self.rule.context + dropped))
        stop = min(stop, keep) if dropped and slot < keep else stop
        # A padded chunk is written whole, and one that ran past the end would be moved back over live slots.
        sizes = [rows for rows in self.graph.prefills if slot + rows <= self.graph.length and stop - start > _FEW_ROWS]
        size = next((rows for rows in sizes if rows >= min(stop - start, _MOST_ROWS)), max(sizes, default=1))
        stop = max(start + 1, min(stop, start + size))
        return Step(self, self.tokens[start:stop], dropped, int(stop > max(length, outputs_from)), padded=size)

    def commit(self, step: Step, rows: Sequence[Array]) -> None:
        assert self.block
        self.block.filled[0] = filled = self.filled + len(step.tokens)
        length = max(self.progress.length, filled + step.dropped)
        self.progress = dataclasses.replace(self.progress, length=length, written=max(self.progress.written, length))
