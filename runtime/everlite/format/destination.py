"""Where a bundle goes, and how it gets there whole or not at all."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from everlite.common import files
from everlite.common.errors import Error
from everlite.format import manifest
from everlite.format.kinds import read_manifest

_DEBRIS = {".DS_Store", "Thumbs.db", "desktop.ini"}  # left by file managers


def _require_free(folder: Path) -> None:
    """Only an empty folder, or one that holds a bundle and nothing else, may be replaced."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise Error(f"{folder} is a file; choose a new or empty folder")
    known = set(_DEBRIS)
    with suppress(Error):
        known |= {manifest.MANIFEST, *read_manifest(folder).files}
    others = sorted(entry.name for entry in folder.iterdir() if entry.name not in known)
    if others:
        raise Error(f"{folder} holds something else ({others[0]}); choose a new or empty folder")
    if folder.samefile(Path.cwd()):
        raise Error(f"{folder} is the current folder, and an export replaces its output folder; name a new one")


@contextmanager
def publishing(folder: Path, ours: bool) -> Iterator[Path]:
    """A new folder that takes the place of `folder` if the block succeeds. One that is `ours` may hold anything."""
    if not ours:
        _require_free(folder)
    created = [parent for parent in folder.parents if not parent.exists()]
    try:
        with files.staging(folder.parent) as scratch:
            new = scratch / "new"
            new.mkdir()
            yield new
            for path in new.iterdir():
                files.sync(path)
            if not ours:
                _require_free(folder)
            _swap(new, folder, scratch / "old")
    finally:
        for parent in created:
            with suppress(OSError):  # only if it is still empty
                parent.rmdir()


def _swap(new: Path, folder: Path, old: Path) -> None:
    try:
        files.rename(new, folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if not files.exchange(new, folder):
            files.rename(folder, old)
            files.rename(new, folder)
