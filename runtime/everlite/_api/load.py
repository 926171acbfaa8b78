"""Opens a model of any kind."""

from typing import overload

from everlite import _checks
from everlite._api.model import Model
from everlite._engine.eviction import Rule
from everlite._errors import Error
from everlite._native import machine
from everlite._speech.model import SpeechModel
from everlite._store.bundle import Bundle, PathLike, open_bundle
from everlite._store.manifest import SpeechManifest

_MAX_THREADS, _MAX_SESSIONS = 256, 256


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
) -> Model | SpeechModel:
    """Loads a bundle, given its folder or its name in `list_bundles`.

    A session that holds `context` tokens makes room by dropping the `drop` oldest after the first `keep`. With
    `on_full="error"` it raises ContextFullError instead.

    Up to `max_sessions` answers are written at once, as far as their caches fit in `memory` bytes (by default an
    eighth of the machine's). Up to `queue` more wait, and any further raise QueueFullError.

    A speech model takes `threads`, and `lookahead`: the frames of 80 ms in a chunk, less one.
    """
    threads = machine.default_threads() if threads is None else _checks.integer("threads", threads, 1, _MAX_THREADS)
    bundle = open_bundle(path)
    folder, manifest = bundle.folder, bundle.manifest
    if isinstance(manifest, SpeechManifest):
        return SpeechModel(Bundle(folder, manifest), lookahead, threads)
    if lookahead is not None:
        raise Error(f"{manifest.source} is a text model, so it has no look-ahead and cannot transcribe")
    rule = Rule.checked(manifest.max_context, context, keep, drop, on_full)
    memory = (machine.total_memory() or 8 << 30) // 8 if memory is None else _checks.integer("memory", memory, 1)
    limits = _checks.integer("max_sessions", max_sessions, 1, _MAX_SESSIONS), _checks.integer("queue", queue, 1)
    bundle.check()
    return Model(Bundle(folder, manifest), rule, threads, memory, *limits)
