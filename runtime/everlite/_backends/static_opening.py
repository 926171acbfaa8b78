"""Compiles a static graph, at the size that the context needs."""

import warnings

from everlite._backends.requirements import require_memory
from everlite._backends.static import StaticCpuBackend
from everlite._backends.static_inputs import Embedder, port_tensor
from everlite._backends.static_state import session_bytes
from everlite._native import weight_cache
from everlite._native.litert import CompiledModel
from everlite._native.selection import select
from everlite._state.eviction import Rule
from everlite.common.errors import Error
from everlite.common.pinned import FileChangedError
from everlite.foreign import importing, placeholders
from everlite.format.bundle import Bundle
from everlite.format.manifest import EMBEDDER, GRAPH, PER_LAYER_EMBEDDER, Manifest
from everlite.format.static import DELTA_UPDATE, StaticGraph


def open_static(bundle: Bundle[Manifest], graph: StaticGraph, rule: Rule, threads: int) -> StaticCpuBackend:
    """A placeholder for the cache's length gives way to the context."""
    if DELTA_UPDATE in (graph.operators or []) and not select(bundle.manifest).kernels:
        raise Error(
            f"{bundle.manifest.source} has the custom operator {DELTA_UPDATE}, which needs everlite's kernels,"
            " and they are off or not installed"
        )
    sizes = {}
    if bundle.manifest.model_type == importing.IMPORTED:
        sizes = placeholders.choose_sizes(graph, rule.context)
    if sizes:
        smaller = placeholders.resized(graph, sizes)
        model = _compile_resized(bundle, smaller, threads, sizes)
        if model:
            return StaticCpuBackend(model, smaller, open_embedders(bundle, smaller, threads))
        warnings.warn(
            f"LiteRT cannot resize {bundle.manifest.source}, so each token costs as much as at its full"
            f" {graph.length} slots; export it with a shorter cache",
            stacklevel=4,
        )
    require_memory(bundle.manifest, session_bytes(graph))
    bundle.check()
    model = _compile_whole(bundle, graph, threads)
    return StaticCpuBackend(model, graph, open_embedders(bundle, graph, threads))


def _compile(
    bundle: Bundle[Manifest], graph: StaticGraph, threads: int, sizes: dict[int, int], trial: bool
) -> CompiledModel:
    """`trial` runs one step. LiteRT finds an operator that it lacks, or a shape that is wrong, only then."""

    def run_one_step(model: CompiledModel) -> None:
        if trial:
            decode = graph.signatures["decode"]
            ports = [*decode.inputs.values(), *decode.outputs, *graph.keys, *graph.values, *(graph.recurrent or [])]
            model.bind("decode", [port_tensor(port) for port in ports])()

    selection = select(bundle.manifest)
    file = bundle.folder / GRAPH
    return weight_cache.compile_cached(file, bundle.packed_folder, threads, run_one_step, sizes, selection)


def _compile_whole(bundle: Bundle[Manifest], graph: StaticGraph, threads: int) -> CompiledModel:
    unknown = [name for name in graph.operators or [] if name != DELTA_UPDATE]
    try:
        return _compile(bundle, graph, threads, {}, trial=bool(unknown))
    except FileChangedError:
        raise
    except Error as error:
        if not unknown:
            raise
        names = ", ".join(unknown)
        raise Error(
            f"{bundle.manifest.source} has custom operators that LiteRT may lack: {names:.200}. {error}"
        ) from None


def _compile_resized(
    bundle: Bundle[Manifest], graph: StaticGraph, threads: int, sizes: dict[int, int]
) -> CompiledModel | None:
    """None if the resized graph does not run: its length was a prime by chance."""
    require_memory(bundle.manifest, session_bytes(graph))
    bundle.check()
    try:
        return _compile(bundle, graph, threads, sizes, trial=True)
    except FileChangedError:
        raise
    except Error:
        return None


def open_embedders(bundle: Bundle[Manifest], graph: StaticGraph, threads: int) -> dict[str, Embedder]:
    """By the role of the input that each fills. Their tables stay mapped, and are read a row at a time."""
    wanted = {
        "embeddings": (EMBEDDER, graph.embedder),
        "per_layer_embeddings": (PER_LAYER_EMBEDDER, graph.per_layer_embedder),
    }
    embedders = {}
    for role, (file, signatures) in wanted.items():
        if signatures:
            embedders[role] = Embedder(CompiledModel(bundle.open(file), threads), signatures)
    return embedders
