"""The folder where exported models and their packed weights live."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from everlite.common import files

DEFAULT_VARIANT = "int8"
_PART = r"\w[\w.+-]{0,127}"
_NAME = re.compile(rf"({_PART})/({_PART})(?::({_PART}))?", re.ASCII)


def home() -> Path:
    chosen = os.environ.get("EVERLITE_HOME")
    if chosen:
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library/Caches/everlite"
    cache = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(cache or Path.home() / ".cache") / "everlite"


def model_folder(name: str) -> Path | None:
    """Where `owner/model[:variant]` is or would be kept; None if that is not such a name."""
    match = _NAME.fullmatch(name)
    return match and home() / "models" / match[1] / match[2] / (match[3] or DEFAULT_VARIANT)


def model_folders() -> dict[str, Path]:
    folders = (path.parent for path in sorted(home().glob("models/*/*/[!.]*/manifest.json")))
    return {f"{folder.parts[-3]}/{folder.parts[-2]}:{folder.name}": folder for folder in folders}


def packed_folder(graph_hash: str) -> Path:
    """Holds what is derived from one graph: its weight caches, and a note of each bundle that was checked."""
    return home() / "packed" / graph_hash[:32]


def prune_packed() -> None:
    """Removes the weight caches of bundles that are gone or have been replaced, and what killed exports left."""
    for folder in home().glob("models/*/*"):
        with suppress(OSError):
            files.remove_abandoned(folder)
    for folder in home().glob("packed/*"):
        with suppress(OSError):
            files.remove_abandoned(folder)
            notes = [note.read_bytes().split(b"\0")[0] for note in folder.glob("*.checked")]
            if notes and not any(_mentions(Path(os.fsdecode(note), "manifest.json"), folder.name) for note in notes):
                for cache in folder.glob("*.xnnpack"):
                    cache.unlink()  # Windows refuses one that is in use, and the notes then stay for another try
                shutil.rmtree(folder)


def _mentions(manifest: Path, graph_hash: str) -> bool:
    return manifest.is_file() and graph_hash.encode() in manifest.read_bytes()
