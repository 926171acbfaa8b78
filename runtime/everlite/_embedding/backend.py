"""Runs an embedding model's steps: all threads on one batch, or for a small model each thread on batches of its own."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from everlite._embedding.batching import batches_by_length
from everlite._embedding.graphs import Graphs
from everlite._embedding.texts import Text
from everlite.common import machine
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.bundle import Bundle
from everlite.format.embedding import EmbeddingManifest

ROWS_A_THREAD = 192  # at once, unless one text is longer; more would not stay in the caches
PORTABLE_ROWS = 128  # built-in operators score every pair of a step's rows, whichever texts they are in
_BATCHES_A_THREAD = 6  # in a step, where each has its own
_SMALL_MODEL_BYTES = 64 << 20  # its operators are so short that threads which share them lose much time in meeting
_SCORE_COPIES = 2  # that built-in operators hold of each head's scores


class EmbeddingBackend:
    """It keeps nothing from one step to the next. Only the holder of the scheduler's lock runs it."""

    def __init__(self, bundle: Bundle[EmbeddingManifest], threads: int) -> None:
        bundle.check()
        self._manifest = bundle.manifest
        self._threads = threads
        self._shared = Graphs(bundle, threads)
        self.selection = self._shared.selection
        self.step_rows = ROWS_A_THREAD * threads if self.selection.step_table else PORTABLE_ROWS
        self._idle: list[Graphs] = []  # for one thread each; a thread takes them out while it runs them
        if threads > 1 and self.selection.direct and bundle.manifest.resident_bytes <= _SMALL_MODEL_BYTES:
            self._idle = [Graphs(bundle, 1) for _ in range(threads)]  # they read the same file, and pack nothing
            self.step_rows *= _BATCHES_A_THREAD

    def require_memory(self, length: int) -> None:
        """For a text of that many tokens. Masks and scores grow with its square."""
        manifest = self._manifest
        squares = sum(bool(manifest.causal or spec.window) for spec in manifest.states)
        if not self.selection.step_table:
            squares = len(manifest.states) + _SCORE_COPIES * manifest.heads
        needed = manifest.resident_bytes + 4 * squares * length**2
        total = machine.total_memory()
        if total and needed > total:
            raise Error(
                f"a text of {length:,} tokens needs {needed / 1e6:,.0f} MB, and this device has {total / 1e6:,.0f} MB;"
                " split it, or load the model with a lower context"
            )

    def run(self, texts: Sequence[Text]) -> Array:
        """[texts, full width], before the last normalisation."""
        batches = batches_by_length([len(text.ids) for text in texts], ROWS_A_THREAD)
        if min(len(batches), len(self._idle)) < self._threads:
            return self._shared.run(texts)
        with ThreadPoolExecutor(self._threads) as pool:  # none outlives the step, so a forked child misses none
            results = list(pool.map(self._run_alone, ([texts[index] for index in batch] for batch in batches)))
        return np.concatenate(results)[np.argsort(np.concatenate(batches))]

    def _run_alone(self, texts: Sequence[Text]) -> Array:
        graphs = self._idle.pop()
        try:
            return graphs.run(texts)
        finally:
            self._idle.append(graphs)

    def close(self) -> None:
        for graphs in [self._shared, *self._idle]:
            graphs.close()
