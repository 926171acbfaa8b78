"""Opens a model of any kind."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import overload

from everlite._api.model import Model
from everlite._engine.buffers import bytes_of
from everlite._engine.eviction import Rule
from everlite._engine.ring import Ring
from everlite._native import weight_cache
from everlite._native.litert import CompiledModel
from everlite._speech.model import SpeechModel
from everlite.common import checks, machine
from everlite.common.errors import Error
from everlite.foreign import importing, placeholders
from everlite.format.bundle import Bundle, PathLike, open_bundle
from everlite.format.layout import Rotary
from everlite.format.manifest import GRAPH, Contents, Manifest, SpeechManifest

_MAX_THREADS, _MAX_SESSIONS = 256, 256
_OWN_BYTES = 100_000_000  # Python, LiteRT and the tokenizer


def _require_memory(manifest: Contents, cache_bytes: int) -> None:
    """The weights are mapped and could be paged, but each step reads all of them."""
    weights, total = manifest.files[GRAPH].size, machine.total_memory()
    if total and (needed := weights + cache_bytes + _OWN_BYTES) > total:
        shorter = "a lower context, " * (weights + _OWN_BYTES < total)
        raise Error(
            f"{manifest.source} needs {needed / 1e6:,.0f} MB ({weights / 1e6:,.0f} for its weights and"
            f" {cache_bytes / 1e6:,.0f} for a full cache), and this device has {total / 1e6:,.0f} MB;"
            f" use {shorter}a smaller model, or int4 weights"
        )


def _compile(bundle: Bundle[Manifest], rule: Rule, threads: int) -> tuple[Bundle[Manifest], CompiledModel]:
    """Also returns the bundle as it was compiled: a placeholder for the cache's length gives way to the context."""
    manifest = bundle.manifest
    static = manifest.static
    sizes = {}
    if static and manifest.model_type == importing.IMPORTED:
        sizes = placeholders.choose_sizes(static, rule.context)
    if static and sizes:
        smaller = placeholders.resized(static, sizes)
        _require_memory(manifest, smaller.nbytes)
        bundle.check()
        resized = Bundle(bundle.folder, dataclasses.replace(manifest, static=smaller))
        compiled = placeholders.compile_resized(resized, threads, sizes)
        if compiled:
            return resized, compiled
        message = f"LiteRT cannot resize {manifest.source}, so each token costs as much as at its full {static.length}"
        warnings.warn(f"{message} slots; export it with a shorter cache", stacklevel=3)
    slots = [Ring.fitting(rule.context, rule.keep, bank.window).capacity(rule.context) for bank in manifest.banks]
    _require_memory(manifest, static.nbytes if static else bytes_of(manifest.banks, slots))
    bundle.check()
    return bundle, weight_cache.compile_cached(bundle.folder / GRAPH, bundle.packed_folder, threads)


@overload
def load(path: PathLike, *, lookahead: int | None, threads: int | None = ...) -> SpeechModel: ...
@overload
def load(
    path: PathLike,
    context: int | None = ...,
    keep: int = ...,
    drop: int | None = ...,
    on_full: str = ...,
    threads: int | None = ...,
    *,
    memory: int | None = ...,
    max_sessions: int = ...,
    queue: int = ...,
    tokenizer: PathLike | None = ...,
    rotary: Rotary | Sequence[Rotary | None] | None = ...,
) -> Model: ...
def load(
    path: PathLike,
    context: int | None = None,
    keep: int = 4,
    drop: int | None = None,
    on_full: str = "evict",
    threads: int | None = None,
    *,
    memory: int | None = None,
    max_sessions: int = 16,
    queue: int = 64,
    lookahead: int | None = None,
    tokenizer: PathLike | None = None,
    rotary: Rotary | Sequence[Rotary | None] | None = None,
) -> Model | SpeechModel:
    """Loads a bundle, given its folder or its name in `list_bundles`, or another exporter's file.

    A session that holds `context` tokens makes room by dropping the `drop` oldest after the first `keep`. With
    `on_full="error"` it raises ContextFullError instead.

    Up to `max_sessions` answers are written at once, as far as their caches fit in `memory` bytes (by default an
    eighth of the machine's). Up to `queue` more wait, and any further raise QueueFullError.

    A speech model takes `threads`, and `lookahead`: the frames of 80 ms in a chunk, less one.

    A `.litertlm`, `.task` or `.tflite` file may take a `tokenizer`, as for `import_model`, and its `rotary` settings.
    Without those settings, each eviction reads the kept tokens again, and so drops half the context by default.
    """
    threads = machine.default_threads() if threads is None else checks.integer("threads", threads, 1, _MAX_THREADS)
    is_file = isinstance(path, str | os.PathLike) and os.path.isfile(path)  # noqa: PTH113 (pathlib's can raise)
    if tokenizer is not None and not is_file:
        raise Error("a bundle has its own tokenizer; only a .litertlm, .task or .tflite file takes one")
    bundle = open_bundle(importing.import_model(path, tokenizer) if is_file else path)
    folder, manifest = bundle.folder, bundle.manifest
    if isinstance(manifest, SpeechManifest):
        _require_memory(manifest, 0)
        return SpeechModel(Bundle(folder, manifest), lookahead, threads)
    if lookahead is not None:
        raise Error(f"{manifest.source} is a text model, so it has no look-ahead and cannot transcribe")
    rule = Rule.checked(manifest.max_context, context, keep, drop, on_full)
    if static := manifest.static:
        importing.warn_of_lost_metadata(manifest)
        static = dataclasses.replace(static, rotary=importing.per_layer(rotary, len(static.keys)) or static.rotary)
        manifest = dataclasses.replace(manifest, static=static)
        if drop is None and not static.rotary:
            rule = dataclasses.replace(rule, drop=max(1, (rule.context - keep) // 2))
    elif rotary is not None:
        raise Error(f"{manifest.source} has its own rotary settings; only another exporter's model takes them")
    memory = (machine.total_memory() or 8 << 30) // 8 if memory is None else checks.integer("memory", memory, 1)
    limits = checks.integer("max_sessions", max_sessions, 1, _MAX_SESSIONS), checks.integer("queue", queue, 1)
    loaded, compiled = _compile(Bundle(folder, manifest), rule, threads)
    return Model(loaded, compiled, rule, threads, memory, *limits)
