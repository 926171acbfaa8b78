"""Compiles a text bundle, and chooses its backend."""

import warnings

from everlite._backends.backend import Backend
from everlite._backends.builtin import BuiltinBackend
from everlite._backends.fused import FusedBackend
from everlite._backends.static import Embedder, StaticBackend, port_tensor
from everlite._native import kernels, weight_cache
from everlite._native.litert import CompiledModel, Selection
from everlite._state.eviction import Rule
from everlite._state.kv import bytes_of
from everlite._state.ring import Ring
from everlite.common import machine
from everlite.common.errors import Error
from everlite.common.pinned import FileChangedError
from everlite.foreign import importing, placeholders
from everlite.format.bundle import Bundle
from everlite.format.manifest import EMBEDDER, GRAPH, OPERATORS, Contents, Manifest
from everlite.format.static import StaticGraph

_OWN_BYTES = 100_000_000  # Python, LiteRT and the tokenizer


def require_memory(manifest: Contents, cache_bytes: int) -> None:
    """The weights are mapped and could be paged, but each step reads all of them."""
    weights = manifest.files[GRAPH].size
    needed = weights + cache_bytes + _OWN_BYTES
    total = machine.total_memory()
    if total and needed > total:
        shorter = "a lower context, " * (weights + _OWN_BYTES < total)
        raise Error(
            f"{manifest.source} needs {needed / 1e6:,.0f} MB ({weights / 1e6:,.0f} for its weights and"
            f" {cache_bytes / 1e6:,.0f} for a full cache), and this device has {total / 1e6:,.0f} MB;"
            f" use {shorter}a smaller model, or int4 weights"
        )


def kernels_for(manifest: Contents) -> str | None:
    """The instruction set of the kernels that would run this model here; None for built-in operators."""
    if isinstance(manifest, Manifest) and manifest.fused and set(manifest.fused.operators) <= OPERATORS:
        return kernels.chosen()
    return None


def open_backend(bundle: Bundle[Manifest], rule: Rule, threads: int) -> Backend:
    manifest = bundle.manifest
    if manifest.static:
        return _open_static(bundle, manifest.static, rule, threads)
    slots = [Ring.fitting(rule.context, rule.keep, spec.window).capacity(rule.context) for spec in manifest.states]
    require_memory(manifest, bytes_of(manifest.states, slots))
    bundle.check()
    graph = bundle.folder / GRAPH
    instruction_set = kernels_for(manifest)
    if instruction_set and manifest.fused:
        selection = Selection([*manifest.fused.signatures, "head"], kernels.StepTable(manifest.states, instruction_set))
        model = weight_cache.compile_cached(graph, bundle.packed_folder, threads, selection=selection)
        return FusedBackend(model, manifest, rule.context)
    selection = Selection()
    if manifest.fused:
        selection = Selection([*manifest.signatures, "head", *["draft"] * bool(manifest.drafter)])
    model = weight_cache.compile_cached(graph, bundle.packed_folder, threads, selection=selection)
    return BuiltinBackend(model, manifest, rule.context)


def _open_static(bundle: Bundle[Manifest], graph: StaticGraph, rule: Rule, threads: int) -> StaticBackend:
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
