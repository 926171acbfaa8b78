"""Runs the signatures whose attention is our own kernel, which reads each sequence's KV cache wherever it is."""

import functools

import numpy as np

from everlite._backends.backend import Capabilities, Step
from everlite._backends.host import KEPT_SHAPES, HostBackend, RowBuffers, host_state
from everlite._backends.hybrid_state import HybridState
from everlite._native import kernels
from everlite._native.litert import Call, CompiledModel
from everlite._state.ring import Ring, RowTree
from everlite.common.arrays import Array
from everlite.format.layout import DRAFTER
from everlite.format.manifest import FUSED_DECODE, FUSED_DRAFT, FUSED_FILL, FUSED_STEP, FUSED_VERIFY, Manifest

_BATCH_ROWS = (1, 4, 8, 16)
_KEPT_TREES = 64
_MOST_LOGIT_ROWS = 32  # each kept shape has a buffer for them


@functools.lru_cache(_KEPT_TREES)
def _own_rows(tree: RowTree, window: int | None) -> kernels.OwnRows:
    mask = np.empty(tree.sees.shape, np.float32)
    Ring(0, 0, window).fill_own(mask, tree)
    return kernels.OwnRows(tree.depths, mask)


class _Binding:
    def __init__(self, model: CompiledModel, manifest: Manifest, signature: str, rows: int) -> None:
        drafting = signature == FUSED_DRAFT
        self.buffers = RowBuffers(manifest, rows, drafting, with_logits=signature in (FUSED_DECODE, FUSED_VERIFY))
        self.call: Call = model.bind(signature, self.buffers.tensors)
        self.new_rows: list[Array | None] = []  # for each state that the signature reads
        for spec in manifest.states:
            if (spec.prefix == DRAFTER) != drafting:
                self.new_rows.append(None)
            elif drafting:  # a block's rows are never committed
                self.new_rows.append(np.zeros((rows, 2 * len(spec.layers), spec.heads, spec.head_size), np.float32))
            else:
                self.new_rows.append(self.buffers.outputs[f"new_{spec.name}"])
        logs = manifest.recurrence.logs if manifest.recurrence and not drafting else []
        self.new_log_rows = {log.name: self.buffers.outputs[f"new_{log.name}"] for log in logs}
        self.states = [index for index, new in enumerate(self.new_rows) if new is not None]


class FusedBackend(HostBackend):
    """A batch needs no padding and no gathering, and no shape in the graph depends on the length of a cache."""

    def __init__(self, model: CompiledModel, manifest: Manifest, context: int, first_position: int = 0) -> None:
        super().__init__(model, manifest, context, first_position)
        assert model.selection.step_table
        self._table = model.selection.step_table
        self._bind = functools.lru_cache(KEPT_SHAPES)(functools.partial(_Binding, model, manifest))
        self._can_fill = bool(manifest.fused and FUSED_FILL in manifest.fused.signatures)
        self.capabilities = Capabilities(_BATCH_ROWS, tree_masks=True, hidden_states=True, logits_of_all_rows=True)

    def _signature_for(self, steps: list[Step], count: int) -> str:
        """Where every row needs logits, a second call for the head would only add its overhead."""
        if self._can_fill and not any(step.outputs or step.observed for step in steps):
            return FUSED_FILL
        if len(steps) * count > _MOST_LOGIT_ROWS or any(step.outputs < len(step.tokens) for step in steps):
            return FUSED_STEP
        return FUSED_DECODE if count == 1 else FUSED_VERIFY

    def _call(self, steps: list[Step], count: int, drafting: bool) -> tuple[RowBuffers, list[int]]:
        rows = len(steps) * count
        binding = self._bind(FUSED_DRAFT if drafting else self._signature_for(steps, count), rows)
        self._table.resize(rows, len(steps), binding.new_rows, binding.new_log_rows)
        firsts = list(range(0, rows, count))
        parts: list[object] = []  # they own what the table points to
        for index, step in enumerate(steps):
            state = host_state(step.sequence)
            progress = state.progress
            groups = state.allocated().groups
            tree = self._fill_rows(binding.buffers, firsts[index], step)
            for group in binding.states:
                spec = self._specs[group]
                own = _own_rows(self._own_tree(spec, tree), spec.window)
                runs = state.rings[group].visible(progress.length, progress.dropped)
                part = kernels.Part(groups[group].for_kernels, firsts[index], progress.length, own, runs)
                parts.append(part)
                self._table.describe(group, index, part)
            if isinstance(state, HybridState) and not drafting:
                log = state.log
                log_part = kernels.LogPart(log.for_kernels, progress.length - log.start, firsts[index], tree.parents)
                parts.append(log_part)
                self._table.describe_log(index, log_part)
        binding.call()
        return binding.buffers, firsts
