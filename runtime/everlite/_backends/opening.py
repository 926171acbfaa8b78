"""Compiles a text bundle, and chooses its backend."""

from everlite._backends.backend import Backend
from everlite._backends.builtin import BuiltinBackend
from everlite._backends.fused import FusedBackend
from everlite._backends.requirements import require_memory
from everlite._backends.static_opening import open_static
from everlite._native import weight_cache
from everlite._native.selection import select
from everlite._state import recurrent
from everlite._state.eviction import Rule
from everlite._state.kv import bytes_of
from everlite._state.ring import Ring
from everlite.format.bundle import Bundle
from everlite.format.manifest import GRAPH, Manifest


def open_backend(bundle: Bundle[Manifest], rule: Rule, threads: int) -> Backend:
    manifest = bundle.manifest
    if manifest.static:
        return open_static(bundle, manifest.static, rule, threads)
    slots = [Ring.fitting(rule.context, rule.keep, spec.window).capacity(rule.context) for spec in manifest.states]
    cache_bytes = bytes_of(manifest.states, slots)
    if manifest.recurrence:
        cache_bytes += recurrent.bytes_of(manifest.recurrence)
    require_memory(manifest, cache_bytes)
    bundle.check()
    selection = select(manifest)
    model = weight_cache.compile_cached(bundle.folder / GRAPH, bundle.packed_folder, threads, selection=selection)
    if selection.kernels:
        return FusedBackend(model, manifest, rule.context)
    return BuiltinBackend(model, manifest, rule.context)
