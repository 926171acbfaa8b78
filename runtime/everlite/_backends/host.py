"""Runs everlite's own graphs, which have dynamic shapes, read the KV cache in place and return its new rows."""

import functools
import weakref
from dataclasses import dataclass

import numpy as np

from everlite._backends.backend import Backend, Capabilities, Outcome, Step
from everlite._backends.host_state import HostState, Rotations
from everlite._native.litert import Call, CompiledModel, Tensors
from everlite._state.eviction import Rule
from everlite._state.kv import BatchKVCache
from everlite._state.ring import RowTree
from everlite._state.sequence import Sequence
from everlite.common.arrays import Array
from everlite.format.layout import DRAFTER, MASK_VALUE
from everlite.format.manifest import GRAPH, Manifest
from everlite.format.rotary import Angles
from everlite.format.states import KVSpec

_KEPT_SHAPES = 6
_KEPT_HEADS = 3
_ATTENTION_COST = 4  # a byte of cache takes about as long to read as this many bytes of weights


class RowBuffers:
    """The buffers whose size depends on the number of rows alone. Rows are ordered by sequence."""

    def __init__(self, manifest: Manifest, count: int, drafting: bool) -> None:
        shapes: dict[str, tuple[int, ...]] = {"hidden": (manifest.width,)}
        if drafting and manifest.drafter:
            shapes["logits"] = (manifest.drafter.vocabulary,)
            shapes["queries"] = (manifest.drafter.selector_rank or 1,)
        else:
            shapes["captures"] = (manifest.width * len(manifest.captures or []) or 1,)
            for spec in manifest.states:
                shapes[f"new_{spec.name}"] = 2 * len(spec.layers), spec.heads, spec.head_size
        outputs = {name: Tensors.zeros([name], (count, *shape), free=[0]) for name, shape in shapes.items()}
        integers = Tensors.zeros(["tokens", "positions"], (count,), np.int32, free=[0])
        angles = [
            Tensors.zeros([f"{prefix}cos_{index}", f"{prefix}sin_{index}"], (count, len(rotary.frequencies)), free=[0])
            for prefix, cache in manifest.caches.items()
            for index, rotary in enumerate(cache.rotaries)
        ]
        self.tensors = [integers, *angles, *outputs.values()]
        self.tokens, self.positions = integers.stack
        self.angles = [tensors.stack for tensors in angles]
        self.outputs = {name: tensors.stack[0] for name, tensors in outputs.items()}
        self.new = [rows.transpose(1, 2, 0, 3) for name, rows in self.outputs.items() if name.startswith("new_")]


@dataclass(frozen=True)
class _Binding:
    buffers: RowBuffers
    masks: dict[int, Array]  # for each state that the signature reads: [sequences, rows, slots + rows]
    call: Call


class _Bindings:
    """What LiteRT needs to read one batch of caches."""

    def __init__(self, specs: list[KVSpec], batch: BatchKVCache) -> None:
        self.by_shape: dict[tuple[str, int], _Binding] = {}
        self.tensors: list[list[Tensors]] = []  # for each state
        for spec, values, scales in zip(specs, batch.values, batch.scales, strict=True):
            names = [(spec.prefix + kind, layer) for kind in "kv" for layer in spec.layers]
            tensors = [Tensors([f"{kind}_{layer}" for kind, layer in names], values, free=(0, 2))]
            if scales is not None:
                tensors.append(Tensors([f"{kind}_scale_{layer}" for kind, layer in names], scales, free=(0, 3)))
            self.tensors.append(tensors)


def host_state(sequence: Sequence) -> HostState:
    state = sequence.state
    assert isinstance(state, HostState)
    return state


