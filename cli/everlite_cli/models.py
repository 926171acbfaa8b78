"""The flags and steps that every command which loads a model shares."""

import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from absl import flags

import everlite
import everlite_export
from everlite.common import home, names

FITTING_CONTEXT = "the most that the model's limit and the memory budget allow, up to 8192"
FIXED_CONTEXT = "2048, or the model's limit if that is lower"

_DRAFTS = ("auto", "off", "ngram", "dflash")
_USES = {
    "text": "a text model; use `everlite run`",
    "speech": "a speech model; use `everlite transcribe`",
    "embedding": "an embedding model; use `everlite embed`",
}


def define_loading(values: flags.FlagValues, default_context: str = FITTING_CONTEXT) -> None:
    """`default_context` is for the help alone."""
    context = f"Most tokens in the KV cache; 0 is the model's limit. Default: {default_context}."
    flags.DEFINE_integer("context", None, context, short_name="c", flag_values=values)
    flags.DEFINE_integer("keep", 4, "Attention sinks: first tokens that are never dropped.", flag_values=values)
    drop = (
        "Tokens dropped each time the context is full. Default: a sixteenth of the context; for another exporter's file"
        " whose rotary settings are unknown, half of what follows --keep."
    )
    flags.DEFINE_integer("drop", None, drop, flag_values=values)
    flags.DEFINE_string("on_full", "evict", "What a full context does: evict, or error.", flag_values=values)
    source = "For a .litertlm, .task or .tflite file: the checkpoint that it came from. Evictions are then quick."
    flags.DEFINE_string("checkpoint", None, source, flag_values=values)
    tokenizer = "For a .tflite file: a tokenizer.json, a SentencePiece model or their folder. Default: beside the file."
    flags.DEFINE_string("tokenizer", None, tokenizer, flag_values=values)
    define_threads(values)
    define_revision(values)
    define_device(values)


def define_device(values: flags.FlagValues) -> None:
    text = "Where a text model runs: cpu, gpu, or auto for a real GPU if it works and otherwise the CPU."
    flags.DEFINE_enum("device", "cpu", ["cpu", "gpu", "auto"], text, flag_values=values)


def define_revision(values: flags.FlagValues) -> None:
    flags.DEFINE_string("revision", None, "For a hub id: a branch, tag or commit. Default: main.", flag_values=values)


def define_lookahead(values: flags.FlagValues) -> None:
    text = "For speech: frames of 80 ms that a chunk has after its first. More is slower to answer and more accurate."
    flags.DEFINE_integer("lookahead", None, f"{text} Default: the checkpoint's.", flag_values=values)


def define_threads(values: flags.FlagValues) -> None:
    threads = "Threads. Default: one for each big core that is available, up to 8."
    flags.DEFINE_integer("threads", None, threads, short_name="t", flag_values=values)


def define_draft(values: flags.FlagValues) -> None:
    text = "Drafts for speculative decoding: auto, off, ngram, dflash, or a smaller MODEL with the same tokenizer."
    flags.DEFINE_string("draft", "auto", text, flag_values=values)


def draft(values: flags.FlagValues, stack: ExitStack) -> str | everlite.Model:
    """A draft model lives as long as `stack`."""
    if values.draft in _DRAFTS:
        return str(values.draft)
    if "/" not in values.draft and not Path(values.draft).exists() and not names.installed_variants(values.draft):
        raise everlite.Error(f"--draft must be {', '.join(_DRAFTS)} or a model, not {values.draft!r:.40}")
    bundle = of_kind("text", values.draft)
    context = values.context
    if context is not None:
        limit = everlite.describe_bundle(bundle).max_context
        context = min(context or limit, limit)
    return stack.enter_context(everlite.load(bundle, context, threads=values.threads))


def resolve(model: str, tokenizer: str | None = None, revision: str | None = None, device: str = "cpu") -> Path:
    """A bundle, exporting it first if `model` is a hub id or a checkpoint folder, perhaps with `:weights` after it."""
    if revision is not None and os.path.exists(model):  # noqa: PTH110 (pathlib's raises on a name that is too long)
        raise everlite.Error(f"--revision is for a hub id, and {model} is on this machine")
    if os.path.isfile(model):  # noqa: PTH113
        return everlite.import_model(model, tokenizer)
    for_gpu = device == "gpu" or (device == "auto" and bool(everlite.find_gpu()))
    bundle = everlite.find_bundle(model) if revision is None else None
    if bundle and not (for_gpu and _can_gain_gpu_graphs(bundle, model)):
        return bundle
    source, weights = split_weights(model)
    if bundle:  # a short name may stand for any type of weights
        weights = bundle.name
    return everlite_export.export(source, weights=weights, revision=revision, device="gpu" if for_gpu else "cpu")


def _can_gain_gpu_graphs(bundle: Path, model: str) -> bool:
    """Whether it lacks them, and was named as a plain export of a hub id, which can be exported again."""
    info = everlite.describe_bundle(bundle)
    is_plain = bundle.name in names.WEIGHTS and not os.path.exists(model)  # noqa: PTH110
    return info.kind == "text" and not info.gpu and is_plain and "/" in info.source


def split_weights(model: str, default: str = "int8") -> tuple[str, str]:
    """A checkpoint, and the type after its colon."""
    source, colon, weights = model.rpartition(":")
    if not colon or os.path.exists(model):  # noqa: PTH110
        return model, default
    if weights in names.WEIGHTS or (weights.isalnum() and os.path.isdir(source)):  # noqa: PTH112
        return source, weights
    return model, default  # perhaps an ollama tag, which the export explains


def of_kind(
    kind: str, model: str, tokenizer: str | None = None, revision: str | None = None, device: str = "cpu"
) -> Path:
    bundle = resolve(model, tokenizer, revision, device)
    found = everlite.describe_bundle(bundle).kind
    if found != kind:
        raise everlite.Error(f"{model} is {_USES[found]}")
    return bundle


def load(model: str, values: flags.FlagValues, **changes: Any) -> everlite.Model:
    settings = {name: values[name].value for name in ("context", "keep", "drop", "on_full", "threads", "device")}
    settings |= changes
    revision = settings.pop("revision", values.revision)
    if values.checkpoint and os.path.isfile(model):  # noqa: PTH113
        settings["rotary"] = everlite_export.rotary_settings(values.checkpoint)
    bundle = of_kind("text", model, values.tokenizer, revision, settings["device"])
    if settings["context"] == 0:
        settings["context"] = everlite.describe_bundle(bundle).max_context
    loaded: everlite.Model = everlite.load(bundle, **settings)
    _mention_faster_export(loaded.path)
    return loaded


def load_embedding(bundle: Path, **settings: Any) -> everlite.EmbeddingModel:
    model: object = everlite.load(bundle, **settings)
    assert isinstance(model, everlite.EmbeddingModel)
    return model


def _mention_faster_export(folder: Path) -> None:
    """Once for each installed model that has no fused signatures. Saved sessions name its hash, so it stays."""
    name = next((name for name, installed in home.model_folders().items() if installed == folder), None)
    info = everlite.describe_bundle(folder)
    if not name or info.fused or "importer" in info.options:
        return
    notes = home.home() / "mentioned"
    with suppress(OSError):  # it has been said, or there is nowhere to note that
        notes.mkdir(exist_ok=True)
        (notes / "+".join(folder.parts[-3:])).touch(exist_ok=False)
        remedy = f"`everlite rm {name}` and a new export give a faster one, which must read saved sessions again"
        print(f"{name} was exported without fused kernels; {remedy}.", file=sys.stderr)
