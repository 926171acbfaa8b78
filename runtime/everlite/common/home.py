"""The folder where exported models and their packed weights live."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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


def staging_places() -> list[Path]:
    """The folders in which a process that is killed may leave scratch folders."""
    patterns = ("models/*/*", "packed/*", "packages", "sessions", "downloads")
    return [folder for pattern in patterns for folder in home().glob(pattern)]


def orphaned_packed() -> list[Path]:
    """The packed folders of bundles that are gone or have been replaced."""
    found = []
    for folder in home().glob("packed/*"):
        with suppress(OSError):
            notes = [note.read_bytes().split(b"\0")[0] for note in folder.glob("*.checked")]
            if notes and not any(_mentions(Path(os.fsdecode(note), "manifest.json"), folder.name) for note in notes):
                found.append(folder)
    return found


def remove_packed(folder: Path) -> None:
    for cache in folder.glob("*.xnnpack"):
        cache.unlink()  # Windows refuses one that is in use, and the notes then stay for another try
    shutil.rmtree(folder)


def prune_packed() -> None:
    """Removes the weight caches of bundles that are gone or have been replaced, and what killed processes left."""
    for folder in staging_places():
        with suppress(OSError):
            files.remove_abandoned(folder)
    for folder in orphaned_packed():
        with suppress(OSError):
            remove_packed(folder)


def _mentions(manifest: Path, graph_hash: str) -> bool:
    return manifest.is_file() and graph_hash.encode() in manifest.read_bytes()


def note_download(repo: str, commit: str) -> None:
    """The hub's cache is shared with other programs. These notes say which of its snapshots an export has read."""
    if _NAME.fullmatch(f"{repo}:{commit}"):
        note = home() / "downloads" / repo / commit
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def noted_downloads() -> dict[tuple[str, str], Path]:
    """The note of each repository and commit."""
    notes = home().glob("downloads/[!.]*/*/*")
    return {(f"{note.parts[-3]}/{note.parts[-2]}", note.name): note for note in notes}


@contextmanager
def reading_downloads() -> Iterator[None]:
    """Holds a scratch folder, which tells `everlite prune` to leave the hub's cache alone meanwhile."""
    folder = home() / "downloads"
    created = [path for path in (folder, *folder.parents) if not os.path.exists(path)]  # noqa: PTH110 (pathlib's raises)
    try:
        with ExitStack() as stack:
            with suppress(OSError):  # an export to another folder needs no home
                stack.enter_context(files.staging(folder))
            yield
    finally:
        for path in created:
            with suppress(OSError):  # only if it is still empty
                path.rmdir()


def are_downloads_being_read() -> bool:
    return not all(map(files.is_abandoned, files.staged(home() / "downloads")))