class HostBackend(Backend):
    def __init__(self, model: CompiledModel, manifest: Manifest, context: int, first_position: int = 0) -> None:
        """Rotary attention depends on distance alone, so `first_position` changes nothing but rounding."""
        self.model = model
        self._manifest = manifest
        self._first_position = first_position
        self._specs = manifest.states
        self._angles = [Angles(rotary, context) for cache in manifest.caches.values() for rotary in cache.rotaries]
        self._rotations = [_rotations(spec, context) for spec in self._specs]
        self._batched = {signature.rows: name for name, signature in manifest.signatures.items() if signature.rows}
        self.capabilities = Capabilities(
            batch_rows=tuple(sorted(self._batched)),
            tree_masks=True,
            hidden_states=True,
            logits_of_all_rows=True,
            most_padding=manifest.files[GRAPH].size // (_ATTENTION_COST * sum(s.slot_bytes for s in self._specs)),
        )
        self._buffers = functools.lru_cache(_KEPT_SHAPES)(functools.partial(RowBuffers, manifest))
        self._head = functools.lru_cache(_KEPT_HEADS)(functools.partial(_bind_head, model, manifest))
        self._bindings: weakref.WeakKeyDictionary[BatchKVCache, _Bindings] = weakref.WeakKeyDictionary()

    def new_state(self, rule: Rule) -> HostState:
        return HostState(self._specs, self._rotations, rule)

    def make_room(self, sequence: Sequence) -> int:
        host_state(sequence).settle()
        return 0

    def run(self, steps: list[Step]) -> list[Outcome]:
        """One pass through the weights."""
        count = max(steps[0].padded, len(steps[0].tokens))
        buffers, firsts = self._call(self._batched.get(count, "prefill"), steps, count)
        spans = [slice(first, first + len(step.tokens)) for step, first in zip(steps, firsts, strict=True)]
        wanted = [row for step, at in zip(steps, spans, strict=True) for row in range(at.stop - step.outputs, at.stop)]
        hidden = buffers.outputs["hidden"]
        captures = buffers.outputs["captures"]
        logits = self._logits(hidden.take(wanted, axis=0))
        outcomes = []
        for step, at in zip(steps, spans, strict=True):
            new = [rows[:, :, at] for rows in buffers.new]
            outcomes.append(Outcome(logits[: step.outputs], new, hidden[at], captures[at]))
            logits = logits[step.outputs :]
        return outcomes

    def draft(self, steps: list[Step]) -> list[dict[str, Array]]:
        drafter = self._manifest.drafter
        assert drafter
        masks = [drafter.mask_token] * (drafter.block - 1)
        blocks = [Step(step.sequence, [step.tokens[0], *masks], 0) for step in steps]
        buffers, firsts = self._call("draft", blocks, drafter.block)
        return [{name: rows[at : at + drafter.block] for name, rows in buffers.outputs.items()} for at in firsts]

    def close(self) -> None:
        self.model.close()

    def _call(self, signature: str, steps: list[Step], count: int) -> tuple[RowBuffers, list[int]]:
        """Also returns each step's first row. Rows that a step leaves unused hold old tokens, which no other sees."""
        states = [host_state(step.sequence) for step in steps]
        binding = self._bind(signature, self._gather(states), count)
        firsts = []
        for step, state in zip(steps, states, strict=True):
            assert state.cache
            index = state.cache.batch_index
            firsts.append(index * count)
            tree = RowTree.of(step.parents) if step.parents else RowTree.chain(len(step.tokens))
            positions = state.progress.length + tree.depths
            self._fill_rows(binding.buffers, firsts[-1], step, positions)
            for group, masks in binding.masks.items():
                mask = masks[index, : len(step.tokens)]
                ring = state.rings[group]
                ring.fill_mask(mask[:, :-count], state.progress.length, state.progress.dropped, positions)
                if count > 1:  # a lone row sees itself, which the mask's zero says already
                    own = mask[:, -count:]
                    own[...] = MASK_VALUE
                    ring.fill_own(own[:, : len(step.tokens)], self._own_tree(self._specs[group], tree))
        binding.call()
        return binding.buffers, firsts

    def _fill_rows(self, buffers: RowBuffers, first: int, step: Step, positions: Array) -> None:
        span = slice(first, first + len(step.tokens))
        buffers.tokens[span] = step.tokens
        if self._manifest.learnt_positions:
            buffers.positions[span] = positions
        for angles, out in zip(self._angles, buffers.angles, strict=True):
            angles.fill(out[:, span], positions + self._first_position)

    def _own_tree(self, spec: KVSpec, tree: RowTree) -> RowTree:
        """In a drafter's block, rows may also see later ones."""
        drafter = self._manifest.drafter
        if not drafter or spec.prefix != DRAFTER:
            return tree
        return RowTree.chain(drafter.block, bool(spec.window) if drafter.causal is None else drafter.causal)

    def _logits(self, hidden: Array) -> Array:
        if not len(hidden):
            return np.empty((0, self._manifest.vocabulary), np.float32)
        inputs, outputs, call = self._head(len(hidden))
        inputs[...] = hidden
        call()
        return outputs

    def _gather(self, states: list[HostState]) -> BatchKVCache:
        """A batch that holds exactly these states, and is no larger than the longest needs."""
        slots = tuple(map(max, zip(*(state.capacities(state.progress.length) for state in states), strict=True)))
        batches = {state.cache.batch if state.cache else None for state in states}
        batch = batches.pop()
        if batch and not batches and batch.batch_size == len(states) and batch.slots == slots:
            return batch
        batch = BatchKVCache(self._specs, len(states), slots)
        for index, state in enumerate(states):
            state.move_to(batch.member(index))
        return batch

    def _bind(self, signature: str, batch: BatchKVCache, count: int) -> _Binding:
        if batch not in self._bindings:
            self._bindings[batch] = _Bindings(self._specs, batch)
        bindings = self._bindings[batch]
        if (signature, count) in bindings.by_shape:
            return bindings.by_shape[signature, count]
        if len(bindings.by_shape) >= _KEPT_SHAPES:
            bindings.by_shape.clear()
        prefix = DRAFTER if signature == "draft" else ""
        buffers = self._buffers(batch.batch_size * count, bool(prefix))
        free = (2, 3) if signature == "prefill" else (0, 3)
        tensors = list(buffers.tensors)
        masks = {}
        for group, spec in enumerate(self._specs):
            if spec.prefix == prefix:
                shape = batch.batch_size, 1, count, batch.slots[group] + count
                mask = Tensors.zeros([f"{prefix}mask_{spec.index}"], shape, free=free)
                masks[group] = mask.stack[0, :, 0]
                tensors += [mask, *bindings.tensors[group]]
        binding = _Binding(buffers, masks, self.model.bind(signature, tensors))
        bindings.by_shape[signature, count] = binding
        return binding


def _rotations(spec: KVSpec, context: int) -> Rotations:
    distinct = [rotary for index, rotary in enumerate(spec.rotaries) if rotary and rotary not in spec.rotaries[:index]]
    return [
        (Angles(rotary, context), [index for index, own in enumerate(spec.rotaries) if own == rotary])
        for rotary in distinct
    ]


def _bind_head(model: CompiledModel, manifest: Manifest, count: int) -> tuple[Array, Array, Call]:
    hidden = Tensors.zeros(["hidden"], (count, manifest.width), free=[0])
    logits = Tensors.zeros(["logits"], (count, manifest.vocabulary), free=[0])
    return hidden.stack[0], logits.stack[0], model.bind("head", [hidden, logits])
