"""Runs an encoder-decoder's graphs. Only the holder of the scheduler's lock calls it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from everlite._native import kernels, weight_cache
from everlite._native.litert import CompiledModel, Tensors, arrays_of
from everlite._native.selection import select
from everlite._state.kv import BatchKVCache, KVCache
from everlite.common.arrays import Array
from everlite.format.bundle import Bundle
from everlite.format.layout import MASK_VALUE
from everlite.format.manifest import FUSED_STEP, GRAPH, HEAD, TILED_LINEAR
from everlite.format.seq2seq import (
    ALIGN,
    CROSS,
    CROSS_STATE,
    DECODE,
    ENCODE,
    ENCODER_STATE,
    FUSED_ENCODE,
    SELF_STATE,
    STRIDE,
    TILED_CROSS,
    TILED_ENCODE,
    Seq2SeqManifest,
)

_CROSS_ROWS = 250  # frames projected at once, so that a window's keys and values are never all in float32
_KEPT_SHAPES = 2


class Rows(NamedTuple):
    """One window's part of a decoder step. Its keys and values go into free slots, which no later step sees unasked."""

    cache: KVCache
    position: int  # of the first token, and so the number of slots that count
    tokens: Sequence[int]


class Decoded(NamedTuple):
    """Good until the next step, and the owner's to change."""

    logits: Array  # of the last row
    queries: Array  # [rows, alignment heads * head size]


def _by_rows(rows: int, widths: dict[str, int]) -> list[Tensors]:
    return [Tensors.zeros([name], (rows, width), free=[0]) for name, width in widths.items()]


def _causal_mask(rows: int) -> Array:
    return np.triu(np.full((rows, rows), MASK_VALUE, np.float32), 1)


class _Bound:
    """A signature with buffers of one shape."""

    def __init__(self, model: CompiledModel, signature: str, tensors: Sequence[Tensors]) -> None:
        self.arrays = arrays_of(tensors)
        self.run = model.bind(signature, tensors)


