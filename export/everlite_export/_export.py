"""`export`: settles the options and the destination. Quick, and offline, when the bundle is already there."""

import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from everlite import Error, Rotary
from everlite.common import files, home, names
from everlite.common.errors import file_errors
from everlite.format import destination
from everlite.format.bundle import PathLike, is_whole, open_bundle
from everlite_export._checkpoint.source import Source
from everlite_export._defaults import Defaults
from everlite_export._options import Options

if TYPE_CHECKING:
    from everlite_export._families import Family

_FORMATS = ("bundle", "litertlm")
_UNWRITTEN_SUFFIXES = (".gguf", ".task", ".tflite")


def export(
    source: PathLike,
    output: PathLike | None = None,
    weights: str = "int8",
    cache: str | None = None,
    calibrate: bool | PathLike | None = None,
    lora: PathLike | None = None,
    drafter: PathLike | None = None,
    *,
    drafter_without: Sequence[str] = (),
    format: str = "bundle",
    context: int | None = None,
    revision: str | None = None,
    device: str = "cpu",
    chat_template: PathLike | None = None,
    system: str | None = None,
    sampling: Mapping[str, float] | None = None,
) -> Path:
    """Turns a checkpoint, given as a hub id, a hub URL or a folder, into a bundle, and returns the bundle's folder.

    output: with none, the bundle goes into EVERLITE_HOME, and one that is already there is used as it is. One that
        ends in .litertlm sets the format.
    weights: "float32", "int8" or "int4".
    cache: "float32" or "int8". Left out, it is int8 unless the weights are float32.
    calibrate: True for text that the model writes, or a text file, or False. Left out, it is True for int4 alone.
    lora: a PEFT adapter to merge in, as a hub id or a folder.
    drafter: a DFlash drafter for this model, likewise.
    drafter_without: any of "norms", "gate" and "windows": parts of the drafter to switch off, for diagnosis.
    format: "litertlm" writes one file for LiteRT-LM instead, with a float32 cache of `context` tokens.
    revision: a branch, tag or commit of a hub id. Left out, it is the main branch.
    device: "gpu" adds the GPU's graphs to a text model's bundle, which still runs on a CPU.
    chat_template: a Jinja file, or the template itself, in place of the checkpoint's.
    system: the system prompt of every chat that brings none.
    sampling: defaults for any of temperature, top_k, top_p, min_p and repetition_penalty.
    """
    options = Options.checked(weights, cache, calibrate, lora, drafter, drafter_without, device)
    options = dataclasses.replace(options, defaults=Defaults.checked(chat_template, system, sampling))
    checkpoint = Source.find(_in_full(source), revision)
    if not checkpoint.on_hub:  # its name in the home must follow its model's files too
        checkpoint, options = _with_base(checkpoint, options)
    if format not in _FORMATS:
        raise Error(f"format cannot be {format!r:.40}; supported: {', '.join(_FORMATS)}")
    if format == "litertlm" or _names_litertlm(output):
        if drafter is not None or cache not in (None, "float32"):
            raise Error("the litertlm format takes no drafter, and its cache is float32")
        with home.reading_downloads():
            return _export_litertlm(*_with_base(checkpoint, options), output, context)
    if context is not None:
        raise Error("a bundle's context is chosen when it is loaded; only the litertlm format takes one")
    with file_errors(f"read {source}"):
        folder = checkpoint.in_home(options.variant(checkpoint.revision)) if output is None else _absolute(output)
        twin = checkpoint.in_home(dataclasses.replace(options, device="gpu").variant(checkpoint.revision))
    for installed in (folder, twin):  # an export for the GPU serves the CPU too
        if output is None and is_whole(installed):
            return installed

    from everlite_export._pipeline import write_bundle  # slow to import

    with (
        file_errors(f"write {folder}"),
        home.reading_downloads(),
        destination.publishing(folder, ours=output is None) as new,
    ):
        write_bundle(*_with_base(checkpoint, options), new)
    open_bundle(folder).note_checked()
    return folder


def _names_litertlm(output: PathLike | None) -> bool:
    """A folder that exists is a bundle's, whatever it is called."""
    if output is None:
        return False
    path = _absolute(output)
    suffix = path.suffix.lower()
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises on a name that is too long)
        return False
    if suffix in _UNWRITTEN_SUFFIXES:
        raise Error(f"everlite writes no {suffix} file alone; name a folder, for a bundle, or a .litertlm file")
    return suffix == ".litertlm"


def _in_full(source: PathLike) -> PathLike:
    """The hub id, where `source` is another spelling of an installed model's."""
    if not isinstance(source, str) or os.path.exists(source):  # noqa: PTH110 (pathlib's raises on a long name)
        return source
    return names.installed_hub_id(source) or source


def _with_base(source: Source, options: Options) -> tuple[Source, Options]:
    """As in transformers, an adapter given as the checkpoint stands for its model with that adapter."""
    source.refuse_gguf()
    base = None if options.lora else source.adapter_base()
    if base is None:
        return source, options
    return base, dataclasses.replace(options, lora=source)


def _absolute(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (pathlib's raises on an unknown user)


def _export_litertlm(source: Source, options: Options, output: PathLike | None, context: int | None) -> Path:
    from everlite_export._pipeline import write_litertlm

    file = _absolute("." if output is None else output)
    with file_errors(f"write {file}"):
        file = file / f"{source.name.split('/')[-1]}.litertlm" if file.is_dir() else file
        if file.suffix != ".litertlm":
            raise Error(f"{file} must be a folder that exists, or end in .litertlm, as LiteRT-LM expects")
        with files.replacing(file) as new:
            write_litertlm(source, options, context, new)
    return file


def rotary_settings(source: PathLike, *, revision: str | None = None) -> list[Rotary | None]:
    """Each layer's rotation in a checkpoint, for `everlite.load` and `everlite.kv_utils`. No weights are fetched."""
    from everlite_export._pipeline import read_rotary

    return read_rotary(Source.find(source, revision))


def register_family(model_type: str, build: "Family") -> None:
    """Lets this process export checkpoints whose config.json has that `model_type`.

    build: takes an `nn.Builder` and an `nn.Config`, and returns what the builder's `finish` does. It replaces any
    family of that name, so a script keeps working when a later release has the family too.
    """
    from everlite_export._families import FAMILIES
    from everlite_export._speech_pipeline import SPEECH_TYPES

    if not isinstance(model_type, str) or not model_type:
        raise Error(f"model_type must be the name that config.json gives, not {model_type!r:.40}")
    if model_type in SPEECH_TYPES:
        raise Error(f"{model_type} is a speech model, and only text families can be registered")
    if not callable(build):
        raise Error(f"build must be a function of an nn.Builder and an nn.Config, not {type(build).__name__}")
    try:
        inspect.signature(build).bind(None, None)
    except TypeError:
        raise Error("build must take two arguments: an nn.Builder and an nn.Config") from None
    except ValueError:  # a compiled function may have no signature to check
        pass
    FAMILIES[model_type] = build
