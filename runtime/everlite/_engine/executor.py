"""Runs steps: fills the graph's inputs from the sessions' caches, and returns logits and new cache rows."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from everlite._engine.buffers import Block
from everlite._engine.cache import Cache, Step
from everlite._engine.eviction import Rule
from everlite._engine.ring import Shape
from everlite._native.litert import Call, CompiledModel, Tensors
from everlite.common.arrays import Array
from everlite.format.layout import DRAFTER, MASK_VALUE
from everlite.format.manifest import Manifest
from everlite.format.rotary import Angles

_KEPT_SHAPES = 6


@dataclass(frozen=True)
class Outcome:
    """What a step gave for one session. The arrays are the executor's own, good until its next run."""

    logits: Array  # [step.outputs, vocabulary]
    rows: list[Array]  # per bank: [keys then values, heads, rows, head size]
    hidden: Array  # [rows, width]
    captures: Array  # [rows, captures * width]

    def only(self, row: int) -> "Outcome":
        """For a step in which every row has logits."""
        at = slice(row, row + 1)
        return Outcome(self.logits[at], [rows[:, :, at] for rows in self.rows], self.hidden[at], self.captures[at])


class _Rows:
    """The buffers whose size depends on the number of rows alone. Rows are ordered by session."""

    def __init__(self, manifest: Manifest, count: int, drafting: bool) -> None:
        shapes: dict[str, tuple[int, ...]] = {"hidden": (manifest.width,)}
        if drafting and manifest.drafter:
            shapes |= {"logits": (manifest.drafter.vocabulary,), "queries": (manifest.drafter.selector_rank or 1,)}
        else:
            shapes["captures"] = (manifest.width * len(manifest.captures) if manifest.captures else 1,)
            for b in manifest.banks:
                shapes[f"new_{b.prefix}kv_{b.index}"] = 2 * len(b.layers), b.cache.heads, b.cache.head_size
        outputs = {name: Tensors.zeros([name], (count, *shape), free=[0]) for name, shape in shapes.items()}
        tokens = Tensors.zeros(["tokens"], (count,), np.int32, free=[0])
        angles = [
            Tensors.zeros([f"{prefix}cos_{index}", f"{prefix}sin_{index}"], (count, len(rotary.frequencies)), free=[0])
            for prefix, cache in manifest.caches.items()
            for index, rotary in enumerate(cache.rotaries)
        ]
        self.tensors = [tokens, *angles, *outputs.values()]
        self.tokens, self.angles = tokens.stack[0], [tensors.stack for tensors in angles]
        self.outputs = {name: tensors.stack[0] for name, tensors in outputs.items()}
        self.new = [rows.transpose(1, 2, 0, 3) for name, rows in self.outputs.items() if name.startswith("new_")]


@dataclass(frozen=True)
class _Binding:
    rows: _Rows
    masks: dict[int, Array]  # for each bank that the signature reads: [sessions, rows, slots + rows]
    call: Call


