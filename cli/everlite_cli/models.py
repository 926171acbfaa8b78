"""The flags and steps that every command which loads a model shares."""

from pathlib import Path
from typing import Any

from absl import flags

import everlite
import everlite_export


def define_loading(values: flags.FlagValues) -> None:
    context = "Most tokens held at once. Default: 2048, or the model's limit if that is lower."
    flags.DEFINE_integer("context", None, context, short_name="c", flag_values=values)
    flags.DEFINE_integer("keep", 4, "First tokens that are never dropped.", flag_values=values)
    drop = "Tokens dropped each time the context is full. Default: a sixteenth of the context."
    flags.DEFINE_integer("drop", None, drop, flag_values=values)
    flags.DEFINE_string("on_full", "evict", "What a full context does: evict, or error.", flag_values=values)
    threads = "Threads. Default: one for each core, up to 8."
    flags.DEFINE_integer("threads", None, threads, short_name="t", flag_values=values)


def resolve(model: str) -> Path:
    """A bundle, exporting it first if `model` is a hub id or a checkpoint folder, perhaps with `:weights` after it."""
    source, colon, weights = model.rpartition(":")
    if colon and weights.isalnum() and not Path(model).exists():
        return everlite.find_bundle(model) or everlite_export.export(source, weights=weights)
    return everlite.find_bundle(model) or everlite_export.export(model)


def load(model: str, values: flags.FlagValues, **changes: Any) -> everlite.Model:
    settings = {name: values[name].value for name in ("context", "keep", "drop", "on_full", "threads")}
    return everlite.load(resolve(model), **settings | changes)
