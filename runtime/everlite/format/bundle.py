"""Finds, checks, lists and removes bundles."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from everlite.common import files, home
from everlite.common.errors import Error, NewerFormatError, file_errors
from everlite.format import manifest
from everlite.format.manifest import GRAPH, MANIFEST, TEMPLATE, Contents, Manifest, SpeechManifest

PathLike = str | os.PathLike[str]
M = TypeVar("M", bound=Contents)


@dataclass(frozen=True)
class Bundle(Generic[M]):
    folder: Path
    manifest: M

    @property
    def packed_folder(self) -> Path:
        return home.packed_folder(self.manifest.files[GRAPH].sha256)

    def _note(self) -> tuple[Path, bytes]:
        """Where a passed check is noted, and the note: it changes whenever one of the files does."""
        folder = os.fsencode(self.folder.resolve())
        stats = {name: (self.folder / name).stat() for name in [MANIFEST, *self.manifest.files]}
        stamps = [(name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]
        name = hashlib.sha256(folder).hexdigest()[:16]
        return self.packed_folder / f"{name}.checked", folder + b"\0" + repr(stamps).encode()

    def note_checked(self) -> None:
        with suppress(OSError):  # with no note, the next load hashes again
            path, note = self._note()
            with files.replacing(path) as temporary:
                temporary.write_bytes(note)
            home.prune_packed()

    def check(self) -> None:
        """Refuses a truncated or altered file before native code reads it."""
        with suppress(OSError):
            path, note = self._note()
            if path.read_bytes() == note:
                return
        for name, expected in self.manifest.files.items():
            path = self.folder / name
            with file_errors(f"read {path}"):
                if not path.is_file():
                    fault = "is missing"
                elif (size := path.stat().st_size) != expected.size:
                    fault = f"has {size:,} bytes and should have {expected.size:,}"
                elif files.sha256(path) != expected.sha256:
                    fault = "has been altered"
                else:
                    continue
            raise Error(f"{path} {fault}; copy or export the model again")
        self.note_checked()


def find_bundle(model: PathLike) -> Path | None:
    """The folder of a bundle, given as a path or as a name from `list_bundles`; None if there is none."""
    if not isinstance(model, str | os.PathLike):
        raise Error(f"a model is a path or a name, not {type(model).__name__}")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib's raises on an unknown user)
    folder = path if os.path.exists(path) else home.model_folder(os.fspath(model))  # noqa: PTH110
    return folder if folder and os.path.isfile(folder / MANIFEST) else None  # noqa: PTH113


def open_bundle(model: PathLike) -> Bundle[Manifest | SpeechManifest]:
    if not (folder := find_bundle(model)):
        raise Error(f"{model} is not an exported model (no {MANIFEST}); see `everlite list` and `everlite export`")
    return Bundle(folder, manifest.read(folder))


def is_whole(folder: Path) -> bool:
    """False if it is missing or damaged, and so may be written again."""
    try:
        open_bundle(folder).check()
    except NewerFormatError:
        raise
    except Error:
        return False
    return True


@dataclass(frozen=True)
class BundleInfo:
    path: Path
    format_version: int
    kind: str
    source: str
    revision: str | None
    model_type: str
    options: dict[str, str]  # of the export
    size: int  # bytes
    layers: int
    vocabulary: int
    # Of a text model:
    max_context: int = 0
    stop_tokens: list[int] = field(default_factory=list)
    sampling: dict[str, float] = field(default_factory=dict)  # the checkpoint's defaults
    chat: bool = False  # whether it has a chat template
    drafter: bool = False  # whether it has a DFlash drafter
    # Of a speech model:
    lookaheads: list[int] = field(default_factory=list)
    languages: list[str] = field(default_factory=list)


def describe_bundle(model: PathLike) -> BundleInfo:
    """Reads a bundle's manifest, without loading the model."""
    bundle = open_bundle(model)
    m = bundle.manifest
    own: dict[str, Any]
    if isinstance(m, SpeechManifest):
        own = {"layers": m.layers, "lookaheads": m.lookaheads, "languages": sorted(m.languages)}
    else:
        own = {"layers": len(m.cache.layers), "max_context": m.max_context, "stop_tokens": m.stop_tokens}
        own |= {"sampling": vars(m.sampling), "chat": TEMPLATE in m.files, "drafter": bool(m.drafter)}
    size = sum(file.size for file in m.files.values())
    about = m.format_version, m.kind, m.source, m.revision, m.model_type, m.options
    return BundleInfo(bundle.folder, *about, size, vocabulary=m.vocabulary, **own)


def list_bundles() -> list[str]:
    """The names of the models in EVERLITE_HOME, as `owner/model:variant`."""
    return list(home.model_folders())


def remove_bundle(name: str) -> list[str]:
    """Deletes a model from EVERLITE_HOME, with its weight cache; every variant if none is named. Returns what went."""
    chosen = {n: folder for n, folder in home.model_folders().items() if name in (n, n.partition(":")[0], str(folder))}
    if not chosen:
        raise Error(f"{name} is not in {home.home()}; `everlite list` shows what is")
    for folder in chosen.values():
        with file_errors(f"remove {folder}"):
            with files.staging(folder.parent) as scratch:
                files.rename(folder, scratch / folder.name)  # one rename, so no half of a bundle is ever seen
            with suppress(OSError):
                folder.parent.rmdir()
                folder.parent.parent.rmdir()
    home.prune_packed()
    return list(chosen)
