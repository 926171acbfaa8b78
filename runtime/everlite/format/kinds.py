"""Reads a manifest of any kind."""

from pathlib import Path

from everlite.common import records
from everlite.common.errors import Error, NewerFormatError
from everlite.common.records import require
from everlite.format.embedding import EmbeddingManifest
from everlite.format.manifest import FORMAT_VERSION, MANIFEST, Contents, Manifest, SpeechManifest
from everlite.format.seq2seq import Seq2SeqManifest

KINDS: dict[str, type[Contents]] = {
    "text": Manifest,
    "speech": SpeechManifest,
    "seq2seq": Seq2SeqManifest,
    "embedding": EmbeddingManifest,
}


def read_manifest(folder: Path) -> Contents:
    path = folder / MANIFEST
    data = records.read_json(path)
    version = data.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{folder} has format {version}, and this everlite reads up to {FORMAT_VERSION}; upgrade everlite"
        )
    try:
        require(version in range(1, FORMAT_VERSION + 1), "it has no known format_version")
        return records.build(KINDS.get(str(data.get("kind")), Manifest), data, "manifest")
    except ValueError as error:
        raise Error(f"{path} is damaged ({error}); export the model again") from None
