"""Compiles a text bundle, and chooses its backend."""

from everlite._backends.backend import Backend
from everlite._backends.builtin import BuiltinBackend
from everlite._backends.fused import FusedBackend
from everlite._backends.requirements import require_memory
from everlite._backends.static_opening import open_static
from everlite._native import kernels, weight_cache
from everlite._native.litert import Selection
from everlite._state.eviction import Rule
from everlite._state.kv import bytes_of
from everlite._state.ring import Ring
from everlite.format.bundle import Bundle
from everlite.format.manifest import GRAPH, OPERATORS, Contents, Manifest


def kernels_for(manifest: Contents) -> str | None:
    """The instruction set of the kernels that would run this model here; None for built-in operators."""
    if isinstance(manifest, Manifest) and manifest.fused and set(manifest.fused.operators) <= OPERATORS:
        return kernels.chosen()
    return None


def open_backend(bundle: Bundle[Manifest], rule: Rule, threads: int) -> Backend:
    manifest = bundle.manifest
    if manifest.static:
        return open_static(bundle, manifest.static, rule, threads)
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
