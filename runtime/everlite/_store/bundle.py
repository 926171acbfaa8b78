"""Finds, checks, lists and removes bundles."""

import hashlib
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from everlite._errors import Error, file_errors
from everlite._store import files, home, manifest
from everlite._store.manifest import GRAPH, MANIFEST, TEMPLATE, Manifest

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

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


def open_bundle(model: PathLike) -> Bundle:
    if not (folder := find_bundle(model)):
        raise Error(f"{model} is not an exported model (no {MANIFEST}); see `everlite list` and `everlite export`")
    return Bundle(folder, manifest.read(folder))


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
    max_context: int
    stop_tokens: list[int]
    sampling: dict[str, float]  # the checkpoint's defaults
    chat: bool  # whether it has a chat template
    drafter: bool  # whether it has a DFlash drafter


def describe_bundle(model: PathLike) -> BundleInfo:
    """Reads a bundle's manifest, without loading the model."""
    bundle = open_bundle(model)
    m = bundle.manifest
    return BundleInfo(
        path=bundle.folder,
        format_version=m.format_version,
        kind=m.kind,
        source=m.source,
        revision=m.revision,
        model_type=m.model_type,
        options=dict(m.options),
        size=sum(file.size for file in m.files.values()),
        layers=len(m.cache.layers),
        vocabulary=m.vocabulary,
        max_context=m.max_context,
        stop_tokens=list(m.stop_tokens),
        sampling=dict(vars(m.sampling)),
        chat=TEMPLATE in m.files,
        drafter=bool(m.drafter),
    )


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
                shutil.move(folder, scratch)  # one rename, so no half of a bundle is ever seen
            with suppress(OSError):
                folder.parent.rmdir()
                folder.parent.parent.rmdir()
    home.prune_packed()
    return list(chosen)
