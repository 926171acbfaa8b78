"""Runs steps: fills the graph's inputs from the sessions' caches, and returns logits and new cache rows."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from everlite._engine.buffers import Block
from everlite._engine.cache import Cache, Step
from everlite._engine.eviction import Rule
from everlite._engine.rotary import Angles
from everlite._native.litert import Array, Call, CompiledModel, Tensors
from everlite._store.manifest import Manifest


@dataclass(frozen=True)
class Outcome:
    """What a step gave for one session. The arrays are the executor's own, good until its next run."""

    logits: Array  # [step.outputs, vocabulary]
    rows: list[Array]  # per bank: [keys then values, heads, rows, head size]


class _Rows:
    """The buffers whose size depends on the number of rows alone. Rows are ordered by session."""

    def __init__(self, manifest: Manifest, count: int) -> None:
        layout = manifest.cache
        self.tokens = Tensors.zeros(["tokens"], (count,), np.int32)
        self.hidden = Tensors.zeros(["hidden"], (count, manifest.width))
        self.angles = [
            Tensors.zeros([f"cos_{index}", f"sin_{index}"], (count, len(rotary.frequencies)))
            for index, rotary in enumerate(layout.rotaries)
        ]
        self.new = [
            Tensors.zeros([f"new_kv_{index}"], (count, 2 * len(layers), layout.heads, layout.head_size))
            for index, layers in enumerate(layout.banks.values())
        ]


@dataclass(frozen=True)
class _Binding:
    count: int  # rows of each session
    rows: _Rows
    masks: list[Array]  # per bank: [sessions, rows, slots + rows]
    call: Call


class Executor:
    def __init__(self, model: CompiledModel, manifest: Manifest, rule: Rule) -> None:
        self.model, self.manifest, self.rule = model, manifest, rule
        self.angles = [Angles(rotary, rule.context) for rotary in manifest.cache.rotaries]
        self._signatures = {(s.sessions, s.rows): name for name, s in manifest.signatures.items()}
        self._rows = functools.lru_cache(3)(functools.partial(_Rows, manifest))
        self._head = functools.lru_cache(3)(functools.partial(_bind_head, model, manifest))
        self._bindings: weakref.WeakKeyDictionary[Block, _Binding] = weakref.WeakKeyDictionary()

    def new_cache(self) -> Cache:
        return Cache(self.manifest.cache, self.angles, self.rule)

    def run(self, steps: Sequence[Step]) -> list[Outcome]:
        """One pass through the weights, for steps of equally many rows. Commits nothing."""
        count = len(steps[0].tokens)
        binding = self._bind(self._gather([step.cache for step in steps]), count)
        rows = binding.rows
        wanted: list[int] = []
        for step in steps:
            cache, length = step.cache, step.cache.progress.length
            span = slice(cache.lane * count, (cache.lane + 1) * count)
            positions = np.arange(length, length + count)
            cache.rotate_kept(step.dropped)
            rows.tokens.stack[0, span] = step.tokens
            for angles, tensors in zip(self.angles, rows.angles, strict=True):
                angles.fill(tensors.stack[:, span], positions + cache.origin)
            for ring, mask in zip(cache.rings, binding.masks, strict=True):
                ring.fill_mask(mask[cache.lane, :, :-count], length, step.dropped, positions)
                if count > 1:  # a lone row sees itself, which the mask's zero says already
                    ring.fill_causal(mask[cache.lane, :, -count:])
            wanted += range(span.stop - step.outputs, span.stop)
        binding.call()

        logits, outcomes = self._logits(rows.hidden.stack[0].take(wanted, axis=0)), []
        for step in steps:
            first = step.cache.lane * count
            new = [tensors.stack[0, first : first + count].transpose(1, 2, 0, 3) for tensors in rows.new]
            outcomes.append(Outcome(logits[: step.outputs], new))
            logits = logits[step.outputs :]
        return outcomes

    def _logits(self, hidden: Array) -> Array:
        if not len(hidden):
            return np.empty((0, self.manifest.vocabulary), np.float32)
        inputs, outputs, call = self._head(len(hidden))
        inputs[...] = hidden
        call()
        return outputs

    def _gather(self, caches: list[Cache]) -> Block:
        """A block that holds exactly these sessions, and is no larger than the longest needs."""
        slots = tuple(map(max, zip(*(cache.capacities(cache.progress.length) for cache in caches), strict=True)))
        block = caches[0].block
        if not block or (block.lanes, block.slots) != (len(caches), slots) or any(c.block is not block for c in caches):
            block = Block(self.manifest.cache, len(caches), slots)
            for lane, cache in enumerate(caches):
                cache.move_to(block, lane)
        return block

    def _bind(self, block: Block, count: int) -> _Binding:
        binding = self._bindings.get(block)
        if not binding or binding.count != count:
            rows = self._rows(block.lanes * count)
            masks = [
                Tensors.zeros([f"mask_{i}"], (block.lanes, 1, count, n + count)) for i, n in enumerate(block.slots)
            ]
            tensors = [rows.tokens, rows.hidden, *rows.angles, *rows.new, *masks]
            tensors += [group for bank in block.banks for group in bank.tensors]
            # A signature made for this many rows takes any number of sessions; the other takes one session.
            signature = self._signatures.get((None, count)) or self._signatures.get((1, None), "prefill")
            binding = _Binding(
                count, rows, [mask.stack[0, :, 0] for mask in masks], self.model.bind(signature, tensors)
            )
            self._bindings[block] = binding
        return binding


def _bind_head(model: CompiledModel, manifest: Manifest, count: int) -> tuple[Array, Array, Call]:
    hidden = Tensors.zeros(["hidden"], (count, manifest.width))
    logits = Tensors.zeros(["logits"], (count, manifest.vocabulary))
    return hidden.stack[0], logits.stack[0], model.bind("head", [hidden, logits])
