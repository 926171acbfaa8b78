"""Runs the signatures of built-in operators, which take masks and the KV caches as tensors."""

import functools
import sys
import weakref
from dataclasses import dataclass

from everlite._backends.backend import Capabilities, Step
from everlite._backends.host import KEPT_SHAPES, HostBackend, RowBuffers, host_state
from everlite._backends.host_state import HostState
from everlite._backends.hybrid_state import HybridState
from everlite._backends.recurrent_inputs import RecurrentInputs
from everlite._native.litert import Call, CompiledModel, Tensors
from everlite._state.kv import BatchKVCache
from everlite.common.arrays import Array
from everlite.format.layout import DRAFTER, MASK_VALUE
from everlite.format.manifest import Manifest
from everlite.format.recurrence import MOST_PORTABLE_ROWS
from everlite.format.states import KVSpec

_ATTENTION_COST = 4  # a byte of cache takes about as long to read as this many bytes of weights
_ROWS_OF_A_BATCH = 64  # as many as it is likely to have


@dataclass(frozen=True)
class _Binding:
    buffers: RowBuffers
    masks: dict[int, Array]  # for each state that the signature reads: [sequences, rows, slots + rows]
    recurrent: RecurrentInputs | None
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


def _capabilities(manifest: Manifest, batch_rows: tuple[int, ...]) -> Capabilities:
    most_rows = manifest.portable_rows or sys.maxsize
    most_padding = manifest.resident_bytes // (_ATTENTION_COST * sum(spec.slot_bytes for spec in manifest.states))
    if most_rows < _ROWS_OF_A_BATCH:
        most_padding = -1  # every sequence gets a step of its own
    if manifest.recurrence and manifest.recurrence.scans:
        most_rows = min(most_rows, MOST_PORTABLE_ROWS)
    return Capabilities(
        batch_rows=batch_rows,
        tree_masks=True,
        hidden_states=True,
        logits_of_all_rows=True,
        most_padding=most_padding,
        most_rows=most_rows,
    )


class BuiltinBackend(HostBackend):
    """Sequences that share a step lie side by side on a batch axis, and all pad to the longest."""

    def __init__(self, model: CompiledModel, manifest: Manifest, context: int, first_position: int = 0) -> None:
        super().__init__(model, manifest, context, first_position)
        self._batched = {signature.rows: name for name, signature in manifest.signatures.items() if signature.rows}
        self.capabilities = _capabilities(manifest, tuple(sorted(self._batched)))
        self._buffers = functools.lru_cache(KEPT_SHAPES)(functools.partial(RowBuffers, manifest))
        self._recurrent_inputs = functools.lru_cache(KEPT_SHAPES)(RecurrentInputs)
        self._bindings: weakref.WeakKeyDictionary[BatchKVCache, _Bindings] = weakref.WeakKeyDictionary()

    def _call(self, steps: list[Step], count: int, drafting: bool) -> tuple[RowBuffers, list[int]]:
        signature = "draft" if drafting else self._batched.get(count, "prefill")
        states = [host_state(step.sequence) for step in steps]
        binding = self._bind(signature, self._gather(states), count)
        firsts = []
        for step, state in zip(steps, states, strict=True):
            assert state.cache
            index = state.cache.batch_index
            firsts.append(index * count)
            tree = self._fill_rows(binding.buffers, firsts[-1], step)
            if binding.recurrent and isinstance(state, HybridState):
                binding.recurrent.fill(index, state.log, state.progress.length, tree)
            positions = state.progress.length + tree.depths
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
        if len(bindings.by_shape) >= KEPT_SHAPES:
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
        recurrent = None
        if self._manifest.recurrence and not prefix:
            recurrent = self._recurrent_inputs(
                self._manifest.recurrence, batch.batch_size, count, signature == "prefill"
            )
            tensors += recurrent.tensors
        binding = _Binding(buffers, masks, recurrent, self.model.bind(signature, tensors))
        bindings.by_shape[signature, count] = binding
        return binding
