"""Tells files apart by their content, without reading a large one again at every start."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from everlite.common import files, home

_LARGE_BYTES = 1 << 20
_SAMPLES = 64
_SAMPLE_BYTES = 1024
_SETTLED_SECONDS = 2  # the coarsest tick of a file system's clock: a younger file could change again within it
_MOST_NOTES = 1024
_TOKENIZER_SUFFIXES = (".json", ".jinja", ".model")


def fingerprint(path: Path) -> str:
    """Changes exactly when a file's content does. A folder stands for the tokenizer's files in it."""
    paths = [path]
    if path.is_dir():
        paths = [entry for entry in sorted(path.iterdir()) if entry.suffix in _TOKENIZER_SUFFIXES and entry.is_file()]
    hashes = [(entry.name, _sha256(entry)) for entry in paths]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()[:8]


def safe_name(name: str, paths: Sequence[Path]) -> str:
    """A name that is safe in a path, and that differs between names and between versions of the files."""
    stamp = hashlib.sha256(os.fsencode(name + "".join(map(fingerprint, paths)))).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9.-]+', '-', name)[:48].strip('.-') or 'model'}-{stamp}"


def revision_tag(revision: str) -> str:
    """The part of a variant that tells which branch, tag or commit was exported."""
    return f"revision-{safe_name(revision, [])}"


def _stamp(path: Path) -> str:
    """No program can set the time of the last change. Images and some file systems lack it, so samples join it."""
    stat = path.stat()
    stamp = hashlib.sha256(os.fsencode(path.resolve()))
    stamp.update(repr((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    with path.open("rb", buffering=0) as file:
        for sample in range(1, _SAMPLES + 1):
            file.seek(stat.st_size * sample // _SAMPLES - _SAMPLE_BYTES)
            stamp.update(file.read(_SAMPLE_BYTES))
    return stamp.hexdigest()[:32]


def _sha256(path: Path) -> str:
    """A large file's hash is noted in the home, as the name of an empty file that begins with its stamp."""
    stat = path.stat()
    if path.suffix in _TOKENIZER_SUFFIXES and stat.st_size > files.MOST_BYTES:
        return ""  # whatever reads it will refuse it, and need not wait for its hash
    if stat.st_size < _LARGE_BYTES or abs(time.time() - stat.st_ctime) < _SETTLED_SECONDS:
        return files.sha256(path)
    notes = home.home() / "hashes"
    stamp = _stamp(path)
    for note in notes.glob(f"{stamp}-*"):
        return note.name.removeprefix(f"{stamp}-")
    digest = files.sha256(path)
    with suppress(OSError):  # with no note, the next start hashes again
        notes.mkdir(parents=True, exist_ok=True)
        (notes / f"{stamp}-{digest}").touch()
        for old in sorted(notes.iterdir(), key=os.path.getmtime)[:-_MOST_NOTES]:
            old.unlink()
    return digest
