"""Runs everlite's own graphs, which have dynamic shapes, read the KV cache in place and return its new rows."""

import functools
import itertools
from abc import abstractmethod

import numpy as np

from everlite._backends.backend import Backend, Outcome, Step
from everlite._backends.host_state import HostState, rotations_of
from everlite._backends.hybrid_state import HybridState
from everlite._native.litert import Call, CompiledModel, Tensors
from everlite._state.eviction import Rule
from everlite._state.ring import RowTree
from everlite._state.sequence import Sequence
from everlite.common.arrays import Array
from everlite.format.layout import DRAFTER
from everlite.format.manifest import HEAD, Manifest
from everlite.format.rotary import Angles
from everlite.format.states import KVSpec

KEPT_SHAPES = 6
_KEPT_HEADS = 3
_ROWS_BETWEEN_RELEASES = 64


class RowBuffers:
    """The buffers whose size depends on the number of rows alone. Rows are ordered by sequence."""

    def __init__(self, manifest: Manifest, count: int, drafting: bool, with_logits: bool = False) -> None:
        shapes: dict[str, tuple[int, ...]] = {"hidden": (manifest.width,)}
        if drafting and manifest.drafter:
            shapes["logits"] = (manifest.drafter.vocabulary,)
            shapes["queries"] = (manifest.drafter.selector_rank or 1,)
        else:
            shapes["captures"] = (manifest.width * len(manifest.captures or []) or 1,)
            if with_logits:
                shapes["logits"] = (manifest.vocabulary,)
            for spec in manifest.states:
                shapes[f"new_{spec.name}"] = 2 * len(spec.layers), spec.heads, spec.head_size
            for log in manifest.recurrence.logs if manifest.recurrence else []:
                shapes[f"new_{log.name}"] = log.layers, log.heads, log.size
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


def host_state(sequence: Sequence) -> HostState:
    state = sequence.state
    assert isinstance(state, HostState)
    return state


class HostBackend(Backend):
    """What is the same with fused kernels and with built-in operators."""

    def __init__(self, model: CompiledModel, manifest: Manifest, context: int, first_position: int = 0) -> None:
        """Rotary attention depends on distance alone, so `first_position` changes nothing but rounding."""
        self.model = model
        self.selection = model.selection
        self._manifest = manifest
        self._first_position = first_position
        self._specs = manifest.states
        self._angles = [Angles(rotary, context) for cache in manifest.caches.values() for rotary in cache.rotaries]
        self._rotations = [rotations_of(spec, context) for spec in self._specs]
        self._rows_looked_up = 0
        self._head = functools.lru_cache(_KEPT_HEADS)(functools.partial(_bind_head, model, manifest))

    def new_state(self, rule: Rule) -> HostState:
        table = self.selection.step_table
        if self._manifest.recurrence:
            return HybridState(self._specs, self._rotations, rule, table, self._manifest.recurrence)
        return HostState(self._specs, self._rotations, rule, table)

    def make_room(self, sequence: Sequence) -> int:
        host_state(sequence).settle()
        return 0

    def run(self, steps: list[Step]) -> list[Outcome]:
        """One pass through the weights."""
        count = max(steps[0].padded, len(steps[0].tokens))
        buffers, firsts = self._call(steps, count, drafting=False)
        self._note_lookups(count * len(steps))
        hidden = buffers.outputs["hidden"]
        captures = buffers.outputs["captures"]
        spans = [slice(first, first + len(step.tokens)) for step, first in zip(steps, firsts, strict=True)]
        outcomes = []
        for at, logits in zip(spans, self._logits(buffers, steps, spans), strict=True):
            outcomes.append(Outcome(logits, [rows[:, :, at] for rows in buffers.new], hidden[at], captures[at]))
        return outcomes

    def draft(self, steps: list[Step]) -> list[dict[str, Array]]:
        drafter = self._manifest.drafter
        assert drafter
        masks = [drafter.mask_token] * (drafter.block - 1)
        blocks = [Step(step.sequence, [step.tokens[0], *masks], 0) for step in steps]
        buffers, firsts = self._call(blocks, drafter.block, drafting=True)
        return [{name: rows[at : at + drafter.block] for name, rows in buffers.outputs.items()} for at in firsts]

    def close(self) -> None:
        self.model.close()

    @abstractmethod
    def _call(self, steps: list[Step], count: int, drafting: bool) -> tuple[RowBuffers, list[int]]:
        """Runs `count` rows for each step, and also returns each one's first.

        Rows that a step leaves unused hold old tokens, which no other sees.
        """

    def _note_lookups(self, rows: int) -> None:
        """Embedding tables are read from the graph's file, and the system maps many pages around each row."""
        self._rows_looked_up += rows
        if self._rows_looked_up >= _ROWS_BETWEEN_RELEASES:
            self._rows_looked_up = 0
            self.model.release_pages()

    def _fill_rows(self, buffers: RowBuffers, first: int, step: Step) -> RowTree:
        tree = RowTree.of(step.parents) if step.parents else RowTree.chain(len(step.tokens))
        progress = step.sequence.progress
        positions = progress.length + tree.depths
        span = slice(first, first + len(step.tokens))
        buffers.tokens[span] = step.tokens
        buffers.positions[span] = positions - progress.dropped
        for angles, out in zip(self._angles, buffers.angles, strict=True):
            angles.fill(out[:, span], positions + self._first_position)
        return tree

    def _own_tree(self, spec: KVSpec, tree: RowTree) -> RowTree:
        """In a drafter's block, rows may also see later ones."""
        drafter = self._manifest.drafter
        if not drafter or spec.prefix != DRAFTER:
            return tree
        return RowTree.chain(drafter.block, drafter.is_causal(spec.window))

    def _logits(self, buffers: RowBuffers, steps: list[Step], spans: list[slice]) -> list[Array]:
        """Of each step's last rows: from the signature if it gives them, and else from the head."""
        if "logits" in buffers.outputs:
            return [buffers.outputs["logits"][at] for at in spans]
        wanted = [row for step, at in zip(steps, spans, strict=True) for row in range(at.stop - step.outputs, at.stop)]
        logits = np.empty((0, self._manifest.vocabulary), np.float32)
        if wanted:
            inputs, logits, call = self._head(len(wanted))
            buffers.outputs["hidden"].take(wanted, axis=0, out=inputs)
            call()
        ends = itertools.accumulate(step.outputs for step in steps)
        return [logits[end - step.outputs : end] for step, end in zip(steps, ends, strict=True)]


def _bind_head(model: CompiledModel, manifest: Manifest, count: int) -> tuple[Array, Array, Call]:
    hidden = Tensors.zeros(["hidden"], (count, manifest.width), free=[0])
    logits = Tensors.zeros(["logits"], (count, manifest.vocabulary), free=[0])
    return hidden.stack[0], logits.stack[0], model.bind(HEAD, [hidden, logits])
