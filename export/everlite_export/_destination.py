"""Where a bundle goes, and how it gets there whole or not at all."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from everlite import Error
from everlite._store import files, home, manifest
from everlite_export._checkpoint.source import Source

_DEBRIS = {".DS_Store", "Thumbs.db", "desktop.ini"}  # left by file managers


def fingerprint(path: Path) -> str:
    """Changes when a file, or any file in a folder, does."""
    stats = {
        entry.name: entry.stat() for entry in (sorted(path.iterdir()) if path.is_dir() else [path]) if entry.is_file()
    }
    stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(os.fsencode(path.resolve()) + repr(stamps).encode()).hexdigest()[:8]


def short_name(source: Source) -> str:
    """A name that is safe in a path, and that differs between sources and between versions of a folder."""
    local = source.folder and not source.on_hub and fingerprint(source.folder)
    stamp = local or hashlib.sha256(source.name.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9.-]+', '-', source.name).strip('.-')[:48] or 'model'}-{stamp}"


def in_home(source: Source, variant: str) -> Path:
    folder = home.model_folder(f"{source.name if source.on_hub else 'local/' + short_name(source)}:{variant}")
    assert folder
    return folder


def _require_free(folder: Path) -> None:
    """Only an empty folder, or one that holds a bundle and nothing else, may be replaced."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise Error(f"{folder} is a file; choose a new or empty folder")
    known = set(_DEBRIS)
    with suppress(Error):
        known |= {manifest.MANIFEST, *manifest.read(folder).files}
    if others := sorted(entry.name for entry in folder.iterdir() if entry.name not in known):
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
            (new := scratch / "new").mkdir()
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
        new.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if not files.exchange(new, folder):
            folder.rename(old)
            new.rename(folder)
