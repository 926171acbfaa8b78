"""Finds, checks, lists and removes bundles."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from everlite.common import advice, files, home, names
from everlite.common.errors import Error, NewerFormatError, file_errors
from everlite.common.pinned import PinnedFile
from everlite.format.kinds import read_manifest
from everlite.format.manifest import GRAPH, MANIFEST, Contents

PathLike = str | os.PathLike[str]
M = TypeVar("M", bound=Contents)


@dataclass(frozen=True)
class Bundle(Generic[M]):
    folder: Path
    manifest: M

    @property
    def packed_folder(self) -> Path:
        return home.packed_folder(self.manifest.files[GRAPH].sha256)

    def open(self, name: str) -> PinnedFile:
        """The file that the manifest lists. Refuses a truncated, altered or replaced one before native code reads it.

        Read a bundle's files only through this: by the time a path is opened again, it may be another model's.
        """
        path = self.folder / name
        expected = self.manifest.files[name]
        with file_errors(f"read {path}"):
            if not path.is_file():
                raise self._fault(path, "is missing")
        file = PinnedFile(path)
        if file.stamp.size != expected.size:
            raise self._fault(path, f"has {file.stamp.size:,} bytes and should have {expected.size:,}")
        if self._entry(file) in self._noted():
            file.known_sha256 = expected.sha256
        if file.sha256() != expected.sha256:
            raise self._fault(path, "has been altered")
        return file

    def check(self) -> None:
        """Checks every file, and notes that they passed, so that none is hashed again until it changes."""
        entries = [self._entry(self.open(name)) for name in self.manifest.files]
        if entries != self._noted():
            self._write_note(entries)

    def note_checked(self) -> None:
        """For a bundle that this process has just written."""
        with suppress(Error):
            entries = [self._entry(PinnedFile(self.folder / name)) for name in self.manifest.files]
            if not self._is_replaced():
                self._write_note(entries)

    def _is_replaced(self) -> bool:
        return read_manifest(self.folder).files != self.manifest.files

    def _fault(self, path: Path, fault: str) -> Error:
        with suppress(Error):
            if self._is_replaced():
                return Error(f"{self.folder} was replaced by another model while it was in use; load it again")
        return Error(f"{path} {fault}; copy or export the model again")

    def _entry(self, file: PinnedFile) -> bytes:
        return f"{self.manifest.files[file.path.name].sha256} {tuple(file.stamp)}".encode()

    def _note_path(self) -> Path:
        """A note is the bundle's folder, then an entry for each file, with zero bytes between them."""
        name = hashlib.sha256(os.fsencode(self.folder.resolve())).hexdigest()[:16]
        return self.packed_folder / f"{name}.checked"

    def _noted(self) -> list[bytes]:
        try:
            return self._note_path().read_bytes().split(b"\0")[1:]
        except OSError:
            return []

    def _write_note(self, entries: list[bytes]) -> None:
        with suppress(OSError):  # with no note, the next load hashes again
            with files.replacing(self._note_path()) as temporary:
                temporary.write_bytes(b"\0".join([os.fsencode(self.folder.resolve()), *entries]))
            home.prune_packed()


def find_bundle(model: PathLike) -> Path | None:
    """The folder of a bundle; None if there is none. Raises Error if the name fits several.

    model: a path, or an installed model's name in any case: as in `list_bundles`, without its owner, or as a hub URL.
    """
    if not isinstance(model, str | os.PathLike):
        raise Error(f"a model is a path or a name, not {type(model).__name__}")
    name = os.fsdecode(model)
    # pathlib's own methods raise on an unknown user, and on a name that is too long.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    folder = path if os.path.exists(path) else home.model_folder(name)  # noqa: PTH110
    if folder and os.path.isfile(folder / MANIFEST):  # noqa: PTH113
        return folder
    if folder == path or not isinstance(model, str):
        return None
    return names.find_installed(model)


def open_bundle(model: PathLike) -> Bundle[Contents]:
    folder = find_bundle(model)
    if not folder:
        problem = f"{model} is not an exported model (no {MANIFEST})"
        raise Error(advice.explained(os.fsdecode(model), problem, "see `everlite list` and `everlite export`"))
    return Bundle(folder, read_manifest(folder))


def is_whole(folder: Path) -> bool:
    """False if it is missing or damaged, and so may be written again."""
    try:
        open_bundle(folder).check()
    except NewerFormatError:
        raise
    except Error:
        return False
    return True
