"""Chooses a context for a model on this machine."""

from everlite._api.device import checked_device
from everlite._state.eviction import DEFAULT_CONTEXT
from everlite._state.kv import bytes_of
from everlite._state.ring import Ring
from everlite.common import checks, machine
from everlite.format.bundle import PathLike, open_bundle
from everlite.format.manifest import Manifest

_CONTEXTS = (8192, 6144, 4096, 3072, 2048, 1024, 512)
_COPIES = 2  # a full chat holds its KV cache, and a snapshot from the start of its last answer
_OWN_BYTES = 200_000_000  # Python, LiteRT, the tokenizer and a step's buffers


def fitting_context(bundle: PathLike, memory: int | None = None, device: str = "cpu") -> int:
    """The longest context, up to 8,192, that the model allows and whose KV cache fits in `memory` bytes.

    It is never one that would slow a short chat or change its result. So it stays at 2,048 for graphs of fixed shapes,
    as on the GPU, and below the length at which a model changes its rotary frequencies.
    """
    manifest = open_bundle(bundle).manifest
    device = checked_device(device)
    if not isinstance(manifest, Manifest):
        return int(manifest.summary().get("max_context", 0))
    budget = machine.default_budget() if memory is None else checks.integer("memory", memory, 1)
    total = machine.total_memory()
    if total:
        budget = min(budget, total - manifest.resident_bytes - _OWN_BYTES)
    limit = min(
        manifest.max_context, *(rotary.long_after or _CONTEXTS[0] for rotary in manifest.cache.rotaries), _CONTEXTS[0]
    )
    if manifest.static or (manifest.gpu and device != "cpu"):
        return min(limit, DEFAULT_CONTEXT)
    for context in _CONTEXTS:
        context = min(context, limit)
        slots = [Ring.fitting(context, 0, spec.window).slots for spec in manifest.states]
        if _COPIES * bytes_of(manifest.states, slots) <= budget:
            break
    return context
