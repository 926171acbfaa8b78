"""An embedding model's compiled graphs. A batch's texts stand one after the other, with no padding between them."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from everlite._embedding.pooling import pool
from everlite._embedding.texts import Text
from everlite._native import kernels, weight_cache
from everlite._native.litert import CompiledModel, Tensors, arrays_of
from everlite._native.selection import Selection, select
from everlite.common.arrays import Array
from everlite.format.bundle import Bundle
from everlite.format.embedding import ENCODE, FUSED_ENCODE, TILED_ENCODE, EmbeddingManifest
from everlite.format.layout import MASK_VALUE
from everlite.format.manifest import GRAPH, HEAD, TILED_LINEAR
from everlite.format.rotary import Angles

_ROW_MULTIPLE = 8  # so that steps have few shapes
_KEPT_SHAPES = 4


def _own_mask(length: int, causal: bool, window: int | None) -> Array:
    """A view [queries, keys] of one value for each distance."""
    ahead = np.arange(1 - length, length)  # from a query to a key
    seen = np.abs(ahead) < (window or length)
    if causal:
        seen &= ahead <= 0
    by_distance = np.where(seen, 0, MASK_VALUE).astype(np.float32)
    return sliding_window_view(by_distance, length)[::-1]


def _signature(selection: Selection) -> str:
    if TILED_LINEAR in selection.operators:
        return TILED_ENCODE
    return FUSED_ENCODE if selection.step_table else ENCODE


class _Encoder:
    """The layers, bound to buffers for some number of rows."""

    def __init__(self, model: CompiledModel, manifest: EmbeddingManifest, rows: int) -> None:
        self._manifest = manifest
        self._specs = manifest.states
        self._table = model.selection.step_table
        self._rows = rows
        tensors = [
            Tensors.zeros(["tokens", "positions"], [rows], np.int32, free=[0]),
            Tensors.zeros(["hidden"], [rows, manifest.hidden_size], free=[0]),
        ]
        self._angles = []
        for index, rotary in enumerate(manifest.attention.rotaries):
            tensors.append(Tensors.zeros([f"cos_{index}", f"sin_{index}"], [rows, len(rotary.frequencies)], free=[0]))
            self._angles.append((Angles(rotary, manifest.framing.max_length), tensors[-1].stack))
        if self._table:
            self._new_rows = [np.empty((rows, 2, spec.heads, spec.head_size), np.float32) for spec in self._specs]
        else:
            names = [f"mask_{spec.index}" for spec in self._specs]
            tensors.append(Tensors.zeros(names, [1, 1, rows, rows], free=[2, 3]))
        self._arrays = arrays_of(tensors)
        self._call = model.bind(_signature(model.selection), tensors)

    def run(self, texts: Sequence[Text]) -> list[Array]:
        """Each text's hidden states, which are good until the next run."""
        stops = list(itertools.accumulate(len(text.ids) for text in texts))
        spans = [range(start, stop) for start, stop in itertools.pairwise([0, *stops])]
        self._fill_rows(texts, spans)
        if self._table:
            parts = self._describe(self._table, spans)  # they own what the table points to
            self._call()
            del parts
        else:
            self._fill_masks(spans)
            self._call()
        return [self._arrays["hidden"][span.start : span.stop] for span in spans]

    def _fill_rows(self, texts: Sequence[Text], spans: Sequence[range]) -> None:
        tokens = self._arrays["tokens"]
        positions = self._arrays["positions"]
        for text, span in zip(texts, spans, strict=True):
            own = slice(span.start, span.stop)
            tokens[own] = text.ids
            positions[own] = self._positions(tokens[own])
        for angles, table in self._angles:
            angles.fill(table, positions)

    def _positions(self, ids: Array) -> Array:
        learnt = self._manifest.positions
        if not learnt or learnt.padding_token is None:
            return np.arange(len(ids))
        counted = ids != learnt.padding_token
        return np.where(counted, np.cumsum(counted), 0) + learnt.padding_token

    def _describe(self, table: kernels.StepTable, spans: Sequence[range]) -> list[kernels.Part]:
        causal = self._manifest.causal
        table.resize(self._rows, len(spans), self._new_rows)
        parts = []
        for state, spec in enumerate(self._specs):
            cache = kernels.Cache.unused(spec)
            for index, span in enumerate(spans):
                mask = None
                if causal or (spec.window and spec.window < len(span)):
                    mask = _own_mask(len(span), causal, spec.window).copy()
                parts.append(kernels.Part(cache, span.start, 0, kernels.OwnRows(np.arange(len(span)), mask), []))
                table.describe(state, index, parts[-1])
        return parts

    def _fill_masks(self, spans: Sequence[range]) -> None:
        for spec in self._specs:
            mask = self._arrays[f"mask_{spec.index}"][0, 0]
            mask.fill(MASK_VALUE)
            for span in spans:
                own = slice(span.start, span.stop)
                mask[own, own] = _own_mask(len(span), self._manifest.causal, spec.window)


class _Head:
    """The dense layers, bound to buffers for some number of texts."""

    def __init__(self, model: CompiledModel, manifest: EmbeddingManifest, count: int) -> None:
        tensors = [
            Tensors.zeros(["pooled"], [count, manifest.pooled_width], free=[0]),
            Tensors.zeros(["vectors"], [count, manifest.full_width], free=[0]),
        ]
        self._arrays = arrays_of(tensors)
        self._call = model.bind(HEAD, tensors)

    def run(self, pooled: Array) -> Array:
        self._arrays["pooled"][:] = pooled
        self._call()
        return self._arrays["vectors"].copy()


class Graphs:
    """One thread may run them at a time."""

    def __init__(self, bundle: Bundle[EmbeddingManifest], threads: int) -> None:
        manifest = bundle.manifest
        self._manifest = manifest
        self.selection = select(manifest)
        graph = bundle.folder / GRAPH
        self._model = weight_cache.compile_cached(graph, bundle.packed_folder, threads, selection=self.selection)
        self._encoder = functools.lru_cache(_KEPT_SHAPES)(functools.partial(_Encoder, self._model, manifest))
        self._head = functools.lru_cache(_KEPT_SHAPES)(functools.partial(_Head, self._model, manifest))

    def run(self, texts: Sequence[Text]) -> Array:
        """[texts, full width], before the last normalisation."""
        pooling = self._manifest.pooling
        rows = sum(len(text.ids) for text in texts)
        states = self._encoder(rows + -rows % _ROW_MULTIPLE).run(texts)
        pooled = np.stack([pool(pooling, own, text.first_pooled) for own, text in zip(states, texts, strict=True)])
        if not pooling.head_width:
            return pooled
        return self._head(len(texts)).run(pooled)

    def close(self) -> None:
        self._model.close()
        self._encoder.cache_clear()
        self._head.cache_clear()
