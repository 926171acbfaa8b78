"""Makes a bundle of another exporter's file, so that it is checked, cached and listed like any other."""

import dataclasses
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from everlite.common import advice, checks, home, records
from everlite.common.errors import Error, file_errors
from everlite.common.fingerprints import safe_name
from everlite.common.pinned import FileChangedError
from everlite.foreign import containers, signatures, text
from everlite.foreign.metadata import read_caches, read_declared
from everlite.format import destination, manifest
from everlite.format.bundle import PathLike, is_whole, open_bundle
from everlite.format.kinds import read_manifest
from everlite.format.layout import CacheLayout, Rotary
from everlite.format.manifest import PIECES, TEMPLATE, TOKENIZER

IMPORTED = "imported"  # the model_type
# In a manifest's options. An import that has none was made by a release that ignored metadata which it could not read.
_VERSION_KEY = "importer"
_VERSION = "2"


def _rotary(metadata: containers.Metadata) -> list[Rotary | None] | None:
    try:
        recorded = json.loads(metadata.system.get(containers.ROTARY_KEY, "null"))
        if recorded is None:
            return None
        return records.build(CacheLayout, recorded, "cache").by_layer
    except (ValueError, RecursionError):
        raise Error("its rotary settings are damaged") from None


def per_layer(rotary: object, layers: int) -> list[Rotary | None] | None:
    if rotary is None:
        return None
    if isinstance(rotary, Rotary):
        return [rotary] * layers
    if not isinstance(rotary, list | tuple) or not all(isinstance(item, Rotary | None) for item in rotary):
        raise Error("rotary must be an everlite.Rotary, or a list with one or None for each layer")
    return list(rotary)


def _text(
    file: Path, tokenizer: Path | None, folder: Path, metadata: containers.Metadata, vocabulary: int
) -> text.Text:
    """A tokenizer's own settings win over the container's, if they say where an answer ends."""
    settings = None
    if tokenizer or not any((folder / name).exists() for name in (TOKENIZER, PIECES)):
        settings = text.from_files(tokenizer or file.parent, folder, vocabulary)
    has_metadata = metadata.llm or metadata.parameters
    if settings and (settings.stop_tokens or not has_metadata):
        return settings
    return text.from_metadata(read_declared(metadata), folder, vocabulary)


def write_bundle(
    file: Path, tokenizer: Path | None, folder: Path, about: dict[str, str], rotary: list[Rotary | None] | None = None
) -> None:
    """`about` has the manifest's source and model_type, and its options. Errors speak of the file as "it"."""
    metadata = containers.unpack(file, folder)
    caches = read_caches(metadata)
    try:
        graph = signatures.inspect(folder, caches)
        settings = _text(file, tokenizer, folder, metadata, graph.logits.size)
        graph = dataclasses.replace(
            graph,
            rotary=rotary or _rotary(metadata),
            start_token=settings.start_token,
            stop_strings=settings.stop_strings,
            pad_token=settings.pad_token,
        )
        manifest.Manifest(
            source=about["source"],
            revision=None,
            model_type=about["model_type"],
            options={"weights": about.get("weights", IMPORTED), _VERSION_KEY: _VERSION},
            files=manifest.listed(folder),
            vocabulary=graph.logits.size,
            max_context=graph.length,
            stop_tokens=settings.stop_tokens,
            special_tokens=settings.special_tokens,
            sampling=settings.sampling,
            suppress_tokens=settings.suppress_tokens or None,
            static=graph,
            **graph.format_1_fields(),
        ).write(folder)
    except ValueError as error:
        raise Error(f"its shapes are out of range ({error})") from None


def warn_of_lost_metadata(contents: manifest.Manifest) -> None:
    """The bundle does not say where its file was, so it cannot be imported again from here."""
    if contents.model_type != IMPORTED or _VERSION_KEY in contents.options:
        return
    suffix = Path(contents.source).suffix.lower()
    if suffix == ".task" or (suffix != ".tflite" and TEMPLATE not in contents.files):
        warnings.warn(
            f"{contents.source} was imported by an older everlite, which may have lost its chat template and stop"
            " tokens; run the file itself, which imports it again",
            stacklevel=3,
        )


@contextmanager
def _errors_of(file: PathLike) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"cannot run {file}: {error}") from None


def import_model(file: PathLike, tokenizer: PathLike | None = None) -> Path:
    """Unpacks a `.litertlm`, `.task` or `.tflite` text model into EVERLITE_HOME, once, and returns the bundle's folder.

    tokenizer: a `tokenizer.json`, a SentencePiece model, or a folder with one. A `.tflite` looks in its own folder.
    """
    path = checks.path("file", file)
    place = None
    if tokenizer is not None:
        place = checks.path("tokenizer", tokenizer)
    with file_errors(f"import {file}"):
        advice.refuse_gguf_file(path)
        with _errors_of(file):
            containers.reader_of(path)  # what is plainly wrong is refused before all of it is hashed
        inputs = [path]
        if place:
            inputs.append(place)
        elif path.suffix == ".tflite":
            inputs += filter(Path.exists, [path.with_name(TOKENIZER), path.with_name(PIECES)])
        name = safe_name(path.name, inputs)
        folder = home.model_folder(f"local/{name}:imported")
        assert folder
        if not is_whole(folder) or _VERSION_KEY not in read_manifest(folder).options:
            with destination.publishing(folder, ours=True) as new:
                with _errors_of(file):
                    write_bundle(path, place, new, {"source": path.name, "model_type": IMPORTED})
                if safe_name(path.name, inputs) != name:  # or it would pass for the old file for good
                    raise FileChangedError(path)
            open_bundle(folder).note_checked()
    return folder