class Seq2SeqBackend(ABC):
    """It keeps nothing of any window, so a call that fails or is interrupted can be made again."""

    def __init__(self, model: CompiledModel, manifest: Seq2SeqManifest, encode: str, cross: str) -> None:
        self.model = model
        self._manifest = manifest
        self._specs = manifest.states
        layout = manifest.cache
        self._row_shape = 2 * len(layout.layers), layout.heads, layout.head_size
        positions = Tensors.zeros(["positions"], (manifest.frames,), np.int32, free=[0])
        positions.stack[0] = np.arange(manifest.frames)
        mels = _by_rows(STRIDE * manifest.frames, {"mels": manifest.mel.bins})
        frames = _by_rows(manifest.frames, {"frames": manifest.width})
        self._encode = _Bound(model, encode, [positions, *mels, *frames])
        widths = {"frames": manifest.width, "cross_kv": 2 * len(layout.layers) * manifest.width}
        self._cross = _Bound(model, cross, _by_rows(min(_CROSS_ROWS, manifest.frames), widths))
        widths = {"hidden": manifest.width, "logits": manifest.vocabulary}
        self._head = functools.lru_cache(_KEPT_SHAPES)(lambda rows: _Bound(model, HEAD, _by_rows(rows, widths)))

    @abstractmethod
    def _run_encoder(self) -> None: ...

    @abstractmethod
    def _run_decoder(self, parts: Sequence[Rows]) -> list[tuple[Array, Array, Array]]:
        """For each part, the hidden states, the queries, and the new keys and values of its rows."""

    def encode(self, mels: Array) -> KVCache:
        """A window's states, with the cross state written."""
        manifest = self._manifest
        self._encode.arrays["mels"][...] = mels
        self._run_encoder()
        cache = BatchKVCache(self._specs[:ENCODER_STATE], 1, (manifest.max_context, manifest.frames)).member(0)
        block = self._cross.arrays["frames"]
        for start in range(0, manifest.frames, len(block)):
            start = min(start, manifest.frames - len(block))
            block[...] = self._encode.arrays["frames"][start : start + len(block)]
            self._cross.run()
            self._store(cache, CROSS_STATE, start, self._cross.arrays["cross_kv"])
        return cache

    def decode(self, parts: Sequence[Rows]) -> list[Decoded]:
        outputs = self._run_decoder(parts)
        head = self._head(len(parts))
        decoded = []
        for index, (part, (hidden, queries, new_rows)) in enumerate(zip(parts, outputs, strict=True)):
            self._store(part.cache, SELF_STATE, part.position, new_rows)
            head.arrays["hidden"][index] = hidden[-1]
            decoded.append(Decoded(head.arrays["logits"][index], queries))
        head.run()
        return decoded

    def attention_weights(self, cache: KVCache, queries: Array, frames: int) -> Iterator[Array]:
        """[rows, frames] for each alignment head, good until the next. NumPy's product would wake BLAS's threads."""
        size = self._manifest.cache.head_size
        shapes = {"queries": (1, len(queries), size), "keys": (1, frames, size)}
        tensors = [Tensors.zeros([name], shape, free=[1]) for name, shape in shapes.items()]
        weights = Tensors.zeros(["weights"], (1, len(queries), frames), free=[1, 2])
        align = _Bound(self.model, ALIGN, [*tensors, weights])
        cross = cache.groups[CROSS_STATE]
        for index, (layer, head) in enumerate(self._manifest.alignment_heads):
            align.arrays["queries"][0] = queries[:, index * size : (index + 1) * size]
            align.arrays["keys"][0] = cross.values[layer, head, :frames]
            if cross.scales is not None:
                align.arrays["keys"][0] *= cross.scales[layer, head, :frames, None] / 127
            align.run()
            yield align.arrays["weights"][0]

    def _store(self, cache: KVCache, state: int, slot: int, rows: Array) -> None:
        by_head = rows.reshape(-1, *self._row_shape).transpose(1, 2, 0, 3)
        cache.groups[state].write(slot, by_head, with_kernels=bool(self.model.selection.kernels))


def _step_tensors(manifest: Seq2SeqManifest, rows: int) -> list[Tensors]:
    layout = manifest.cache
    widths = {"hidden": manifest.width, "queries": len(manifest.alignment_heads) * layout.head_size}
    ids = Tensors.zeros(["tokens", "positions"], (rows,), np.int32, free=[0])
    new_rows = Tensors.zeros(["new_kv_0"], (rows, 2 * len(layout.layers), layout.heads, layout.head_size), free=[0])
    return [ids, new_rows, *_by_rows(rows, widths)]


def _fill(arrays: dict[str, Array], first_row: int, part: Rows) -> tuple[Array, Array, Array]:
    """Returns where the part's outputs will be."""
    own = slice(first_row, first_row + len(part.tokens))
    arrays["tokens"][own] = part.tokens
    arrays["positions"][own] = range(part.position, part.position + len(part.tokens))
    return arrays["hidden"][own], arrays["queries"][own], arrays["new_kv_0"][own]


