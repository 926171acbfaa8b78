"""Opens a model of any kind."""

import dataclasses
import os
from collections.abc import Sequence
from typing import overload

from everlite._api.device import checked_device, open_on
from everlite._api.engine import Engine, Limits
from everlite._api.model import Model
from everlite._backends.requirements import require_memory
from everlite._embedding.model import EmbeddingModel
from everlite._speech.model import SpeechModel
from everlite._state.eviction import Rule
from everlite.common import checks, machine
from everlite.common.errors import Error
from everlite.foreign import importing
from everlite.format.bundle import Bundle, PathLike, open_bundle
from everlite.format.embedding import EmbeddingManifest
from everlite.format.layout import Rotary
from everlite.format.manifest import Manifest, SpeechManifest
from everlite.format.seq2seq import Seq2SeqManifest

_MAX_THREADS = 256
_MAX_SESSIONS = 256


@overload
def load(path: PathLike, *, lookahead: int | None, threads: int | None = ..., device: str = ...) -> SpeechModel: ...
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
    device: str = ...,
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
    device: str = "cpu",
) -> Model | SpeechModel | EmbeddingModel:
    """Loads a bundle, given its folder or its name in `list_bundles`, or another exporter's file.

    A session that holds `context` tokens makes room by dropping the `drop` oldest after the first `keep`. With
    `on_full="error"` it raises ContextFullError instead.

    Up to `max_sessions` answers are written at once, as far as their caches fit in `memory` bytes (by default an
    eighth of the machine's). Up to `queue` more wait, and any further raise QueueFullError.

    `device` is "cpu", "gpu" or "auto". A bundle needs the GPU's graphs for the GPU. "auto" uses a real GPU if the model
    runs on it, and otherwise the CPU.

    A speech model takes `threads`, and `lookahead`: the frames of 80 ms in a chunk, less one.

    An embedding model takes `threads`, `max_sessions` and `queue`, and `context` to cut texts shorter than it must.

    A `.litertlm`, `.task` or `.tflite` file may take a `tokenizer`, as for `import_model`, and its `rotary` settings.
    Without those settings, each eviction reads the kept tokens again, and so drops half the context by default.
    """
    device = checked_device(device)
    if threads is None:
        threads = machine.default_threads()
    threads = checks.integer("threads", threads, 1, _MAX_THREADS)
    if isinstance(path, str | os.PathLike) and os.path.isfile(path):  # noqa: PTH113 (pathlib's can raise)
        path = importing.import_model(path, tokenizer)
    elif tokenizer is not None:
        raise Error("a bundle has its own tokenizer; only a .litertlm, .task or .tflite file takes one")
    found = open_bundle(path)
    manifest = found.manifest
    if isinstance(manifest, SpeechManifest | Seq2SeqManifest):
        if device == "gpu":
            raise Error(f"{manifest.source} is a speech model, and only text models run on the GPU")
        require_memory(manifest, 0)
        return SpeechModel(Bundle(found.folder, manifest), lookahead, threads)
    max_sessions = checks.integer("max_sessions", max_sessions, 1, _MAX_SESSIONS)
    queue = checks.integer("queue", queue, 1)
    if isinstance(manifest, EmbeddingManifest):
        for name, given in {"the GPU": device == "gpu" or None, "lookahead": lookahead, "rotary": rotary}.items():
            if given is not None:
                raise Error(f"{manifest.source} is an embedding model, and {name} is not for those")
        require_memory(manifest, 0)
        return EmbeddingModel(Bundle(found.folder, manifest), context, threads, max_sessions, queue)
    assert isinstance(manifest, Manifest)
    if lookahead is not None:
        raise Error(f"{manifest.source} is a text model, so it has no look-ahead and cannot transcribe")
    rule = Rule.checked(manifest.max_context, context, keep, drop, on_full, manifest.learnt_positions)
    manifest = _with_rotary(manifest, rotary)
    if manifest.static:
        importing.warn_of_lost_metadata(manifest)
        if drop is None and not manifest.static.rotary:
            rule = dataclasses.replace(rule, drop=max(1, (rule.context - rule.keep) // 2))
    if memory is None:
        memory = machine.default_budget()
    limits = Limits(
        threads=threads,
        memory=checks.integer("memory", memory, 1),
        max_sessions=max_sessions,
        queue=queue,
    )
    bundle = Bundle(found.folder, manifest)
    model = Model(Engine(bundle, open_on(device, bundle, rule, threads), rule, limits))
    machine.trim_heap()
    return model


def _with_rotary(manifest: Manifest, rotary: Rotary | Sequence[Rotary | None] | None) -> Manifest:
    static = manifest.static
    if rotary is None:
        return manifest
    if not static:
        raise Error(f"{manifest.source} has its own rotary settings; only another exporter's model takes them")
    static = dataclasses.replace(static, rotary=importing.per_layer(rotary, len(static.keys)) or static.rotary)
    return dataclasses.replace(manifest, static=static)
