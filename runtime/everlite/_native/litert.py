"""Runs graphs on LiteRT. No other package calls it."""

import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np

from everlite._native import api
from everlite._native.api import library_path
from everlite._native.compiling import Compilation, Signatures
from everlite._native.selection import EVERYTHING, Selection
from everlite._native.tensors import Tensors, TensorType, arrays_of, zeros
from everlite.common.errors import Error
from everlite.common.pinned import PinnedFile
from everlite.format.manifest import DIRECT, Span

__all__ = ["Call", "CompiledModel", "Tensors", "arrays_of", "library_path", "zeros"]

_RUN = "RunCompiledModel"

_fits = functools.lru_cache(64)(TensorType.fits)


class _Graph:
    """A file and its compilation, which is made again in a forked child, and if the file is written again."""

    def __init__(
        self, file: PinnedFile, threads: int, packed: Path | None, sizes: Mapping[int, int], selection: Selection
    ) -> None:
        self.file = file
        self.compilation: Compilation | None = None
        self._threads = threads
        self._packed = packed
        self._sizes = sizes
        self._selection = selection
        self._rewrites = 0
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def compile(self, weight_cache: int | None = None) -> Compilation:
        self.compilation = None
        mapping = self.file.map(writable=bool(self._sizes))
        self._mapping = weakref.ref(mapping)
        compilation = Compilation(np.frombuffer(mapping, np.uint8), self._sizes, self._selection)
        del mapping  # a traceback would keep it
        try:
            with ExitStack() as stack:
                if self._packed:
                    with suppress(OSError):  # it has been pruned, so the weights are packed in memory
                        weight_cache = stack.enter_context(self._packed.open("rb")).fileno()
                compilation.compile(self._threads, weight_cache)
        except Error:
            compilation.release()  # now, and not with the traceback: Windows cannot move or delete a mapped file
            raise
        if self._selection.reads_weights:
            self._advise("MADV_HUGEPAGE", [Span(0, self.file.stamp.size)])
        self._advise("MADV_NOHUGEPAGE", self._selection.tables)
        self._advise("MADV_RANDOM", self._selection.tables)
        self._rewrites = self.file.rewrites
        self.compilation = compilation
        return compilation

    def _advise(self, advice: str, spans: Sequence[Span]) -> None:
        mapping = self._mapping()
        if not mapping or sys.platform != "linux" or self._sizes:  # with sizes, LiteRT has written to it
            return
        for span in spans:
            start = span.start - span.start % mmap.PAGESIZE
            with suppress(OSError, ValueError):  # a kernel may have no huge pages, and a manifest may be wrong
                mapping.madvise(getattr(mmap, advice), start, span.stop - start)

    def release_pages(self) -> None:
        unused = self._selection.tables if self._selection.reads_weights else [Span(0, self.file.stamp.size)]
        self._advise("MADV_DONTNEED", unused)

    def run(self, arguments: Sequence[object]) -> int:
        compilation = self.compilation
        if not compilation or compilation.process != os.getpid() or self._rewrites != self.file.rewrites:
            compilation = self.compile()
        return compilation.library.status_of(_RUN, compilation.handle, *arguments)


class CompiledModel:
    """A `.tflite` file, compiled for the CPU. One thread may run it at a time, and any may close it at any time."""

    def __init__(
        self,
        path: Path | PinnedFile,
        threads: int,
        weight_cache: int | Path | None = None,
        sizes: Mapping[int, int] | None = None,
        selection: Selection = EVERYTHING,
    ) -> None:
        """`weight_cache` is an open, empty file for XNNPACK to fill with packed weights, or the path of a full one.

        With none, the packed weights stay in memory. Either way all signatures share one copy.
        `sizes` replaces placeholders in the graph's shapes, which LiteRT calls magic numbers.
        """
        file = path if isinstance(path, PinnedFile) else PinnedFile(path)
        packed = None
        if isinstance(weight_cache, Path):
            packed = weight_cache
            weight_cache = None
        graph = _Graph(file, threads, packed, sizes or {}, selection)
        self.selection = selection
        self.signatures: Signatures = file.unchanged(lambda: graph.compile(weight_cache).signatures())
        self._open = [graph]  # closing only drops this reference, and a run holds one of its own
        self._on_close = ExitStack()
        self._on_close.callback(self._open.clear)
        self.close = weakref.finalize(self, self._on_close.close)
        self.close.atexit = False

    def on_close(self, release: Callable[[], object]) -> None:
        """For what is of no use without this model, such as its embedder or a drafter's tables."""
        self._on_close.callback(release)

    @property
    def closed(self) -> bool:
        return not self.close.alive

    @property
    def handle(self) -> c_void_p:
        """LiteRT's, for the functions of its API that have no wrapper here."""
        compilation = self._graph().compilation
        assert compilation
        return compilation.handle

    def bind(self, signature: str, tensors: Sequence[Tensors], results: Sequence[Tensors] = ()) -> "Call":
        """Prepares a run. Inputs take the shapes of their tensors; a change of shape costs the next run some time.

        An output with an input's name is written in place, unless it is among `results`.
        """
        if self.selection.direct:
            signature = DIRECT + signature
        return Call(self, signature, tensors, results)

    def run(self, arguments: Sequence[object]) -> None:
        """With the arguments that a `Call` has checked."""
        graph = self._graph()
        status = graph.file.unchanged(graph.run, arguments)
        del graph  # a traceback would keep it from being closed
        if self.selection.step_table:
            self.selection.step_table.require_success()
        if status:
            raise api.failure(_RUN, status)

    def release_pages(self) -> None:
        """Takes what steps do not need of the graph's own file out of resident memory. It comes back if it is read."""
        self._graph().release_pages()

    def _graph(self) -> _Graph:
        try:
            return self._open[0]
        except IndexError:
            raise Error("the model is closed; load it again") from None


def _disagreement(name: str) -> Error:
    return Error(f"the graph and its manifest disagree about {name!r:.60}; export the model again")


class Call:
    """One signature with its buffers. Calling it runs the graph, with the GIL released."""

    def __init__(
        self, model: CompiledModel, signature: str, tensors: Sequence[Tensors], results: Sequence[Tensors] = ()
    ) -> None:
        self._model = model
        self._tensors = [*tensors, *results]  # they own the handles below
        if signature not in model.signatures:
            raise _disagreement(signature)
        index, inputs, outputs = model.signatures[signature]
        self._arguments: list[object] = [c_size_t(index)]
        for side, candidates in ((inputs, tensors), (outputs, self._tensors)):
            groups = {name: group for group in candidates for name in group.handles}
            for name, declared in side.items():
                if name not in groups or not _fits(groups[name].type, declared):  # LiteRT would go out of bounds
                    raise _disagreement(name)
            handles = [groups[name].handles[name] for name in side]
            self._arguments += [c_size_t(len(handles)), (c_void_p * len(handles))(*handles)]

    def __call__(self) -> None:
        self._model.run(self._arguments)