class Executor:
    def __init__(self, model: CompiledModel, manifest: Manifest, rule: Rule) -> None:
        self.model, self.manifest, self.rule = model, manifest, rule
        self._banks = manifest.banks
        self._angles = {p: [Angles(r, rule.context) for r in cache.rotaries] for p, cache in manifest.caches.items()}
        self._all_angles = [angles for some in self._angles.values() for angles in some]
        self._shared = {s.rows: name for name, s in manifest.signatures.items() if s.rows}
        self.shared_rows = sorted(self._shared)  # the numbers of rows that several sessions can bring to one step
        self._rows = functools.lru_cache(_KEPT_SHAPES)(functools.partial(_Rows, manifest))
        self._head = functools.lru_cache(3)(functools.partial(_bind_head, model, manifest))
        self._bindings: weakref.WeakKeyDictionary[Block, dict[tuple[str, int], _Binding]] = weakref.WeakKeyDictionary()

    def new_cache(self) -> Cache:
        return Cache(self._banks, self._angles, self.rule)

    def run(self, steps: Sequence[Step]) -> list[Outcome]:
        """One pass through the weights. Commits nothing."""
        count = max(steps[0].padded, len(steps[0].tokens))
        rows = self._call(self._shared.get(count, "prefill"), steps, count)
        spans = [slice(step.cache.lane * count, step.cache.lane * count + len(step.tokens)) for step in steps]
        wanted = [row for step, at in zip(steps, spans, strict=True) for row in range(at.stop - step.outputs, at.stop)]
        hidden, captures = rows.outputs["hidden"], rows.outputs["captures"]
        logits, outcomes = self._logits(hidden.take(wanted, axis=0)), []
        for step, at in zip(steps, spans, strict=True):
            new = [bank[:, :, at] for bank in rows.new]
            outcomes.append(Outcome(logits[: step.outputs], new, hidden[at], captures[at]))
            logits = logits[step.outputs :]
        return outcomes

    def draft(self, steps: Sequence[Step]) -> list[dict[str, Array]]:
        """The drafter's outputs for a block after each step's first token. They are good until its next run."""
        drafter = self.manifest.drafter
        assert drafter
        count, masks = drafter.block, [drafter.mask_token] * (drafter.block - 1)
        rows = self._call("draft", [Step(s.cache, [s.tokens[0], *masks], s.dropped, 0) for s in steps], count)
        firsts = [step.cache.lane * count for step in steps]
        return [{name: values[at : at + count] for name, values in rows.outputs.items()} for at in firsts]

    def _call(self, signature: str, steps: Sequence[Step], count: int) -> _Rows:
        """Rows that a step leaves unused hold old tokens, which no row in use can see."""
        binding = self._bind(signature, self._gather([step.cache for step in steps]), count)
        rows = binding.rows
        for step in steps:
            cache, length, used = step.cache, step.cache.progress.length, len(step.tokens)
            span = slice(cache.lane * count, cache.lane * count + used)
            shape = Shape.tree(step.parents) if step.parents else Shape.chain(used)
            positions = length + shape.depths
            cache.rotate_kept(step.dropped)
            rows.tokens[span] = step.tokens
            for angles, out in zip(self._all_angles, rows.angles, strict=True):
                angles.fill(out[:, span], positions + cache.origin)
            for bank, masks in binding.masks.items():
                ring, mask = cache.rings[bank], masks[cache.lane, :used]
                ring.fill_mask(mask[:, :-count], length, step.dropped, positions)
                if signature == "draft" and (drafter := self.manifest.drafter):
                    shape = Shape.chain(count, bool(ring.window) if drafter.causal is None else drafter.causal)
                if count > 1:  # a lone row sees itself, which the mask's zero says already
                    mask[:, -count:] = MASK_VALUE
                    ring.fill_own(mask[:, -count:][:, :used], shape)
        binding.call()
        return rows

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
            block = Block(self._banks, len(caches), slots)
            for lane, cache in enumerate(caches):
                cache.move_to(block, lane)
        return block

    def _bind(self, signature: str, block: Block, count: int) -> _Binding:
        bindings = self._bindings.setdefault(block, {})
        if (signature, count) not in bindings:
            if len(bindings) >= _KEPT_SHAPES:
                bindings.clear()
            prefix = DRAFTER if signature == "draft" else ""
            rows = self._rows(block.lanes * count, bool(prefix))
            free = (2, 3) if signature == "prefill" else (0, 3)
            masks = {
                at: Tensors.zeros(
                    [f"{prefix}mask_{bank.index}"], (block.lanes, 1, count, block.slots[at] + count), free=free
                )
                for at, bank in enumerate(self._banks)
                if bank.prefix == prefix
            }
            tensors = [*rows.tensors, *masks.values(), *(group for at in masks for group in block.banks[at].tensors)]
            views = {at: mask.stack[0, :, 0] for at, mask in masks.items()}
            bindings[signature, count] = _Binding(rows, views, self.model.bind(signature, tensors))
        return bindings[signature, count]


def _bind_head(model: CompiledModel, manifest: Manifest, count: int) -> tuple[Array, Array, Call]:
    hidden = Tensors.zeros(["hidden"], (count, manifest.width), free=[0])
    logits = Tensors.zeros(["logits"], (count, manifest.vocabulary), free=[0])
    return hidden.stack[0], logits.stack[0], model.bind("head", [hidden, logits])