class PortableBackend(Seq2SeqBackend):
    """Built-in operators, which read one window's states in each run."""

    def __init__(self, model: CompiledModel, manifest: Seq2SeqManifest) -> None:
        super().__init__(model, manifest, ENCODE, CROSS)

    def _run_encoder(self) -> None:
        self._encode.run()

    def _run_decoder(self, parts: Sequence[Rows]) -> list[tuple[Array, Array, Array]]:
        outputs = []
        slots = self._manifest.max_context
        for part in parts:
            rows = len(part.tokens)
            mask = Tensors.zeros(["mask_0"], (1, 1, rows, slots + rows), free=[2, 3])
            mask.stack[..., part.position : slots] = MASK_VALUE
            mask.stack[..., slots:] = _causal_mask(rows)
            step = _Bound(self.model, DECODE, [*_step_tensors(self._manifest, rows), mask, *self._inputs(part.cache)])
            outputs.append(_fill(step.arrays, 0, part))
            step.run()
        return outputs

    def _inputs(self, cache: KVCache) -> list[Tensors]:
        tensors = []
        for spec, values, scales in zip(self._specs, cache.batch.values, cache.batch.scales, strict=False):
            names = [(spec.prefix + kind, layer) for kind in "kv" for layer in spec.layers]
            is_free = spec is self._specs[SELF_STATE]
            tensors.append(Tensors([f"{name}_{layer}" for name, layer in names], values, [2] * is_free))
            if scales is not None:
                tensors.append(Tensors([f"{name}_scale_{layer}" for name, layer in names], scales, [3] * is_free))
        return tensors


@functools.lru_cache(8)
def _own_rows(rows: int) -> kernels.OwnRows:
    return kernels.OwnRows(np.arange(rows), _causal_mask(rows))


class _FusedStep(_Bound):
    def __init__(self, model: CompiledModel, manifest: Seq2SeqManifest, rows: int) -> None:
        super().__init__(model, FUSED_STEP, _step_tensors(manifest, rows))
        self.new_rows = [self.arrays["new_kv_0"], None, None]  # for each state


class FusedBackend(Seq2SeqBackend):
    """Our attention kernel reads each window's states wherever they are, so all share one run."""

    def __init__(self, model: CompiledModel, manifest: Seq2SeqManifest, table: kernels.StepTable) -> None:
        if TILED_LINEAR in model.selection.operators:
            super().__init__(model, manifest, TILED_ENCODE, TILED_CROSS)
        else:
            super().__init__(model, manifest, FUSED_ENCODE, CROSS)
        self._table = table
        self._step = functools.lru_cache(_KEPT_SHAPES)(functools.partial(_FusedStep, model, manifest))
        spec = self._specs[ENCODER_STATE]
        self._encoder_rows = [None, None, np.zeros((manifest.frames, 2, spec.heads, spec.head_size), np.float32)]
        all_see_all = kernels.OwnRows(np.arange(manifest.frames), None)
        self._encoder_part = kernels.Part(kernels.Cache.unused(spec), 0, 0, all_see_all, [])

    def _run_encoder(self) -> None:
        self._table.resize(self._manifest.frames, 1, self._encoder_rows)
        self._table.describe(ENCODER_STATE, 0, self._encoder_part)
        self._encode.run()

    def _run_decoder(self, parts: Sequence[Rows]) -> list[tuple[Array, Array, Array]]:
        rows = sum(len(part.tokens) for part in parts)
        step = self._step(rows)
        self._table.resize(rows, len(parts), step.new_rows)
        outputs = []
        described = []  # they own what the table points to
        first_row = 0
        for index, part in enumerate(parts):
            outputs.append(_fill(step.arrays, first_row, part))
            own = _own_rows(len(part.tokens))
            for state, slots in {SELF_STATE: part.position, CROSS_STATE: self._manifest.frames}.items():
                cache = part.cache.groups[state].for_kernels
                runs = [(0, 0, 0), (0, 0, slots)]  # the first is for attention sinks
                described.append(kernels.Part(cache, first_row, part.position, own, runs))
                self._table.describe(state, index, described[-1])
            first_row += len(part.tokens)
        step.run()
        return outputs


def open_backend(bundle: Bundle[Seq2SeqManifest], threads: int) -> Seq2SeqBackend:
    bundle.check()
    selection = select(bundle.manifest)
    model = weight_cache.compile_cached(bundle.folder / GRAPH, bundle.packed_folder, threads, selection=selection)
    if selection.step_table:
        return FusedBackend(model, bundle.manifest, selection.step_table)
    return PortableBackend(model, bundle.manifest)
