"""Runs a bundle's static signatures on the GPU. Embedded rows, angles and masks go in, and logits come out."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from everlite._backends.backend import Backend, Capabilities, Outcome, Step
from everlite._backends.gpu_caches import GpuCaches, placement
from everlite._backends.gpu_state import GpuHybridState, GpuState
from everlite._backends.host_state import rotations_of
from everlite._backends.recurrent_inputs import RecurrentInputs
from everlite._native.gpu import Buffer, GpuModel, Pool
from everlite._native.litert import Call, CompiledModel, Tensors
from everlite._state import sequence as sequences
from everlite._state.eviction import Rule
from everlite._state.recurrent import RecurrentLog
from everlite._state.ring import SPARE_SLOTS, RowTree
from everlite._state.state import REWIND_ROWS
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format import gpu
from everlite.format.layout import DRAFTER
from everlite.format.manifest import Manifest
from everlite.format.rotary import Angles

_SLOT_MULTIPLE = 32


def signatures_of(manifest: Manifest) -> list[str]:
    assert manifest.gpu
    names = [*map(gpu.step_name, manifest.gpu.rows), gpu.HEAD]
    if manifest.drafter:
        names.append(gpu.DRAFT)
    for spec in manifest.states:
        names += gpu.read_name(spec.name), gpu.write_name(spec.name)
    return names


def slots_of(manifest: Manifest, rule: Rule) -> dict[str, int]:
    """By state: room for its ring, with the sinks of any chat, for what a rewind brings back, and for a step."""
    assert manifest.gpu
    step = max(*manifest.gpu.rows, manifest.drafter.block if manifest.drafter else 0)
    slots = {}
    for spec in manifest.states:
        ring = min(rule.context, (spec.window or rule.context) + SPARE_SLOTS + rule.most_keep)
        count = math.ceil((ring + REWIND_ROWS + step) / _SLOT_MULTIPLE) * _SLOT_MULTIPLE
        while any(count % prime == 0 for prime in manifest.gpu.slots.values()):  # it would be replaced in its turn
            count += _SLOT_MULTIPLE
        slots[spec.name] = count
    return slots


def _gpu_state(sequence: sequences.Sequence) -> GpuState:
    state = sequence.state
    assert isinstance(state, GpuState)
    return state


def _bind_embedder(embedder: CompiledModel, rows: int) -> tuple[Array, dict[str, Array], Call]:
    """Its tokens and positions, its outputs, and the call."""
    ids = Tensors.zeros(["tokens", "positions"], (rows,), np.int32, free=[0])
    _, _, declared = embedder.signatures[gpu.EMBED]
    outputs = {name: Tensors.zeros([name], (rows, each.shape[-1]), free=[0]) for name, each in declared.items()}
    arrays = {name: tensors.stack[0] for name, tensors in outputs.items()}
    return ids.stack, arrays, embedder.bind(gpu.EMBED, [ids, *outputs.values()])


class GpuBackend(Backend):
    def __init__(
        self,
        model: GpuModel,
        embedder: CompiledModel,
        manifest: Manifest,
        rule: Rule,
        on_overflow: Callable[[], None] | None,
    ) -> None:
        """`on_overflow` is for float16: it hears if a result does not fit."""
        assert manifest.gpu
        self.model = model
        self._embedder = embedder
        self._manifest = manifest
        self._rows = manifest.gpu.rows
        self._on_overflow = on_overflow
        self._fault: str | None = None
        self.capabilities = Capabilities(
            batch_rows=(1,),
            tree_masks=True,
            hidden_states=True,
            logits_of_all_rows=True,
            most_padding=-1,  # every sequence gets a step of its own
            most_rows=self._rows[-1],
            draft_rows=tuple(rows for rows in self._rows if rows <= gpu.LOGITS_ROWS),
        )
        slots = slots_of(manifest, rule)
        self._caches = [GpuCaches(model, spec, slots[spec.name], 2 if on_overflow else 4) for spec in manifest.states]
        self._rotations = [rotations_of(spec, rule.context) for spec in manifest.states]
        self._angles = {
            (prefix, index): Angles(rotary, rule.context)
            for prefix, cache in manifest.caches.items()
            for index, rotary in enumerate(cache.rotaries)
        }
        self._embedding = functools.cache(functools.partial(_bind_embedder, embedder))
        self._recurrent_inputs = functools.cache(RecurrentInputs)
        self._matrices: Pool | None = None
        if manifest.recurrence and manifest.recurrence.scans:
            names = map(gpu.matrix_name, range(manifest.recurrence.scans.layers))
            self._matrices = Pool(model, gpu.step_name(1), names)

    def new_state(self, rule: Rule) -> GpuState:
        if self._manifest.recurrence:
            return GpuHybridState(self._caches, self._rotations, rule, self._manifest.recurrence)
        return GpuState(self._caches, self._rotations, rule)

    def make_room(self, sequence: sequences.Sequence) -> int:
        _gpu_state(sequence).settle()
        return 0

    def run(self, steps: list[Step]) -> list[Outcome]:
        """One sequence after another."""
        return [self._step(step) for step in steps]

    def draft(self, steps: list[Step]) -> list[dict[str, Array]]:
        drafter = self._manifest.drafter
        assert drafter
        _, _, outputs = self.model.signatures[gpu.DRAFT]
        names = [name for name in outputs if not name.startswith(gpu.RESIDENT)]
        results = []
        for step in steps:
            tokens = [step.tokens[0], *[drafter.mask_token] * (drafter.block - 1)]
            self._call(gpu.DRAFT, drafter.block, _gpu_state(step.sequence), tokens, RowTree.chain(drafter.block))
            results.append({name: self.model.result(gpu.DRAFT, name) for name in names})
        return results

    def close(self) -> None:
        self.model.close()
        self._embedder.close()

    def _step(self, step: Step) -> Outcome:
        count = len(step.tokens)
        rows = next(rows for rows in self._rows if rows >= count)
        signature = gpu.step_name(rows)
        tree = RowTree.of(step.parents) if step.parents else RowTree.chain(count)
        slots = self._call(signature, rows, _gpu_state(step.sequence), step.tokens, tree)

        def result(name: str, wanted: bool) -> Array:
            """Reading waits for the GPU, so a prefill reads nothing."""
            return self.model.result(signature, name)[:count] if wanted else np.empty((count, 0), np.float32)

        recurrence = self._manifest.recurrence
        logs = [result(f"new_{log.name}", True).transpose(1, 2, 0, 3) for log in recurrence.logs] if recurrence else []
        needs_head = step.outputs > 0 and rows > gpu.LOGITS_ROWS
        hidden = result("hidden", step.observed or needs_head)
        captures = result("captures", step.observed and bool(self._manifest.captures))
        if needs_head:
            logits = self._head(hidden[-step.outputs :])
        else:
            logits = result("logits", step.outputs > 0)[count - step.outputs :]
        self._require_finite(logits)
        return Outcome(logits, [*(each[None, None] for each in slots), *logs], hidden, captures)

    def _head(self, hidden: Array) -> Array:
        logits = np.empty((len(hidden), self._manifest.vocabulary), np.float32)
        padded = np.zeros((gpu.LOGITS_ROWS, hidden.shape[1]), np.float32)
        for start in range(0, len(hidden), gpu.LOGITS_ROWS):
            part = hidden[start : start + gpu.LOGITS_ROWS]
            padded[: len(part)] = part
            self.model.run(gpu.HEAD, {"hidden": padded}, {}, {})
            logits[start : start + len(part)] = self.model.result(gpu.HEAD, "logits")[: len(part)]
        return logits

    def _require_finite(self, logits: Array) -> None:
        """A mask cannot hide what is not finite, and buffers pass between sessions. So the fault is final."""
        if np.isfinite(logits.sum()):
            return
        self._fault = "the GPU gave logits that are not finite; load the model again"
        if self._on_overflow:
            self._on_overflow()
            self._fault = "the model's values overflowed the GPU's float16; load it again, and it will use float32"
        raise Error(self._fault)

    def _call(self, signature: str, rows: int, state: GpuState, tokens: Sequence[int], tree: RowTree) -> list[Array]:
        """Runs a signature of that many rows, and returns the slots that the tokens got in each state that it wrote."""
        if self._fault:
            raise Error(self._fault)
        _, declared, _ = self.model.signatures[signature]
        positions = state.progress.length + tree.depths
        values = self._row_inputs(rows, tokens, positions, state.progress.dropped)
        sources: dict[str, Buffer] = {}
        targets: dict[str, Buffer] = {}
        written = {}
        claimed = []
        for index, (caches, group) in enumerate(zip(self._caches, state.groups, strict=True)):
            if declared.keys().isdisjoint(group.cache.buffers):
                continue
            slots = state.claim(index, len(tokens))
            values |= placement(caches.spec.name, caches.slots, rows, slots)
            if f"mask_{caches.spec.name}" in declared:
                values[f"mask_{caches.spec.name}"] = self._mask(state, index, rows, slots, tree)
            written[index] = caches.pool.take()
            sources |= group.cache.buffers
            targets |= written[index].buffers
            claimed.append(slots)
        matrices = None
        if isinstance(state, GpuHybridState) and signature != gpu.DRAFT:
            values |= self._recurrent_values(state.log, rows, state.progress.length, tree)
            if self._matrices:
                matrices = self._matrices.take()
                sources |= self._current_matrices(state, self._matrices)
                targets |= matrices.buffers
        self.model.run(signature, values, sources, targets)
        for index, cache in written.items():
            state.groups[index].cache = cache
        if matrices and isinstance(state, GpuHybridState):
            is_chain = tree is RowTree.chain(len(tokens))  # of a draft, only a part will be committed
            state.matrices = (state.progress.length + len(tokens), matrices) if is_chain else None
        return claimed

    def _row_inputs(self, rows: int, tokens: Sequence[int], positions: Array, dropped: int) -> dict[str, Array]:
        """Padding repeats the first row, so it stays as finite as that does."""
        ids, embedded, look_up = self._embedding(rows)
        padded = np.full(rows, positions[0])
        padded[: len(positions)] = positions
        ids[0] = tokens[0]
        ids[0, : len(tokens)] = tokens
        ids[1] = padded - dropped
        look_up()
        if rows > 1:
            self._embedder.release_pages()
        values = dict(embedded)
        for (prefix, index), angles in self._angles.items():
            table = np.empty((2, 1, 1, rows, len(angles.frequencies)), np.float32)
            angles.fill(table[:, 0, 0], padded)
            values[f"{prefix}cos_{index}"] = table[0]
            values[f"{prefix}sin_{index}"] = table[1]
        return values

    def _mask(self, state: GpuState, index: int, rows: int, slots: Array, tree: RowTree) -> Array:
        caches = self._caches[index]
        drafter = self._manifest.drafter
        count = len(slots)
        mask = np.empty((rows, caches.slots), np.float32)
        state.fill_mask(index, mask[:count], state.progress.length + tree.depths)
        if drafter and caches.spec.prefix == DRAFTER:
            tree = RowTree.chain(count, drafter.is_causal(caches.spec.window))
        own = np.empty((count, count), np.float32)
        state.rings[index].fill_own(own, tree)
        mask[:count, slots] = np.maximum(own, gpu.MASK_VALUE)
        mask[count:] = mask[0]
        return mask[None, None]

    def _recurrent_values(self, log: RecurrentLog, rows: int, length: int, tree: RowTree) -> dict[str, Array]:
        inputs = self._recurrent_inputs(log.recurrence, 1, rows, False)
        inputs.fill_rows(0, log, length, tree)
        order = np.arange(rows).reshape(1, 1, rows, 1)
        count = len(tree.depths)
        return inputs.arrays | {"last": order == count - 1, "real": order < count}

    def _current_matrices(self, state: GpuHybridState, pool: Pool) -> Mapping[str, Buffer]:
        """After a draft or a rewind, they come from the log."""
        length = state.progress.length
        if not state.matrices or state.matrices[0] != length:
            lease = pool.take()
            for buffer, matrix in zip(lease.buffers.values(), state.log.matrices_at(length), strict=True):
                self.model.upload(buffer, matrix)
            state.matrices = length, lease
        return state.matrices[1].buffers
