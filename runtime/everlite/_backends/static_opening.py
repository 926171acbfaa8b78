"""Compiles a static graph, at the size that the context needs."""

import warnings

from everlite._backends.requirements import require_memory
from everlite._backends.static import Embedder, StaticBackend, port_tensor
from everlite._native import weight_cache
from everlite._native.litert import CompiledModel
from everlite._state.eviction import Rule
from everlite.common.errors import Error
from everlite.common.pinned import FileChangedError
from everlite.foreign import importing, placeholders
from everlite.format.bundle import Bundle
from everlite.format.manifest import EMBEDDER, GRAPH, Manifest
from everlite.format.static import StaticGraph


def open_static(bundle: Bundle[Manifest], graph: StaticGraph, rule: Rule, threads: int) -> StaticBackend:
    """A placeholder for the cache's length gives way to the context."""
    sizes = {}
    if bundle.manifest.model_type == importing.IMPORTED:
        sizes = placeholders.choose_sizes(graph, rule.context)
    if sizes:
        smaller = placeholders.resized(graph, sizes)
        model = _compile_resized(bundle, smaller, threads, sizes)
        if model:
            return StaticBackend(model, smaller, _embedder(bundle, smaller, threads))
        warnings.warn(
            f"LiteRT cannot resize {bundle.manifest.source}, so each token costs as much as at its full"
            f" {graph.length} slots; export it with a shorter cache",
            stacklevel=4,
        )
    require_memory(bundle.manifest, graph.nbytes)
    bundle.check()
    model = weight_cache.compile_cached(bundle.folder / GRAPH, bundle.packed_folder, threads)
    return StaticBackend(model, graph, _embedder(bundle, graph, threads))


def _compile_resized(
    bundle: Bundle[Manifest], graph: StaticGraph, threads: int, sizes: dict[int, int]
) -> CompiledModel | None:
    """None if the resized graph does not run: its length was a prime by chance."""
    require_memory(bundle.manifest, graph.nbytes)
    bundle.check()

    def run_one_step(model: CompiledModel) -> None:
        decode = graph.signatures["decode"]
        ports = [*decode.inputs.values(), *decode.outputs, *graph.keys, *graph.values]
        model.bind("decode", [port_tensor(port) for port in ports])()

    try:
        return weight_cache.compile_cached(bundle.folder / GRAPH, bundle.packed_folder, threads, run_one_step, sizes)
    except FileChangedError:
        raise
    except Error:
        return None


def _embedder(bundle: Bundle[Manifest], graph: StaticGraph, threads: int) -> Embedder | None:
    if not graph.embedder:
        return None
    return Embedder(CompiledModel(bundle.open(EMBEDDER), threads), graph.embedder)
